"""Each step of the search for a reading, on a simulated detector that finds coloured rectangles in its input."""

from functools import cache, partial

import numpy as np
import pytest

from detpost.detector.probe import strongest_rows
from detpost.errors import ModelError
from detpost.graph.origins import Origins, ValueForm
from detpost.model import catalog
from detpost.model.card import Output, Tensor
from detpost.model.identify.class_names import usual_names
from detpost.model.identify.evidence import Clues, Verdict
from detpost.model.identify.experiment import Experiment, Sample, Trial
from detpost.model.identify.identify import identify
from detpost.model.identify.plausible import Findings, examine
from detpost.model.identify.prior_sizes import SizeFit
from detpost.model.identify.proposals import Proposal
from detpost.model.identify.readings import Reading
from detpost.model.identify.scored_boxes import ScoredBoxes
from detpost.model.identify.views import ProbeImage, View
from detpost.model.layouts import read_candidates
from detpost.model.sources import FLAGS, Layer
from tests.model.heads import centred, logit

# One for each colour channel. In a 320x320 input, each is about 85 pixels wide.
OBJECTS = (("person", (10, 20, 170, 300)), ("cat", (290, 15, 450, 135)), ("cup", (280, 190, 440, 340)))
COCO_IDS = (0, 15, 41)
STRIDES = (8, 16, 32)
YOLOV5_ANCHORS = (((10, 13), (16, 30), (33, 23)), ((30, 61), (62, 45), (59, 119)), ((116, 90), (156, 198), (373, 326)))
YOLOV7_ANCHORS = (((12, 16), (19, 36), (40, 28)), ((36, 75), (76, 55), (72, 146)), ((142, 110), (192, 243), (459, 401)))


def probe_image(known_objects):
    pixels = np.full((360, 480, 3), 60, np.uint8)
    for channel, (_, (left, top, right, bottom)) in enumerate(OBJECTS):
        pixels[top:bottom, left:right, channel] = 255
    return ProbeImage("rectangles", pixels, OBJECTS if known_objects else ())


def find_rectangles(pixels):
    """Return the centre and size of each."""
    places = [np.argwhere(pixels[..., channel] > 160)[:, ::-1] for channel in range(3)]
    corners = [[*xy.min(axis=0), *xy.max(axis=0) + 1] if len(xy) else [np.nan] * 4 for xy in places]
    return centred(np.array(corners, float))


def identified(head, size=320, sees=lambda spec: True, spread=None, known_objects=True, **card):
    """Identify a model whose `head` turns the rectangles into outputs, in the value ranges that it `sees`."""

    @cache
    def run_once(view, is_seen):
        outputs = head(find_rectangles(view.render())[: 3 if is_seen else 0])
        return Sample({f"out{i}": array.astype("float32") for i, array in enumerate(outputs)}, view.size_wh, 1)

    def run(view, spec):
        if view.size_wh[0] % 32:
            raise ModelError("the sides must be multiples of 32")
        return run_once(view, sees(spec))

    image = probe_image(known_objects)
    experiment = Experiment(run, strongest_rows, lambda view, spec: Origins(spread=spread))
    layers = [Layer({"input": {"size": size}} | card, "the card")]
    return identify(Clues(), layers, experiment, lambda: iter([image]))


def yolov8(change=lambda box, repeat: box, score=0.9, class_ids=COCO_IDS):
    """Return a head with four candidates for each object."""

    def head(boxes):
        rows = np.zeros((2100, 84))
        for index, box in enumerate(boxes):
            for repeat in range(4):
                rows[4 * index + repeat, :4] = change(box, repeat)
                rows[4 * index + repeat, 4 + class_ids[index]] = score * (1 - 0.03 * repeat)
        return [rows.T[None]]

    return head


def moved_right(pixels):
    return lambda box, repeat: box + np.array([pixels, 0, 0, 0])


