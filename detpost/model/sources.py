"""Find a model's file, and the cards and flags that say something about it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from detpost.core.labels import names_from_value
from detpost.errors import FormatError, ModelError, UsageError, suggestion
from detpost.model import catalog
from detpost.model.card import Table, merge_tables, parse_card, read_table, size_text
from detpost.model.configs import read_configs
from detpost.model.hub import HUB_PREFIX, choose_onnx, hub_model_path
from detpost.settings import DEFAULT_MODEL, PathLike, Settings, parse_size

INPUT_FLAGS = ("color", "resize", "place", "pad", "interpolation", "rounding", "divide", "mean", "std")
FLAGS = "the options"  # the origin of their layer
_OTHER_FORMATS = {
    ".pt": "a PyTorch checkpoint",
    ".pth": "a PyTorch checkpoint",
    ".safetensors": "a file of weights",
    ".weights": "a file of darknet weights",
    ".engine": "a TensorRT engine",
    ".tflite": "a TensorFlow Lite model",
    ".pb": "a TensorFlow model",
}


class Layer(Struct, frozen=True):
    """Part of a card, and where it comes from."""

    table: Table
    origin: str
    known: bool = True  # False for what an earlier identification chose
    from_config: bool = False  # a file that lies beside the model, and may describe another one there


@dataclass(frozen=True)
class ModelSource:
    path: Path  # absolute, since the model may be loaded again after a change of directory
    name: str
    layers: tuple[Layer, ...] = ()  # the most trusted last
    metadata: Mapping[str, str] = field(default_factory=dict)  # from files beside the model

    def __fspath__(self) -> str:
        return str(self.path)


def merge_layers(layers: Iterable[Layer]) -> Table:
    return merge_tables(*(layer.table for layer in layers))


def find_model(model: PathLike | None, card: PathLike | None = None) -> ModelSource:
    """Resolve an ONNX file, a card, a folder, a hub reference or the default model's name."""
    if isinstance(model, ModelSource):
        return model
    if not isinstance(model, str | os.PathLike | None):
        raise ModelError(f"model takes a path or a model's name, not a {type(model).__name__}")
    cards: tuple[Layer, ...] = () if card is None else (card_layer(Path(card)),)
    if model is None:
        if cards and "model" in cards[0].table:
            return find_model(card)
        return _named_model(DEFAULT_MODEL, cards)

    text = os.fspath(model)
    path = Path(text).expanduser()
    if text.startswith(HUB_PREFIX) or (text == DEFAULT_MODEL and not path.exists()):
        return _named_model(text, cards)
    if not path.exists():
        beside = [str(other) for other in path.parent.glob("*.onnx")]
        raise ModelError(f"there is no model {text}{suggestion(text, [*beside, *catalog.known_model_names()])}")
    if path.suffix.lower() == ".toml" and not path.is_dir():
        layer = card_layer(path)
        cards = (layer, *cards)
        if is_model_name(layer.table.get("model", "")):
            return _named_model(layer.table["model"], cards)
        path = _model_of_card(path, layer.table)
    path = _onnx_file(path)
    return _with_configs(path.absolute(), path.name, cards or _card_beside(path))


def is_model_name(text: str) -> bool:
    """Return whether the text names a model that detpost downloads, rather than a path."""
    return text == DEFAULT_MODEL or text.startswith(HUB_PREFIX)


def _onnx_file(path: Path) -> Path:
    if path.is_dir():
        files = [file for folder in (path, path / "onnx") for file in folder.glob("*") if file.is_file()]
        path = path / choose_onnx([file.relative_to(path).as_posix() for file in files], str(path))
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ModelError(f"{path} is {_OTHER_FORMATS[suffix]}, not an ONNX model; export it to ONNX first")
    if not path.is_file():
        raise ModelError(f"{path} is not a file; pass an .onnx file, a card or a folder")
    return path


def _card_beside(model: Path) -> tuple[Layer, ...]:
    for card in (model.with_suffix(".toml"), Path(f"{model}.toml")):
        if card.is_file():
            return (card_layer(card),)
    return ()


