"""Draw boxes on an image, or a run again from its records."""

import os
import re
import shutil
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path, PurePosixPath
from typing import Unpack, overload

import numpy as np
from PIL import Image

from detpost.arrays import Floats, Pixels
from detpost.core.detections import Detections
from detpost.core.files import real_path
from detpost.core.iterators import in_order
from detpost.core.keywords import public
from detpost.core.record import Record
from detpost.core.region import Line, LineLike, parse_lines
from detpost.core.suffixes import image_name, is_image
from detpost.core.text import counted
from detpost.data.coverage import Coverage, Gap
from detpost.data.dataset import Dataset
from detpost.data.filter import Filter, FilterOptions, filter_for
from detpost.data.recorded_images import (
    check_size,
    clip_of,
    frame_keys,
    frame_numbered,
    images_folder,
    require_some_source,
)
from detpost.drawing.blur import blur
from detpost.drawing.crops import crops
from detpost.drawing.draw import draw as draw_boxes
from detpost.drawing.overlays import Annotator, only_tracked
from detpost.drawing.style import Style, StyleOptions, style_of
from detpost.errors import ImageError, UsageError, log
from detpost.formats.load import LoadOptions, load_with
from detpost.jobs import blur as blurring
from detpost.jobs.blur_gaps import gap_boxes, with_gap_boxes
from detpost.jobs.progress import Progress, unwatched
from detpost.media.given import HeldImage, ImageLike, held, to_pixels
from detpost.media.images import encode_image, read_photo
from detpost.media.mp4 import Mp4
from detpost.media.pyav import INSTALL, has_pyav
from detpost.media.transparency import visible_frame, visible_pixels
from detpost.media.video import Video
from detpost.runs.claim import refuse_sources_inside
from detpost.runs.image_names import annotated_name, free_name
from detpost.runs.layout import BLURRED, CROPS, DRAWN
from detpost.runs.output_folder import FileSet, OutputFolder, refuse_blurred_folder
from detpost.runs.run import IMAGES, Run, path_of
from detpost.runs.sources import Sources, source_path
from detpost.runs.tally import Tally
from detpost.settings import MAX_PIXELS, PathLike, check_count, usable_cores

_OLD_SCRATCH = ".detpost-drawing"  # earlier releases left it behind, perhaps with a sharp video in it
_UNSAFE_IN_NAME = re.compile(r'[\x00-\x1f\ud800-\udfff/\\:*?"<>|]|^[. ]|[. ]$')


@dataclass(frozen=True)
class Drawn:
    """What `draw` wrote for a run.

    Attributes:
        path: The folder that holds images/ and crops/.
        images: The number of images that were drawn.
        failed: The number that could not be drawn.
    """

    path: Path
    images: int
    failed: int


class ImageOptions(StyleOptions, total=False):
    no_shapes: bool
    blur: bool


class RedrawOptions(ImageOptions, FilterOptions, LoadOptions, total=False):
    out: PathLike | None
    line: LineLike | None
    crops: bool
    overwrite: bool
    max_pixels: int | None
    progress: Progress | None


@overload
def draw(source: Image.Image, found: Detections, **options: Unpack[ImageOptions]) -> Image.Image: ...  # type: ignore[overload-overlap]
@overload
def draw(source: ImageLike, found: Detections, **options: Unpack[ImageOptions]) -> Pixels: ...
@overload
def draw(source: Run | PathLike, found: None = None, **options: Unpack[RedrawOptions]) -> Drawn: ...
@public
def draw(
    source: ImageLike | Run, found: Detections | None = None, **options: Unpack[RedrawOptions]
) -> Image.Image | Pixels | Drawn:
    """With an image and its detections, return an annotated copy. With a run, draw it again into `out`.

    The copy of a PIL image is an RGB PIL image, and that of any other is a BGR array.
    With `blur`, the boxes' contents are made unrecognisable, and nothing is drawn.
    """
    style = style_of(options)
    if options.get("blur"):
        blurring.check_options(options)
    if found is None and isinstance(source, Run | str | os.PathLike) and not is_image(path_of(source).name):
        return _draw_run(source, style, options)
    if not isinstance(found, Detections) or isinstance(source, Run):
        raise UsageError("draw() takes an image and its Detections, or a run alone")
    run_options = sorted(options.keys() - ImageOptions.__annotations__.keys())
    if run_options:
        raise UsageError(f"{run_options[0]} is an option for runs; call found.filter() first, or save the result")
    image = held(source)
    pixels = _draw_image(image, found, style, options)
    return Image.fromarray(pixels[..., ::-1]) if isinstance(image, Image.Image) else pixels


