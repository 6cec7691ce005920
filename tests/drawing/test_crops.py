import cv2
import numpy as np
import pytest

from detpost.core.detections import Detections
from detpost.drawing.crops import crops
from detpost.shapes.rotated import corners_of, upright_around


@pytest.mark.parametrize("degrees", [20, 45, 70, -20, -70])
def test_a_rotated_box_is_cut_along_its_sides(degrees):
    corners = corners_of(np.array([[100.0, 80, 120, 30]]), np.radians([degrees]))
    pixels = cv2.fillPoly(np.zeros((160, 200, 3), np.uint8), [corners[0].round().astype(np.int32)], (255, 255, 255))
    pixels[:, :100, 0] = 0  # marks the left end
    found = Detections.of(upright_around(corners), [1], [0])
    (crop,) = crops(pixels, found.with_shapes(rotated=corners))
    assert crop.shape == (30, 120, 3) and (crop[..., 1] > 127).mean() > 0.95
    assert (crop[15, 5, 0], crop[15, 115, 0]) == (0, 255)
    assert next(crops(pixels, found)).shape[0] > 60
