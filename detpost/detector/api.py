"""The detector: images in, Detections out."""

import dataclasses
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import cv2
from msgspec.structs import replace

from detpost.arrays import Pixels
from detpost.core.candidates import Kept, Selection
from detpost.core.detections import Detections, Search
from detpost.core.files import FileState
from detpost.core.iterators import in_batches, in_order
from detpost.core.keywords import public, typed_like
from detpost.core.ort import onnxruntime
from detpost.detector import tiling
from detpost.detector.deployment import Deployment
from detpost.detector.engine import Prepared
from detpost.detector.fleet import Fleet
from detpost.detector.header import header_for, reading_info
from detpost.detector.selection import (
    idle_decoding,
    idle_padding,
    selection_for,
    selection_notices,
    thresholds_in,
    warn_of_losses,
)
from detpost.errors import ImageError, UsageError, log, warn
from detpost.graph.baked import idle_options
from detpost.model import bundled
from detpost.model.card import Card
from detpost.model.identity import assumptions
from detpost.model.preprocess import place
from detpost.model.sources import find_model, flag_layer
from detpost.postprocessing.finish import Finisher
from detpost.runs.header import BakedInfo, DevicesInfo, ModelInfo, RunHeader
from detpost.settings import MAX_PIXELS, Classes, Conf, PathLike, Settings, check_count, parse_size

if TYPE_CHECKING:
    # These load the image decoders, which a job imports while its model loads.
    from detpost.detector.stream import Taken
    from detpost.media.given import HeldImage, ImageLike

    @dataclass(frozen=True)
    class _Arguments(Settings):
        model: PathLike | None = None
        _: KW_ONLY
        examples: Iterable[PathLike] = ()
        max_pixels: int = MAX_PIXELS

else:
    _Arguments = Settings


