"""A comparison as one HTML page. Each part has a budget in bytes, and together they stay near 3 MB."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detpost.arrays import Ints
from detpost.core.local_paths import hide_local_paths
from detpost.core.text import counted
from detpost.diff import changes, summary
from detpost.diff.changes import Change, ChangedBox, ImageChanges
from detpost.diff.classify import HARMLESS, SERIOUS, Kind
from detpost.diff.compare import Comparison
from detpost.diff.gates import GateResult, passes
from detpost.errors import ImageError
from detpost.evaluation.thumbnails import pair_thumbnail
from detpost.pages.build import build_page, shorten, take_bytes
from detpost.runs.report import box_line
from detpost.shapes.table import svg_paths

MOST_IMAGES = 40
MOST_BOXES = 300  # of one image
_MOST_POINTS = 4_000
_MOST_CLASSES = 500
_MOST_PROBLEMS = 200
_THUMBNAIL_BYTES = 42_000
_BOXES_BYTES = 800_000
_IMAGE_BOXES_BYTES = 100_000
_POINTS_BYTES = 200_000
_CLASSES_BYTES = 80_000
_LIST_BYTES = 25_000
# Lengths, in characters.
_LABEL = 80
_NAME = 200
_SENTENCE = 600


def page(
    comparison: Comparison,
    images: Path | None = None,
    gates: Sequence[GateResult] = (),
    truth: Sequence[str] = (),
    local_paths: Sequence[Path] = (),
) -> str:
    """Build the page. Images are looked for in `images`, then in the two sides' folders.

    `truth` has the ground truth's lines of the text report. No folder of `local_paths` or of the sides is shown.
    """
    builder = _PageBuilder(comparison, images, [*summary.input_paths(comparison), *local_paths])
    data = builder.data(gates, truth)
    title = " · ".join([*data["gates"][:1], f"detpost diff: {data['verdict']}"])
    return build_page(__package__, "page", title, data)


@dataclass(frozen=True)
class _PageBuilder:
    comparison: Comparison
    image_folder: Path | None
    local_paths: Sequence[Path]

    def data(self, gates: Sequence[GateResult], truth: Sequence[str]) -> dict[str, Any]:
        """Return what page.js finds as DATA. Its "totals" give each list's length before it was cut."""
        comparison = self.comparison
        data = self._summary()
        data["passed"] = passes(comparison, gates)
        data["failing"] = sum(not gate.passed for gate in gates)  # they are listed first
        totals = data["totals"] = {}
        sentences = {
            "gates": summary.gate_lines(comparison, gates),
            "truth": truth,
            "warnings": comparison.warnings,
            "notes": comparison.notes,
        }
        for name, lines in sentences.items():
            data[name] = take_bytes((self._text(line, _SENTENCE) for line in lines), _LIST_BYTES)
            totals[name] = len(lines)

        data["settings"] = self._rows([row.topic, row.name, row.a, row.b] for row in comparison.settings)
        data["problems"] = self._rows([row.title, row.what] for row in comparison.problems[:_MOST_PROBLEMS])
        classes = changes.by_class(comparison)
        short_classes = (row | {"label": shorten(str(row["label"]), _LABEL)} for row in classes[:_MOST_CLASSES])
        data["classes"] = take_bytes(short_classes, _CLASSES_BYTES)
        totals |= {"settings": len(comparison.settings), "problems": len(comparison.problems), "classes": len(classes)}

        ranked = changes.ranked_images(comparison)
        data["images"] = self._images(ranked[:MOST_IMAGES])
        totals["images"] = len(ranked)
        blank = sum(image["thumbnail"] is None for image in data["images"])
        if blank:
            data["missing"] = (
                f"No image was found for {counted(blank, 'image')}, so the boxes are drawn on a blank field. "
                "Pass the images' folder with --images."
            )
        data["points"], totals["points"] = [], 0
        if comparison.rules.compares_scores:
            data["points"] = take_bytes(self._points(ranked[: len(data["images"])]), _POINTS_BYTES)
            totals["points"] = len(comparison.outcome.kinds)
        return data

    def _text(self, text: str, most: int = _NAME) -> str:
        return shorten(hide_local_paths(text, self.local_paths), most)

    def _rows(self, rows: Iterable[list[str]]) -> list[list[str]]:
        return take_bytes(([self._text(cell) for cell in row] for row in rows), _LIST_BYTES)

    def _summary(self) -> dict[str, Any]:
        comparison = self.comparison
        kinds = [kind for kind in (*SERIOUS, *HARMLESS, Kind.UNCHANGED) if kind != Kind.RESHAPED or comparison.shapes]
        causes = [
            {key: getattr(cause, key) for key in ("bug", "explains", "of", "left", "proven", "shape")}
            | {"detail": shorten(cause.detail, _SENTENCE)}
            for cause in comparison.causes
        ]
        # Causes and replays name no file. Their formulas and tensor names only look like paths.
        return {
            "verdict": self._text(summary.verdict(comparison), _SENTENCE),
            "same": comparison.same,
            "sides": [[self._text(str(side.path)), side.format] for side in comparison.aligned.sides],
            "threshold": comparison.rules.threshold,
            "scored": comparison.rules.compares_scores,
            "kinds": [kind.word for kind in kinds],
            "measure": changes.shape_measure(comparison),
            "counts": comparison.counts,
            "statistics": changes.statistics(comparison),
            "causes": causes,
            "replay": [shorten(line, _SENTENCE) for line in summary.replay_lines(comparison)],
        }

    def _points(self, images_on_page: Ints) -> Iterator[list[Any]]:
        """Yield A's score, B's (None for no box), the kind, the label and the image's place on the page, or -1."""
        comparison = self.comparison
        outcome = comparison.outcome
        places = {image: place for place, image in enumerate(images_on_page.tolist())}
        classes, images = comparison.column("classes"), comparison.column("image")

        def score(side: int, row: int) -> float | None:
            return None if row < 0 else round(float(comparison.aligned.tables[side].scores[row]), 3)

        # In a scattered order, so that any beginning of it is a fair sample.
        entries = np.argsort(np.arange(len(outcome.kinds)) * 0.6180339887 % 1)[:_MOST_POINTS]
        for entry in entries.tolist():
            scores = score(0, outcome.a[entry]), score(1, outcome.b[entry])
            label = shorten(comparison.aligned.class_names[classes[entry]], _LABEL)
            yield [*scores, Kind(outcome.kinds[entry]).word, label, places.get(images[entry], -1)]

    def _images(self, indices: Ints) -> list[dict[str, Any]]:
        images = take_bytes(map(self._image, changes.image_changes(self.comparison, indices)), _BOXES_BYTES)
        for image, index in zip(images, indices.tolist(), strict=False):
            image |= self._background(index, image["sizes"])
        return images

    def _image(self, image: ImageChanges) -> dict[str, Any]:
        """Keep the most urgent changes that fit, in their order on the image."""
        places = sorted(range(len(image.changes)), key=lambda place: _urgency(image.changes[place]))[:MOST_BOXES]
        kept = take_bytes((self._change(image.changes[place]) for place in places), _IMAGE_BOXES_BYTES)
        return {
            "title": self._text(image.a.title),
            "sizes": [
                (record.width, record.height) if record.width else image.size_wh for record in (image.a, image.b)
            ],
            "changes": [change for _, change in sorted(zip(places, kept, strict=False))],
            "total": len(image.changes),
        }

    def _change(self, change: Change) -> dict[str, Any]:
        remarks = []
        if change.kind in (Kind.MOVED, Kind.SWAPPED) and change.iou:
            remarks.append(f"IoU {change.iou:.2f}")
        if change.reshaping:
            remarks.append(change.reshaping)
        if change.duplicate:
            remarks.append("duplicate")
        boxes = [self._box(change, 0, change.a, change.b), self._box(change, 1, change.b, change.a)]
        return {"kind": change.kind.word, "boxes": boxes, "remarks": remarks}

    def _box(
        self, change: Change, side: int, box: ChangedBox | None, partner: ChangedBox | None
    ) -> dict[str, Any] | None:
        if box is None:
            return None
        comparison = self.comparison
        table = comparison.aligned.tables[side]
        label = shorten(box.label, _LABEL)
        shown: dict[str, Any] = {
            "label": label,
            "score": f"{box.score:.0%}" if comparison.aligned.sides[side].coverage.has_scores else "",
            "edges": [round(edge, 1) for edge in box.box],
            "line": box_line(label, box.score, box.box),
        }
        if partner is not None and box.score < partner.score and not comparison.outcome.matched[change.entry]:
            threshold = comparison.rules.by_class.get(int(table.classes[box.row]), comparison.rules.threshold)
            if not table.listed[box.row] or box.score <= (threshold or 0):
                shown["below"] = True
        if table.shapes:
            shown["shapes"] = svg_paths({name: stack[box.row] for name, stack in table.shapes.items()})
        return shown

    def _background(self, index: int, sizes: list[tuple[int, int] | None]) -> dict[str, Any]:
        aligned = self.comparison.aligned
        # Sizes that only stand in for unknown ones say nothing of the image.
        stated = [(record.width, record.height) for record in aligned.pairs[index] if record.width]
        try:
            thumbnail = pair_thumbnail(aligned, index, stated, self.image_folder, _THUMBNAIL_BYTES)
        except ImageError as error:
            return {"thumbnail": None, "blank": self._text(str(error))}
        sizes = [size or thumbnail.size_wh for size in sizes]
        fits = [not stated or size == thumbnail.size_wh for size in sizes]
        return {"thumbnail": thumbnail.url, "sizes": sizes, "fits": fits}


def _urgency(change: Change) -> tuple[bool, bool, float]:
    return change.kind == Kind.UNCHANGED, change.kind in HARMLESS, -max(box.score for box in change.boxes)
