"""What every form of a diff says: the verdict, the settings, the causes and the figures."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from detpost.core.text import counted
from detpost.diff.cause import Cause
from detpost.diff.changes import by_class, duplicates, shape_measure, statistics
from detpost.diff.classify import HARMLESS, SERIOUS
from detpost.diff.compare import Comparison
from detpost.diff.gates import GateResult, describe_unequal_images, headline, passes

_MOST_PROBLEMS = 1000
_SHARES = "{p10:.3f} /  {p50:.3f} /  {p90:.3f}   min {min:.3f}, mean {mean:.3f}"


def verdict(comparison: Comparison) -> str:
    """Return "same", "different" or "inconclusive", with the changes or the reason."""
    if not comparison.differs and comparison.gaps:
        return f"inconclusive: {'; '.join(comparison.warnings)}"
    counts = comparison.counts
    changes = [f"{counts[kind.word]:,} {kind.word}" for kind in (*SERIOUS, *HARMLESS) if counts[kind.word]]
    if comparison.unequal_images:
        changes.insert(0, describe_unequal_images(comparison))
    word = "different" if comparison.differs else "same"
    return f"{word}: {', '.join(changes)}" if changes else word


def gate_lines(comparison: Comparison, gates: Sequence[GateResult]) -> list[str]:
    """Return the headline and then the gates, in the order of `worst_first`. Without gates there is nothing."""
    return [headline(comparison, gates), *map(str, worst_first(gates))] if gates else []


def worst_first(gates: Sequence[GateResult]) -> list[GateResult]:
    return sorted(gates, key=lambda gate: (gate.passed, not gate.missed))


def scope(comparison: Comparison) -> str:
    a_count, b_count = map(len, comparison.above)
    above = ""
    if comparison.rules.threshold is not None:
        above = f" above {comparison.rules.threshold:.3g}"
        if comparison.rules.by_class:
            above += " or their class's own"
    images = counted(comparison.counts["images"], "image")
    return f"{images}; {comparison.counts['matched']:,} matched of {a_count:,} boxes{above} in A and {b_count:,} in B"


def input_paths(comparison: Comparison) -> list[Path]:
    """Return the sides' paths and their images' folders."""
    sides = comparison.aligned.sides
    return [side.path for side in sides] + [side.source_root for side in sides if side.source_root is not None]


def settings_lines(comparison: Comparison) -> list[str]:
    by_topic = groupby(comparison.settings, key=lambda difference: difference.topic)
    return [f"{topic}: {'; '.join(map(str, differences))}" for topic, differences in by_topic]


def replay_lines(comparison: Comparison) -> list[str]:
    """Say what running the model again has shown, or that it could show more."""
    replay = comparison.replay
    if replay is not None:
        if replay.ruled_out:
            return [*replay.lines, f"ruled out: {'; '.join(replay.ruled_out)}"]
        return replay.lines
    is_unexplained = all(
        cause.kind in ("empty", "threshold") or cause.left.keys() - {"reshaped"} for cause in comparison.causes
    )
    if is_unexplained and comparison.box_changes:
        return ["to find the cause, add: --explain -m MODEL [-m QUANTISED_MODEL] --images FOLDER"]
    return []


def cause_lines(comparison: Comparison) -> list[str]:
    """Return the causes, after the answer of a replay or before the hint to make one."""
    lines = []
    for _, causes in groupby(comparison.causes, key=lambda cause: cause.shape):
        lines += _lines_of_group(list(causes), has_shapes=bool(comparison.shapes))
    if comparison.replay is not None:
        return replay_lines(comparison) + lines
    return lines + replay_lines(comparison)


def _lines_of_group(causes: list[Cause], has_shapes: bool) -> list[str]:
    """Describe the causes of the boxes, or those of one kind of shape. They were undone together."""
    undone = [cause for cause in causes if cause.undone]
    verb = "together they explain" if len(undone) > 1 else "explains"
    lines = []
    for cause in causes:
        line = f"cause: {cause.detail}"
        if cause.proven:
            line += " (proven)"
        elif cause.explains is not None:
            share = f"{verb} {cause.explains:,} of {counted(cause.of, 'change')}"
            line += f" (likely; {share})" if cause.likely else f" ({share})"
        elif cause.likely:
            line += " (likely)"
        lines += [line, f"  usually: {cause.bug}"]
    if undone:
        left = ", ".join(f"{count:,} {kind}" for kind, count in undone[0].left.items()) or "no change left"
        if has_shapes and undone[0].shape is None:
            left += ", shapes aside"
        lines.append(f"  once undone: {left}")
    return lines


def statistics_lines(comparison: Comparison) -> list[str]:
    templates = {
        "score_drift": "score drift (B - A)  {p10:+.3f} / {p50:+.3f} / {p90:+.3f}",
        "overlap": f"overlap (IoU)         {_SHARES}",
        "shift": "edge shift (px)      {p10:6.1f} / {p50:6.1f} / {p90:6.1f}   largest {max:.1f}",
        "shape_likeness": f"{shape_measure(comparison):22}{_SHARES}",
    }
    lines = [templates[key].format(**figures) for key, figures in statistics(comparison).items() if figures]
    return ["matched boxes          10th /   50th /   90th percentile", *lines] if lines else []


def as_json(comparison: Comparison, gates: Sequence[GateResult]) -> dict[str, Any]:
    result: dict[str, Any] = {"same": comparison.same, **comparison.counts}
    result["causes"] = [asdict(cause) for cause in comparison.causes]
    if comparison.replay is not None:
        result["explain"] = asdict(comparison.replay)
    result["duplicates"] = int(duplicates(comparison).sum())
    result["threshold"] = comparison.rules.threshold
    if comparison.rules.by_class:
        names = comparison.aligned.class_names
        result["class_thresholds"] = {names[index]: conf for index, conf in comparison.rules.by_class.items()}
    for key, side, boxes in zip("ab", comparison.aligned.sides, comparison.above, strict=True):
        result[key] = {"path": str(side.path), "format": side.format, "boxes": len(boxes)}
    result |= {
        "settings": [asdict(difference) for difference in comparison.settings],
        "problem_count": len(comparison.problems),
        "problems": [
            {"title": problem.title, "what": problem.what, "differs": problem.differs}
            for problem in comparison.problems[:_MOST_PROBLEMS]
        ],
        "shapes": comparison.shapes,
        **statistics(comparison),
        "classes": by_class(comparison),
        "gates": [gate.to_dict() for gate in gates],
        "passed": passes(comparison, gates),
        "notes": comparison.notes,
        "warnings": comparison.warnings,
    }
    if comparison.gaps:
        result["gaps"] = [gap._asdict() for gap in comparison.gaps]
    return result
