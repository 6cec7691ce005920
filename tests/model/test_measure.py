"""Preprocessing departs from a family's usual one only on clear evidence, and a run keeps its card."""

import json
import shutil
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import tomlkit
from msgspec import structs

from detpost import Detector
from detpost.core.signature import Port, Signature
from detpost.graph.origins import Origins
from detpost.model.card import Card, Input, as_table
from detpost.model.catalog import CUSTOM
from detpost.model.identify.evidence import Clues
from detpost.model.identify.inputs import VALUE_RANGES
from detpost.model.identify.measure import Measurement, _backing_of_range, alternatives_to
from detpost.model.identify.scored_boxes import ScoredBoxes
from detpost.model.identity import Alternative, Fact, Identity
from tests.model import blobs, conv_head

ALTERNATIVES = (
    Alternative("range", {"divide": 1, "mean": [0, 0, 0], "std": [1, 1, 1]}),
    Alternative("range", {"divide": 127.5, "mean": [1, 1, 1], "std": [1, 1, 1]}),
    Alternative("color", {"color": "bgr"}),
    Alternative("size", {"size": "320x320"}),
    Alternative("resize", {"resize": "stretch"}),
)
ASSUMED = Identity(Card(input=Input(mean=(0.1, 0.2, 0.3))), {}, 1, 1, alternatives=ALTERNATIVES)


def measurement(score_of, flood=lambda spec: False, images=32):
    """Measure a model with one box, whose score is `score_of(image, spec)`. In a flood, no box follows the image."""

    def find(image, spec, mirrored):
        left = 50 if mirrored and flood(spec) else 0
        return ScoredBoxes(np.array([[left, 0, left + 20, 20.0]]), np.array([score_of(image, spec)]), np.array([0]))

    return Measurement(find, range(images))


def measured(score_of, **how):
    return measurement(score_of, **how).applied_to(ASSUMED)


def prefers(condition, lead, noise=0.02):
    return lambda image, spec: 0.5 + condition(spec) * (lead + noise * (-1) ** image)


@pytest.mark.parametrize(
    ("condition", "key"),
    [
        (lambda spec: spec.color == "bgr" and spec.mean == (0.3, 0.2, 0.1), "input.color"),
        (lambda spec: spec.divide == 127.5, "input.divide"),
        (lambda spec: spec.size_wh == (320, 320), "input.size"),
        (lambda spec: spec.resize == "stretch", "input.resize"),
    ],
)
def test_a_clear_lead_is_adopted_and_reported_but_not_called_known(condition, key):
    identity = measured(prefers(condition, 0.1))
    assert condition(identity.card.input) and key in identity.measured and not identity.facts[key].known
    assert [notice.code for notice in identity.notices] == ["measured-input"]


@pytest.mark.parametrize(("lead", "noise"), [(0.01, 0.2), (0.004, 0.001), (-0.1, 0.02)], ids=["noisy", "tiny", "worse"])
def test_an_unclear_lead_changes_nothing(lead, noise):
    identity = measured(prefers(lambda spec: spec.color == "bgr", lead, noise))
    assert (identity.card.input.color, identity.notices) == ("rgb", ())
    assert "BGR" in [result.alternative for result in identity.comparisons]


def test_confident_noise_does_not_count():
    identity = measured(prefers(lambda spec: spec.divide == 1, 0.4), flood=lambda spec: spec.divide == 1)
    assert identity.card.input.divide == 255


def test_a_range_that_only_adds_boxes_is_not_adopted():
    def find(image, spec, mirrored):
        count = 5 if spec.divide == 1 else 1
        boxes = np.array([[0, 0, 20, 20.0]]) + 30 * np.arange(count)[:, None]
        return ScoredBoxes(boxes, np.full(count, 0.9), np.zeros(count, int))

    assert Measurement(find, range(32)).applied_to(ASSUMED).card == ASSUMED.card


