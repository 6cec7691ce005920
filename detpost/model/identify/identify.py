"""Work out a model's full card, and keep the evidence for each fact."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from msgspec import Struct

from detpost.core.labels import names_from_metadata
from detpost.core.signature import Signature
from detpost.errors import FormatError, ModelError
from detpost.model import catalog
from detpost.model.card import Card, Fill, Input, Table, as_table, merge_tables, parse_card
from detpost.model.identify.choose import choose_boxes, refuse_other_tasks
from detpost.model.identify.class_names import fitted_names, usual_names
from detpost.model.identify.evidence import Clues, Sample, Verdict, fills_for
from detpost.model.sources import Layer, known_layers

# Runs the model on the fixed probe image, prepared as told.
Probe: TypeAlias = Callable[[Input], Sample]

_PROBE_SIZES = (640, 512, 320, 416, 800, 300)
_NAME_KEYS = ("names", "class_names", "classes", "labels", "id2label")


class Fact(Struct, frozen=True):
    known: bool
    evidence: str


class Identity(Struct, frozen=True):
    card: Card
    facts: dict[str, Fact]  # by the card's dotted key
    rows: int  # at the size of the probe
    classes: int | None  # score columns; None where the model gives class ids
    notices: tuple[str, ...] = ()
    blind: bool = False  # the order of score and class could not be checked

    @property
    def names(self) -> dict[int, str]:
        return {class_id: name for class_id, name in enumerate(self.card.names or ()) if name}


def identify(clues: Clues, layers: Sequence[Layer], probe: Probe) -> Identity:
    """Work out a model's card. `layers` are the cards and flags, the most trusted last."""
    refuse_other_tasks(clues.metadata)
    notices: list[str] = []
    own = _metadata_layer(clues.metadata, notices)
    given = merge_tables(*(layer.table for layer in layers))
    clues = replace(
        clues, stated_classes=len(own.table.get("names", ())) or None, given_classes=len(given.get("names", ())) or None
    )
    layers = [*known_layers(clues.metadata.get("detpost.card", "")), own, *layers]
    if clues.signature is not None:
        layers += _graph_layers(clues.signature, layers)
    stated = merge_tables(*(layer.table for layer in layers))

    sample, only_size = _run_probe(probe, stated, clues.signature)
    if only_size:
        layers.append(Layer({"input": {"size": only_size}}, "the graph failed at other sizes"))
        stated = merge_tables(stated, layers[-1].table)
    verdict = choose_boxes(sample, clues, stated.get("layout"), stated.get("output", {}))
    reading = verdict.reading
    if reading.output.skip or clues.metadata.get("task") in ("segment", "pose"):
        notices.append("only the boxes are read, not the masks or key points")

    table = merge_tables(reading.family.table, stated, {"output": as_table(Card(output=reading.output))["output"]})
    table.pop("model", None)
    table["layout"] = reading.family.name
    table["input"] = _settled_input(reading.family.table.get("input", {}), stated.get("input", {}), clues.signature)
    facts = _facts(verdict, layers)
    if "names" in stated:
        table["names"] = fitted_names(stated["names"], reading, facts["names"].evidence)
    else:
        table["names"], why = usual_names(reading)
        facts["names"] = Fact(False, why)
    card = parse_card(table, "the model's card")
    return Identity(card, facts, reading.rows, reading.classes, tuple(notices), verdict.findings.blind)


def _metadata_layer(metadata: Mapping[str, str], notices: list[str]) -> Layer:
    table: Table = {}
    for key in (key for key in _NAME_KEYS if key in metadata):
        try:
            table["names"] = list(names_from_metadata(metadata[key]))
            break
        except FormatError as error:
            notices.append(f"the class names in the model's metadata ({key}) cannot be read: {error}")
    sides = [int(side) for side in re.findall(r"[0-9]{1,4}", metadata.get("imgsz", "")[:40])]
    if len(sides) in (1, 2) and all(sides):
        table["input"] = {"size": f"{sides[-1]}x{sides[0]}"}  # exporters write the height first
    return Layer(table, "the model's metadata")


