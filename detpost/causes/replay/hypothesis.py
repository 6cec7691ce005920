"""A way in which a script may run a model, and a row of `CAUSES` that is replayed."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

import msgspec

from detpost.arrays import Floats, Ints
from detpost.core.candidates import Selection
from detpost.core.placement import Placement
from detpost.core.signature import ImagePort
from detpost.model.card import Input

INPUT_KEYS = frozenset(Input.__struct_fields__)
SELECTION_KEYS = frozenset(field.name for field in dataclasses.fields(Selection))


@dataclass(frozen=True)
class Hypothesis:
    """Each setting has a key: a field of `Input`, a field of `Selection`, or any other name, which goes in `script`."""

    input: Input
    selection: Selection
    script: Mapping[str, Any]  # what no option of `detect` states; a missing key means as detpost does it

    def get(self, key: str) -> Any:
        if key in INPUT_KEYS:
            return getattr(self.input, key)
        if key in SELECTION_KEYS:
            return getattr(self.selection, key)
        return self.script.get(key)

    @property
    def after_model(self) -> Hashable:
        """A key that is equal for hypotheses that make the same boxes of one inference."""
        return self.selection, frozenset(self.script.items())

    def changed(self, **settings: Any) -> "Hypothesis":
        spec, selection, script = self.input, self.selection, dict(self.script)
        for key, value in settings.items():
            if key in INPUT_KEYS:
                spec = msgspec.structs.replace(spec, **{key: value})
            elif key in SELECTION_KEYS:
                selection = dataclasses.replace(selection, **{key: value})
            elif value is None:
                script.pop(key, None)
            else:
                script[key] = value
        return Hypothesis(spec, selection, script)


@dataclass(frozen=True, eq=False)
class RawRows:
    """The rows of one inference that may pass, before NMS."""

    boxes: Floats  # corners, in pixels of the input
    scores: Floats  # (rows, classes)
    class_ids: Floats | None  # where the model gives them itself
    objectness: Floats | None
    placement: Placement
    rotated: Floats | None  # centre, size and angle
    boxes_for_nms: Floats | None = None  # if NMS is handed other boxes than those that are reported
    kept: Ints | None = None  # the rows that a hand-written NMS keeps, in place of detpost's


class Stage(Enum):
    """When a cause's values are tried. Each value of the first two needs new inferences."""

    MAIN_INPUT = auto()  # in every combination with the others of this stage
    INPUT = auto()  # one cause at a time
    NMS = auto()  # at every IoU, within classes and across them
    OUTPUT = auto()  # one cause at a time, once NMS is settled
    TUNED = auto()  # it lists no values, since `tuning.py` takes them from the data


Values: TypeAlias = Callable[[Hypothesis, ImagePort], list[dict[str, Any]]]  # given A's hypothesis; the likeliest first
Text: TypeAlias = str | Callable[[Hypothesis, Hypothesis], str]  # given B's hypothesis and A's


def each(key: str, values: Iterable[Any]) -> Values:
    """Return `Values` that are the same for every model."""
    settings = [{key: value} for value in values]
    return lambda _start, _port: settings


@dataclass(frozen=True)
class ReplayedCause:
    kind: str
    stage: Stage
    keys: tuple[str, ...]  # the settings of a hypothesis that it changes
    values: Values = lambda _start, _port: []
    # Carries out its keys of `script`. It is called for every hypothesis, and leaves the rows alone if they are unset.
    edit: Callable[[RawRows, Hypothesis], RawRows] | None = None
    what: Text | None = None  # completes "B ..."; None if it is no mistake
    bug: Text = ""
    tried: str | None = None  # for the list of what was ruled out
    is_present: Callable[[Hypothesis, Hypothesis], bool] | None = None  # where not every difference counts
    fewest_boxes: int = 2  # that a mistake after the model must explain, to be proven
    only_drops: bool = False  # it is a filter, and so easily mistaken for another one
    is_slight: bool = False  # other settings come close to it, so that only exact scores prove it

    @property
    def has_flags(self) -> bool:
        """Whether options of `detect` can state it."""
        return all(key in INPUT_KEYS or key in SELECTION_KEYS for key in self.keys)

    def settings_of(self, hypothesis: Hypothesis) -> dict[str, Any]:
        return {key: hypothesis.get(key) for key in self.keys}

    def separates(self, found: Hypothesis, reference: Hypothesis) -> bool:
        if self.is_present is not None:
            return self.is_present(found, reference)
        return any(found.get(key) != reference.get(key) for key in self.keys)

    def describe(self, found: Hypothesis, reference: Hypothesis) -> tuple[str, str]:
        """Return what B does, and the usual bug behind that."""
        what = self.what(found, reference) if callable(self.what) else self.what
        bug = self.bug(found, reference) if callable(self.bug) else self.bug
        return what or "", bug