def test_a_correct_model_is_confirmed():
    identity = identified(yolov8())
    assert (identity.card.layout, identity.status) == ("yolov8", "passed")
    assert identity.names[15] == "cat"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (moved_right(25), "the boxes are elsewhere once rectangles is mirrored"),
        (lambda box, repeat: box * [1, 1, 0.5, 0.5] if repeat else box, "neighbouring candidates disagree"),
        (lambda box, repeat: box * [1, 1, 0.65, 0.65], "the boxes have the wrong size"),
        (lambda box, repeat: box[[0, 1, 3, 2]], "widths and heights are swapped"),
        (lambda box, repeat: box[[1, 0, 2, 3]], "only 0 of 3 boxes moved"),
        (lambda box, repeat: box * [1, 0.85, 1, 0.85] + [0, 20, 0, 0], "miss a move of rectangles by 15%"),
    ],
    ids=["mirror", "consensus", "known size", "squeeze", "move", "units"],
)
def test_each_check_refuses_the_fault_that_it_is_for(change, reason):
    with pytest.raises(ModelError, match=reason) as refusal:
        identified(yolov8(change))
    assert refusal.value.code == "failed-test"
    given = identified(yolov8(change), layout="yolov8")
    assert (given.status, [notice.code for notice in given.notices]) == ("failed", ["failed-test"])
    assert not given.doubtful  # or each start with this layout would repeat the whole experiment


@pytest.mark.parametrize(
    ("head", "status", "evidence"),
    [
        (yolov8(moved_right(7)), "passed", "3 of 3 boxes moved with rectangles, and fit 3 of its known objects"),
        (yolov8(moved_right(25), score=0.45), "assumed", "but other views agree only by"),
        (yolov8(score=0.05), "passed", "3 of 3 weak boxes moved with rectangles"),
    ],
    ids=["a mediocre mirror", "a bad mirror with low scores", "weak rows"],
)
def test_little_evidence_neither_confirms_nor_refuses(head, status, evidence):
    identity = identified(head)
    assert (identity.status, identity.doubtful) == (status, status == "assumed")
    assert evidence in identity.facts["test"].evidence


def test_loose_boxes_of_one_class_on_several_kinds_of_object_are_false_ones_and_refuse_no_model():
    identity = identified(yolov8(lambda box, repeat: box * [1, 1, 0.65, 0.65], class_ids=(5, 5, 5)))
    assert (identity.card.layout, identity.status) == ("yolov8", "passed")


def test_a_family_is_confirmed_by_a_reading_that_differs_by_half_a_pixel():
    def proposal(**keys):
        reading = Reading(catalog.family("nanodet"), Output(**keys), 0, 2100, 1)
        return Proposal(Verdict(reading, Findings(), {}, 0), {})

    assert proposal(pixel_offset=-0.5).reads_as(proposal())
    assert not proposal(cell_offset=0.5).reads_as(proposal())


def test_negative_scores_are_no_percentages():
    output = Output(tensors=(Tensor(name="out", axes="BNC", columns=("boxes", "scores")),), activation="percent")
    rows = np.float32([[[160, 160, 50, 50, -0.2], [60, 60, 20, 20, 0.8]]])
    findings = examine(read_candidates(output, {"out": rows}, (320, 320)), output, (320, 320))
    assert [notice.code for notice in findings.impossible] == ["score-range"]


def test_a_model_that_is_unsteady_on_some_objects_is_not_refused():
    identity = identified(
        yolov8(lambda box, repeat: box + np.array([30 * (box[3] < 100), 0, 0, 0])), known_objects=False
    )
    assert (identity.card.layout, identity.status) == ("yolov8", "assumed")


@pytest.mark.parametrize(("class_ids", "named"), [((0, 15, 7), True), ((0, 6, 7), False)])
def test_cocos_names_are_assumed_only_if_they_name_most_known_objects(class_ids, named):
    assert bool(identified(yolov8(class_ids=class_ids)).names) == named


@pytest.mark.parametrize(("cat_id", "cup_id", "named"), [(77, None, True), (77, 7, False)])
def test_one_misnamed_object_is_taken_for_a_mistake_of_the_model(cat_id, cup_id, named):
    reading = Reading(catalog.family("yolov8"), Output(), 0, 2100, 80)
    found = [("person", 0), ("cat", cat_id), *([("cup", cup_id)] if cup_id else [])]
    assert bool(usual_names(reading, found)[0]) == named


