"""The options of a detector, with their defaults, help and checks.

It imports only the standard library, so that --help stays fast.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from detpost.errors import UsageError

DEFAULT_MODEL = "detr-resnet-50"
DEFAULT_CONF = 0.25
DEFAULT_IOU = 0.45
DEFAULT_TILE_OVERLAP = 0.2
DEFAULT_MAX_DET = 300
MAX_CONFIDENT = 5_000  # boxes above --conf in one pass of a model, without --max-det
MAX_PIXELS = 500_000_000
BOX_FORMATS = ("xyxy", "xywh", "cxcywh")  # of a script's results
GROUPINGS = ("class", "image", "folder", "frame", "region", "line", "hour", "day", "event")  # of `count`
MIN_AGREEMENT = 0.8  # of `optimize`
EVENT_GAP = 60.0  # seconds
MAX_SIDE = 16_384
MIN_TILE = 32
MAX_DET = 1_000_000
MAX_TOP_K = 2_000
MAX_BATCH = 1_024

PathLike: TypeAlias = str | os.PathLike[str]
Classes: TypeAlias = str | int | Sequence[str | int] | None  # names or ids; a string may list several with commas
_OneConf: TypeAlias = float | str | Mapping[str, float] | Mapping[int, float]
Conf: TypeAlias = _OneConf | Sequence[_OneConf] | None  # 0.25, {"cat": 0.6} or [0.25, "cat=0.6"]
Numbers: TypeAlias = str | int | Sequence[float]  # a string lists them with commas
Size: TypeAlias = int | str | tuple[int, int]


@dataclass(frozen=True)
class Device:
    kind: Literal["auto", "cpu", "cuda"]
    number: int | None = None  # a bare "cuda" has none

    @property
    def gpu(self) -> int | None:
        if self.kind != "cuda":
            return None
        return self.number or 0

    def __str__(self) -> str:
        return self.kind if self.number is None else f"cuda:{self.number}"


AUTO = Device("auto")
CPU = Device("cpu")
CUDA = Device("cuda")


def device_of(gpu: int | None) -> Device:
    return CPU if gpu is None else Device("cuda", gpu)


def _parse_device(value: object, flag: str) -> Device:
    text = str(value).strip().lower()
    numbered = re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", text)
    if numbered:
        return Device("cuda", int(numbered[1]))
    for device in (AUTO, CPU, CUDA):
        if text == device.kind:
            return device
    raise UsageError(f"{flag} must be auto, cpu, cuda, cuda:N or N, not {value!r}")


@dataclass(frozen=True)
class Levels:
    """How an instrument's image becomes 8-bit colour. None leaves the choice to detpost."""

    bands: tuple[int, ...] | None = None  # counted from 1: grey, or red, green and blue
    range: tuple[float, ...] | None = None  # the values that become black and white


def parse_levels(bands: Numbers | None, values: Numbers | None) -> Levels:
    chosen = _numbers(bands)
    ends = _numbers(values)
    if bands is not None and not (len(chosen) in (1, 3) and all(band >= 1 and band.is_integer() for band in chosen)):
        raise UsageError(f"--image-bands must be one band or three, counted from 1, such as 4,3,2; not {bands!r}")
    if values is not None and not (len(ends) == 2 and -1e30 < ends[0] < ends[1] < 1e30):
        raise UsageError(f"--value-range must be LOW,HIGH with LOW below HIGH, such as 0,4095; not {values!r}")
    return Levels(tuple(map(int, chosen)) or None, ends or None)


def _numbers(value: Numbers | None) -> tuple[float, ...]:
    items = value if isinstance(value, tuple | list) else str(value).split(",")
    try:
        return tuple(map(float, items))
    except (TypeError, ValueError):
        return ()


