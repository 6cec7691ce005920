"""Options that several commands share."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, get_args

import click

from detpost.cli.command import MANY_PATHS, GroupedOption
from detpost.errors import log
from detpost.settings import (
    BOX_FORMATS,
    DEFAULT_MODEL,
    MAX_PIXELS,
    Conf,
    Settings,
    check_one_conf,
    flag_name,
    parse_conf,
)

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_Function = TypeVar("_Function", bound=Callable[..., Any])
Decorator: TypeAlias = Callable[[Any], Any]

PATH = click.Path(path_type=Path, readable=False)


def complete_path(_context: click.Context, _parameter: object, incomplete: str) -> list["CompletionItem"]:
    """Leave it to the shell to complete a file's name."""
    from click.shell_completion import CompletionItem

    return [CompletionItem(incomplete, type="file")]


def option(heading: str, names: str, metavar: str | None, help: str, **more: Any) -> Decorator:
    """Declare an option; without a metavar it is a flag."""
    more |= {"metavar": metavar} if metavar else {"is_flag": True}
    if metavar in ("FILE", "MODEL", *MANY_PATHS):
        more["shell_complete"] = complete_path
    return click.option(*names.split(), cls=GroupedOption, heading=heading, help=help, **more)


def together(*decorators: Decorator) -> Callable[[_Function], _Function]:
    def apply(function: _Function) -> _Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _three_numbers(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        numbers = [float(word) for word in text.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 3):
        raise click.BadParameter(f"expected one number or three, separated by commas, not {text!r}")
    return numbers if len(numbers) == 3 else numbers * 3


def _thresholds(_context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]) -> Conf:
    plain, named = parse_conf(words)
    if len(words) - len(named) > 1:
        log.warning("--conf was given several times without a class; only the last counts")
    for name, count in Counter(str(name).casefold() for name, _ in named).items():
        if count > 1:
            log.warning("--conf was given several times for %s; only the last counts", name)
    return list(words) if named else plain


def _one_threshold(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> Conf:
    check_one_conf(words, str(context.info_name))
    return _thresholds(context, parameter, words)


def _joined(_context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]) -> str | None:
    return ",".join(words) if words else None


def _listed(_context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]) -> list[str] | None:
    return list(words) or None


def _pairs(_context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]) -> dict[str, str] | None:
    pairs: dict[str, str] = {}
    for word in words:
        key, sign, value = word.partition("=")
        if not (key and sign):
            raise click.BadParameter(f"expected KEY=VALUE, as in device_type=CPU, not {word!r}")
        if key in pairs:
            raise click.BadParameter(f"{key} is given twice")
        pairs[key] = value
    return pairs or None


def truth(heading: str, help: str, required: bool = False) -> Callable[[_Function], _Function]:
    return together(
        option(heading, "--truth", "PATH", help, type=PATH, required=required),
        option(heading, "--truth-names", "FILE", "Class names, for ground truth that has only ids."),
    )


# How the settings that are not a plain text, number or switch are read.
_PARSING: dict[str, dict[str, Any]] = {
    "conf": {"multiple": True, "callback": _thresholds},
    "classes": {"multiple": True, "callback": _joined},
    "card": {"type": PATH},
    "mean": {"callback": _three_numbers},
    "std": {"callback": _three_numbers},
    "provider_options": {"multiple": True, "callback": _pairs},
}
_NUMBER_TYPES: dict[object, type] = {int: int, int | None: int, float: float, float | None: float}


def setting(name: str, heading: str | None = None, help: str | None = None) -> Decorator:
    """Return the option for a field of `Settings`. Left out, an option with a value is None.

    A command with another default passes its own `help`.
    """
    kind, flag = get_args(Settings.__annotations__[name])
    heading = heading or flag.heading
    default = getattr(Settings, name)
    names = "--provider-option provider_options" if name == "provider_options" else flag_name(name)
    if default is True:
        return option(heading, f"{names}/--no-{names[2:]}", None, help or flag.help, default=True)
    if help is None:
        help = flag.help
        if flag.metavar and default is not None:
            help += f"  [default: {default}]"
    parsing = {"type": _NUMBER_TYPES[kind]} if kind in _NUMBER_TYPES else _PARSING.get(name, {})
    return option(heading, names, flag.metavar, help, **parsing)


