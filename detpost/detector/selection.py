"""From the options to a `Selection`, and the warnings about it."""

from collections.abc import Mapping
from pathlib import Path

from detpost.core.candidates import GRID_CODINGS, Selection
from detpost.core.detections import Detections
from detpost.core.labels import class_ids_for, sharing_a_name, thresholds_for, unused_thresholds
from detpost.core.signature import Signature
from detpost.core.text import counted, first_few
from detpost.errors import Notice, log
from detpost.graph.baked import Baked, baked_thresholds
from detpost.graph.box_limits import nms_limits
from detpost.graph.scan import RAGGED, GraphFile
from detpost.model.bundled import built_in_of
from detpost.model.identity import Identity
from detpost.settings import DEFAULT_IOU, DEFAULT_MAX_DET, Settings, parse_conf


def selection_for(
    settings: Settings, names: Mapping[int, str], classes: int | None, card_conf: float | None = None
) -> Selection:
    wanted = None if settings.classes is None else class_ids_for(settings.classes, names, classes)
    by_class = thresholds_for(parse_conf(settings.conf)[1], names, classes)
    return Selection(
        *settings.thresholds(card_conf, by_class.values()),
        DEFAULT_IOU if settings.iou is None else float(settings.iou),
        int(settings.max_det or DEFAULT_MAX_DET),
        int(settings.top_k),
        wanted,
        bool(settings.agnostic_nms),
        bool(settings.multi_label),
        sharing_a_name(names),
        keeps_confident=settings.max_det is None,
    ).with_thresholds(by_class)


def thresholds_in(path: Path, file: GraphFile, signature: Signature) -> Baked:
    """Return the thresholds that are built into a model. A bundle states them."""
    built_in = built_in_of(signature.metadata)
    if built_in is None:
        return baked_thresholds(path, file)
    return Baked(built_in.nms, built_in.conf, built_in.iou, built_in.max_det, built_in.agnostic_nms)


def box_limits(path: Path, file: GraphFile, signature: Signature, identity: Identity) -> frozenset[int]:
    """Return the numbers of boxes at which a model that selects its own has no room for more."""
    if identity.card.output.nms:
        return frozenset()
    built_in = built_in_of(signature.metadata)
    if built_in is not None:
        return frozenset([built_in.max_det])
    is_declared = any(
        len(port.shape) == 3 and port.shape[1] == identity.rows and port.shape[2] for port in signature.outputs
    )
    has_fixed_rows = is_declared or not file.operators & RAGGED
    slots = [identity.rows] if has_fixed_rows and identity.rows else []
    return frozenset([*slots, *nms_limits(path, file)])


def selection_notices(selection: Selection, names: Mapping[int, str]) -> list[Notice]:
    notices = _merge_notice(selection, names), unused_thresholds(dict(selection.by_class), selection.classes, names)
    return [notice for notice in notices if notice is not None]


def idle_padding(settings: Settings, resize: str) -> list[Notice]:
    """Return a notice for each option that was given for the padding of an image that gets none."""
    given = [name for name in ("place", "pad", "rounding") if getattr(settings, name) is not None]
    if resize != "stretch":
        return []
    return [Notice("no-effect", f"--{name} has no effect with --resize stretch") for name in given]


def idle_decoding(settings: Settings, identity: Identity) -> list[Notice]:
    """Return a notice for each option that was given for a step which the model does itself."""
    messages = []
    if settings.multi_label and identity.classes is None:
        messages.append("--multi-label has no effect: the model chooses each box's class itself")
    if settings.anchors is not None and identity.card.output.coding not in GRID_CODINGS:
        messages.append("--anchors has no effect: the model decodes its boxes itself")
    return [Notice("no-effect", message) for message in messages]


def _merge_notice(selection: Selection, names: Mapping[int, str]) -> Notice | None:
    if not selection.merged:
        return None
    groups = [f"{names[group[0]]} ({first_few(list(map(str, group)))})" for group in selection.merged]
    return Notice("merged-classes", f"classes that share a name count as one, under the first id: {first_few(groups)}")


def warn_of_losses(found: Detections) -> None:
    if found.capped:
        log.warning("--max-det or the model's own limit cut boxes off; raise it, or use a small --tile")
    if found.invalid:
        log.warning("%s of the model's output held NaN or infinity", counted(found.invalid, "row"))
