"""Work out a model once, from a fixed probe image, and remember the answer."""

import hashlib
from collections.abc import Sequence
from functools import cache as once
from pathlib import Path

import msgspec
import numpy as np

from detpost.core import cache
from detpost.detector.engine import all_outputs
from detpost.errors import ModelError
from detpost.graph.scan import GraphFile
from detpost.media.images import read_image
from detpost.model import catalog
from detpost.model.card import Input
from detpost.model.identify.evidence import Clues, Sample
from detpost.model.identify.identify import Identity, identify
from detpost.model.sources import Layer, ModelSource
from detpost.runtime.session import Session

PROBE_IMAGE = Path(__file__).with_name("probe.jpg")


def identity_of(source: ModelSource, file: GraphFile, layers: Sequence[Layer], session: Session) -> Identity:
    stated = [[layer.table, layer.origin] for layer in layers]
    key = [file.sha256, dict(file.external), stated, dict(source.metadata), _rules_digest()]
    try:
        return msgspec.convert(cache.recall("cards", key), Identity)
    except msgspec.ValidationError:
        pass
    signature = session.signature

    def probe(spec: Input) -> Sample:
        arrays = all_outputs(session, spec, read_image(PROBE_IMAGE))
        numeric = {k: v for k, v in arrays.items() if isinstance(v, np.ndarray) and v.dtype.kind in "fiu"}
        return Sample(numeric, spec.size_wh, signature.image.batch or 1)

    try:
        identity = identify(Clues(signature, {**signature.metadata, **source.metadata}, file.operators), layers, probe)
    except ModelError as error:
        raise ModelError(str(error) if source.name in str(error) else f"{source.name}: {error}") from error
    cache.remember("cards", key, msgspec.to_builtins(identity))
    return identity


@once
def _rules_digest() -> str:
    """Hash the shipped cards and the code that applies them, so that no answer outlives its rules."""
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    code = (path for folder in ("model", "graph") for path in (package / folder).rglob("*.py"))
    for path in sorted([*catalog.FOLDER.glob("*.toml"), *code]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def assumptions(identity: Identity) -> str | None:
    """Say in one line what was assumed rather than known."""
    spec, facts = identity.card.input, identity.facts
    words = {
        "resize": spec.resize,
        "size": "{}x{}".format(*spec.size_wh),
        "color": spec.color.upper(),
        "divide": f"pixels 0..{255 / spec.divide:g}",
        "mean": f"mean {list(spec.mean)}, std {list(spec.std)}" if any(spec.mean) else "",
    }
    parts = [", ".join(text for key, text in words.items() if text and not facts[f"input.{key}"].known)]
    parts += [] if facts["names"].known else [facts["names"].evidence]
    parts += [] if facts["layout"].known else ["the order of the columns"]
    return f"read as {identity.card.layout}; assumed {'; '.join(filter(None, parts))}" if any(parts) else None
