"""The options of a detector, their defaults and their checks. Standard library only: the command line imports it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict

from detpost.errors import UsageError

DEFAULT_MODEL = "detr-resnet-50"
DEFAULT_CONF = 0.25
DEFAULT_IOU = 0.45
MAX_PIXELS = 500_000_000
BOX_FORMATS = ("xyxy", "xywh", "cxcywh")  # of a script's results
GROUPINGS = ("class", "image", "folder", "frame")  # of `count`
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
        return (self.number or 0) if self.kind == "cuda" else None

    def __str__(self) -> str:
        return self.kind if self.number is None else f"cuda:{self.number}"


AUTO, CPU = Device("auto"), Device("cpu")


def device_of(gpu: int | None) -> Device:
    return CPU if gpu is None else Device("cuda", gpu)


def _parse_device(value: object, flag: str) -> Device:
    text = str(value).strip().lower()
    if match := re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", text):
        return Device("cuda", int(match[1]))
    if device := {"auto": AUTO, "cpu": CPU, "cuda": Device("cuda")}.get(text):
        return device
    raise UsageError(f"{flag} must be auto, cpu, cuda, cuda:N or N, not {value!r}")


@dataclass(frozen=True)
class Levels:
    """How an instrument's image becomes 8-bit colour. None leaves the choice to detpost."""

    bands: tuple[int, ...] | None = None  # counted from 1: grey, or red, green and blue
    range: tuple[float, ...] | None = None  # the values that become black and white


def parse_levels(bands: Numbers | None, values: Numbers | None) -> Levels:
    chosen, ends = _numbers(bands), _numbers(values)
    if bands is not None and not (len(chosen) in (1, 3) and all(band >= 1 and band.is_integer() for band in chosen)):
        raise UsageError(f"--image-bands must be one band or three, counted from 1, such as 4,3,2; not {bands!r}")
    if values is not None and not (len(ends) == 2 and -1e30 < ends[0] < ends[1] < 1e30):
        raise UsageError(f"--value-range must be LOW,HIGH with LOW below HIGH, such as 0,4095; not {values!r}")
    return Levels(tuple(map(int, chosen)) or None, ends or None)


def _numbers(value: Numbers | None) -> tuple[float, ...]:
    try:
        return tuple(map(float, value if isinstance(value, tuple | list) else str(value).split(",")))
    except (TypeError, ValueError):
        return ()


