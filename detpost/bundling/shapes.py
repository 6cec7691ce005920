"""The masks and keypoints of the final boxes, as `post.shapes` and `postprocessing.finish` make them."""

from collections.abc import Callable, Mapping

from detpost.bundling.builder import Symbol, arange, concat, where
from detpost.bundling.columns import ColumnBlock, RawOutput
from detpost.bundling.inputs import GraphPlacement
from detpost.bundling.selection import Survivors
from detpost.model.card import Card

# Masks have the image's size, and are scaled down as far as these two limits need.
LONGEST_MASK_SIDE = 1280
MOST_MASK_BYTES = 64 * 2**20  # of all of an image's masks


def keypoints_of(
    found: Survivors, columns: ColumnBlock, priors: Symbol | None, card: Card, placement: GraphPlacement
) -> Symbol:
    """Return (n, points, 3): x and y in the image, and a score."""
    spec, output = card.shapes, card.output
    assert spec is not None and spec.values is not None
    given = columns.values[found.rows].reshape(-1, columns.width // spec.values, spec.values)
    places = given[:, :, [1, 0] if output.y_first else [0, 1]]
    if spec.origin == "prior":
        assert priors is not None
        prior = priors[found.rows][:, None]
        scale = output.variances[0] if output.coding == "prior" else 1
        places = prior[:, :, :2] + places * scale * prior[:, :, 2:4]
    elif spec.origin == "box":
        box = found.boxes[:, None]
        places = box[:, :, :2] + places * (box[:, :, 2:] - box[:, :, :2])
    scores = given[:, :, 2:] if spec.values == 3 else given.like(1).apply("Expand", given[:, :, :1].shape())
    if spec.logits:
        scores = scores.apply("Sigmoid")
    is_sound = places.is_finite().all(2)[:, :, None] & scores.is_finite()
    in_image = placement.clipped(placement.points_to_image(where(is_sound, places, 0), output.units))
    return concat([in_image, where(is_sound, scores, 0)], axis=2)


def masks_of(
    rows: Symbol,
    boxes: Symbol,
    parts: Mapping[str, ColumnBlock],
    outputs: Mapping[str, RawOutput],
    card: Card,
    placement: GraphPlacement,
) -> Symbol:
    """Return uint8 (n, height, width) masks of 0 and 1 that span the image. `boxes` are in its pixels."""
    count = rows.length()
    cells_wh, logits_of = _mask_logits(parts, outputs, card)
    size_wh = _mask_size(placement.image_wh, count)
    pitch = placement.image_wh.astype("float64") / size_wh.astype("float64")
    across, down = (_interpolation(axis, size_wh, pitch, cells_wh, placement) for axis in (0, 1))
    edges = boxes.apply("Ceil").reshape(-1, 2, 2) / pitch.astype("float32")
    starts = edges[:, 0].astype("int64").minimum(size_wh)
    ends = edges[:, 1].apply("Ceil").astype("int64").minimum(size_wh)

    def mask(index: Symbol) -> Symbol:
        start, end = starts[index], ends[index]
        logits = logits_of(rows[index])
        logits = where(logits.is_finite(), logits, 0)
        in_box = down[start[1] : end[1]] @ logits @ across[start[0] : end[0]].transpose(1, 0)
        return (in_box > 0).astype("uint8").apply("Pad", concat([start[[1, 0]], (size_wh - end)[[1, 0]]]))

    return rows.graph.stack_each(count, 2, mask).reshape(count, size_wh[1], size_wh[0])


def _mask_logits(
    parts: Mapping[str, ColumnBlock], outputs: Mapping[str, RawOutput], card: Card
) -> tuple[Symbol, Callable[[Symbol], Symbol]]:
    """Return the size of the maps that span the model's input, and a function that gives a row's map."""
    spec = card.shapes
    assert spec is not None
    if spec.masks is not None:
        whole = outputs[spec.masks].values
        if "B" in card.output.tensors[0].axes:
            whole = whole[0]
        size_wh = whole.shape()[[-1, -2]]
        return size_wh, lambda row: whole[row].reshape(size_wh[1], size_wh[0]).astype("float32") - 0.5

    assert spec.prototypes is not None
    maps = outputs[spec.prototypes].values[0].astype("float32")
    if spec.channels_last:
        maps = maps.transpose(2, 0, 1)
    size_wh = maps.shape()[[2, 1]]
    flat = maps.apply("Flatten", axis=1)
    coefficients = parts["keypoints"].values
    return size_wh, lambda row: (coefficients[row][None] @ flat).reshape(size_wh[1], size_wh[0])


def _mask_size(image_wh: Symbol, count: Symbol) -> Symbol:
    sides = image_wh.astype("float64")
    by_side = LONGEST_MASK_SIDE / sides[0].maximum(sides[1])
    by_bytes = (MOST_MASK_BYTES / (sides[0] * sides[1] * count.maximum(1).astype("float64"))).apply("Sqrt")
    return (sides * by_side.minimum(by_bytes).minimum(1) + 1e-6).astype("int64").maximum(1)


def _interpolation(axis: int, size_wh: Symbol, pitch: Symbol, cells_wh: Symbol, placement: GraphPlacement) -> Symbol:
    """Return the (pixels, cells) matrix that interpolates a map linearly at the centres of a mask's pixels."""
    in_image = (arange(size_wh[axis]).astype("float64") + 0.5) * pitch[axis]
    in_input = in_image * placement.scale_xy()[axis] + placement.offset_xy[axis].astype("float64")
    cells = cells_wh[axis].astype("float64")
    in_cells = (in_input * cells / placement.input_wh[axis].astype("float64") - 0.5).clip(0, cells - 1)
    distances = abs(in_cells.astype("float32")[:, None] - arange(cells_wh[axis]).astype("float32"))
    return (1 - distances).maximum(0)
