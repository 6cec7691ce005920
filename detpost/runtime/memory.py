"""Tell a failed allocation from other errors, and put memory figures into words."""

import os
import re
from dataclasses import dataclass

_ARENA_FULL = re.compile(r"Available memory of (\d+) is smaller than requested bytes of (\d+)")
_REFUSED = re.compile(
    r"Failed to allocate memory for requested buffer of size (\d+)|Out of memory allocating ([\d,]+) b"
)
# The words behind a status number come from the library and vary, so the numbers are matched. cuDNN 8 says 2, and
# cuDNN 9 says 4003 or 4004. A failed allocation inside a cuDNN frontend call is reported only as its failure 11.
_WITHOUT_SIZE = re.compile(
    r"CUDA (failure|error) 2\b|CUBLAS (failure|error) 3\b|CUDNN (failure|error) (2|4003|4004)\b|CUDNN_FE failure 11\b"
    r"|STATUS_\w*ALLOC\w*_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|bad_alloc|bad allocation"
)
_ON_CARD = re.compile(r"Out of memory allocating|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY")


@dataclass(frozen=True)
class Shortage:
    """What an error says of a failed allocation. It keeps no traceback, which would keep the session alive."""

    requested: int | None = None
    arena_left: int | None = None  # under the arena's cap, where that was the obstacle
    ours: bool = False  # CuPy's allocation, not the runtime's

    def lower_bound(self, limit: int | None) -> int | None:
        """Return what the run had reached when it failed."""
        if self.requested is None or self.arena_left is None or limit is None:
            return self.requested
        return limit - self.arena_left + self.requested


def shortage_in(error: BaseException) -> Shortage | None:
    text = str(error)
    if match := _ARENA_FULL.search(text):
        return Shortage(int(match[2]), int(match[1]))
    ours = bool(_ON_CARD.search(text))
    if match := _REFUSED.search(text):
        return Shortage(int((match[1] or match[2]).replace(",", "")), ours=ours)
    return Shortage(ours=ours) if isinstance(error, MemoryError) or _WITHOUT_SIZE.search(text) else None


def free_host_memory() -> int | None:
    try:
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


def in_words(size: int | None) -> str:
    if size is None:
        return "unknown"
    unit, name = next((u, n) for u, n in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")) if size >= u or u == 2**10)
    return f"{size / unit:.{int(size < 100 * unit)}f} {name}"


@dataclass(frozen=True)
class Step:
    """One fallback, as it is told and recorded."""

    action: str
    reason: str  # "memory", or the fault of a device
    memory: str | None = None  # "GPU" or "CPU"
    need: int | None = None
    available: int | None = None
    basis: str | None = None  # how the need is known

    def __str__(self) -> str:
        if self.memory is None:
            return f"{self.action}: {self.reason}"
        figures = f"need {in_words(self.need)}, available {in_words(self.available)}"
        return f"low {self.memory} memory: {figures}; {self.action} ({self.basis})"


def note_no_workspace(steps: list[Step], need: int, available: int) -> None:
    steps.append(Step("selecting boxes on the CPU", "memory", "GPU", need, available, "the kernels' workspace"))
