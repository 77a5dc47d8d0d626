"""What users do with a feature set."""

import json
import runpy
import sys
from pathlib import Path

import keras
import pytest

from beam_pipeline.cli import main
from tests.support.handmade import tinted, write_set

CAPTIONS = ["A red square.", "Something green, and noisy", "It's blue"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")

    def records(prefix, count):
        return [
            each | {"image/caption": [CAPTIONS[n % 3]] * (1 + n % 2), "image/source_id": str(n)}
            for n, each in enumerate(tinted(prefix, [0, 1, 2] * count))
        ]

    splits = {"train": records("t", 4), "validation": records("v", 1)}
    write_set(folder / "images", splits, max_captions=2)
    keras.Sequential([keras.Input((16, 16, 3)), keras.layers.AveragePooling2D(8)]).save(
        folder / "pool.keras"
    )
    flags = f"--data {folder}/images --output {folder}/features --backbone {folder}/pool.keras"
    assert main(["features", *flags.split(), "--pixel_range=-1..1", "--cpu_devices=1"]) == 0
    return folder


def test_a_classifier_learns_from_features_and_takes_nothing_else(cli, folder):
    paths = ["--model_dir", folder / "model", "--cpu_devices", 1, "--data"]
    train = ["train", "classifier", *paths, folder / "features", "--epochs", 2]
    assert "--backbone is for images" in cli(*train, "--backbone", "EfficientNetB0").stderr
    assert "--augment erase is for images" in cli(*train, "--augment", "erase,mixup").stderr
    assert "accuracy 1," in cli(*train, "--augment", "mixup", "--label_smoothing", 0.5).stdout
    assert "accuracy 1," in cli("evaluate", *paths, folder / "features").stdout
    assert (
        "holds images, and the model takes features"
        in cli("evaluate", *paths, folder / "images").stderr
    )
    assert "takes features" in cli("export", *paths[:2], "--output", folder / "a.tflite").stderr


@pytest.mark.slow
def test_the_example_learns_to_caption(folder, monkeypatch):
    flags = [folder / "features", "--output", folder / "a.json", "--epochs", 20, "--batch_size", 6]
    monkeypatch.setattr(sys, "argv", ["captioning.py", *map(str, flags)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/captioning.py"), run_name="__main__")
    assert json.loads((folder / "a.json").read_text()) == [
        {"image_id": 0, "file_name": "v000", "caption": "a red square"},
        {"image_id": 1, "file_name": "v001", "caption": "something green and noisy"},
        {"image_id": 2, "file_name": "v002", "caption": "it's blue"},
    ]
