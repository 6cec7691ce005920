"""`detpost bundle`: build one self-contained ONNX file, check it against the original, and write it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import msgspec
import onnx

from detpost.arrays import Pixels
from detpost.bundling import check
from detpost.bundling.assemble import Parts, assemble
from detpost.bundling.network import load_network
from detpost.core.candidates import Selection
from detpost.core.keywords import public
from detpost.core.text import counted
from detpost.detector.api import Detector
from detpost.detector.engine import all_outputs
from detpost.detector.probe import PROBE_IMAGE
from detpost.detector.selection import box_limits
from detpost.errors import ImageError, ModelError, Notice, UsageError, warn
from detpost.jobs.detect.start import examples_of
from detpost.jobs.model_file import CardOptions, check_model_output, model_bytes, model_files, save_model
from detpost.jobs.progress import Progress, unwatched
from detpost.media.images import read_image
from detpost.model import bundled
from detpost.model.preprocess import resize
from detpost.model.sources import find_model
from detpost.runs.sources import collect, given_paths
from detpost.settings import MAX_CONFIDENT, Conf, PathLike, check_one_conf

LEAST_AGREEMENT = 0.95
DISAGREES = "bundle-disagrees"  # the code of the error for a failed check
_MOST_IMAGES = 20
# Where the images hold no box above the threshold, the same graph is checked on its weak boxes.
_WEAK_BOXES = Selection(conf=0.001, floor=0.0005, max_det=20)
_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the added nodes
_KEPT_METADATA = ("author", "license")  # the rest describes the original's ports, and may hold local paths

_Image = tuple[str, Callable[[], Pixels]]  # its name, and how to read it


class BundleOptions(CardOptions, total=False):
    """The options of `detect` that a bundle can hold."""

    conf: Conf
    iou: float | None
    max_det: int | None
    agnostic_nms: bool
    no_shapes: bool


@dataclass(frozen=True)
class Bundled:
    """A bundle that was written, and the evidence for it.

    Attributes:
        out: The file.
        outputs: The shape of each output.
        names: The class names by id.
        agreement: The share of the checked boxes that both the bundle and the original gave.
    """

    out: Path
    bytes: int
    outputs: dict[str, list[int | str]]
    names: list[str]
    conf: float
    iou: float | None
    max_det: int
    images: int  # that were checked
    boxes: int  # that the bundle or the original gave for them
    agreement: float
    checked_conf: float  # lower than `conf` if the images held no box above that

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return vars(self) | {"out": str(self.out)}

    def __str__(self) -> str:
        overlap = "" if self.iou is None else f", iou {self.iou:g}"
        weak = ""
        if self.checked_conf < self.conf:
            weak = f" (at conf {self.checked_conf:g}, as none was above {self.conf:g})"
        return (
            f"wrote {self.out} ({self.bytes / 1e6:.1f} MB): image -> {', '.join(self.outputs)}\n"
            f"built in: conf {self.conf:g}{overlap}, at most {self.max_det:,} boxes\n"
            f"checked: {self.agreement:.1%} of {counted(self.boxes, 'box', 'boxes')} agree with the original on "
            f"{counted(self.images, 'image')}{weak}"
        )


@public
def bundle(
    model: PathLike | None = None,
    out: PathLike | None = None,
    *,
    images: PathLike | Iterable[PathLike] | None = None,
    progress: Progress = unwatched,
    **options: Unpack[BundleOptions],
) -> Bundled:
    """Write one ONNX file that takes RGB pixels of any size and returns the final boxes.

    The bundle is first compared with the original on `images`, or on built-in ones. If fewer than 95% of the boxes
    agree, nothing is written and ModelError is raised.
    """
    if out is None:
        raise UsageError("bundle needs the file to write, such as out='app.onnx'")
    check_one_conf(options.get("conf"), "bundle")
    path = Path(out).expanduser()
    source = find_model(model, options.get("card"))
    check_model_output(path, "bundle", source.path)
    examples, checked = _images(images)
    with Detector(source, examples=examples, device="cpu", **options) as detector:
        parts = _parts_of(detector)
        selection = replace(detector.selection, max_det=options.get("max_det") or MAX_CONFIDENT)
        built_in = _built_in(detector, selection)
        content, outputs = _build(detector, parts, selection, built_in)
        image_count, counts = _compare(detector, content, selection, progress(checked, total=len(checked)))
        checked_conf = selection.conf
        if not counts.total and selection.conf > _WEAK_BOXES.conf:
            checked_conf = _WEAK_BOXES.conf
            weak = replace(selection, conf=checked_conf, floor=_WEAK_BOXES.floor, max_det=_WEAK_BOXES.max_det)
            image_count, counts = _compare(detector, assemble(parts, weak).SerializeToString(), weak, checked)
    _require_agreement(source.name, counts)
    save_model(path, content, "bundle", source.path)
    return Bundled(
        out=path,
        bytes=len(content),
        outputs=outputs,
        names=_class_names(detector),
        conf=built_in.conf,
        iou=built_in.iou,
        max_det=selection.max_det,
        images=image_count,
        boxes=counts.total,
        agreement=counts.agreeing / counts.total,
        checked_conf=max(checked_conf, detector.baked.conf or 0),
    )


def _images(given: PathLike | Iterable[PathLike] | None) -> tuple[list[Path], list[_Image]]:
    """Return the files to identify the model on, and the images to check the bundle on."""
    named = given_paths(given or ())
    if not named:
        return [], _built_in_images()
    sources = collect(named)
    keys = sources.spread(_MOST_IMAGES)
    return examples_of(sources), [(key, partial(read_image, sources.root / key)) for key in keys]


def _built_in_images() -> list[_Image]:
    """Return the probe image, which is wide; its left half, which is tall; and a large, mirrored copy."""
    wide = read_image(PROBE_IMAGE)
    height, width = wide.shape[:2]
    views = wide, wide[:, : width // 2], resize(wide[:, ::-1].copy(), (3 * width, 3 * height), "cubic")
    return [("the built-in image", view.copy) for view in views]


def _parts_of(detector: Detector) -> Parts:
    deployment = detector.deployment
    session = deployment.engine.session
    name = detector.source.name
    if bundled.KEY in session.signature.metadata:
        raise ModelError(f"{name} is a bundle already; to change what is built in, bundle the original model again")
    if sum(file.stat().st_size for file in model_files(deployment.path)) > _LARGEST_FILE:
        raise ModelError(f"{name} is too large for a bundle: one ONNX file holds at most 2 GiB")
    example = all_outputs(session, detector.card.input, detector.prepare(read_image(PROBE_IMAGE)))
    limits = box_limits(deployment.path, deployment.file, session.signature, detector.identity)
    return Parts(load_network(deployment.path), session.signature, detector.card, example, limits)


def _built_in(detector: Detector, selection: Selection) -> bundled.BuiltIn:
    """Combine the bundle's thresholds with those that the model had."""
    card = detector.card
    baked = detector.baked
    takes_iou = card.output.nms or "iou" in card.input.extra.values()
    return bundled.BuiltIn(
        conf=max(selection.conf, baked.conf or 0),
        iou=selection.iou if takes_iou else baked.iou,
        nms=card.output.nms or baked.nms,
        max_det=selection.max_det,
        agnostic_nms=card.output.nms and selection.agnostic,
    )


