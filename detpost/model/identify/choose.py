"""List the readings that a model's outputs allow, and let the experiment choose one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeAlias

from msgspec import structs

from detpost.core.candidates import GRID_CODINGS
from detpost.errors import ModelError
from detpost.graph.scan import QUANTISED
from detpost.model import catalog
from detpost.model.card import Input, Table
from detpost.model.identify import refusals
from detpost.model.identify.evidence import Clues, Verdict, judge
from detpost.model.identify.experiment import Lab, Sample, Scene, Trial, disagree
from detpost.model.identify.readings import Reading, readings, spelled_family
from detpost.model.identify.shapes import ROTATED, column_options
from detpost.model.layouts import named_columns
from detpost.model.priors import strides_giving

# Turns a family's [input] into the one to test with. What a card or a config states overrules it.
InputFor: TypeAlias = Callable[[Table], Input]

_PLAIN = {"color": "rgb", "mean": [0, 0, 0], "std": [1, 1, 1]}
# Tried when a model sees nothing with its family's own.
RANGES: tuple[Table, ...] = (
    _PLAIN | {"divide": 255},
    _PLAIN | {"divide": 1},
    _PLAIN | {"divide": 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    _PLAIN | {"divide": 127.5, "mean": [1, 1, 1]},
)
_FIT_MARGIN = 0.035  # fits closer than this are alike
_CLEARLY_STRONGER = 1.25
_MOST_IN_OTHER_RANGES = 6


@dataclass(eq=False)
class Hypothesis:
    """A reading, with one way of preprocessing."""

    verdict: Verdict
    input: Table
    usual_input: bool = True
    trial: Trial = field(default_factory=Trial)  # the one that says most
    labels: tuple[tuple[str, int], ...] = ()  # of all its trials

    @property
    def reading(self) -> Reading:
        return self.verdict.reading


@dataclass(frozen=True)
class Subject:
    """A model, and all that it can be shown."""

    lab: Lab
    scenes: Callable[[], Iterator[Scene]]  # the lab's own scene first
    input_for: InputFor
    sample: Sample  # of the first scene
    clues: Clues


def choose(subject: Subject, layout: str | None, given: Table) -> Hypothesis:
    """Choose a reading. `given` holds the keys of [output] that a card or a flag settles."""
    sample, forced = subject.sample, layout is not None or "tensors" in given
    refusals.check_outputs(sample, given, forced)
    families = [catalog.family(layout)] if layout else [catalog.CUSTOM] if forced else catalog.families()
    verdicts = list(_verdicts(families, subject, given, forced))
    verdicts.sort(key=lambda verdict: (verdict.weight, -verdict.reading.family.match.rank), reverse=True)
    every = [
        hypothesis for verdict in verdicts if not verdict.findings.impossible for hypothesis in _hypotheses(verdict)
    ]
    # What the model says of itself is not overruled by a family that merely happens to fit.
    vouched = [hypothesis for hypothesis in every if "metadata" in hypothesis.verdict.reasons]
    _experiment(vouched, subject)
    pool = _standing(vouched, forced)
    if not pool:
        _experiment([hypothesis for hypothesis in every if hypothesis not in vouched], subject)
        if not any(hypothesis.trial.confident for hypothesis in every):
            every = _in_suitable_ranges(every, subject)
            every += _in_other_ranges(every, subject)
        pool = _standing(every, forced)
        if not forced and any("metadata" in verdict.reasons for verdict in verdicts):
            pool = [h for h in pool if h.trial.confident or (h.verdict.grounded and not h.verdict.findings.doubts)]
    if forced and not pool:  # obeyed, though it failed
        pool = [hypothesis for hypothesis in every if not hypothesis.verdict.findings.impossible][:1]
    if not pool:
        failures = [(h.verdict, h.trial) for h in every if h.trial.status == "failed" and h.usual_input]
        quantised = bool(subject.clues.operators & QUANTISED)
        raise ModelError(refusals.reason(sample, verdicts, failures, families[0].name if forced else None, quantised))
    return _with_nms(_best(pool, sample), subject.clues, given)


def _verdicts(families: Sequence[catalog.Family], subject: Subject, given: Table, forced: bool) -> Iterator[Verdict]:
    sample, clues = subject.sample, subject.clues
    shapes = {name: array.shape for name, array in sample.arrays.items()}
    for skip in column_options(clues.shapes, shapes, sample.arrays) if "skip" not in given else [{}]:
        for usual in families:
            family = (spelled_family(shapes) or usual) if usual.name == "spelled" else usual
            own = family.table.get("output", {})
            if skip and ("skip" in own or (skip == ROTATED and own.get("coding") in GRID_CODINGS)):
                continue
            for reading in readings(family, given | skip, shapes, sample.size_wh, sample.batch):
                verdict = judge(_dense_lists_need_nms(reading, sample, clues, given), sample, clues)
                if forced or all(verdict.reasons.keys() & need.split("|") for need in family.match.needs):
                    yield verdict


def _dense_lists_need_nms(reading: Reading, sample: Sample, clues: Clues, given: Table) -> Reading:
    """Turn NMS on for rows of class ids that are as many as a head has candidates."""
    output = reading.output
    if output.nms or "nms" in given or reading.classes or "counts" in output.roles or not sample.size_wh:
        return reading
    grids = (strides_giving(reading.rows, sample.size_wh, structs.replace(output, per_cell=count)) for count in (1, 3))
    dense = reading.rows > 2000 or (reading.rows > 500 and any(map(any, grids)))
    if not dense or "NonMaxSuppression" in clues.operators:
        return reading
    try:  # a list after NMS is mostly padding
        filled = named_columns(output, sample.arrays, "boxes").any(axis=2).mean()
    except ModelError:
        return reading
    return _needing_nms(reading) if filled > 0.5 else reading


def _with_nms(chosen: Hypothesis, clues: Clues, given: Table) -> Hypothesis:
    """Turn NMS on for a list of the best candidates, which shows by boxes that repeat one another."""
    listed = chosen.reading.classes is None and "metadata" not in chosen.verdict.reasons and "nms" not in given
    if listed and chosen.trial.repeats and not clues.operators & {"NonMaxSuppression", "GridSample"}:
        chosen.verdict = replace(chosen.verdict, reading=_needing_nms(chosen.reading))
    return chosen


def _needing_nms(reading: Reading) -> Reading:
    return replace(reading, output=structs.replace(reading.output, nms=True))


def _hypotheses(verdict: Verdict) -> Iterator[Hypothesis]:
    family = verdict.reading.family
    yield Hypothesis(verdict, usual := family.table.get("input", {}))
    for other in () if "metadata" in verdict.reasons else family.alternatives.get("input", ()):
        yield Hypothesis(verdict, usual | other, usual_input=False)


def _experiment(hypotheses: list[Hypothesis], subject: Subject) -> None:
    """Test on one scene after another, until a reading passes on something that the model sees."""
    for scene in subject.scenes():
        waiting = _undecided(hypotheses)
        if not waiting or _standing([hypothesis for hypothesis in hypotheses if hypothesis.trial.confident], False):
            return
        subject.lab.show(scene)
        for hypothesis in waiting:
            trial, earlier = _test(hypothesis, subject), hypothesis.trial
            hypothesis.labels += trial.labels
            if not earlier.ran or _rank(trial) > _rank(earlier):
                hypothesis.trial = trial


def _undecided(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """Leave out families that failed on known objects: given chance after chance, a variant would pass by luck."""
    decided = {h.reading.family.name for h in hypotheses if h.trial.decisive and not h.verdict.findings.doubts}
    return [h for h in hypotheses if h.trial.responds and h.reading.family.name not in decided]


def _rank(trial: Trial) -> tuple[int, int]:
    """Order trials by how much they say. Only a confirmed pass, as sure as it was, undoes a failure."""
    if trial.confident or trial.status == "failed":
        return 2 + trial.sure, trial.confident
    return int(trial.status == "passed" or trial.fit is not None), trial.status == "open"


def _test(hypothesis: Hypothesis, subject: Subject) -> Trial:
    lab, spec = subject.lab, subject.input_for(hypothesis.input)
    try:
        if hypothesis.verdict.findings.blind:  # rows may have appeared
            verdict = judge(hypothesis.reading, lab.sample(spec), subject.clues)
            if verdict.findings.impossible:
                return Trial("failed", verdict.findings.impossible[0])
            hypothesis.verdict = verdict
        return lab.test(hypothesis.reading.output, spec, weak_too=hypothesis.trial.status == "open")
    except ModelError as error:
        return Trial(why=str(error))


def _in_suitable_ranges(tested: list[Hypothesis], subject: Subject) -> list[Hypothesis]:
    """Give each reading the first range of values that suits the first layer, for a model that has seen nothing."""

    def suits(table: Table) -> bool:
        return subject.lab.suits(subject.input_for(table))

    if not any(hypothesis.trial.responds for hypothesis in tested):
        return tested
    kept, added = [], []
    for _, group in groupby(tested, lambda hypothesis: id(hypothesis.reading)):
        own = list(group)
        if suitable := [hypothesis for hypothesis in own if suits(hypothesis.input)]:
            suitable[0].usual_input = True
            kept += suitable
        elif table := next(filter(suits, (own[0].input | values for values in RANGES)), None):
            added.append(Hypothesis(own[0].verdict, table))
        else:  # a card states the range
            kept += own
    # A family whose own range suits goes before one that decodes alike.
    added = [hypothesis for hypothesis in added if _decoding(hypothesis) not in map(_decoding, kept)]
    _experiment(added, subject)
    return kept + added


def _in_other_ranges(tested: list[Hypothesis], subject: Subject) -> list[Hypothesis]:
    """Return the readings that pass with another range of input values."""
    likely = [h for h in _undecided(tested) if h.usual_input and not h.verdict.findings.doubts][:_MOST_IN_OTHER_RANGES]
    others = [
        Hypothesis(hypothesis.verdict, hypothesis.input | values, usual_input=False)
        for hypothesis in likely
        for values in RANGES
        if (spec := subject.input_for(hypothesis.input | values)) != subject.input_for(hypothesis.input)
        and subject.lab.suits(spec)
    ]
    _experiment(others, subject)
    return [hypothesis for hypothesis in others if hypothesis.trial.confident and hypothesis.trial.sure]


def _standing(hypotheses: list[Hypothesis], forced: bool) -> list[Hypothesis]:
    """Keep those with the strongest kind of support: confirmed, else passed on weak rows, else untested."""
    usable = [hypothesis for hypothesis in hypotheses if forced or _convincing(hypothesis)]
    if confirmed := [hypothesis for hypothesis in usable if hypothesis.trial.confident]:
        return confirmed
    usable = [hypothesis for hypothesis in usable if hypothesis.usual_input]
    failed = [hypothesis for hypothesis in hypotheses if hypothesis.trial.status == "failed" and hypothesis.usual_input]
    # A reading must not escape its failure in a family whose preprocessing blinds the model.
    refuted = [_decoding(hypothesis) for hypothesis in failed]
    usable = [hypothesis for hypothesis in usable if _decoding(hypothesis) not in refuted]
    # Weak rows show where boxes are, and say nothing for scores that are in doubt.
    usable = [hypothesis for hypothesis in usable if not hypothesis.verdict.findings.doubts] or usable
    passed = [hypothesis for hypothesis in usable if hypothesis.trial.status == "passed"]
    # Boxes that follow the image show that the model sees something. Then no reading under which it is blind is right.
    if any(hypothesis.trial.sure and hypothesis.trial.fit is not None for hypothesis in failed):
        return []
    # Nor does a pass on weak rows overrule a likelier reading under which objects are seen, and follow the image.
    seeing = [
        h for h in usable if passed and h.trial.strength and all(h.verdict.weight > p.verdict.weight for p in passed)
    ]
    return seeing or passed or [h for h in usable if all(h.verdict.weight > other.verdict.weight for other in failed)]


def _convincing(hypothesis: Hypothesis) -> bool:
    verdict, trial = hypothesis.verdict, hypothesis.trial
    if verdict.findings.unproven and not (trial.confident and (trial.fit or 0) > 0.8):
        return False
    if "partial" in verdict.findings.marks and not (verdict.grounded or trial.confident):
        return False
    # Sizes are positive whatever the columns mean, so only the experiment can speak for a list with sizes.
    output, usual = verdict.reading.output, verdict.reading.family.table.get("output", {}).get("coding", "cxcywh")
    if output.coding in ("cxcywh", "xywh") and output.coding != usual and trial.status != "passed":
        return False
    if verdict.findings.doubts:
        return bool(verdict.reasons.keys() & {"metadata", "outputs", "rows_per_cell", "stated_classes"})
    return verdict.grounded or verdict.findings.blind or "values" in verdict.reasons or trial.status == "passed"


def _best(pool: list[Hypothesis], sample: Sample) -> Hypothesis:
    """Choose among hypotheses that come in the order of the evidence from names, shapes and values."""
    pool = [
        hypothesis for hypothesis in pool if hypothesis.verdict.weight[:2] == max(h.verdict.weight[:2] for h in pool)
    ]
    # The experiment's two measures come before that evidence, wherever they clearly differ.
    strengths = [h.trial.strength * (_CLEARLY_STRONGER if h.usual_input else 1) for h in pool]
    pool = [h for h, strength in zip(pool, strengths, strict=True) if strength * _CLEARLY_STRONGER**2 >= max(strengths)]
    if fits := [hypothesis.trial.fit for hypothesis in pool if hypothesis.trial.fit is not None]:
        pool = [
            h
            for h in pool
            if (h.trial.fit is None and not pool[0].trial.fit) or (h.trial.fit or 0) >= max(fits) - _FIT_MARGIN
        ]
    best = max(pool, key=lambda hypothesis: hypothesis.verdict.weight)
    for rival in pool:
        if _is_rival(rival, best):
            raise ModelError(refusals.ambiguity(sample, best.reading, rival.reading))
    # Within a family nothing but the experiment tells anchors, or ranges, apart.
    kin = [hypothesis for hypothesis in pool if _kin(hypothesis) == _kin(best)]
    return max(kin, key=lambda h: (h.trial.fit or 0) * (h.trial.strength or 1) * (1.1 if h.usual_input else 1))


def _kin(hypothesis: Hypothesis) -> object:
    return hypothesis.reading.family.name, structs.replace(hypothesis.reading.output, anchors=())


def _is_rival(rival: Hypothesis, best: Hypothesis) -> bool:
    """Tell whether a reading that is as well supported gives other results."""
    if best.verdict.findings.blind or _decoding(rival) == _decoding(best):
        return False
    if best.trial.status == "passed":  # then the usual spelling of axes and the like must not decide
        alike = rival.verdict.weight[:-3] == best.verdict.weight[:-3] and rival.input == best.input
        exactly = rival.verdict.weight == best.verdict.weight
        return (alike if best.trial.confident else exactly) and disagree(rival.trial, best.trial)
    return rival.verdict.weight == best.verdict.weight


def _decoding(hypothesis: Hypothesis) -> tuple[object, ...]:
    output = hypothesis.reading.output
    columns = sorted((tensor.names, tensor.columns) for tensor in output.tensors)
    how = output.coding, output.y_first, output.units, output.activation, output.background, output.nms
    return columns, hypothesis.reading.rows, output.anchor_major, *how
