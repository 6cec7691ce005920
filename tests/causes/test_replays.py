"""Each replayed row of `CAUSES` makes the boxes of a script that has its mistake. Searching for all would be slow."""

import cv2
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import detpost
from detpost.causes.replay.canvases import feeding_of
from detpost.causes.replay.hypothesis import Hypothesis, RawRows
from detpost.causes.replay.replayer import Replayer
from detpost.causes.table import causes_between
from detpost.core.candidates import Selection
from detpost.detector.runner import InferenceBudget
from tests.causes.test_mistakes import SIDE, area, iou, shared
from tests.causes.test_port import seeing_model

BLOCKS = np.random.default_rng(1).integers(0, 256, (6, 6, 3), np.uint8)
IMAGE = cv2.resize(BLOCKS, (320, 200), interpolation=cv2.INTER_CUBIC)
STRETCHED = cv2.resize(IMAGE, (SIDE, SIDE))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("replays") / "m.onnx")


@pytest.fixture(scope="module")
def replaying(model):
    """A replayer, and a hypothesis that stretches and makes no mistake."""
    with detpost.Detector(model, resize="stretch", device="cpu") as detector:
        selection = Selection(top_k=1)
        replayer = Replayer(detector, detector.card, selection, lambda _: IMAGE, InferenceBudget())
        yield replayer, Hypothesis(detector.card.input, selection, {"nms": True})


