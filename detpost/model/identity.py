"""The result of identifying a model: its card, and the evidence for each fact."""

from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from detpost.errors import Notice
from detpost.model.card import Card, Input, Table, size_text

Status: TypeAlias = Literal["passed", "assumed", "given", "failed"]


class Fact(Struct, frozen=True):
    known: bool
    evidence: str


class Alternative(Struct, frozen=True):
    """Another way of preprocessing that nothing rules out."""

    question: str  # "range", "color", "size" or "resize"
    keys: Table  # of [input]; a mean and a std are in RGB order
    backing: str = ""  # what speaks for it apart from confidence, if anything


class InputComparison(Struct, frozen=True):
    """How another way of preprocessing did against the current one."""

    question: str
    current: str
    alternative: str
    on_probe: bool = False  # and not on the user's images
    images: int = 0
    gain: float = 0.0  # in confidence, as a share of the current one's
    error: float = 0.0  # the standard error of that gain

    @property
    def errors(self) -> float:
        """The gain in standard errors."""
        return self.gain / max(self.error, 1e-6)


class Identity(Struct, frozen=True):
    card: Card
    facts: dict[str, Fact]  # by the card's dotted key
    rows: int  # at the size of the probe
    classes: int | None  # score columns; None where the model gives class ids
    notices: tuple[Notice, ...] = ()
    blind: bool = False  # the order of score and class could not be checked
    status: Status = "assumed"
    graph: dict[str, str] = {}  # what the graph states, by subject
    doubtful: bool = False  # the test's boxes neither confirmed nor refuted the reading, or left an anchor unfitted
    alternatives: tuple[Alternative, ...] = ()  # to the preprocessing, which images can decide
    untried: tuple[Alternative, ...] = ()  # those for which there were too few images
    comparisons: tuple[InputComparison, ...] = ()
    spread: float | None = None  # as in `Origins`, if the range that the model was tested in suits it
    measured: tuple[str, ...] = ()  # the card's keys that a measurement has changed
    shapes_left_out: bool = False  # the model gives masks, keypoints or rotated boxes that are not read

    @property
    def names(self) -> dict[int, str]:
        return {class_id: name for class_id, name in enumerate(self.card.names or ()) if name}

    def boxes_only(self) -> "Identity":
        """Return a copy that leaves the masks, keypoints or rotated boxes unread."""
        if self.card.shapes is None:
            return self
        return replace(self, card=replace(self.card, shapes=None), shapes_left_out=True)


def describe_input(spec: Input, question: str) -> str:
    if question == "color":
        return spec.color.upper()
    if question in ("size", "resize"):
        return f"{spec.resize} {size_text(spec.size_wh)}"
    low, high = ((level / spec.divide - spec.mean[0]) / spec.std[0] for level in (0, 255))
    return f"values {low:.3g}..{high:.3g}"


def assumptions(identity: Identity) -> Notice | None:
    """Return a one-line notice of what was assumed rather than known, if anything was."""
    facts = identity.facts
    shape = identity.card.shapes
    assumed = []
    preprocessing = _assumed_preprocessing(identity)
    if preprocessing:
        assumed.append(preprocessing)
    if not facts["names"].known and identity.card.names:
        assumed.append(facts["names"].evidence)
    if identity.card.output.anchors and "output.anchors" in facts and not facts["output.anchors"].known:
        fitted = "output.anchors" in identity.measured
        anchors = f"the anchors: {facts['output.anchors'].evidence}" if fitted else "the usual anchors"
        assumed.append(f"{anchors} (see --anchors)")
    if shape is not None and not facts["shapes.kind"].known:
        assumed.append(f"{shape.points} keypoints" if shape.points else "angles in radians, clockwise")
    if identity.status == "assumed":
        assumed.append(f"the layout itself, since {facts['test'].evidence}")
    parts = [f"assumed {'; '.join(assumed)}"] if assumed else []
    if not facts["names"].known and not identity.card.names:
        parts.append(facts["names"].evidence)
    if not parts:
        return None
    return Notice("assumed", f"read as {identity.card.layout}; {'; '.join(parts)}")


def _assumed_preprocessing(identity: Identity) -> str:
    spec = identity.card.input
    descriptions = {
        "resize": spec.resize,
        "size": size_text(spec.size_wh),
        "color": spec.color.upper(),
        "divide": f"pixels 0..{255 / spec.divide:g}",
    }
    if any(spec.mean) and len({*spec.mean}) == len({*spec.std}) == 1:
        descriptions["divide"] = describe_input(spec, "range")
    elif any(spec.mean):
        descriptions["mean"] = f"mean {list(spec.mean)}, std {list(spec.std)}"
    return ", ".join(text for key, text in descriptions.items() if not identity.facts[f"input.{key}"].known)
