"""`detpost optimize`, with fixed times in place of the clock."""

import json
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest

import detpost
from detpost.core.detections import Detections
from detpost.errors import ModelError, UsageError
from detpost.optimizing import bench, checks
from detpost.optimizing.bench import Bench, Variant
from detpost.optimizing.images import split_images
from detpost.runs.sources import collect
from detpost.settings import Levels
from tests.optimizing.nets import fix_times, squares_model, write_photos


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "truth.json").write_text(json.dumps(write_photos(folder, 30)))
    return folder


@pytest.fixture
def optimize(cli, photos, monkeypatch):
    """Run the command on model.onnx, and add its table, by name."""

    def call(*words, **times):
        fix_times(monkeypatch, **times)
        done = cli("optimize", "model.onnx", "--images", photos, "-o", "fast.onnx", "--json", *words)
        if done.out:
            done.json = json.loads(done.out)
            done.rows = {row["name"]: row for row in done.json["variants"]}
        return done

    return call


def boxes(model, image):
    with detpost.Detector(model) as detector:
        found = detector(image)
    return found.boxes.round().tolist(), found.labels


def test_it_writes_a_drop_in_that_needs_no_flags(optimize, photos):
    model = onnx.load(squares_model("model.onnx", opset=11))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=200)
    done = optimize("--truth", photos / "truth.json", "--max-ap-drop", 0.01)
    assert (done.status, done.json["out"], done.json["chosen"]) == (0, "fast.onnx", "int8+rectangular")
    assert list(done.rows) == ["original", "rectangular", "int8", "int8+rectangular"]
    row = done.rows["int8+rectangular"]
    assert (row["speedup"], row["bytes"], row["passed"]) == (2.5, Path("fast.onnx").stat().st_size, True)
    assert 0.95 < row["agreement"] < 1 and (row["ap_change"]["a"], row["ap_change"]["images"]) == (pytest.approx(1), 20)

    expected = boxes("model.onnx", photos / "0.png")
    Path("weights").unlink()
    onnx.checker.check_model("fast.onnx", full_check=True)
    assert boxes("fast.onnx", photos / "0.png") == expected and len(expected[0]) == 3


def test_a_float16_model_keeps_its_ports(optimize):
    original = onnx.load(squares_model("model.onnx", dtype="float16", channels_last=True))
    done = optimize(**{"int8+rectangular": 20})
    assert done.json["chosen"] == "int8" and done.rows["simplified"]["passed"]
    fast = onnx.load("fast.onnx")
    assert (fast.graph.input, fast.graph.output) == (original.graph.input, original.graph.output)


def test_weights_that_are_listed_as_inputs_are_frozen(optimize):
    model = onnx.load(squares_model("model.onnx", layers=False))
    weights = model.graph.initializer[0]
    model.graph.input.append(onnx.helper.make_tensor_value_info(weights.name, weights.data_type, weights.dims))
    onnx.save(model, "model.onnx")
    assert optimize(simplified=5).json["chosen"] == "simplified"


def test_harmful_layers_stay_in_float(optimize):
    squares_model("model.onnx", outlier=400.0)
    unsearched = optimize("--resize", "stretch", int8=10)  # where int8 gains no time, all layers are quantised
    assert unsearched.status == 1 and unsearched.rows["int8"]["agreement"] < 0.9
    assert optimize("--resize", "stretch", "--min-agreement", 0.95).json["chosen"] == "int8"
    weights = [tensor for tensor in onnx.load("fast.onnx").graph.initializer if len(tensor.dims) == 4]
    assert {tensor.data_type for tensor in weights if tensor.dims[0] == 12} == {1, 3}  # float and int8


def test_rounding_has_a_stricter_limit_and_a_failing_variant_is_not_chosen(optimize, monkeypatch):
    squares_model("model.onnx")
    monkeypatch.setattr(checks, "_ROUNDING_AGREEMENT", 0.99999)
    done = optimize()
    assert done.json["chosen"] == "rectangular" and "rounding alone" in done.rows["int8+rectangular"]["reason"]


def test_a_variant_that_lowers_the_scores_fails(optimize, monkeypatch):
    squares_model("model.onnx", layers=False)
    detect = Bench.detect

    def without_some_boxes(self, variant, *arguments):
        found = detect(self, variant, *arguments)
        return found if variant.name == "original" else [boxes[:1] for boxes in found[:6]] + found[6:]

    monkeypatch.setattr(Bench, "detect", without_some_boxes)
    done = optimize()
    assert done.status == 1 and done.rows["rectangular"]["agreement"] > 0.85
    assert done.rows["rectangular"]["reason"] == "its scores fall by 20% overall, and may fall by 10%"
    assert optimize("--min-agreement", 0.8).json["chosen"] == "rectangular"


def test_the_closest_of_the_fastest_is_chosen(optimize):
    squares_model("model.onnx")
    assert optimize(rectangular=6.8, **{"int8": 9, "int8+rectangular": 6.6}).json["chosen"] == "rectangular"


def test_without_a_gain_nothing_is_written(optimize):
    squares_model("model.onnx", layers=False)
    done = optimize(rectangular=9.7)
    assert (done.status, done.json["out"], done.json["chosen"]) == (1, None, None)
    assert "5% faster" in done.err and not Path("fast.onnx").exists()


