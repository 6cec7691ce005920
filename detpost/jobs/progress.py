"""How a caller watches a job."""

from collections.abc import Iterable
from typing import Any, Protocol


class Progress(Protocol):
    """Passes a job's items on as they come. `tqdm` is one."""

    def __call__(self, items: Iterable[Any], /, *, total: int | None) -> Iterable[Any]: ...


def unwatched(items: Iterable[Any], /, *, total: int | None) -> Iterable[Any]:
    return items
