"""Masks as COCO's run lengths, so that memory follows their outlines and not the image's size.

Pixels are numbered column by column. A mask's edges are the rising numbers at which it turns on and off.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeAlias, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Floats
from detpost.errors import FormatError
from detpost.shapes.kind import MatchedBoxes, Pen, ShapeKind, svg_path

Bits: TypeAlias = NDArray[np.bool_]
Edges: TypeAlias = NDArray[np.int64]

_SHIFTS = 5 * np.arange(8)  # a letter holds five bits of a signed number, and a sixth if another follows
_LIMITS = 1 << _SHIFTS[1:] - 1
_MODEL_SIDE = 640  # masks are made at about this size, so in a larger image their pixels are larger too
_TINT = 0.4
_MOST_SVG_CORNERS = 250
_FINEST_SVG_STEP = 1 / 1200  # of the image's longer side: about half a pixel on the screen
_Side: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]


class Patch(NamedTuple):
    """The smallest part of the image that holds a mask."""

    left: int
    top: int
    bits: Bits  # (height, width)


_EMPTY_PATCH = Patch(0, 0, np.zeros((0, 0), bool))


@dataclass(frozen=True, eq=False)
class Masks:
    """One mask a box. `masks[i]` is a boolean array of the image's size; slices and index arrays give `Masks`."""

    size_wh: tuple[int, int]
    counts: NDArray[np.object_]  # COCO's compressed run lengths, as text; "" for a box without a mask

    @classmethod
    def of(cls, size_wh: tuple[int, int], counts: Iterable[str]) -> "Masks":
        return cls(size_wh, np.array(list(counts), object))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), *self.size_wh[::-1]

    def __len__(self) -> int:
        return len(self.counts)

    @overload
    def __getitem__(self, index: int) -> Bits: ...
    @overload
    def __getitem__(self, index: slice | list[int] | NDArray[Any]) -> "Masks": ...
    def __getitem__(self, index: Any) -> "Bits | Masks":
        if not isinstance(index, int | np.integer):
            return Masks(self.size_wh, self.counts[index])
        whole = np.zeros(self.shape[1:], bool)
        left, top, bits = self.patch(int(index))
        whole[top : top + bits.shape[0], left : left + bits.shape[1]] = bits
        return whole

    def __iter__(self) -> Iterator[Bits]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(list(self), dtype or bool).reshape(self.shape)

    def rle(self, index: int) -> dict[str, Any]:
        """Return the mask as COCO's files and pycocotools have it."""
        return {"size": list(self.shape[1:]), "counts": self.counts[index]}

    def edges(self, index: int) -> Edges:
        return edges_of(self.counts[index], self.size_wh)

    def area(self, index: int) -> int:
        """Return the mask's number of pixels."""
        return area_of(self.edges(index))

    def patch(self, index: int) -> Patch:
        """Return the smallest array that holds the mask, with its place in the image."""
        edges, height = self.edges(index), self.size_wh[1]
        if not len(edges):
            return _EMPTY_PATCH
        x, y = np.divmod(edges.reshape(-1, 2) - (0, 1), height)  # each run's first and last pixel
        top, bottom = 0, height
        if (x[:, 0] == x[:, 1]).all():  # no run goes on into the next column
            top, bottom = int(y.min()), int(y.max()) + 1
        left, columns, rows = int(x[0, 0]), int(x[-1, 1] - x[0, 0]) + 1, bottom - top
        runs = np.diff(((x - left) * rows + y - top + (0, 1)).ravel(), prepend=0, append=columns * rows)
        return Patch(left, top, (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(columns, rows).T)


def area_of(edges: Edges) -> int:
    return int((edges[1::2] - edges[::2]).sum())


def without_pairs(edges: Edges) -> Edges:
    """Sort edges, and drop those that undo one another."""
    places, times = np.unique(edges, return_counts=True)
    odd: Edges = places[times % 2 == 1]
    return odd


def counts_from_edges(edges: Edges, size_wh: tuple[int, int]) -> str:
    ends = np.concatenate([[0], edges, [size_wh[0] * size_wh[1]]])
    runs = (ends[1:] - ends[:-1])[: -1 if ends[-1] == ends[-2] else None]
    values = runs.copy()
    values[3:] -= runs[1:-2]
    letters = _LIMITS.searchsorted(np.where(values < 0, ~values, values), "right")[:, None]
    places = np.arange(int(letters.max(initial=0)) + 1)
    codes = (values[:, None] >> _SHIFTS[places] & 31) + 32 * (places < letters) + 48
    return str(codes[places <= letters].astype(np.uint8).tobytes().decode())


def counts_from_patch(patch: Patch, size_wh: tuple[int, int]) -> str:
    """The patch must lie within the image."""
    x, y = np.nonzero(np.diff(patch.bits.T, axis=1, prepend=False, append=False))
    return counts_from_edges(without_pairs((x + patch.left) * size_wh[1] + y + patch.top), size_wh)


def edges_of(counts: str, size_wh: tuple[int, int]) -> Edges:
    if not counts:
        return np.empty(0, np.int64)
    codes = np.frombuffer(counts.encode(errors="replace"), np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(codes & 32 == 0)
    letters = np.diff(lasts, prepend=-1)
    if (codes >> 6).any() or codes[-1] & 32 or letters.max() > len(_SHIFTS):
        raise FormatError(f"a mask's counts are not COCO's compressed run lengths: {counts[:24]!r}")
    firsts = lasts - letters + 1
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - firsts.repeat(letters)), firsts)
    runs -= (codes[lasts] >> 4 & 1) << 5 * letters
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    ends = runs.cumsum()
    if runs.min() < 0 or ends[-1] != size_wh[0] * size_wh[1]:
        raise FormatError(f"a mask's runs cover {ends[-1]:,} pixels, and its size is {size_wh[0]}x{size_wh[1]}")
    edges: Edges = ends[: len(ends) // 2 * 2]
    return edges if runs[1:].all() else without_pairs(edges)


def warped_mask(
    mask: Masks, size_wh: tuple[int, int], scale: Floats, shift: Floats | float = 0, within: Floats | None = None
) -> Masks:
    """Scale and shift a single mask onto an image of `size_wh`, and cut it to a box there."""
    import cv2

    left, top, bits = mask.patch(0)
    origin = np.array([left, top]) * scale + shift
    limits = np.clip(np.rint(np.r_[0, 0, size_wh] if within is None else within).reshape(2, 2), 0, size_wh)
    start = np.maximum(np.floor(origin), limits[0]).astype(int)
    width, height = (np.minimum(np.ceil(origin + bits.shape[::-1] * scale), limits[1]) - start).astype(int).tolist()
    patch = _EMPTY_PATCH
    if bits.size and width > 0 and height > 0:
        matrix = np.c_[np.diag(scale), origin - start + (scale - 1) / 2]  # OpenCV counts from a pixel's centre
        patch = Patch(int(start[0]), int(start[1]), cv2.warpAffine(bits * np.uint8(255), matrix, (width, height)) > 127)
    return Masks.of(size_wh, [counts_from_patch(patch, size_wh)])


def mask_stack(masks: Iterable[Masks | None]) -> NDArray[np.object_]:
    """Return an array of single masks, which may be of images of different sizes."""
    return np.fromiter(masks, object)


def _split(masks: Masks) -> list[Masks | None]:
    return [masks[row : row + 1] if counts else None for row, counts in enumerate(masks.counts)]


def _concat(parts: Sequence[Masks | None], box_counts: Sequence[int]) -> Masks:
    counts: list[str] = []
    for part, box_count in zip(parts, box_counts, strict=True):
        counts.extend([""] * box_count if part is None else part.counts)
    return Masks.of(next(part.size_wh for part in parts if part is not None), counts)


def _stack(parts: Sequence[Masks | None], box_counts: Sequence[int]) -> NDArray[np.object_]:
    masks: list[Masks | None] = []
    for part, box_count in zip(parts, box_counts, strict=True):
        masks += [None] * box_count if part is None else _split(part)
    return mask_stack(masks)


def _transform(masks: Masks, scale_xy: Sequence[float], shift_xy: Sequence[float]) -> Masks:
    """Move the masks. Their image's right and bottom edges move with them."""
    scale, shift = np.array(scale_xy, float), np.array(shift_xy, float)
    width, height = np.rint(masks.size_wh * scale + shift).astype(int).tolist()
    moved = (warped_mask(mask, (width, height), scale, shift).counts[0] if mask else "" for mask in _split(masks))
    return Masks.of((width, height), moved)


def _merge(masks: NDArray[np.object_], groups: Sequence[list[int]], size_wh: tuple[int, int]) -> Masks:
    unions = (_union([mask.patch(0) for mask in masks[rows] if mask]) for rows in groups)
    return Masks.of(size_wh, (counts_from_patch(union, size_wh) for union in unions))


def _union(patches: list[Patch]) -> Patch:
    patches = [patch for patch in patches if patch.bits.size]
    if not patches:
        return _EMPTY_PATCH
    left, top = min(patch.left for patch in patches), min(patch.top for patch in patches)
    ends = [(patch.top + patch.bits.shape[0] - top, patch.left + patch.bits.shape[1] - left) for patch in patches]
    bits = np.zeros(np.max(ends, axis=0), bool)
    for patch, (bottom, right) in zip(patches, ends, strict=True):
        bits[patch.top - top : bottom, patch.left - left : right] |= patch.bits
    return Patch(left, top, bits)


def _similarity(a: NDArray[np.object_], b: NDArray[np.object_], matched: MatchedBoxes) -> tuple[Floats, Floats]:
    summed, differing = np.array(list(map(_compared_areas, a, b)), float).reshape(-1, 2).T
    perimeter = 2 * np.maximum(*(np.abs(boxes[:, 2:] - boxes[:, :2]).sum(axis=1) for boxes in (matched.a, matched.b)))
    zoom = np.fmax(matched.image_sizes.max(axis=1) / _MODEL_SIDE, 1)
    mean_shift = np.where(differing < summed, differing / perimeter.clip(1) / zoom, np.inf)
    return (summed - differing) / np.where(summed, summed + differing, np.nan), mean_shift


def _compared_areas(a: Masks | None, b: Masks | None) -> tuple[int, int]:
    """Return the sum of both areas, and the pixels that only one has."""
    if a and b and a.size_wh != b.size_wh:
        small, a = sorted((a, b), key=lambda mask: mask.size_wh)
        b = warped_mask(small, a.size_wh, np.divide(a.size_wh, small.size_wh))
    if a and b and a.counts[0] == b.counts[0]:
        return 2 * a.area(0), 0
    first, second = (mask.edges(0) if mask else np.empty(0, np.int64) for mask in (a, b))
    return area_of(first) + area_of(second), area_of(without_pairs(np.append(first, second)))


class _StoredMask(msgspec.Struct, gc=False):
    size: tuple[_Side, _Side]  # height and width
    counts: str


def _to_json(masks: Masks) -> list[Any]:
    return [masks.rle(row) if counts else None for row, counts in enumerate(masks.counts)]


def _from_json(stored: Sequence[_StoredMask | None]) -> Masks:
    sizes = {mask.size for mask in stored if mask}
    if len(sizes) > 1:
        raise ValueError("the masks of one image differ in size")
    return Masks.of(sizes.pop()[::-1], (mask.counts if mask else "" for mask in stored))


def _draw(mask: Masks, pen: Pen) -> None:
    """Draw a tint, with a thin rim that tells neighbours of one class apart.

    The tint is mixed with the photo, not with the canvas, so that a pile of masks stays translucent.
    """
    import cv2

    left, top, bits = mask.patch(0)
    if not bits.size:
        return
    inside = cv2.transpose(bits.T.view(np.uint8))  # patches lie column by column, and NumPy turns them slowly
    window = np.s_[top : top + bits.shape[0], left : left + bits.shape[1]]
    tinted = cv2.transform(pen.photo[window], np.column_stack([np.eye(3) * (1 - _TINT), np.array(pen.color) * _TINT]))
    rims, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.polylines(tinted, rims, True, pen.color, max(1, pen.line_width - 1))
    cv2.copyTo(tinted, inside, pen.canvas[window])


def _svg(mask: Masks) -> dict[str, Any]:
    import cv2

    left, top, bits = mask.patch(0)
    if not bits.size:
        return {}
    contours = cv2.findContours(bits.astype(np.uint8, order="C"), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    largest = sorted(contours, key=len, reverse=True)[: _MOST_SVG_CORNERS // 8]
    tolerance = max(mask.size_wh) * _FINEST_SVG_STEP
    while True:
        outlines = [cv2.approxPolyDP(contour, tolerance, True) for contour in largest]
        if sum(map(len, outlines)) <= _MOST_SVG_CORNERS:
            return {"mask": svg_path((outline[:, 0] + np.array([left + 0.5, top + 0.5]) for outline in outlines), "Z")}
        tolerance *= 1.5


MASKS = ShapeKind(
    name="masks",
    plural="masks",
    measure="mask IoU",
    json_key="mask",
    json_type=_StoredMask,
    layer="fill",
    decoding=None,
    concat=_concat,
    stack=_stack,
    split=_split,
    transform=_transform,
    merge=_merge,
    similarity=_similarity,
    layout=lambda masks: masks.size_wh,
    rounded=lambda masks: masks,
    to_json=_to_json,
    from_json=_from_json,
    json_bytes=lambda masks: 2 * sum(map(len, masks.counts)),
    report_line=lambda mask: f"mask: {mask.area(0)} pixels",
    draw=_draw,
    svg=_svg,
)
