"""The card that `optimize` and `bundle` store in a model's metadata, so that it needs no identification.

Other tools keep the metadata when they edit a model. So the card is the last thing in the file, and holds a checksum
of the bytes before it.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta, Struct

from detpost.errors import ModelError
from detpost.model.card import Input, ShapeSpec, Table, as_table, parse_card
from detpost.model.identity import Fact, Identity, Status

if TYPE_CHECKING:
    from onnx import ModelProto

KEY = "detpost.identity"
ORIGIN = "the card in the model's metadata"


class EmbeddedCard(Struct, frozen=True):
    """An identity without its evidence, which may name the maker's files."""

    card: Table
    assumed: tuple[str, ...]  # the card's dotted keys that nothing stated
    rows: int
    classes: int | None
    blind: bool
    status: Status
    size: Annotated[int, Meta(ge=0)]  # of the file without this entry, in bytes
    sha256: str  # of those bytes

    def describes(self, path: Path) -> bool:
        """Return whether the file is still the one that the card was written for."""
        with path.open("rb") as file:
            content = file.read(min(self.size, path.stat().st_size))
        return hashlib.sha256(content).hexdigest() == self.sha256

    def identity(self) -> Identity:
        keys = ["layout", "test", "names"]
        keys += [f"input.{key}" for key in Input.__struct_fields__]
        keys += [f"output.{key}" for key in self.card.get("output", {})]
        if "shapes" in self.card:
            keys += [f"shapes.{key}" for key in ShapeSpec.__struct_fields__]
        facts = dict.fromkeys(keys, Fact(True, ORIGIN))
        for key in self.assumed:
            subject = {"names": "the class names of its original", "test": "that of its original was unconfirmed"}
            facts[key] = Fact(False, subject.get(key, "as for its original"))
        card = parse_card(self.card, ORIGIN)
        return Identity(card, facts, self.rows, self.classes, blind=self.blind, status=self.status)


def embedded_card(metadata: Mapping[str, str]) -> EmbeddedCard | None:
    """Return the card in a model's metadata, or None if there is none that this release can read."""
    if KEY not in metadata:
        return None
    try:
        embedded = msgspec.json.decode(metadata[KEY], type=EmbeddedCard)
        card = parse_card(embedded.card, ORIGIN)
    except (msgspec.DecodeError, ModelError, RecursionError):
        return None
    refers_to_files = card.model is not None or isinstance(card.names, str)
    return None if refers_to_files else embedded


def serialise_with_card(model: "ModelProto", identity: Identity) -> bytes:
    """Return the bytes of a model that carries this identity in place of any earlier one."""
    from onnx import ModelProto

    bare = ModelProto()
    bare.CopyFrom(model)
    bare.ClearField("metadata_props")
    bare.metadata_props.extend(entry for entry in model.metadata_props if entry.key != KEY)
    content: bytes = bare.SerializeToString()

    table = as_table(identity.card)
    table.pop("model", None)
    embedded = EmbeddedCard(
        card=table,
        assumed=tuple(key for key, fact in identity.facts.items() if not fact.known),
        rows=identity.rows,
        classes=identity.classes,
        blind=identity.blind,
        status=identity.status,
        size=len(content),
        sha256=hashlib.sha256(content).hexdigest(),
    )
    # Protobuf reads two messages in a row as one, with their repeated fields joined.
    trailer = ModelProto()
    trailer.metadata_props.add(key=KEY, value=msgspec.json.encode(embedded).decode())
    return content + bytes(trailer.SerializeToString())
