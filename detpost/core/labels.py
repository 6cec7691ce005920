"""Class names: reading them, and finding a class by its name."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from detpost.core.joining import canonical_label
from detpost.core.names_files import from_json, from_label_map, from_lines, from_yaml
from detpost.core.text import first_few, read_text, tidy_label
from detpost.errors import FormatError, Notice, UsageError, suggestion

MAX_CLASSES = 100_000
MAX_NAMES_BYTES = 8 * 2**20
MAX_JSON_BYTES = 64 * 2**20
_READERS = {".json": from_json, ".yaml": from_yaml, ".yml": from_yaml, ".pbtxt": from_label_map}
_UNUSED_SLOT = re.compile(
    r"[?_.\s-]*|[_<(]*(n/?a|none|null|unknown|unused|unlabell?ed|reserved|placeholder|back_?ground)[_>)]*",
    re.IGNORECASE,
)


def names_from_value(value: Any) -> tuple[str, ...]:
    """Accept a list of names or a mapping from ids to names. Ids that are left out get an empty name."""
    if isinstance(value, Mapping):
        try:
            by_id = {int(class_id): name for class_id, name in value.items()}
        except (TypeError, ValueError, OverflowError):
            raise FormatError("expected a list of names, or class ids with a name each") from None
        if not all(0 <= class_id < MAX_CLASSES for class_id in by_id):
            raise FormatError(f"class ids must be from 0 to {MAX_CLASSES - 1:,}")
        value = [by_id.get(class_id, "") for class_id in range(max(by_id, default=-1) + 1)]
    if not isinstance(value, list | tuple) or not all(isinstance(name, str | int | float) for name in value):
        raise FormatError("expected a list of names, or class ids with a name each")
    if not 0 < len(value) <= MAX_CLASSES:
        raise FormatError(f"expected from 1 to {MAX_CLASSES:,} names, found {len(value):,}")
    return tuple(map(str, value))


def names_from_metadata(text: str) -> tuple[str, ...]:
    """Read the JSON, Python literal or plain list that exporters store. Nothing is evaluated."""
    if len(text) > MAX_NAMES_BYTES:
        raise FormatError(f"the text is longer than {MAX_NAMES_BYTES // 2**20} MiB")
    for parse in (json.loads, ast.literal_eval):
        try:
            return names_from_value(parse(text.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    text = text.strip()
    if not text.startswith(("[", "{", "(")):
        for separator in "\n,;":
            if separator in text:
                return names_from_value([name.strip() for name in text.split(separator)])
    raise FormatError("it is neither a JSON nor a Python list or dictionary of names, nor a name a line")


def read_names(path: Path) -> tuple[str, ...]:
    """Read YAML, JSON or a label map by the file's suffix, and one name a line otherwise."""
    reader = _READERS.get(path.suffix.lower(), from_lines)
    # A COCO annotation file holds its names beside all its boxes.
    found = reader(read_text(path, MAX_JSON_BYTES if reader is from_json else MAX_NAMES_BYTES), path)
    try:
        return tuple(map(tidy_label, names_from_value(found)))
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from error


def sharing_a_name(names: Mapping[int, str]) -> tuple[tuple[int, ...], ...]:
    """Return the groups of class ids that have one name, unless it only marks their slots as unused."""
    by_name: dict[str, list[int]] = {}
    for class_id, name in sorted(names.items()):
        by_name.setdefault(name, []).append(class_id)
    return tuple(tuple(ids) for name, ids in by_name.items() if len(ids) > 1 and not _UNUSED_SLOT.fullmatch(name))


def class_ids_for(
    wanted: str | int | Sequence[str | int],
    names: Mapping[int, str],
    count: int | None = None,
    flag: str = "--classes",
    may_lack: bool = False,
) -> tuple[int, ...]:
    """Turn the value of --classes into ids. A name wins over an id, since a class may be called "7".

    If `names` `may_lack` some classes, an unknown name stands for no id.
    """
    items: Iterable[str | int]
    if isinstance(wanted, str):
        items = wanted.split(",")
    else:
        items = wanted if isinstance(wanted, Iterable) else [wanted]
    found: set[int] = set()
    for item in items:
        word = str(item).strip()
        named = _classes_named(word, names)
        if named and isinstance(item, str):
            found.update(named)
        elif word.isascii() and word.isdigit() and len(word) < 10:
            if count is not None and int(word) >= count:
                raise UsageError(f"{flag}: there is no class {word}; the ids go from 0 to {count - 1}")
            found.add(int(word))
        elif word and not may_lack:
            raise UsageError(f"{flag}: there is no class {word!r}{_nearest(word, names)}")
    if not found and not may_lack:
        raise UsageError(f"{flag} is empty; give names or ids, separated by commas")
    return tuple(sorted(found))


def _classes_named(word: str, names: Mapping[int, str]) -> list[int]:
    """Return the classes with exactly this name, or else with the closest spelling that any has."""
    spellings = (str, str.casefold, canonical_label) if word else (str,)
    for spelled in spellings:
        class_ids = [class_id for class_id, name in names.items() if spelled(name) == spelled(word)]
        if class_ids:
            return class_ids
    return []


def _nearest(word: str, names: Mapping[int, str]) -> str:
    if not names:
        return "; the classes have no names, so give ids or --names"
    known = dict.fromkeys(names.values())
    return suggestion(word, known) or suggestion(word.lower(), known) or f"; the classes are {first_few(known, 10)}"


def thresholds_for(
    named: Iterable[tuple[str | int, float]], names: Mapping[int, str], count: int | None = None
) -> dict[int, float]:
    """Turn the classes of --conf into ids. A class's last threshold wins."""
    by_id = {class_id: conf for word, conf in named for class_id in class_ids_for([word], names, count, "--conf")}
    return dict(sorted(by_id.items()))


def unused_thresholds(
    by_class: Mapping[int, float], class_ids: Sequence[int] | None, names: Mapping[int, str]
) -> Notice | None:
    """Name the classes that have a threshold of their own, but are not among the chosen ones."""
    if class_ids is None:
        return None
    chosen = {names.get(class_id) or str(class_id) for class_id in class_ids}
    unused = sorted({names.get(class_id) or str(class_id) for class_id in by_class} - chosen)
    if not unused:
        return None
    return Notice("no-effect", f"--conf has no effect for {first_few(unused)}, which --classes leaves out")
