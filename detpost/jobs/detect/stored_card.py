"""Continue a run with the card that is stored in it, where identification would now give another.

That happens after an upgrade, and when preprocessing is measured on other sources than the run began with.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import msgspec

from detpost.detector.api import Detector
from detpost.errors import FormatError, ModelError, Notice, log, warn
from detpost.graph.scan import describe_file
from detpost.model.card import Table, as_table
from detpost.model.sources import Layer, ModelSource
from detpost.runs.header import RunHeader, differences, parse_header, read_header
from detpost.runs.run import HEADER

_Load: TypeAlias = Callable[[ModelSource], Detector]


def load_for_run(source: ModelSource, folder: Path, load: _Load, is_named: bool) -> Detector:
    """Load a model to continue the run in `folder`. Flags and cards override the stored card.

    A run that the user did not name is continued only if nothing but its card differs from this command's.
    """
    stored = _stored_card(source, folder)
    if not stored:
        return load(source)
    with _only_last_warnings(load) as load_quietly:
        return _load_with_card(source, stored, folder, load_quietly, is_named)


@contextmanager
def _only_last_warnings(load: _Load) -> Iterator[_Load]:
    """Hold warnings back, and drop them when the model is loaded again: they describe a reading that is not used."""
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            held.append(record)
        return record.levelno < logging.WARNING

    def load_anew(source: ModelSource) -> Detector:
        held.clear()
        return load(source)

    log.addFilter(passes)
    try:
        yield load_anew
    finally:
        log.removeFilter(passes)
        for record in held:
            log.handle(record)


def _load_with_card(source: ModelSource, stored: Table, folder: Path, load: _Load, is_named: bool) -> Detector:
    continued = replace(source, layers=(Layer(stored, "the run's stored card", known=False), *source.layers))
    try:
        detector = load(source)
    except ModelError:
        with suppress(ModelError):
            return load(continued)
        raise
    if not _departs_from(stored, detector) or (not is_named and _differs(folder, detector, "settings.")):
        return detector

    detector.close()
    try:
        detector = load(continued)
    except ModelError:  # the flags contradict the stored card, which the run will report
        return load(source)
    if not is_named and _differs(folder, detector, "card."):
        detector.close()
        return load(source)
    anew = "--overwrite" if is_named else "another --out"
    if detector.identity.status == "failed" and _was_assumed(folder):
        detector.close()
        raise ModelError(
            f"{folder} began with an assumed reading of {source.name}, which these images show to be wrong; "
            f"{anew} identifies the model anew",
            code="failed-test",
        )
    warn(Notice("stored-card", f"continuing with the card stored in {folder}; {anew} identifies the model anew"))
    return detector


def _was_assumed(folder: Path) -> bool:
    return parse_header(read_header(folder / HEADER)).reading.status == "assumed"


def _differs(folder: Path, detector: Detector, prefix: str) -> bool:
    """Return whether the run and the detector disagree on a header key with this prefix that both have."""
    changes = differences(read_header(folder / HEADER), detector.info().to_dict())
    keys = {change.key for change in changes if not change.missing_in} - {"settings.every", "settings.bands"}
    return any(key.startswith(prefix) for key in keys)


def _stored_card(source: ModelSource, folder: Path) -> Table:
    """Return the part of a run's card that detpost chose, if the run is of this model."""
    try:
        header = parse_header(read_header(folder / HEADER))
    except FormatError:
        return {}
    if header.devices.device is None or not header.card.output:  # `post` made it
        return {}
    if header.model.sha256 != describe_file(source.path).sha256:
        return {}
    return _without_stated(msgspec.to_builtins(header.card), header)


def _without_stated(card: Table, header: RunHeader) -> Table:
    """Leave out what the user stated, so that a forgotten flag is still reported. Older runs do not record that."""
    assumed = header.reading.assumed
    card.pop("conf", None)
    if assumed is None:
        return card
    card["input"] = {key: value for key, value in card.get("input", {}).items() if f"input.{key}" in assumed}
    if "names" not in assumed:
        card.pop("names", None)
    return card


def _departs_from(stored: Table, detector: Detector) -> bool:
    """Return whether the detector's card differs from the stored one in something that the user did not state."""
    card = as_table(detector.card)
    facts = detector.identity.facts
    if card["layout"] != stored.get("layout"):
        return detector.settings.layout is None
    values = {"names": (stored.get("names"), card.get("names"))} if "names" in stored else {}
    for section in ("input", "output"):
        values |= {
            f"{section}.{key}": (value, card[section].get(key)) for key, value in stored.get(section, {}).items()
        }
    return any(before != now and not (key in facts and facts[key].known) for key, (before, now) in values.items())