def test_an_undecided_gate_writes_nothing(optimize, photos):
    rows, columns = np.indices((8, 8)).reshape(2, -1)
    # On a rectangular input, the cells count from another row, and these boxes get other heights.
    squares_model(
        "model.onnx", layers=False, cells=8 * np.array([columns + 0.5, rows + 0.5, [1] * 64, 1.2 - rows / 17.5])
    )
    done = optimize("--truth", photos / "truth.json", "--max-ap-drop", 0.01)
    assert done.status == 1 and done.rows["rectangular"]["reason"] == "AP falls by more than 0.01"
    drop = -done.rows["rectangular"]["ap_change"]["change"]
    done = optimize("--truth", photos / "truth.json", "--max-ap-drop", drop + 0.005)
    assert done.status == 2 and "too few images" in done.err and "would decide it" in done.out
    assert not Path("fast.onnx").exists()


def test_a_gate_needs_enough_labelled_images(optimize, photos):
    squares_model("model.onnx", layers=False)
    truth = json.loads((photos / "truth.json").read_text())
    objects = [box for box in truth["annotations"] if box["image_id"] < 9]
    Path("few.json").write_text(json.dumps(truth | {"images": truth["images"][:9], "annotations": objects}))
    done = optimize("--truth", "few.json", "--max-ap-drop", 0.01)
    assert done.status == 2 and "too few images to decide" in done.err and not Path("fast.onnx").exists()
    result = detpost.optimize("model.onnx", "fast.onnx", images=photos, truth="few.json")
    assert f"20 held-out images, {result.variants[1].ap_change.images} of them with ground truth" in str(result)


def test_float16_is_tried_on_other_providers(optimize, monkeypatch):
    squares_model("model.onnx", layers=False)
    monkeypatch.setattr(bench, "CPU_PROVIDER", None)
    done = optimize(**{"float16+rectangular": 1})
    assert done.json["chosen"] == "float16+rectangular" and done.rows["float16"]["agreement"] > 0.99
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in onnx.load("fast.onnx").graph.initializer}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "model.onnx"], "one of the inputs"),
        (["-o", "other.onnx"], "did not write it"),
        (["-o", "other.onnx/new/fast.onnx"], "other.onnx is not a folder"),
        (["--max-ap-drop", 0.01], "needs ground truth"),
        (["--min-agreement", 80], "from 0 to 1"),
        (["--conf", 0.9999], "finds 0 boxes"),
    ],
)
def test_refusals(optimize, words, message):
    shutil.copy(squares_model("model.onnx"), "other.onnx")
    done = optimize(*words)
    assert done.status == 2 and message in done.err
    assert Path("other.onnx").read_bytes() == Path("model.onnx").read_bytes()


def test_a_quantised_model_is_refused(optimize, photos):
    squares_model("model.onnx")
    optimize("--resize", "stretch")
    with pytest.raises(ModelError, match="quantised already"):
        detpost.optimize("fast.onnx", "faster.onnx", images=photos)


def test_copies_and_damaged_files_count_for_nothing(photos, tmp_path, caplog):
    folder = shutil.copytree(photos, tmp_path / "all/a").parent
    shutil.copytree(photos, folder / "b")
    (folder / "bad.png").touch()
    split = split_images(collect([folder]), Levels(), check_all=False)
    assert sorted(int(path.stem) for path in split.calibration + split.held_out) == list(range(30))
    assert len(split.calibration) == 10 and "bad.png" in caplog.text
    with pytest.raises(UsageError, match="holds 11 different images"):
        split_images(collect([f"{folder}/*/1*.png"]), Levels(), check_all=False)


@pytest.fixture
def loaded(tmp_path):
    with detpost.Detector(squares_model(tmp_path / "model.onnx", layers=False)) as detector:
        return Bench(detector, iter), Variant("original", onnx.load(tmp_path / "model.onnx"), detector.identity)


def test_agreement_covers_the_shapes(loaded):
    def found(shift):
        box = Detections(np.array([[0, 0, 40, 40.0]]), np.array([[0]]), np.array([[0.9]]), image_wh=(64, 64))
        return [box.with_shapes(keypoints=np.array([[[10 + shift, 10, 1], [20, 20 + shift, 1]]], float))]

    assert loaded[0].agreement(found(0), found(0)) == pytest.approx(1)
    assert loaded[0].agreement(found(0), found(15)) < 0.5


@pytest.mark.parametrize("cpu_share", [1, 0.5])
def test_variants_take_turns_and_count_with_their_best_time(loaded, photos, monkeypatch, cpu_share):
    the_bench, variant = loaded
    clock, order, calls = [0.0], [], count()

    def infer(detector, images):
        order.append(detector)
        is_disturbed = next(calls) < 4
        clock[0] += 0.5 if is_disturbed else 0.002 + 0.001 * (detector is order[0])

    monkeypatch.setattr(bench, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(bench, "process_time", lambda: cpu_share * clock[0])
    monkeypatch.setattr(detpost.Detector, "infer", infer)
    assert the_bench.milliseconds([variant, variant], [photos / "0.png", photos / "1.png"]) == pytest.approx([3, 2])
    assert order[0] is not order[1] and order[:2] == order[2:4]
    assert the_bench.was_disturbed == (cpu_share < 1)
