"""Each recipe runs from end to end, on drawn images and tiny networks."""

import json
import runpy
import shlex
import subprocess
import sys

import pytest

from tests.support.commands import in_one_process
from tests.support.handmade import write_competition
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.manual import DOCS, blocks

VARIATIONS, SCORE = blocks("recipes.md", "python")


def draw_recipe_inputs(root, bucket):
    pets = {f"{split}/{name}": 4 for split in ("train", "valid") for name in ("cats", "dogs")}
    bucket.upload(draw_folders(root / "uploads", pets), "dogscats")
    draw_folders(root / "noisy_pets", pets)
    (root / "score.py").write_text(SCORE)
    draw_folders(root / "flowers", {"roses": 10, "tulips": 5})
    draw_folders(root, {"new_photos": 2})
    write_competition(root / "tpu-getting-started", {"train": 15, "val": 3, "test": 3})
    rows = []
    for number in range(20):
        write(root / f"sprites/{number}.png", encoded(photo(number).convert("RGBA"), "PNG"))
        bucket.put(f"cells/{number}.jpg", encoded(photo(number)))
        split = "TRAIN" if number < 8 else "VALIDATE"
        rows.append(f"{split},{bucket.url}/cells/{number}.jpg,cell,0.1,0.2,,,0.6,0.7,,")
    bucket.put("cells/boxes.csv", "\n".join(rows[:12]))
    draw_folders(root / "coco", {"train2017": 3, "val2017": 3})
    captions = {
        "images": [{"id": n, "file_name": f"{n:03d}.jpg"} for n in range(3)],
        "annotations": [{"id": n, "image_id": n % 3, "caption": "A blur."} for n in range(6)],
    }
    for split in ("train", "val"):
        write(root / f"coco/annotations/captions_{split}2017.json", json.dumps(captions).encode())
    (root / "examples").symlink_to(DOCS.parent / "examples")


def in_small(arguments):
    """One epoch of two folds at most, on a backbone that only halves its input five times."""
    import keras

    if "--backbone" in arguments:
        side = {"coco_records": (299, 299), "cells": (192, 256)}
        shape = side.get(arguments[arguments.index("--data") + 1], (224, 224))
        maps = images = keras.Input((*shape, 3))
        for _ in range(5):
            maps = keras.layers.Conv2D(4, 2, 2)(maps)
        keras.Model(images, maps).save("tiny.keras")
        arguments += ["--backbone", "tiny.keras", "--pixel_range", "0..1"]
    if arguments[0] in ("train", "features", "evaluate", "predict"):
        arguments += ["--cpu_devices=1", "--batch_size=4"]
    return (
        arguments
        + ["--epochs=1"] * (arguments[0] == "train")
        + ["--folds=2"] * ("--folds" in arguments)
    )


RESULTS = [
    "pets.csv",
    "new_sprites.png",
    "submission.csv",
    "captions.json",
    "cells.tflite",
    "second_model/model.keras",
    "changes.csv",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "result"), list(zip(blocks("recipes.md", "sh"), RESULTS, strict=True)), ids=RESULTS
)
def test_recipes(script, result, cli, tmp_path, emulator_bucket, monkeypatch):
    import jax

    jax.devices()  # All eight, for the tests that follow in this process.
    monkeypatch.chdir(tmp_path)
    draw_recipe_inputs(tmp_path, emulator_bucket)
    script = script.replace("gs://my-bucket", emulator_bucket.url).replace("\\\n", "")
    for program, *arguments in filter(None, map(shlex.split, script.splitlines())):
        if program == "python":
            monkeypatch.setattr(sys, "argv", [*arguments, "--epochs=1", "--batch_size=3"])
            runpy.run_path(arguments[0], run_name="__main__")
        elif arguments[0] == "export":  # It needs Keras on TensorFlow.
            subprocess.run(in_one_process([arguments]), check=True)
        else:
            done = cli(*in_small(arguments))
            assert done.returncode == 0, done.stderr
    if result == "new_sprites.png":
        exec(VARIATIONS, {})
    assert (tmp_path / result).stat().st_size
