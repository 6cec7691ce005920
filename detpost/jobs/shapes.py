"""Whether a run has shapes: what --shapes and --no-shapes ask for, and what its folder already holds."""

from pathlib import Path

from detpost.errors import FormatError, UsageError, log
from detpost.model.identity import Identity
from detpost.runs.header import parse_header, read_header
from detpost.runs.run import HEADER


def without_shapes(out: Path | None, overwrite: bool, shapes: bool, no_shapes: bool) -> bool:
    if shapes and no_shapes:
        raise UsageError("--shapes lists what --no-shapes leaves out; choose one")
    return no_shapes or (not (overwrite or shapes) and _holds_boxes_alone(out))


def _holds_boxes_alone(folder: Path | None) -> bool:
    """Tell whether a folder holds a run without shapes, which then goes on without."""
    try:
        return folder is not None and not parse_header(read_header(folder / HEADER)).card.shapes
    except FormatError:
        return False


def tell_of_shapes(identity: Identity, shapes: bool, no_shapes: bool) -> None:
    if identity.card.shapes is None and shapes:
        log.warning("--shapes does nothing: this model gives only boxes")
    elif identity.card.shapes is None and "shapes.kind" in identity.facts and not no_shapes:
        log.warning("this run was started with boxes alone, and goes on so; for the shapes too, pass --overwrite")
