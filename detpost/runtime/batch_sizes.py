"""Keeps a GPU's batch shapes few, since each new one makes cuDNN plan every convolution again."""

from threading import Lock

_REMEMBERED = 8  # as many as ONNX Runtime keeps plans for
_MOST_FILLERS = 8
_PATIENCE = 2  # a short size that comes more often than this is no last batch, and earns its own plans


class BatchSizes:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._ran: list[tuple[tuple[int, int], int]] = []
        self._short: list[tuple[tuple[int, int], int]] = []

    def choose(self, size_wh: tuple[int, int], count: int) -> int:
        """Return the batch size at which to run `count` images."""
        with self._lock:
            known = [ran for size, ran in self._ran if size == size_wh and count <= ran <= count + _MOST_FILLERS]
            if not known or count in known or self._short.count((size_wh, count)) >= _PATIENCE:
                return count
            self._short = [*self._short[-_REMEMBERED * _PATIENCE :], (size_wh, count)]
            return min(known)

    def remember(self, size_wh: tuple[int, int], count: int) -> None:
        with self._lock:
            others = [shape for shape in self._ran if shape != (size_wh, count)]
            self._ran = [*others, (size_wh, count)][-_REMEMBERED:]

    def forget(self) -> None:
        """Forget the sizes after a failure, so that a batch made smaller is not filled up again."""
        with self._lock:
            self._ran = []
