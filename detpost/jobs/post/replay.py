"""A detector's second half: outputs that another runtime saved in, Detections out."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from detpost import __version__
from detpost.core.candidates import Kept
from detpost.core.detections import Detections
from detpost.detector.choices import first_plan, may_leave_kernels
from detpost.detector.engine import host_feeds, prepare
from detpost.detector.header import describe_settings
from detpost.detector.postprocess import selection_for
from detpost.detector.probe import assumptions, identity_of
from detpost.errors import DeviceError, FormatError, ImageError, ModelError
from detpost.gpu.device import Gpu, open_gpu
from detpost.graph.scan import describe_file
from detpost.jobs.post.npy import Arrays
from detpost.jobs.post.saved_shapes import Wanted, described, matched, size_from_grid, wanted_outputs
from detpost.model import catalog
from detpost.model.card import as_table, merged
from detpost.model.identify.evidence import Clues, Sample
from detpost.model.identify.identify import Identity, identify
from detpost.model.identify.plausible import is_whole
from detpost.model.layouts import read_candidates
from detpost.model.preprocess import place
from detpost.model.priors import strides_giving
from detpost.model.sources import Layer, ModelSource, card_layer, find_model, flag_layer
from detpost.post.cpu.select import select_on_cpu
from detpost.post.finish import finished
from detpost.runtime.memory import Step, note_no_workspace
from detpost.settings import Settings

log = logging.getLogger("detpost")

_QUANTISED = "the scores are integers, so still quantised; save (value - zero_point) * scale as float32"


class Replay:
    """Call `settle` with one picture's arrays, then `select` and `finish` for all of them."""

    def __init__(self, model: str | None, settings: Settings) -> None:
        self._settings = settings
        self._flags = flag_layer(settings)
        self._source, self._layers = _given(model, settings)
        self._about = {"name": Path(model).name if model else "saved tensors", "sha256": None}
        self._wanted: list[Wanted] = []
        self._of_model = None if self._source is None else self._load(self._source)
        self.identity: Identity | None = None
        self.selection = selection_for(replace(settings, classes=None), {}, None)
        self._gpu = _checked_gpu(settings)
        self._steps: list[Step] = []
        if self._gpu is not None:
            from detpost.post.cuda.select import CudaSelector
            from detpost.runtime.binding import Buffers

            self._selector = CudaSelector(self._gpu, partial(note_no_workspace, self._steps))
            self._buffers = Buffers(self._gpu)

    def _load(self, source: ModelSource) -> Identity:
        from detpost.runtime.session import Session

        file = describe_file(source.path)
        self._about = {"name": source.name, "sha256": file.sha256}
        session = Session(source.path, first_plan(replace(self._settings, device="cpu", post_device="cpu")), None)
        identity = identity_of(source, file, [*self._layers, self._flags], session)
        # A signature leaves sizes open that one run tells.
        spec, signature = identity.card.input, session.signature
        blank = [prepare(np.zeros((*spec.size_wh[::-1], 3), np.uint8), spec)] * (signature.image.batch or 1)
        example = session.run([port.name for port in signature.outputs], host_feeds(signature, spec, blank))
        self._wanted = wanted_outputs(identity.card.output, example)
        return identity

    def settle(self, arrays: Arrays) -> None:
        """Raises FormatError if these arrays are of no use, and ModelError if their layout cannot be told."""
        _refuse_quantised(arrays)
        identity, notices = self._of_model, []
        if identity is not None:
            try:
                matched(arrays, self._wanted)
            except ModelError as error:
                identity = self._as_other_head(identity, arrays, error)
                notices.append(f"the arrays are not the model's outputs, and are read as {identity.card.layout}")
        else:
            identity = self._identify(arrays, [*self._layers, self._flags], notices)
        self.identity = identity
        self.selection = selection_for(self._settings, identity.names, identity.classes, identity.card.conf)
        for notice in filter(None, [*identity.notices, *notices, assumptions(identity)]):
            log.warning("%s: %s", self._about["name"], notice)

    def _as_other_head(self, model: Identity, arrays: Arrays, misfit: ModelError) -> Identity:
        """A port often cuts the head off or transposes it; the model still tells preprocessing and names."""
        table = {key: value for key, value in as_table(model.card).items() if key in ("input", "names", "conf")}
        before = self._wanted
        with suppress(ModelError):
            found = self._identify(arrays, [Layer(table, "the model")], [])
            if (found.rows, found.classes) == (model.rows, model.classes) and model.classes:
                return structs.replace(found, facts=model.facts | {"layout": found.facts["layout"]})
        self._wanted = before
        raise ModelError(f"{misfit}; check --imgsz, or pass --layout instead of the model") from misfit

    def _identify(self, arrays: Arrays, layers: list[Layer], notices: list[str]) -> Identity:
        layers = [_without_foreign_names(layer, arrays) for layer in layers]
        stated = "size" in merged(*(layer.table for layer in layers)).get("input", {})
        if not stated and (size := size_from_grid(array.shape for array in arrays.values())):
            layers.insert(0, Layer({"input": {"size": "{}x{}".format(*size)}}, "the grid"))
            notices.append("took the input size {}x{} from the grid; --imgsz sets another".format(*size))
        identity = identify(Clues(), layers, lambda spec: Sample(arrays, spec.size_wh))
        card = identity.card
        per_cell = catalog.family(card.layout or "custom").match.rows_per_cell
        if (
            per_cell
            and not card.output.strides
            and not any(strides_giving(identity.rows, card.input.size_wh, per_cell))
        ):
            size_text = "{}x{}".format(*card.input.size_wh)
            notices.append(f"{identity.rows:,} rows are no usual grid of a {size_text} input; check --imgsz")
        self._wanted = wanted_outputs(card.output, arrays)
        if unread := {name: arrays[name] for name in arrays if all(one.name != name for one in self._wanted)}:
            notices.append(f"not read: {described(unread)}")
        return identity

    def select(self, arrays: Arrays, batch: int | None) -> list[Kept]:
        """Return the kept rows of each picture. Raises FormatError if the arrays are not like the settled ones."""
        _refuse_quantised(arrays)
        assert self.identity is not None
        output, size_wh = self.identity.card.output, self.identity.card.input.size_wh
        try:
            arrays = matched(arrays, self._wanted)
            candidates = read_candidates(output, arrays, size_wh)
        except ModelError as error:
            raise FormatError(str(error)) from error
        if any(arrays[n].dtype.kind != "f" for t in output.tensors if "scores" in t.columns for n in t.names):
            raise FormatError(_QUANTISED)
        if not all(is_whole(ids) for ids in (candidates.class_ids, candidates.owners) if ids is not None):
            raise FormatError("the class ids are not whole numbers, so score and class may be swapped")
        held = len(candidates.scores)
        if candidates.owners is not None:
            held = max(batch or 1, int(np.nan_to_num(candidates.owners).max(initial=0).clip(0, 4095)) + 1)
        if batch not in (None, held) or not held:
            raise FormatError(f"it holds a batch of {held}, but is joined to {batch or 1} of the pictures")
        if self._gpu is None:
            return select_on_cpu(read_candidates(output, arrays, size_wh, held), self.selection)
        on_card = {name: self._buffers.uploaded(name, array) for name, array in arrays.items()}
        return self._selector.select(
            read_candidates(output, on_card, size_wh, held, self._buffers.join), self.selection
        )

    def finish(self, kept: Kept, image_wh: tuple[int, int]) -> Detections | ImageError:
        assert self.identity is not None
        card, labelled = self.identity.card, self.identity.classes is None
        return finished(
            kept, labelled, self.identity.names, place(card.input, image_wh), card.output.units, self.selection
        )

    def describe(self) -> dict[str, Any]:
        return {
            "model": self._about,
            "card": as_table(self.identity.card) if self.identity else {},
            "settings": describe_settings(self.selection),
            "devices": {
                "device": None,
                "post_device": "cpu" if self._gpu is None else first_plan(self._settings).post_device,
                "gpu": self._gpu and self._gpu.name,
                "steps": [step.to_dict() for step in self._steps],
            },
            "versions": {"detpost": __version__, "numpy": np.__version__},
        }