def as_list(rows):
    """Return a head with a row of corners, a score and a class id for some objects, given by their numbers."""

    def head(boxes):
        corners = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]
        return [np.array([[[*corners[index], 0.9, class_id] for index, class_id in rows.items()]])]

    return head


@pytest.mark.parametrize(("class_id", "named"), [(15, True), (0, False)])
def test_a_model_that_finds_only_the_cat_does_not_call_it_a_person(class_id, named):
    assert bool(identified(as_list({1: class_id}), layout="end2end").names) == named


@pytest.mark.parametrize("class_id", [0, 1])
def test_a_list_of_class_ids_is_not_named_after_coco_for_a_person_alone(class_id):
    reading = Reading(catalog.family("tf-ssd"), Output(), 0, 10, None)
    assert usual_names(reading, [("person", class_id)])[0] is None
    assert usual_names(reading, [("person", class_id), ("cat", 16 + class_id)])[0][class_id] == "person"


@pytest.mark.parametrize(("label", "named"), [("face", True), ("cup", False)])
def test_a_face_familys_model_finds_faces_only_if_it_finds_the_known_one(label, named):
    def run(view, spec):
        rows = np.zeros((1, 100, 6), np.float32)
        rows[..., 4] = 1
        rows[0, 0] = [*as_list({0: 0})(find_rectangles(view.render()))[0][0, 0, :4] / 320, 0.1, 0.9]
        return Sample({"scores": rows[..., 4:], "boxes": rows[..., :4]}, view.size_wh, 1)

    image = ProbeImage("rectangles", probe_image(False).pixels, ((label, OBJECTS[0][1]),))
    layers = [Layer({"layout": "ultraface", "input": {"size": 320}}, "the card")]
    identity = identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image]))
    assert identity.status == "passed" and ("face" in identity.names.values()) == named


@pytest.mark.parametrize(("expects_negatives", "mean"), [(False, 0), (True, 1)])
def test_the_first_layer_chooses_among_a_familys_value_ranges(expects_negatives, mean):
    def run(view, spec):
        row = as_list({0: 0})(find_rectangles(view.render()))[0][0, 0]
        return Sample({"out": np.float32([[[*row[[1, 0, 3, 2]] / 320, *[0.5] * 12, 0.9]]])}, view.size_wh, 1)

    experiment = Experiment(run, strongest_rows, lambda view, spec: Origins(expects_negatives=expects_negatives))
    image = probe_image(known_objects=False)
    layers = [Layer({"layout": "mediapipe-nms", "input": {"size": 320}}, "the card")]
    assert identify(Clues(), layers, experiment, lambda: iter([image])).card.input.mean == (mean,) * 3


@pytest.mark.parametrize(("weight", "mismatch"), [(3, 0), (25, 0.3)])
def test_an_anchor_that_barely_finds_the_object_does_not_discredit_the_set(weight, mismatch):
    fit = SizeFit(np.array([[0, 0], [0.6, 0.6], [np.nan, np.nan]]), np.array([100 - weight, weight, 0.0]), 0)
    assert fit.mismatch == pytest.approx(mismatch)


def test_a_refusal_drafts_no_coding_that_the_graph_rules_out():
    rows = np.float32([[[160, 160, 50, 50, 3, 255]] * 6300])  # the scores are bytes
    forms = np.broadcast_to(np.float32([ValueForm.DECODED] * 2 + [ValueForm.UNKNOWN] * 4), rows.shape)
    origins = Origins({"out": forms}, {"out": np.zeros_like(rows)})
    experiment = Experiment(
        lambda view, spec: Sample({"out": rows}, view.size_wh, 1), strongest_rows, lambda view, spec: origins
    )
    image = probe_image(known_objects=True)
    with pytest.raises(ModelError, match=r'(?s)outside 0\.\.1.*coding = "cxcywh"'):
        identify(Clues(), [Layer({"input": {"size": 320}}, "the card")], experiment, lambda: iter([image]))


