import pytest

import detpost
from tests import graphs


def test_a_detector_given_as_a_model_is_refused_by_name(tmp_path, write_image):
    detector = detpost.Detector(graphs.brightness_model(tmp_path / "m.onnx"))
    with detector, pytest.raises(detpost.DetpostError, match=r"model takes a path.*not a Detector"):
        detpost.detect(write_image(), model=detector)