@dataclass(frozen=True)
class Flag:
    """How a field of `Settings` appears on the command line. Its name, type and default come from the field."""

    heading: str
    metavar: str | None  # None for a switch
    help: str


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The one declaration of each option. The Python keywords and the command line are derived from it.

    None leaves the choice to the model's card or to detpost.
    """

    conf: Annotated[
        Conf,
        Flag("Boxes", "[CLASS=]X", "Keep scores above this; repeat it for classes.  [default: usually 0.25]"),
    ] = None
    floor: Annotated[
        float | None,
        Flag("Boxes", "X", "Also store, but do not report, boxes down to this.  [default: half of --conf]"),
    ] = None
    iou: Annotated[
        float | None, Flag("Boxes", "X", f"NMS suppresses overlaps above this.  [default: {DEFAULT_IOU}]")
    ] = None
    max_det: Annotated[
        int | None,
        Flag("Boxes", "N", f"Boxes per image.  [default: {DEFAULT_MAX_DET}, or all above --conf if those are more]"),
    ] = None
    top_k: Annotated[int, Flag("Boxes", "N", "Labels per box; --max-det limits the boxes.")] = 5
    classes: Annotated[Classes, Flag("Boxes", "A,B", "Keep only these names or ids.")] = None
    agnostic_nms: Annotated[bool, Flag("Boxes", None, "Suppress across classes.")] = False
    multi_label: Annotated[
        bool, Flag("Boxes", None, "NMS for every passing class of a box, as published mAP does.")
    ] = False
    no_shapes: Annotated[bool, Flag("Boxes", None, "Do not compute masks, keypoints or rotated boxes.")] = False

    card: Annotated[
        PathLike | None,
        Flag(
            "Model",
            "FILE",
            "All facts about the model; --layout and --names each give one.  [default: MODEL.toml, if there]",
        ),
    ] = None
    layout: Annotated[str | None, Flag("Model", "NAME", "How to read the outputs, if that cannot be worked out.")] = (
        None
    )
    names: Annotated[
        PathLike | Sequence[str] | None, Flag("Model", "FILE", "Class names: a list, a data.yaml, or coco80, coco91.")
    ] = None
    anchors: Annotated[
        str | Sequence[Any] | None,
        Flag("Model", "W,H,...", "Anchors in pixels: three for each stride, or with / between strides."),
    ] = None
    imgsz: Annotated[
        Size | None,
        Flag("Model", "N|WxH", "Input size, for a model whose size is not fixed; for small objects, try --tile."),
    ] = None

    resize: Annotated[str | None, Flag("Preprocessing", "HOW", "letterbox, rectangular, stretch or shortest-edge.")] = (
        None
    )
    place: Annotated[
        str | None, Flag("Preprocessing", "WHERE", "center or top-left: where the image lies in the letterbox.")
    ] = None
    rounding: Annotated[str | None, Flag("Preprocessing", "HOW", "round or floor, for the resized size.")] = None
    interpolation: Annotated[
        str | None, Flag("Preprocessing", "FILTER", "linear, antialias, antialias-cubic, area, cubic or nearest.")
    ] = None
    pad: Annotated[int | None, Flag("Preprocessing", "0..255", "Grey level of the letterbox.")] = None
    color: Annotated[str | None, Flag("Preprocessing", "rgb|bgr", "The channel order that the model takes.")] = None
    divide: Annotated[float | None, Flag("Preprocessing", "X", "255 for inputs in 0..1, 1 for inputs in 0..255.")] = (
        None
    )
    mean: Annotated[
        Sequence[float] | None, Flag("Preprocessing", "A,B,C", "The mean that is subtracted after --divide.")
    ] = None
    std: Annotated[Sequence[float] | None, Flag("Preprocessing", "A,B,C", "The divisor that follows the mean.")] = None

    image_bands: Annotated[
        Numbers | None,
        Flag("Instruments", "R,G,B", "The channels of a multispectral image, counted from 1; or one, as grey."),
    ] = None
    value_range: Annotated[
        Numbers | None, Flag("Instruments", "LOW,HIGH", "The values that become black and white.")
    ] = None

    tile: Annotated[
        Size | bool | None,  # True for the model's input size
        Flag("Large images", "[N]", "Also look at tiles of N or WxH pixels.  [default N: the model's input]"),
    ] = None
    tile_overlap: Annotated[float, Flag("Large images", "X", "The share by which tiles overlap.")] = (
        DEFAULT_TILE_OVERLAP
    )

    device: Annotated[str | int, Flag("Hardware", "DEVICE", "auto, cpu, cuda, cuda:N, N or 0,1,...")] = "auto"
    post_device: Annotated[
        str | int | None,
        Flag("Hardware", "DEVICE", "Where thresholds and NMS run; seldom needed.  [default: as --device]"),
    ] = None
    provider: Annotated[
        str | None, Flag("Hardware", "NAME", "Another runtime, such as openvino or tensorrt; for CUDA, use --device.")
    ] = None
    provider_options: Annotated[
        Mapping[str, Any] | None, Flag("Hardware", "KEY=VALUE", "An option of that provider; repeat it for several.")
    ] = None
    batch: Annotated[int | None, Flag("Hardware", "N", "Images per inference; raise it on a GPU.")] = None
    workers: Annotated[
        int | None, Flag("Hardware", "N", "Threads that each work on an image; lower it to spare cores or memory.")
    ] = None
    memory_limit: Annotated[int | str | None, Flag("Hardware", "SIZE", "Cap the runtime's memory, such as 512MiB.")] = (
        None
    )
    half: Annotated[
        bool, Flag("Hardware", None, "Run a float32 model in float16 on a GPU; `optimize` makes a checked file.")
    ] = False
    tf32: Annotated[bool, Flag("Hardware", None, "Let a GPU round float32 products.  [default: on]")] = True
    cuda_graph: Annotated[
        bool, Flag("Hardware", None, "Replay recurring input shapes as CUDA graphs (experimental).")
    ] = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Settings":
        """Take the settings among a function's keywords. None stands for the default."""
        given = {field.name: options[field.name] for field in fields(cls) if options.get(field.name) is not None}
        if "tile_overlap" in given and given["tile_overlap"] != DEFAULT_TILE_OVERLAP and not given.get("tile"):
            raise UsageError("--tile-overlap has no effect without --tile; add --tile, or leave it out")
        for name, value in given.items():
            if isinstance(value, list | dict):  # the caller may change it later
                given[name] = deepcopy(value)
        return cls(**given)

    def __post_init__(self) -> None:
        parse_conf(self.conf)
        check_fraction("floor", self.floor)
        check_fraction("iou", self.iou)
        check_count("max_det", self.max_det, MAX_DET)
        check_count("top_k", self.top_k, MAX_TOP_K)
        check_count("batch", self.batch, MAX_BATCH)
        check_count("workers", self.workers, MAX_BATCH)
        if self.imgsz is not None:
            parse_size(self.imgsz)
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit)
        self._check_tiles()
        self._check_hardware()
        _ = self.post, self.levels  # parsing them checks them

    def _check_tiles(self) -> None:
        if not isinstance(self.tile, bool | None) and min(parse_size(self.tile, "--tile")) < MIN_TILE:
            raise UsageError(f"--tile must be at least {MIN_TILE}, not {self.tile!r}")
        if not (isinstance(self.tile_overlap, Real) and 0 <= self.tile_overlap <= 0.9):
            raise UsageError(f"--tile-overlap must be a number from 0 to 0.9, not {self.tile_overlap!r}")

    def _check_hardware(self) -> None:
        gpus = {device.gpu for device in self.devices} - {None}
        if len(self.devices) > max(len(gpus), 1):
            raise UsageError(f"--device takes one device or several different GPUs, not {self.device!r}")
        if not isinstance(self.provider, str | None):
            raise UsageError(f"--provider takes one name, such as openvino, not {self.provider!r}")
        if not isinstance(self.provider_options, Mapping | None):
            raise UsageError(f"provider_options must be a dictionary, not {self.provider_options!r}")
        if self.provider_options and self.provider is None:
            raise UsageError("--provider-option needs the provider that it belongs to; add --provider NAME")

    @cached_property
    def levels(self) -> Levels:
        return parse_levels(self.image_bands, self.value_range)

    @cached_property
    def devices(self) -> list[Device]:
        return [_parse_device(word, "--device") for word in str(self.device).split(",")]

    @cached_property
    def post(self) -> Device:
        """`post_device`, parsed. AUTO follows the model, and may fall back to the CPU."""
        return AUTO if self.post_device is None else _parse_device(self.post_device, "--post-device")

    def thresholds(self, card_conf: float | None = None, of_classes: Iterable[float] = ()) -> tuple[float, float]:
        """Return the plain conf, and a floor that also lies under the thresholds of single classes."""
        conf, _ = parse_conf(self.conf)
        if conf is None:
            conf = DEFAULT_CONF if card_conf is None else card_conf
        lowest = min([conf, *of_classes])
        if self.floor is not None and self.floor > lowest:
            raise UsageError(f"--floor {self.floor:g} is above --conf {lowest:g}; the floor is the lower of the two")
        floor = lowest / 2 if self.floor is None else self.floor
        return float(conf), float(floor)


