"""run.json: how a run was made, and how two runs were made differently."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from detpost.core.documents import Finite, json_errors
from detpost.core.keys import key_problem
from detpost.core.record import Thresholds
from detpost.core.text import read_text
from detpost.errors import FormatError
from detpost.settings import Levels, parse_levels

FORMAT = 1
_MAX_BYTES = 32 * 2**20
# A key that holds its default is not written. With this default, None is written as null.
_NULL: Any = msgspec.field(default_factory=type(None))
# The longest prefix of a key decides its topic.
_TOPICS = {
    "model": "model",
    "card.input": "preprocessing",
    "card.layout": "decoding",
    "card.output": "decoding",
    "card": "card",
    "settings": "thresholds",
    "settings.image_bands": "preprocessing",
    "settings.value_range": "preprocessing",
    "settings.half": "precision",
    "settings.tf32": "precision",
    "tracked": "tracking",
    "tracked_from": "tracking",
    "drawing": "drawing",
    "devices": "devices",
    "versions": "versions",
}


class NewerFormat(FormatError):
    """The header is valid, but a later detpost wrote it."""


class _Section(Struct, frozen=True, omit_defaults=True):
    """Any key may be missing, and unknown ones are passed over."""


class ModelInfo(_Section, frozen=True):
    name: str | None = None
    sha256: str | None = _NULL
    external: dict[str, str] | None = None  # the SHA-256 of each file of weights beside it


class CardInfo(_Section, frozen=True):
    format: int | None = None
    layout: str | None = None
    conf: float | None = None
    names: list[str] | None = None
    input: dict[str, Any] = {}
    output: dict[str, Any] = {}
    shapes: dict[str, Any] = {}  # empty for a run of boxes alone


class ReadingInfo(_Section, frozen=True):
    status: str | None = None  # of the card's test: "passed", "assumed", "given" or "failed"
    evidence: str | None = None
    assumed: list[str] | None = None  # the card's keys that nothing stated
    measured: dict[str, str] | None = None  # the evidence for those that depart from the family's usual ones


class SettingsInfo(_Section, frozen=True):
    conf: Finite | None = None
    floor: Finite | None = None
    iou: Finite | None = None
    max_det: int | None = None
    top_k: int | None = None
    classes: list[int] | None = _NULL
    agnostic_nms: bool | None = None
    multi_label: bool | None = None
    half: bool | None = None
    tf32: bool | None = None
    tile: list[int] | None = None
    tile_overlap: float | None = None
    image_bands: Sequence[int] | None = None
    value_range: Sequence[Finite] | None = None
    bands: str | None = None  # their SHA-256
    every: Annotated[int, Meta(ge=1, le=2**63 - 1)] = 1
    class_conf: dict[Annotated[str, Meta(pattern="^[0-9]{1,9}$")], Finite] | None = None  # by id, in place of conf


class BakedInfo(_Section, frozen=True):
    nms: bool = msgspec.field(default_factory=bool)  # written even if False
    conf: Finite | None = _NULL
    iou: Finite | None = _NULL
    max_det: int | None = None  # of a bundle
    agnostic_nms: bool = False


class DevicesInfo(_Section, frozen=True):
    device: str | None = _NULL  # None for `post`, which runs no model
    post_device: str | None = None
    providers: list[str] | None = None
    gpu: str | None = _NULL
    batch: int | None = None
    memory_limit: int | UnsetType | None = UNSET
    steps: Sequence[dict[str, Any]] = ()  # the fallbacks
    ray_workers: "Sequence[DevicesInfo]" = ()
    cuda_graphs: list[str] | None = None  # with --cuda-graph, each as batch x width x height
    provider_options: list[str] | None = None  # with --provider, those that differ from our defaults, as KEY=VALUE


class DrawingInfo(_Section, frozen=True):
    images: bool | None = None
    line_width: int | UnsetType | None = UNSET
    font_size: int | UnsetType | None = UNSET
    font: str | UnsetType | None = UNSET
    captions: bool | None = None
    scores: bool | None = None


class SourcesInfo(_Section, frozen=True):
    root: str | None = None  # the folder that keys are relative to
    count: int | None = None
    from_run: str | None = None  # that folder, seen from the run's

    def roots(self, run_folder: Path, key: str = "") -> list[Path]:
        """Return the folders that `root` may be by now, the likeliest first: a copy of a project has its own."""
        roots: dict[str, Path] = {}  # by real path
        for stored in filter(None, (self.from_run, self.root)):
            place = run_folder / stored
            if os.path.isdir(place):
                real = os.path.realpath(place)
                roots[real] = place if str(place) == self.root else Path(real)
        return sorted(roots.values(), key=lambda root: bool(key_problem(root, key)) or not os.path.lexists(root / key))

    def likeliest_root(self, run_folder: Path, key: str = "") -> Path | None:
        """Return the first of `roots`, or else where the folder was."""
        roots = self.roots(run_folder, key)
        if roots:
            return roots[0]
        return Path(self.root) if self.root else None


class RunHeader(_Section, frozen=True):
    """run.json, with an attribute for each of its keys. Any key may be missing, and unknown ones are ignored."""

    format: int | None = None
    finished: bool = True
    model: ModelInfo = ModelInfo()
    card: CardInfo = CardInfo()
    reading: ReadingInfo = ReadingInfo()
    settings: SettingsInfo = SettingsInfo()
    baked: BakedInfo = BakedInfo()
    devices: DevicesInfo = DevicesInfo()
    versions: dict[str, str] = {}
    drawing: DrawingInfo = DrawingInfo()
    sources: SourcesInfo = SourcesInfo()
    earlier_devices: Sequence[DevicesInfo] = ()
    report_shapes: bool = False  # the report lists masks and keypoints
    records: int | None = None  # how many a finished run has
    report_sha256: str | None = None  # of a finished run's report, as it was written
    tracked: bool = False  # the boxes of its videos are joined into tracks
    tracked_from: str | None = None  # what `track` made this run of, seen from the run's folder
    # Why those results, saved tensors or a model that finds nothing cannot prove that a file holds nothing more.
    doubt: str | None = None

    @property
    def has_tracks(self) -> bool:
        """`detect --track` stores the model's boxes as it goes, and puts the tracks in as it finishes."""
        return self.tracked and (self.finished or self.tracked_from is not None)

    @property
    def thresholds(self) -> Thresholds:
        by_class = {int(class_id): conf for class_id, conf in (self.settings.class_conf or {}).items()}
        return Thresholds(self.settings.conf, self.settings.floor, by_class=by_class)

    @property
    def levels(self) -> Levels:
        return parse_levels(self.settings.image_bands, self.settings.value_range)

    @property
    def needs_nms(self) -> bool:
        return self.card.output.get("nms") is not False

    @property
    def needs_migration(self) -> bool:
        """Whether 0.1.0 made the run, with a model that selects its own boxes. See `runs/migration.py`."""
        return self.versions.get("detpost") == "0.1.0" and not self.needs_nms

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


