"""A detector's second half: outputs that another runtime saved in, Detections out."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle, islice

import numpy as np
from msgspec import structs

from detpost.core.candidates import Candidates, Kept, Selection, is_whole
from detpost.core.detections import Detections
from detpost.detector.choices import first_plan
from detpost.detector.header import header_for, reading_info
from detpost.detector.selection import selection_for, selection_notices
from detpost.errors import DeviceError, FormatError, ImageError, ModelError, log
from detpost.gpu.device import Gpu
from detpost.graph.baked import idle_options
from detpost.jobs.post.arrays import as_rows, match_arrays, weakest_of_full_classes
from detpost.jobs.post.input_size import AssumedSize
from detpost.jobs.post.layout import LayoutFinder, SavedLayout
from detpost.jobs.post.npy import Arrays
from detpost.jobs.post.tensor_files import TensorGroup
from detpost.model.card import Output
from detpost.model.identity import assumptions
from detpost.model.layouts import read_candidates
from detpost.model.preprocess import place
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.finish import Finisher
from detpost.postprocessing.limits import select_within_limits
from detpost.postprocessing.shapes import with_shapes
from detpost.runs.header import BakedInfo, DevicesInfo, RunHeader
from detpost.runtime.memory import Step, note_no_workspace
from detpost.settings import AUTO, CPU, DEFAULT_CONF, Settings, device_of, parse_conf

_QUANTISED = "the scores are integers, so still quantised; save (value - zero_point) * scale as float32"
_LARGEST_BATCH = 4096  # of a list whose rows name their image


class TensorDecoder:
    """Call `settle` with one file's arrays, then `select` and `finish` for all of them, then `check_size`."""

    def __init__(self, model: str | None, settings: Settings) -> None:
        self._settings = settings
        self._finder = LayoutFinder(model, settings)
        self.layout: SavedLayout | None = None  # stays None if no file is usable
        plain_conf = parse_conf(settings.conf)[0]
        self.selection = selection_for(replace(settings, classes=None, conf=plain_conf), {}, None)
        self._gpu = _checked_gpu(settings)
        self._steps: list[Step] = []
        self._assumed_size = AssumedSize()
        if self._gpu is not None:
            from detpost.gpu.buffers import Buffers
            from detpost.postprocessing.cuda.masks import CudaTracer
            from detpost.postprocessing.cuda.select import CudaSelector

            self._selector = CudaSelector(self._gpu, partial(note_no_workspace, self._steps))
            self._buffers = Buffers(self._gpu)
            self._tracer = CudaTracer(self._gpu)

    def read(self, group: TensorGroup) -> Arrays:
        return group.read(self._finder.model_outputs)

    def settle(self, arrays: Arrays) -> None:
        """Work out the layout. Raises FormatError for useless arrays, and ModelError for an unknown layout."""
        self.layout = layout = self._finder.find(_usable(arrays))
        identity = layout.identity
        self.selection = selection_for(self._settings, identity.names, identity.classes, identity.card.conf)
        notices = [
            *identity.notices,
            *layout.warnings,
            assumptions(identity),
            *selection_notices(self.selection, identity.names),
            *idle_options(self._settings, self.selection.conf, identity.card.output.nms, layout.baked, ()),
        ]
        for notice in filter(None, notices):
            log.warning("%s: %s", self._finder.model_info.name, notice)

    def select(self, arrays: Arrays, batch: int | None, sizes_wh: Sequence[tuple[int, int]]) -> list[Kept]:
        """Return the kept rows of each image. Raises FormatError if the arrays are not like the settled ones.

        `batch` is the number of images that the arrays must hold, if known. `sizes_wh` has each one's size, or one for
        all.
        """
        arrays = _usable(arrays)
        kept = self._select(arrays, batch, sizes_wh)
        for image, weakest in enumerate(weakest_of_full_classes(arrays, self.selection.wanted)):
            if weakest > self.selection.floor32:
                capped = kept[image].capped or bool(weakest > self.selection.conf32)
                kept[image] = replace(kept[image], capped=capped, cut_off_at=weakest)
        return kept

    def _select(self, arrays: Arrays, batch: int | None, sizes_wh: Sequence[tuple[int, int]]) -> list[Kept]:
        assert self.layout is not None
        card = self.layout.identity.card
        output, input_wh = card.output, card.input.size_wh
        try:
            arrays = match_arrays(arrays, self.layout.outputs)
            candidates = read_candidates(output, arrays, input_wh)
        except ModelError as error:
            raise FormatError(str(error)) from error
        _check_columns(output, arrays, candidates)
        count = _image_count(candidates, batch)
        placements = [place(card.input, size_wh) for size_wh in islice(cycle(sizes_wh), count)]
        if self._gpu is None:
            candidates = read_candidates(output, arrays, input_wh, count, shape=card.shapes)
            return with_shapes(candidates, self._kept(select_on_cpu, candidates), placements, output.units)
        on_gpu = {name: self._buffers.uploaded(name, array) for name, array in arrays.items()}
        candidates = read_candidates(output, on_gpu, input_wh, count, self._buffers.join, card.shapes)
        kept = self._kept(self._selector.select, candidates)
        return with_shapes(candidates, kept, placements, output.units, self._tracer)

    def _kept(self, select: Callable[[Candidates, Selection], list[Kept]], candidates: Candidates) -> list[Kept]:
        assert self.layout is not None
        limits = self.layout.box_limits
        if not limits and candidates.counts is not None:  # a fixed number of slots, as EfficientNMS has
            limits = frozenset([candidates.scores.shape[1]])
        return select_within_limits(select, candidates, self.selection, limits)

    def finish(self, kept: Kept, image_wh: tuple[int, int]) -> Detections | ImageError:
        assert self.layout is not None
        identity = self.layout.identity
        placement = place(identity.card.input, image_wh)
        if self.layout.assumes_size:
            self._assumed_size.add(kept.boxes[kept.scores[:, 0] > DEFAULT_CONF], placement)
        labelled = identity.classes is None
        output = identity.card.output
        return Finisher(labelled, identity.names, output.units, self.selection, output.coding)(kept, placement)

    def check_size(self) -> None:
        """Raise UsageError if the input size was assumed, and the finished boxes contradict it."""
        if self.layout is not None:
            self._assumed_size.check("{}x{}".format(*self.layout.identity.card.input.size_wh))

    def info(self) -> RunHeader:
        steps = [step.to_dict() for step in self._steps]
        if self._gpu is None:
            devices = DevicesInfo(None, str(CPU), gpu=None, steps=steps)
        else:
            devices = DevicesInfo(None, str(device_of(self._gpu.gpu_index)), gpu=self._gpu.name, steps=steps)
        if self.layout is None:
            return header_for(self._finder.model_info, None, self.selection, devices)
        identity = self.layout.identity
        header = header_for(self._finder.model_info, identity.card, self.selection, devices)
        return structs.replace(header, reading=reading_info(identity), baked=BakedInfo(**asdict(self.layout.baked)))


