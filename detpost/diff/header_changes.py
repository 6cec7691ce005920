"""The differences between two headers that a diff shows."""

import json
from dataclasses import dataclass
from typing import Any

from detpost.data.dataset import Dataset
from detpost.runs import header

_HARMLESS_SETTINGS = ("conf", "class_conf", "floor", "top_k", "bands")
_NOT_SHOWN = (".extra", ".tensors", ".batch", ".memory_limit", ".steps", ".ray_workers", ".cuda_graphs")
_LONGEST_VALUE = 60
_CHECKSUM_DIGITS = 12


@dataclass(frozen=True)
class Difference:
    topic: str  # model, preprocessing, decoding, thresholds, precision, devices or versions
    name: str
    a: str
    b: str

    @property
    def changes_boxes(self) -> bool:
        if self.topic == "thresholds":
            return self.name not in _HARMLESS_SETTINGS
        return self.topic in ("preprocessing", "decoding")

    def __str__(self) -> str:
        return f"{self.name} {self.a} -> {self.b}"


def differences(a: Dataset, b: Dataset) -> list[Difference]:
    if not (a.header and b.header):
        return []
    found = header.differences(a.header, b.header)
    keys = {difference.key for difference in found}
    shown = []
    for difference in found:
        if not _is_shown(difference, keys):
            continue
        name = "weights" if difference.key.startswith("model.external") else difference.key.rpartition(".")[2]
        before, after = _value_text(name, difference.a), _value_text(name, difference.b)
        if before != after:
            shown.append(Difference(difference.topic, name, before, after))
    return shown


def _is_shown(difference: header.HeaderDifference, differing_keys: set[str]) -> bool:
    topic, key = difference.topic, difference.key
    if topic in ("card", "drawing", "tracking") or key.endswith(_NOT_SHOWN):
        return False
    if difference.missing_in and topic not in ("model", "thresholds"):
        return False  # `post` records no runtime, and that is no difference
    follows_from_layout = "card.layout" in differing_keys and key.startswith("card.output.")
    follows_from_name = "model.name" in differing_keys and key == "model.sha256"
    return not (follows_from_layout or follows_from_name)


def _value_text(name: str, value: Any) -> str:
    if name in ("sha256", "weights") and value:
        return str(value)[:_CHECKSUM_DIGITS]
    if value is None or value is False:
        return "off"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def same_model(a: Dataset, b: Dataset) -> bool:
    a_model, b_model = a.info.model, b.info.model
    return a_model.sha256 is not None and (a_model.sha256, a_model.external) == (b_model.sha256, b_model.external)
