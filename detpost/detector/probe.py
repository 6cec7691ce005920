"""Identify a model by running it on a probe image, and on the user's images if it finds nothing there."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detpost.arrays import Pixels
from detpost.core import cache
from detpost.core.candidates import Candidates, Kept, Selection
from detpost.core.placement import Placement
from detpost.core.suffixes import is_video
from detpost.detector.engine import Prepared, host_feeds
from detpost.detector.runner import BudgetExhausted, Inference, InferenceBudget, Runner, open_edited_model
from detpost.errors import ImageError, ModelError, log
from detpost.graph.baked import baked_thresholds, replace_threshold
from detpost.graph.origins import Origins
from detpost.graph.scan import QUANTISED, GraphFile
from detpost.graph.weights import load_whole
from detpost.media.images import read_image
from detpost.media.video import read_frame
from detpost.model.card import Input
from detpost.model.identify.evidence import Clues
from detpost.model.identify.experiment import Experiment, OutOfInferences, Sample
from detpost.model.identify.identify import identify
from detpost.model.identify.measure import Measurement
from detpost.model.identify.refusals import SEARCH_LIMIT
from detpost.model.identify.scored_boxes import CONFIDENT, ScoredBoxes
from detpost.model.identify.views import ProbeImage, View
from detpost.model.identity import Identity
from detpost.model.preprocess import resize
from detpost.model.sources import Layer, ModelSource
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.runtime.plan import Plan
from detpost.runtime.session import Session
from detpost.settings import Levels, usable_cores

PROBE_IMAGE = Path(__file__).with_name("probe.jpg")
# Model-labelled: where several COCO and face detectors agree. Some take the cup with its saucer.
_FACE = (126, 49, 197, 135)
_OBJECTS = (
    ("person", (1, 11, 274, 398)),
    ("face", _FACE),
    ("cat", (302, 0, 530, 200)),
    ("dining table", (300, 199, 560, 398)),
    ("cup", (375, 207, 485, 366)),
    ("cup", (338, 206, 500, 393)),
)
_CLOSE_UP = 60, 0, 260, 200  # of the face, for models with small inputs
_LONGEST_SIDE = 1600  # of a user's image
_LOW_THRESHOLD = Selection(floor=0.05)  # for a graph that takes its threshold as an input
_MEASURED = Selection(0.1, 0.1, max_det=100, top_k=1)
_MOST_EXAMPLES = 32
# A count, so that the result does not depend on the machine. Of 114 models, the hardest took about half as many.
_MOST_INFERENCES = 400
_QUIET_SECONDS = 3
_MOST_COPIED_BYTES = 512 * 2**20  # tracing or editing a model holds several copies of the weights
_MOST_HELD_BYTES = 256 * 2**20  # of raw outputs, which several readings ask for
_INFERENCE_FAILED = "inference-failed"
_FOR_WANT_OF_ROWS = ("failed-test", "unknown-layout", "ambiguous-layout")  # refusals that more rows may overturn
_WEAK_THRESHOLDS = (5e-3, 1e-4, 1e-6)  # replace a graph's own, one by one, since NMS over many rows is slow


def probe(
    source: ModelSource,
    model_key: object,
    file: GraphFile,
    layers: Sequence[Layer],
    session: Session,
    examples: Sequence[Path],
    levels: Levels,
) -> tuple[Identity, bool]:
    """Identify a loaded model, and return also whether examples were asked for.

    The graph's trace is cached under `model_key`. Raises ModelError, with the model's name, if no reading fits.
    """
    signature = session.signature
    clues = Clues(signature, {**signature.metadata, **source.metadata}, file.operators)
    built_in = _probe_images()
    read = functools.cache(partial(_read_example, levels=levels))
    asked_for_examples = False

    def images() -> Iterator[ProbeImage]:
        nonlocal asked_for_examples
        yield from built_in
        asked_for_examples = True
        yield from filter(None, map(read, _spread(examples)))

    budget = _progress(source.name)
    budget.limit = _MOST_INFERENCES

    def identified_on(tested: Session) -> Identity:
        experiment = replace(experiment_for(tested, budget), trace=partial(_trace, session, model_key))
        try:
            return identify(clues, layers, experiment, images)
        except OutOfInferences as error:  # before or after the search, which drafts a card itself
            raise ModelError(str(error), code=SEARCH_LIMIT) from error

    try:
        identity = _on_enough_rows(identified_on, session)
    except ModelError as error:
        if error.code == _INFERENCE_FAILED and session.path.name == source.name:  # the session has named the file
            raise
        raise ModelError(f"{source.name}: {error}", code=error.code) from error
    return identity, asked_for_examples


def _on_enough_rows(identified_on: Callable[[Session], Identity], session: Session) -> Identity:
    """Identify a model. If its own threshold leaves too few rows for that, test a copy that gives weak ones too."""
    try:
        identity = identified_on(session)
    except ModelError as error:
        with_weak_rows = _with_weak_rows(identified_on, session) if error.code in _FOR_WANT_OF_ROWS else None
        if with_weak_rows is None:
            raise
        return with_weak_rows
    if identity.blind:
        return _with_weak_rows(identified_on, session) or identity
    return identity


def _with_weak_rows(identified_on: Callable[[Session], Identity], session: Session) -> Identity | None:
    baked = baked_thresholds(session.path, session.file).conf
    if baked is None or _is_too_large_to_copy(session):
        return None
    identity = None
    for threshold in (weak for weak in _WEAK_THRESHOLDS if weak < baked):
        model = load_whole(session.path)
        replace_threshold(model, baked, threshold)
        with suppress(ModelError):
            identity = identified_on(open_edited_model(model.SerializeToString(), Plan(threads=usable_cores())))
        if identity is not None and identity.status == "passed":
            break
    return identity


def measure_input(
    name: str, identity: Identity, session: Session, examples: Sequence[Path], levels: Levels
) -> Identity:
    """Adopt the alternatives to an identity's preprocessing that lead on the examples.

    Without examples, screen them on the probe.
    """
    card = identity.card
    example = functools.cache(partial(_read_example, levels=levels))  # most comparisons end after a few images

    def read(key: tuple[ProbeImage, bool]) -> Pixels:
        image, mirrored = key
        return image.pixels[:, ::-1].copy() if mirrored else image.pixels

    def summarise(inference: Inference) -> ScoredBoxes:
        kept = select_on_cpu(inference.candidates(card), _MEASURED)[0]
        boxes = inference.placement.to_image(kept.boxes, card.output.units)
        return ScoredBoxes(boxes, kept.scores[:, 0], kept.class_ids[:, 0])

    runner = Runner(session, read, summarise, _MEASURED, _progress(name))

    def find(source: Path | ProbeImage, spec: Input, mirrored: bool) -> ScoredBoxes:
        image = example(source) if isinstance(source, Path) else source
        if image is None:
            return ScoredBoxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
        found = runner.run((image, mirrored), spec)
        if not mirrored:
            return found
        width = image.size_wh[0]
        return found._replace(boxes=found.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0])

    if not examples:
        return Measurement(find, _probe_parts()).screened(identity)
    return Measurement(find, _spread(examples)).applied_to(identity)


def _spread(examples: Sequence[Path]) -> list[Path]:
    """Return the examples so that the first few come from all over, since a folder's neighbours are often alike."""
    order = np.argsort(np.arange(len(examples)) * 0.618 % 1)[:_MOST_EXAMPLES]
    return [examples[index] for index in order]


