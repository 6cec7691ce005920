"""Likely errors of the ground truth, ranked by how strongly the detections contradict it.

Each suspicion is a product of factors between 0 and 1. A factor stands for one way in which the model, rather than the
label, may be wrong. The numbers were chosen on errors planted in COCO's labels; benchmarks/suspects.py measures them.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from detpost.arrays import Bools, Floats, Ints
from detpost.core.boxes import areas, shared_areas
from detpost.data.align import Alignment
from detpost.data.box_table import BoxTable, overlapping
from detpost.evaluation.match import HIT_IOU, Matches
from detpost.evaluation.unjoined import unsearched_objects

LEAST_SUSPICION = 0.1
_WEAKEST_SCORE = 0.02  # weaker boxes are no evidence either way, and they are most of a run that was made for AP
_GOOD_IOU = 0.7  # a box and an object that overlap this much confirm each other


class Suspect(NamedTuple):
    suspicion: float
    kind: str  # missing, wrong-class, misplaced or duplicate
    image: int  # an index of the alignment's pairs
    object: int  # a row of the alignment's objects; -1 for a missing one
    detection: int  # the row of the alignment's labels that contradicts it; -1 if none does


@dataclass(frozen=True, eq=False)
class _Evidence:
    """The detections and the objects, with a row in the other arrays for each pair that overlaps."""

    rows: Ints  # each detection's row among the alignment's labels
    boxes: BoxTable
    objects: BoxTable
    box: Ints
    object: Ints
    iou: Floats
    same_class: Bools

    @property
    def scores(self) -> Floats:
        return self.boxes.scores[self.box]

    def best_for_boxes(self, values: Floats) -> Floats:
        return _maximum_by(self.box, values, len(self.boxes))

    def support(self, confirming: Bools) -> Floats:
        """Return, for each pair, the best score among the confirming pairs of its object."""
        return _maximum_by(self.object, confirming * self.scores, len(self.objects))[self.object]

    def is_free(self, confirming: Bools) -> Bools:
        """Mark the pairs whose detection is the best label of its box, and confirms no object."""
        return ~np.isin(self.box, self.box[confirming]) & ~self.boxes.further[self.box]

    def suspects(self, kind: str, suspicion: Floats) -> list[Suspect]:
        """Turn a suspicion for each pair into suspects."""
        suspicion = suspicion * _size_factor(self.objects.boxes)[self.object] * self.objects.regular[self.object]
        suspects = []
        for pair in np.flatnonzero(suspicion >= LEAST_SUSPICION).tolist():
            row, detection = int(self.object[pair]), int(self.rows[self.box[pair]])
            suspects.append(Suspect(float(suspicion[pair]), kind, int(self.objects.image[row]), row, detection))
        return suspects


def suspect_labels(alignment: Alignment, matches: Matches) -> list[Suspect]:
    """Return the suspects, the most likely first. No object or detection takes part in two."""
    labels, objects = alignment.labels, alignment.objects
    rows = np.flatnonzero((labels.classes >= 0) & (labels.scores >= _WEAKEST_SCORE))
    boxes = labels[rows]
    boxes = replace(boxes, scores=boxes.scores / boxes.scores.max(initial=1))  # some scripts write percentages
    box_rows, object_rows, iou = overlapping(boxes, objects, 0)
    same_class = boxes.classes[box_rows] == objects.classes[object_rows]
    evidence = _Evidence(rows, boxes, objects, box_rows, object_rows, iou, same_class)
    can_be_found = np.isin(objects.classes, list(alignment.class_of_id[0].values())) & ~unsearched_objects(alignment)
    candidates = [
        *_duplicates(objects, matches),
        *_wrong_classes(evidence, can_be_found),
        *_misplaced(evidence),
        *_outside(objects, alignment.sizes),
        *_missing(evidence, matches),
    ]
    suspects = []
    used_objects, used_detections = set(), set()
    for suspect in sorted(candidates, key=lambda suspect: (-suspect.suspicion, suspect[1:])):
        if suspect.object not in used_objects and suspect.detection not in used_detections:
            suspects.append(suspect)
            used_objects.update({suspect.object} - {-1})
            used_detections.update({suspect.detection} - {-1})
    return suspects


def as_json(suspect: Suspect, alignment: Alignment) -> dict[str, Any]:
    """Describe a suspect. `label` and `box` are the ground truth's, or for a missing object the detection's."""
    labels, names = alignment.labels, alignment.class_names
    table, row = (labels, suspect.detection) if suspect.object < 0 else (alignment.objects, suspect.object)
    record = alignment.pairs[suspect.image][1]
    described = {
        "image": record.image,
        "kind": suspect.kind,
        "label": names[table.classes[row]],
        "box": alignment.stated_box(suspect.image, table.boxes[row]),
        "score": round(suspect.suspicion, 3),
    }
    if record.frame is not None:
        described["frame"] = record.frame
    if suspect.detection >= 0:
        described["detection"] = {
            "label": names[labels.classes[suspect.detection]],
            "box": alignment.stated_box(suspect.image, labels.boxes[suspect.detection]),
            "score": float(labels.scores[suspect.detection]),
        }
    return described


def _duplicates(objects: BoxTable, matches: Matches) -> list[Suspect]:
    """Find objects that repeat an earlier one of their class, unless the model sees two things there."""
    first, second, iou = overlapping(objects, objects, _GOOD_IOU)
    is_pair = (first < second) & (objects.classes[first] == objects.classes[second]) & objects.regular[first]
    was_hit = np.isin(np.arange(len(objects)), matches.hit)
    looks_like_two = was_hit[first] & was_hit[second] & (iou < 0.95)
    suspicion = is_pair * _ramp(iou, 0.75, 0.95) * np.where(looks_like_two, 0.5, 1)
    return _suspect_objects("duplicate", objects, _maximum_by(second, suspicion, len(objects)))


def _outside(objects: BoxTable, sizes: Floats) -> list[Suspect]:
    """Find objects that reach out of their image, unless many do, as where hidden parts are labelled too."""
    frames = np.hstack([np.zeros_like(sizes), sizes])[objects.image]
    object_areas = areas(objects.boxes)
    share_outside = (object_areas - shared_areas(objects.boxes, frames)) / np.maximum(object_areas, 1e-9)
    is_outside = np.nan_to_num(_ramp(share_outside, 0.02, 0.1))  # NaN where the image's size is unknown
    return _suspect_objects("misplaced", objects, 0.8 * is_outside * _ramp(is_outside.mean(), 0.02, 0.005))


def _suspect_objects(kind: str, objects: BoxTable, suspicion: Floats) -> list[Suspect]:
    rows = np.flatnonzero((suspicion >= LEAST_SUSPICION) & objects.regular).tolist()
    return [Suspect(float(suspicion[row]), kind, int(objects.image[row]), row, -1) for row in rows]


def _wrong_classes(evidence: _Evidence, can_be_found: Bools) -> list[Suspect]:
    """Find objects on which the model sees only another class."""
    iou, scores = evidence.iou, evidence.scores
    agrees = evidence.same_class & (iou >= HIT_IOU)
    contradicts = ~evidence.same_class & (iou >= HIT_IOU) & evidence.is_free(agrees) & can_be_found[evidence.object]
    # Even a weak box counts for much, since it fits the object by no accident.
    suspicion = contradicts * scores**0.3 * _ramp(iou, 0.3, 0.85)
    # A box of the object's own class may have been just too weak to be recorded.
    unrecorded = 0.3 * evidence.boxes.scores.min(initial=1)
    suspicion *= _ramp(np.maximum(evidence.support(agrees), unrecorded) / scores, 0.5, 0)
    suspicion /= 1 + 100 * _confusion_rates(evidence)
    return evidence.suspects("wrong-class", suspicion)


def _confusion_rates(evidence: _Evidence) -> Floats:
    """Return, for each pair, how often the model takes its two classes for each other on further objects.

    Labels are seldom wrong in the same way twice, whereas a model confuses similar classes again and again.
    """
    low, high = np.sort([evidence.boxes.classes[evidence.box], evidence.objects.classes[evidence.object]], axis=0)
    class_count = high.max(initial=0) + 1
    class_pair = low * class_count + high
    is_confusion = ~evidence.same_class & (evidence.iou >= _GOOD_IOU)
    once_an_object = np.unique(np.stack([class_pair[is_confusion], evidence.object[is_confusion]]), axis=1)[0]
    counts = np.searchsorted(once_an_object, class_pair, "right") - np.searchsorted(once_an_object, class_pair)
    class_sizes = np.bincount(evidence.objects.classes, minlength=class_count)
    rates: Floats = np.maximum(counts - 1, 0) / (class_sizes[low] + class_sizes[high] + 10)
    return rates


def _misplaced(evidence: _Evidence) -> list[Suspect]:
    """Find objects with no box that fits them, but one of their class beside them."""
    iou, scores = evidence.iou, evidence.scores
    fits = evidence.same_class & (iou >= _GOOD_IOU)
    found, labelled = evidence.boxes.boxes[evidence.box], evidence.objects.boxes[evidence.object]
    # The IoU that the two would have about one centre. A model often cuts off a hidden side, but seldom shifts a box.
    common = np.minimum(found[:, 2:] - found[:, :2], labelled[:, 2:] - labelled[:, :2]).prod(axis=1)
    centred_iou = common / np.maximum(areas(found) + areas(labelled) - common, 1e-9)
    is_shifted = _ramp(centred_iou - iou, 0.05, 0.3) * _ramp(centred_iou, 0.5, 0.8)
    is_resized = 0.3 * _ramp(iou, _GOOD_IOU, HIT_IOU)
    suspicion = (evidence.same_class & evidence.is_free(fits)) * np.sqrt(scores) * np.maximum(is_shifted, is_resized)
    suspicion *= _ramp(iou, 0.1, 0.35) * _ramp(evidence.support(fits) / scores, 1, 0)
    return evidence.suspects("misplaced", suspicion)


def _missing(evidence: _Evidence, matches: Matches) -> list[Suspect]:
    """Find confident boxes on which no object lies."""
    boxes, same_class, iou = evidence.boxes, evidence.same_class, evidence.iou
    is_hit = matches.hit[evidence.rows] >= 0
    is_false = matches.counted[evidence.rows] & ~is_hit & ~boxes.further
    # An object that has its own box explains a second one less well.
    has_own_box = evidence.support(same_class & (iou >= _GOOD_IOU)) > 0.25
    may_be_another = has_own_box & ~same_class & (iou < 0.85)  # as a rider is on a bicycle
    overlap = evidence.best_for_boxes(iou * np.where(may_be_another, 0.5, 1))
    # A box may be a part of an object of its class, or a group of several.
    found, labelled = boxes.boxes[evidence.box], evidence.objects.boxes[evidence.object]
    share_of_smaller = shared_areas(found, labelled) / np.maximum(np.minimum(areas(found), areas(labelled)), 1e-9)
    nesting = evidence.best_for_boxes(same_class * share_of_smaller * np.where(has_own_box, 0.6, 1))
    suspicion = 0.7 * is_false * boxes.scores**0.75 * _ramp(overlap, _GOOD_IOU, HIT_IOU) * _ramp(nesting, 1.2, 0.5)
    # Where most boxes of a class are false, the model is poor at it or the class was not labelled at all.
    suspicion *= _ramp(_class_precision(boxes, is_hit, is_false), 0, 0.3)[boxes.classes] * _size_factor(boxes.boxes)
    rows = np.flatnonzero(suspicion >= LEAST_SUSPICION).tolist()
    return [
        Suspect(float(suspicion[row]), "missing", int(boxes.image[row]), -1, int(evidence.rows[row])) for row in rows
    ]


def _class_precision(boxes: BoxTable, is_hit: Bools, is_false: Bools) -> Floats:
    """Return each class's precision, with confident boxes counting most. A class with few boxes is trusted."""
    weights = boxes.scores**2
    hits = np.bincount(boxes.classes, weights * is_hit) + 2
    precision: Floats = hits / (hits + np.bincount(boxes.classes, weights * is_false))
    return precision


def _size_factor(boxes: Floats) -> Floats:
    """Discount small boxes, on which models err most and a label is hardest to judge."""
    return 0.4 + 0.6 * _ramp(np.sqrt(np.abs(areas(boxes))), 16, 64)


def _ramp(values: Floats, zero_at: float, one_at: float) -> Floats:
    ramp: Floats = np.clip((values - zero_at) / (one_at - zero_at), 0, 1)
    return ramp


def _maximum_by(groups: Ints, values: Floats, count: int) -> Floats:
    best = np.zeros(count)
    np.maximum.at(best, groups, values)
    return best
