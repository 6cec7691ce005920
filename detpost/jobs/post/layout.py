"""Work out how to read the outputs that another runtime saved: from a model, from a card or from the arrays alone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from detpost.core.text import first_few
from detpost.detector.engine import all_outputs, prepare
from detpost.detector.identities import identity_of
from detpost.detector.probe import identify_saved_outputs
from detpost.detector.selection import box_limits, thresholds_in
from detpost.errors import ModelError, PluginError
from detpost.graph.adapt import adapt, cached_copy
from detpost.graph.baked import Baked
from detpost.graph.scan import describe_file
from detpost.jobs.post.arrays import ExpectedOutput, expected_outputs, match_arrays
from detpost.jobs.post.input_size import ASK_FOR_SIZE, size_from_grid
from detpost.jobs.post.npy import Arrays
from detpost.model import catalog
from detpost.model.card import Output, as_table, merge_tables
from detpost.model.identify.identify import layers_without_session
from detpost.model.identify.plausible import examine
from detpost.model.identity import Identity
from detpost.model.layouts import read_candidates
from detpost.model.priors import strides_giving
from detpost.model.sources import Layer, ModelSource, card_layer, find_model, flag_layer
from detpost.runs.header import ModelInfo
from detpost.runtime.plan import Plan
from detpost.settings import Settings, usable_cores


@dataclass(frozen=True)
class SavedLayout:
    identity: Identity
    outputs: list[ExpectedOutput]
    warnings: tuple[str, ...] = ()
    baked: Baked = field(default_factory=Baked)  # known only for a model's own outputs
    box_limits: frozenset[int] = frozenset()  # likewise
    assumes_size: bool = False  # nothing states the input size, and the boxes' places depend on it


class LayoutFinder:
    """Loads the model, if there is one, and then tells the layout from one file's arrays."""

    def __init__(self, model: str | None, settings: Settings) -> None:
        self._no_shapes = settings.no_shapes
        self._flags = flag_layer(settings)
        source, self._layers = _model_and_cards(model, settings)
        self.model_info = ModelInfo(Path(model).name if model else "saved tensors")
        self._of_model = None if source is None else self._load(source)

    @property
    def model_outputs(self) -> list[ExpectedOutput]:
        """The outputs that are read from the model; none without a model that can be run."""
        return [] if self._of_model is None else self._of_model.outputs

    @np.errstate(all="ignore")  # bytes of the wrong type overflow, and are refused for their values
    def find(self, arrays: Arrays) -> SavedLayout:
        """Raises ModelError if no layout fits."""
        if self._of_model is None:
            return self._identify(arrays, [*self._layers, self._flags])
        try:
            layout = _without_unsaved_shapes(self._of_model, arrays)
            _check_values(layout, arrays)
        except ModelError as misfit:
            other = self._as_other_head(self._of_model.identity, arrays)
            if other is None:
                raise ModelError(f"{misfit}; check --imgsz, or pass --layout instead of the model") from misfit
            return other
        return layout

    def _load(self, source: ModelSource) -> SavedLayout | None:
        from detpost.runtime.session import Session

        file = describe_file(source.path)
        self.model_info = ModelInfo(source.name, file.sha256)
        copy = cached_copy(file)
        plan = Plan(threads=usable_cores())
        try:
            session = Session(copy, plan) if copy else Session(source.path, plan, file=file)
        except PluginError:  # its size and metadata can still be read, and the arrays tell the rest
            self._layers = [*layers_without_session(source.path), *self._layers]
            return None
        if not copy:
            adapted = adapt(source.path, file, session.signature)
            if adapted:
                session = Session(adapted, plan)
        identity = self._as_requested(identity_of(source, file, [*self._layers, self._flags], session))
        # A signature leaves sizes open that one run tells.
        spec = identity.card.input
        width, height = spec.size_wh
        example = all_outputs(session, spec, prepare(np.zeros((height, width, 3), np.uint8), spec))
        outputs = expected_outputs(identity.card, example, session.signature.outputs)
        return SavedLayout(
            identity,
            outputs,
            baked=thresholds_in(source.path, file, session.signature),
            box_limits=box_limits(source.path, file, session.signature, identity),
        )

    def _as_requested(self, identity: Identity) -> Identity:
        return identity.boxes_only() if self._no_shapes else identity

    def _as_other_head(self, model: Identity, arrays: Arrays) -> SavedLayout | None:
        """Read a head that a port cut off or transposed, with the model's preprocessing and names."""
        table = {key: value for key, value in as_table(model.card).items() if key in ("input", "names", "conf")}
        try:
            layout = self._identify(arrays, [Layer(table, "the model")])
        except ModelError:
            return None
        head = layout.identity
        # A list with class ids has been through the port's own NMS, so its size says nothing.
        if head.classes is not None and (head.rows, head.classes) != (model.rows, model.classes):
            return None
        head_facts = {key: fact for key, fact in head.facts.items() if key in ("layout", "test", "output.anchors")}
        warning = f"the arrays are not the model's outputs, and are read as {head.card.layout}"
        if head.card.output.units == "fraction":
            warning += ", with boxes as fractions"
        identity = structs.replace(head, facts=head.facts | model.facts | head_facts)
        return SavedLayout(identity, layout.outputs, (warning,))

    def _identify(self, arrays: Arrays, layers: list[Layer]) -> SavedLayout:
        layers = [_without_foreign_names(layer, arrays) for layer in layers]
        warnings = []
        lacks_size = "size" not in merge_tables(*(layer.table for layer in layers)).get("input", {})
        if lacks_size:
            size_wh = size_from_grid(array.shape for array in arrays.values())
            if size_wh is not None:
                lacks_size = False
                layers.insert(0, Layer({"input": {"size": _size_text(size_wh)}}, "the grid"))
                warnings.append(f"took the input size {_size_text(size_wh)} from the grid; --imgsz sets another")
        identity = self._as_requested(identify_saved_outputs(arrays, layers))
        if not _rows_fit_input(identity):
            size = _size_text(identity.card.input.size_wh)
            if lacks_size:
                raise ModelError(f"{identity.rows:,} rows are no usual grid of a square input; {ASK_FOR_SIZE}")
            warnings.append(f"{identity.rows:,} rows are no usual grid of a {size} input; check --imgsz")
        assumes_size = lacks_size and identity.card.output.units == "input"
        outputs = expected_outputs(identity.card, arrays)
        return SavedLayout(identity, outputs, tuple(warnings), assumes_size=assumes_size)


