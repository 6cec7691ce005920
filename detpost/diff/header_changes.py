"""How two runs were made differently."""

import json
from dataclasses import dataclass
from typing import Any

from detpost.runs.results import Results

_HARMLESS_SETTINGS = ("conf", "floor", "top_k", "bands")


@dataclass(frozen=True)
class Difference:
    topic: str  # model, preprocessing, decoding, thresholds, devices or versions
    name: str
    a: str
    b: str

    @property
    def changes_boxes(self) -> bool:
        return self.topic in ("preprocessing", "decoding") or (
            self.topic == "thresholds" and self.name not in _HARMLESS_SETTINGS
        )

    def __str__(self) -> str:
        return f"{self.name} {self.a} -> {self.b}"


def differences(a: Results, b: Results) -> list[Difference]:
    if not a.header or not b.header:
        return []
    ours, theirs = _facts(a), _facts(b)
    found = [
        Difference(*key, _words(ours.get(key)), _words(theirs.get(key)))
        for key in ours | theirs
        # `post` records no runtime, and that is no difference.
        if ours.get(key) != theirs.get(key) and ((key in ours and key in theirs) or key[0] == "thresholds")
    ]
    if ours.get(("decoding", "layout")) != theirs.get(("decoding", "layout")):
        found = [one for one in found if one.topic != "decoding" or one.name == "layout"]
    if ours.get(("model", "name")) != theirs.get(("model", "name")):
        found = [one for one in found if one.name != "sha256"]
    return [one for one in found if one.a != one.b]


def same_model(a: Results, b: Results) -> bool:
    ours, theirs = ([side.section("model").get(key) for key in ("sha256", "external")] for side in (a, b))
    return ours == theirs and ours[0] is not None


def card_part(side: Results, part: str) -> dict[str, Any]:
    table = side.section("card").get(part)
    return table if isinstance(table, dict) else {}


def _facts(side: Results) -> dict[tuple[str, str], Any]:
    model, devices = side.section("model"), side.section("devices")
    decoding = {key: value for key, value in card_part(side, "output").items() if key != "tensors"}
    topics: dict[str, dict[str, Any]] = {
        "model": {"name": model.get("name"), "sha256": str(model.get("sha256"))[:12], "weights": model.get("external")},
        "preprocessing": {key: value for key, value in card_part(side, "input").items() if key != "extra"},
        "decoding": {"layout": side.section("card").get("layout")} | decoding,
        "thresholds": side.section("settings"),
        "devices": {key: devices[key] for key in ("device", "post_device", "providers", "gpu") if key in devices},
        "versions": side.section("versions"),
    }
    return {(topic, name): value for topic, facts in topics.items() for name, value in facts.items()}


def _words(value: Any) -> str:
    text = "off" if value is None or value is False else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
