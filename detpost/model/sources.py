"""Find a model's file, and the cards and flags that say something about it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from detpost.core.labels import names_from_value
from detpost.errors import FormatError, ModelError, UsageError, suggestion
from detpost.model import catalog
from detpost.model.card import Table, merge_tables, parse_card, read_table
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


@dataclass(frozen=True)
class Layer:
    """Part of a card, and who says so."""

    table: Table
    origin: str


@dataclass(frozen=True)
class ModelSource:
    path: Path
    name: str
    layers: tuple[Layer, ...] = ()  # the most trusted last
    metadata: Mapping[str, str] = field(default_factory=dict)  # from files beside the model


def find_model(model: PathLike | None, card: PathLike | None = None) -> ModelSource:
    if not isinstance(model, str | os.PathLike | None):
        raise ModelError(f"model takes a path or a model's name, not a {type(model).__name__}")
    text = DEFAULT_MODEL if model is None else os.fspath(model)
    path = Path(text).expanduser()
    given: tuple[Layer, ...] = () if card is None else (card_layer(Path(card)),)
    if model is None and given and "model" in given[0].table and card is not None:
        return find_model(card)
    if text.startswith(HUB_PREFIX) or (text == DEFAULT_MODEL and (model is None or not path.exists())):
        return _named_model(text, given)
    if not path.exists():
        beside = [str(other) for other in path.parent.glob("*.onnx")]
        raise ModelError(f"there is no model {text}{suggestion(text, [*beside, *catalog.known_model_names()])}")
    if path.suffix.lower() == ".toml" and not path.is_dir():
        layer = card_layer(path)
        named, given = layer.table.get("model", ""), (layer, *given)
        if named == DEFAULT_MODEL or named.startswith(HUB_PREFIX):
            return _named_model(named, given)
        path = _model_of_card(path, layer.table)
    if path.is_dir():
        files = [file for folder in (path, path / "onnx") for file in folder.glob("*") if file.is_file()]
        path = path / choose_onnx([file.relative_to(path).as_posix() for file in files], str(path))
    if kind := _OTHER_FORMATS.get(path.suffix.lower()):
        raise ModelError(f"{path} is {kind}, not an ONNX model; export it to ONNX first")
    if not path.is_file():
        raise ModelError(f"{path} is not a file; pass an .onnx file, a card or a folder")
    beside_model = [card for card in (path.with_suffix(".toml"), Path(f"{path}.toml")) if card.is_file()]
    return _with_configs(path, path.name, given or tuple(map(card_layer, beside_model[:1])))


def _named_model(name: str, cards: tuple[Layer, ...]) -> ModelSource:
    if name.startswith(HUB_PREFIX):
        # A repository's own cards are never read: a card can name any file on this machine.
        return _with_configs(hub_model_path(name), name, cards)
    from detpost.model.detr.download import default_model_path

    return ModelSource(default_model_path(), name, (*known_layers(name), *cards))


def _with_configs(path: Path, name: str, cards: tuple[Layer, ...]) -> ModelSource:
    configs = read_configs(path)
    layers = []
    for file, spec in configs.inputs.items():
        parse_card({"input": spec}, str(file))
        layers.append(Layer({"input": spec}, file.name))
    return ModelSource(path, name, (*layers, *cards), configs.metadata)


def _model_of_card(card: Path, table: Table) -> Path:
    path = (
        card.parent / table["model"] if "model" in table else card.with_name(card.stem.removesuffix(".onnx") + ".onnx")
    )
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
    facts = {key: getattr(settings, key) for key in INPUT_FLAGS}
    if settings.imgsz is not None:
        facts["size"] = "{}x{}".format(*parse_size(settings.imgsz))
    names = os.fspath(settings.names) if isinstance(settings.names, os.PathLike) else settings.names
    table = {"layout": settings.layout, "names": names, "input": {k: v for k, v in facts.items() if v is not None}}
    if settings.anchors is not None:
        table["output"] = {"anchors": parse_anchors(settings.anchors)}
    if not isinstance(names, str | None):
        table["names"] = list(names_from_value(names))
    try:
        return _checked({key: value for key, value in table.items() if value is not None}, FLAGS, Path())
    except ModelError as error:
        raise UsageError(str(error)) from error


def parse_anchors(given: str | Sequence[Any]) -> list[list[list[float]]]:
    """Read widths and heights, finest stride first: three pairs a stride, unless "/" or nested lists group them."""
    text = given if isinstance(given, str) else "/".join(map(str, given)) if np.ndim(given[:1]) > 1 else str(given)
    groups = [[float(number) for number in re.findall(r"[0-9]*\.?[0-9]+", part)] for part in re.split("[/;]", text)]
    if len(groups) == 1 and len(groups[0]) % 6 == 0:
        groups = [groups[0][at : at + 6] for at in range(0, len(groups[0]), 6)]
    elif len(groups) == 1:
        groups = []
    if not groups or not all(group and len(group) % 2 == 0 for group in groups) or "-" in text:
        raise UsageError(
            f"--anchors takes widths and heights, three pairs a stride or with / between strides, not {given!r}"
        )
    return [[group[at : at + 2] for at in range(0, len(group), 2)] for group in groups]


def _checked(table: Table, origin: str, folder: Path) -> Layer:
    """Validate, and replace a reference to names by the names."""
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
