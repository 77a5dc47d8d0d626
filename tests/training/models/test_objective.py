"""The classifier's loss and accuracy, against Keras's losses and sums done by hand."""

import keras
import numpy as np
import pytest

from beam_pipeline.training.models.classifier.objective import Objective

LOGITS = np.array([[2, 0, -1], [0.5, 1, 3], [-1, 2, 0.3]], "float32")
WEIGHTS = np.array([0.5, 1, 8])


def measured(objective, labels):
    values = objective(keras.ops.convert_to_tensor(LOGITS), {"label": np.array(labels)})
    return np.asarray(values["loss"]), np.asarray(values["accuracy"])


def cross_entropy(labels, smoothing):
    one_hot = np.eye(3)[labels]
    return np.asarray(keras.losses.categorical_crossentropy(one_hot, LOGITS, True, smoothing))


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_an_image_has_its_smoothed_loss_times_the_weight_of_its_class(smoothing):
    labels = [0, 1, 2]
    losses, accuracy = measured(Objective(False, smoothing), labels)
    assert losses == pytest.approx(cross_entropy(labels, smoothing), rel=1e-5)
    assert accuracy.tolist() == [1, 0, 0]
    weighted, _ = measured(Objective(False, smoothing, WEIGHTS), labels)
    assert weighted == pytest.approx(losses * WEIGHTS, rel=1e-5)


def test_a_mixed_image_has_the_losses_and_the_accuracy_of_its_two_labels():
    first, second = [0, 1, 2], [2, 2, 0]
    shares = 0.75 * np.eye(3)[first] + 0.25 * np.eye(3)[second]
    losses, accuracy = measured(Objective(False, 0.1, WEIGHTS), shares)
    expected = 0.75 * WEIGHTS[first] * cross_entropy(first, 0.1)
    expected += 0.25 * WEIGHTS[second] * cross_entropy(second, 0.1)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert accuracy.tolist() == [0.75, 0.25, 0]


def test_several_labels_may_be_mixed_or_absent():
    shares = np.array([[1, 0, 1], [0.25, 0.75, 0], [0, 0, 0]], "float32")
    losses, accuracy = measured(Objective(True, 0.2, WEIGHTS), shares)
    plain = np.asarray(keras.losses.binary_crossentropy(shares, LOGITS, True, 0.2))
    assert losses == pytest.approx(plain * [4.25, 0.875, 1], rel=1e-5)
    assert accuracy.tolist() == [[1, 1, 0], [0.25, 0.75, 0], [1, 0, 0]]
