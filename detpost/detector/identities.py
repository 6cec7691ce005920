"""Remember each model's identity, so that it is worked out once."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache as once
from pathlib import Path

import msgspec

from detpost.core import cache
from detpost.graph.scan import GraphFile, unchanged
from detpost.model import catalog
from detpost.model.identity import Identity
from detpost.model.sources import Layer, ModelSource
from detpost.runs.ledger import stamp_of
from detpost.runtime.session import Session
from detpost.settings import Levels


def identity_of(
    source: ModelSource,
    file: GraphFile,
    layers: Sequence[Layer],
    session: Session,
    examples: Sequence[Path] = (),
    levels: Levels = Levels(),
) -> Identity:
    """Return the cached identity, or find it. Until a model has seen something, new examples are tried too."""
    stated = [[layer.table, layer.origin] for layer in layers]
    key = [file.sha256, dict(file.external), stated, dict(source.metadata), _rules_digest()]
    with_examples = [key, [(str(path.absolute()), stamp_of(path)) for path in examples], repr(levels)]
    for entry in (key, with_examples):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(cache.recall("cards", entry), Identity)
    from detpost.detector.probe import probe  # a second start loads none of the experiment

    with unchanged(session.path, session.file):
        identity = probe(source, file, layers, session, examples, levels)
    cache.remember("cards", key if identity.final else with_examples, msgspec.to_builtins(identity))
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
