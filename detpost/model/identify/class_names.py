"""Fit class names to a model's score columns."""

from collections.abc import Sequence

from detpost.errors import ModelError
from detpost.model import catalog
from detpost.model.identify.readings import Reading


def fitted_names(names: Sequence[str], reading: Reading, origin: str) -> list[str]:
    """Return the names by class id. A list may leave out the background."""
    columns, background = reading.classes, reading.output.background
    if columns is None or len(names) == columns:
        return list(names)
    if background != "none" and len(names) == columns - 1:
        return ["background", *names] if background == "first" else list(names)
    # A data set's category ids start at 1 or have gaps, and a model trained on it counts them from 0.
    if not all(names) and len(filled := [name for name in names if name]) in (
        columns,
        columns - (background != "none"),
    ):
        return fitted_names(filled, reading, origin)
    classes = columns - (background != "none")
    raise ModelError(
        f"{origin} give{'' if origin.endswith('s') else 's'} {len(names)} class names, but read as "
        f"{reading.family.name} the model has {classes} classes; pass the right --names, or another --layout"
    )


def usual_names(reading: Reading) -> tuple[list[str] | None, str]:
    """Return the names that such a model mostly has, if any, and why."""
    coco80, coco91 = catalog.label_list("coco80") or (), catalog.label_list("coco91") or ()
    lists = {"coco80": coco80, "coco90": coco91[1:], "coco91": coco91}
    usual = reading.family.table.get("names")
    if usual is not None:
        lists = {usual: lists.get(usual) or catalog.label_list(usual) or ()} | lists
    if reading.classes is None:
        name = next(iter(lists))
        return list(lists[name]), f"the {name} class names, usual for {reading.family.name}"
    for name, names in lists.items():
        try:
            return fitted_names(names, reading, name), f"the {name} class names, from the number of classes"
        except ModelError:
            continue
    return None, "no class names, so ids stand in (see --names)"
