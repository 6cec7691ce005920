"""What a forked process has to do about the objects that it inherits. Only the forking thread lives on in it."""

import ctypes
import os
import threading
from typing import Protocol
from weakref import WeakSet


class Inheritable(Protocol):
    def after_fork(self) -> None: ...


_WATCHED: WeakSet[Inheritable] = WeakSet()


def watch(owner: Inheritable) -> None:
    """Have `after_fork` called in each child, for as long as the owner lives."""
    _WATCHED.add(owner)


def never_free(inherited: object) -> None:
    """Keep an object past the interpreter's end, since freeing it would wait for the parent's threads or GPU."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class Lock:
    """A lock that is free in a child, whichever thread held it."""

    def __init__(self) -> None:
        self.after_fork()
        watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _in_child() -> None:
    for owner in list(_WATCHED):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
