"""Model folders of every format version keep working. The files in released/ are never rewritten.

A folder is a classifier on a one-layer backbone, trained for two epochs on the first released data
set; `support.released` describes the archives. `predictions` is what each answered then.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from beam_pipeline.training.model_folder import FORMAT_VERSION
from tests.support import released

PATHS = ["--model_dir", "model", "--data", "records"]


def test_every_version_has_a_folder():
    versions = {int(path.name[0]) for path in released.MODELS.iterdir()}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@pytest.fixture
def classifier(tmp_path, monkeypatch):
    folder = shutil.copytree(released.MODELS / "1", tmp_path / "old")
    shutil.copytree(released.DATA_SETS / "1", folder / "records")
    monkeypatch.chdir(folder)


def answers(path):
    rows = list(csv.reader(Path(path).read_text().splitlines()))
    return [row[:2] for row in rows], np.array([row[2:] for row in rows[1:]], float)


def losses():
    return json.loads(Path("model/metrics.json").read_text())["history"]["loss"]


def test_a_released_model_gives_the_same_answers(classifier, cli):
    cli("predict", *PATHS, "--split", "train", "--scores", "--output", "now.csv")

    (labels, scores), (old_labels, old_scores) = answers("now.csv"), answers("predictions.csv")
    assert labels == old_labels
    assert scores == pytest.approx(old_scores, abs=1e-5)


def test_a_released_run_resumes(classifier, cli):
    before = losses()
    backbone = ["--backbone", "backbone.keras", "--pixel_range", "0..1", "--fine_tune"]

    done = cli("train", "classifier", *PATHS, *backbone, "--batch_size", 1, "--epochs", 3)

    assert "after epoch 2" in done.stderr
    assert losses()[:2] == before
    assert losses()[2] < before[1]


def numbers(name, path):
    if "vae" in name:
        rows = list(csv.reader(Path(path).read_text().splitlines()))[1:]
        return [float(cell) for row in rows for cell in row[1:]]
    least = {"1-detector": 0.4, "2-detector": 0.25}[name]
    found = [each for each in json.loads(Path(path).read_text()) if each["score"] > least]
    # Rounding could reorder boxes of about the same score.
    sure = sorted((r["image_id"], r["category_id"], r["bbox"]) for r in found)
    return np.hstack([np.hstack(row) for row in sure]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["1-vae", *(pytest.param(f"{n}-detector", marks=pytest.mark.slow) for n in (1, 2))]
)
def test_other_kinds_give_the_same_answers_and_carry_on(name, cli, tmp_path, monkeypatch):
    shutil.unpack_archive(released.MODELS / f"{name}.tar.xz", tmp_path, filter="data")
    shutil.copytree(released.DATA_SETS / released.TRAININGS[name][0], tmp_path / "records")
    monkeypatch.chdir(tmp_path)
    assert cli(*released.prediction(name, "now")).returncode == 0
    tolerance = 1e-4 if "vae" in name else 0.02
    assert numbers(name, "now") == pytest.approx(numbers(name, "predictions"), abs=tolerance)
    [before] = losses()
    assert "after epoch 1" in cli(*released.training(name, epochs=2)).stderr
    assert losses()[0] == before > losses()[1]


@pytest.mark.parametrize("name", ["2-folds", "2-features"])
def test_classifiers_of_format_2_give_the_same_answers(name, cli, tmp_path, monkeypatch):
    shutil.unpack_archive(released.MODELS / f"{name}.tar.xz", tmp_path, filter="data")
    shutil.copytree(released.DATA_SETS / released.TRAININGS[name][0], tmp_path / "records")
    monkeypatch.chdir(tmp_path)
    assert cli(*released.prediction(name, "now")).returncode == 0
    (labels, scores), (old_labels, old_scores) = answers("now"), answers("predictions")
    assert labels == old_labels
    assert scores == pytest.approx(old_scores, abs=1e-5)
