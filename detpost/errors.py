"""Errors and notices for the user. Each message names the thing, what was found and the next step.

A notice is one line. An error may continue on further lines, each indented by two spaces. The command line escapes
every other line break, since it comes from the user's text.
"""

import logging
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NamedTuple

log = logging.getLogger("detpost")


class Notice(NamedTuple):
    """Something to report that does not stop the job. Code branches on `code`, never on `message`."""

    code: str
    message: str

    def __str__(self) -> str:
        return self.message


def warn(notice: Notice) -> None:
    """Log a notice. A handler finds its code in the log record's `code` attribute."""
    log.warning("%s", notice.message, extra={"code": notice.code})


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Hide what Pillow and tifffile say about odd metadata, which does not affect the pixels.

    This changes the whole process, so it is only for the command line and for worker processes.
    """
    handler = logging.NullHandler()
    logging.getLogger("tifffile").addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")
            yield
    finally:
        logging.getLogger("tifffile").removeHandler(handler)


@contextmanager
def muted(logger: logging.Logger) -> Iterator[None]:
    """Drop what this thread logs to a logger. Other threads are not affected."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    handler = logging.NullHandler()  # without one, `logging.info` would configure the root logger for good
    if logger is logging.root:
        logger.addHandler(handler)
    logger.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_of_another_thread)
        logger.removeHandler(handler)


class DetpostError(Exception):
    """The job cannot be done. The command line prints the message and exits with 2.

    `code` is a fixed name for some causes, and otherwise None. Branch on it, and not on the message.
    """

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code


class UsageError(DetpostError, ValueError):
    """An option or argument has a value that makes no sense."""


class ModelError(DetpostError):
    """A model or its card cannot be found, loaded or understood."""


class PluginError(ModelError):
    """A graph holds an operator that only its own runtime has."""


class ImageError(DetpostError):
    """One image cannot be used. A job records this as the image's error, without a path, and goes on."""


class FormatError(DetpostError):
    """A file of detections, labels or names is malformed."""


class FileError(DetpostError, OSError):
    """The system refused to read or write a file."""


class DeviceError(DetpostError):
    """The device that was asked for cannot do the work."""


class KernelError(DeviceError):
    """detpost's own kernels do not work on a GPU, though the model may."""


class OutOfMemory(DetpostError):
    """An allocation failed, on a GPU or under --memory-limit."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " (did you mean 'x'?)" if a choice resembles the word, else nothing."""
    close = get_close_matches(word, list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def describe_os_error(error: OSError) -> str:
    reason = error.strerror or str(error)
    return f"{os.fsdecode(error.filename)}: {reason}" if error.filename else reason
