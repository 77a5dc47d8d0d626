"""On JAX, the trainer neither needs TensorFlow nor imports it."""

import json
import shutil
import subprocess
import sys

import keras
import pytest

from tests.support import released
from tests.support.handmade import tinted, write_set

HIDE_TENSORFLOW = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name == "tensorflow" else find(name, *more)
"""
RUN_COMMANDS = """
import json, sys
from beam_pipeline.cli import main
statuses = [main(command) for command in json.loads(sys.argv[1])]
print(statuses, "tensorflow" in sys.modules)
"""


def run(script, folder, *commands):
    arguments = json.dumps([command.split() for command in commands])
    command = [sys.executable, "-c", script, arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def data(tmp_path):
    splits = {"train": tinted("t", [0, 1, 2] * 4), "validation": tinted("v", [0, 1, 2])}
    layers = [keras.Input((16, 16, 3)), keras.layers.AveragePooling2D(8)]
    keras.Sequential(layers).save(tmp_path / "pool.keras")
    return write_set(tmp_path / "set", splits)


BACKBONE = "--backbone pool.keras --pixel_range=-1..1 --cpu_devices 1"


@pytest.mark.slow
def test_where_it_is_missing_only_an_export_asks_for_it(data, tmp_path, fake_bucket):
    remote = fake_bucket.upload(data, "set")
    paths = f"--data {remote} --model_dir {fake_bucket.url}/model"
    done = run(
        HIDE_TENSORFLOW + RUN_COMMANDS,
        tmp_path,
        f"train classifier {paths} {BACKBONE} --epochs 1 --tensorboard",
        f"evaluate {paths} --cpu_devices 1",
        f"features --data {remote} --output features {BACKBONE}",
        f"export {paths} --output a.tflite",
    )
    assert done.stdout.endswith("[0, 0, 0, 1] False\n"), done.stderr
    assert fake_bucket.names("model/tensorboard/train/")
    assert "shardwright export needs the train extra, and tensorflow is not" in done.stderr
    assert "pip install -r requirements/train.txt" in done.stderr


@pytest.mark.slow
def test_where_it_is_installed_it_stays_unimported_even_by_keras_hub(data, tmp_path):
    shutil.unpack_archive(released.MODELS / "2-detector.tar.xz", tmp_path, filter="data")
    shutil.copytree(released.DATA_SETS / released.TRAININGS["2-detector"][0], tmp_path / "records")
    done = run(
        RUN_COMMANDS,
        tmp_path,
        f"train classifier --data set --model_dir classifier {BACKBONE} --epochs 1",
        " ".join(map(str, released.prediction("2-detector", "boxes.json"))),
    )
    assert done.stdout.endswith("[0, 0] False\n"), done.stderr
    assert json.loads((tmp_path / "boxes.json").read_text())
