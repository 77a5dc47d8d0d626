import numpy as np
import pytest

from beam_pipeline.config.detector import DetectorOptions
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.models.backbones import load_backbone
from beam_pipeline.training.models.detector import network
from beam_pipeline.training.models.detector.anchors import Anchors
from tests.support.detectors import tiny_preset


def built(folder, preset=tiny_preset, **settings):
    options = DetectorOptions(
        data="in", model_dir="out", backbone=str(preset(folder)), pixel_range="0..1", **settings
    )
    backbone = load_backbone(options, Size(224, 96))
    return network.build(options, backbone, Size(200, 70), 2, 7).model


def tiny_efficientnet(folder):
    import keras_hub

    keras_hub.models.EfficientNetBackbone(
        stackwise_kernel_sizes=[3] * 4,
        stackwise_num_repeats=[1] * 4,
        stackwise_input_filters=[8] * 4,
        stackwise_output_filters=[8] * 4,
        stackwise_expansion_ratios=[1] * 4,
        stackwise_squeeze_and_excite_ratios=[0] * 4,
        stackwise_strides=[2] * 4,
        stackwise_block_types=["v1"] * 4,
        stackwise_width_coefficients=[1] * 4,
        stackwise_depth_coefficients=[1] * 4,
    ).save_to_preset(str(folder))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("freeze", "learning"), [("none", 0), ("early", 1), ("all", 4)])
def test_frozen_layers_are_the_first_ones(freeze, learning, tmp_path):
    model = built(tmp_path, freeze=freeze, pyramid_width=8)
    paths = [variable.path for variable in model.trainable_variables]
    assert {p[:6] for p in paths if p.startswith("stack")} == {
        f"stack{n}" for n in range(learning, 4)
    }
    assert not any("_bn" in path for path in paths)


@pytest.mark.parametrize("preset", [tiny_preset, tiny_efficientnet])
def test_large_boxes_in_a_wide_image_get_a_prediction_for_each_anchor(preset, tmp_path):
    model = built(tmp_path, preset, head_layers=1, pyramid_width=8)
    predictions = model.predict_on_batch(np.zeros((1, 70, 200, 3), "uint8"))
    # Strides 8 to 128 on 224x96.
    anchors = 9 * (28 * 12 + 14 * 6 + 7 * 3 + 4 * 2 + 2 * 1)
    assert predictions.shape == (1, anchors, 6)
    assert len(Anchors(4, 7).corners(Size(200, 70))) == anchors
    np.testing.assert_allclose(1 / (1 + np.exp(-predictions[..., 4:])), 0.01, rtol=0.1)