@pytest.fixture(scope="module")
def script(model):
    """Return the scores that a script keeps. Its rows are [left, top, right, bottom, class, score]."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def run(fed=STRETCHED, overlap=iou, key=lambda row: -row[5], every_class=False, loop=greedy, only=range(3)):
        output = session.run(None, {"images": cv2.dnn.blobFromImage(fed, 1 / 255, swapRB=True)})[0][0].T.tolist()
        rows = [
            [*np.multiply([x - w / 2, y - h / 2, x + w / 2, y + h / 2], [320, 200] * 2) / SIDE, class_id, score]
            for x, y, w, h, *scores in output
            for class_id, score in enumerate(scores)
            if score > 0.25 and (every_class or score == max(scores)) and class_id in only
        ]
        kept = loop(sorted(rows, key=key), lambda a, b: a[4] == b[4] and overlap(a, b) > 0.45)
        return sorted(row[5] for row in kept)

    return run


def greedy(rows, suppresses):
    kept = []
    for row in rows:
        if not any(suppresses(other, row) for other in kept):
            kept.append(row)
    return kept


def chained(rows, suppresses):
    return [row for place, row in enumerate(rows) if not any(suppresses(other, row) for other in rows[:place])]


def removing_from_its_own_list(rows, suppresses):
    kept = []
    while rows:
        kept.append(rows.pop(0))
        for row in rows:
            if suppresses(kept[-1], row):
                rows.remove(row)
    return kept


def iou_of(numbers):
    return lambda a, b: iou(numbers(*a[:4]), numbers(*b[:4]))


def over_weaker(a, b):
    return shared(a, b) / area(b)


@pytest.mark.parametrize(
    ("settings", "mistake", "words"),
    [
        ({"over_weaker": True}, {"overlap": over_weaker}, "weaker box's area"),
        ({"over_stronger": True}, {"overlap": lambda a, b: shared(a, b) / area(a)}, "stronger box's area"),
        ({"by_bottom_edge": True}, {"overlap": over_weaker, "key": lambda row: -row[3]}, "bottom edge"),
        ({"chained": True}, {"loop": chained}, "has dropped suppress"),
        (
            {"skipping": True, "iou": 0.045},
            {"loop": removing_from_its_own_list, "overlap": lambda a, b: 10 * iou(a, b)},
            "skips the next box",
        ),
        ({"best_of_class": True}, {"overlap": lambda a, b: 1}, "best box of each class"),
        (
            {"plus_one": True},
            {"overlap": iou_of(lambda x, y, right, bottom: (x / 320, y / 200, right / 320 + 1, bottom / 200 + 1))},
            "adds 1",
        ),
        (
            {"sizes_for_corners": True},
            {"overlap": iou_of(lambda x, y, right, bottom: (x, y, right - x, bottom - y))},
            "wants corners",
        ),
        (
            {"nms_boxes": "corners"},
            {"overlap": iou_of(lambda x, y, right, bottom: (x, y, x + right, y + bottom))},
            "hands corners",
        ),
        ({"iou": 1.0}, {"overlap": lambda a, b: 0}, "runs no NMS"),
        ({"multi_label": True, "top_k": 3}, {"every_class": True}, "every class of a box"),
        ({"classes": (1,)}, {"only": [1]}, "only the class ids 1"),
        (
            {"resampler": "Lanczos"},
            {"fed": np.asarray(Image.fromarray(IMAGE).resize((SIDE, SIDE), Image.Resampling.LANCZOS))},
            "Lanczos",
        ),
    ],
)
def test_a_replay_keeps_the_boxes_that_the_script_keeps(replaying, script, settings, mistake, words):
    def scores_of(hypothesis):
        scores = replayer.detections(0, hypothesis).top_scores
        return sorted(scores[scores > 0.25])

    replayer, correct = replaying
    wrong = correct.changed(**settings)
    key = next(iter(settings))
    correct = wrong.changed(**{key: correct.get(key)})
    assert scores_of(correct) != pytest.approx(script(**mistake), abs=1e-3)
    assert scores_of(wrong) == pytest.approx(script(**mistake), abs=1e-3)
    (cause,) = causes_between(wrong, correct)
    assert words in cause.describe(wrong, correct)[0]


def test_boxes_that_are_cut_to_the_input_s_pixels(replaying):
    replayer, correct = replaying
    scale = np.array([320, 200] * 2) / SIDE
    exact, cut = (replayer.detections(0, correct.changed(whole_input_pixels=is_cut)).boxes for is_cut in (None, True))
    assert cut == pytest.approx(np.trunc(exact / scale + 1e-4) * scale, abs=0.01) and (cut != exact).any()


def test_an_nms_that_the_model_does_not_need(replaying):
    replayer, with_nms = replaying
    without = with_nms.changed(nms=False)
    assert len(replayer.detections(0, with_nms)) < len(replayer.detections(0, without))
    (cause,) = causes_between(with_nms, without)
    assert "needs none" in cause.describe(with_nms, without)[0]


@pytest.mark.parametrize(
    ("settings", "scores"),
    [
        ({"scoring": "class"}, [0.8, 0.9]),
        ({"scoring": "objectness"}, [0.9, 0.4]),
        ({"objectness_threshold": 0.5}, [0.72, 0]),
    ],
)
def test_mistakes_with_the_objectness(replaying, settings, scores):
    correct = replaying[1]
    wrong, objectness = correct.changed(**settings), np.array([[0.9], [0.4]])
    rows = RawRows(np.zeros((2, 4)), objectness * [[0.8], [0.9]], None, objectness, None, None)
    (cause,) = causes_between(wrong, correct)
    assert cause.edit(rows, wrong).scores.ravel() == pytest.approx(scores)


@pytest.mark.parametrize(
    ("settings", "image_wh", "resized_wh"),
    [
        ({"size": "32x32"}, (200, 100), (32, 16)),
        ({"never_enlarges": True}, (40, 20), (40, 20)),
        ({"rounding": "floor"}, (200, 115), (64, 36)),
        ({"loses_a_pixel": True}, (98, 49), (63, 31)),
        ({"pads_first": True}, (200, 100), (64, 64)),
    ],
)
def test_other_ways_of_fitting_the_image_in(replaying, settings, image_wh, resized_wh):
    correct = replaying[1].changed(resize="letterbox", place="top-left", rounding="round")
    other = correct.changed(**settings)
    assert len(causes_between(other, correct)) == 1
    assert feeding_of(other, image_wh).fed.resized_wh == resized_wh != feeding_of(correct, image_wh).fed.resized_wh
