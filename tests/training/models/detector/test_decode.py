import math

import numpy as np
import pytest

from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.models.detector.anchors import Anchors
from beam_pipeline.training.models.detector.decode import BoxDecoder

ANCHORS = np.array([[0, 0, 20, 20], [2, 0, 22, 20], [100, 40, 140, 60]], "float32")


def decoded(scores, deltas=((0, 0, 0, 0),) * 3, **settings):
    scores = np.array(scores)
    predictions = np.concatenate([deltas, np.log(scores / (1 - scores))], axis=1)
    return BoxDecoder(ANCHORS, Size(200, 100), **settings).decode(predictions.astype("float32"))


def test_boxes_are_shares_of_the_image_and_the_rest_is_blank():
    deltas = [[0] * 4, [0] * 4, [0.25, -0.5, math.log(2), 0]]
    found = decoded([[0.01, 0.01], [0.01, 0.01], [0.01, 0.9]], deltas, max_detections=2)
    np.testing.assert_allclose(found["boxes"], [[0.3, 0.45, 0.5, 0.85], [0] * 4], atol=1e-6)
    assert found["scores"] == pytest.approx([0.9, 0])
    assert (found["classes"].tolist(), found["count"]) == ([1, -1], 1)


def test_only_boxes_of_one_class_suppress_each_other():
    found = decoded([[0.9, 0.01], [0.8, 0.7], [0.6, 0.01]])
    assert found["scores"][: found["count"]] == pytest.approx([0.9, 0.7, 0.6])


def test_the_limits_keep_the_best():
    scores = [[0.3, 0.01], [0.01, 0.7], [0.6, 0.01]]
    assert decoded(scores, max_detections=1)["scores"] == pytest.approx([0.7])
    assert decoded(scores, min_score=0.5)["count"] == 2


def test_boxes_are_cut_to_the_image_or_dropped():
    deltas = [[-5, 0, 0, 0], [0] * 4, [0, 0, 1e4, 1e4]]
    found = decoded([[0.9], [0.01], [0.8]], deltas, min_score=0.02)
    assert (found["count"], found["boxes"][0].tolist()) == (1, [0, 0, 1, 1])


@pytest.mark.parametrize("min_score", [0, 0.9])
def test_an_export_decodes_the_same_boxes_with_tensorflows_own_suppression(min_score):
    from beam_pipeline.training.export import boxes

    size = Size(96, 64)
    anchors = Anchors(2.0, 5).corners(size)
    decoder = BoxDecoder(anchors, size, min_score=min_score)
    random = np.random.default_rng(0)
    for _ in range(10):
        predictions = random.normal(0, 0.8, (len(anchors), 4 + 3)).astype("float32")
        # Rounding makes many scores equal.
        predictions[:, 4:] = predictions[:, 4:].round(1)
        found = decoder.decode(predictions)
        for name, values in boxes.decode_batch(decoder, predictions[None]).items():
            assert found[name].dtype == values.numpy().dtype
            np.testing.assert_allclose(found[name], values[0], atol=1e-5, err_msg=name)
