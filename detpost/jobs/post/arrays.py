"""Match saved arrays, whose names and axes are another runtime's, to the outputs of a card."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.core.signature import Port
from detpost.errors import ModelError
from detpost.jobs.post.npy import Arrays
from detpost.model.card import Card

_NMS_BY_CLASS = "nms by class"
_MOST_BOXES_OF_A_CLASS = 1000  # in NMS by class; a dense head has far more rows


@dataclass(frozen=True)
class ExpectedOutput:
    name: str
    axes: str
    shape: tuple[int, ...]
    ragged: bool  # a list of boxes, whose length may depend on the image
    position: int  # among all the model's outputs
    dtype: str
    has_free_rows: bool  # ragged, and the model does not fix the length


def as_rows(arrays: Arrays) -> Arrays:
    """Lay out Hailo's NMS by class, (classes, 5, boxes) or (classes, boxes, 5), as rows that end in their class."""
    array = next(iter(arrays.values()))
    if len(arrays) > 1 or array.ndim not in (3, 4) or 5 not in array.shape[-2:] or array.dtype.kind != "f":
        return arrays
    boxes = array.reshape(-1, *array.shape[-3:])
    if boxes.shape[2] == 5:
        boxes = boxes.swapaxes(2, 3)
    if not _is_nms_by_class(boxes):
        return arrays
    class_ids = np.broadcast_to(np.arange(boxes.shape[1], dtype=np.float32)[:, None, None], (*boxes.shape[:3], 1))
    return {_NMS_BY_CLASS: np.concatenate([boxes, class_ids], axis=3).reshape(len(boxes), -1, 6)}


def weakest_of_full_classes(arrays: Arrays, wanted: Sequence[int] | None) -> list[float]:
    """Return for each image of Hailo's NMS by class the highest score in a class's last slot, or else nothing.

    A class whose slots are all taken may have had more boxes, with scores up to that one.
    """
    if _NMS_BY_CLASS not in arrays:
        return []
    rows = arrays[_NMS_BY_CLASS]
    classes = int(rows[0, -1, 5]) + 1
    last_slots = rows.reshape(len(rows), classes, -1, 6)[:, :, -1, 4]
    if wanted is not None:
        last_slots = last_slots[:, np.isin(np.arange(classes), wanted)]
    return list(last_slots.max(axis=1, initial=0).tolist())


def _is_nms_by_class(boxes: NDArray[Any]) -> bool:
    """Tell whether each class's boxes come first, as fractions, and zeros fill the rest."""
    if boxes.shape[2] > _MOST_BOXES_OF_A_CLASS:
        return False
    used = np.count_nonzero(boxes, axis=3) > 0
    has_gaps = (used[..., 1:] > used[..., :-1]).any()
    if has_gaps or (np.abs(boxes) > 2).any():
        return False
    if not used.all():
        return True
    # Without an empty slot, only corners in order and falling scores tell it from a small dense head.
    return bool((boxes[..., 2:4] >= boxes[..., :2]).all() and (np.diff(boxes[..., 4]) <= 0).all())


def expected_outputs(
    card: Card, example: Mapping[str, NDArray[Any]], ports: Sequence[Port] = ()
) -> list[ExpectedOutput]:
    """Describe the outputs that a card reads, with the shapes that they have in an example."""
    tensors = list(card.output.tensors)
    if card.shapes is not None and card.shapes.tensor is not None:
        tensors.append(card.shapes.tensor)
    axes = {name: tensor.axes for tensor in tensors for name in tensor.names}
    ragged = "class_ids" in card.output.roles
    fixed = {port.name for port in ports if port.shape and None not in port.shape}
    return [
        ExpectedOutput(
            name,
            axes.get(name, "BCHW"),
            example[name].shape,
            ragged,
            position=list(example).index(name),
            dtype=example[name].dtype.name,
            has_free_rows=ragged and name not in fixed,
        )
        for name in card.output_names
    ]


def match_arrays(arrays: Arrays, outputs: Sequence[ExpectedOutput]) -> Arrays:
    """Return the arrays under their outputs' names, and with their axes."""
    fitting = {output.name: _fitting(arrays, output) for output in outputs}

    def misfit(output: ExpectedOutput) -> str:
        found = ", ".join(f"{label} {array.shape}" for label, array in arrays.items())
        return f"no array fits the output {output.name} {output.shape}; found {found}"

    labels = assign(list(arrays), outputs, lambda label, output: label in fitting[output.name], misfit)
    return {name: fitting[name][label] for name, label in labels.items()}


def assign(
    labels: Sequence[str],
    outputs: Sequence[ExpectedOutput],
    fits: Callable[[str, ExpectedOutput], bool],
    misfit: Callable[[ExpectedOutput], str],
) -> dict[str, str]:
    """Return the label of each output's saved tensor, or raise ModelError with the text of `misfit`.

    They are matched by name, else by fit; among several that fit, by their position, if their names are numbered.
    """
    assigned: dict[str, str] = {}
    by_name = {_plain(label): label for label in labels}
    are_numbered = all(label[-1:].isdigit() for label in labels)
    by_position = dict(enumerate(labels)) if are_numbered else {}
    for output in sorted(outputs, key=lambda output: _plain(output.name) not in by_name):
        fitting = [label for label in labels if label not in assigned.values() and fits(label, output)]
        if not fitting:
            raise ModelError(misfit(output))
        preferred = [by_name.get(_plain(output.name)), by_position.get(output.position)]
        assigned[output.name] = _choose(fitting, output, preferred)
    return assigned


def _choose(fitting: list[str], output: ExpectedOutput, preferred: list[str | None]) -> str:
    for label in preferred:
        if label in fitting:
            return label
    if len(fitting) > 1:
        labels = " and ".join(fitting)
        raise ModelError(f"{labels} both fit the output {output.name}; save each under its output's name")
    return fitting[0]


def _plain(name: str) -> str:
    """Drop the slashes and colons that a file's name cannot hold."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _fitting(arrays: Arrays, output: ExpectedOutput) -> Arrays:
    reshaped = {label: _reshaped(array, output) for label, array in arrays.items()}
    return {label: array for label, array in reshaped.items() if array is not None}


def _reshaped(array: NDArray[Any], output: ExpectedOutput) -> NDArray[Any] | None:
    """Add or drop axes of size one, or fold a flat buffer; None if that is not enough. Values are never reordered."""
    free_axes = "BN" if output.ragged else "B"
    if array.ndim == len(output.shape):
        sides = zip(output.axes, output.shape, array.shape, strict=True)
        if all(axis in free_axes or expected == found for axis, expected, found in sides):
            return array
    open_axis = "N" if output.ragged and "N" in output.axes else "B"
    overrides = {"B": 1} | {open_axis: -1}
    shape = [overrides.get(axis, side) for axis, side in zip(output.axes, output.shape, strict=True)]
    try:
        folded = array.reshape(shape)
    except ValueError:
        return None
    squeezed = array.squeeze().shape
    is_flat = len(squeezed) < 2
    is_flat_per_image = output.axes.startswith("B") and len(squeezed) == 2 and squeezed[0] == len(folded)
    if is_flat or is_flat_per_image or squeezed == folded.squeeze().shape:
        return folded
    return None