def _model_and_cards(model: str | None, settings: Settings) -> tuple[ModelSource | None, Sequence[Layer]]:
    cards = [card_layer(Path(settings.card))] if settings.card else []
    if model is None:
        return None, cards
    if not model.lower().endswith(".toml"):
        source = find_model(model, settings.card)
        return source, source.layers
    cards.insert(0, card_layer(Path(model).expanduser()))
    with suppress(ModelError):  # the card is valid, and needs no model
        source = find_model(model, settings.card)
        return source, source.layers
    return None, cards


def _without_unsaved_shapes(layout: SavedLayout, arrays: Arrays) -> SavedLayout:
    """Read the boxes alone if the outputs that hold nothing but shapes were not saved."""
    shapes = layout.identity.card.shapes
    if shapes is None:
        return layout
    with suppress(ModelError):
        match_arrays(arrays, layout.outputs)
        return layout
    return replace(
        layout,
        identity=structs.replace(layout.identity.boxes_only(), shapes_left_out=False),  # there are none to read
        outputs=[output for output in layout.outputs if output.name not in shapes.names],
        warnings=(f"only the boxes are read, since {first_few(list(shapes.names))} was not saved",),
    )


def _check_values(layout: SavedLayout, arrays: Arrays) -> None:
    """Raise ModelError unless the arrays have the layout's shapes, and hold values that it allows."""
    card = layout.identity.card
    candidates = read_candidates(card.output, match_arrays(arrays, layout.outputs), card.input.size_wh)
    impossible = examine(candidates, card.output, card.input.size_wh).impossible
    if impossible:
        raise ModelError(f"read as the model's outputs, {impossible[0]}")


def _without_foreign_names(layer: Layer, arrays: Arrays) -> Layer:
    """Drop a card's output names if the saved arrays have lost them."""
    tensors = layer.table.get("output", {}).get("tensors", ())
    names: list[str] = []
    for tensor in tensors:
        name = tensor.get("name", ())
        names += [name] if isinstance(name, str) else name
    if all(name in arrays for name in names):
        return layer
    unnamed = [{key: value for key, value in tensor.items() if key != "name"} for tensor in tensors]
    return Layer(merge_tables(layer.table, {"output": {"tensors": unnamed}}), layer.origin)


def _rows_fit_input(identity: Identity) -> bool:
    """Tell whether usual strides give this many rows at the input size, for a family that has a grid."""
    card = identity.card
    per_cell = catalog.family(card.layout or "custom").match.rows_per_cell
    if not per_cell or card.output.strides:
        return True
    return any(strides_giving(identity.rows, card.input.size_wh, Output(per_cell=per_cell)))


def _size_text(size_wh: tuple[int, int]) -> str:
    return f"{size_wh[0]}x{size_wh[1]}"
