"""Masks as files hold them, in polygons or run lengths, and the way to and from pixels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.errors import FormatError
from detpost.shapes.masks import Patch, counts_from_patch

MAX_SIDE, MAX_PIXELS = 200_000, 2**30


class RunLengths(NamedTuple):
    size_wh: tuple[int, int]
    counts: str


class Outline(NamedTuple):
    """One object's mask: the union of its parts. Polygons need the image's size to become pixels."""

    polygons: tuple[Floats, ...] = ()  # each (points, 2)
    runs: tuple[RunLengths, ...] = ()
    # The points are the mask's outermost pixels, as OpenCV traces them. Otherwise the line runs between pixels.
    # None: so if all points are whole numbers.
    traced: bool | None = False

    def counts(self, size_wh: tuple[int, int]) -> str:
        """Return COCO's compressed run lengths."""
        check_size(size_wh)
        for part in self.runs:
            if part.size_wh != size_wh:
                raise FormatError("a mask is {}x{}, and its image {}x{}".format(*part.size_wh, *size_wh))
        parts = [part.counts for part in self.runs] + [self._filled(polygon, size_wh) for polygon in self.polygons]
        if len(parts) == 1:
            return parts[0]
        import hotcoco

        return str(hotcoco.mask.merge([{"size": size_wh[::-1], "counts": part} for part in parts])["counts"].decode())

    def is_traced(self, polygon: Floats, size_wh: tuple[int, int]) -> bool:
        if self.traced is not None:
            return self.traced
        return bool(np.abs(polygon - np.rint(polygon)).max() < 1e-6 * max(size_wh))

    def _filled(self, polygon: Floats, size_wh: tuple[int, int]) -> str:
        polygon = polygon.clip(-MAX_SIDE, 2 * MAX_SIDE)
        if self.is_traced(polygon, size_wh):
            import cv2

            whole = np.rint(polygon).astype(np.int32)
            left, top = whole.min(0).clip(0, np.subtract(size_wh, 1)).tolist()
            right, bottom = (whole.max(0) + 1).clip(1, size_wh).tolist()
            pixels = np.zeros((bottom - top, right - left), np.uint8)
            cv2.fillPoly(pixels, [whole], (1,), offset=(-left, -top))
            return counts_from_patch(Patch(left, top, pixels.view(bool)), size_wh)
        import hotcoco

        return str(hotcoco.mask.fr_poly(polygon.ravel().tolist(), size_wh[1], size_wh[0])["counts"].decode())


def check_size(size_wh: tuple[int, int]) -> None:
    width, height = size_wh
    if not (0 < min(size_wh) <= max(size_wh) <= MAX_SIDE and width * height <= MAX_PIXELS):
        raise FormatError(f"there can be no mask of {width}x{height}; the limit is {MAX_PIXELS:,} pixels")


def united(outlines: Iterable[Outline | None]) -> Outline | None:
    parts = list(filter(None, outlines))
    if len(parts) < 2:
        return parts[0] if parts else None
    polygons = tuple(polygon for part in parts for polygon in part.polygons)
    return Outline(polygons, tuple(runs for part in parts for runs in part.runs))


def outline_of(patch: Patch, size_wh: tuple[int, int]) -> Outline | None:
    """Return the part of a patch that lies in the image, or None if there can be no mask of that size."""
    try:
        check_size(size_wh)
    except FormatError:
        return None
    left, top = max(patch.left, 0), max(patch.top, 0)
    rows = slice(top - patch.top, max(size_wh[1] - patch.top, 0))
    columns = slice(left - patch.left, max(size_wh[0] - patch.left, 0))
    return Outline(runs=(RunLengths(size_wh, counts_from_patch(Patch(left, top, patch.bits[rows, columns]), size_wh)),))


class Trace(NamedTuple):
    points: Ints  # (points, 2)
    borders: int  # of parts and of holes


def trace(patch: Patch) -> Trace:
    """Return one polygon through the outermost pixels of a mask that is not empty, as YOLO's labels have it."""
    import cv2

    pixels, corner = np.ascontiguousarray(patch.bits, np.uint8), (patch.left, patch.top)
    borders = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=corner)[0]
    rings = [border.reshape(-1, 2).astype(int) for border in sorted(borders, key=len, reverse=True)]
    return Trace(_joined(rings), len(rings))


def polygons_of(patch: Patch, tolerance: float = 0) -> list[Ints]:
    """Return a polygon for each part of a mask that is not empty, along the pixels' edges, as COCO's files have them.

    Filled, they give the mask exactly, unless they may stray by `tolerance` pixels to save points.
    """
    import cv2

    # OpenCV traces through the pixels' centres. At twice the size, each of those is next to one corner of a pixel.
    doubled = np.ascontiguousarray(patch.bits.repeat(2, 0).repeat(2, 1), np.uint8)
    borders, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts: dict[int, list[Ints]] = {}  # the outer border comes before those of its holes
    for index, (border, parent) in enumerate(zip(borders, hierarchy[0, :, 3].tolist(), strict=True)):
        ring = (border.reshape(-1, 2) + 1) // 2
        ring = ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)]
        if tolerance:
            simplified = cv2.approxPolyDP(ring, tolerance, True).reshape(-1, 2)
            ring = simplified if len(simplified) > 2 else ring
        parts.setdefault(index if parent < 0 else parent, []).append(ring + np.array([patch.left, patch.top]))
    return [_joined(rings) for rings in parts.values()]


def _joined(rings: Sequence[Ints]) -> Ints:
    """Make one line of closed ones, by cuts without width that lead to each and back."""
    line, *others = (ring.astype(np.int64) for ring in rings)
    for ring in others:
        leaves = int(((line - ring.mean(0)) ** 2).sum(1).argmin())
        enters = int(((ring - line[leaves]) ** 2).sum(1).argmin())
        line = np.concatenate([line[: leaves + 1], ring[enters:], ring[: enters + 1], line[leaves:]])
    return line
