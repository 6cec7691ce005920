"""Choose a plan that needs less memory: ahead of time from an estimate, or after an allocation has failed."""

from detpost.detector.budget import Estimate
from detpost.errors import OutOfMemory
from detpost.gpu.driver import available_host_memory
from detpost.runtime.memory import Shortage, Shortfall, Step, in_words
from detpost.runtime.plan import Plan, leaner_plan, smaller_batch
from detpost.settings import CPU


def ahead(need: Estimate, plan: Plan, gpu: tuple[int, int] | None, smallest_batch: int) -> tuple[Plan, Step] | None:
    """Return the next plan if the estimate does not fit, and a step on the same device can lower it."""
    shortfall = foreseen_shortfall(need, plan, gpu)
    leaner = leaner_plan(plan, smallest_batch)
    if shortfall is None or leaner is None:
        return None
    next_plan, action = leaner
    if next_plan.low_workspace:  # the estimate does not include the workspace
        return None
    return next_plan, Step(action, shortfall)


def after_failure(shortfall: Shortfall, plan: Plan, smallest_batch: int) -> tuple[Plan, str] | None:
    """Return the next plan on the same device, and the change in words."""
    if shortfall.memory == "GPU" and plan.device == CPU:
        return smaller_batch(plan, smallest_batch)  # nothing else saves the GPU's memory then
    return leaner_plan(plan, smallest_batch)


def out_of_memory(model: str, shortage: Shortage, shortfall: Shortfall, plan: Plan, is_half: bool) -> OutOfMemory:
    """Return the error for when no step is left."""
    advice = []
    if shortage.arena_left is not None:
        advice.append("a higher --memory-limit")
    if shortfall.memory == "GPU" and plan.device == CPU:
        advice.append("--post-device cpu")
    elif shortfall.memory == "GPU":
        advice.append("--device cpu")
        if not is_half:
            advice.append("--half")
    advice.append("a smaller --imgsz or model")
    return OutOfMemory(
        f"not enough {shortfall.memory} memory for {model}: {shortfall.figures} ({shortfall.basis}); "
        f"try {', or '.join(advice)}"
    )


def foreseen_shortfall(need: Estimate, plan: Plan, gpu: tuple[int, int] | None) -> Shortfall | None:
    """Return the figures of an estimate that does not fit. `gpu` is its memory before the model was loaded."""
    bounds = [] if plan.limit is None else [(plan.limit, "estimated")]
    if plan.device != CPU and gpu is not None:
        bounds.append((gpu[0], "estimated"))
        if plan.limit is None:
            bounds.append((gpu[1] // 2, "estimated; without --memory-limit, half of the GPU counts as available"))
    available, basis = min(bounds)
    memory = "CPU" if plan.device == CPU else "GPU"
    return Shortfall(memory, need.total, available, basis) if need.total > available else None


def failed_shortfall(
    shortage: Shortage, need: Estimate, plan: Plan, free_then: int | None, free_now: int | None
) -> Shortfall:
    """Return the figures of a failed allocation, from the GPU's free bytes before and after the attempt was freed."""
    memory = shortage.memory or ("CPU" if plan.device == CPU else "GPU")
    measured: int | None
    estimated = need.total
    if shortage.requested is not None and shortage.arena_left is not None and plan.limit is not None:
        available: int | None = plan.limit
        measured = plan.limit - shortage.arena_left + shortage.requested
    elif memory == "GPU":
        available = free_now
        measured = shortage.requested
        if measured is not None and free_then is not None and free_now is not None:
            measured += max(free_now - free_then, 0)  # what the attempt held
        if plan.device == CPU:
            estimated = 0  # the estimate is of the model's device
    else:
        available = available_host_memory()
        measured = shortage.requested
        if plan.device != CPU:
            estimated = 0
    if measured is not None and measured >= estimated and measured > (available or 0):
        return Shortfall(memory, measured, available, "measured up to the allocation that failed")
    if estimated > (available or 0):
        return Shortfall(memory, estimated, available, "estimated, after an allocation failed")
    # The estimate says that it fits, so the estimate is not the need.
    beside = f"; the estimate was {in_words(estimated)}" if estimated else ""
    if shortage.requested is None:
        return Shortfall(memory, None, available, f"an allocation of unknown size failed{beside}")
    basis = f"an allocation of {in_words(shortage.requested)} failed{beside}"
    return Shortfall(memory, available, available, basis, more_than=available is not None)
