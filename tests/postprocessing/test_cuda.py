from dataclasses import replace

import numpy as np
import pytest

from detpost.core.candidates import Candidates, Selection
from detpost.errors import ModelError
from detpost.gpu.views import ELEMENT_TYPES
from detpost.postprocessing.cuda.select import CudaSelector
from detpost.postprocessing.cuda.structs import lanes_per_row
from tests import reference
from tests.cases import random_case
from tests.emulator.crowds import crowd
from tests.emulator.transfer import on_device


def check(gpu, candidates, selection, selector=None):
    kept = (selector or CudaSelector(gpu)).select(on_device(gpu, candidates), selection)
    reference.assert_same(kept, reference.select(candidates, selection))
    return kept


@pytest.mark.parametrize("first", range(0, 240, 40))
def test_random_cases_through_one_selector(gpu, first):
    selector = CudaSelector(gpu)
    for seed in range(first, first + 40):
        print("seed", seed)
        check(gpu, *random_case(seed), selector)


@pytest.mark.parametrize("rows", [0, 1, 31, 32, 33, 63, 64, 65, 129, 1023, 1024, 1025, 3000])
@pytest.mark.parametrize("tied", [False, True])
def test_every_row_is_visited_in_order(gpu, rows, tied):
    (kept,) = check(gpu, replace(crowd(rows, tied=tied), nms=False), Selection(max_det=10**12))
    assert len(kept.boxes) == rows


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_suppression_carries_across_rounds(gpu, multi_label, dtype):
    candidates = crowd(800 if multi_label else 2500, batch=2, dtype=dtype)
    kept = check(gpu, candidates, Selection(iou=0.3, multi_label=multi_label))
    assert all(10 < len(one.boxes) < 300 for one in kept)


@pytest.mark.parametrize("max_det", [1, 31, 32, 33, 64, 65, 1024, 1099, 1100])
def test_the_cap_is_exact_and_reported(gpu, max_det):
    (kept,) = check(gpu, replace(crowd(1100, tied=True), nms=False), Selection(max_det=max_det))
    assert (len(kept.boxes), kept.capped) == (max_det, max_det < 1100)


def test_a_suppressed_box_suppresses_nothing(gpu):
    left = np.arange(2100, dtype=np.float32)
    boxes = np.stack([left, 0 * left, left + 4, 0 * left + 4], axis=1)[None]
    candidates = Candidates(boxes, np.ones((1, 2100, 1), np.float32), coding="xyxy")
    # Each box overlaps the next two, so chains cross every tile, and more are kept than shared memory holds.
    (kept,) = CudaSelector(gpu).select(on_device(gpu, candidates), Selection(iou=0.3, max_det=1000))
    assert kept.boxes[:, 0].tolist() == list(range(0, 2100, 3))


def test_logits_that_round_to_one_score_tie(gpu):
    logits = np.float32([[[-3, 20, 30, 25]]])
    (kept,) = check(gpu, Candidates(np.ones((1, 1, 4)), logits, activation="sigmoid"), Selection())
    assert kept.class_ids.tolist() == [[1, 2, 3, -1, -1]]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_a_whole_warp_shares_a_long_row(gpu, activation, multi_label):
    rng = np.random.default_rng(0)
    logits = rng.normal(-12, 4, (2, 20, 1203)).astype(np.float32)
    logits[1, 3, 1000] = np.nan
    candidates = Candidates(rng.random((2, 20, 4)), logits, activation=activation, background=1202)
    kept = check(gpu, candidates, Selection(conf=0.05, floor=0.02, top_k=40, multi_label=multi_label))
    assert [one.invalid for one in kept] == [0, 1]
    assert (kept[0].class_ids[:, 1] >= 0).any()


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_side_outputs_may_have_any_type(gpu, dtype):
    low = -100 if dtype.kind != "u" else 140
    candidates = Candidates(
        boxes=(low + np.arange(48).reshape(2, 6, 4)).astype(dtype),
        scores=np.ones((2, 6, 1), np.float32),
        class_ids=np.arange(12).reshape(2, 6).astype(dtype),
        counts=np.array([6, 4], dtype),
        coding="xyxy",
    )
    owners = np.array([[0, 1, 0, 1, 0, 1]], dtype)
    kept = CudaSelector(gpu).select(on_device(gpu, replace(candidates, owners=owners)), Selection())
    reference.assert_same(kept, reference.select(replace(candidates, owners=owners.repeat(2, 0)), Selection()))
    assert [one.class_ids[:, 0].tolist() for one in kept] == [[0, 2, 4], [7, 9]]