class Detector:
    """Loads a model once and finds objects in images. Threads may share one.

    `model` and the keywords are those of `detpost detect`, with underscores: conf, iou, max_det, device and so on.
    `examples` are images with the model's objects, to test its reading on if it sees nothing in detpost's own.
    A file or PIL image with more than `max_pixels` is refused before it is decoded.
    Notices go to the logger "detpost".
    """

    @typed_like(_Arguments)
    @public
    def __init__(
        self,
        model: PathLike | None = None,
        *,
        examples: Iterable[PathLike] = (),
        max_pixels: int = MAX_PIXELS,
        **options: Annotated[Any, Settings],
    ) -> None:
        check_count("max_pixels", max_pixels)
        self._max_pixels = max_pixels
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
        output = identity.card.output
        self.finisher = Finisher(may_repeat, self.names, output.units, self.selection, output.coding)
        self.tile_wh: tuple[int, int] | None = None
        if self.settings.tile is True:
            self.tile_wh = identity.card.input.size_wh
        elif self.settings.tile:
            self.tile_wh = parse_size(self.settings.tile, "--tile")
        self.baked = thresholds_in(self.deployment.path, self.deployment.file, signature)
        idle = idle_options(
            self.settings, self.selection.conf, self.card.output.nms, self.baked, self.card.input.extra.values()
        )
        others = selection_notices(self.selection, self.names) + idle_padding(self.settings, self.card.input.resize)
        others += idle_decoding(self.settings, identity)
        self.notices = [notice for notice in (*identity.notices, assumptions(identity), *others, *idle) if notice]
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

    def __call__(self, image: "ImageLike", *, conf: Conf = None, classes: Classes = None) -> Detections:
        """Return the boxes above `conf`, in the report's order.

        `image` is a path, an image file's bytes, a binary file, a PIL image, or a uint8 array in BGR or grey.
        `conf` and `classes` take the place of the detector's own for this call.
        """
        return self.detect([image], conf=conf, classes=classes)[0]

    def detect(self, images: Iterable["ImageLike"], *, conf: Conf = None, classes: Classes = None) -> list[Detections]:
        """Return the detections of many images, which are run in batches."""
        from detpost.detector.stream import take_images
        from detpost.media.given import is_one_image

        if is_one_image(images):
            raise UsageError("detect() takes a list of images; for one image, call the detector itself")
        return [found for _, found in self._stream(take_images(images, self._pixels), conf, classes)]

    def stream(
        self, source: PathLike | Iterable["ImageLike"], *, conf: Conf = None, classes: Classes = None
    ) -> Generator[tuple[Any, Detections], None, None]:
        """Yield each frame of a video, or each image of a folder or an iterable, with its detections.

        A video's frames are BGR arrays, and a folder's images are paths. Other images come back as they were given,
        arrays as copies. The source is read a few images ahead, in the caller's thread. Leaving the loop, or closing
        the generator, ends the threads and closes the video.
        """
        from detpost.detector.stream import take_frames

        return self._stream(take_frames(source, self._pixels, self.settings.levels, self._max_pixels), conf, classes)

    def _stream(
        self, images: Generator["Taken", None, None], conf: Conf, classes: Classes
    ) -> Generator[tuple["HeldImage", Detections], None, None]:
        from detpost.detector.stream import with_detections

        find = partial(self._confident, finisher=self._finisher_for(conf, classes))
        # One more thread than inferences, which decodes meanwhile. A tiled image is large, and is held alone.
        threads = 1 if self.tile_wh else self.lanes + 1
        return with_detections(images, self._pixels, find, self.batch, threads)

    def _finisher_for(self, conf: Conf, classes: Classes) -> Finisher:
        """Return the finisher, whose selection is that of a detector made with these options."""
        if conf is None and classes is None:
            return self.finisher
        settings = dataclasses.replace(self.settings, classes=self.settings.classes if classes is None else classes)
        if conf is not None:
            thresholds: list[Any] = list(conf) if isinstance(conf, list | tuple) else [conf]
            settings = dataclasses.replace(settings, conf=[self.selection.plain_conf, *thresholds], floor=None)
        selection = selection_for(settings, self.names, self.identity.classes, self.card.conf)
        if conf is not None:
            fed = self.card.input.extra.values()
            for notice in idle_options(Settings(conf=conf), selection.conf, self.card.output.nms, self.baked, fed):
                warn(notice)
        return dataclasses.replace(self.finisher, selection=selection)

    def _confident(
        self, images: Sequence[Pixels], files: Sequence[FileState | None], finisher: Finisher
    ) -> list[Detections | ImageError]:
        """Return each image's boxes above `conf`, with its size and what was looked for."""
        selection = finisher.selection
        results = self.find(images, finisher)
        for index, (pixels, found) in enumerate(zip(images, results, strict=True)):
            if isinstance(found, Detections):
                warn_of_losses(found)
                confident = found[selection.above(found.scores, found.class_ids)]
                search = Search(selection.plain_conf, selection.conf, selection.wanted, files[index])
                results[index] = dataclasses.replace(confident, image_wh=pixels.shape[1::-1], search=search)
        return results

    def _pixels(self, image: "HeldImage") -> Pixels:
        from detpost.media.given import to_pixels

        with self._fleet.in_use():
            return to_pixels(image, self.settings.levels, self._max_pixels)

    def find(self, images: Sequence[Pixels], finisher: Finisher | None = None) -> list[Detections | ImageError]:
        """Return each image's boxes down to the floor, or what was wrong with the model's answer."""
        finisher = finisher or self.finisher
        if self.tile_wh is None:
            return self.infer([self.prepare(pixels) for pixels in images], finisher)
        return [self._find_in_tiles(pixels, self.tile_wh, finisher) for pixels in images]

    def _find_in_tiles(self, pixels: Pixels, tile_wh: tuple[int, int], finisher: Finisher) -> Detections | ImageError:
        def look(batch: list[tiling.Window]) -> list[Detections | ImageError]:
            views = (pixels[top:bottom, left:right] for left, top, right, bottom in batch)
            return self.infer([self.prepare(view) for view in views], finisher)

        size_wh = pixels.shape[1], pixels.shape[0]
        places = tiling.windows(size_wh, tile_wh, self.settings.tile_overlap)
        parts = []
        for answers in in_order(look, in_batches(places, self._fleet.batch), self._fleet.lanes):
            for found in answers:
                if isinstance(found, ImageError):
                    return found
                parts.append(found)
        return tiling.merge(parts, places, finisher.selection, 1 / min(place(self.card.input, size_wh).scale_xy))

    def prepare(self, pixels: Pixels) -> Prepared:
        with self._fleet.in_use():
            return self.deployment.prepare(pixels)

    def infer(self, images: Sequence[Prepared], finisher: Finisher | None = None) -> list[Detections | ImageError]:
        finisher = finisher or self.finisher
        results = self.select(images, finisher.selection)
        return [finisher(kept, image.placement) for kept, image in zip(results, images, strict=True)]

    def select(self, images: Sequence[Prepared], selection: Selection | None = None) -> list[Kept]:
        selection = selection or self.selection
        results = self._run(images, selection)
        widened = selection.widened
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