def _graph_layers(signature: Signature, layers: Sequence[Layer]) -> list[Layer]:
    """Return the graph's fixed size, which overrules configs; a flag may not contradict it."""
    image = signature.image
    if image.width is None and image.height is None:
        return []
    asked = parse_card(merge_tables(*(layer.table for layer in layers)), "the card").input.size_wh
    size = image.width or asked[0], image.height or asked[1]
    if layers[-1].origin == "the options" and "size" in layers[-1].table.get("input", {}) and asked != size:
        raise ModelError(
            f"--imgsz is {asked[0]}x{asked[1]}, but this model's input is fixed at {size[0]}x{size[1]}; "
            "leave --imgsz out, or export the model with a dynamic size"
        )
    return [Layer({"input": {"size": f"{size[0]}x{size[1]}"}}, "the graph's input")]


def _extra_inputs(signature: Signature | None, patterns: Mapping[str, Fill]) -> dict[str, Fill]:
    others = () if signature is None else signature.other_inputs
    fills = fills_for([port.name for port in others], patterns)
    for port in others:
        if fills[port.name] is None:
            raise ModelError(
                f"the model has an input that detpost cannot fill: {port}; "
                f'say what it takes in a card, such as input.extra = {{ "{port.name}" = "image-wh" }}'
            )
    return {name: fill for name, fill in fills.items() if fill}


def _known_fills() -> dict[str, Fill]:
    return {k: v for family in catalog.families() for k, v in family.table.get("input", {}).get("extra", {}).items()}


def _run_probe(probe: Probe, stated: Table, signature: Signature | None) -> tuple[Sample, int | None]:
    """Return the outputs, and the size at which the graph ran if it refused the first."""
    family = catalog.family(stated["layout"]).table if "layout" in stated else {}
    spec = merge_tables(family, stated).get("input", {})
    spec |= {"resize": "stretch", "extra": _extra_inputs(signature, _known_fills() | spec.get("extra", {}))}
    sizes = [spec["size"]] if "size" in stated.get("input", {}) else [spec.get("size", 640), *_PROBE_SIZES]
    failure = None
    for size in dict.fromkeys(sizes):
        try:
            return probe(parse_card({"input": spec | {"size": size}}, "the card").input), size if failure else None
        except ModelError as error:
            failure = failure or str(error)
    raise ModelError(failure)


def _settled_input(usual: Table, stated: Table, signature: Signature | None) -> Table:
    spec = usual | stated
    spec["extra"] = _extra_inputs(signature, _known_fills() | usual.get("extra", {}) | stated.get("extra", {}))
    width, height = Input(size=spec.get("size", 640)).size_wh
    fixed = signature is not None and (signature.image.width or signature.image.height)
    if spec.get("resize") == "shortest-edge" and (fixed or width != height):
        spec |= {"resize": "stretch"}
    if signature is not None and signature.image.dtype == "uint8":
        spec |= {"divide": 1, "mean": [0, 0, 0], "std": [1, 1, 1]}
    if "longest" in usual and "longest" not in stated:
        # The family's limit belongs to the family's size and way of resizing.
        same_way = spec.get("resize") == usual.get("resize")
        ratio = max(width, height) / max(Input(size=usual.get("size", 640)).size_wh)
        spec["longest"] = max(1, round(usual["longest"] * ratio)) if same_way else None
    return spec


def _facts(verdict: Verdict, layers: Sequence[Layer]) -> dict[str, Fact]:
    name, reasons = verdict.reading.family.name, verdict.reasons
    vouched = "metadata" in reasons
    evidence = "; ".join(reasons.values()) or "the shapes allow it; the probe picture gave no rows to check"
    facts = {"layout": Fact(vouched or not verdict.findings.blind or "outputs" in reasons, evidence)}
    facts |= {f"input.{key}": Fact(vouched, f"usual for {name}") for key in Input.__struct_fields__}
    for layer in layers:
        for key, value in layer.table.items():
            keys = [f"{key}.{inner}" for inner in value] if key in ("input", "output") else [key]
            facts |= dict.fromkeys(keys, Fact(True, layer.origin))
    return facts
