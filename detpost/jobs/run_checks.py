"""The checks and warnings that `detect` and `post` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detpost.core.text import counted, first_few
from detpost.drawing.style import StyleOptions
from detpost.errors import FormatError, Notice, UsageError, warn
from detpost.model.identity import Identity
from detpost.runs.header import parse_header, read_header
from detpost.runs.run import HEADER
from detpost.settings import flag_name


def without_shapes(out: Path | None, overwrite: bool, shapes: bool, no_shapes: bool) -> bool:
    """Decide whether to leave a model's shapes out. A run that was started without them goes on without."""
    if shapes and no_shapes:
        raise UsageError("--shapes lists what --no-shapes leaves out; choose one")
    if no_shapes:
        return True
    if out is None or overwrite or shapes:
        return False
    try:
        return not parse_header(read_header(out / HEADER)).card.shapes
    except FormatError:
        return False


def warn_of_shapes(identity: Identity, shapes: bool, no_shapes: bool) -> None:
    if identity.card.shapes is not None:
        return
    if shapes:
        warn(Notice("no-effect", "--shapes does nothing: this model gives only boxes"))
    elif identity.shapes_left_out and not no_shapes:
        message = "this run was started with boxes alone, and goes on so; for the shapes too, pass --overwrite"
        warn(Notice("boxes-alone", message))


def warn_of_no_effect(option: str, reason: str) -> None:
    warn(Notice("no-effect", f"{flag_name(option)} has no effect: {reason}"))


def warn_of_unused_style(options: Mapping[str, Any], reason: str) -> None:
    """Warn of each drawing option that was given to a job that draws nothing."""
    for option in StyleOptions.__annotations__:
        if options.get(option):
            warn_of_no_effect(option, reason)


def warn_of_new_folder(out: Path | None, **flags: bool) -> None:
    """Warn of the flags that act on an earlier run, where there is none."""
    for option, is_given in flags.items():
        if is_given and out is None:
            warn_of_no_effect(option, "without --out, each run gets a new folder")


def warn_of_more_pages(keys: Sequence[str]) -> None:
    if keys:
        files = f"{counted(len(keys), 'file')} with more: {first_few(keys)}"
        warn(Notice("more-pages", f"only the first page, frame or bands were run in {files}"))
