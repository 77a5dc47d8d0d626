"""A model is scored only on images that it did not train on."""

import csv
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from pyarrow import parquet

from beam_pipeline import convert
from beam_pipeline.cli import main
from tests.support import released
from tests.support.images import draw_folders
from tests.support.records import pixels, read_records
from tests.support.stops import way_with

DEVICES = ["--cpu_devices", "1", "--batch_size", "4"]
STORED = {"image_size": 8, "image_format": "png"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The labels are random, and a dense layer on all the pixels learns them by heart."""
    root = tmp_path_factory.mktemp("folds")
    draw_folders(root / "photos", {"a": 12, "b": 12})
    convert(root / "photos", root / "folds", folds=2, **STORED)
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten()]).save(root / "flat.keras")
    train = f"train classifier --data {root}/folds --model_dir {root}/model --fold all --epochs 1 "
    train += f"--backbone {root}/flat.keras --pixel_range=-1..1 --steps_per_epoch 30 --augment none"
    assert main([*train.split(), *DEVICES]) == 0
    return root


def out_of_fold(model_dir, data):
    """Gives each image's probabilities by its id, from the model that held it out."""
    expected = {}
    for fold in ("fold0", "fold1"):
        model = keras.saving.load_model(model_dir / fold / "model.keras")
        records = list(read_records(data, fold))
        outputs = model.predict_on_batch(np.stack([pixels(each) for each in records]))
        for each, row in zip(records, outputs, strict=True):
            expected[each["image/filename"][0].decode()] = row
    return expected


def predicted(cli, model_dir, data, split, output):
    flags = ["--model_dir", model_dir, "--data", data, "--split", split, "--output", output]
    done = cli("predict", *flags, "--scores", *DEVICES)
    assert done.returncode == 0, done.stderr
    _, *rows = csv.reader(Path(output).read_text().splitlines())
    return {name: np.array(scores, float) for name, _, *scores in rows}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, scores in found.items():
        assert scores == pytest.approx(expected[name], abs=1e-5)


def evaluate(cli, model_dir, data, *flags):
    return cli("evaluate", "--model_dir", model_dir, "--data", data, "--json", *DEVICES, *flags)


def test_a_fold_gets_the_scores_of_the_model_that_held_it_out(cli, root):
    scores = json.loads(evaluate(cli, root / "model", root / "folds", "--split=fold1").stdout)
    trained = json.loads((root / "model/metrics.json").read_text())["folds"]["fold1"]
    assert scores["confusion_matrix"] == trained["confusion_matrix"]
    assert scores["loss"] == pytest.approx(trained["loss"], rel=1e-3)
    assert scores["accuracy"] < 0.8


def test_a_slice_of_train_is_a_share_of_each_fold(cli, root):
    scores = json.loads(evaluate(cli, root / "model", root / "folds", "--split=train[:25%]").stdout)
    assert (scores["count"], scores["trained_on"]) == (6, 0)
    refused = evaluate(cli, root / "model", root / "folds", "--split=train[:6]")
    assert "would count in each" in refused.stderr


def test_images_find_their_model_under_other_names_and_in_other_splits(cli, root, tmp_path):
    expected = out_of_fold(root / "model", root / "folds")
    found = predicted(cli, root / "model", root / "folds", "train", tmp_path / "a.csv")
    assert_same(found, expected)

    photos = shutil.copytree(root / "photos", tmp_path / "photos")
    for path in list(photos.rglob("*.jpg")):
        path.rename(path.with_name(f"x{path.name}"))
    convert(photos, tmp_path / "whole", **STORED)
    found = predicted(cli, root / "model", tmp_path / "whole", "train", tmp_path / "a.csv")
    assert_same({name.replace("/x", "/"): row for name, row in found.items()}, expected)


def test_a_single_model_stops_before_it_scores_its_training_fold(cli, root):
    stopped = evaluate(cli, root / "model/fold0", root / "folds", "--split=fold1")
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert "trained on 12 of the 12 images" in stopped.stderr

    honest = json.loads(cli(*way_with("--split fold0", stopped.stderr)).stdout)
    assert (honest["split"], honest["trained_on"]) == ("fold0", 0)
    flattering = json.loads(cli(*way_with("training_images", stopped.stderr)).stdout)
    assert (flattering["accuracy"], flattering["trained_on"]) == (1, 12)


def test_a_few_training_images_in_another_set_stop_it(cli, root, tmp_path):
    def ids(fold):
        manifest = root / f"folds/manifest/manifest-{fold}-00000.parquet"
        return parquet.read_table(manifest)["id"].to_pylist()

    for name in ids("fold0") + ids("fold1")[:3]:
        (tmp_path / "in/test" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "photos" / name, tmp_path / "in/test" / name)
    convert(tmp_path / "in", tmp_path / "set", **STORED)

    stopped = evaluate(cli, root / "model/fold0", tmp_path / "set")
    assert (stopped.returncode, stopped.stdout) == (1, "")
    done = cli(*way_with("--unseen_only", stopped.stderr))

    trained = json.loads((root / "model/metrics.json").read_text())["folds"]["fold0"]
    assert json.loads(done.stdout)["confusion_matrix"] == trained["confusion_matrix"]
    assert "trained on 3 images" in done.stderr


def test_folds_that_a_release_trained_go_by_their_names(cli, tmp_path):
    shutil.unpack_archive(released.MODELS / "2-folds.tar.xz", tmp_path, filter="data")
    model_dir, data = tmp_path / "model", released.DATA_SETS / "1-grouped"
    found = predicted(cli, model_dir, data, "train", tmp_path / "a.csv")
    assert_same(found, out_of_fold(model_dir, data))
    assert "trained on" in evaluate(cli, model_dir / "fold0", data, "--split=fold1").stderr


@pytest.mark.parametrize(
    ("converted", "learnt", "advice"),
    [
        ({"fit": "pad"}, {}, "--fit crop"),
        ({"bands": [1, 2, 3]}, {"bands": [4, 3, 2]}, "--bands 4,3,2"),
        ({"value_range": [0, 900]}, {"value_range": [0, 4095]}, "--value_range 0,4095"),
    ],
)
def test_images_that_were_prepared_differently_stop_it(
    cli, root, tmp_path, converted, learnt, advice
):
    def amend(path, section, values):
        fields = json.loads(path.read_text())
        fields[section] |= values
        path.write_text(json.dumps(fields))

    data = shutil.copytree(root / "folds", tmp_path / "set")
    model_dir = shutil.copytree(root / "model/fold0", tmp_path / "model")
    amend(data / "stats.json", "options", converted)
    amend(model_dir / "model.json", "pictures", learnt)
    stopped = evaluate(cli, model_dir, data, "--split=fold0")
    assert f"convert the images with {advice}." in stopped.stderr
    assert cli(*way_with("--accept preparation", stopped.stderr)).returncode == 0


@pytest.mark.slow
def test_detectors_of_folds_each_score_their_own(cli, tmp_path):
    from tests.support.detectors import draw_boxes

    convert(draw_boxes(tmp_path / "in", {"train": 12}), tmp_path / "set", image_size=32, folds=2)
    maps = images = keras.Input((32, 32, 3))
    for _ in range(5):
        maps = keras.layers.Conv2D(4, 2, 2)(maps)
    keras.Model(images, maps).save(tmp_path / "tiny.keras")
    paths = ["--model_dir", tmp_path / "model", "--data", tmp_path / "set", *DEVICES]
    network = ["--backbone", tmp_path / "tiny.keras", "--pixel_range=0..1", "--pyramid_width=8"]
    steps = ["--epochs=1", "--steps_per_epoch=60", "--learning_rate=0.02", "--warmup_epochs=0"]
    assert cli("train", "detector", *paths, *network, *steps, "--fold=all").returncode == 0

    trained = json.loads((tmp_path / "model/metrics.json").read_text())["folds"]
    scores = json.loads(cli("evaluate", *paths, "--split=fold1", "--json").stdout)
    assert scores["ap50"] == pytest.approx(trained["fold1"]["ap50"], abs=1e-4) != 0
    assert json.loads(cli("evaluate", *paths, "--split=train", "--json").stdout)["count"] == 12
