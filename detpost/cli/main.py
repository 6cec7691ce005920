"""Choose the command, run it, and turn its outcome into an exit status."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from detpost import __version__
from detpost.cli import console, options
from detpost.errors import DetpostError, describe_os_error

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_HELP = ("-h", "--help")
# Each has a module of its name, which is imported only when it is needed.
_COMMANDS_BY_TASK = {
    "Run a model": ("detect", "post", "track"),
    "Use the results": ("view", "select", "count", "draw", "export"),
    "Check the results": ("eval", "diff"),
    "Understand and ship a model": ("inspect", "optimize", "bundle"),
    "Check this machine": ("doctor",),
}
COMMANDS = [name for names in _COMMANDS_BY_TASK.values() for name in names]
# What other programs call the same thing.
_OTHER_NAMES = {
    "compare": "diff",
    "convert": "export",
    "evaluate": "eval",
    "help": "--help",
    "infer": "detect",
    "info": "inspect",
    "predict": "detect",
    "optimise": "optimize",
    "quantise": "optimize",
    "quantize": "optimize",
    "run": "detect",
    "val": "eval",
    "version": "--version",
}


def load_command(name: str) -> click.Command:
    module = import_module(f"detpost.cli.{name}")
    return next(value for value in vars(module).values() if isinstance(value, click.Command))


class _DetectByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        leading = 1 if args[:1] == ["--debug"] else 0
        word = args[leading] if len(args) > leading else None
        if word is None or word in COMMANDS or word in (*_HELP, "--version"):
            return super().parse_args(ctx, args)
        meant = None if ctx.resilient_parsing else self._meant_by(word)
        if meant and not Path(word).exists():
            kind = "option" if word.startswith("-") else "command or file"
            raise click.UsageError(f"there is no {kind} {word!r} (did you mean 'detpost {meant}'?)", ctx)
        return super().parse_args(ctx, ["detect", *args])

    def _meant_by(self, word: str) -> str | None:
        """Return the command or option for which the word is probably a mistake."""
        if word.startswith("-"):  # detect suggests its own options
            return "--version" if get_close_matches(word, ["--version"], cutoff=0.8) else None
        if word in _OTHER_NAMES:
            return _OTHER_NAMES[word]
        if not word.isalpha():
            return None
        close = get_close_matches(word.lower(), COMMANDS, n=1, cutoff=0.7)
        return close[0] if close else None

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """Offer the commands and, as `detect` may be left out, its options and sources."""
        detect = load_command("detect")
        items = super().shell_complete(ctx, incomplete) + detect.shell_complete(click.Context(detect), incomplete)
        return list({item.value: item for item in items}.values()) or options.complete_path(ctx, None, incomplete)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name) if cmd_name in COMMANDS else None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for task, names in _COMMANDS_BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), load_command(name).short_help or "") for name in names])
        formatter.write("\nEach command has --help and --help-all. --version shows detpost's version.\n")


@click.group(cls=_DetectByDefault, context_settings={"help_option_names": _HELP, "max_content_width": 110})
@click.version_option(__version__, message="detpost %(version)s")
@click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of an error.")
def cli() -> None:
    """Run any ONNX object detector, draw its boxes and write reports that can be diffed.

    The default command is `detect`.

    \b
    Examples:
      detpost photos/ -m model.onnx -o out
      detpost diff runs/1 runs/2
    """


def run(args: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    debug = "--debug" in args
    try:
        with console.attached():
            status = cli.main(list(args), "detpost", standalone_mode=False, windows_expand_args=False)
        return int(status or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        console.error(error.format_message().replace("\n\t", " "))  # click lists choices on lines of their own
        context = getattr(error, "ctx", None)
        if context:
            console.note(f"see: {context.command_path} --help")
        return 2
    except (click.Abort, KeyboardInterrupt):
        console.note("interrupted; what was finished is kept")
        return 130
    except BrokenPipeError:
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
        return describe_os_error(error)
    if isinstance(error, ImportError):
        return f"a library cannot be loaded: {error}\n  `detpost doctor` checks the installation"
    if isinstance(error, MemoryError):
        return "this machine ran out of memory"
    return f"unexpected {type(error).__name__}: {error}\n  this is a fault of detpost; --debug shows where"


def _interrupt(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, _quit)
    raise KeyboardInterrupt


def _quit(*_: object) -> NoReturn:
    """Exit at once on a second Ctrl-C. Every file is written so that a kill does not damage it."""
    os._exit(130)


def main() -> NoReturn:
    # These three shorten a run on one image. Nothing here multiplies large matrices, so BLAS needs no
    # threads; the collector finds nothing while modules load; and at the end, the system frees memory faster.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)
    handles_interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if handles_interrupts:
        signal.signal(signal.SIGINT, _interrupt)
    status = run(sys.argv[1:])
    if handles_interrupts:
        signal.signal(signal.SIGINT, _quit)
    gc.freeze()
    sys.exit(status)
