import json

import numpy as np
import onnx
from onnx import helper

from tests import graphs


def nms_model(path):
    """Planted rows, passed through a real NMS with the thresholds 0.4 and 0.6."""
    rows = np.float32([[*box, score, class_id] for box, class_id, score in graphs.PLANTED])
    constants = {"rows": rows[None], "boxes": rows[None, :, :4], "scores": rows[None, None, :, 4], "last": np.array(2)}
    constants |= {"most": np.array([9]), "iou": np.float32([0.6]), "conf": np.float32([0.4])}
    nodes = [
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "iou", "conf"], ["kept"]),
        helper.make_node("Gather", ["kept", "last"], ["indices"], axis=1),
        helper.make_node("Gather", ["rows", "indices"], ["output0"], axis=1),
    ]
    ports = [graphs.port("images", "float32", [1, 3, 64, 64])], [graphs.port("output0", "float32", [1, "n", 6])]
    return graphs.save(path, nodes, *ports, constants)


def test_options_that_a_baked_nms_overrules_are_told(cli, write_image, tmp_path):
    job = write_image(), "-m", nms_model(tmp_path / "m.onnx")
    told = cli(*job, "--conf", 0.1, "--iou", 0.45).err
    assert "--conf 0.1 has no effect below 0.4" in told
    assert "--iou has no effect: NMS is baked into the graph, at an overlap of 0.6" in told
    assert "no effect" not in cli(*job, "--conf", 0.5).err


def test_a_silent_run_gives_the_best_score_and_finds_the_input_range(cli, write_image, tmp_path):
    job = write_image(size=(64, 64), level=255), "-m", graphs.brightness_model(tmp_path / "m.onnx")
    assert "the best score was 0.9, so a lower --conf" in cli(*job, "--conf", 0.95).err
    dim = cli(write_image(size=(64, 64), level=1), *job[1:])
    assert dim.status == 0 and "best score was 0.00353" in dim.err and "with --divide 1 it is 0.9" in dim.err


def test_scores_collapsed_by_quantisation_are_diagnosed(cli, write_image, tmp_path):
    constants = {"raw": graphs.yolov8_output(), "step": np.float32(2.5)}
    nodes = [
        helper.make_node("QuantizeLinear", ["raw", "step"], ["whole"]),
        helper.make_node("DequantizeLinear", ["whole", "step"], ["output0"]),
    ]
    ports = [graphs.port("images", "float32", [1, 3, 64, 64])], [graphs.port("output0", "float32", [1, 7, 84])]
    done = cli(write_image(), "-m", graphs.save(tmp_path / "q.onnx", nodes, *ports, constants))
    assert "the best score was 0. Quantisation has probably collapsed the scores" in done.err


def test_external_weights_are_part_of_the_model(cli, write_image, model, tmp_path):
    def export(source):
        (tmp_path / "split.data").unlink(missing_ok=True)
        onnx.save(onnx.load(source), tmp_path / "split.onnx", save_as_external_data=True, location="split.data")

    export(model)
    assert "dog: 90%" in cli(write_image(), "-m", "split.onnx", "-o", "out").out
    assert list(json.loads((tmp_path / "out/run.json").read_text())["model"]["external"]) == ["split.data"]
    export(graphs.yolov8_model(tmp_path / "other.onnx", graphs.PLANTED[:1]))
    assert "model.external.split.data was" in cli("a.png", "-m", "split.onnx", "-o", "out").err
    (tmp_path / "split.data").unlink()
    assert "split.data, which is missing" in cli("a.png", "-m", "split.onnx").err