def test_new_values_in_the_same_buffers_leave_earlier_results_alone(gpu):
    one, other, selector = crowd(90), crowd(90, tied=True), CudaSelector(gpu)
    placed = on_device(gpu, one)
    first = selector.select(placed, Selection())
    gpu.upload(placed.scores, other.scores)
    reference.assert_same(selector.select(placed, Selection()), reference.select(other, Selection()))
    reference.assert_same(first, reference.select(one, Selection()))
    reference.assert_same(selector.select(placed, Selection(classes=())), reference.select(one, Selection(classes=())))


def test_an_interrupted_batch_does_not_spoil_the_next(gpu, monkeypatch):
    selector, placed, launch = CudaSelector(gpu), on_device(gpu, crowd(70)), gpu.launch
    expected = selector.select(placed, Selection())

    def interrupted(*arguments):
        launch(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpu, "launch", interrupted)
        selector.select(placed, Selection())
    reference.assert_same(selector.select(placed, Selection()), expected)


@pytest.mark.emulated
def test_a_warm_batch_costs_two_launches_one_copy_and_one_wait(emulator):
    selector, placed = CudaSelector(emulator), on_device(emulator, crowd(100, batch=3))
    selector.select(placed, Selection())
    emulator.calls.clear()
    selector.select(replace(placed, scores=placed.scores[:]), Selection())
    assert emulator.calls == {"launch": 2, "download": 1, "wait": 1}
    selector.select(replace(placed, boxes=placed.boxes[:2, :50], scores=placed.scores[:2, :50]), Selection())
    assert emulator.calls["allocate"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": np.ones((1, 4, 4))}, r"expected boxes of shape \(1, 5, 4\), found \(1, 4, 4\)"),
        ({"objectness": np.ones((1, 5), np.float16)}, "found float16 and float32"),
        ({"coding": "prior"}, "needs priors"),
        ({"coding": "rotated"}, "need angles"),
    ],
)
def test_arrays_that_do_not_match_are_refused(gpu, change, message):
    with pytest.raises(ModelError, match=message):
        CudaSelector(gpu).select(on_device(gpu, replace(crowd(5), **change)), Selection())


def test_threads_per_row_follow_the_layout():
    assert lanes_per_row(80, 4, 4 * 8400) == 1
    assert lanes_per_row(80, 4 * 85, 4) == 8
    assert lanes_per_row(1203, 4 * 1203, 4) == 32
    assert lanes_per_row(1, 4 * 6, 4) == 1


def test_without_workspace_the_result_is_the_same_and_it_is_said_once(gpu, monkeypatch, caplog):
    def full(*arguments):
        raise MemoryError

    cases = [random_case(seed) for seed in range(60)]
    placed = [on_device(gpu, candidates) for candidates, _ in cases]
    expected = [CudaSelector(gpu).select(one, case[1]) for one, case in zip(placed, cases, strict=True)]
    monkeypatch.setattr(gpu, "empty", full)
    selector = CudaSelector(gpu)
    for one, (_, selection), kept in zip(placed, cases, expected, strict=True):
        reference.assert_same(selector.select(one, selection), kept)
    (message,) = caplog.messages
    assert "MiB of kernel workspace, available" in message


@pytest.mark.parametrize("classes", [2**16, 2**16 + 1])
def test_the_last_class_survives_either_index_width(gpu, classes):
    scores = np.zeros((1, 1, classes), np.float32)
    scores[0, 0, -1] = 0.9
    (kept,) = CudaSelector(gpu).select(on_device(gpu, Candidates(np.ones((1, 1, 4)), scores)), Selection())
    assert kept.class_ids[0, 0] == classes - 1
