"""The detector: images in, Detections out."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import cv2
import numpy as np
from msgspec.structs import replace
from PIL.Image import Image

from detpost.arrays import Pixels
from detpost.core.candidates import Kept, Selection
from detpost.core.detections import Detections
from detpost.core.iterators import in_batches, in_order
from detpost.core.keywords import public, typed_like
from detpost.core.ort import onnxruntime
from detpost.detector import tiling
from detpost.detector.deployment import Deployment
from detpost.detector.engine import Prepared
from detpost.detector.fleet import Fleet
from detpost.detector.header import header_for, reading_info
from detpost.detector.selection import selection_notices, thresholds_in, warn_of_losses
from detpost.errors import ImageError, UsageError, log
from detpost.graph.baked import idle_options
from detpost.media.images import ImageLike, to_pixels
from detpost.model import bundled
from detpost.model.card import Card
from detpost.model.identity import assumptions
from detpost.model.preprocess import place
from detpost.model.sources import find_model, flag_layer
from detpost.post.finish import Finisher
from detpost.runs.header import BakedInfo, DevicesInfo, ModelInfo, RunHeader
from detpost.settings import PathLike, Settings, parse_size

if TYPE_CHECKING:

    @dataclass(frozen=True)
    class _Arguments(Settings):
        model: PathLike | None = None
        _: KW_ONLY
        examples: Iterable[PathLike] = ()

else:
    _Arguments = Settings


class Detector:
    """Loads a model once and finds objects in images. Threads may share one.

    `model` and the keywords are those of `detpost detect`, with underscores: conf, iou, max_det, device and so on.
    `examples` are images with the model's objects, to test its reading on if it sees nothing in detpost's own.
    Notices go to the logger "detpost".
    """

    @typed_like(_Arguments)
    @public
    def __init__(
        self, model: PathLike | None = None, *, examples: Iterable[PathLike] = (), **options: Annotated[Any, Settings]
    ) -> None:
        self.settings = Settings.from_options(options)
        flags = flag_layer(self.settings)
        self.source = find_model(model, self.settings.card)
        self._fleet = Fleet(self.source, [*self.source.layers, flags], self.settings, [Path(path) for path in examples])
        self.identity = identity = self.deployment.identity
        self.names = identity.names
        self.selection = self.deployment.selection
        signature = self.deployment.engine.session.signature
        # A bundle has merged the repeats. Boxes that are equal only once clipped are different boxes.
        may_repeat = identity.classes is None and bundled.KEY not in signature.metadata
        self.finisher = Finisher(may_repeat, self.names, identity.card.output.units, self.selection)
        self.tile_wh: tuple[int, int] | None = None
        if self.settings.tile is True:
            self.tile_wh = identity.card.input.size_wh
        elif self.settings.tile:
            self.tile_wh = parse_size(self.settings.tile, "--tile")
        self.baked = thresholds_in(self.deployment.path, self.deployment.file, signature)
        idle = idle_options(
            self.settings, self.selection.conf, self.card.output.nms, self.baked, self.card.input.extra.values()
        )
        of_classes = selection_notices(self.selection, self.names)
        self.notices = [notice for notice in (*identity.notices, assumptions(identity), *of_classes, *idle) if notice]
        for notice in self.notices:
            log.warning("%s: %s", self.source.name, notice)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model and its buffers. Other threads finish their batch, and then get a UsageError."""
        self._fleet.close()

    @property
    def deployment(self) -> Deployment:
        """The first, where there are several GPUs."""
        return self._fleet.deployments[0]

    @property
    def batch(self) -> int:
        """How many images `find` likes to get at once."""
        return 1 if self.tile_wh else self._fleet.batch

    @property
    def lanes(self) -> int:
        """How many calls of `find` can usefully run at once. A tiled image fills all lanes by itself."""
        return 1 if self.tile_wh else self._fleet.lanes

    @property
    def card(self) -> Card:
        return self.identity.card

    def __call__(self, image: ImageLike) -> Detections:
        """Return the boxes above `conf` in a file, a PIL image or a uint8 BGR array, in the report's order."""
        return self.detect([image])[0]

    def detect(self, images: Iterable[ImageLike]) -> list[Detections]:
        """Return the detections of many images, which are run in batches."""
        if isinstance(images, str | os.PathLike | Image) or (isinstance(images, np.ndarray) and images.ndim != 4):
            raise UsageError("detect() takes a list of images; for one image, call the detector itself")
        results = []
        for answers in in_order(self._confident, in_batches(map(self._pixels, images), self.batch), self.lanes):
            for found in answers:
                warn_of_losses(found)
                results.append(found)
        return results

    def _confident(self, images: Sequence[Pixels]) -> list[Detections]:
        """Return each image's boxes above `conf`, with its size."""
        results = []
        for pixels, found in zip(images, self.find(images), strict=True):
            if isinstance(found, ImageError):
                raise found
            confident = found[self.selection.above(found.scores, found.class_ids)]
            results.append(dataclasses.replace(confident, image_wh=(pixels.shape[1], pixels.shape[0])))
        return results

    def _pixels(self, image: ImageLike) -> Pixels:
        with self._fleet.in_use():
            return to_pixels(image, self.settings.levels)

    def find(self, images: Sequence[Pixels]) -> list[Detections | ImageError]:
        """Return each image's boxes down to the floor, or what was wrong with the model's answer."""
        if self.tile_wh is None:
            return self.infer([self.prepare(pixels) for pixels in images])
        return [self._find_in_tiles(pixels, self.tile_wh) for pixels in images]

    def _find_in_tiles(self, pixels: Pixels, tile_wh: tuple[int, int]) -> Detections | ImageError:
        def look(batch: list[tiling.Window]) -> list[Detections | ImageError]:
            views = (pixels[top:bottom, left:right] for left, top, right, bottom in batch)
            return self.infer([self.prepare(view) for view in views])

        size_wh = pixels.shape[1], pixels.shape[0]
        places = tiling.windows(size_wh, tile_wh, self.settings.tile_overlap)
        parts = []
        for answers in in_order(look, in_batches(places, self._fleet.batch), self._fleet.lanes):
            for found in answers:
                if isinstance(found, ImageError):
                    return found
                parts.append(found)
        return tiling.merge(parts, places, self.selection, 1 / min(place(self.card.input, size_wh).scale_xy))

    def prepare(self, pixels: Pixels) -> Prepared:
        with self._fleet.in_use():
            return self.deployment.prepare(pixels)

    def infer(self, images: Sequence[Prepared]) -> list[Detections | ImageError]:
        return [self.finisher(kept, image.placement) for kept, image in zip(self.select(images), images, strict=True)]

    def select(self, images: Sequence[Prepared]) -> list[Kept]:
        results = self._run(images, self.selection)
        widened = self.selection.widened
        crowded = [index for index, kept in enumerate(results) if self._needs_wider_run(kept)]
        if crowded and widened is not None:
            for index, kept in zip(crowded, self._run([images[index] for index in crowded], widened), strict=True):
                results[index] = kept
        return results

    def _needs_wider_run(self, kept: Kept) -> bool:
        """Return whether --max-det dropped confident boxes that only another inference can bring back.

        On a GPU the next batch has overwritten the outputs by now, and a graph that is fed the limit never gave them.
        """
        if len(kept.boxes) > self.selection.max_det:
            return "max-det" in self.card.input.extra.values()
        return kept.capped and len(kept.boxes) == self.selection.max_det and not kept.cut_off_at

    def _run(self, images: Sequence[Prepared], selection: Selection) -> list[Kept]:
        by_size: dict[tuple[int, int], list[int]] = {}
        for index, image in enumerate(images):
            # Padding to a common size would make a result depend on the image's batch mates.
            by_size.setdefault(image.placement.input_wh, []).append(index)
        results: dict[int, Kept] = {}
        for waiting in by_size.values():
            while waiting:
                with self._fleet.in_use():
                    kept = self._fleet.run([images[index] for index in waiting], selection)
                results.update(zip(waiting, kept, strict=False))
                waiting = waiting[len(kept) :]
        return [results[index] for index in range(len(images))]

    def seconds(self) -> Counter[str]:
        """Return the time by stage that the devices have spent since the last call."""
        return sum((deployment.timed.taken() for deployment in self._fleet.deployments), Counter())

    def info(self) -> RunHeader:
        """Return what a run's header says of this detector."""
        file = self.deployment.original
        settings = self.settings
        tiles = {"tile": list(self.tile_wh), "tile_overlap": settings.tile_overlap} if self.tile_wh else {}
        levels = {"image_bands": settings.levels.bands, "value_range": settings.levels.range}
        more = tiles | {key: list(values) for key, values in levels.items() if values}
        model = ModelInfo(self.source.name, file.sha256, dict(file.external) or None)
        devices = self._devices()
        header = header_for(model, self.card, self.selection, devices, half=settings.half, tf32=settings.tf32, **more)
        versions = {"detpost": "", "onnxruntime": onnxruntime().__version__} | header.versions
        header = replace(header, reading=reading_info(self.identity))
        return replace(header, baked=BakedInfo(**asdict(self.baked)), versions=versions | {"opencv": cv2.__version__})

    def describe(self) -> dict[str, Any]:
        """Return `info()` as plain data."""
        return self.info().to_dict()

    def _devices(self) -> DevicesInfo:
        with self._fleet.in_use():
            return self._fleet.describe()
