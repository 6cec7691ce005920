"""Bring two datasets onto common images, classes and pixels: the sides of a diff, or results and ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from detpost.arrays import BOX_DECIMALS, Bools, Floats, Ints
from detpost.core.boxes import pixels_from_fractions
from detpost.core.record import Record
from detpost.core.suffixes import is_image
from detpost.core.text import counted
from detpost.data.box_table import BoxTable
from detpost.data.class_map import ClassMap, classes_of_ground_truth, union_of_classes
from detpost.data.class_names import with_digit_names
from detpost.data.dataset import Dataset
from detpost.data.image_pairs import Mismatch, Problem, pair_images
from detpost.errors import UsageError
from detpost.shapes.table import SHAPES, box_like

NOMINAL_SIDE = 1000  # what fractions are scaled by where neither side knows an image's size


@dataclass(frozen=True, eq=False)
class Alignment:
    sides: tuple[Dataset, Dataset]
    pairs: list[tuple[Record, Record]]  # by image index; an absent record has no boxes
    absent: Bools  # (images, 2): that side's format omits empty images, and this one is not there
    problems: list[Problem]
    sizes: Floats  # (images, 2); NaN where unknown
    sized: bool  # False if some boxes are only fractions of NOMINAL_SIDE
    tables: tuple[BoxTable, BoxTable]  # in pixels, with classes as indices of class_names
    class_names: list[str]
    class_of_id: tuple[dict[int, int], dict[int, int]]  # for each side, from its ids to indices of class_names
    notes: list[str]

    @property
    def labels(self) -> BoxTable:
        """The results' table, where the second side is ground truth."""
        return self.tables[0]

    @property
    def objects(self) -> BoxTable:
        """The ground truth's table."""
        return self.tables[1]

    def records(self, side: int) -> list[Record]:
        return [pair[side] for pair in self.pairs]

    def named_record(self, image: int) -> Record:
        """Return the record whose key names an image best. COCO results have only its id, and label files its stem."""
        first, second = self.pairs[image]
        is_stem = is_image(second.image) and not is_image(first.image)
        return second if self.sides[0].has_coco_ids or is_stem else first

    def stated_box(self, image: int, box: Floats) -> list[float]:
        """Return a box of the tables for the user: in pixels, or in fractions if the image's size is unknown."""
        is_nominal = not self.sized and np.isnan(self.sizes[image]).any()
        rounded = (box / NOMINAL_SIDE).round(6) if is_nominal else box.round(BOX_DECIMALS)
        return list(rounded.tolist())

    def titles(self, code: Mismatch) -> list[str]:
        return [problem.title for problem in self.problems if problem.code is code]

    def absent_titles(self, side: int) -> list[str]:
        return [pair[side].title for pair in compress(self.pairs, self.absent[:, side])]

    def with_classes(self, classes: Ints) -> "Alignment":
        """Return a copy in which the first side's rows have other classes."""
        return replace(self, tables=(replace(self.labels, classes=classes), self.objects))

    def ignoring(self, objects: Bools) -> "Alignment":
        """Return a copy in which these objects of the ground truth are ignored too."""
        return replace(self, tables=(self.labels, replace(self.objects, ignored=self.objects.ignored | objects)))

    def of_images(self, kept: Bools) -> "Alignment":
        """Return the part that lies in the marked images, without the problems of the whole."""
        new_indices = kept.cumsum() - 1
        a, b = (replace(table, image=new_indices[table.image])[kept[table.image]] for table in self.tables)
        pairs = list(compress(self.pairs, kept))
        return replace(self, pairs=pairs, absent=self.absent[kept], problems=[], sizes=self.sizes[kept], tables=(a, b))