def test_a_false_box_that_fills_the_input_does_not_refuse_a_model():
    def head(boxes):
        return yolov8()(np.array([[160, 160, 300 + boxes[0, 0] / 50, 300]]))

    assert identified(head, known_objects=False).status == "assumed"


def test_a_decoding_that_failed_does_not_come_back_in_a_family_whose_range_shows_nothing():
    """YOLOv5 and a decoded YOLOX have the same columns, but take 0..1 and 0..255."""

    def head(boxes):
        rows = np.tile(np.r_[160, 160, 30, 30, 0, 0.3, 0.1, 0.1], (2100, 1))
        rows[: len(boxes), :4] = boxes[:, [1, 0, 2, 3]]
        rows[: len(boxes), 4:6] = 0.9
        return [rows[None]]

    with pytest.raises(ModelError, match="0 of 3 boxes moved"):
        identified(head, sees=lambda spec: spec.divide == 255 and not any(spec.mean))


def test_strong_boxes_that_fail_are_not_passed_as_weak_ones_with_the_first_class_as_objectness():
    def head(boxes):
        (columns,) = yolov8(moved_right(25), class_ids=(0, 0, 0))(boxes)
        columns[0, 5] = 0.02
        return [columns[:, :8].transpose(0, 2, 1)]

    with pytest.raises(ModelError, match="mirrored"):
        identified(head)


def test_a_model_without_any_row_asks_for_images_of_its_objects():
    with pytest.raises(ModelError, match="pass images that show its objects"):
        identified(lambda boxes: [np.zeros((0, 4)), np.zeros((0, 2, 2, 2))])


def test_a_refusal_tells_of_the_failed_test_although_an_output_is_unread():
    def run(view, spec):
        boxes = np.float32([[20, 20, 90, 90], [120, 30, 200, 80], [40, 150, 110, 260]])
        arrays = {"boxes": boxes + (view.kind == "moved") * 0.1, "labels": np.ones(3, int), "scores": np.full(3, 0.9)}
        return Sample(arrays | {"masks": np.zeros((3, 1, 28, 28), np.float32)}, view.size_wh, 1)

    image = probe_image(known_objects=True)
    layers = [Layer({"input": {"size": 320}}, "the card")]
    with pytest.raises(ModelError, match="read as torchvision, only 0 of 3 boxes moved"):
        identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image]))


def test_a_model_that_finds_nothing_is_tried_in_other_value_ranges():
    identity = identified(yolov8(), sees=lambda spec: spec.divide == 127.5)
    assert (identity.card.input.divide, identity.card.input.mean, identity.status) == (127.5, (1, 1, 1), "passed")
    assert not identity.facts["input.divide"].known


def test_a_confirmation_in_another_range_keeps_the_usual_one_that_finds_as_much():
    heads = {True: yolov8(), False: yolov8(moved_right(7))}

    def run(view, spec):
        (output,) = heads[spec.divide == 127.5](find_rectangles(view.render()))
        return Sample({"out": output.astype("float32")}, view.size_wh, 1)

    image = probe_image(known_objects=False)
    layers = [Layer({"input": {"size": 320}}, "the card")]
    identity = identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image]))
    assert identity.card.input.divide == 255 and "other views agree" in identity.facts["test"].evidence


def test_more_boxes_in_another_listed_range_do_not_displace_the_usual_one():
    def run(view, spec):
        boxes = find_rectangles(view.render())[: 3 if spec.divide == 1 else 1]
        corners = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]
        return Sample({"out": np.float32([[[*box, 0.9, 0] for box in corners]])}, view.size_wh, 1)

    image = probe_image(known_objects=True)
    layers = [Layer({"layout": "end2end", "input": {"size": 320}}, "the card")]
    assert identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image])).card.input.divide == 255


@pytest.mark.parametrize(("spread", "divide"), [(1.0, 255), (0.004, 1)])
def test_without_confident_boxes_the_first_layer_decides_the_value_range(spread, divide):
    assert identified(yolov8(score=0.05), spread=spread).card.input.divide == divide


