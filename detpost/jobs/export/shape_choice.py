"""Choose the shapes that an export carries."""

from detpost.data.dataset import Dataset
from detpost.errors import UsageError, log
from detpost.formats.table import Format, one_of
from detpost.jobs.export.survey import Survey
from detpost.shapes.keypoints import MAX_KEYPOINTS
from detpost.shapes.table import SHAPES


def choose_shapes(dataset: Dataset, survey: Survey, target: Format, asked: bool, polygons: bool) -> list[str]:
    """Return the kinds to write, and report the rest. `asked` is --shapes, which --polygons implies."""
    asked = asked or polygons
    present = [name for name in SHAPES if name in survey.shape_kinds | dataset.model_shapes]
    if polygons and survey.box_counts and "masks" not in present:
        raise UsageError(f"--polygons: {dataset.path} has no masks")
    if asked and survey.box_counts and not present:
        raise UsageError(f"--shapes: {dataset.path} has no {one_of([kind.plural for kind in SHAPES.values()])}")
    for name in target.needed_shapes:
        if name not in present and survey.box_counts:
            log.info("%s has no %s, so the corners are those of upright ones", dataset.path, SHAPES[name].plural)
    kept = list(target.needed_shapes) or _wanted(dataset, [name for name in present if name in target.shapes], asked)
    if target.one_shape:
        kept = kept[-1:]  # a file with both masks and keypoints is a set of poses, as COCO's is
    _report_left_out([name for name in present if name not in kept], target, asked)
    return kept


def _wanted(dataset: Dataset, writable: list[str], asked: bool) -> list[str]:
    if asked:
        return writable
    # A run's rotated boxes are its boxes. Another tool's may be polygons that only happen to have four corners.
    return [name for name in writable if SHAPES[name].layer == "outline" and dataset.run is not None]


def _report_left_out(names: list[str], target: Format, asked: bool) -> None:
    if not names:
        return
    words = " and ".join(SHAPES[name].plural for name in names)
    if not asked and set(names) <= set(target.shapes):
        log.info("the %s are left out; --shapes writes them", words)
    else:
        log.warning("%s has no place for the %s, which are left out", target.name, words)


def keypoint_count(dataset: Dataset, survey: Survey) -> int:
    """Return the number of keypoints that every box has."""
    if len(survey.point_counts) > 1:
        raise UsageError(f"--shapes: the boxes of {dataset.path} differ in their number of keypoints")
    if survey.point_counts:
        return min(survey.point_counts)
    stated = dataset.info.card.shapes.get("points")
    return min(stated, MAX_KEYPOINTS) if isinstance(stated, int) else 0