@pytest.mark.parametrize(("spread", "is_compared"), [(0.04, False), (0.022, True), (None, True)])
def test_a_range_of_another_scale_is_compared_unless_it_suits_the_first_layer_worse(spread, is_compared):
    signature = Signature((Port("images", "float32", (1, 3, 64, 64)),), ())
    subject = SimpleNamespace(
        clues=Clues(signature, origins=Origins(spread=spread)), suitable_ranges=lambda: VALUE_RANGES[:2]
    )
    facts = defaultdict(lambda: Fact(False, ""))
    alternatives = alternatives_to(Input(), facts, subject, CUSTOM)
    assert any(other.keys.get("divide") == 1 for other in alternatives) == is_compared


def test_the_probe_drops_what_falls_short_and_adopts_nothing_without_a_backing():
    def score_of(image, spec):
        return 0.5 + 0.2 * (spec.color == "bgr") - 0.2 * (spec.divide != 255) + 0.2 * (spec.size != 640) * (-1) ** image

    screened = measurement(score_of, images=8).screened(ASSUMED)
    assert [other.question for other in screened.alternatives] == ["color", "size"]
    assert screened.card == ASSUMED.card and all(result.on_probe for result in screened.comparisons)


BACKED = structs.replace(ASSUMED, alternatives=(ALTERNATIVES[1], Alternative("color", {"color": "bgr"}, "it is so")))


@pytest.mark.parametrize(
    ("layout", "images", "lead", "color"),
    [("custom", 1, 0.01, "bgr"), ("custom", 1, -0.01, "rgb"), ("yolov8", 1, 0.4, "rgb"), ("yolov8", 2, 0.01, "bgr")],
)
def test_with_a_backing_two_images_decide_and_one_if_no_order_is_usual(layout, images, lead, color):
    backed = structs.replace(BACKED, card=structs.replace(BACKED.card, layout=layout))
    identity = measurement(prefers(lambda spec: spec.color == "bgr", lead, 0), images=images).applied_to(backed)
    assert identity.card.input.color == color


@pytest.mark.parametrize(("images", "divide"), [(1, 255), (2, 127.5)])
def test_a_backed_range_needs_more_than_one_image(images, divide):
    backed = structs.replace(ASSUMED, alternatives=(structs.replace(ALTERNATIVES[1], backing="it is so"),))
    identity = measurement(prefers(lambda spec: spec.divide != 255, 0.1), images=images).applied_to(backed)
    assert identity.card.input.divide == divide


@pytest.mark.parametrize(("noise", "color"), [(0.01, "bgr"), (0.3, "rgb")])
def test_the_probe_adopts_a_backed_alternative_only_if_its_lead_is_clear(noise, color):
    identity = measurement(prefers(lambda spec: spec.color == "bgr", 0.05, noise), images=8).screened(BACKED)
    assert identity.card.input.color == color
    assert any(other.question == "color" for other in identity.alternatives) == (color == "rgb")


def test_a_range_keeps_each_channels_mean_in_either_order():
    alternative = Alternative("range", {"divide": 1, "mean": [123, 117, 104], "std": [1, 1, 1]})
    in_bgr = Identity(Card(input=Input(color="bgr")), {}, 1, 1, alternatives=(alternative,))
    identity = measurement(prefers(lambda spec: spec.divide == 1, 0.2)).applied_to(in_bgr)
    assert identity.card.input.mean == (104, 117, 123)


def test_what_is_stated_is_not_measured(tmp_path, monkeypatch):
    monkeypatch.setattr("detpost.detector.identities.FEWEST_MEASURED", 1)
    monkeypatch.setattr("detpost.detector.probe.measure_input", lambda _name, identity, *_: identity)
    model, photo = blobs.save(tmp_path / "m.onnx"), blobs.photo(tmp_path / "blob.png")
    for flags, questions in [({}, {"range", "color", "resize"}), ({"color": "rgb", "divide": 255}, {"resize"})]:
        identity = Detector(model, examples=[photo], **flags).identity
        assert {other.question for other in identity.alternatives} == questions


def test_a_second_identification_does_not_trace_the_graph_again(tmp_path, monkeypatch):
    model = conv_head.as_rows(tmp_path / "m.onnx", decoded=True)
    first = Detector(model, examples=[blobs.photo(tmp_path / "a.png")]).identity
    monkeypatch.delattr("detpost.graph.trace.trace_model")
    assert Detector(model, examples=[blobs.photo(tmp_path / "b.png")]).identity.graph == first.graph != {}