@pytest.mark.parametrize(("repeats", "nms"), [(1, False), (4, True)])
def test_a_short_list_gets_nms_only_if_its_boxes_repeat(repeats, nms):
    def head(boxes):
        rows = np.zeros((100, 6))
        for repeat in range(repeats):
            corners = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2] + repeat
            rows[3 * repeat : 3 * repeat + 3] = np.c_[corners, np.full(3, 0.9 - 0.03 * repeat), COCO_IDS]
        return [rows[None]]

    identity = identified(head)
    assert (identity.card.layout, identity.status, identity.card.output.nms) == ("end2end", "passed", nms)


def test_two_confirmed_readings_that_disagree_are_refused():
    with pytest.raises(ModelError, match=r"out0.*out1") as refusal:
        identified(lambda boxes: yolov8()(boxes) + yolov8(class_ids=(1, 2, 3))(boxes))
    assert refusal.value.code == "ambiguous-layout"


def raw_yolov5(anchors):
    """Return a head that encodes each object at every anchor that can reach its size."""

    def head(boxes):
        levels = [np.full((1, 3, 320 // stride, 320 // stride, 85), -3.0) for stride in STRIDES]
        for level, stride, sizes in zip(levels, STRIDES, anchors, strict=True):
            level[..., :4], level[..., 4] = 0, -12
            for box, class_id in zip(boxes, COCO_IDS, strict=True):
                if np.isnan(box).any():  # out of view
                    continue
                cell = (box[:2] // stride).astype(int)
                for anchor, size in enumerate(sizes):
                    if (box[2:] / size).max() < 3.9:
                        row = level[0, anchor, cell[1], cell[0]]
                        row[:4] = logit(np.r_[(box[:2] / stride - cell + 0.5) / 2, np.sqrt(box[2:] / size) / 2])
                        row[4] = row[5 + class_id] = 3
        return levels

    return head


@pytest.mark.parametrize("anchors", [YOLOV5_ANCHORS, YOLOV7_ANCHORS], ids=["yolov5", "yolov7"])
@pytest.mark.parametrize("known_objects", [True, False], ids=["probe", "photo"])
def test_the_anchors_that_fit_are_chosen(anchors, known_objects):
    identity = identified(raw_yolov5(anchors), known_objects=known_objects)
    assert (identity.card.layout, identity.status, identity.card.output.anchors) == ("yolov5-raw", "passed", anchors)
    assert not identity.facts["output.anchors"].known


def test_decoded_boxes_are_preferred_to_the_raw_maps_beside_them():
    def decoded(boxes):
        rows = np.zeros((6300, 85))
        rows[:3] = np.c_[boxes, np.full(3, 0.9), np.eye(80)[list(COCO_IDS)]]
        return [np.nan_to_num(rows)[None]]

    assert identified(lambda boxes: decoded(boxes) + raw_yolov5(YOLOV5_ANCHORS)(boxes)).card.layout == "yolov5"


def test_a_single_box_from_minus_one_to_one():
    def head(boxes):
        x, y, width, height = boxes[0] / 160
        return [np.array([[3, x - width / 2 - 1, y - height / 2 - 1, x + width / 2 - 1, y + height / 2 - 1]])]

    output = identified(head).card.output
    assert (output.coding, output.units, output.activation) == ("xyxy", "centred", "sigmoid")


def test_unusual_anchors_are_fitted_unless_they_are_given():
    anchors = np.array(YOLOV5_ANCHORS) * [[[1.5, 1.2]], [[0.7, 1.3]], [[1.1, 0.6]]]
    identity = identified(raw_yolov5(anchors))
    assert np.allclose(identity.card.output.anchors, anchors, rtol=0.06) and identity.measured == ("output.anchors",)
    assert not identity.facts["output.anchors"].known
    given = identified(raw_yolov5(anchors), output={"anchors": anchors.tolist()})
    assert (given.status, given.measured) == ("passed", ())


def test_an_anchor_that_finds_nothing_is_scaled_like_its_neighbours():
    fit = SizeFit(np.log([[np.nan] * 2, [2, 2], [np.nan] * 2, [8, 8]]), np.array([0, 1, 0, 1.0]), 0)
    assert fit.applied_to((((5, 5), (10, 10), (20, 20), (40, 40)),)) == (((10, 10), (20, 20), (80, 80), (320, 320)),)


@pytest.mark.parametrize(("height", "are_priors", "expected"), [(23, True, 20), (30, True, 30), (23, False, 23)])
def test_nearly_square_priors_get_their_smaller_side(height, are_priors, expected):
    fit = SizeFit(np.zeros((1, 2)), np.ones(1), 0)
    assert fit.applied_to((((20, height),),), are_priors) == (((20, expected),),)


def test_fitted_anchors_that_fail_on_other_views_are_refused(monkeypatch):
    anchors = np.array(YOLOV5_ANCHORS) * [[[1.5, 1.2]], [[0.7, 1.3]], [[1.1, 0.6]]]
    right = SizeFit.applied_to

    def a_fifth_too_large(fit, given, are_priors):
        return right(SizeFit(fit.ratios, fit.weights, (fit.scale or 0) + 0.22), given, are_priors)

    monkeypatch.setattr(SizeFit, "applied_to", a_fifth_too_large)
    with pytest.raises(ModelError, match="anchors are not in the file") as refusal:
        identified(raw_yolov5(anchors))
    assert 'anchors = [[["?", "?"], ["?", "?"], ["?", "?"]], [["?"' in str(refusal.value)  # so it fails unedited


def test_one_bad_view_does_not_refuse_a_correct_model():
    """The model loses its objects' positions in one mirrored view, as a real one may with a single weak box."""
    calls = []

    def head(boxes):
        calls.append(boxes.tobytes())
        distinct = list(dict.fromkeys(calls))
        is_first_mirror = distinct.index(calls[-1]) == 2
        return yolov8()(boxes + np.array([30, 0, 0, 0]) * is_first_mirror)

    assert identified(head, known_objects=False).status == "passed"


def test_a_near_miss_in_the_probes_mirror_leaves_the_decision_to_the_users_image():
    probe, own = probe_image(known_objects=True), probe_image(known_objects=False)

    def run(view, spec):
        head = yolov8(moved_right(0 if view.image is own else 10))
        return Sample({"out": head(find_rectangles(view.render()))[0].astype("float32")}, view.size_wh, 1)

    def identified_on(*images):
        layers = [Layer({"input": {"size": 320}}, "the card")]
        return identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter(images))

    with pytest.raises(ModelError, match="mirrored"):
        identified_on(probe)
    identity = identified_on(probe, own)
    assert (identity.card.layout, identity.status) == ("yolov8", "passed")


def with_trials(trials):
    reading = Reading(catalog.family("yolox"), Output(), 0, 2100, 1)
    return Proposal(Verdict(reading, Findings(), {}, 0), {}, trials={probe_image(False): each for each in trials})


@pytest.mark.parametrize(("boxes", "others", "status"), [(2, 2, "open"), (3, 2, "failed"), (2, 1, "failed")])
def test_other_images_outvote_a_failure_that_rests_on_a_box_or_two(boxes, others, status):
    objects = ScoredBoxes(np.zeros((boxes, 4)), np.full(boxes, 0.9), np.zeros(boxes, int))
    trials = [Trial("failed", high_scores=True, fit=0.5, objects=objects), *(Trial(fit=0.65) for _ in range(others))]
    assert with_trials(trials).trial.status == status


@pytest.mark.parametrize(("score", "status"), [(0.4, "passed"), (0.55, "failed")])
def test_faint_boxes_that_do_not_move_yield_to_weak_rows_that_do(score, status):
    objects = ScoredBoxes(np.zeros((5, 4)), np.full(5, score), np.zeros(5, int))
    assert with_trials([Trial("failed", objects=objects), Trial("passed")]).trial.status == status


def test_a_size_that_the_graph_cannot_take_is_rounded_up():
    identity = identified(yolov8(), size=300)
    assert (identity.card.input.size_wh, [notice.code for notice in identity.notices]) == ((320, 320), ["size-rounded"])


@pytest.mark.parametrize(("lowest", "doubted"), [(0.001, True), (-6, False)])
def test_a_sigmoid_on_probabilities_is_doubted(lowest, doubted):
    rows = np.tile(np.float32([50, 50, 20, 20, lowest, lowest]), (1, 10, 1))
    rows[0, 0, 4] = 0.9
    output = Output((Tensor("BNC", ("boxes", "scores"), "out"),), activation="sigmoid")
    assert bool(examine(read_candidates(output, {"out": rows}, (64, 64)), output, (64, 64)).objections) == doubted


def test_false_boxes_on_known_objects_say_nothing_of_sizes():
    """A detector of other things misses the person, and takes a part of the cat and of the cup for its objects."""
    head = yolov8(lambda box, repeat: box * [1, 1, 0.5, 0.5])
    assert identified(lambda boxes: head(boxes[1:])).status == "passed"


@pytest.mark.parametrize(("count", "is_refused"), [(1, False), (3, True)])
def test_a_mediocre_mirror_needs_several_objects_to_refuse_a_model(count, is_refused):
    head = yolov8(moved_right(9.5))
    run = partial(identified, lambda boxes: head(boxes[:count]), known_objects=False)
    if is_refused:
        with pytest.raises(ModelError, match="mirrored"):
            run()
    else:
        assert run().status == "assumed"


def test_more_but_weaker_boxes_in_another_range_do_not_displace_an_unconfirmed_usual_one():
    def run(view, spec):
        boxes = find_rectangles(view.render())
        if spec.divide == 127.5:
            (output,) = yolov8(score=0.65)(boxes)
        else:
            (output,) = yolov8(moved_right(7))(boxes[:1])
        return Sample({"out": output.astype("float32")}, view.size_wh, 1)

    image = probe_image(known_objects=False)
    layers = [Layer({"input": {"size": 320}}, "the card")]
    assert identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image])).card.input.divide == 255


