"""Join a model's graph with the preprocessing and post-processing that its card describes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray
from onnx import ModelProto

from detpost import __version__
from detpost.bundling.builder import NodeBuilder, Symbol
from detpost.bundling.columns import ColumnBlock, RawOutput, prior_rows, read_columns
from detpost.bundling.expressed import ensure_expressible
from detpost.bundling.inputs import GraphPlacement, model_inputs, place_image
from detpost.bundling.network import free_names, unused_prefix
from detpost.bundling.selection import corners_of_rows, cut_off_score, final_boxes, select_boxes
from detpost.bundling.shapes import keypoints_of, masks_of
from detpost.core.candidates import GRID_CODINGS, Selection
from detpost.core.signature import Signature
from detpost.graph.opset import opset_of
from detpost.graph.shapes import needed_for
from detpost.model.bundled import CUT_OFF_PORT
from detpost.model.card import Card

PORT_NAMES = ("image", "boxes", "scores", "class_ids", "masks", "keypoints", "rotated", CUT_OFF_PORT)

_Outputs: TypeAlias = dict[str, tuple[Symbol, list[int | str]]]  # each port's value and shape


class Parts(NamedTuple):
    """What a bundle is made from."""

    network: ModelProto  # from `load_network`
    signature: Signature
    card: Card
    example: Mapping[str, NDArray[Any]]  # the network's outputs for any image, which show their columns
    box_limits: frozenset[int] = frozenset()  # the numbers of boxes at which the network has no room for more


def assemble(parts: Parts, selection: Selection) -> ModelProto:
    """Return a model from RGB pixels to the boxes above `selection.conf`. It has the network's metadata."""
    ensure_expressible(parts.card)
    model = ModelProto()
    model.CopyFrom(parts.network)
    graph = model.graph
    prefix = unused_prefix(graph)
    renamed = free_names(graph, PORT_NAMES, prefix)
    builder = NodeBuilder(opset_of(model), prefix)

    image = Symbol(builder, "image", "uint8")
    placement = place_image(image, parts.card.input)
    for name, value in model_inputs(image, placement, parts.card.input, parts.signature, selection).items():
        builder.bind(value, renamed.get(name, name))
    builder.nodes += graph.node
    raw = {
        name: RawOutput(
            Symbol(builder, renamed.get(name, name), parts.example[name].dtype.name), parts.example[name].shape
        )
        for name in parts.card.output_names
    }
    columns = read_columns(parts.card, raw)
    outputs = _post_process(columns, raw, parts.card, placement, selection)
    if parts.box_limits:
        outputs[CUT_OFF_PORT] = cut_off_score(columns, parts.card.output, selection, parts.box_limits), [1]
    for name, (value, _) in outputs.items():
        builder.bind(value, name)

    # What the outputs do not need would cost time, or a warning whenever the file is loaded.
    nodes, needed = needed_for(builder.nodes, outputs)
    constants = [tensor for tensor in (*graph.initializer, *builder.constants.values()) if tensor.name in needed]
    for field in ("node", "initializer", "input", "output"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.initializer.extend(constants)
    graph.input.append(image.port(["H", "W", 3]))
    graph.output.extend(replace(value, name=name).port(shape) for name, (value, shape) in outputs.items())
    graph.name = "bundle"
    model.producer_name = "detpost"
    model.producer_version = __version__
    return model


def _post_process(
    columns: Mapping[str, ColumnBlock],
    raw: Mapping[str, RawOutput],
    card: Card,
    placement: GraphPlacement,
    selection: Selection,
) -> _Outputs:
    output = card.output
    priors = prior_rows(output, placement.input_wh) if output.coding in GRID_CODINGS else None
    found = select_boxes(columns, priors, output, selection)
    found, boxes = final_boxes(found, placement, output.units, selection.max_det)
    ports: _Outputs = {
        "boxes": (boxes, ["N", 4]),
        "scores": (found.scores, ["N"]),
        "class_ids": (found.class_ids, ["N"]),
    }
    if card.shapes is None:
        return ports
    if card.shapes.kind == "masks":
        masks = masks_of(found.rows, boxes, columns, raw, card, placement)
        ports["masks"] = masks, ["N", "mask_height", "mask_width"]
    elif card.shapes.kind == "keypoints":
        assert card.shapes.values is not None
        points = keypoints_of(found, columns["keypoints"], priors, card, placement)
        ports["keypoints"] = points, ["N", columns["keypoints"].width // card.shapes.values, 3]
    elif card.shapes.kind == "rotated":
        ports["rotated"] = placement.points_to_image(corners_of_rows(columns, found.rows), output.units), ["N", 4, 2]
    return ports