def _draw_image(image: HeldImage, found: Detections, style: Style, options: ImageOptions) -> Pixels:
    pixels = to_pixels(image)
    if options.get("no_shapes"):
        found = found.without_shapes()
    mismatch = _size_mismatch(pixels, found)
    if not options.get("blur"):
        if mismatch:  # not refused, since the boxes still fit an image that got a margin below or to the right
            log.warning("%s", mismatch)
        return draw_boxes(pixels, found, style)
    if mismatch:
        raise ImageError(f"the blur would miss: {mismatch}")
    gap = Coverage().record_gap(Record("", detections=found))
    if gap is not None:
        raise ImageError(f"{gap}; the blur might miss some", code=gap.code)
    return blur(visible_pixels(pixels, image), found)


def _size_mismatch(pixels: Pixels, found: Detections) -> str | None:
    """Return a message if the image was resized, cropped or turned since the boxes were found in it."""
    height, width = pixels.shape[:2]
    if found.image_wh is None or found.image_wh == (width, height):
        return None
    found_in = "{}x{}".format(*found.image_wh)
    return (
        f"the image is {width}x{height}, but the boxes were found in one of {found_in}; "
        "pass the image that the detector got, or move the boxes with Detections.with_boxes()"
    )


def _draw_run(source: Run | PathLike, style: Style, options: RedrawOptions) -> Drawn:
    check_count("max_pixels", options.get("max_pixels"))
    dataset = load_with(source, options)
    root = images_folder(dataset)
    is_blur = options.get("blur", False)
    if is_blur:
        box_filter = blurring.blur_filter(dataset, options)
    else:
        box_filter = filter_for(dataset, options, needs_classes=True)

    keys, sequences, total, is_sorted = _survey(dataset, root)
    records: Iterable[Record] = dataset
    if not is_sorted:
        records = sorted(dataset, key=lambda record: record.key)
        if is_blur:
            records = blurring.merge_repeats(records)
    beside = dataset.path if dataset.run and dataset.path.is_dir() else dataset.path.parent
    sources = Sources(root, sorted(keys))
    renamed = blurring.shared_keys(root, [*sources.keys, *sequences]) if is_blur else {}
    job = _Redraw(
        dataset,
        sources,
        renamed,
        Sources(root, sorted(renamed.values())) if renamed else sources,
        sequences,
        Path(options.get("out") or beside / "drawn"),
        style,
        box_filter,
        parse_lines(options.get("line")),
        crops=options.get("crops", False),
        overwrite=options.get("overwrite", False),
        no_shapes=options.get("no_shapes", False),
        blur=is_blur,
        max_pixels=options.get("max_pixels") or MAX_PIXELS,
    )
    path = job.out.absolute()
    tally = Tally(folder=job.out)
    with closing(job.run(records)) as results:
        for record in (options.get("progress") or unwatched)(results, total=total):
            tally.add(record)
    if job.unverified:
        unverified = counted(len(set(job.unverified)), "source")
        log.warning("%s cannot be verified: the run has no checksum to show that it looked at that file", unverified)
    tally.log_summary()
    return Drawn(path, tally.images - tally.failed, tally.failed)


def _survey(dataset: Dataset, root: Path) -> tuple[set[str], dict[str, dict[int, str]], int, bool]:
    """Return the files' keys, the sequences, the number of records, and whether these are in order without repeats."""
    keys = set()
    sequences = {}
    total = 0
    is_sorted = True
    previous = None
    for record in dataset:
        if record.frame is not None and record.image not in keys:
            images = frame_keys(root, record.image)
            if images:
                sequences[record.image] = images
            elif not has_pyav():
                raise UsageError(f"{record.image}: {INSTALL}")
        keys.add(record.image)
        total += 1
        is_sorted &= previous is None or previous < record.key
        previous = record.key
    for sequence, images in sequences.items():
        keys.remove(sequence)
        keys.update(images.values())
    return keys, sequences, total, is_sorted


