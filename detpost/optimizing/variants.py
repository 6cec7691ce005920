"""Build the variants that suit a model and a device, and have each one checked."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from detpost.core.candidates import Selection
from detpost.core.signature import Signature
from detpost.core.text import counted
from detpost.detector.engine import host_feeds, prepare
from detpost.errors import DetpostError, ImageError, ModelError, log
from detpost.graph.half_graph import Float16Converter
from detpost.graph.quantisers import form_of
from detpost.media.images import read_image
from detpost.model.identity import Fact
from detpost.optimizing.bench import Bench, Variant
from detpost.optimizing.checks import Checked, Checker
from detpost.optimizing.free_size import with_free_size
from detpost.optimizing.images import Images
from detpost.optimizing.int8 import Calibration, Network, quantised
from detpost.optimizing.search import LayerHarms
from detpost.optimizing.simplify import copy_of, expand_slow_softmax, simplified

CLEAR_GAIN = 1.05
_FLOAT_SHARES = (0.1, 0.25, 0.5)  # of the work, tried in turn until the check passes
_SEARCH_IMAGES = 6
_MULTIPLES = (32, 64, 128)  # of a rectangular input's sides
_PLAIN = "simplified"


def checked_variants(bench: Bench, checker: Checker, signature: Signature, images: Images) -> list[Checked]:
    """Return the original and its variants. A variant that fails is listed too."""
    original = checker.original.variant
    plain = Variant(_PLAIN, simplified(original.model), original.identity)
    was_float16 = form_of(original.model) == "float16" or signature.image.dtype == "float16"
    had_slow_softmax = bench.on_cpu and expand_slow_softmax(plain.model)
    # ONNX Runtime makes the other simplifications itself, unless the weights are listed as inputs, which may change.
    had_loose_weights = len(original.model.graph.input) > len(plain.model.graph.input)
    results = [checker.original]
    if was_float16 or had_slow_softmax or had_loose_weights:
        results.append(checker.check(plain))
    bases = [(plain, results[-1])]
    rectangular = _rectangular(bench, plain, signature)
    if rectangular is not None:
        results.append(checker.check(rectangular))
        if results[-1].failure is None or results[-1].undecided:
            bases.append((rectangular, results[-1]))

    if not bench.on_cpu:  # ONNX Runtime's CPU provider computes in float32 anyway
        for base, unrounded in bases:
            model = copy_of(base.model)
            if Float16Converter(model).rewrite():
                results.append(checker.check(Variant(_name("float16", base), model, base.identity), unrounded))
    if Network(plain.model).layers():
        try:
            quantiser = _Quantiser(bench, bases[-1][0], signature, images.calibration)
            results += [quantiser.checked(checker, base, unrounded) for base, unrounded in bases]
        except (ModelError, ImageError) as error:
            log.warning("warning: no int8 variant: %s", error)
    return results


def _name(precision: str, base: Variant) -> str:
    return precision if base.name == _PLAIN else f"{precision}+{base.name}"


def _rectangular(bench: Bench, plain: Variant, signature: Signature) -> Variant | None:
    """Return the variant that pads an image only as far as the strides require, if the model allows that."""
    identity = plain.identity
    spec = identity.card.input
    if spec.resize != "letterbox":
        return None
    model = plain.model
    if signature.image.width or signature.image.height:
        # Boxes that are fractions have been divided by the exported size.
        if identity.card.output.units != "input" or not (signature.image.width and signature.image.height):
            return None
        try:
            model = with_free_size(model, signature.image)
        except ModelError as error:
            log.info("no rectangular variant: %s", error)
            return None

    facts = identity.facts | {"input.resize": Fact(True, "checked by optimize")}
    width, height = spec.size_wh
    # A thin strip gives the smallest input, which a coarse stride or a fixed number of boxes may not fit into.
    strips = [np.zeros((*shape, 3), np.uint8) for shape in ((1, width), (height, 1), (height, width))]
    for multiple in _MULTIPLES:
        if multiple < spec.multiple or width % multiple or height % multiple:
            continue
        card = replace(identity.card, input=replace(spec, resize="rectangular", multiple=multiple))
        variant = Variant("rectangular", model, replace(identity, card=card, facts=facts))
        with suppress(DetpostError), bench.load(variant, on_cpu=True) as detector:
            detector.detect(strips)
            return variant
    log.info("no rectangular variant: the graph does not run at other sizes")
    return None


class _Quantiser:
    """Calibrates and searches once, on the fastest float variant. The others have the same layers."""

    def __init__(self, bench: Bench, base: Variant, signature: Signature, images: list[Path]) -> None:
        self._bench = bench
        self._base = base
        self._network = Network(base.model)
        log.info("calibrating on %s", counted(len(images), "image"))
        found = dict(zip(images, bench.detect(base, images, on_cpu=True), strict=True))
        # Empty scenes would narrow the ranges, and tell the search nothing.
        weights = {path: bench.weight(boxes) for path, boxes in found.items()}
        fullest = sorted(images, key=lambda path: -weights[path])
        with_boxes = max(sum(weight > 0 for weight in weights.values()), _SEARCH_IMAGES)
        self._calibration = Calibration(self._network, self._feeds(signature, fullest[:with_boxes]))
        self._searched = {path: found[path] for path in fullest[:_SEARCH_IMAGES]}
        self._shares = list(_FLOAT_SHARES)

    def _feeds(self, signature: Signature, images: list[Path]) -> Iterator[dict[str, np.ndarray]]:
        spec = self._base.identity.card.input
        for path in images:
            image = prepare(read_image(path, levels=self._bench.levels), spec)
            yield host_feeds(signature, spec, [image], Selection())

    def checked(self, checker: Checker, base: Variant, unrounded: Checked) -> Checked:
        """Return a base's int8 variant, with the least share in float that passes, or else with the most."""
        network = Network(base.model)
        layers = set(self._calibration.work)
        if self._harms is None:
            return checker.check(self._variant(base, network, layers), unrounded)
        while True:
            in_float = self._harms.worst(self._shares[0])
            log.info("keeping %d of %s in float", len(in_float), counted(len(layers), "inner layer"))
            checked = checker.check(self._variant(base, network, layers - in_float), unrounded)
            if checked.failure is None or len(self._shares) == 1:
                return checked
            del self._shares[0]  # also for the next base

    @cached_property
    def _harms(self) -> LayerHarms | None:
        """None if int8 gains no time here even in all layers, so that a search is pointless."""
        images = list(self._searched)
        whole = self._variant(self._base, self._network, self._calibration.work)
        try:
            float_ms, int8_ms = self._bench.milliseconds([self._base, whole], images)
        except DetpostError:  # the check will report it
            return None
        if float_ms < CLEAR_GAIN * int8_ms:
            log.info("int8 gains no time here, so its most harmful layers are not searched for")
            return None

        def agreement_with(layers: Collection[str]) -> float:
            variant = self._variant(self._base, self._network, layers)
            try:
                found = self._bench.detect(variant, images, on_cpu=True)
            except ImageError:  # its outputs are no longer boxes and scores
                return 0.0
            return self._bench.agreement(list(self._searched.values()), found)

        log.info("searching %s for those that suffer most in int8", counted(len(self._calibration.work), "layer"))
        return LayerHarms(self._calibration.work, agreement_with)

    def _variant(self, base: Variant, network: Network, layers: Collection[str]) -> Variant:
        return Variant(_name("int8", base), quantised(network, self._calibration, layers), base.identity)
