"""A classifier's command learns a numeric target, and the other commands follow it."""

import csv
import json
import shutil
import subprocess
import warnings

import keras
import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert
from beam_pipeline.cli import main
from tests.support.commands import in_one_process
from tests.support.images import encoded, write
from tests.support.stops import way_with

DEVICES = ["--cpu_devices", "1", "--batch_size", "4"]
SPLITS = ["train"] * 24 + ["validation"] * 7 + ["test"] * 2
REDS = np.random.default_rng(0).permutation(256)[: len(SPLITS)].tolist()
# The targets are far from 0 and 1, where an untrained network's outputs lie.
DEPTHS = {f"{number:02d}.png": -5000.0 - 8 * red for number, red in enumerate(REDS)}
WITHOUT_TARGET = {"00.png", "24.png", "31.png", "32.png"}
VALIDATION = [f"{number}.png" for number in range(25, 31)]


def training(root, data="data"):
    flags = f"--backbone {root}/mean.keras --pixel_range=-1..1 --dropout 0 --learning_rate 0.1"
    flags += " --epochs 1 --steps_per_epoch 80 --warmup_epochs 0"
    return ["train", "classifier", "--data", str(root / data), *flags.split(), *DEVICES]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The target is a linear function of an image's mean colour, which the backbone gives."""
    root = tmp_path_factory.mktemp("regression")
    lines = ["filename,split,depth"]
    for (name, depth), red, split in zip(DEPTHS.items(), REDS, SPLITS, strict=True):
        write(root / "in" / name, encoded(Image.new("RGB", (8, 8), (red, 128, 128)), "PNG"))
        lines.append(f"{name},{split},{'' if name in WITHOUT_TARGET else depth}")
    table = write(root / "in/depths.csv", "\n".join(lines).encode())
    convert(table, root / "data", target_column="depth", image_size=8, image_format="png")
    layers = [keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D()]
    keras.Sequential(layers).save(root / "mean.keras")
    assert main([*training(root), "--model_dir", str(root / "model")]) == 0
    return root


def predicted(cli, model_dir, output, *flags):
    done = cli("predict", "--model_dir", model_dir, "--output", output, *DEVICES, *flags)
    assert done.returncode == 0, done.stderr
    return {row.pop("id"): row for row in csv.DictReader(output.read_text().splitlines())}


def test_it_learns_the_target_and_all_commands_agree(cli, root, tmp_path):
    model_dir = root / "model"
    data = ["--data", root / "data"]
    rows = predicted(cli, model_dir, tmp_path / "a.csv", *data, "--split=val", "--true_labels")
    assert rows["24.png"]["true_target"] == ""
    truths = np.array([DEPTHS[name] for name in VALIDATION])
    assert [float(rows[name]["true_target"]) for name in VALIDATION] == truths.tolist()
    errors = np.array([float(rows[name]["target"]) for name in VALIDATION]) - truths
    assert np.abs(errors).max() < 0.1 * truths.std()

    loose = predicted(cli, model_dir, tmp_path / "b.csv", "--input", root / "in/25.png")
    assert list(loose.values()) == [{"target": rows["25.png"]["target"]}]

    report = tmp_path / "report.html"
    done = cli("evaluate", "--model_dir", model_dir, *data, "--json", "--report", report, *DEVICES)
    assert "1 images of validation have no target" in done.stderr
    metrics = json.loads((model_dir / "metrics.json").read_text())
    for scores in (json.loads(done.stdout), metrics["validation"]):
        assert scores["count"] == 6
        assert scores["mae"] == pytest.approx(np.abs(errors).mean(), abs=1e-3)
        assert scores["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), abs=1e-3)
        assert 1 - scores["r2"] == pytest.approx(np.mean(errors**2) / truths.var(), rel=0.01)
    assert f"{DEPTHS['25.png']:.5g}, taken for" in report.read_text()
    assert metrics["options"]["augment"] == []


def test_the_card_describes_only_the_training_targets(root):
    card = json.loads((root / "model/model.json").read_text())
    depths = list(DEPTHS.values())[1:24]
    assert card["target"] == pytest.approx(
        {"column": "depth", "mean": np.mean(depths), "std": np.std(depths)}
    )
    assert (card["format_version"], card["data"]["count"]) == (3, 23)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --class_weights", "--class_weights is for classes"),
        ("train --label_smoothing 0.1", "--label_smoothing is for classes"),
        ("train --augment mixup", "mixup or cutmix is for classes"),
        ("train --where id='01.png'", "two different values of depth"),
        ("predict --output a.csv --scores", "--scores does not apply to the regression model"),
        ("export --output a.tflite --metadata mediapipe", "MediaPipe has no task"),
        ("evaluate --split test --cpu_devices 1 --batch_size 4", "No image in test"),
    ],
)
def test_what_a_target_rules_out_is_refused(cli, root, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    name, *flags = command.split()
    if name == "train":
        done = cli(*training(root), "--model_dir", "model", *flags)
    else:
        done = cli(name, "--model_dir", root / "model", "--data", root / "data", *flags)
    assert done.returncode != 0
    assert cause in done.stderr
    assert not list(tmp_path.iterdir())


def test_another_target_stops_the_evaluation(cli, root, tmp_path):
    model_dir = shutil.copytree(root / "model", tmp_path / "model")
    card = model_dir / "model.json"
    card.write_text(card.read_text().replace('"depth"', '"age"'))
    stopped = cli("evaluate", "--model_dir", model_dir, "--data", root / "data", *DEVICES)
    assert "is depth, and the model predicts age" in stopped.stderr
    assert "validation, 6 images" in cli(*way_with("preparation", stopped.stderr)).stdout


@pytest.mark.slow
def test_the_mean_of_folds_predicts_and_exports(cli, root, tmp_path):
    import tensorflow as tf

    data = tmp_path / "folds"
    stored = {"image_size": 8, "image_format": "png"}
    convert(root / "in/depths.csv", data, target_column="depth", folds=2, **stored)
    model_dir = tmp_path / "model"
    done = cli(*training(root, data), "--model_dir", model_dir, "--fold=all")
    assert "mean of 2 folds, 23 images" in done.stdout
    assert json.loads((model_dir / "model.json").read_text())["data"]["splits"] == [
        "fold0",
        "fold1",
    ]
    rows = predicted(cli, model_dir, tmp_path / "a.csv", "--data", data)
    assert float(rows["31.png"]["target"]) == pytest.approx(DEPTHS["31.png"], abs=100)

    file = tmp_path / "depth.tflite"
    command = f"export --model_dir {model_dir} --output {file} --data {data}".split()
    done = subprocess.run(in_one_process([command]), check=True, capture_output=True, text=True)
    assert "r2 on 6 images of validation" in done.stdout
    assert (tmp_path / "depth.labels.txt").read_text() == "depth\n"
    with warnings.catch_warnings(action="ignore"):
        runner = tf.lite.Interpreter(str(file)).get_signature_runner()
    outputs = runner(images=np.asarray(Image.open(root / "in/31.png"))[None])
    assert outputs["target"].item() == pytest.approx(float(rows["31.png"]["target"]), abs=0.1)