def test_a_card_that_lists_the_outputs_keeps_its_default_preprocessing(tmp_path):
    model = blobs.save(tmp_path / "m.onnx")
    photos = [blobs.photo(tmp_path / "blob.png")] * 12
    identity = Detector(model, examples=photos).identity
    assert identity.comparisons
    (tmp_path / "m.toml").write_text(tomlkit.dumps({"output": as_table(identity.card)["output"]}))
    with_card = Detector(model, examples=photos).identity
    assert with_card.status == "passed" and not with_card.comparisons


def test_a_verdict_from_one_image_is_not_used_for_others(tmp_path, monkeypatch):
    model = blobs.save(tmp_path / "m.onnx")
    photo = blobs.photo(tmp_path / "blob.png")
    alone = Detector(model).identity
    assert Detector(model, examples=[photo]).identity.status == "passed"
    assert Detector(model).identity == alone and alone.status == "assumed"
    monkeypatch.delattr("detpost.detector.probe.probe")
    assert Detector(model, examples=[photo]).identity.status == "passed"


@pytest.fixture
def started(tmp_path, cli):
    """Start a run with a flag, and return the command without it and a way to edit the run's header."""
    command = blobs.photo(tmp_path / "blob.png"), "-m", blobs.save(tmp_path / "m.onnx"), "-o", "out", "--no-images"
    assert cli(*command, "--color", "bgr").status == 0
    return command, tmp_path / "out" / "run.json"


def test_a_run_of_an_earlier_release_resumes_with_its_card(cli, started):
    command, path = started
    header = json.loads(path.read_text())
    del header["reading"]["assumed"]
    path.write_text(json.dumps(header))
    for _ in range(2):
        done = cli(*command)
        assert done.status == 0 and "continuing with the card stored in out" in done.err
        assert done.err.count("read as") == 1
        assert json.loads(path.read_text())["card"] == header["card"]
    assert "card.input.color" in cli(*command, "--color", "rgb").err


def test_a_run_does_not_go_on_with_an_assumed_reading_that_proves_wrong(cli, started):
    command, path = started
    header = json.loads(path.read_text())
    header["reading"]["status"] = "assumed"
    header["card"]["output"]["y_first"] = True
    path.write_text(json.dumps(header))
    done = cli(*command, "--color", "bgr", "--add")
    assert done.status == 2 and "these images show to be wrong; --overwrite" in done.err


def test_a_forgotten_flag_is_still_reported(cli, started):
    done = cli(*started[0])
    assert done.status == 2 and "card.input.color" in done.err


def test_an_interrupted_run_without_a_folder_resumes_with_its_card(cli, tmp_path, monkeypatch):
    command = blobs.photo(tmp_path / "blob.png"), "-m", blobs.save(tmp_path / "m.onnx"), "--no-images"

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("detpost.runs.journal.Journal.finish", interrupt)
        assert cli(*command, "--color", "bgr").status != 0
    path = tmp_path / "runs/1/run.json"
    header = json.loads(path.read_text())
    del header["reading"]["assumed"]  # as an earlier release would have chosen that order
    path.write_text(json.dumps(header))

    assert "stored" not in cli(*command, "--conf", "0.5").err  # which is another command
    assert json.loads((tmp_path / "runs/2/run.json").read_text())["card"]["input"]["color"] == "rgb"
    shutil.rmtree(tmp_path / "runs/2")
    assert "continuing with the card stored in runs" in cli(*command).err
    assert json.loads(path.read_text())["card"] == header["card"] and not (tmp_path / "runs/2").exists()


@pytest.mark.parametrize(("top", "is_backed"), [(2, True), (255, False)])
def test_a_range_of_another_scale_has_no_backing_although_none_is_usual(top, is_backed):
    """Pixels in 0..255 give confident noise in a model that was trained on 0..1."""
    assert bool(_backing_of_range(np.linspace(0, 1), np.linspace(0, top), None, CUSTOM)) == is_backed
