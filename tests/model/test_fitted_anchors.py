"""Anchors that are not in the file are fitted on as little as one object, and those that found none are reported."""

import tomllib
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from detpost.detector.probe import strongest_rows
from detpost.errors import ModelError, UsageError
from detpost.jobs.inspect.card_text import model_card
from detpost.model import catalog
from detpost.model.identify import anchor_fit
from detpost.model.identify.evidence import Clues
from detpost.model.identify.experiment import Experiment, Sample
from detpost.model.identify.identify import identify
from detpost.model.identify.prior_sizes import _Rows, _scales_from_offsets, fit_sizes
from detpost.model.identify.views import ProbeImage
from detpost.model.sources import Layer, ModelSource, parse_anchors
from tests.model.heads import logit
from tests.model.test_heuristics import YOLOV5_ANCHORS, find_rectangles, identified, probe_image, raw_yolov5

UNUSUAL_ANCHORS = np.array(YOLOV5_ANCHORS) * [[[1.5, 1.2]], [[0.7, 1.3]], [[1.1, 0.6]]]
SHIP_ANCHOR = 30, 14
SHIP_SIZES = np.array([(40, 20), (24, 44), (36, 30)])


def ships(count):
    pixels = np.full((320, 320, 3), 20, np.uint8)
    for channel, (left, top) in enumerate([(30, 50), (150, 200), (230, 70)][:count]):
        width, height = SHIP_SIZES[channel]
        pixels[top : top + height, left : left + width] = np.roll([255, 150, 150], channel)
    return ProbeImage("ships", pixels)


def ship_detector(images, size_error=lambda centre: 0, **card):
    """Identify a model that remembers each class's size instead of seeing it, so that zooming shows nothing."""

    def run(view, spec):
        levels = [np.full((1, 3, 8, 320 // stride, 320 // stride), -9, "float32") for stride in (16, 32)]
        for level in levels:
            level[:, :, :4] = 0
        for class_id, box in enumerate(find_rectangles(view.render())):
            if box[2] > 0.7 * SHIP_SIZES[class_id, 0]:  # it was trained on none that are smaller
                cell, within = np.divmod(box[:2], 16)
                row = levels[0][0, 1, :, int(cell[1]), int(cell[0])]
                row[:2] = logit(within.clip(0.1) / 16)
                row[2:4] = np.log(SHIP_SIZES[class_id] / SHIP_ANCHOR) + size_error(box[:2])
                row[4] = row[5 + class_id] = 4
        maps = {f"out{i}": level.reshape(1, 24, *level.shape[3:]) for i, level in enumerate(levels)}
        return Sample(maps, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320, "divide": 255}} | card, "the card")]
    return identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter(images))


@pytest.mark.parametrize("count", [3, 1])
def test_a_model_of_one_scale_gets_its_anchors_from_the_outlines_of_its_objects(count):
    identity = ship_detector([ships(count)])
    assert "outlines" in identity.facts["output.anchors"].evidence
    assert np.allclose(identity.card.output.anchors[0][1], SHIP_ANCHOR, rtol=0.05)


def test_a_model_of_one_scale_takes_its_own_anchors_and_no_others():
    anchors = [[[10, 13], list(SHIP_ANCHOR), [33, 23]], [[150, 75], [100, 100], [75, 150]]]
    identity = ship_detector([ships(3)], output={"anchors": anchors})
    assert identity.status == "passed" and np.array_equal(identity.card.output.anchors, anchors)
    with pytest.raises(ModelError, match="the given anchors"):
        ship_detector([ships(3)], output={"anchors": np.multiply(anchors, 2).tolist()})


def test_an_outline_spans_a_dark_gap_in_its_object():
    image = ships(1)
    image.pixels[:, 47:53] = 20
    assert np.allclose(ship_detector([image]).card.output.anchors[0][1], SHIP_ANCHOR, rtol=0.05)


def test_one_outline_does_not_set_the_anchors_for_many_images():
    with pytest.raises(ModelError, match="anchors are not in the file"):
        ship_detector([ships(1), *(ships(0) for _ in range(4))])