class DetectorOptions(TypedDict, total=False):
    """`Settings` as keywords: the options of `detpost detect`, with underscores."""

    conf: Conf
    floor: float | None
    iou: float | None
    max_det: int
    top_k: int
    classes: Classes
    agnostic_nms: bool
    multi_label: bool
    no_shapes: bool
    card: PathLike | None
    layout: str | None
    names: PathLike | Sequence[str] | None
    anchors: str | Sequence[Any] | None
    imgsz: Size | None
    resize: str | None
    interpolation: str | None
    place: str | None
    rounding: str | None
    pad: int | None
    color: str | None
    divide: float | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    image_bands: Numbers | None
    value_range: Numbers | None
    tile: Size | bool | None
    tile_overlap: float
    device: str | int
    post_device: str | int | None
    batch: int | None
    workers: int | None
    memory_limit: int | str | None
    half: bool
    tf32: bool
    cuda_graph: bool


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the model's card or to detpost."""

    conf: Conf = None
    floor: float | None = None
    iou: float | None = None
    max_det: int = 300
    top_k: int = 5
    classes: Classes = None
    agnostic_nms: bool = False
    multi_label: bool = False
    no_shapes: bool = False

    card: PathLike | None = None
    layout: str | None = None
    names: PathLike | Sequence[str] | None = None
    anchors: str | Sequence[Any] | None = None
    imgsz: Size | None = None
    resize: str | None = None
    interpolation: str | None = None
    place: str | None = None
    rounding: str | None = None
    pad: int | None = None
    color: str | None = None
    divide: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    image_bands: Numbers | None = None
    value_range: Numbers | None = None

    tile: Size | bool | None = None  # True for the model's input size
    tile_overlap: float = 0.2

    device: str | int = "auto"
    post_device: str | int | None = None
    batch: int | None = None
    workers: int | None = None
    memory_limit: int | str | None = None
    half: bool = False
    tf32: bool = True
    cuda_graph: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Settings":
        """Take the settings among a function's keywords. None stands for the default."""
        return cls(**{name: options[name] for name in cls.__annotations__ if options.get(name) is not None})

    def __post_init__(self) -> None:
        parse_conf(self.conf)
        for name in ("floor", "iou"):
            check_fraction(name, getattr(self, name))
        for name, most in (("max_det", MAX_DET), ("top_k", MAX_TOP_K), ("batch", MAX_BATCH), ("workers", MAX_BATCH)):
            check_count(name, getattr(self, name), most)
        if self.imgsz is not None:
            parse_size(self.imgsz)
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit)
        if not isinstance(self.tile, bool | None) and min(parse_size(self.tile, "--tile")) < MIN_TILE:
            raise UsageError(f"--tile must be at least {MIN_TILE}, not {self.tile!r}")
        if not (isinstance(self.tile_overlap, Real) and 0 <= self.tile_overlap <= 0.9):
            raise UsageError(f"--tile-overlap must be a number from 0 to 0.9, not {self.tile_overlap!r}")
        gpus = {device.gpu for device in self.devices} - {None}
        if len(self.devices) > max(len(gpus), 1):
            raise UsageError(f"--device takes one device or several different GPUs, not {self.device!r}")
        _ = self.post, self.levels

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
        """Return the plain conf, and a floor that lies under the classes' own thresholds too."""
        conf = next(value for value in (parse_conf(self.conf)[0], card_conf, DEFAULT_CONF) if value is not None)
        lowest = min([conf, *of_classes])
        if self.floor is not None and self.floor > lowest:
            raise UsageError(f"--floor {self.floor:g} is above --conf {lowest:g}; the floor is the lower of the two")
        return float(conf), float(lowest / 2 if self.floor is None else self.floor)


def parse_conf(value: Conf) -> tuple[float | None, list[tuple[str | int, float]]]:
    """Return the plain threshold, which is the last one given, and those for a class's name or id."""
    plain: Any = None
    named: list[tuple[str | int, Any]] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping):
            named += item.items()
        elif isinstance(item, str):
            name, sign, text = item.rpartition("=")
            try:
                number = float(text)
            except ValueError:
                number = None
            if number is None or (sign and not name.strip()) or re.search(r"(=[0-9.]+|^0?\.[0-9]+),", name):
                raise UsageError(f"--conf must be a number or one CLASS=NUMBER, as in --conf cat=0.6; not {item!r}")
            if sign:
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
        size = int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** " kmgt".index(match[2] or " "))
    if not 1024 <= size < 2**60:
        raise UsageError(f"--memory-limit must be a size of at least 1KiB, such as 512MiB or 2GiB, not {value!r}")
    return size


def check_fraction(name: str, value: object) -> None:
    if value is None or (isinstance(value, Real) and 0 <= float(value) <= 1):
        return
    percent = isinstance(value, Real) and 1 < float(value) <= 100
    hint = f" (for {value:g}%, write {float(value) / 100:g})" if isinstance(value, Real) and percent else ""
    raise UsageError(f"{_flag(name)} must be a number from 0 to 1, not {value!r}{hint}")


def check_count(name: str, value: object, most: int | None = None) -> None:
    if value is not None and not (isinstance(value, Integral) and 1 <= int(value) <= (most or int(value))):
        raise UsageError(f"{_flag(name)} must be a whole number from 1{f' to {most:,}' if most else ''}, not {value!r}")


def optional_path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