def _named_model(name: str, cards: tuple[Layer, ...]) -> ModelSource:
    if name.startswith(HUB_PREFIX):
        # A repository's own cards are never read: a card can name any file on this machine.
        return _with_configs(hub_model_path(name).absolute(), name, cards)
    from detpost.model.detr.download import default_model_path

    return ModelSource(default_model_path().absolute(), name, (*known_layers(name), *cards))


def _with_configs(path: Path, name: str, cards: tuple[Layer, ...]) -> ModelSource:
    configs = read_configs(path)
    layers = []
    for file, spec in configs.inputs.items():
        parse_card({"input": spec}, str(file))
        layers.append(Layer({"input": spec}, file.name, from_config=True))
    return ModelSource(path, name, (*layers, *cards), configs.metadata)


def _model_of_card(card: Path, table: Table) -> Path:
    name: str = table.get("model", card.stem.removesuffix(".onnx") + ".onnx")
    path = card.parent / name
    if not path.exists():
        raise ModelError(
            f'{card}: there is no model {path}; set model = "FILE.onnx" in the card, or use -m with --card'
        )
    return path


def known_layers(name: str) -> tuple[Layer, ...]:
    table = catalog.known_model(name)
    return () if table is None else (_checked(table, f"the card of {name}", catalog.FOLDER),)


def card_layer(path: Path) -> Layer:
    return _checked(read_table(path), str(path), path.parent)


def flag_layer(settings: Settings) -> Layer:
    """Return the part of a card that the options state."""
    spec = {key: getattr(settings, key) for key in INPUT_FLAGS if getattr(settings, key) is not None}
    if settings.imgsz is not None:
        spec["size"] = size_text(parse_size(settings.imgsz))
    table: Table = {"input": spec}
    if settings.layout is not None:
        table["layout"] = settings.layout
    if settings.anchors is not None:
        table["output"] = {"anchors": parse_anchors(settings.anchors)}
    if isinstance(settings.names, str | os.PathLike):
        table["names"] = os.fspath(settings.names)
    elif settings.names is not None:
        table["names"] = list(names_from_value(settings.names))
    try:
        return _checked(table, FLAGS, Path())
    except ModelError as error:
        raise UsageError(str(error)) from error


def parse_anchors(given: str | Sequence[Any]) -> list[list[list[float]]]:
    """Read widths and heights, finest stride first. "/" or nested lists group them.

    Otherwise a stride has three pairs, or else there is only one stride.
    """
    is_nested = not isinstance(given, str) and np.ndim(given[:1]) > 1
    text = "/".join(map(str, given)) if is_nested else str(given)
    groups = [[float(number) for number in re.findall(r"[0-9]*\.?[0-9]+", part)] for part in re.split("[/;]", text)]
    if len(groups) == 1:
        groups = _split_evenly(groups[0], 6) or groups
    levels = [_split_evenly(group, 2) for group in groups if group]
    if not levels or not all(levels) or "-" in text:
        raise UsageError(
            f"--anchors takes widths and heights, three pairs a stride or with / between strides, not {given!r}"
        )
    return levels


def _split_evenly(numbers: list[float], size: int) -> list[list[float]]:
    """Return groups of this size, or none if some numbers would be left over."""
    if len(numbers) % size:
        return []
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _checked(table: Table, origin: str, folder: Path) -> Layer:
    """Validate a table, resolve its layout's alias, and read its class names if it refers to a list or a file."""
    card = parse_card(table, origin)
    if card.layout is not None:
        layout, shapes = catalog.split_task(card.layout)
        table = merge_tables({"shapes": shapes} if shapes else {}, table, {"layout": catalog.family(layout).name})
    if isinstance(card.names, str):
        try:
            table = table | {"names": list(catalog.find_names(card.names, folder))}
        except FormatError as error:
            raise ModelError(f"class names: {error}") from error
    return Layer(table, origin)
