"""Where and how a model runs, and the ladder of ways to run it in less memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from detpost.runtime.providers import CPU_PROVIDER, CUDA_PROVIDER, Provider
from detpost.settings import CPU, Device, usable_cores


@dataclass(frozen=True)
class Plan:
    device: Device = CPU  # that runs the model
    post_device: Device = CPU
    batch: int = 1
    threads: int = 1  # of one inference on the CPU
    lanes: int = 1  # batches in work at once
    tf32: bool = True
    limit: int | None = None  # bytes that the runtime's arena and `reserved` may hold together
    reserved: int = 0  # detpost's own buffers on the model's GPU
    tight: bool = False  # the arena grows only by what is asked, and keeps no memory pattern
    low_workspace: bool = False
    sizes_vary: bool = False  # the input's size follows the image's
    provider: Provider | None = None  # that --provider names; None leaves it to the device
    provider_options: Mapping[str, str] = field(default_factory=dict)
    fixed_axes: Mapping[str, int] = field(default_factory=dict)  # sizes for the model's free axes, by name
    captured: bool = False  # the session is made for a CUDA graph
    disabled_optimizers: tuple[str, ...] = ()

    @property
    def effective_provider(self) -> Provider:
        return self.provider or (CPU_PROVIDER if self.device == CPU else CUDA_PROVIDER)

    @property
    def given_options(self) -> list[str]:
        """The provider's options as KEY=VALUE, without its defaults, cache folders and shape ranges."""
        provider = self.effective_provider
        automatic = (*provider.cache_options, *provider.range_options)
        return [
            f"{key}={value}"
            for key, value in sorted(self.provider_options.items())
            if key not in automatic and provider.defaults.get(key) != value
        ]

    def with_one_lane(self) -> "Plan":
        """Return the plan that runs one batch at a time, on the cores of all lanes."""
        return replace(self, lanes=1, threads=min(self.threads * self.lanes, usable_cores()))

    @property
    def shares_cores(self) -> bool:
        """Whether inferences on the CPU that run at once have more threads than there are cores."""
        return self.device == CPU and self.threads * self.lanes > usable_cores()

    @property
    def compiles(self) -> bool:
        """Whether a provider compiles the graph, where the CPU and CUDA providers run it node by node."""
        return self.effective_provider not in (CPU_PROVIDER, CUDA_PROVIDER)


def leaner_plan(plan: Plan, smallest_batch: int = 1) -> tuple[Plan, str] | None:
    """Return the next plan on the same device, and the change in words."""
    if not plan.tight:
        return replace(plan, tight=True), "using a tight arena"
    if plan.device == CPU and plan.lanes > 1:
        # On a GPU the lanes take turns, and share their memory anyway.
        return plan.with_one_lane(), f"running one batch at a time instead of {plan.lanes}"
    if plan.batch > smallest_batch:
        return smaller_batch(plan, smallest_batch)
    if plan.device != CPU and not plan.low_workspace:
        return replace(plan, low_workspace=True), "using cuDNN's low-workspace algorithms"
    return None


def smaller_batch(plan: Plan, smallest_batch: int) -> tuple[Plan, str] | None:
    """Return the plan with half the batch, and the change in words."""
    if plan.batch <= smallest_batch:
        return None
    batch = max(plan.batch // 2, smallest_batch)
    return replace(plan, batch=batch), f"using batch {batch} instead of {plan.batch}"