def check_one_conf(value: Conf, command: str) -> None:
    """Refuse thresholds for single classes, where a command has none."""
    if parse_conf(value)[1]:
        raise UsageError(f"{command} takes one --conf for all classes; give the lowest that you will use")


def parse_conf(value: Conf) -> tuple[float | None, list[tuple[str | int, float]]]:
    """Return the plain threshold, which is the last one given, and those for a class's name or id."""
    plain: Any = None
    named: list[tuple[str | int, Any]] = []
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        if isinstance(item, Mapping):
            named += item.items()
        elif isinstance(item, str):
            name, number = _parse_threshold(item)
            if name:
                named.append((name, number))
            else:
                plain = number
        else:
            plain = item
    check_fraction("conf", plain)
    for word, conf in named:
        if not (isinstance(conf, Real) and 0 <= float(conf) <= 1):
            raise UsageError(f"--conf for {word!r} must be a number from 0 to 1, not {conf!r}")
    return plain, [(word, float(conf)) for word, conf in named]


def _parse_threshold(text: str) -> tuple[str, float]:
    """Read NUMBER or CLASS=NUMBER. The former has an empty name."""
    problem = UsageError(f"--conf must be a number or one CLASS=NUMBER, as in --conf cat=0.6; not {text!r}")
    name, sign, number = text.rpartition("=")
    lists_several = re.search(r"(=[0-9.]+|^0?\.[0-9]+),", name)
    if lists_several or (sign and not name.strip()):
        raise problem
    try:
        return name, float(number)
    except ValueError:
        raise problem from None