def test_a_huge_box_around_an_object_does_not_discredit_the_anchors():
    def head(boxes):
        levels = raw_yolov5(YOLOV5_ANCHORS)(boxes)
        for box, class_id in zip(boxes, COCO_IDS, strict=True):
            if box[2] < 60:  # only when zoomed out
                cell = (box[:2] // 32).astype(int)
                row = levels[2][0, 2, cell[1], cell[0]]
                row[:4] = 0, 0, 4, 4
                row[4] = row[5 + class_id] = 3
        return levels

    identity = identified(head)
    assert (identity.card.output.anchors, identity.status) == (YOLOV5_ANCHORS, "passed")


def test_two_strong_boxes_that_stray_in_one_framing_only_do_not_refuse_a_model():
    def head(boxes):
        is_reframed = boxes[0, 3] < full_height
        return yolov8(moved_right(9 if is_reframed else 14))(boxes[:2])

    view = View(probe_image(known_objects=False), "base", (320, 320))
    full_height = 0.88 * find_rectangles(view.render())[0, 3]
    assert identified(head, known_objects=False).status in ("assumed", "passed")


def only_if_large(head):
    """Return a head that finds only the cat, and only if it is larger than the whole image shows it."""
    return lambda boxes: head(np.where((boxes[:, 3:] > 80) & [[False], [True], [False]], boxes, np.nan))


def test_objects_that_are_too_small_to_find_are_tested_in_a_close_up():
    identity = identified(only_if_large(yolov8()), known_objects=False)
    assert (identity.status, identity.doubtful) == ("passed", False)


def test_a_close_up_does_not_confirm_a_wrong_reading():
    head = only_if_large(yolov8(lambda box, repeat: box[[0, 1, 3, 2]]))
    assert identified(head, known_objects=False).status == "assumed"


@pytest.mark.parametrize(
    "head",
    [yolov8(lambda box, repeat: box[[0, 1, 3, 2]], score=0.35), lambda boxes: yolov8(moved_right(14))(boxes[:1])],
    ids=["weak boxes change shape", "one box strays in the mirror"],
)
def test_a_failure_needs_enough_evidence(head):
    assert identified(head, known_objects=False).status == "assumed"


def retinaface_with_weak_rows(boxes):
    offsets = np.random.default_rng(0).normal(size=(1, 4200, 14))
    scores = np.tile([1.0, 0.0], (1, 4200, 1))
    for x, y in boxes[np.isfinite(boxes).all(axis=1), :2] // 8:
        row = 2 * int(40 * y + x)
        scores[0, row] = 0.99, 0.01
        offsets[0, row, :4] = 0
    return [offsets[..., :4], scores, offsets[..., 4:]]


def test_priors_that_no_object_has_measured_are_only_assumed():
    identity = identified(retinaface_with_weak_rows, known_objects=False)
    assert (identity.card.layout, identity.status) == ("retinaface", "assumed")
    assert "sizes" in identity.facts["test"].evidence


def test_one_box_cannot_overrule_several_that_show_wrong_units():
    several, single = probe_image(known_objects=False), probe_image(known_objects=False)
    head = yolov8(lambda box, repeat: box * [1, 0.8, 1, 0.8])

    def run(view, spec):
        (rows,) = head(find_rectangles(view.render())[: 3 if view.image is several else 1])
        return Sample({"out": rows.astype("float32")}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320}}, "the card")]
    with pytest.raises(ModelError, match="units are not the input's"):
        identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([several, single]))


