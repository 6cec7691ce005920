"""A card as commented TOML, to edit and to load again."""

from collections.abc import Mapping
from typing import Any

import tomlkit

from detpost.core.text import escape
from detpost.model import catalog
from detpost.model.card import SECTIONS, Table, as_table, parse_card
from detpost.model.hub import HUB_PREFIX
from detpost.model.identity import Fact, Identity
from detpost.model.sources import ModelSource
from detpost.settings import DEFAULT_MODEL

_MEANINGS = {
    "layout": "the family that fills what this card leaves out",
    "model": "relative to this card, or absolute",
    "conf": "the default of --conf",
    "names": "by class id; or the name of a file",
    "input.size": 'N or "WxH"',
    "input.resize": "letterbox, rectangular, stretch or shortest-edge",
    "input.longest": "a limit on the longer side",
    "input.multiple": "shortest-edge pads each side to a multiple of this",
    "input.interpolation": "linear, antialias, antialias-cubic, area, cubic or nearest",
    "input.place": "in the letterbox: center or top-left",
    "input.rounding": "of the resized sides: round or floor",
    "input.pad": "grey level of the padding",
    "input.color": "rgb or bgr",
    "input.divide": "value = (pixel / divide - mean) / std",
    "input.extra": "what the other inputs take",
    "output.tensors": "axes: Batch, N rows (or H and W cells), Columns",
    "output.levels": "one output per stride",
    "output.coding": "how a box is written",
    "output.y_first": "each pair of box values gives y before x",
    "output.per_cell": "priors of the stride's size in a cell",
    "output.anchors": "per stride, each prior's width and height",
    "output.anchor_side": "if set, the input side that the anchors are for",
    "output.anchor_major": "rows go anchor by anchor, not cell by cell",
    "output.units": "input, fraction or image",
    "output.activation": "applied to the scores",
    "output.background": "a no-object column: none, first or last",
    "output.nms": "whether detpost suppresses overlaps",
    "output.skip": "columns of masks, keypoints or an angle",
    "output.bins": "per edge of a distribution box",
    "output.cell_offset": "a prior's centre is (cell + cell_offset) * stride + pixel_offset",
    "shapes.kind": "masks, keypoints, rotated or none",
    "shapes.prototypes": "the output that a mask's columns weigh",
    "shapes.values": "of a point: x, y and perhaps a score",
    "shapes.origin": "what a point counts from: plain, prior or box",
}


def model_card(source: ModelSource, identity: Identity, conf: float | None = None) -> str:
    table = as_table(identity.card) | ({} if conf is None else {"conf": conf})
    named = source.name == DEFAULT_MODEL or source.name.startswith(HUB_PREFIX)
    model = source.name if named else str(source.path.absolute())
    head = [
        f"# A card for {escape(source.name)}. Use it with -m CARD.toml, or save it beside the model as MODEL.toml.",
        "# What a card states counts as known, so check the lines marked ASSUMED.",
    ]
    if any("\ud800" <= letter <= "\udfff" for letter in model):
        head.append("# TOML cannot spell the model's path, so pass the model with -m and this card with --card.")
        return _text(head, table, identity.facts)
    return _text(head, {"model": model} | table, identity.facts)


def family_card(layout: str) -> str:
    family = catalog.family(catalog.split_task(layout)[0])
    table = as_table(parse_card(family.table | {"layout": family.name}, family.name))
    # What is stated is no longer worked out, so the model's own shapes are left to settle the rest.
    stated = family.table.get("output", {})
    others = (other for key, values in family.alternatives.items() if key != "input" for other in values)
    grouped = [key for other in others if isinstance(other, dict) for key in other]
    table.pop("shapes", None)  # stated, they would be taken as tested
    open_keys = {key for key in table["output"] if key not in stated} | {"tensors", *family.alternatives, *grouped}
    optional = {f"output.{key}" for key in open_keys} | {"input.size", "input.longest", "model", "names"}
    head = [
        f"# A starting card for {family.name}: {family.match.about}.",
        "# Lines that are commented out are worked out from the model; state them to overrule it.",
    ]
    return _text(head, {"model": "model.onnx", "names": "names.txt"} | table, {}, optional)


def _text(head: list[str], table: Table, facts: Mapping[str, Fact], optional: set[str] | None = None) -> str:
    lines = list(head)
    top = {key: value for key, value in table.items() if key not in SECTIONS}
    for section, values in ({"": top} | {key: table[key] for key in SECTIONS if key in table}).items():
        lines += ["", f"[{section}]"] if section else [""]
        for key, value in values.items():
            dotted = f"{section}.{key}".lstrip(".")
            fact = facts.get(dotted)
            notes = [f"ASSUMED: {escape(fact.evidence)}"] if fact and not fact.known else []
            comment = "; ".join([*notes, _MEANINGS[dotted]] if dotted in _MEANINGS else notes)
            first, *rest = tomlkit.dumps({key: _inline(value)}).rstrip("\n").split("\n")
            entry = [f"{first:<28}  # {comment}" if comment else first, *rest]
            lines += [f"# {line}" for line in entry] if dotted in (optional or ()) else entry
    return "\n".join(lines) + "\n"


def _inline(value: Any) -> Any:
    """Keep a value on its key's line, or spread a long list, so that tables get no headings of their own."""
    holder = tomlkit.array()
    holder.append(value)
    item: Any = holder[0] if isinstance(value, list | dict) else value
    return item.multiline(len(item.as_string()) > 60) if isinstance(value, list) else item
