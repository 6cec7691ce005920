"""Boxes as a record stores them."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from detpost.arrays import BOX_DECIMALS
from detpost.core.boxes import EDGES
from detpost.core.tracks import NO_TRACK, SAME_CLASS, TrackColumns
from detpost.shapes.table import SHAPES

if TYPE_CHECKING:
    from detpost.core.detections import Detections


def as_stored(found: "Detections") -> "Detections":
    """Round as the file does, and sort by the rounded values, so that reading it back changes nothing."""
    scores = found.top_scores.astype(np.float64)
    # Four significant digits: at a threshold of 0.001, four decimals would tie so many scores that AP moved.
    unit = 10.0 ** np.maximum(3 - np.floor(np.log10(np.maximum(scores, 1e-18))), 4)
    boxes = found.boxes.astype(np.float64).round(BOX_DECIMALS)
    rounded = np.rint(scores * unit) / unit
    bands = None if found.bands is None else np.round(found.bands.astype(np.float64), BOX_DECIMALS)
    shapes = {name: SHAPES[name].rounded(column) for name, column in found.shapes.items()}
    cut_off_at = math.ceil(found.cut_off_at * 1e4) / 1e4
    stored = replace(found, boxes=boxes, top_scores=rounded, bands=bands, shapes=shapes, cut_off_at=cut_off_at)
    return stored.in_report_order()


def rows_with_further_labels(found: "Detections") -> list[int]:
    if found.top_classes.shape[1] == 1:
        return []
    return list(np.flatnonzero((found.top_classes[:, 1:] >= 0).any(1)).tolist())


def box_entries(found: "Detections") -> list[dict[str, Any]]:
    if not len(found):
        return []
    rows = zip(found.boxes.tolist(), found.class_ids.tolist(), found.labels, found.scores.tolist(), strict=True)
    entries: list[dict[str, Any]] = [
        {"box": box, "class_id": class_id, "label": label, "score": score, "also": []}
        for box, class_id, label, score in rows
    ]
    for row in rows_with_further_labels(found):
        for class_id, score in found.also(row):
            entries[row]["also"].append({"class_id": class_id, "label": found.label(class_id), "score": score})
    if found.bands is not None:
        for row in np.flatnonzero(np.isfinite(found.bands).all((1, 2))).tolist():
            entries[row]["bands"] = dict(zip(EDGES, found.bands[row].tolist(), strict=True))
    for name, column in found.shapes.items():
        for entry, shape in zip(entries, SHAPES[name].to_json(column), strict=True):
            if shape is not None:
                entry[SHAPES[name].json_key] = shape
    if found.tracks is not None:
        _add_tracks(entries, found, found.tracks)
    return entries


def _add_tracks(entries: list[dict[str, Any]], found: "Detections", tracks: TrackColumns) -> None:
    columns = (column.tolist() for column in vars(tracks).values())
    for entry, track, interpolated, from_below, detected_as in zip(entries, *columns, strict=True):
        if track != NO_TRACK:
            entry["track"] = track
        if interpolated:
            entry["interpolated"] = True
        if from_below:
            entry["from_below"] = True
        if detected_as != SAME_CLASS:
            entry["detected_as"] = {"class_id": detected_as, "label": found.label(detected_as)}


def output_flags(found: "Detections") -> dict[str, Any]:
    """Return the keys which say that boxes may be missing."""
    fields: dict[str, Any] = {}
    if found.capped:
        fields["capped"] = True
    elif found.cut_off_at:
        fields["cut_off_at"] = found.cut_off_at
    if found.invalid:
        fields["invalid"] = found.invalid
    return fields
