"""The signatures that real exporters write: each is decoded, or refused by name."""

import json

import numpy as np
import onnx
import pytest

from detpost import Detector
from detpost.errors import ModelError
from tests import graphs
from tests.model import heads as h
from tests.model.exports import FAMILIES, ultralytics, unbatched

RAW, LISTED = FAMILIES["yolov8"], FAMILIES["end2end"]
FREE = {"dynamic": True, "batch": "batch"}
MASKS = np.zeros((1, 32, 160, 160), "float32")
RAW_MASKS = RAW.but(names="output0 output1", outputs=lambda s: [*h.yolov8(s, 32), MASKS])
LISTED_MASKS = LISTED.but(names="output0 output1", outputs=lambda s: [*h.table(s, extra=32), MASKS])
LISTED_POINTS, POSE = LISTED.but(outputs=lambda s: h.table(s, extra=51)), {"task": "pose", "kpt_shape": "[17, 3]"}
RAW_ANGLES = RAW.but(outputs=lambda s: [np.pad(h.yolov8(s)[0], ((0, 0), (0, 1), (0, 0)))])
LISTED_ANGLES = LISTED.but(outputs=lambda s: [h.one(h.centred((rows := s.padded())[0]), *rows[1:], np.zeros(300))])
TORCHVISION = FAMILIES["torchvision"]

ULTRALYTICS = {
    **dict.fromkeys(["yolov8n", "yolo11n", "yolo11n,quantize=16", "yolov5n", "yolo26n"], ultralytics(RAW)),
    "yolo11n,dynamic=True": ultralytics(RAW.but(**FREE)),
    "yolo11n,nms=True": ultralytics(LISTED, nms=True),
    "yolo11n,nms=True,dynamic=True,batch=2": ultralytics(LISTED.but(**FREE), nms=True),
    "yolo11n,batch=4,imgsz=320": ultralytics(RAW.but(batch=4, size=(320, 320))),
    "yolov10n": ultralytics(RAW, head="v10Detect"),
    "yolov10n,nms=False": ultralytics(LISTED, head="v10Detect", end2end=True, nms=False),
    "yolo26n,nms=False": ultralytics(LISTED, end2end=True, nms=False),
    "yolo26n,nms=False,dynamic=True": ultralytics(LISTED.but(**FREE), end2end=True, nms=False),
    "yolo11n-seg": ultralytics(RAW_MASKS, "segment", "Segment"),
    "yolo11n-seg,nms=True": ultralytics(LISTED_MASKS, "segment", "Segment", nms=True),
    "yolo26n-seg,nms=False": ultralytics(LISTED_MASKS, "segment", "Segment26", end2end=True, nms=False),
    "yolo11n-pose": ultralytics(RAW.but(outputs=lambda s: h.yolov8(s, 51)), head="Pose", **POSE),
    "yolo11n-pose,nms=True": ultralytics(LISTED_POINTS, head="Pose", nms=True, **POSE),
    "yolo26n-pose,nms=False": ultralytics(LISTED_POINTS, head="Pose26", end2end=True, nms=False, **POSE),
    "yolo11n-obb": ultralytics(RAW_ANGLES, "obb", "OBB"),
    "yolo11n-obb,nms=True": ultralytics(LISTED_ANGLES, "obb", "OBB", nms=True),
    "yolo26n-obb,nms=False": ultralytics(LISTED_ANGLES, "obb", "OBB26", end2end=True),
    "rtdetr-l": ultralytics(FAMILIES["ultralytics-rtdetr"], head="RTDETRDecoder"),
}
DECODED = {
    **{f"ultralytics/{name}": export for name, export in ULTRALYTICS.items()},
    "torchvision/ssdlite320": TORCHVISION.but(
        names="4212 4181 4182", outputs=lambda s: unbatched(h.apart(s, "bsc", 300))
    ),
    "torchvision/fasterrcnn_mobilenet_320": TORCHVISION.but(names="2037 2007 2006"),
    "torchvision/fasterrcnn_mobilenet_320,list-input": TORCHVISION.but(input="images float32 CHW"),
    "transformers/yolos": FAMILIES["detr"].but(batch="batch"),
    "transformers/rt_detr": FAMILIES["rt-detr"].but(batch="batch"),
    "transformers/d_fine": FAMILIES["rt-detr"].but(batch="batch"),
    "rf-detr": FAMILIES["rf-detr"],
    "rt-detr": FAMILIES["rt-detr-deploy"],
    "d-fine": FAMILIES["rt-detr-deploy"],
    "mmdeploy": FAMILIES["mmdeploy"].but(input="input float32 BCHW", batch="batch"),
    "paddledetection-nms": FAMILIES["paddle-nms"].but(
        extra=(("scale_factor", "float32", [1, 2]), ("im_shape", "float32", [1, 2]))
    ),
    "ppyoloe-exclude_nms": FAMILIES["ppyoloe"],
    "yolov7-end2end-ort": FAMILIES["yolov7-end2end"],
    "end2end-tensorrt": FAMILIES["nms-outputs"],
    "yolov6": FAMILIES["yolov6"],
    "yolo-nas-plain": FAMILIES["yolo-nas"],
    "yolo-nas-export-batch": FAMILIES["yolo-nas-batch"],
    "yolo-nas-export-flat": FAMILIES["yolo-nas-flat"],
    "damo-yolo": FAMILIES["damo-yolo"],
    "nanodet-plus": FAMILIES["nanodet-plus"],
}
CLASSIFIER = RAW.but(classes=1000, size=(224, 224), outputs=lambda s: [np.full((1, 1000), 0.001, "float32")])
REFUSED = {
    "ultralytics/yolo11n-cls,imgsz=224": (ultralytics(CLASSIFIER, "classify", "Classify"), "classifier"),
}