def _given(model: str | None, settings: Settings) -> tuple[ModelSource | None, Sequence[Layer]]:
    cards = [card_layer(Path(settings.card))] if settings.card else []
    if model is None:
        return None, cards
    if not model.lower().endswith(".toml"):
        source = find_model(model, settings.card)
        return source, source.layers
    cards.insert(0, card_layer(Path(model).expanduser()))
    with suppress(ModelError):  # the card is sound, and needs no model
        source = find_model(model, settings.card)
        return source, source.layers
    return None, cards


def _without_foreign_names(layer: Layer, arrays: Arrays) -> Layer:
    """A card names the model's outputs, and saved arrays have often lost those names."""
    tensors = layer.table.get("output", {}).get("tensors", ())
    names = [tensor.get("name", ()) for tensor in tensors]
    if all(one in arrays for name in names for one in ([name] if isinstance(name, str) else name)):
        return layer
    unnamed = [{key: value for key, value in tensor.items() if key != "name"} for tensor in tensors]
    return Layer(merged(layer.table, {"output": {"tensors": unnamed}}), layer.origin)


def _refuse_quantised(arrays: Arrays) -> None:
    if all(array.dtype.kind != "f" for array in arrays.values()):
        raise FormatError(_QUANTISED)


def _checked_gpu(settings: Settings) -> Gpu | None:
    if (index := first_plan(settings).post_card) is None:
        return None
    from detpost.detector.cuda.selftest import ensure_checked

    try:
        gpu = open_gpu(index)
        ensure_checked(gpu)
    except DeviceError as error:
        if not may_leave_kernels(settings):
            raise
        log.warning("post-processing on the CPU: %s", error)
        return None
    return gpu
