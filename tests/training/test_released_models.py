"""Model folders of every format version keep working. The files in released/ are never rewritten.

Each is a classifier on a one-layer backbone, trained for two epochs on the first released data
set. predictions.csv is what it answered then.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from beam_pipeline.training.model_folder import FORMAT_VERSION

TESTS = Path(__file__).parents[1]
PATHS = ["--model_dir", "model", "--data", "records"]


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), autouse=True)
def _in_a_copy(request, tmp_path, monkeypatch):
    folder = shutil.copytree(TESTS / f"training/released/{request.param}", tmp_path / "old")
    shutil.copytree(TESTS / "dataset/released/1", folder / "records")
    monkeypatch.chdir(folder)


def answers(path):
    rows = list(csv.reader(Path(path).read_text().splitlines()))
    return [row[:2] for row in rows], np.array([row[2:] for row in rows[1:]], float)


def losses():
    return json.loads(Path("model/metrics.json").read_text())["history"]["loss"]


def test_it_gives_the_same_answers(cli):
    cli("predict", *PATHS, "--split", "train", "--scores", "--output", "now.csv")

    (labels, scores), (old_labels, old_scores) = answers("now.csv"), answers("predictions.csv")
    assert labels == old_labels
    assert scores == pytest.approx(old_scores, abs=1e-5)


def test_its_training_carries_on(cli):
    before = losses()
    backbone = ["--backbone", "backbone.keras", "--pixel_range", "0..1", "--fine_tune"]

    done = cli("train", "classifier", *PATHS, *backbone, "--batch_size", 1, "--epochs", 3)

    assert "after epoch 2" in done.stderr
    assert losses()[:2] == before
    assert losses()[2] < before[1]
