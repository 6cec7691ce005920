import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detpost.core.candidates import Candidates, Selection
from detpost.ops import cpu_nms
from detpost.postprocessing.cpu import few, thinning
from detpost.postprocessing.cpu.select import select_on_cpu
from tests import reference
from tests.cases import random_case


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_agrees_with_the_reference(seed):
    candidates, selection = random_case(seed)
    before = candidates.scores.copy(), candidates.boxes.copy()
    reference.assert_same(select_on_cpu(candidates, selection), reference.select(candidates, selection))
    np.testing.assert_array_equal(candidates.scores, before[0])
    np.testing.assert_array_equal(candidates.boxes, before[1])


@pytest.mark.parametrize("seed", range(25))
def test_a_call_per_class_gives_the_same_answer(seed, monkeypatch):
    monkeypatch.setattr(few, "MOST_LABELS", -1)
    monkeypatch.setattr(cpu_nms, "_MOST_CELLS", -1)
    candidates, selection = random_case(seed, rows=200)
    candidates = replace(candidates, nms=True)
    reference.assert_same(select_on_cpu(candidates, selection), reference.select(candidates, selection))


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_a_thinned_table_gives_the_same_answer(first, monkeypatch):
    monkeypatch.setattr(thinning, "MOST_LABELS", 0)
    monkeypatch.setattr("detpost.postprocessing.cpu.scores._BLOCK_CELLS", 500)
    for seed in range(first, first + 100):
        candidates, selection = random_case(seed)
        selection = replace(selection, multi_label=seed % 3 > 0 and candidates.scores.size < 2500)
        reference.assert_same(select_on_cpu(candidates, selection), reference.select(candidates, selection))


@pytest.mark.parametrize("activation", ["none", "sigmoid", "softmax"])
@pytest.mark.parametrize("multi_label", [False, True])
def test_conf_zero_with_many_classes_takes_little_more_memory_than_the_scores(multi_label, activation):
    rng = np.random.default_rng(0)
    boxes = np.concatenate([rng.uniform(0, 640, (1, 3000, 2)), np.full((1, 3000, 2), 20)], axis=2)
    candidates = Candidates(boxes, rng.random((1, 1203, 3000), np.float32).transpose(0, 2, 1), activation=activation)
    tracemalloc.start()
    try:
        (kept,) = select_on_cpu(candidates, Selection(0, 0, multi_label=multi_label))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(kept.boxes), kept.capped) == (300, True)
    assert peak < 2.5 * candidates.scores.nbytes


def one_image(boxes, scores, **how):
    return Candidates(np.float32([boxes]), np.float32([scores]), coding="xyxy", **how)


def test_a_score_at_the_threshold_fails_and_an_overlap_at_the_threshold_survives():
    candidates = one_image([[0, 0, 4, 4], [0, 0, 4, 2], [9, 9, 12, 12]], [[0.9], [0.8], [0.3]])
    (kept,) = select_on_cpu(candidates, Selection(conf=0.3, floor=0.3, iou=0.5))
    assert kept.boxes.tolist() == [[0, 0, 4, 4], [0, 0, 4, 2]]


def test_a_suppressed_box_suppresses_nothing():
    chain = [[step * 3, 0, step * 3 + 10, 10] for step in range(5)]
    (kept,) = select_on_cpu(one_image(chain, [[1.0]] * 5), Selection())
    assert kept.boxes[:, 0].tolist() == [0, 6, 12]


def test_nan_is_skipped_and_counted():
    (kept,) = select_on_cpu(one_image([[0, 0, 4, 4]] * 2, [[np.nan, 0.5, 0.5], [np.nan] * 3]), Selection())
    assert (kept.class_ids[0, :3].tolist(), kept.invalid) == ([1, 2, -1], 2)


def test_thirty_thousand_copies_of_a_box_leave_the_first():
    scores = np.full((30_000, 1), 0.5)
    (kept,) = select_on_cpu(one_image(np.tile([0, 0, 9, 9], (30_000, 1)), scores), Selection())
    assert (len(kept.boxes), kept.capped) == (1, False)


@pytest.mark.parametrize(("score", "capped"), [(0.5, False), (0.51, True)])
def test_only_a_box_above_conf_is_lost_to_the_cap(score, capped):
    boxes = np.array([[0, 0, 9, 9], [20, 0, 29, 9]], np.float32)
    kept = few.select_few(boxes, [(-0.9, 0, 0), (-score, 1, 0)], Selection(0.5, 0.1, max_det=1), nms=True)
    assert kept.capped == capped
