import math

import numpy as np
import pytest

from beam_pipeline.training.models.detector.anchors import anchor_corners, fitted_generator


@pytest.mark.parametrize(("small", "large"), [(16, 80), (25, 60), (40, 300), (14, 500)])
def test_a_square_of_any_side_in_the_data_matches_an_anchor(small, large):
    sides = np.geomspace(small, large, 100)
    corners = anchor_corners(fitted_generator(sides), 32, 32)
    squares = np.array([x1 - x0 for x0, y0, x1, y1 in corners if x1 - x0 == y1 - y0])
    overlaps = (np.minimum(sides[:, None], squares) / np.maximum(sides[:, None], squares)) ** 2
    assert overlaps.max(axis=1).min() >= 0.5


def test_small_boxes_need_no_levels_above_the_backbone():
    assert fitted_generator([20, 70]).max_level == 5


def test_each_level_keeps_its_stride_on_a_size_that_it_does_not_divide():
    corners = anchor_corners(fitted_generator([40, 600]), 150, 330)
    centres = (corners[::9, :2] + corners[::9, 2:]) / 2
    # The network pads 330x150 to 352x160.
    expected = [
        [column * stride, row * stride]
        for stride in (8, 16, 32, 64, 128)
        for row in range(math.ceil(160 / stride))
        for column in range(math.ceil(352 / stride))
    ]
    assert centres.tolist() == expected
