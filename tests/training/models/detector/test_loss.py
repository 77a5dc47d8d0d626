import math

import numpy as np
import pytest

from beam_pipeline.training.models.detector.loss import DetectionLoss

# Two squares apart, and a third that overlaps the first by 0.45.
ANCHORS = np.array([[0, 0, 20, 20], [100, 0, 120, 20], [0, 0, 20, 9]], "float32")
PADDING = [0, 0, 0, 0, -1, 0]
# Focal losses at a score of one half: alpha, times 0.5 squared, times log 2.
MISSED, FALSE_ALARM = 0.25 * 0.25 * math.log(2), 0.75 * 0.25 * math.log(2)


def loss_of(objects, changes=()):
    """`changes` are (anchor, column, value) in predictions of two classes that are else zero."""
    predictions = np.zeros((1, 3, 6), "float32")
    for anchor, column, value in changes:
        predictions[0, anchor, column] = value
    rows = np.array([objects + [PADDING] * (3 - len(objects))], "float32")
    return DetectionLoss(ANCHORS).per_image(rows, predictions)[0]


@pytest.mark.slow
def test_an_image_without_boxes_is_all_background():
    assert loss_of([]) == pytest.approx(6 * FALSE_ALARM)


def test_an_anchor_between_the_thresholds_is_left_out():
    assert loss_of([[0, 0, 20, 20, 1, 0]]) == pytest.approx(MISSED + 3 * FALSE_ALARM)


def test_the_right_deltas_and_classes_cost_nothing():
    right = [(1, 0, 0.1), (1, 1, 0.25), (1, 3, math.log(1.5)), (1, 4, -20), (1, 5, 20)]
    silent = [(anchor, column, -20) for anchor in (0, 2) for column in (4, 5)]
    box = [102, 0, 122, 30, 1, 0]
    assert loss_of([box], right + silent) == pytest.approx(0, abs=1e-6)
    assert loss_of([box], right[1:] + silent) == pytest.approx(0.1, abs=1e-6)


def test_a_box_that_fits_no_anchor_gets_the_best_one():
    speck = [[109, 9, 111, 11, 0, 0]]
    assert loss_of(speck, [(1, 4, 5)]) < loss_of(speck) < loss_of(speck, [(1, 4, -5)])


def test_a_crowd_excuses_its_own_class_inside_it_and_nothing_else():
    crowd = [[90, 0, 300, 200, 1, 1]]
    assert loss_of(crowd) == pytest.approx(5 * FALSE_ALARM)
    assert loss_of(crowd, [(1, 5, 9)]) == pytest.approx(loss_of(crowd))
    assert loss_of(crowd, [(1, 4, 9)]) > loss_of(crowd) + 1
    assert loss_of(crowd, [(0, 5, 9)]) > loss_of(crowd) + 1


def test_an_object_inside_a_crowd_is_still_learnt():
    objects = [[90, 0, 300, 200, 1, 1], [100, 0, 120, 20, 1, 0]]
    assert loss_of(objects) == pytest.approx(MISSED + 5 * FALSE_ALARM)
