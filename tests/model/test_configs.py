import json

import pytest

import detpost
from detpost.errors import ModelError
from detpost.model.configs import read_configs
from detpost.model.sources import find_model
from tests import graphs

CONFIG = {"model_type": "detr", "id2label": {"0": "cat", "1": "dog", "2": "fox"}}
STATS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.3]}
DETR, RT_DETR = {"feature_extractor_type": "DetrFeatureExtractor"}, {"image_processor_type": "RTDetrImageProcessor"}


def export(folder, processor, config=CONFIG, file="onnx/model.onnx"):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return graphs.constant_model(folder / file, graphs.detr_outputs(), shape=(1, 3, "h", "w"))


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"size": {"height": 32, "width": 48}}, {"resize": "stretch", "size": "48x32"}),
        ({"size": [32, 48]}, {"resize": "stretch", "size": "48x32"}),
        ({"size": 48}, {"resize": "stretch", "size": "48x48"}),
        (DETR | {"size": 48}, {"resize": "shortest-edge", "size": 48, "longest": 1333}),
        ({"size": 48, "max_size": 70}, {"resize": "shortest-edge", "size": 48, "longest": 70}),
        ({"size": {"shortest_edge": 48, "longest_edge": 70, "height": None}}, {"size": 48, "longest": 70}),
        ({"size": {"longest_edge": 64}, "do_pad": False}, {"resize": "shortest-edge", "size": 64, "longest": 64}),
        (
            STATS | {"size": {"max_height": 32, "max_width": 48}, "do_pad": True, "pad_size": [32, 48]},
            {"resize": "letterbox", "size": "48x32", "place": "top-left", "pad": 128},
        ),
        (STATS, {"divide": 255, "mean": [0.4, 0.5, 0.6], "std": [0.1, 0.2, 0.3], "interpolation": "antialias"}),
        (STATS | {"do_normalize": False}, {"mean": [0, 0, 0], "std": [1, 1, 1]}),
        (STATS | RT_DETR, {"mean": [0, 0, 0], "std": [1, 1, 1]}),
        (
            {"do_rescale": False, "image_mean": 3, "resample": 3},
            {"divide": 1, "mean": [3] * 3, "interpolation": "cubic"},
        ),
        ({"rescale_factor": 0.00392156862745098}, {"divide": 255}),
    ],
)
def test_processor_spellings(tmp_path, processor, expected):
    export(tmp_path, processor)
    (layer,) = find_model(tmp_path).layers
    assert {key: layer.table["input"][key] for key in expected} == expected


def test_configs_lie_below_cards_and_flags(tmp_path):
    model = export(tmp_path, STATS | {"size": {"height": 32, "width": 48}})
    model.with_suffix(".toml").write_text("[input]\nstd = [2, 2, 2]")
    with detpost.Detector(tmp_path, color="bgr", device="cpu") as detector:
        spec = detector.card.input
        assert (spec.size_wh, spec.mean, spec.std, spec.color) == ((48, 32), (0.4, 0.5, 0.6), (2, 2, 2), "bgr")
        assert detector.names == {0: "cat", 1: "dog", 2: "fox"}
        assert detector.identity.facts["input.mean"].evidence == "preprocessor_config.json"


@pytest.mark.parametrize("config", [{"port": 80}, [1], CONFIG | {"model_type": "vit"}])
def test_unrelated_configs_are_ignored(tmp_path, config):
    source = find_model(export(tmp_path, {"size": 224, "image_processor_type": "ViTImageProcessor"}, config))
    assert (source.layers, source.metadata) == ((), {})


def test_only_a_folder_named_onnx_looks_up(tmp_path):
    assert find_model(export(tmp_path, STATS, file="other/model.onnx")).layers == ()


@pytest.mark.parametrize("bad", [{"size": {"side": 3}}, {"rescale_factor": 0}, {"image_std": [0, 1]}, {"size": "big"}])
def test_a_bad_value_names_its_file(tmp_path, bad):
    with pytest.raises(ModelError, match=r"preprocessor_config\.json"):
        find_model(export(tmp_path, bad))


def test_what_is_left_out_is_told(tmp_path, caplog):
    model = export(tmp_path, RT_DETR | {"do_resize": False})
    (tmp_path / "config.json").write_text("{")
    read_configs(model)
    assert "ignoring" in caplog.text and "turns resizing off" in caplog.text


def test_paddle(tmp_path, model):
    (tmp_path / "infer_cfg.yml").write_text(
        "Preprocess:\n- {type: Resize, interp: 2, keep_ratio: false, target_size: [32, 48]}\n"
        "- {type: NormalizeImage, is_scale: true, norm_type: none, mean: [1, 1, 1], std: [2, 2, 2]}\n"
        "- {type: Permute}\nlabel_list: [cat, 7]\n"
    )
    source = find_model(model)
    assert source.metadata == {"labels": '["cat", "7"]'}
    expected = {"color": "rgb", "divide": 255, "mean": [0, 0, 0], "std": [1, 1, 1], "interpolation": "cubic"}
    assert source.layers[0].table["input"] == expected | {"resize": "stretch", "size": "48x32"}


def test_the_model_of_a_folder(tmp_path):
    with pytest.raises(ModelError, match=r"no \.onnx file"):
        find_model(tmp_path)
    (tmp_path / "onnx").mkdir()
    for name in ("a.onnx", "._a.onnx"):
        (tmp_path / name).touch()
    assert find_model(tmp_path).path == tmp_path / "a.onnx"
    (tmp_path / "onnx" / "b.onnx").touch()
    with pytest.raises(ModelError, match=r"2 ONNX files: a\.onnx, onnx/b\.onnx"):
        find_model(tmp_path)
    (tmp_path / "onnx" / "model.onnx").touch()
    assert find_model(tmp_path).path == tmp_path / "onnx" / "model.onnx"
