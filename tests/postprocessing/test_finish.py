import numpy as np
import pytest

from detpost.core.candidates import Kept, Selection
from detpost.core.placement import Placement
from detpost.errors import ImageError
from detpost.postprocessing.finish import Finisher

# A 128x64 image in a 64x64 input: rows 16 to 48 hold it.
LETTERBOX = Placement((128, 64), (64, 64), (64, 32), (0, 16))


def finish(*rows, labelled=False, top_k=2, coding="xyxy"):
    """Each row is a box, a class id and a score."""
    class_ids, scores = np.full((len(rows), top_k), -1, np.int32), np.zeros((len(rows), top_k), np.float32)
    boxes, class_ids[:, 0], scores[:, 0] = zip(*rows, strict=True)
    kept = Kept(np.array(boxes, np.float32), class_ids, scores, False, 0)
    return Finisher(labelled, {}, "input", Selection(conf=0.25, floor=0.125, top_k=top_k), coding)(kept, LETTERBOX)


@pytest.mark.parametrize("box", [(8, 2, 24, 14), (8, 2, 24, 16), (8, 48, 24, 60), (64, 20, 70, 30), (8, 20, 8, 30)])
def test_a_box_with_no_area_in_the_image_is_dropped(box):
    assert finish((box, 0, 0.9), ((8, 20, 24, 40), 1, 0.8)).class_ids.tolist() == [1]


def test_a_box_partly_in_the_padding_is_clipped():
    assert finish(((8, 2, 24, 17), 0, 0.9)).boxes.tolist() == [[16, 0, 48, 2]]


@pytest.mark.parametrize("box", [(30, 20, 20, 40), (130, 20, 140, 40), (-90, 20, -70, 40)])
def test_an_impossible_box_fails_the_image_only_if_it_is_confident(box):
    assert isinstance(finish((box, 0, 0.26)), ImageError)
    assert len(finish((box, 0, 0.25))) == 0


def test_a_negative_size_from_a_linear_head_costs_only_its_own_box():
    found = finish(((30, 40, 20, 20), 0, 0.9), ((8, 20, 24, 40), 1, 0.8), coding="offset")
    assert found.class_ids.tolist() == [1]


def test_a_score_may_overshoot_one_only_a_little():
    assert len(finish(((8, 20, 24, 40), 0, 1.005))) == 1
    assert "a score of 1.02" in str(finish(((8, 20, 24, 40), 0, 1.02)))


@pytest.mark.parametrize(
    ("repeats", "top_k", "also"),
    [
        ([(2, 0.5)], 2, [2]),
        ([(2, 0.25)], 2, []),  # not above conf
        ([(1, 0.5)], 3, []),  # the same class again
        ([(2, 0.5), (3, 0.4)], 2, [2]),
        ([(2, 0.5), (3, 0.4)], 3, [2, 3]),
    ],
)
def test_a_repeated_box_becomes_further_labels(repeats, top_k, also):
    found = finish(*(((8, 20, 24, 40), *label) for label in [(1, 0.9), *repeats]), labelled=True, top_k=top_k)
    assert (len(found), [class_id for class_id, _ in found.also(0)]) == (1, also)
