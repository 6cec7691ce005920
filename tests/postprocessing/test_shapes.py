import tracemalloc

import cv2
import numpy as np
import pytest

from detpost.core.candidates import Candidates, Selection
from detpost.core.placement import Placement
from detpost.detector.cuda import selftest
from detpost.errors import KernelError
from detpost.postprocessing.cpu.rotated import suppress_rotated
from detpost.postprocessing.cpu.select import select_on_cpu
from detpost.postprocessing.cuda import masks
from detpost.postprocessing.cuda.select import CudaSelector
from detpost.postprocessing.shapes import with_shapes
from detpost.shapes.rotated import corners_of, rotated_iou
from tests.emulator.transfer import on_device
from tests.shaped import PLACEMENTS, shaped_case


def on_cpu(candidates, selection, placements=PLACEMENTS):
    return with_shapes(candidates, select_on_cpu(candidates, selection), placements, "input")


def clipped_overlap(a, b):
    shared = cv2.intersectConvexConvex(a, b)[0]
    return shared / (cv2.contourArea(a) + cv2.contourArea(b) - shared)


def random_corners(count):
    values = np.random.default_rng(0).uniform(3, 40, (count, 5)).astype(np.float32)
    return corners_of(values[:, :4] * np.float32([3, 3, 1, 1]), values[:, 4])


def test_the_width_runs_clockwise_along_any_angle():
    angles = np.linspace(-50, 50, 1001)
    corners = corners_of(np.tile([0.0, 0, 2, 0], (1001, 1)), angles)
    assert corners[:, 1] == pytest.approx(np.stack([np.cos(angles), np.sin(angles)], axis=1), abs=1e-12)


def test_the_overlap_of_rotated_boxes_is_that_of_clipping_them():
    a, b = np.split(random_corners(2000), 2)
    wanted = np.array(list(map(clipped_overlap, a, b)))
    assert (wanted > 0).sum() > 50 and rotated_iou(a, b) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("other", "wanted"),
    [((0, 0, 4, 2, 0), 1), ((0, 0, 2, 4, np.pi / 2), 1), ((4, 0, 4, 2, 0), 0), ((2, 0, 4, 2, 0), 1 / 3), ((0,) * 5, 0)],
)
def test_edges_may_coincide(other, wanted):
    boxes = np.array([(0, 0, 4, 2, 0), other], np.float32)
    corners = corners_of(boxes[:, :4], boxes[:, 4])
    assert rotated_iou(corners, corners[::-1]) == pytest.approx([wanted] * 2, abs=1e-6)


def test_rotated_nms_is_greedy_across_blocks():
    corners, wanted = random_corners(600), []
    groups = np.arange(600) % 2
    for row, box in enumerate(corners):
        if all(groups[kept] != groups[row] or clipped_overlap(corners[kept], box) <= 0.2 for kept in wanted):
            wanted.append(row)
    assert suppress_rotated(corners, 0.2, groups, 1000).tolist() == wanted and wanted[-1] > 512


def test_ships_side_by_side_at_a_slant_both_survive():
    boxes = np.array([[[30, 30, 40, 4], [33, 27, 40, 4], [30, 30, 38, 4]]], np.float32)
    scores, angles = np.float32([[[0.9], [0.8], [0.7]]]), np.full((1, 3, 1), np.pi / 4, np.float32)
    (kept,) = select_on_cpu(Candidates(boxes, scores, coding="rotated", extras=angles), Selection())
    assert kept.rows.tolist() == [0, 1]


@pytest.mark.parametrize("seed", [0, 2])
def test_a_mask_is_the_interpolated_prototypes_within_the_box(seed):
    candidates, selection = shaped_case("masks", seed, rows=30)
    for image, (kept, place) in enumerate(zip(on_cpu(candidates, selection), PLACEMENTS, strict=True)):
        x, y = np.meshgrid(*map(np.arange, place.image_wh))
        at = [
            ((axis + 0.5) * scale + offset) * cells / 64 - 0.5
            for axis, scale, offset, cells in zip((x, y), place.scale_xy, place.offset_xy, (12, 16), strict=True)
        ]
        weights = [
            np.maximum(0, 1 - np.abs(p.clip(0, n - 1)[..., None] - np.arange(n)))
            for p, n in zip(at, (12, 16), strict=True)
        ]
        for row, box, mask in zip(kept.rows, place.to_image(kept.boxes, "input"), kept.shapes["masks"], strict=True):
            logits = np.tensordot(candidates.extras[image, row], candidates.prototypes[image], 1)
            inside = (x >= box[0]) & (x < box[2]) & (y >= box[1]) & (y < box[3])
            assert np.array_equal(mask, inside & (((weights[1] @ logits) * weights[0]).sum(axis=2) > 0))


def test_memory_does_not_follow_the_images_size():
    candidates, _ = shaped_case("masks", 0)
    tracemalloc.start()
    (kept,) = on_cpu(candidates, Selection(1e-9, 1e-9, iou=1), [Placement((6000, 4000), (64, 64), (64, 43), (0, 10))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(kept.shapes["masks"]) == 300 and peak < 6000 * 4000 * 2


@pytest.mark.parametrize("kind", ["masks", "keypoints", "rotated"])
def test_the_kernels_give_what_the_cpu_gives(gpu, kind, monkeypatch):
    monkeypatch.setattr(masks, "_CELLS_AT_ONCE", 3000)
    monkeypatch.setattr(masks, "_EDGES_A_COLUMN", 0)
    selector, tracer = CudaSelector(gpu), masks.CudaTracer(gpu)
    for seed in range(8):
        candidates, selection = shaped_case(kind, seed, rows=150)
        there = on_device(gpu, candidates)
        found = with_shapes(there, selector.select(there, selection), PLACEMENTS, "input", tracer)
        for ours, theirs in zip(found, on_cpu(candidates, selection), strict=True):
            np.testing.assert_equal(selftest._flat(ours), selftest._flat(theirs))


def test_the_self_test_notices_a_wrong_mask(gpu, monkeypatch):
    selftest.check_shapes(gpu)
    trace = masks.CudaTracer.__call__
    monkeypatch.setattr(masks.CudaTracer, "__call__", lambda *given: [edges // 2 for edges in trace(*given)])
    with pytest.raises(KernelError, match="float32 masks"):
        selftest.check_shapes(gpu)
