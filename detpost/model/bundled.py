"""How detpost reads a model that `detpost bundle` wrote: its ports, and the limits that are built into it."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from detpost.errors import ModelError, UsageError
from detpost.model.card import SECTIONS, Card, Input, Output, ShapeSpec, Tensor, as_table
from detpost.model.identity import Fact, Identity
from detpost.model.sources import Layer, merge_layers

KEY = "detpost.bundle"
CUT_OFF_PORT = "cut_off_at"  # only for a model with room for a limited number of boxes
_PORTS = (
    Tensor("NC", ("boxes",), "boxes"),
    Tensor("N", ("scores",), "scores"),
    Tensor("N", ("class_ids",), "class_ids"),
)


class BuiltIn(Struct, frozen=True):
    """What a bundle's metadata says of its selection."""

    conf: Annotated[float, Meta(ge=0, le=1)]  # it gives no box at or below this
    iou: float | None  # None if it suppresses nothing, or at an unknown overlap
    nms: bool
    max_det: Annotated[int, Meta(ge=1)]  # with so many boxes, more may have been cut off
    agnostic_nms: bool = False


def built_in_of(metadata: Mapping[str, str]) -> BuiltIn | None:
    """Return a bundle's limits, or None for any other model."""
    if KEY not in metadata:
        return None
    try:
        return msgspec.json.decode(metadata[KEY], type=BuiltIn)
    except msgspec.DecodeError as error:
        raise ModelError(f"the bundle's metadata ({KEY}) is damaged: {error}; bundle the model again") from error


def bundle_identity(original: Identity, conf: float, points: int | None) -> Identity:
    """Describe the bundle of a model. `points` is its number of keypoints."""
    kind = None if original.card.shapes is None else original.card.shapes.kind
    shapes = None
    if kind == "masks":
        shapes = ShapeSpec(kind, masks=kind)
    elif kind is not None:
        count, values = (4, 2) if kind == "rotated" else (points, 3)
        table = {"kind": kind, "points": count, "values": values, "origin": "plain"}
        shapes = replace(msgspec.convert(table, ShapeSpec), tensor=Tensor("NPC", ("keypoints",), kind))
    card = Card(
        layout="custom",
        conf=conf,
        names=original.card.names,
        input=Input(size=original.card.input.size, resize="none", divide=1),  # the size is that of a tile
        output=Output(_PORTS, coding="xyxy", nms=False),
        shapes=shapes,
    )
    facts = {key: original.facts[key] for key in ("names", "test")}
    return Identity(card, facts, rows=0, classes=None, status=original.status)


def with_overrides(identity: Identity, layers: Sequence[Layer]) -> Identity:
    """Apply the class names and threshold of cards and flags to a bundle's identity, and refuse anything else."""
    given = merge_layers(layer for layer in layers if layer.known and not layer.from_config)
    own = as_table(identity.card)
    changed = [
        f"{section}.{key}"
        for section in SECTIONS
        for key, value in given.get(section, {}).items()
        if value != own.get(section, {}).get(key)
    ]
    if given.get("layout", own["layout"]) != own["layout"]:
        changed.append("layout")
    if changed:
        raise UsageError(
            f"this model is a bundle, so its preprocessing and decoding are built in, and {changed[0]} cannot be "
            "set; give those options to `detpost bundle` with the original model"
        )
    card = replace(identity.card, conf=given.get("conf", identity.card.conf))
    if "names" not in given:
        return replace(identity, card=card)
    facts = identity.facts | {"names": Fact(True, "given")}
    return replace(identity, card=replace(card, names=tuple(given["names"])), facts=facts)