@pytest.mark.parametrize("name", DECODED)
def test_decoded(tmp_path, caplog, name):
    found = DECODED[name].check(tmp_path, device="cpu")
    assert (found.masks is not None, found.rotated is not None) == ("-seg" in name, "-obb" in name)
    assert ("do not lie on their objects" in caplog.text) == ("-pose" in name)  # these keypoints are noise


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(tmp_path, name):
    export, word = REFUSED[name]
    with pytest.raises(ModelError, match=word):
        Detector(export.save(tmp_path / "model.onnx"))


def test_damo_yolo_with_the_untrained_last_column(tmp_path):
    export = FAMILIES["damo-yolo"]
    arrays = export.arrays()
    arrays["output"] = np.pad(arrays["output"], ((0, 0), (0, 0), (0, 1)), constant_values=0.01)
    export.check(tmp_path, arrays, device="cpu")


def test_a_graph_with_a_tensorrt_plugin_is_refused_with_its_name(tmp_path, cli, write_image):
    node = onnx.helper.make_node("EfficientNMS_TRT", ["images"], ["num_dets"], domain="TRT")
    ports = [graphs.port("images", "float32", [1, 3, 64, 64])], [graphs.port("num_dets", "int32", [1, 1])]
    result = cli("detect", write_image(), "-m", graphs.save(tmp_path / "plugin.onnx", [node], *ports, {}))
    assert result.status == 2 and "EfficientNMS_TRT" in result.err


def test_no_recorded_signature_is_missing(corpus):
    recorded = json.loads((corpus / "signatures.json").read_text("utf-8"))
    exports = DECODED | {name: export for name, (export, _) in REFUSED.items()}
    assert exports.keys() == recorded["exported"].keys() | recorded["read_from_scripts"].keys()
    for name, entry in recorded["exported"].items():
        shapes = [list(array.shape[1:]) for array in exports[name].arrays().values()]
        assert shapes == [shape[1:] for shape in entry["shapes_when_run"]], name
        assert list(exports[name].arrays()) == [output["name"] for output in entry["outputs"]], name