def test_one_outline_does_not_set_the_anchors_if_the_size_changes_with_the_place():
    with pytest.raises(ModelError, match="anchors are not in the file"):
        ship_detector([ships(1)], size_error=lambda centre: (centre[1] % 16 - 8) / 8)


def test_anchors_that_found_nothing_are_named_and_keep_the_verdict_out_of_the_cache():
    identity = ship_detector([ships(3)])
    (notice,) = (notice for notice in identity.notices if notice.code == "unfitted-anchors")
    sizes = [f"{width:.0f}x{height:.0f}" for level in identity.card.output.anchors for width, height in level]
    assert f"guesses: {', '.join(sizes[:1] + sizes[2:])};" in notice.message
    assert identity.doubtful


@pytest.mark.parametrize("is_idle", [False, True])
def test_a_confirmed_fit_is_doubtful_only_if_an_anchor_found_nothing(is_idle):
    def head(boxes):
        levels = raw_yolov5(UNUSUAL_ANCHORS)(boxes)
        if is_idle:
            levels[2][0, 2, ..., 4] = -12
        return levels

    identity = identified(head)
    assert (identity.status, identity.doubtful) == ("passed", is_idle)
    assert ("unfitted-anchors" in [notice.code for notice in identity.notices]) == is_idle


def test_fitted_anchors_are_checked_on_a_close_up_if_the_objects_vanish_in_another_framing():
    image = probe_image(known_objects=False)

    def run(view, spec):
        boxes = find_rectangles(view.render())
        if view.image is image.reframed:
            boxes[:] = np.nan
        levels = raw_yolov5(UNUSUAL_ANCHORS)(boxes)
        return Sample({f"out{i}": level.astype("float32") for i, level in enumerate(levels)}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320, "divide": 255}}, "the card")]
    identity = identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image]))
    assert np.allclose(identity.card.output.anchors[1], UNUSUAL_ANCHORS[1], rtol=0.1)


def test_the_few_rows_of_a_face_in_a_crowd_do_not_bend_the_priors_scale():
    """The priors are larger than assumed. The second object's rows each point to a neighbour of their own."""
    cells = np.random.default_rng(0).uniform(-10, 10, (25, 2))
    objects = np.repeat([0, 1], [20, 5])
    centres = np.where(objects[:, None] == 0, cells * [1 / 2, 1 / 3], cells)
    rows = _Rows(objects, np.zeros(25, int), np.ones(25), centres, np.full((25, 2), 20.0), cells)
    assert np.exp(_scales_from_offsets(rows, np.zeros((1, 2)))) == pytest.approx([2, 1.5])


def test_weak_rows_that_fall_short_of_the_centre_do_not_inflate_the_priors():
    cells = np.random.default_rng(0).uniform(-10, 10, (30, 2)) * np.repeat([1, 2], [10, 20])[:, None]
    scores = np.repeat([0.95, 0.25], [10, 20])
    centres = np.where(scores[:, None] > 0.5, 0, cells / 2)
    rows = _Rows(np.zeros(30, int), np.zeros(30, int), scores, centres, np.full((30, 2), 20.0), cells)
    assert np.exp(_scales_from_offsets(rows, np.zeros((1, 2)))) == pytest.approx(1, abs=0.04)


