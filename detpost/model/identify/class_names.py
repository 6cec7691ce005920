"""Fit class names to a model's classes."""

import re
from collections.abc import Sequence

from detpost.core.joining import canonical_label
from detpost.errors import ModelError
from detpost.model import catalog
from detpost.model.identify.readings import Reading

_PLACEHOLDER = re.compile(r"\?+|_*back_?ground_*|N/A|", re.IGNORECASE)


def fitted_names(names: Sequence[str], reading: Reading, origin: str, notices: list[str]) -> list[str]:
    """Return the names by class id. A list may leave out the background, or start with a placeholder."""
    columns, background = reading.classes, reading.output.background
    names = ["" if name == "???" else name for name in names]
    if columns is None:
        return _for_class_ids(names, reading, notices)
    if len(names) == columns:
        return names
    if background != "none" and len(names) == columns - 1:
        return ["background", *names] if background == "first" else names
    if reading.family.match.spare_slot and len(names) == columns - 1:
        notices.append(
            "the model has one class more than there are names, and the last is taken for its spare slot; "
            'if its class ids start at 1, start the names with "background"'
        )
        return [*names, ""]
    # A data set's category ids start at 1 or have gaps, and a model trained on it counts them from 0.
    classes = columns - (background != "none")
    for shorter in ([name for name in names if name], names[1:] if _PLACEHOLDER.fullmatch(names[0]) else names):
        if len(shorter) < len(names) and len(shorter) in (columns, classes):
            return fitted_names(shorter, reading, origin, notices)
    raise ModelError(
        f"{origin} give{'' if origin.endswith('s') else 's'} {len(names)} class names, but read as "
        f"{reading.family.name} the model has {classes} classes; pass the right --names, or another --layout"
    )


def _for_class_ids(names: list[str], reading: Reading, notices: list[str]) -> list[str]:
    first_id, from_one = reading.family.match.first_id, bool(_PLACEHOLDER.fullmatch(names[0])) and len(names) > 1
    if first_id == 0 and from_one and names[1]:
        notices.append(f"the names count from 1 and {reading.family.name} counts from 0, so class 0 is {names[1]!r}")
        return names[1:]
    if first_id == 1 and not from_one:
        notices.append(f"the names count from 0 and {reading.family.name} counts from 1, so class 1 is {names[0]!r}")
        return ["", *names]
    return names


def usual_names(reading: Reading, seen: Sequence[tuple[str, int]] | None) -> tuple[list[str] | None, str]:
    """Return the names that such a model mostly has, if any, and why.

    `seen` holds the known objects that the model found, with their class ids; None if it could not be shown any.
    """
    if seen is not None and not seen and reading.classes is None and reading.family.table.get("names") != "face":
        return None, "no class names, as it finds none of COCO's objects in the probe image; ids stand in (see --names)"
    coco80, coco91 = catalog.label_list("coco80") or (), catalog.label_list("coco91") or ()
    lists = {"coco80": coco80, "coco90": coco91[1:], "coco91": coco91}
    usual = reading.family.table.get("names")
    if usual is not None:
        lists = {usual: lists.get(usual) or catalog.label_list(usual) or ()} | lists
    fitting: dict[str, list[str]] = {}
    for name, names in lists.items():
        if reading.classes is None:
            fitting[name] = list(names)
        elif len(names) in (reading.classes, reading.classes - (reading.output.background != "none")):
            fitting[name] = fitted_names(names, reading, name, [])
    known = [(label, class_id) for label, class_id in seen or () if label in coco91]
    for name, listed in fitting.items():
        said = [(label, listed[class_id] if class_id < len(listed) else "") for label, class_id in known]
        right = {label for label, word in said if canonical_label(word) == canonical_label(label)}
        # One object alone may be a class that the model shares with COCO by chance, or a mistake.
        if (
            name == "face"
            or len({label for label, _ in said}) < 2
            or 2 * len(right) > len({label for label, _ in said})
        ):
            why = f"usual for {reading.family.name}" if reading.classes is None else "from the number of classes"
            return listed, f"the {name} class names, {why}"
    if fitting:
        return None, "no class names, as COCO's would misname the probe image's objects; ids stand in (see --names)"
    return None, "no class names, so ids stand in (see --names)"
