"""How a command reads its words, and shows its short and its full help."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import click

from detpost.errors import log, suggestion

MANY_PATHS = ("IMAGE...", "PATH...")

BARE = "default"  # the value of an option that was given without one
_OPTIONAL_VALUES = {"--tile": r"-?[0-9]+(\.[0-9]+)?([xX][0-9]+)?", "--ray": r"auto|ray://.+|[\w.\[\]:-]+:[0-9]+"}
_SHOWS_ALL = "detpost.shows_all"  # a key of the context's `meta`
_EVERYDAY_EXAMPLES = 2


class GroupedOption(click.Option):
    def __init__(self, *names: Any, heading: str, **more: Any) -> None:
        super().__init__(*names, **more)
        self.heading = heading


class GroupedCommand(click.Command):
    def __init__(self, *arguments: Any, everyday: list[str], **more: Any) -> None:
        super().__init__(*arguments, **more)
        self.everyday = everyday

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = _mark_bare_options(self._spread(args))
        try:
            self._warn_of_repeats(ctx, words)
            return super().parse_args(ctx, words)
        except click.NoSuchOption as error:  # click would list three, in the alphabet's order
            names = [
                name[2:]
                for parameter in self.get_params(ctx)
                for name in (*parameter.opts, *parameter.secondary_opts)
                if name.startswith("--")
            ]
            hint = suggestion(error.option_name[2:], names).replace("'", "'--", 1)
            raise click.UsageError(f"there is no option {error.option_name!r}{hint}", ctx) from error

    def _warn_of_repeats(self, ctx: click.Context, words: list[str]) -> None:
        """Report an option that takes one value and was given several. click keeps the last without a word."""
        if ctx.resilient_parsing:
            return
        _, _, given = self.make_parser(ctx).parse_args(list(words))
        for parameter, count in Counter(given).items():
            if count > 1 and isinstance(parameter, click.Option) and not (parameter.multiple or parameter.is_flag):
                log.warning("%s was given %d times; only the last counts", parameter.opts[-1], count)

    def _spread(self, args: list[str]) -> list[str]:
        """Repeat an option before each path that follows it, as click's options take a fixed number of values."""
        many = {
            name
            for parameter in self.params
            if getattr(parameter, "metavar", None) in MANY_PATHS
            for name in parameter.opts
        }
        words: list[str] = []
        taking = None
        for word in args:
            if word.startswith("-") and word != "-":
                name = word.partition("=")[0]
                taking = name if name in many else None
            elif word.lower().endswith((".onnx", ".toml", ".npy", ".npz")) or word.startswith("hf:"):
                taking = None
            elif taking and words[-1] != taking:
                words.append(taking)
            words.append(word)
        return words

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), _HELP_ALL]

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        description, _, examples = inspect.cleandoc(self.help or "").partition("\b\nExamples:\n")
        shown = examples.splitlines() if ctx.meta.get(_SHOWS_ALL) else examples.splitlines()[:_EVERYDAY_EXAMPLES]
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(description)
        formatter.write("".join(f"{line}\n" for line in ("", "Examples:", *shown)))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        groups: dict[str, list[click.Option]] = {}
        if ctx.meta.get(_SHOWS_ALL):
            for option in options:
                groups.setdefault(getattr(option, "heading", "Options"), []).append(option)
            groups["Options"] = groups.pop("Options")  # the odds and ends come last
        else:
            by_name = {name: option for option in options for name in option.opts}
            groups["Everyday options"] = [by_name[name] for name in (*self.everyday, "--help-all")]
        for heading, group in groups.items():
            rows = filter(None, (option.get_help_record(ctx) for option in group))
            with formatter.section(heading):
                formatter.write_dl([(names, text.removesuffix("  [x>=1]")) for names, text in rows])


def _show_all(ctx: click.Context, _parameter: click.Parameter, is_given: bool) -> None:
    if is_given and not ctx.resilient_parsing:
        ctx.meta[_SHOWS_ALL] = True
        click.echo(ctx.get_help(), color=ctx.color)
        ctx.exit()


_HELP_ALL = click.Option(
    ["--help-all"],
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_all,
    help="Show all options, in groups.",
)


def command(summary: str, everyday: str, name: str | None = None) -> Callable[[Callable[..., int]], GroupedCommand]:
    """Declare a command. `everyday` lists the options that --help shows, in their order."""
    return click.command(name, cls=GroupedCommand, short_help=summary, everyday=everyday.split())


def _mark_bare_options(args: list[str]) -> list[str]:
    """Keep an option whose value may be left out from taking the source that follows it."""
    words = list(args)
    for index, word in enumerate(args):
        if word == "--":
            break
        following = args[index + 1] if index + 1 < len(args) else "-"
        if word in _OPTIONAL_VALUES and not re.fullmatch(_OPTIONAL_VALUES[word], following):
            words[index] = f"{word}={BARE}"
    return words
