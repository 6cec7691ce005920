"""Non-maximum suppression in the graph. Boxes come sorted best first, and the survivors' indices rise."""

from collections.abc import Callable

from detpost.bundling.builder import Symbol, arange, concat, where

_WAITING, _SUPPRESSED, _KEPT = 1, 0, -1


def suppress_upright(boxes: Symbol, groups: Symbol, iou: float) -> Symbol:
    """Suppress within each group, with ONNX's own operator."""
    graph = boxes.graph
    count = boxes.length()
    ranks = (count - arange(count)).astype("float32")
    # The extra group keeps the operator's input from being empty.
    distinct = concat([groups, groups.like([-1])]).apply("Unique")
    scores = distinct[:, None].equals(groups[None]).astype("float32") * ranks
    limits = graph.integers([count]), boxes.like([iou]), boxes.like([0.5])
    kept = boxes[None].apply("NonMaxSuppression", scores[None], *limits, dtype="int64")[:, 2]
    return _rising(kept)


def first_of_equal(boxes: Symbol) -> Symbol:
    """Drop each box that repeats an earlier one exactly."""
    padded = concat([boxes, boxes.like([[0, 0, 0, 0]])])  # never empty
    first = boxes.graph.node("Unique", [padded], ["float32", "int64"], axis=0)[1]
    return _rising(first[(first < boxes.length()).nonzero()])


def _rising(indices: Symbol) -> Symbol:
    return indices[(-indices.astype("float32")).falling_order()]


def suppress_rotated(boxes: Symbol, corners: Symbol, groups: Symbol, iou: float) -> Symbol:
    def suppresses(best: Symbol, rivals: Symbol) -> Symbol:
        return _rotated_iou(corners[best][None], corners[rivals]) > iou

    return _suppress_greedily(boxes, groups, suppresses)


def suppress_across_ids(boxes: Symbol, groups: Symbol, given_ids: Symbol, iou: float) -> Symbol:
    """Finish the work of a model's own NMS, which took the ids of one group for different classes."""

    def suppresses(best: Symbol, rivals: Symbol) -> Symbol:
        box, others = boxes[best][None], boxes[rivals]
        shared = _shared_areas(box, others)
        overlaps = shared / (_shared_areas(box, box) + _shared_areas(others, others) - shared) > iou
        return overlaps & ~given_ids[rivals].equals(given_ids[best])

    return _suppress_greedily(boxes, groups, suppresses)


def _suppress_greedily(boxes: Symbol, groups: Symbol, suppresses: Callable[[Symbol, Symbol], Symbol]) -> Symbol:
    """Loop over the kept boxes. `suppresses(best, rivals)` is asked only about boxes of its group that it touches."""
    count = boxes.length()
    numbers = arange(count)

    def keep_best(_trip: Symbol, states: Symbol) -> tuple[Symbol, Symbol]:
        best = states.argmax(0)
        touching = _shared_areas(boxes[best][None], boxes) > 0
        rivals = ((states > _SUPPRESSED) & groups.equals(groups[best]) & touching).nonzero()
        states = states.apply("ScatterElements", rivals, (~suppresses(best, rivals)).astype("float32"))
        states = where(numbers.equals(best), states.like(_KEPT), states)
        return states, states.max(0) > _SUPPRESSED

    states = boxes.graph.loop(count, boxes.like(_WAITING).expand(count), keep_best)
    return (states < _SUPPRESSED).reshape(-1).nonzero()


def _shared_areas(a: Symbol, b: Symbol) -> Symbol:
    sides = (a[:, 2:].minimum(b[:, 2:]) - a[:, :2].maximum(b[:, :2])).maximum(0)
    return sides[:, 0] * sides[:, 1]


def _rotated_iou(a: Symbol, b: Symbol) -> Symbol:
    """Return the IoU of (1, 4, 2) corners with (n, 4, 2) ones, by the method of `shapes.rotated.rotated_iou`."""
    origin = b[:, :1]
    first, second, points = b[:, 1:2] - origin, b[:, 3:] - origin, a - origin
    area = _cross(first, second)
    x, y = _cross(points, second) / area, _cross(first, points) / area
    following = [1, 2, 3, 0]
    area_of_b = abs(area[:, 0])
    shared = abs(_area_left_of(x, y, x[:, following], y[:, following]).sum(1)) * area_of_b
    area_of_a = abs(_cross(a[:, 1:2] - a[:, :1], a[:, 3:] - a[:, :1])[:, 0])
    return shared / (area_of_a + area_of_b - shared)


def _cross(a: Symbol, b: Symbol) -> Symbol:
    return a[:, :, 0] * b[:, :, 1] - a[:, :, 1] * b[:, :, 0]


def _area_left_of(x0: Symbol, y0: Symbol, x1: Symbol, y1: Symbol) -> Symbol:
    start, end, slope = y0.clip(0, 1), y1.clip(0, 1), (x1 - x0) / (y1 - y0)
    at_start, at_end = x0 + (start - y0) * slope, x0 + (end - y0) * slope
    low, high = at_start.minimum(at_end), at_start.maximum(at_end)
    enters, leaves = low.clip(0, 1), high.clip(0, 1)
    summed = (leaves - enters) * (enters + leaves) * 0.5 + (high.maximum(1) - low.maximum(1))
    return where(~start.equals(end), where(high > low, summed / (high - low), enters) * (end - start), 0)