def align(a: Dataset, b: Dataset) -> Alignment:
    """Pair the images, and flatten both sides into tables with common classes.

    If `b` is ground truth, its classes are the common ones, and rows keep the files' order, as COCO's rules need.
    Otherwise the tables are made comparable: they hold the shapes that both have, and the files' order is gone.
    """
    a, b = with_digit_names(a, b.names), with_digit_names(b, a.names)
    images = pair_images(a, b)
    pairs, notes = images.pairs, images.notes
    records = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    absent = np.array(images.absent, bool).reshape(-1, 2)
    sizes = np.array([_size_of(pair) for pair in pairs], float).reshape(-1, 2)
    sized = _check_sizes(a, b, records, sizes)
    if b.is_ground_truth:
        tables, classes = _against_ground_truth(a, b, records, sizes, notes)
    else:
        if absent.any():
            count = counted(int(absent.sum()), "image")
            notes.append(f"{count} that one side's format leaves out count as having no boxes there")
        if a.fractions and b.fractions and np.isnan(sizes).any():
            notes.append(f"image sizes are unknown, so pixels are those of {NOMINAL_SIDE}x{NOMINAL_SIDE}; see --images")
            sizes = np.nan_to_num(sizes, nan=NOMINAL_SIDE)
        tables, classes = _side_by_side(a, b, records, sizes, notes)
    problems = images.problems + _size_problems(pairs)
    return Alignment((a, b), pairs, absent, problems, sizes, sized, tables, classes.names, classes.indices, notes)


def _size_of(pair: tuple[Record, Record]) -> tuple[float, float]:
    return next(((record.width, record.height) for record in pair if record.width), (np.nan, np.nan))


def _size_problems(pairs: Sequence[tuple[Record, Record]]) -> list[Problem]:
    return [
        Problem(a.title, Mismatch.OTHER_SIZE, f"is {a.width}x{a.height} in A and {b.width}x{b.height} in B")
        for a, b in pairs
        if a.width and b.width and (a.width, a.height) != (b.width, b.height)
    ]


def _check_sizes(a: Dataset, b: Dataset, records: Sequence[Sequence[Record]], sizes: Floats) -> bool:
    """Tell whether all fractions can become pixels. If not, they can be compared only with other fractions."""
    # The objects of an image that failed are missed, whatever its size.
    was_run = np.array([record.error is None for record in records[0]], bool)
    for side, side_records in zip((a, b), records, strict=True):
        has_boxes = np.array([len(record.detections) + len(record.below) > 0 for record in side_records], bool)
        if side.fractions and np.isnan(sizes[has_boxes & was_run]).any():
            if not (a.fractions and b.fractions):
                raise UsageError(
                    f"{side.path} holds fractions of each image, and the sizes are not known; pass --images FOLDER"
                )
            return False
    return True


def _in_pixels(table: BoxTable, side: Dataset, sizes: Floats) -> BoxTable:
    if not side.fractions:
        return table
    row_sizes = np.nan_to_num(sizes, nan=NOMINAL_SIDE)[table.image]
    extent = np.tile(row_sizes, 2)
    for stack in table.shapes.values():
        if stack.dtype != object:  # a mask is in pixels in any case
            stack[..., :2] *= row_sizes[:, None]
    boxes = pixels_from_fractions(table.boxes, extent) if side.is_ground_truth else table.boxes * extent
    return replace(table, boxes=boxes)


def _with_common_classes(table: BoxTable, classes: ClassMap, side: int) -> BoxTable:
    class_ids, rows = np.unique(table.file_ids, return_inverse=True)
    indices = [classes.indices[side].get(class_id, -1) for class_id in class_ids.tolist()]
    file_ids = [classes.borrowed_ids[side].get(class_id, class_id) for class_id in class_ids.tolist()]
    return replace(table, classes=np.array(indices, int)[rows], file_ids=np.array(file_ids, int)[rows])