def parse_size(value: Size, what: str = "--imgsz", most: int = MAX_SIDE) -> tuple[int, int]:
    """Read 640, "640", "640x480" or (640, 480) as width and height."""
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"([0-9]{1,9})(?:x([0-9]{1,9}))?", text.strip().lower())
    sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not all(1 <= side <= most for side in sides):
        raise UsageError(f"{what} must be N or WIDTHxHEIGHT with sides from 1 to {most:,}, not {value!r}")
    return sides


def parse_bytes(value: int | str) -> int:
    """Read a number of bytes, or a size such as 512MiB, 1.5G or 2GB. A bare K, M, G or T is binary."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?b?)|b?)", str(value).strip().lower())
    size = 0
    if match:
        number, prefix, suffix = match.groups()
        base = 1000 if suffix == "b" else 1024
        power = "kmgt".index(prefix) + 1 if prefix else 0
        size = int(float(number) * base**power)
    if not 1024 <= size < 2**60:
        raise UsageError(f"--memory-limit must be a size of at least 1KiB, such as 512MiB or 2GiB, not {value!r}")
    return size


def check_fraction(name: str, value: object) -> None:
    if value is None or (isinstance(value, Real) and 0 <= float(value) <= 1):
        return
    hint = ""
    if isinstance(value, Real) and 1 < float(value) <= 100:
        hint = f" (for {value:g}%, write {float(value) / 100:g})"
    raise UsageError(f"{flag_name(name)} must be a number from 0 to 1, not {value!r}{hint}")


def check_count(name: str, value: object, most: int | None = None) -> None:
    if value is None:
        return
    if isinstance(value, Integral) and int(value) >= 1 and (most is None or int(value) <= most):
        return
    limit = f" to {most:,}" if most else ""
    raise UsageError(f"{flag_name(name)} must be a whole number from 1{limit}, not {value!r}")


def optional_path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")