def one_conf(heading: str, help: str) -> Decorator:
    """Return --conf for a command that has no thresholds for single classes."""
    return option(heading, flag_name("conf"), "X", help, multiple=True, callback=_one_threshold)


def _settings_under(*headings: str, without: str = "") -> Callable[[_Function], _Function]:
    names = [name for name, hint in Settings.__annotations__.items() if get_args(hint)[1].heading in headings]
    return together(*(setting(name) for name in names if name != without))


box_filter = together(
    setting(
        "conf", help="Keep scores above this, down to the run's floor; repeat it for classes.  [default: the run's]"
    ),
    setting("classes"),
    option(
        "Boxes",
        "--region",
        "[NAME=]X,Y...",
        "Keep boxes whose centre is in this rectangle or polygon, in pixels; repeat it for several.",
        multiple=True,
        callback=_listed,
    ),
)


def line(heading: str, help: str) -> Decorator:
    return option(heading, "--line", "[NAME=]X,Y,X,Y", help, multiple=True, callback=_listed)


debug = option("Options", "--debug", None, "Show the traceback of an error.", expose_value=False)
max_pixels = option(
    "Options",
    "--max-pixels",
    "N",
    f"Refuse larger images.  [default: {MAX_PIXELS:,}]",
    type=click.IntRange(1),
    default=MAX_PIXELS,
)
as_json = option("Output", "--json as_json", None, "Print JSON instead of text.")

model = option(
    "Model", "-m --model", "MODEL", f"An .onnx file, a card, a folder or hf:OWNER/REPO.  [default: {DEFAULT_MODEL}]"
)
card = setting("card")
card_facts = _settings_under("Model", "Preprocessing", without="card")
selection = _settings_under("Boxes")
hardware = _settings_under("Hardware")
post_device = setting("post_device")
provider = together(setting("provider"), setting("provider_options"))
levels = _settings_under("Instruments")
tiles = _settings_under("Large images")

run_folder = together(
    option("Output", "-o --out", "FOLDER", "The run folder.  [default: runs/1, runs/2, ...]", type=PATH),
    option("Output", "--no-images", None, "Write no images."),
    option(
        "Output", "--shapes", None, "Also list masks and keypoints in the text report; the records hold them anyway."
    ),
    option("Output", "--overwrite", None, "Start afresh in a folder whose run had other settings; --add keeps a run."),
    option("Output", "--json as_json", None, "Print the records, one a line, instead of the report."),
)

style = together(
    option("Drawing", "--line-width", "PX", "Width of a box's lines.  [default: by image size]", type=int),
    option("Drawing", "--font-size", "PX", "Height of a caption.  [default: by image size]", type=int),
    option("Drawing", "--font", "FILE", "A font for names in other scripts.", type=PATH),
    option("Drawing", "--no-captions", None, "Draw boxes without captions."),
    option("Drawing", "--no-scores", None, "Leave the scores out of the captions."),
)


box_format = option(
    "Other formats",
    "--box-format",
    "FORM",
    "xyxy, xywh or cxcywh, if a results file does not say which.",
    type=click.Choice(BOX_FORMATS, case_sensitive=False),
)
class_names = option(
    "Other formats", "--names", "FILE", "Class names, for results that have only ids; or coco80, coco91."
)
foreign_formats = together(
    option("Other formats", "--images", "PATH", "The images, where a format lacks their sizes or names.", type=PATH),
    class_names,
    box_format,
)
run_with_sources = together(
    option("Options", "--images", "FOLDER", "Where the images are.  [default: where they were]", type=PATH),
    class_names,
    box_format,
)
pages = together(
    option("Output", "--html", "FILE", "Also write one self-contained page, with the worst images.", type=PATH),
    option("Output", "--gallery", "FOLDER", "Also write that page as a folder, with every image.", type=PATH),
    option("Output", "--portable", None, "Leave local paths out of the gallery, for sharing."),
)
named_model = together(
    click.argument("named", required=False, metavar="[MODEL]", type=click.Path(readable=False)),
    option("Model", "-m --model", "MODEL", "Another way to give MODEL."),
)


def given_model(named: str | None, model: str | None) -> str | None:
    """Return the one value of `named_model`."""
    if named is not None and model is not None:
        raise click.UsageError("give the model once: as MODEL or with -m")
    return model if named is None else named