def _progress(name: str) -> InferenceBudget:
    """Return a counter of inferences that reports it when they take long."""
    budget = InferenceBudget()
    due = time.monotonic() + _QUIET_SECONDS

    def report() -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _QUIET_SECONDS
            log.info("%s: still identifying the model, after %d test inferences", name, budget.spent)

    budget.on_inference = report
    return budget


def identify_saved_outputs(arrays: Mapping[str, NDArray[Any]], layers: Sequence[Layer]) -> Identity:
    """Identify a model from outputs that another runtime saved. Only their shapes and values can be examined."""
    blank = ProbeImage("saved tensors", np.zeros((1, 1, 3), np.uint8))
    experiment = Experiment(lambda view, _: Sample(arrays, view.size_wh), strongest_rows, live=False)
    return identify(Clues(), layers, experiment, lambda: iter([blank]))


def experiment_for(session: Session, budget: InferenceBudget | None = None) -> Experiment:
    """Return an experiment that tests readings by running this session."""
    runners: list[Runner[View, Sample]] = []
    held_bytes = 0

    def summarise(inference: Inference) -> Sample:
        nonlocal held_bytes
        sample = _as_sample(inference)
        held_bytes += sum(array.nbytes for array in sample.arrays.values())
        return sample

    def run(view: View, spec: Input) -> Sample:
        nonlocal held_bytes
        if not runners or held_bytes > _MOST_HELD_BYTES:
            runners[:] = [Runner(session, View.render, summarise, _LOW_THRESHOLD, budget)]
            held_bytes = 0
        try:
            return runners[0].run(view, spec, _placement(view))
        except ModelError as error:
            raise ModelError(str(error), code=_INFERENCE_FAILED) from error
        except BudgetExhausted as error:
            message = f"the search for a reading stopped at its limit of {runners[0].budget.spent} test inferences"
            raise OutOfInferences(message) from error

    return Experiment(run, strongest_rows)