def _against_ground_truth(
    results: Dataset, truth: Dataset, records: Sequence[Sequence[Record]], sizes: Floats, notes: list[str]
) -> tuple[tuple[BoxTable, BoxTable], ClassMap]:
    labels = _in_pixels(BoxTable.of(records[0]), results, sizes)
    objects = _in_pixels(BoxTable.of(records[1], annotated=True), truth, sizes)
    if not len(objects):
        shared = counted(len(sizes), "image")
        raise UsageError(f"{truth.path} has no object in the {shared} that it shares with {results.path}")
    if _compares_rotated_bounds(results, truth, objects):
        labels, objects = _clipped(labels, sizes), _clipped(objects, sizes)
    found_ids, object_ids = np.unique(labels.file_ids).tolist(), np.unique(objects.file_ids).tolist()
    classes = classes_of_ground_truth(results, truth, found_ids, object_ids, notes)
    return (_with_common_classes(labels, classes, 0), _with_common_classes(objects, classes, 1)), classes


def _compares_rotated_bounds(results: Dataset, truth: Dataset, objects: BoxTable) -> bool:
    """Tell whether the upright boxes are only the bounds of rotated ones, which not every tool clips."""
    if (results.clipped and truth.clipped) or (truth.has_coco_ids and truth.has_boxes):  # COCO's count as they stand
        return False
    geometry = () if objects.annotations is None else objects.annotations.geometry
    return "rotated" in results.shape_kinds or any(shapes.rotated is not None for shapes in geometry)


def _clipped(table: BoxTable, sizes: Floats) -> BoxTable:
    return replace(table, boxes=np.fmin(table.boxes.clip(0), np.tile(sizes[table.image], 2)))


def _side_by_side(
    a: Dataset, b: Dataset, records: Sequence[Sequence[Record]], sizes: Floats, notes: list[str]
) -> tuple[tuple[BoxTable, BoxTable], ClassMap]:
    with_boxes = [any(len(record.detections) for record in side_records) for side_records in records]
    classes = union_of_classes(a, b, with_boxes, notes)
    a_points, b_points = map(_point_counts, records)
    shapes = [name for name in SHAPES if name in a_points and a_points[name] == b_points.get(name)]
    if all(with_boxes):
        notes += _notes_on_shapes(a_points, b_points, bool(shapes))
    if a.has_outlines and b.has_outlines and "masks" not in shapes:
        notes.append("the polygons are not compared, since the images' sizes are unknown; see --images")

    def table_of(index: int, side: Dataset) -> BoxTable:
        table = _with_common_classes(_in_pixels(BoxTable.of(records[index], shapes), side, sizes), classes, index)
        # The upright box around a rotated one is a by-product, which decoders clip or not as they please.
        if a.clipped != b.clipped or any(box_like(table.shapes)):
            table = _clipped(table, sizes)
        # A fixed order, so that the order within a file decides no tie.
        return table[np.lexsort((table.further, table.classes, -table.scores, *table.boxes.T[::-1], table.image))]

    return (table_of(0, a), table_of(1, b)), classes


def _point_counts(records: Sequence[Record]) -> dict[str, int]:
    """Return the kinds of shape that some box has, each with its number of points, or 0 if it has none."""
    counts: dict[str, int] = {}
    for record in records:
        for name, column in record.detections.shapes.items():
            if len(column):
                layout = SHAPES[name].layout(column)
                counts[name] = max(counts.get(name, 0), layout if isinstance(layout, int) else 0)
    return counts


def _notes_on_shapes(a_points: dict[str, int], b_points: dict[str, int], others_are_compared: bool) -> list[str]:
    notes = []
    for name, kind in SHAPES.items():
        if (name in a_points) != (name in b_points):
            if others_are_compared:
                outcome = "they are not"
            else:
                outcome = "only upright boxes are" if kind.layer == "outline" else "only boxes are"
            notes.append(f"only {'A' if name in a_points else 'B'} has {kind.plural}, so {outcome} compared")
        elif a_points.get(name) != b_points.get(name):
            notes.append(
                f"A has {a_points[name]} {kind.plural} a box and B has {b_points[name]}, so they are not compared"
            )
    return notes
