"""Write a card as commented TOML that the user can edit and load again."""

from collections.abc import Collection, Mapping
from typing import Any

import tomlkit

from detpost.core.text import escape
from detpost.model import catalog
from detpost.model.card import SECTIONS, Table, as_table, parse_card
from detpost.model.identity import Fact, Identity
from detpost.model.sources import ModelSource, is_model_name
from detpost.shapes.table import SHAPES

_MEANINGS = {
    "layout": "the family that fills what this card leaves out",
    "model": "relative to this card, or absolute",
    "conf": "the default of --conf",
    "names": "by class id; or the name of a file",
    "input.size": 'N or "WxH"',
    "input.resize": "letterbox, rectangular, stretch, shortest-edge or none",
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
    "output.prior_offsets": "per stride, each prior's place in its cell",
    "output.shared_scores": "a cell's anchors have one set of class scores",
    "output.units": "input, fraction, centred, image, or the input's [width, height] in other units",
    "output.activation": "applied to the scores",
    "output.background": "a no-object column: none, first or last",
    "output.nms": "whether detpost suppresses overlaps",
    "output.skip": "columns of masks, keypoints or an angle",
    "output.bins": "per edge of a distribution box",
    "output.cell_offset": "a prior's centre is (cell + cell_offset) * stride + pixel_offset",
    "shapes.kind": f"{', '.join(SHAPES)} or none",
    "shapes.prototypes": "the output whose maps are combined into masks",
    "shapes.values": "per point: x, y and perhaps a score",
    "shapes.origin": "what a point counts from: plain, prior or box",
}


def model_card(source: ModelSource, identity: Identity, conf: float | None = None) -> str:
    """Return a model's full card, with the assumed facts marked."""
    table = as_table(identity.card)
    if conf is not None:
        table["conf"] = conf
    model = source.name if is_model_name(source.name) else str(source.path)
    head = [
        f"# A card for {escape(source.name)}. Use it with -m CARD.toml, or save it beside the model as MODEL.toml.",
        "# What a card states counts as known, so check the lines marked ASSUMED.",
    ]
    head += [f"# Note: {notice.message}." for notice in identity.notices if notice.code == "unfitted-anchors"]
    if any("\ud800" <= letter <= "\udfff" for letter in model):
        head.append("# TOML cannot hold the model's path, so pass the model with -m and this card with --card.")
        return _text(head, table, identity.facts)
    return _text(head, {"model": model} | table, identity.facts)


def family_card(layout: str) -> str:
    """Return a starting card for a family."""
    family = catalog.family(catalog.split_task(layout)[0])
    table = as_table(parse_card(family.table | {"layout": family.name}, family.name))
    # A stated key is no longer identified, so the keys that vary within the family are commented out.
    stated = family.table.get("output", {})
    others = (other for key, values in family.alternatives.items() if key != "input" for other in values)
    grouped = [key for other in others if isinstance(other, dict) for key in other]
    table.pop("shapes", None)  # if they were stated, they would count as tested
    open_keys = {key for key in table["output"] if key not in stated} | {"tensors", *family.alternatives, *grouped}
    optional = {f"output.{key}" for key in open_keys} | {"input.size", "input.longest", "model", "names"}
    head = [
        f"# A starting card for {family.name}: {family.match.about}.",
        "# Lines that are commented out are worked out from the model; state them to overrule it.",
    ]
    return _text(head, {"model": "model.onnx", "names": "names.txt"} | table, {}, optional)


def _text(head: list[str], table: Table, facts: Mapping[str, Fact], commented_out: Collection[str] = ()) -> str:
    def entries(prefix: str, values: Table) -> list[str]:
        lines = []
        for key, value in values.items():
            entry = _entry(key, value, _comment(prefix + key, facts))
            lines += [f"# {line}" for line in entry] if prefix + key in commented_out else entry
        return lines

    lines = [*head, "", *entries("", {key: value for key, value in table.items() if key not in SECTIONS})]
    for section in SECTIONS:
        if section in table:
            lines += ["", f"[{section}]", *entries(f"{section}.", table[section])]
    return "\n".join(lines) + "\n"


def _comment(dotted_key: str, facts: Mapping[str, Fact]) -> str:
    notes = []
    if dotted_key in facts and not facts[dotted_key].known:
        notes.append(f"ASSUMED: {escape(facts[dotted_key].evidence)}")
    if dotted_key in _MEANINGS:
        notes.append(_MEANINGS[dotted_key])
    return "; ".join(notes)


def _entry(key: str, value: Any, comment: str) -> list[str]:
    lines = tomlkit.dumps({key: _inline(value)}).rstrip("\n").split("\n")
    if comment:
        lines[0] = f"{lines[0]:<28}  # {comment}"
    return lines


def _inline(value: Any) -> Any:
    """Return a value that tomlkit writes after its key, where it would give a table a heading of its own."""
    if not isinstance(value, list | dict):
        return value
    holder = tomlkit.array()
    holder.append(value)
    item: Any = holder[0]
    return item.multiline(len(item.as_string()) > 60) if isinstance(value, list) else item
