import math

import numpy as np
import pytest

from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.models.detector.anchors import Anchors


@pytest.mark.parametrize(("small", "large"), [(16, 80), (25, 60), (40, 300), (14, 500)])
def test_a_square_of_any_side_in_the_data_matches_an_anchor(small, large):
    sides = np.geomspace(small, large, 100)
    corners = Anchors.fitted(sides).corners(Size(32, 32))
    squares = np.array([x1 - x0 for x0, y0, x1, y1 in corners if x1 - x0 == y1 - y0])
    overlaps = (np.minimum(sides[:, None], squares) / np.maximum(sides[:, None], squares)) ** 2
    assert overlaps.max(axis=1).min() >= 0.5


def test_small_boxes_need_no_levels_above_the_backbone():
    assert Anchors.fitted([20, 70]).max_level == 5


@pytest.mark.slow
def test_the_anchors_are_those_of_keras_hub_which_the_first_release_used():
    import keras_hub

    for side in [2.0, 4.0, *np.random.default_rng(0).uniform(2, 4, 8).round(2).tolist()]:
        generator = keras_hub.layers.AnchorGenerator("xyxy", 3, 7, 3, [0.5, 1.0, 2.0], side)
        expected = np.concatenate(list(generator(np.zeros((128, 128, 1))).values()))
        np.testing.assert_array_equal(Anchors(side, 7).corners(Size(128, 128)), expected)


def test_each_level_keeps_its_stride_on_a_size_that_it_does_not_divide():
    corners = Anchors.fitted([40, 600]).corners(Size(330, 150))
    centres = (corners[::9, :2] + corners[::9, 2:]) / 2
    # The network pads 330x150 to 352x160.
    expected = [
        [column * stride, row * stride]
        for stride in (8, 16, 32, 64, 128)
        for row in range(math.ceil(160 / stride))
        for column in range(math.ceil(352 / stride))
    ]
    assert centres.tolist() == expected
