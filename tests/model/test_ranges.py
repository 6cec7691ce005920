"""What a model finds in a wrong value range must not decide how it is read."""

import numpy as np
import pytest

import detpost
from detpost.core.signature import Port, Signature
from detpost.detector.probe import strongest_rows
from detpost.graph.origins import Origins
from detpost.model import catalog
from detpost.model.card import Output
from detpost.model.identify.evidence import Clues
from detpost.model.identify.experiment import Experiment, Sample
from detpost.model.identify.identify import identify
from detpost.model.identify.parts import usual_resizing
from detpost.model.identify.readings import Reading
from detpost.model.sources import Layer
from tests.model import blobs
from tests.model.test_heuristics import find_rectangles, probe_image


def identified(head, images, clues=None):
    """Identify a model whose first layer was trained on pixels in 0..1. `head` gives its outputs for a view."""

    def run(view, spec):
        outputs = head(view, spec)
        return Sample({f"out{i}": array.astype("float32") for i, array in enumerate(outputs)}, view.size_wh, 1)

    origins = Origins(spread=0.8, expects_negatives=False)
    experiment = Experiment(run, strongest_rows, lambda view, spec: origins)
    return identify(clues or Clues(), [Layer({"input": {"size": 320}}, "the card")], experiment, lambda: iter(images))


def test_a_family_that_fails_in_its_other_ranges_is_still_tested_on_the_users_image():
    probe, photo = probe_image(known_objects=True), probe_image(known_objects=False)

    def head(view, spec):
        rows = np.zeros((2100, 8))
        rows[:, 5] = 0.9
        is_right = spec.divide == 255 and not any(spec.mean)
        if not is_right or not view.image.objects:
            boxes = find_rectangles(view.render()) * (1 if is_right else np.array([1, 1, 0.65, 0.65]))
            rows[:12, :4] = boxes.repeat(4, axis=0)
            rows[:12, 4] = 0.9
            rows[:12, 5:] = 0.9 * np.eye(3).repeat(4, axis=0)
        return [rows[None]]

    card = identified(head, [probe, photo]).card
    assert (card.layout, card.input.place) == ("yolox-decoded", "top-left")
    assert (card.input.divide, any(card.input.mean)) == (255, False)


def test_a_family_whose_range_the_first_layer_opposes_yields_to_one_that_finds_more():
    def head(view, spec):
        boxes = find_rectangles(view.render())
        corners = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2][:, [1, 0, 3, 2]] / 320
        scores = [0.9, 0, 0] if any(spec.mean) else [0.9, 0.8, 0.8]
        return [corners[None], np.array([[0, 15, 41]]), np.array([scores]), np.array([3])]

    signature = Signature((Port("input", "float32", (1, 320, 320, 3)),), ())
    card = identified(head, [probe_image(known_objects=True)], Clues(signature)).card
    assert (card.layout, card.input.divide, any(card.input.mean)) == ("nms-outputs", 255, False)


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """A model whose first layer shows that it takes 0..1."""
    monkeypatch.setattr("detpost.detector.probe._trace", lambda *_: Origins(spread=0.8))
    return blobs.save(tmp_path / "m.onnx"), blobs.photo(tmp_path / "blob.png")


def test_a_given_range_that_saturates_the_first_layer_is_reported(trained):
    model, photo = trained
    for divide, expected in ((1, True), (255, False)):
        codes = [notice.code for notice in detpost.Detector(model, examples=[photo], divide=divide).notices]
        assert ("range-too-wide" in codes) == expected


def test_such_a_range_cannot_win_by_confidence(trained):
    model, photo = trained
    variants = detpost.inspect(model, try_images=photo).to_dict()["variants"]
    assert {"--divide 1 " in variant["flags"] for variant in variants if variant["error"]} == {True}
    assert all(variant["error"] for variant in variants if "--divide 1 " in variant["flags"])


@pytest.mark.parametrize(("operators", "resize"), [({"GridSample"}, "stretch"), (set(), "letterbox")])
def test_a_list_from_a_deformable_detr_gets_stretched_images(operators, resize):
    def head(view, _):
        boxes = find_rectangles(view.render())
        return [np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2, [0.9] * 3, [0, 15, 41]][None]]

    card = identified(head, [probe_image(known_objects=True)], Clues(operators=frozenset(operators))).card
    assert (card.layout, card.input.resize) == ("end2end", resize)


@pytest.mark.parametrize(
    ("coding", "second_anchor", "resize"),
    [("prior", (32, 32), "letterbox"), ("prior", (32, 16), "stretch"), ("anchor-exp", (32, 32), "stretch")],
)
def test_a_head_of_no_family_keeps_the_aspect_ratio_if_its_priors_are_square(coding, second_anchor, resize):
    output = Output(coding=coding, strides=(8,), anchors=(((16, 16), second_anchor),))
    assert usual_resizing(Reading(catalog.CUSTOM, output, 0, 128, 1), frozenset())["resize"] == resize


@pytest.mark.parametrize("has_background", [True, False])
def test_a_head_of_no_family_with_a_background_class_is_first_tried_with_a_mean(has_background):
    def run(view, spec):
        rows = np.zeros((1, 200, 7), np.float32)
        rows[..., 0] = has_background
        boxes = find_rectangles(view.render())
        rows[0, :3, :3] = 0, 1, 0
        rows[0, :3, 3:] = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]
        return Sample({"out": rows}, view.size_wh, 1)

    experiment = Experiment(run, strongest_rows, lambda view, spec: Origins(spread=0.002))
    image = probe_image(known_objects=True)
    card = identify(Clues(), [Layer({"input": {"size": 320}}, "the card")], experiment, lambda: iter([image])).card
    assert (card.layout, card.input.divide, any(card.input.mean)) == ("custom", 1, has_background)