def retinaface(sides, variances):
    """Return a head in which the cells around an object find it, with the square priors that are near its size."""
    cells = [(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex(320 // stride, 320 // stride)]
    x, y, strides = np.repeat(cells, 2, axis=0).T
    centres = (np.c_[x, y] + 0.5) * strides[:, None]
    priors = np.array(sides)[np.log2(strides // 8).astype(int), np.arange(len(x)) % 2][:, None]

    def head(boxes):
        offsets = np.random.default_rng(0).normal(0, 0.1, (len(x), 4))
        scores = np.full(len(x), 0.001)
        for box in boxes:
            sizes = np.log(box[2:] / priors)
            finds = (np.abs(box[:2] - centres).max(axis=1) < strides) & (np.abs(sizes.mean(axis=1)) < 0.5)
            offsets[finds] = np.c_[(box[:2] - centres) / priors / variances[0], sizes / variances[1]][finds]
            scores[finds] = 0.9
        return [offsets[None], np.c_[1 - scores, scores][None]]

    return head


@pytest.mark.parametrize("variances", [(0.1, 0.2), (1, 1)])
def test_priors_are_fitted_with_the_variances_that_they_were_trained_with(variances):
    sides = [[20, 30], [45, 70], [110, 170]]
    output = identified(retinaface(sides, variances), known_objects=False).card.output
    assert output.variances == variances
    assert np.allclose(np.array(output.anchors)[1, :, 0], sides[1], rtol=0.1)


def test_a_vague_object_does_not_overrule_usual_priors_that_a_clear_one_confirms():
    vague, clear = probe_image(known_objects=False), probe_image(known_objects=False)
    head = retinaface([[16, 32], [64, 128], [256, 512]], (0.1, 0.2))

    def run(view, spec):
        offsets, scores = head(find_rectangles(view.render()))
        if view.image not in (clear, clear.reframed):
            offsets[..., :2] *= 0.7
            scores[..., 1] *= 0.8
            scores[..., 0] = 1 - scores[..., 1]
        return Sample({"loc": offsets.astype("float32"), "conf": scores.astype("float32")}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320}}, "the card")]
    identity = identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([vague, clear]))
    assert identity.status == "passed" and not identity.measured


def test_anchors_that_nothing_measures_are_assumed_for_a_family_and_refused_for_no_family(monkeypatch):
    monkeypatch.setattr("detpost.model.identify.anchors.fit_sizes", lambda *arguments, **keywords: None)
    assert identified(raw_yolov5(YOLOV5_ANCHORS), known_objects=False).status == "assumed"
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="no object was found by more than one anchor"):
        patch.setattr("detpost.model.identify.anchors.CUSTOM", catalog.family("yolov5-raw"))
        identified(raw_yolov5(YOLOV5_ANCHORS), known_objects=False)


def test_anchors_are_measured_on_a_further_image_if_the_first_shows_only_one():
    first, second = probe_image(known_objects=False), probe_image(known_objects=False)

    def run(view, spec):
        boxes = find_rectangles(view.render())
        if view.image is first and view.window is not None:  # it is lost at any other scale
            boxes[:] = np.nan
        levels = raw_yolov5(UNUSUAL_ANCHORS)(boxes)
        return Sample({f"out{i}": level.astype("float32") for i, level in enumerate(levels)}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320, "divide": 255}}, "the card")]
    identity = identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([first, second]))
    assert np.allclose(identity.card.output.anchors[1], UNUSUAL_ANCHORS[1], rtol=0.1)


def identified_on(images, head):
    @cache
    def run(view):
        outputs = head(find_rectangles(view.render()))
        return Sample({f"out{i}": array.astype("float32") for i, array in enumerate(outputs)}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320, "divide": 255}}, "the card")]
    return identify(Clues(), layers, Experiment(lambda view, spec: run(view), strongest_rows), lambda: iter(images))


def test_anchors_are_fitted_on_the_one_image_of_many_that_shows_an_object():
    empty = [ProbeImage("empty", np.full((90, 120, 3), 60, np.uint8)) for _ in range(20)]
    identity = identified_on([*empty, probe_image(known_objects=False)], raw_yolov5(UNUSUAL_ANCHORS))
    assert identity.status == "passed"
    assert np.allclose(identity.card.output.anchors[1], UNUSUAL_ANCHORS[1], rtol=0.1)


def test_anchors_are_fitted_only_for_the_coding_under_which_sizes_follow_a_zoom(monkeypatch):
    """Darknet's coding of sizes, in YOLOv5's shapes. Near an anchor, the two nearly agree."""

    def head(boxes):
        levels = raw_yolov5(UNUSUAL_ANCHORS)(boxes)
        for level in levels:
            doubled = 2 / (1 + np.exp(-level[..., :4]))
            level[..., :2] = logit((doubled[..., :2] - 0.5).clip(0.01, 0.99))
            level[..., 2:4] = 2 * np.log(doubled[..., 2:])
        return levels

    tried = []

    def fitted(proposal, *arguments):
        tried.append(proposal.reading.output.coding)
        return anchor_fit.fitted(proposal, *arguments)

    # Among a real model's loose boxes, the wrong coding would pass every later test.
    monkeypatch.setattr("detpost.model.identify.anchors.fitted", fitted)
    output = identified(head, known_objects=False, layout="yolov5-raw").card.output
    assert tried == [output.coding] == ["anchor-exp"]
    assert np.allclose(output.anchors[1], UNUSUAL_ANCHORS[1], rtol=0.15)


