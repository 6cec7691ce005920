"""`detpost select`: the source images of a run that have, or lack, certain boxes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Unpack

from detpost.core.keywords import public
from detpost.core.text import counted, first_few
from detpost.data.coverage import Gap
from detpost.data.dataset import Dataset
from detpost.data.filter import Filter, FilterOptions, filter_for, require_proof
from detpost.data.scan import Scan, ScannedRecord
from detpost.errors import Notice, UsageError, describe_os_error, log
from detpost.formats.load import LoadOptions, load_with
from detpost.runs.output_folder import OutputFolder, refuse_blurred_folder
from detpost.runs.run import Run
from detpost.settings import PathLike, check_count, optional_path


class SelectOptions(FilterOptions, LoadOptions, total=False):
    empty: bool
    min_count: int | None
    copy_to: PathLike | None


class Selected(list[Path]):
    """The paths that `select` found, as a list.

    Attributes:
        failed: The number of images that failed in the run, have no sure answer, or could not be copied.
        complete: Whether there are none such, and the run is finished.
    """

    failed: int = 0
    complete: bool = True


@public
def select(run: Run | PathLike, **options: Unpack[SelectOptions]) -> Selected:
    """Return the source images and videos that have a box which passes the filter; with `empty`, those without."""
    selector = Selector(run, options)
    paths = Selected(map(Path, selector))
    paths.failed, paths.complete = selector.scan.failed, selector.scan.complete
    return paths


class Selector:
    """Iterate once, for the paths as they are found. They are strings, since pathlib would double the time."""

    def __init__(self, run: Run | PathLike, options: SelectOptions) -> None:
        self._empty = options.get("empty", False)
        min_count = options.get("min_count")
        check_count("min_count", min_count)
        if self._empty and min_count is not None:
            raise UsageError("--empty asks for images without boxes, and --min-count for some with; choose one")
        self._min_count = min_count or 1
        self._missing = 0

        self._dataset = load_with(run, options, needs_pixels=options.get("region") is not None)
        box_filter = filter_for(self._dataset, options, strict=self._empty, needs_classes=True)
        if self._empty:
            require_proof(self._dataset, box_filter)
            _check_can_be_empty(self._dataset, box_filter)
        self.scan = Scan(self._dataset, box_filter, any_label=self._empty)

        self._copy_to = optional_path(options.get("copy_to"))
        if self._copy_to is not None:
            if self._dataset.source_root is None:
                raise UsageError(f"{self._dataset.path}: pass the images' folder with --images")
            refuse_blurred_folder(self._copy_to)

    def __iter__(self) -> Iterator[str]:
        selected = copied = 0
        with nullcontext() if self._copy_to is None else OutputFolder(self._copy_to) as folder:
            for key, path in self._selected():
                selected += 1
                if folder is not None:
                    copied += self._copy(path, key, folder)
                elif self._dataset.coverage.sources is None and not os.path.exists(path):  # noqa: PTH110
                    self._missing += 1
                yield path
        if self._missing and self._copy_to is None:
            paths = counted(self._missing, "path is", "paths are")
            log.warning("%s not there; --images names the images' folder", paths)
        if self._copy_to is not None:
            log.info("copied %s of %s to %s", f"{copied:,}", counted(selected, "selected file"), self._copy_to)

    def _selected(self) -> Iterable[tuple[str, str]]:
        """Return keys and paths. An image that has several records is not called empty, as they may disagree."""
        if not self._empty or self.scan.is_in_order:
            return self._candidates()
        candidates = list(self._candidates())
        return [(key, path) for key, path in candidates if not self.scan.was_repeated(key)]

    def _candidates(self) -> Iterator[tuple[str, str]]:
        for key, records in groupby(self.scan, attrgetter("image")):
            path = self._dataset.source_path(key)
            if path is None:
                self.scan.report(Notice(Gap.FAILED, "it is no path below the images' folder"), f"{key} is left out")
            elif self._qualifies(key, path, records):
                yield key, path

    def _qualifies(self, key: str, path: str, records: Iterable[ScannedRecord]) -> bool:
        return self._is_empty(key, path, records) if self._empty else self._has_boxes(key, path, records)

    def _has_boxes(self, key: str, path: str, records: Iterable[ScannedRecord]) -> bool:
        most, gap = 0, None
        for record in records:
            most = max(most, len(record.labels))
            if not record.failed:
                gap = gap or record.gap
        if most < self._min_count:
            if gap is not None:
                self.scan.report(gap, f"{key} is not listed, but may have such boxes")
            return False
        gap = self._dataset.coverage.identity_gap(key, path)
        if gap is not None and gap.code == Gap.SOURCE_MISSING:
            self._missing += 1
        if gap is not None and gap.code == Gap.SOURCE_CHANGED:
            self.scan.report(gap, f"{key} is not listed")
            return False
        return True

    def _is_empty(self, key: str, path: str, records: Iterable[ScannedRecord]) -> bool:
        """Tell whether detpost looked at all of this very file and found nothing. People delete what is listed."""
        coverage, gap = self._dataset.coverage, None
        frames = []
        for record in records:
            if record.labels or record.failed:
                return False
            gap = gap or record.gap
            if record.frame is not None:
                frames.append(record.frame)
        if frames:
            gap = gap or coverage.video_gap(frames, path) or coverage.proof_gap(key, path)
        else:
            gap = gap or coverage.proof_gap(key, path, record.size_wh, record.taken)
        if gap is not None:
            self.scan.report(gap, f"{key} is not called empty")
        return gap is None

    def _copy(self, source: str, key: str, folder: OutputFolder) -> bool:
        """Copy a file, and tell whether that was needed and done."""
        try:
            return folder.copy(Path(source), key)
        except UsageError as error:
            reason = str(error)
        except OSError as error:
            reason = describe_os_error(error)
        self.scan.report(Notice(Gap.FAILED, reason), f"{key} is not copied")
        return False


def _check_can_be_empty(dataset: Dataset, box_filter: Filter) -> None:
    if box_filter.lowest is not None and not dataset.coverage.has_scores:
        raise UsageError("without scores, no image is known to be empty above --conf; leave it out", code=Gap.NO_SCORES)
    if box_filter.classes is None and dataset.coverage.searched is not None:
        searched = dataset.coverage.searched_labels(dataset.names)
        raise UsageError(
            f"the run looked only for {first_few(searched)}, so it cannot tell which images are empty; "
            f"for those without these classes, add --classes {','.join(searched)}",
            code=Gap.NOT_SEARCHED,
        )
    if box_filter.classes is None and not dataset.coverage.has_classes:
        raise UsageError(
            f"{dataset.path} does not say which classes were looked for, so it cannot tell what is empty; "
            "for what has none of its boxes, add --classes 0",
            code=Gap.NOT_SEARCHED,
        )
    dataset.warn_if_empty_omitted()
