"""Routing, and the exit status."""

import gc
import os
import sys
import traceback
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NoReturn

import click

from detpost import __version__
from detpost.cli import console
from detpost.cli.detect import detect
from detpost.cli.diff import diff
from detpost.cli.doctor import doctor
from detpost.cli.draw import draw
from detpost.cli.eval import evaluate
from detpost.cli.export import export
from detpost.cli.inspect import inspect
from detpost.cli.post import post
from detpost.errors import DetpostError

_HELP = ("-h", "--help")


class _DetectByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        leading = 1 if args[:1] == ["--debug"] else 0
        word = args[leading] if len(args) > leading else None
        if word is None or word in self.commands or word in (*_HELP, "--version"):
            return super().parse_args(ctx, args)
        if ctx.resilient_parsing and not args[1:] and word.isalpha():
            return super().parse_args(ctx, args)
        close = get_close_matches(word, self.commands, n=1, cutoff=0.7) if word.isalpha() else []
        if close and not Path(word).exists():
            raise click.UsageError(f"there is no command or file {word!r} (did you mean 'detpost {close[0]}'?)", ctx)
        return super().parse_args(ctx, ["detect", *args])

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_DetectByDefault, context_settings={"help_option_names": _HELP, "max_content_width": 110})
@click.version_option(__version__, message="detpost %(version)s")
@click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of an error.")
def cli() -> None:
    """Run any ONNX object detector, draw its boxes and write reports that can be diffed.

    \b
    Without a command, `detect` is meant:
      detpost photo.jpg
      detpost photos/ -m model.onnx -o out
    """


for command in (detect, post, diff, evaluate, draw, export, doctor, inspect):
    cli.add_command(command)


def run(args: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    debug = "--debug" in args
    try:
        with console.attached():
            status = cli.main(list(args), "detpost", standalone_mode=False, windows_expand_args=False)
            sys.stdout.flush()
        return int(status or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        console.error(error.format_message() + (f"\nsee: {context.command_path} --help" if context else ""))
        return 2
    except (click.Abort, KeyboardInterrupt):
        console.note("interrupted; what was finished is kept")
        return 130
    except BrokenPipeError:
        console.silence_stdout()
        return 0
    except Exception as error:
        if debug:
            traceback.print_exc()
        console.error(_explained(error))
        return 2


def _explained(error: Exception) -> str:
    if isinstance(error, DetpostError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "this machine ran out of memory"
    return f"unexpected {type(error).__name__}: {error}\nthis is a fault of detpost; --debug shows where"


def main() -> NoReturn:
    # These three shorten a run on one picture. Nothing here multiplies large matrices, so BLAS needs no
    # threads; the collector finds nothing while modules load; and at the end, the system frees memory faster.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