def test_a_printed_card_names_the_guessed_anchors(tmp_path):
    identity = ship_detector([ships(3)])
    width, height = identity.card.output.anchors[0][0]
    text = model_card(ModelSource(tmp_path / "m.onnx", "m.onnx"), identity)
    assert f"these are guesses: {width:.0f}x{height:.0f}" in text.split("\n\n")[0]
    assert tomllib.loads(text)["output"]["anchors"][0][0] == [width, height]


def test_the_corners_of_number_plates_are_not_taken_for_classes():
    def head(boxes):
        levels = raw_yolov5(YOLOV5_ANCHORS)(boxes)
        corners = [-0.4, -0.2, 0.4, -0.2, 0.4, 0.2, -0.4, 0.2]
        for level in levels:
            level[..., 5:15] = [*corners, 3, -3]
        return [level[..., :15] for level in levels]

    identity = identified(head, known_objects=False, output={"anchors": YOLOV5_ANCHORS})
    assert (identity.card.layout, identity.card.output.skip, identity.classes) == ("yolov5-face-raw", 8, 2)


def test_variances_in_a_card_are_kept():
    head = retinaface([[20, 30], [45, 70], [110, 170]], (1, 1))
    identity = identified(head, known_objects=False, layout="retinaface", output={"variances": [0.1, 0.2]})
    assert identity.card.output.variances == (0.1, 0.2)


def test_an_anchor_that_only_the_held_out_view_shows_is_fitted_too():
    image = probe_image(known_objects=False)
    anchors = UNUSUAL_ANCHORS.copy()
    anchors[2, 0] = 60, 200

    def run(view, spec):
        levels = raw_yolov5(anchors)(find_rectangles(view.render()))
        if view.image is image:
            levels[2][0, 0, ..., 4] = -12
        return Sample({f"out{i}": level.astype("float32") for i, level in enumerate(levels)}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320, "divide": 255}}, "the card")]
    identity = identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image]))
    assert np.allclose(identity.card.output.anchors[2][0], anchors[2, 0], rtol=0.1)


def test_the_widths_and_heights_of_anchors_get_scales_of_their_own():
    anchors = UNUSUAL_ANCHORS * [1.5, 0.7]
    fitted = identified(raw_yolov5(anchors), known_objects=False).card.output.anchors
    assert np.allclose(fitted[1], anchors[1], rtol=0.1)


def test_a_scale_that_no_other_view_confirms_is_refused(monkeypatch):
    def blind_unless_fitting(*arguments, thorough=False):
        fit = fit_sizes(*arguments, thorough=thorough)
        return fit if thorough or fit is None else replace(fit, scale=None)

    monkeypatch.setattr("detpost.model.identify.anchor_fit.fit_sizes", blind_unless_fitting)
    with pytest.raises(ModelError, match="anchors are not in the file"):
        identified(raw_yolov5(UNUSUAL_ANCHORS))


def test_given_anchors_that_disagree_with_one_another_fail_the_test():
    stale = np.array(YOLOV5_ANCHORS) * np.reshape([1, 1.2, 0.85], (3, 1, 1))
    identity = identified(raw_yolov5(YOLOV5_ANCHORS), layout="yolov5-raw", output={"anchors": stale.tolist()})
    assert identity.status == "failed" and "the given anchors" in identity.facts["test"].evidence


@pytest.mark.parametrize(("factor", "status"), [(1.2, "passed"), (2, "failed")])
def test_given_anchors_for_another_input_size_fail_the_test(factor, status):
    scaled = np.multiply(YOLOV5_ANCHORS, factor).tolist()
    identity = identified(raw_yolov5(YOLOV5_ANCHORS), known_objects=False, output={"anchors": scaled})
    assert identity.status == status


