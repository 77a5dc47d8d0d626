import numpy as np
import pytest

from beam_pipeline.config.detector import DetectorOptions
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.models.detector import network
from tests.support.detectors import tiny_preset


def built(folder, **settings):
    preset = str(tiny_preset(folder))
    options = DetectorOptions(
        data="in", model_dir="out", backbone=preset, pixel_range="0..1", **settings
    )
    return network.build(options, Size(200, 70), 2, [40, 600])


@pytest.mark.parametrize(("freeze", "learning"), [("none", 0), ("early", 1), ("all", 4)])
def test_frozen_layers_are_the_first_ones(freeze, learning, tmp_path):
    model = built(tmp_path, freeze=freeze)
    paths = [variable.path for variable in model.trainable_variables]
    assert {p[:6] for p in paths if p.startswith("stack")} == {
        f"stack{n}" for n in range(learning, 4)
    }
    assert not any("_bn" in path for path in paths)


def test_large_boxes_in_a_wide_image_get_a_prediction_for_each_anchor(tmp_path):
    model = built(tmp_path, head_layers=1)
    predictions = model.predict_on_batch(np.zeros((1, 70, 200, 3), "uint8"))
    # Strides 8 to 128 on 224x96.
    anchors = 9 * (28 * 12 + 14 * 6 + 7 * 3 + 4 * 2 + 2 * 1)
    assert predictions.shape == (1, anchors, 6)
    assert len(network.anchors_of(model)) == anchors
    np.testing.assert_allclose(1 / (1 + np.exp(-predictions[..., 4:])), 0.01, rtol=0.1)