def _usable(arrays: Arrays) -> Arrays:
    if all(array.dtype.kind != "f" for array in arrays.values()):
        raise FormatError(_QUANTISED)
    return as_rows(arrays)


def _check_columns(output: Output, arrays: Arrays, candidates: Candidates) -> None:
    with_scores = [name for tensor in output.tensors if "scores" in tensor.columns for name in tensor.names]
    if any(arrays[name].dtype.kind != "f" for name in with_scores):
        raise FormatError(_QUANTISED)
    if not all(is_whole(ids) for ids in (candidates.class_ids, candidates.owners) if ids is not None):
        raise FormatError("the class ids are not whole numbers, so score and class may be swapped")


def _image_count(candidates: Candidates, batch: int | None) -> int:
    count = len(candidates.scores)
    if candidates.owners is not None:
        last_image = np.nan_to_num(candidates.owners).max(initial=0).clip(0, _LARGEST_BATCH - 1)
        count = max(batch or 1, int(last_image) + 1)
    if batch not in (None, count) or not count:
        raise FormatError(f"it holds a batch of {count}, but is joined to {batch or 1} of the images")
    return count


def _checked_gpu(settings: Settings) -> Gpu | None:
    index = first_plan(settings, settings.devices[0]).post_device.gpu
    if index is None:
        return None
    from detpost.detector.cuda.selftest import open_checked

    try:
        return open_checked(index)
    except DeviceError as error:
        if settings.post != AUTO:
            raise
        log.warning("post-processing on the CPU: %s", error)
        return None