@pytest.mark.parametrize("shift", [0, 0.1], ids=["centres", "elsewhere"])
def test_a_detr_that_is_upset_by_the_canvas_is_judged_on_an_image_that_fills_its_input(shift):
    image = probe_image(known_objects=True)

    def run(view, spec):
        boxes = np.full((100, 4), 0.5)
        boxes[:3] = find_rectangles(view.render()) / 320 + [shift, 0, 0, 0]
        if view.window is None:
            boxes[:3] = np.random.default_rng(len(view.kind)).uniform(0.1, 0.9, (3, 4))
        logits = np.zeros((100, 92))
        logits[:, -1], logits[[0, 1, 2], [1, 17, 47]] = 8, 14
        return Sample({"logits": np.float32([logits]), "pred_boxes": np.float32([boxes])}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320}}, "the card")]
    attempt = partial(identify, Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image]))
    if shift:
        with pytest.raises(ModelError):
            attempt()
    else:
        assert (attempt().card.layout, attempt().status) == ("detr", "passed")


def test_a_range_that_the_search_found_is_recorded_and_does_not_mix_with_flags():
    def sees(spec):
        return spec.divide == 127.5

    found = identified(yolov8(), sees=sees)
    assert found.card.input.divide == 127.5 and "input.divide" in found.measured
    image = probe_image(known_objects=True)

    def run(view, spec):
        (rows,) = yolov8()(find_rectangles(view.render())[: 3 if sees(spec) else 0])
        return Sample({"out": rows.astype("float32")}, view.size_wh, 1)

    flags = Layer({"input": {"size": 320, "mean": [0.4] * 3, "std": [0.2] * 3}}, FLAGS)
    spec = identify(Clues(), [flags], Experiment(run, strongest_rows), lambda: iter([image])).card.input
    assert (spec.divide, spec.mean) == (255, (0.4,) * 3)


@pytest.mark.parametrize(("column", "is_objected"), [(-1, True), (4, False)])
def test_an_objectness_in_the_last_column_is_not_taken_for_a_class(column, is_objected):
    rows = np.full((1, 6300, 85), 0.02, "float32")
    rows[..., :4], rows[..., column] = [160, 160, 20, 20], 1e-5
    output = Output((Tensor("BNC", ("boxes", "objectness", "scores"), "out"),))
    findings = examine(read_candidates(output, {"out": rows}, (320, 320)), output, (320, 320))
    assert any("like an objectness" in objection for objection in findings.objections) == is_objected