def parse_header(stored: Mapping[str, Any]) -> RunHeader:
    return msgspec.convert({key: value for key, value in stored.items() if value is not None}, RunHeader)


def read_header(path: Path) -> dict[str, Any]:
    """Return run.json as it is stored, once it is known to parse."""
    with json_errors(path, "the header of a run"):
        stored = json.loads(read_text(path, _MAX_BYTES))
        version = stored.get("format") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise FormatError(f'{path} is not the header of a run: it has no whole number as its "format"')
        if version != FORMAT:
            raise NewerFormat(f"{path} has format {version}, and this detpost reads {FORMAT}; upgrade detpost")
        parse_header(stored)
    return dict(stored)


class HeaderDifference(NamedTuple):
    topic: str
    key: str  # dotted
    a: Any
    b: Any
    missing_in: str  # "a", "b" or ""


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[HeaderDifference]:
    """Compare two headers topic by topic. They are taken as stored, so that a later release's keys count too."""
    flat_a, flat_b = dict(_flattened(a)), dict(_flattened(b))
    found = []
    for key in flat_a | flat_b:
        prefixes = [prefix for prefix in _TOPICS if f"{key}.".startswith(f"{prefix}.")]
        if not prefixes or flat_a.get(key) == flat_b.get(key):
            continue
        missing_in = ""
        if key not in flat_a:
            missing_in = "a"
        elif key not in flat_b:
            missing_in = "b"
        topic = _TOPICS[max(prefixes, key=len)]
        found.append(HeaderDifference(topic, key, flat_a.get(key), flat_b.get(key), missing_in))
    return sorted(found, key=lambda difference: [*_TOPICS.values()].index(difference.topic))


def _flattened(table: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and (above + name in _TOPICS or name == "external"):
            yield from _flattened(value, f"{above}{name}.")
        else:
            yield above + name, value
