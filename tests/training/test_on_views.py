"""Models train, predict and are scored on views, and record the data that they trained on."""

import csv
import hashlib
import json
import shutil

import keras
import numpy as np
import pytest

from beam_pipeline import convert, open_dataset
from beam_pipeline.cli import main
from tests.support.attached import attach_values, source_of
from tests.support.images import draw_folders
from tests.support.records import read_stats
from tests.support.stops import way_with

DEVICES = ["--cpu_devices", "1", "--batch_size", "4"]
# This leaves out the files 000.jpg of each folder.
WHERE = "id NOT LIKE '%000.jpg'"
VIEW = ["--split", "train[:50%]", "--where", WHERE]


def training(root, model_dir):
    flags = f"--data {root}/data --model_dir {model_dir} --backbone {root}/flat.keras --epochs 1"
    return ["train", "classifier", *flags.split(), "--pixel_range=-1..1", *DEVICES]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("views")
    counts = {"train/a": 10, "train/b": 10, "val/a": 3, "val/b": 3, "test/a": 3}
    photos = draw_folders(root / "photos", counts)
    for number in range(1, 4):
        # The slice has at least one of these copies.
        shutil.copy(photos / f"train/a/00{number}.jpg", photos / f"test/a/copy{number}.jpg")
    convert(photos, root / "data", image_size=8, image_format="png")
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten()]).save(root / "flat.keras")
    assert main([*training(root, root / "model"), *VIEW]) == 0
    return root


@pytest.fixture(scope="module")
def learnt(root):
    """The ids of the images that the model should have trained on."""
    ids = open_dataset(root / "data", "train[:50%]").ids
    return {name for name in ids if not name.endswith("000.jpg")}


def evaluate(cli, root, *flags):
    paths = ["--model_dir", root / "model", "--data", root / "data"]
    return cli("evaluate", *paths, "--json", *DEVICES, *flags)


def test_the_folder_records_the_version_and_the_view(root, learnt):
    card = json.loads((root / "model/model.json").read_text())
    assert card["data"] == {
        "version": read_stats(root / "data")["version"],
        "splits": ["train[:50%]"],
        "where": WHERE,
        "count": len(learnt),
    }
    digests = [hashlib.sha256((root / "photos" / name).read_bytes()) for name in learnt]
    expected = sorted(int(digest.hexdigest()[:16], 16) for digest in digests)
    assert np.load(root / "model/trained_on.npy").tolist() == expected
    metrics = json.loads((root / "model/metrics.json").read_text())
    assert metrics["steps_per_epoch"] == -(-len(learnt) // 4)
    assert (metrics["validation"]["count"], metrics["validation"]["where"]) == (4, WHERE)


def test_a_run_resumes_only_on_its_own_view(cli, root):
    done = cli(*training(root, root / "model"), "--split", "train[:50%]")
    assert "holds a run with --where" in done.stderr


def test_the_rest_of_the_split_is_held_out(cli, root):
    scores = json.loads(evaluate(cli, root, "--split", "train[50%:]").stdout)
    assert (scores["split"], scores["count"], scores["trained_on"]) == ("train[50%:]", 10, 0)


def test_a_view_that_overlaps_the_training_images_stops(cli, root, learnt):
    where = f"id = '{min(learnt)}' OR id LIKE '%000.jpg'"
    stopped = evaluate(cli, root, "--split", "train", "--where", where)
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert "trained on 1 of the 3 images" in stopped.stderr
    scores = json.loads(cli(*way_with("--unseen_only", stopped.stderr)).stdout)
    assert (scores["count"], scores["trained_on"], scores["where"]) == (2, 0, where)


def test_copies_across_the_splits_of_its_own_data_are_not_scored(cli, root, learnt):
    copies = len(learnt & {f"train/a/00{number}.jpg" for number in range(1, 4)})
    assert copies
    done = evaluate(cli, root, "--split", "test")
    assert json.loads(done.stdout)["count"] == 6 - copies
    assert f"trained on {copies} images" in done.stderr


@pytest.mark.slow
def test_a_run_on_an_attached_score_outlives_another_attach(cli, root, tmp_path):
    data = shutil.copytree(root / "data", tmp_path / "data")
    shutil.copy(root / "flat.keras", tmp_path)
    ids = open_dataset(data, "train,validation,test").ids
    attach_values(data, {"score": {name: 1 if "train/b/00" in name else 9 for name in ids}})
    version = open_dataset(data).version
    command = [*training(tmp_path, tmp_path / "model"), "--where", "score > 5 OR id LIKE '%0.jpg'"]
    assert cli(*command).returncode == 0
    trained = json.loads((tmp_path / "model/model.json").read_text())["data"]
    assert (trained["version"], trained["count"]) == (version, 11)

    attach_values(data, {"other": dict.fromkeys(ids, 0)})
    done = evaluate(cli, tmp_path, "--split", "test")
    assert json.loads(done.stdout)["count"] == 3 and "trained on 3 images" in done.stderr
    assert cli(*command).returncode == 0
    attach_values(data, {"score": dict.fromkeys(ids, 9)}, source_of(digest="edited"))
    assert "other images" in cli(*command).stderr


def test_predict_answers_for_exactly_the_view(cli, root, learnt, tmp_path):
    paths = ["--model_dir", root / "model", "--data", root / "data", "--output", tmp_path / "a.csv"]
    assert cli("predict", *paths, *VIEW, *DEVICES).returncode == 0
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [row["id"] for row in rows] == sorted(learnt)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--where", "score > 5"], "The columns are"),
        (["--where", "source_width > 999"], "no image in train where source_width > 999"),
        (["--split", "train[5]"], "not a slice"),
        (["--split", "fold0[:5]"], "no split 'fold0'"),
        (["--split", "train,val[:2]", "--patience", "1"], "Leave validation out of --split"),
    ],
)
def test_a_bad_view_is_refused_before_training(cli, root, tmp_path, flags, cause):
    done = cli(*training(root, tmp_path / "model"), *flags)
    assert done.returncode != 0
    assert cause in done.stderr
    assert not (tmp_path / "model").exists()
