"""What every kind of shape offers, so that other code need not name the kinds."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from detpost.arrays import Floats, Pixels
from detpost.shapes.points import PointCoding

Bgr: TypeAlias = tuple[int, int, int]

SHIFT = 4  # bits of a coordinate that are parts of a pixel
FAR = 1 << 20  # pixels; OpenCV's fixed-point coordinates overflow not far beyond


class Pen(NamedTuple):
    """Where and how to draw the shapes of one box."""

    canvas: Pixels
    photo: Pixels  # the image before anything was drawn on it
    line_width: int
    color: Bgr
    contrast: Bgr  # black or white, whichever stands out against the colour
    box_size: float  # the square root of the box's area


class MatchedBoxes(NamedTuple):
    """The boxes whose shapes are compared, row by row."""

    a: Floats
    b: Floats
    image_sizes: Floats  # (n, 2)


class KeptRows(NamedTuple):
    """The rows of one image that survived suppression, on the host and in the model's units."""

    extras: Floats  # (n, E): the columns that the card sets aside
    boxes: Floats
    priors: Floats | None  # (n, 5), where the boxes' coding has any
    coding: PointCoding  # what the card's [shapes] say of points

    def points(self) -> Floats:
        """Read the extras as (n, points, 3): x, y and a score."""
        return self.coding.decode(self.extras, self.boxes, self.priors)


class Decoding(NamedTuple):
    """How a kind of shape comes out of a model. It runs on the host, after either post-processor."""

    column: Callable[[KeptRows], Any]  # in the model's units
    # Move that column into an image, given a function that does so for (..., 2) points, and its width and height.
    in_image: Callable[[Any, Callable[[Floats], Floats], tuple[int, int]], Any]


class AsBox(NamedTuple):
    """How a kind of shape stands in for the upright box, where boxes are paired or merged."""

    iou: Callable[[NDArray[Any], NDArray[Any]], Floats]  # of two stacks, row by row
    # The IoU that decides whether two boxes may be one object, given their stacks and the IoU of their upright boxes.
    pairing_iou: Callable[[NDArray[Any], NDArray[Any], Floats], Floats]
    bounds: Callable[[Any], Floats]  # the upright boxes around a column


class ShapeKind(Struct, frozen=True):
    """One kind of shape.

    A *column* holds the shapes of one image's boxes, as `Detections.shapes[name]` does. A *stack* is an array
    with a row for each box of any number of images. A *shape* is one row of a stack.
    """

    name: str
    plural: str  # for messages
    measure: str  # what its similarity is called
    json_key: str  # in a box of detections.jsonl
    json_type: Any  # what msgspec checks that key against
    # Fills lie under all lines, and an outline replaces the upright box.
    layer: Literal["fill", "line", "outline"]
    decoding: Decoding | None  # None for masks, which the post-processors trace in the image's pixels

    # Both take the parts' columns, with None for a part that has none, and the parts' numbers of boxes.
    concat: Callable[[Sequence[Any], Sequence[int]], Any]  # gives a column
    stack: Callable[[Sequence[Any], Sequence[int]], NDArray[Any]]
    split: Callable[[Any], list[Any]]  # a column's shapes; None for a box without
    # Scale a column by x and y, then shift it.
    transform: Callable[[Any, Sequence[float], Sequence[float]], Any]
    # Make one shape of each list of a stack's rows, in an image of this width and height. Gives a column.
    merge: Callable[[NDArray[Any], Sequence[list[int]], tuple[int, int]], Any]
    # Of two stacks: from 0 to 1, or NaN with nothing to compare; and the pixels by which each shape has shifted.
    similarity: Callable[[NDArray[Any], NDArray[Any], MatchedBoxes], tuple[Floats, Floats]]
    # A number of points, or the size of the image. Columns of one record must agree in it, and two sides in a number.
    layout: Callable[[Any], int | tuple[int, int]]

    rounded: Callable[[Any], Any]  # a column as it is stored
    to_json: Callable[[Any], list[Any]]  # a value a box; None for a box without
    from_json: Callable[[Sequence[Any]], Any]  # the reverse; raises ValueError
    json_bytes: Callable[[Any], int]  # an upper bound for a column

    report_line: Callable[[Any], str | None]  # of a shape, in report.txt
    draw: Callable[[Any, Pen], None]  # a shape
    svg: Callable[[Any], dict[str, Any]]  # a shape's paths, as `Shapes` in the viewer's types.d.ts has them

    as_box: AsBox | None = None  # None where the upright box says which object it is


def fixed_point(points: Floats) -> NDArray[np.int32]:
    """Return points as OpenCV takes them with `shift=SHIFT`. It counts from a pixel's centre, not its corner."""
    fixed: NDArray[np.int32] = np.rint((points.clip(-FAR, FAR) - 0.5) * (1 << SHIFT)).astype(np.int32)
    return fixed


def svg_path(lines: Iterable[Floats], end: str = "") -> str:
    """Write lines of (points, 2) as one SVG path. `end` follows each line."""
    parts = []
    for line in lines:
        numbers = " ".join(f"{round(value, 1):g}" for value in line.ravel().tolist())
        parts.append(f"M{numbers}{end}")
    return "".join(parts)
