"""A mirror must not show one class, or one keypoint, under the name of another."""

import json

import numpy as np
import pytest

from beam_pipeline.reading.sides import left_and_right, mirror_indices
from tests.support.handmade import record, write_set


@pytest.mark.parametrize(
    "pair",
    [
        ("turn_left", "turn_right"),
        ("LeftArrow", "RightArrow"),
        ("keep left", "Keep Right"),
        ("TURN-LEFT", "TURN-RIGHT"),
        ("left", "right"),
        ("lefthand", "righthand"),
        ("kidney_L", "kidney_R"),
        ("33_left_turn", "34_turn_right_ahead"),
        ("left_to_right", "right_to_left"),
        ("signs/left2", "signs/right2"),
    ],
)
def test_classes_that_differ_by_side_are_found(pair):
    assert left_and_right(["stop", pair[0], "yield", pair[1]]) == pair


@pytest.mark.parametrize(
    "names",
    [
        ["bright", "leftover"],
        ["cleft", "upright", "copyright"],
        ["right whale", "blue whale"],
        ["left or right", "straight"],
        ["Cat", "cat", "猫", "犬", "-", "+"],
        [],
    ],
)
def test_other_classes_have_no_sides(names):
    assert left_and_right(names) is None


def test_keypoints_are_paired_however_their_sides_are_spelled():
    names = ["nose", "LEye", "REye", "l_ear", "r_ear", "RIGHT_HIP", "LEFT_HIP", "left_tail"]
    assert mirror_indices(names) == [0, 2, 1, 4, 3, 6, 5, 7]


@pytest.mark.slow
def test_by_default_a_classifier_learns_left_from_right(cli, tmp_path):
    """Each class is the other's mirror image, so with flips the loss could not fall below ln 2."""
    import keras

    left = np.zeros((16, 16, 3))
    left[:, :8] = 255
    records = [record(str(n), [left, left[:, ::-1]][n % 2], [n % 2]) for n in range(16)]
    data = write_set(tmp_path / "set", {"train": records}, classes=("turn_left", "turn_right"))
    layers = [keras.Input((16, 16, 3)), keras.layers.AveragePooling2D(8), keras.layers.Flatten()]
    keras.Sequential(layers).save(tmp_path / "halves.keras")
    train = ["train", "classifier", "--data", data, "--cpu_devices=1", "--epochs=2"]
    train += ["--backbone", tmp_path / "halves.keras", "--pixel_range=0..1", "--steps_per_epoch=20"]

    def last_loss(name, *flags):
        done = cli(*train, "--model_dir", tmp_path / name, *flags)
        assert "'turn_left'" in done.stderr
        return json.loads((tmp_path / name / "metrics.json").read_text())["history"]["loss"][-1]

    assert last_loss("default") < 0.4
    assert last_loss("asked_for", "--augment", "flip") > 0.6
