"""The forms that `augment` takes, and the errors for wrong ones."""

import json
import pickle

import pytest

from beam_pipeline.config.augmentations import AugmentOption, parse_augment
from beam_pipeline.config.base import Options
from beam_pipeline.config.file import with_config_file
from beam_pipeline.errors import UsageError

EVERY_PARAMETER = {
    "resized_crop": {"scale": (1e-5, 0.9), "ratio": (1 / 3, 3)},
    "randaugment": {
        "num_ops": 3,
        "magnitude": 7.5,
        "magnitude_std": 0.5,
        "ops": ["rotate", "translate"],
        "interpolation": "bilinear",
        "fill": 128,
        "loose_boxes": True,
    },
    "color_jitter": {"brightness": 2, "contrast": 0, "saturation": (1, 3), "hue": 0.1, "p": 0.8},
    "erase": {"p": 0.25, "scale": (0.1, 0.2), "ratio": (1, 1), "value": "random"},
    "mixup": {"alpha": 0.8, "p": 0.5},
    "cutmix": {"alpha": 2, "p": 0},
}


class Trainer(Options):
    augment: AugmentOption = "flip"


@pytest.mark.parametrize(
    "value",
    [
        "flip, resized_crop:scale=0.35..1",
        "resized_crop:scale=.35..1.0+flip",
        ["flip", "flip", {"resized_crop": {"scale": [0.35, 1]}}],
        {"resized_crop": {"scale": (0.35, 1)}, "flip": {}},
        {"resized_crop": "scale=0.35..1", "flip": None},
    ],
)
def test_all_forms_mean_the_same(value):
    chosen = parse_augment(value)
    assert list(chosen) == ["resized_crop", "flip"]
    assert "flip" in chosen and "crop" not in chosen and chosen.erase is None
    assert (chosen.resized_crop.scale, chosen.resized_crop.ratio) == ((0.35, 1), (3 / 4, 4 / 3))
    assert str(chosen) == "resized_crop:scale=0.35..1,flip"


@pytest.mark.parametrize("value", [None, "", "none", (), {}])
def test_no_augmentation(value):
    assert list(parse_augment(value)) == []


def test_a_jitter_is_a_distance_or_a_range():
    jitter = parse_augment(EVERY_PARAMETER).color_jitter
    ranges = (jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue)
    assert ranges == ((0, 3), (1, 1), (1, 3), (-0.1, 0.1))


def test_every_parameter_survives_json_the_command_line_and_pickle():
    chosen = parse_augment(EVERY_PARAMETER)
    recorded = json.loads(Trainer(augment=EVERY_PARAMETER).model_dump_json())
    assert Trainer(**recorded).augment == chosen
    assert Trainer(augment=str(chosen)).augment == chosen
    assert pickle.loads(pickle.dumps(chosen)) == chosen
    assert Trainer().model_dump(mode="json") == {"augment": ["flip"]}


@pytest.mark.parametrize(
    "text",
    [
        "augment: flip,erase:p=0.25",
        "augment: [flip, erase:p=0.25]",
        "augment:\n  flip:\n  erase: p=0.25",
    ],
)
def test_a_config_file(text, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    chosen = Trainer(**with_config_file({"config": tmp_path / "run.yaml"})).augment
    assert list(chosen) == ["flip", "erase"] and chosen.erase.p == 0.25


@pytest.mark.parametrize(
    ("value", "facts"),
    [
        ("rand_augment", "'rand_augment'.* resized_crop, .*randaugment, .*cutmix"),
        ("resized_crop:scale=0.3,1", "scale must be a rising range.* 0.1..0.5"),
        ("resized_crop:scale=1..0.5", "rising range"),
        ("resized_crop:ratio=0..1", "ratio must be"),
        ("erase:prob=1", "no parameter 'prob'; it takes p, scale, ratio, value"),
        ("flip:p=1", "flip has no parameter 'p'; it takes none"),
        ("erase:p=nan", "p must be a number from 0 to 1"),
        ("erase:p", "p must be a number"),
        ("erase:p=1:p=0", "p is given twice"),
        ("erase:value=256", "0 to 255, or random"),
        ("erase,erase:p=1", "erase is named twice"),
        ("randaugment:num_ops=1.5", "whole number"),
        ("randaugment:ops=blur", "color, translate, shear, rotate, identity"),
        ("randaugment:interpolation=cubic", "nearest or bilinear"),
        ("color_jitter:hue=0.6", "from 0 to 0.5, or a rising range"),
        ("mixup:alpha=0", "alpha must be"),
        ({"mixup": 0.2}, "as a dict"),
        ({"flip": False}, "as a dict"),
        ("crop,resized_crop", "keep only one"),
    ],
)
def test_a_wrong_value_is_explained(value, facts):
    with pytest.raises(UsageError, match=f"^augment cannot be .*{facts}"):
        parse_augment(value)
    with pytest.raises(UsageError, match=f"^--augment cannot be .*{facts}"):
        Trainer(augment=value)
