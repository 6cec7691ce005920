"""Run the plausible ways of preparing an image, and rank them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from detpost.core.boxes import overlaps
from detpost.core.detections import Detections, Pixels
from detpost.core.record import Record
from detpost.core.signature import ImagePort
from detpost.detector.api import Detector
from detpost.detector.engine import Engine
from detpost.errors import ImageError, ModelError, UsageError
from detpost.media.images import read_image
from detpost.model.card import Input
from detpost.model.preprocess import value_tables
from detpost.post.finish import finish_boxes

_VALUES = (
    (255.0, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    (1.0, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    (255.0, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    (255.0, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),  # -1..1
)
_FACTS = ("color", "divide", "mean", "std", "resize")
_SAME_BOX = 0.5
# Too wide a range floods YOLOv8 with boxes, some of which match by chance; their number must not win.
_MOST_COUNTED, _LEAST_CONFIRMED = 5, 1 / 3
# A lead below this share of the best merit is too close to call. By confidence, the true way of real models
# trailed a wrong colour order or resize by nearly as much.
_CLOSE_BY_CONFIDENCE, _CLOSE_BY_AGREEMENT = 0.25, 0.03


@dataclass(frozen=True)
class Trial:
    flags: str
    current: bool  # what detpost does without further flags
    merit: float  # the mean over the images
    boxes: int
    close: bool  # the images cannot tell it from the best
    error: str | None


def variants(spec: Input, port: ImagePort, held: Collection[str] = ()) -> list[Input]:
    """Return the ways that feed this model different numbers, `spec` first. The `held` facts are not varied."""
    found = [spec]
    own = (spec.divide, *((spec.mean, spec.std) if spec.color == "rgb" else (spec.mean[::-1], spec.std[::-1])))
    colors = ("rgb", "bgr") if port.channels == 3 and "color" not in held else (spec.color,)
    for color, (divide, mean, std), resize in product(colors, (own, *_VALUES), (spec.resize, "letterbox", "stretch")):
        order = 1 if color == "rgb" else -1  # a channel keeps its own mean wherever it goes
        facts = zip(_FACTS, (color, divide, mean[::order], std[::order], resize), strict=True)
        variant = replace(spec, **{key: value for key, value in facts if key not in held})
        if not any(_feed_alike(variant, other, port) for other in found):
            found.append(variant)
    return found


def _feed_alike(a: Input, b: Input, port: ImagePort) -> bool:
    same_values = np.allclose(value_tables(a, port), value_tables(b, port), atol=0.015, rtol=0)
    return (a.color, a.resize) == (b.color, b.resize) and same_values


def flags_for(spec: Input) -> str:
    mean, std = (
        ",".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1]))
        for values in (spec.mean, spec.std)
    )
    return f"--color {spec.color} --resize {spec.resize} --divide {spec.divide:g} --mean {mean} --std {std}"


def references_for(paths: Iterable[Path], records: Iterable[Record], run: Path) -> dict[Path, Record]:
    """Pair each image with the record whose key is the longest tail of its path."""
    by_key = {record.image: record for record in records if record.error is None}
    paired = {}
    for path in paths:
        spellings = path.absolute().parts, path.resolve().parts
        tails = ("/".join(parts[start:]) for parts in spellings for start in range(len(parts)))
        if (key := next((tail for tail in tails if tail in by_key), None)) is None:
            raise UsageError(f"{run} has no result for {path}; give --try the pictures of that run")
        paired[path] = by_key[key]
    if not any(len(record.detections) for record in paired.values()):
        raise UsageError(f"{run} has no boxes in these pictures, so there is nothing to agree with")
    return paired


def rank(detector: Detector, paths: Iterable[Path], references: Mapping[Path, Record] | None = None) -> list[Trial]:
    """Return the variants, the best first: by agreement with the references if given, else by confidence."""
    session, card = detector.deployment.engine.session, detector.card
    held = [key for key in _FACTS if getattr(detector.settings, key) is not None]
    engines = [
        Engine(session, replace(card, input=variant)) for variant in variants(card.input, session.signature.image, held)
    ]
    rows, boxes, errors = [], np.zeros(len(engines), int), dict[int, str]()
    for path in paths:
        try:
            pixels = read_image(path)
        except ImageError as error:
            raise UsageError(f"{path}: {error}; leave it out of --try") from error
        row = np.zeros(len(engines))
        for index, engine in enumerate(engines):
            try:
                found = _detect(detector, engine, pixels)
                if references is None:
                    row[index] = confidence(found, _detect(detector, engine, pixels[:, ::-1].copy()), pixels.shape[1])
                else:
                    row[index] = agreement(found, references[path].detections)
                boxes[index] += len(found)
            except (ImageError, ModelError) as error:
                errors.setdefault(index, str(error))
        rows.append(row)
    merits = np.array(rows)
    merits[:, list(errors)] = 0
    means = merits.mean(axis=0)
    order = sorted(range(len(engines)), key=lambda index: (index in errors, -means[index]))
    margin = means.max() * (_CLOSE_BY_CONFIDENCE if references is None else _CLOSE_BY_AGREEMENT)
    leads = merits[:, order[:1]] - merits
    noise = 2 * leads.std(axis=0, ddof=1) / np.sqrt(len(leads)) if len(leads) > 1 else 0
    close = leads.mean(axis=0) <= np.maximum(margin, noise)
    close = means >= means[close].min()  # what outranks a close one is close too
    return [
        Trial(flags_for(engines[i].card.input), i == 0, float(means[i]), int(boxes[i]), bool(close[i]), errors.get(i))
        for i in order
    ]


def _detect(detector: Detector, engine: Engine, pixels: Pixels) -> Detections:
    image, selection = engine.prepare(pixels), detector.selection
    kept, labelled = engine.run([image], selection)[0], detector.identity.classes is None
    found = finish_boxes(kept, labelled, detector.names, image.placement, engine.card.output.units, selection)
    if isinstance(found, ImageError):
        raise found
    return found[selection.above(found.scores)]


def confidence(found: Detections, in_mirror: Detections, width: int) -> float:
    """Sum up the boxes that the mirrored image confirms: a wrong range makes many confident ones that it does not."""
    mirrored = in_mirror.with_boxes(in_mirror.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0])
    pairs = _pairs(found, mirrored)
    confirmed = 2 * len(pairs) / max(1, len(found) + len(mirrored))
    if confirmed < _LEAST_CONFIRMED:
        return 0.0
    return confirmed * sum(sorted(iou * a * b for iou, a, b in pairs)[-_MOST_COUNTED:])


def agreement(found: Detections, reference: Detections) -> float:
    """Return 1 for the same boxes with the same scores, and 0 where no box is shared."""
    count = len(found) + len(reference)
    return 2 * sum(iou * (1 - abs(a - b)) for iou, a, b in _pairs(found, reference)) / count if count else 1.0


def _pairs(a: Detections, b: Detections) -> list[tuple[float, float, float]]:
    """Match boxes of one class, the best overlap first. Return each pair's IoU and scores."""
    same: NDArray[Any] = a.class_ids[:, None] == b.class_ids
    if a.names and set(a.names.values()) & set(b.labels):  # another model may number the same classes otherwise
        same = np.array(a.labels, str)[:, None] == np.array(b.labels, str)
    iou = overlaps(a.boxes[:, None].astype(float), b.boxes[None].astype(float)) * same
    pairs = []
    while iou.size and (best := float(iou.max())) >= _SAME_BOX:
        row, column = np.unravel_index(iou.argmax(), iou.shape)
        pairs.append((best, float(a.scores[row]), float(b.scores[column])))
        iou[row], iou[:, column] = 0, 0
    return pairs