def _placement(view: View) -> Placement:
    """A model that takes the image's size is given an unusual one, so that its units and their order show."""
    width, height = view.size_wh
    return Placement((2 * width, 3 * height), view.size_wh, view.size_wh)


def _is_too_large_to_copy(session: Session) -> bool:
    files = [session.path, *(session.path.parent / name for name in session.file.external)]
    return sum(file.stat().st_size for file in files) > _MOST_COPIED_BYTES


def _trace(session: Session, model_key: object, view: View, spec: Input) -> Origins:
    has_convolutions = session.file.operators & {"Conv", *QUANTISED}
    if not has_convolutions or _is_too_large_to_copy(session):
        return Origins()
    key = [model_key, session.file.sha256, view.size_wh, spec.extra]
    stored = cache.recall("traces", key)
    if stored is not None:
        return Origins.from_json(stored)
    from detpost.graph.trace import trace_model

    signature = session.signature
    plain = Input(extra=spec.extra)
    feeds = host_feeds(signature, plain, [Prepared(view.render(), _placement(view))], _LOW_THRESHOLD)
    try:
        origins = trace_model(load_whole(session.path), feeds, signature.image.name, view.size_wh)
    except Exception as error:  # This is only evidence, and `onnx` cannot read all that ONNX Runtime can.
        log.debug("cannot trace the outputs of %s: %s", session.path, error)
        return Origins()
    cache.remember("traces", key, origins.to_json())
    return origins


def _as_sample(inference: Inference) -> Sample:
    numeric = {
        name: array
        for name, array in inference.outputs.items()
        if isinstance(array, np.ndarray) and array.dtype.kind in "fiu"
    }
    return Sample(numeric, inference.placement.input_wh, len(inference.batch), inference.placement.image_wh)


def strongest_rows(candidates: Candidates) -> Kept:
    """Return the first image's best rows, however weak, without NMS."""
    arrays: dict[str, Any] = {
        name: getattr(candidates, name) for name in ("boxes", "scores", "objectness", "class_ids", "counts", "owners")
    }
    first = replace(candidates, nms=False, **{name: array[:1] for name, array in arrays.items() if array is not None})
    for floor in (0.1, 0.01, 1e-3, 1e-5, 1e-9):
        kept = select_on_cpu(first, Selection(floor, floor, top_k=1))[0]
        if len(kept.boxes) >= min(100, first.scores.shape[1]) or kept.scores.max(initial=0) >= CONFIDENT:
            break
    return kept


def _probe_images() -> list[ProbeImage]:
    """Return the probe image, and a close-up of the face in it."""
    pixels = read_image(PROBE_IMAGE)
    left, top, right, bottom = _CLOSE_UP
    face = _FACE[0] - left, _FACE[1] - top, _FACE[2] - left, _FACE[3] - top
    close_up = ProbeImage("the probe image", pixels[top:bottom, left:right], (("face", face),))
    return [ProbeImage("the probe image", pixels, _OBJECTS), close_up]


def _probe_parts() -> list[ProbeImage]:
    """Return the probe image and the three photos that it is made of, and then their mirror images."""
    pixels = read_image(PROBE_IMAGE)
    height, width = (side // 2 for side in pixels.shape[:2])
    parts = [pixels, pixels[:, :width], pixels[:height, width:], pixels[height:, width:]]
    return [ProbeImage("the probe image", part[:, ::step].copy()) for step in (1, -1) for part in parts]


def _read_example(path: Path, levels: Levels) -> ProbeImage | None:
    try:
        pixels = read_frame(path, 0, levels=levels) if is_video(path.name) else read_image(path, levels=levels)
    except ImageError:
        return None  # the image's record will give the reason
    scale = min(1, _LONGEST_SIDE / max(pixels.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    return ProbeImage(path.name, resize(pixels, (width, height), "area"))