@dataclass(frozen=True)
class _Redraw:
    dataset: Dataset
    sources: Sources
    renamed: Mapping[str, str]  # the keys under which the sources are written, where their own are local paths
    written_sources: Sources  # with those keys
    sequences: Mapping[str, Mapping[int, str]]  # the videos that are folders of images, with each frame's key
    out: Path
    style: Style
    filter: Filter
    lines: Sequence[Line]
    crops: bool
    overwrite: bool
    no_shapes: bool
    blur: bool
    max_pixels: int
    unverified: list[str] = field(default_factory=list)  # the keys that were drawn without proof of their content

    def run(self, records: Iterable[Record]) -> Generator[Record, None, None]:
        """Yield each record with the boxes that were drawn, or with the reason why it was not drawn."""
        self._check_out()
        failed_keys = set()
        with OutputFolder(self.out) as folder:
            shutil.rmtree(folder.root / _OLD_SCRATCH, ignore_errors=True)
            files = FileSet(folder, DRAWN, self.overwrite)
            if self.blur:
                blurring.empty_for_sharing(folder, files, self.overwrite)
            with closing(self._all(records, folder, files)) as results:
                for record in results:
                    if record.error is not None:
                        failed_keys.add(record.image)
                    yield record
            if not self.blur:
                with folder.writing():
                    folder.remove(BLURRED)
            files.commit(failed_keys)

    def _check_out(self) -> None:
        for name in (IMAGES, CROPS):
            refuse_sources_inside(self.out / name, self.sources)
        if self.blur:
            if os.path.lexists(self.out / DRAWN) and not self.sequences:
                require_some_source(self.dataset)
            return
        refuse_blurred_folder(real_path(self.out).parent)
        if os.path.lexists(self.out / BLURRED):
            if not self.overwrite:
                raise UsageError(
                    f"{self.out} holds blurred images for sharing, which these sharp ones would replace; "
                    "pass --blur, --overwrite or another --out"
                )
            log.warning("%s held blurred images, which these replace; it is no longer fit to share", self.out)

    def _all(self, records: Iterable[Record], folder: OutputFolder, files: FileSet) -> Generator[Record, None, None]:
        for clip, group in groupby(records, clip_of):
            if clip is None:
                yield from self._images(group, files)
            elif clip in self.sequences:
                yield from self._sequence(clip, group, files)
            else:
                yield from self._clip(clip, group, folder, files)

    def _images(self, records: Iterable[Record], files: FileSet) -> Generator[Record, None, None]:
        with closing(in_order(self._image, records, usable_cores())) as results:
            for record, contents in results:
                self._add(files, contents, record.image)
                yield record

    def _image(self, record: Record) -> tuple[Record, dict[str, bytes]]:
        """Return the record as it is drawn, and its files by name."""
        if record.error is not None:
            return record, {}
        try:
            record = replace(record, detections=self._selected(record))
            return record, self._files_of(record, record.image, self._annotator())
        except ImageError as error:
            return Record(record.image, error=str(error)), {}

    def _files_of(self, record: Record, key: str, annotate: Annotator, gaps: Sequence[Floats] = ()) -> dict[str, bytes]:
        """Draw a filtered record on the image that has this key."""
        levels = self.dataset.info.levels
        path = source_path(self.sources.root, key)
        pixels, exif, *_ = read_photo(path, self.max_pixels, levels)
        check_size(pixels.shape[1::-1], record)
        self._check_source(record.image, path, record.taken if record.frame is None else None)
        written_key = self._written_key(key)
        name = free_name(image_name(written_key), written_key, self.written_sources)
        if self.blur:
            if self.dataset.run is None:
                blurring.check_orientation(path)
            hidden = with_gap_boxes(record.detections, list(gaps), pixels.shape[1::-1])
            content = encode_image(blur(visible_pixels(pixels, path, levels), hidden), name)
        else:
            content = encode_image(annotate(pixels, record), name, exif)
        contents = {f"{IMAGES}/{name}": content}
        if self.crops:
            contents |= crops_of(pixels, record.detections, name, exif)
        return contents

    def _sequence(self, sequence: str, records: Iterable[Record], files: FileSet) -> Iterator[Record]:
        """Draw the frames as those of a video, with trails and blurred gaps, but each on its own image."""
        annotate = self._annotator()
        try:
            for record, gaps in self._with_gaps(records):
                key = self.sequences[sequence].get(record.frame or 0)
                if key is None:
                    raise ImageError(f"the sequence has no image for frame {record.frame}")
                self._add(files, self._files_of(record, key, annotate, gaps), record.image)
                yield record
        except ImageError as error:
            yield Record(sequence, error=str(error))

    def _clip(
        self, key: str, records: Iterable[Record], folder: OutputFolder, files: FileSet
    ) -> Generator[Record, None, None]:
        partial = folder.new_partial()
        try:
            path = source_path(self.sources.root, key)
            name = f"{IMAGES}/{annotated_name(self._written_key(key), self.written_sources)}"
            with folder.writing(), Video(path, self.max_pixels) as video:
                self._check_source(key, path)
                is_wanted = self._may_write(files, name)
                if is_wanted:
                    files.check_free(name)
                with Mp4(partial, video, key, bare=self.blur) as film:
                    yield from self._frames(records, video, film, files)
            if is_wanted:
                files.add_partial(name, partial, self._written_key(key))
        except ImageError as error:
            yield Record(key, error=str(error))

    def _frames(self, records: Iterable[Record], video: Video, film: Mp4, files: FileSet) -> Iterator[Record]:
        frames = video.frames()
        annotate = self._annotator()
        for record, gaps in self._with_gaps(records):
            frame = frame_numbered(record, frames, video)
            pixels = frame.pixels(self.dataset.info.levels)
            check_size(pixels.shape[1::-1], record)
            if self.blur:
                hidden = with_gap_boxes(record.detections, gaps, pixels.shape[1::-1])
                film.add(frame, blur(visible_frame(pixels, frame), hidden))
            else:
                film.add(frame, annotate(pixels, record))
            if self.crops:
                name = f"{annotated_name(record.image, self.sources)}-{frame.number:06}.jpg"
                self._add(files, crops_of(pixels, record.detections, name), record.image)
            yield record
        # The last sampled frame stands for those that follow it.
        deque(islice(frames, self.dataset.coverage.every), 0)
        if self.dataset.coverage.sources is None and next(frames, None) is not None:
            log.warning("%s has further frames than the results, which are left out", record.image)
        film.finish()

    def _annotator(self) -> Annotator:
        return Annotator(self.style, self.lines, self.filter.region)

    def _with_gaps(self, records: Iterable[Record]) -> Iterator[tuple[Record, list[Floats]]]:
        """Pair each frame's filtered record with the boxes that a blur adds where the model missed an object."""
        selected = (replace(record, detections=self._selected(record)) for record in records)
        if not self.blur:
            return ((record, []) for record in selected)
        clip = list(selected)
        return zip(clip, gap_boxes(clip, self.dataset.coverage.every), strict=True)

    def _selected(self, record: Record) -> Detections:
        if self.blur:
            found = blurring.boxes_to_hide(record, self.dataset.coverage, self.filter)
        else:
            found = self.filter(record)
            if record.frame is not None and self.dataset.has_tracks:
                found = only_tracked(found)
        return found.without_shapes() if self.no_shapes else found

    def _check_source(self, key: str, path: Path, taken: str | None = None) -> None:
        if self.blur:
            blurring.check_source(key, self.dataset.coverage.proof_gap(key, path, taken=taken))
            return
        gap = self.dataset.coverage.source_gap(key, path)
        if gap is not None and gap.code == Gap.SOURCE_UNVERIFIED:
            self.unverified.append(key)
        elif gap is not None and gap.code != Gap.MORE_PAGES:
            raise ImageError(f"{gap}, so its boxes may not fit it; detect again")

    def _add(self, files: FileSet, contents: dict[str, bytes], key: str) -> None:
        for name, content in contents.items():
            if self._may_write(files, name):
                files.add(name, content, self._written_key(key))

    def _written_key(self, key: str) -> str:
        return self.renamed.get(key, key)

    def _may_write(self, files: FileSet, name: str) -> bool:
        if self.overwrite or not files.is_edited(name):
            return True
        log.warning("%s was changed since it was drawn, and is left as it is; --overwrite replaces it", self.out / name)
        return False


def crops_of(pixels: Pixels, found: Detections, name: str, exif: bytes | None = None) -> dict[str, bytes]:
    """Return crops/LABEL/NAME-N.EXT for each box, numbered in the report's order."""
    files = {}
    for number, (crop, label) in enumerate(zip(crops(pixels, found), found.labels, strict=True), 1):
        if crop.size:
            folder = _UNSAFE_IN_NAME.sub("_", label[:60])
            crop_name = free_name(f"{name}-{number}{PurePosixPath(name).suffix}", name, None)
            files[f"{CROPS}/{folder}/{crop_name}"] = encode_image(np.ascontiguousarray(crop), crop_name, exif)
    return files
