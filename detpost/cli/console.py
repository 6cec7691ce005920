"""Results on stdout; notices and errors on stderr."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from detpost.errors import log


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self._said:
            self._said.add(message)
            note(message)


@contextmanager
def attached() -> Iterator[None]:
    """Send the library's notices to stderr, each once, and make stdout the same bytes as the files."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    handler, level = _Notices(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def note(message: str) -> None:
    # On a terminal, wipe a progress bar that may stand on the line.
    click.echo(("\r\x1b[K" if sys.stderr.isatty() else "") + _printable(message), err=True)


def error(message: str) -> None:
    click.echo(click.style("error: ", fg="red", bold=True) + _printable(message), err=True)


def _printable(message: str) -> str:
    from detpost.core.text import escape

    return "\n".join(map(escape, message.split("\n")))


def result(text: str) -> bool:
    """Write to stdout, and return whether anybody still reads it."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        silence_stdout()
        return False
    return True


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def silence_stdout() -> None:
    """Point stdout at nothing, so that the last flush does not fail after `| head` has gone."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
