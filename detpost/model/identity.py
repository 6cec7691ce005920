"""What is known of a model once it has been worked out."""

from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from detpost.model.card import Card

Status: TypeAlias = Literal["passed", "assumed", "given", "failed"]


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
    status: Status = "assumed"
    final: bool = True  # further images could tell nothing more

    @property
    def names(self) -> dict[int, str]:
        return {class_id: name for class_id, name in enumerate(self.card.names or ()) if name}

    def boxes_only(self) -> "Identity":
        """Leave the shapes unread. `facts` still tells that there are some."""
        return replace(self, card=replace(self.card, shapes=None))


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
    parts += ["the usual anchors (see --anchors)"] * ("output.anchors" in facts and not facts["output.anchors"].known)
    if (shape := identity.card.shapes) and not facts["shapes.kind"].known:
        parts.append(f"{shape.points} keypoints" if shape.points else "angles in radians, clockwise")
    parts += [f"the layout itself, since {facts['test'].evidence}"] * (identity.status == "assumed")
    return f"read as {identity.card.layout}; assumed {'; '.join(filter(None, parts))}" if any(parts) else None