@pytest.mark.parametrize(
    ("text", "counts"), [("1,2," * 5, [5]), ("1,2," * 6, [3, 3]), ("1,2," * 6 + "/", [6]), ("1,2/3,4,5,6", [1, 2])]
)
def test_anchors_are_grouped_by_stride(text, counts):
    assert list(map(len, parse_anchors(text))) == counts


@pytest.mark.parametrize("text", ["", "/", "1,2,3", "1,2/3", "1,-2"])
def test_anchors_that_are_no_pairs_of_sizes_are_refused(text):
    with pytest.raises(UsageError, match="--anchors takes"):
        parse_anchors(text)


def test_given_anchors_that_miss_the_known_objects_do_not_pass_on_another_image():
    images = [probe_image(known_objects=True), probe_image(known_objects=False)]

    def run(view, spec):
        levels = raw_yolov5(YOLOV5_ANCHORS)(find_rectangles(view.render()))
        return Sample({f"out{i}": level.astype("float32") for i, level in enumerate(levels)}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320}, "output": {"anchors": np.divide(YOLOV5_ANCHORS, 2).tolist()}}, "flags")]
    with pytest.raises(ModelError, match="the given anchors"):
        identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter(images))


@pytest.mark.parametrize(("side", "is_assumed"), [(416, True), (160, False)])
def test_anchors_far_larger_than_the_input_are_not_assumed_for_a_model_that_finds_nothing(side, is_assumed):
    def run(view, spec):
        cells = np.random.default_rng(len(view.kind)).normal(0, 0.3, (1, 5, 25, side // 32, side // 32))
        cells[:, :, 4] -= 12
        return Sample({"grid": cells.reshape(1, 125, *cells.shape[3:]).astype("float32")}, view.size_wh, 1)

    image = probe_image(known_objects=True)
    layers = [Layer({"input": {"size": side}}, "the card")]
    try:
        status = identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([image])).status
    except ModelError:
        status = "refused"
    assert status == ("assumed" if is_assumed else "refused")


def plate_head(score):
    """Return a head with the corners of plates and two classes, of which the first has this logit."""

    def head(boxes):
        levels = raw_yolov5(YOLOV5_ANCHORS)(boxes)
        for level in levels:
            level[..., 5:15] = [-2, -1, 2, -1, 2, 1, -2, 1, score, -6]
        return [level[..., :15] for level in levels]

    return head


def test_corners_are_not_taken_for_classes_where_the_real_classes_score_low():
    identity = identified(plate_head(-2), known_objects=False, output={"anchors": YOLOV5_ANCHORS})
    assert (identity.card.output.skip, identity.classes) == (8, 2)


def blind_head(classes):
    def head(boxes):
        levels = raw_yolov5(YOLOV5_ANCHORS)(boxes)
        for level in levels:
            level[..., 4] -= 12
            level[..., 5:] = -1
        return [level[..., : 5 + classes] for level in levels]

    return head


def test_a_one_class_head_that_sees_nothing_is_read_only_with_its_anchors():
    assert identified(blind_head(1), output={"anchors": YOLOV5_ANCHORS}).card.layout == "yolov5-raw"
    with pytest.raises(ModelError, match="pass images that show its objects") as refusal:
        identified(blind_head(1))
    assert '[input]\n  resize = "letterbox"  # UNKNOWN' in str(refusal.value)


def test_anchors_from_the_probe_are_also_measured_on_the_users_image():
    probe, own = probe_image(known_objects=True), probe_image(known_objects=False)
    checked = []

    def run(view, spec):
        checked.append(view.image is own and view.window is not None)
        levels = raw_yolov5(UNUSUAL_ANCHORS)(find_rectangles(view.render()))
        return Sample({f"out{i}": level.astype("float32") for i, level in enumerate(levels)}, view.size_wh, 1)

    layers = [Layer({"input": {"size": 320, "divide": 255}}, "the card")]
    identity = identify(Clues(), layers, Experiment(run, strongest_rows), lambda: iter([probe, own]))
    assert identity.measured == ("output.anchors",) and any(checked)