def _build(
    detector: Detector, parts: Parts, selection: Selection, built_in: bundled.BuiltIn
) -> tuple[bytes, dict[str, list[int | str]]]:
    """Return the bundle's file, and the shapes of its outputs."""
    model = assemble(parts, selection)
    outputs = {
        port.name: [axis.dim_param or axis.dim_value for axis in port.type.tensor_type.shape.dim]
        for port in model.graph.output
    }
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key in _KEPT_METADATA}
    metadata |= {"names": json.dumps(_class_names(detector)), bundled.KEY: msgspec.json.encode(built_in).decode()}
    onnx.helper.set_model_props(model, metadata)
    points = int(outputs["keypoints"][1]) if "keypoints" in outputs else None
    content = model_bytes(model, bundled.bundle_identity(detector.identity, selection.conf, points), "bundle")
    try:
        onnx.checker.check_model(content)
    except onnx.checker.ValidationError as error:
        raise ModelError(f"the bundle of {detector.source.name} would not be valid ONNX: {error}") from error
    return content, outputs


def _class_names(detector: Detector) -> list[str]:
    """List the names by class id. A class without a name has its id, as in a report."""
    count = len(detector.card.names or ()) or detector.identity.classes or 0
    return [detector.names.get(class_id, str(class_id)) for class_id in range(count)]


def _compare(
    detector: Detector, content: bytes, selection: Selection, images: Iterable[_Image]
) -> tuple[int, check.CheckCounts]:
    """Return the number of images that could be used, and how many of their boxes agree."""
    session = check.PlainSession(content)
    used = 0
    counts = check.CheckCounts()
    for name, read in images:
        try:
            pixels = read()
            expected = check.expected_boxes(detector, pixels, selection)
        except ImageError as error:
            warn(Notice("image-skipped", f"{name} is left out of the check: {error}"))
            continue
        used += 1
        counts += check.count_agreeing(expected, session(pixels), selection)
    if not used:
        raise UsageError("none of the images could be used to check the bundle; pass others with --images")
    return used, counts


def _require_agreement(name: str, counts: check.CheckCounts) -> None:
    if not counts.total:
        raise ModelError(
            f"{name} finds nothing in these images, so its bundle cannot be checked and was not written; "
            "pass images of its objects with --images"
        )
    if counts.agreeing < LEAST_AGREEMENT * counts.total:
        raise ModelError(
            f"the bundle was not written: only {counts.agreeing} of {counts.total} boxes agree with those of {name} "
            f"within IoU {check.LEAST_IOU} and {check.SCORE_TOLERANCE} in score, and {LEAST_AGREEMENT:.0%} must",
            code=DISAGREES,
        )
