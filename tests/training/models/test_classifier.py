import csv
import json
import re
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import beam_pipeline
from beam_pipeline.cli import main
from beam_pipeline.training.loop import checkpoints
from tests.support import records as read
from tests.support.handmade import tinted, write_set
from tests.support.images import draw_folders, encoded, write

NAMES = ["007", "=1+1", 'a,"b"\r\nc', "-3"]
HELD_OUT = [0, 1, 2, 1, None, 0, 2, 2, 1, 0, 1, 0, 0, 2, 1, 1, 0, 2, 0]
QUICK = ["--learning_rate", "0.01", "--steps_per_execution", "2"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    validation = tinted("v", HELD_OUT, offset=1)
    # Two wrong labels, so that the scores are not all 1.
    validation[0]["image/class/label"] = validation[1]["image/class/label"] = [3]
    test = tinted("x", [0, 1, 2, 0])
    for each, name in zip(test, NAMES, strict=True):
        each["image/filename"] = name
        del each["image/class/label"]
    train = tinted("t", [0, 1, 2, None] * 15, offset=1)
    splits = {"train": train, "validation": validation, "test": test}
    return write_set(tmp_path_factory.mktemp("set"), splits, cuts=[7], label_offset=1)


def command(data, model_dir, *more, devices=("--cpu_devices", "2", "--batch_size", "8")):
    paths = ["--data", str(data), "--model_dir", str(model_dir)]
    return ["train", "classifier", *paths, *devices, *QUICK, "--epochs", "3", *more]


@pytest.fixture(scope="module")
def model_dir(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    assert main(command(data, folder)) == 0
    return folder


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def test_the_folder_has_everything(model_dir):
    assert sorted(str(path.relative_to(model_dir)) for path in model_dir.rglob("*.*")) == [
        "checkpoints/epoch-0003.npz",
        "classes.txt",
        "curves.png",
        "metrics.json",
        "model.json",
        "model.keras",
    ]
    assert (model_dir / "classes.txt").read_text() == "red\ngreen\nblue\n"
    assert Image.open(model_dir / "curves.png").width > 400
    metrics = metrics_of(model_dir)
    assert (metrics["devices"]["replicas"], metrics["batch_size"]) == (2, 16)
    # 45 labelled images are three steps, even when they are taken two at a time.
    assert metrics["steps_per_epoch"] == 3
    history = metrics["history"]
    assert {len(values) for values in history.values()} == {3}
    assert history["loss"][-1] < history["loss"][0] / 2
    assert history["learning_rate"] == pytest.approx([0.01, 0.0085, 0.007225])


def test_scores_equal_those_of_one_image_at_a_time(data, model_dir):
    model = keras.saving.load_model(model_dir / "model.keras")
    labelled = [r for r in read.read_records(data, "validation") if "image/class/label" in r]
    truths = [each["image/class/label"][0] - 1 for each in labelled]
    given = np.array([model.predict_on_batch(read.pixels(each)[None])[0] for each in labelled])
    scores = metrics_of(model_dir)["validation"]
    assert scores["count"] == 18
    assert scores["loss"] == pytest.approx(-np.log(given[range(18), truths]).mean(), rel=1e-4)
    assert scores["accuracy"] == np.mean(given.argmax(axis=1) == truths) == 16 / 18
    assert scores["confusion_matrix"] == [[6, 0, 0], [0, 5, 0], [1, 1, 5]]
    assert scores["macro_f1"] == pytest.approx((12 / 13 + 10 / 11 + 10 / 12) / 3)


def test_predictions_keep_ids_as_text(cli, data, model_dir, tmp_path):
    flags = ["predict", "--model_dir", model_dir, "--data", data, "--output", tmp_path / "a.csv"]
    assert "--verbatim" in cli(*flags).stderr
    assert rows_of(tmp_path / "a.csv") == [
        ["id", "label"],
        ["-3", "red"],
        ["007", "red"],
        ["'=1+1", "green"],
        ['a,"b"\r\nc', "blue"],
    ]
    cli(*flags, "--verbatim", "--scores", "--label_format", "index")
    header, *rows = rows_of(tmp_path / "a.csv")
    assert header == ["id", "label", "score_1", "score_2", "score_3"]
    assert rows[2][:2] == ["=1+1", "2"]
    assert float(rows[2][3]) > 0.5
    assert "--draw does not apply" in cli(*flags, "--draw", tmp_path).stderr


def test_evaluate_gives_the_scores_of_training_and_draws_the_mistakes(
    cli, data, model_dir, tmp_path
):
    flags = ["--model_dir", model_dir, "--data", data]
    scores = json.loads(cli("evaluate", *flags, "--json", "--report", tmp_path / "a.html").stdout)
    trained = metrics_of(model_dir)["validation"]
    assert {name: scores[name] for name in trained} == trained | {
        "loss": pytest.approx(trained["loss"], rel=1e-4)
    }
    assert scores["by_class"]["blue"] == {"count": 7, "recall": 5 / 7}
    page = (tmp_path / "a.html").read_text()
    assert sorted(re.findall(r"<b>blue, taken for (\w+) .*?</b>(\w+)", page)) == [
        ("green", "v001"),
        ("red", "v000"),
    ]
    assert page.count('src="data:image/webp') == 2
    assert "No image in test" in cli("evaluate", *flags, "--split", "test").stderr

    cli("predict", *flags, "--split", "val", "--true_labels", "--output", tmp_path / "a.csv")
    assert rows_of(tmp_path / "a.csv")[:2] == [
        ["id", "label", "true_label"],
        ["v000", "red", "blue"],
    ]


def test_another_set_is_scored_by_the_names_of_its_classes(cli, model_dir, tmp_path):
    records = [each | {"image/class/label": [1 - n]} for n, each in enumerate(tinted("o", [0, 2]))]
    other = write_set(tmp_path / "a", {"test": records}, classes=("blue", "red", "unused"))
    assert "accuracy 1," in cli("evaluate", "--model_dir", model_dir, "--data", other).stdout
    other = write_set(tmp_path / "b", {"test": records}, classes=("blue", "pink"))
    assert (
        "does not know: pink" in cli("evaluate", "--model_dir", model_dir, "--data", other).stderr
    )


def test_loose_images_get_the_predictions_of_their_records(cli, model_dir, tmp_path):
    source = draw_folders(tmp_path / "photos", {"=a": 2, "b": 1})
    beam_pipeline.convert(source, tmp_path / "set", image_size=16, image_format="png")
    flags = ["predict", "--model_dir", model_dir, "--scores", "--output"]
    cli(*flags, tmp_path / "a.csv", "--data", tmp_path / "set", "--split", "train")
    cli(*flags, tmp_path / "b.csv", "--input", source)
    assert len(rows_of(tmp_path / "a.csv")) == 4
    assert rows_of(tmp_path / "b.csv") == rows_of(tmp_path / "a.csv")
    assert (
        "Pass it as --data" in cli(*flags, tmp_path / "c.csv", "--input", tmp_path / "set").stderr
    )


def test_the_crop_is_the_same_in_validation_evaluation_and_for_loose_images(cli, tmp_path):
    """A held-out image has its class's colour only in its centre, and the other colour around."""
    colours = {"blue": (0, 0, 255), "red": (255, 0, 0)}
    for name, other in (("blue", "red"), ("red", "blue")):
        framed = Image.new("RGB", (48, 32), colours[other])
        framed.paste(colours[name], (15, 7, 33, 25))
        write(tmp_path / f"photos/val/{name}/a.png", encoded(framed, "PNG"))
        plain = Image.new("RGB", (48, 32), colours[name])
        write(tmp_path / f"photos/train/{name}/a.png", encoded(plain, "PNG"))
    beam_pipeline.convert(tmp_path / "photos", tmp_path / "set", image_size=32, image_format="png")
    layers = [keras.Input((16, 16, 3)), keras.layers.AveragePooling2D(8)]
    keras.Sequential(layers).save(tmp_path / "pool.keras")
    model = ["--model_dir", tmp_path / "model", "--cpu_devices", 1]
    paths = [*model, "--data", tmp_path / "set"]
    flags = ["--backbone", tmp_path / "pool.keras", "--pixel_range=-1..1", "--image_size", 16]

    trained = cli("train", "classifier", *paths, *flags, "--epochs", 1, "--crop_fraction", 0.5)

    assert "accuracy 1," in trained.stdout, trained.stderr
    assert cli("evaluate", *paths).stdout.splitlines()[0] == trained.stdout.splitlines()[0]
    cli("predict", *model, "--input", tmp_path / "photos/val", "--output", tmp_path / "a.csv")
    assert rows_of(tmp_path / "a.csv")[1:] == [["blue/a.png", "blue"], ["red/a.png", "red"]]


@pytest.mark.slow
def test_an_interrupted_run_carries_on_even_with_overwrite(
    cli, data, model_dir, tmp_path, monkeypatch
):
    def save_and_stop(folder, checkpoint, save=checkpoints.save):
        save(folder, checkpoint)
        if checkpoint.epoch == 2:
            raise KeyboardInterrupt

    folder = shutil.copytree(model_dir, tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    monkeypatch.setattr(checkpoints, "save", save_and_stop)
    assert cli(*command(data, folder, "--overwrite")).returncode == 130
    flags = ["--model_dir", folder, "--data", data, "--output", tmp_path / "a.csv"]
    assert "has not finished" in cli("predict", *flags).stderr

    result = cli(*command(data, folder, "--overwrite"))
    assert "after epoch 2" in result.stderr
    assert "Epoch 2/3" not in result.stderr
    history, unbroken = metrics_of(folder)["history"], metrics_of(model_dir)["history"]
    assert history == unbroken
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_finished_run_restores_its_weights_and_trains_no_more(cli, data, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    (folder / "model.keras").unlink()
    assert "Epoch" not in cli(*command(data, folder)).stderr
    assert (folder / "model.keras").exists()
    assert metrics_of(folder)["validation"] == metrics_of(model_dir)["validation"]


def test_a_checkpoint_from_before_the_newer_options_survives_a_repeated_overwrite(
    cli, data, model_dir, tmp_path
):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    (folder / "model.json").unlink()
    checkpoint = checkpoints.latest(str(folder))
    checkpoint.options |= {"model_dir": str(folder), "overwrite": True}
    for recorded in (checkpoint.settings, checkpoint.options):
        recorded["augment"] = ["flip", "crop"]
        for name in ("label_smoothing", "crop_fraction", "workers"):
            recorded.pop(name, None)
    checkpoints.save(str(folder), checkpoint)
    again = command(data, folder, "--augment", "flip,crop")
    assert "--label_smoothing 0.0, not 0.1" in cli(*again, "--label_smoothing", 0.1).stderr
    assert "after epoch 3" in cli(*again, "--overwrite").stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--dropout", "0.5"], 1, "a run with --dropout 0.1, not 0.5"),
        (["--epochs", "2"], 1, "at epoch 3, past --epochs 2"),
        (["--fold", "1"], 2, "has no fold1"),
        (["--fold", "all"], 2, "Convert it with --folds K"),
        (["--checkpoint_every", "soon"], 2, "a time such as 90s"),
        (["--keep", "best"], 1, 'a run with --keep "last", not "best"'),
        (["--device", "tpu"], 1, "JAX finds no TPU"),
        (["--tpu", "x", "--backend", "jax"], 2, "use --device tpu"),
        (["--weights", "a.h5"], 2, "describe a --backbone"),
        (["--augment", "blur"], 2, "--augment cannot be 'blur'"),
        (["--augment", "erase:p=2"], 2, "p must be a number from 0 to 1"),
        (["--augment", "flip,erase:p=0.25"], 1, 'not ["flip", "erase:p=0.25"]'),
        (["--crop_fraction", "0.9"], 1, "a run with --crop_fraction 1.0, not 0.9"),
        (["--label_smoothing", "1"], 2, "--label_smoothing cannot be '1'"),
    ],
)
def test_a_run_that_cannot_go_on_changes_nothing(cli, data, model_dir, flags, status, message):
    before = read.published(model_dir)
    result = cli(*command(data, model_dir, *flags, devices=[]))
    assert (result.returncode, message in result.stderr) == (status, True), result.stderr
    assert read.published(model_dir) == before


def test_other_images_or_a_damaged_checkpoint_are_not_resumed(cli, data, model_dir, tmp_path):
    other = write_set(tmp_path / "other", {"train": tinted("o", [0, 1, 2])})
    assert "a run on other images" in cli(*command(other, model_dir)).stderr
    folder = shutil.copytree(model_dir, tmp_path / "model")
    (folder / "checkpoints/epoch-0003.npz").write_bytes(b"PK\3\4 cut short")
    assert "epoch-0003.npz is damaged" in cli(*command(data, folder)).stderr
    shutil.rmtree(folder / "checkpoints")
    assert "no checkpoint to resume" in cli(*command(data, folder)).stderr


def test_unlabelled_and_damaged_sets_are_explained(cli, tmp_path):
    write_set(tmp_path / "bare", {"train": tinted("b", [None] * 3)}, classes=())
    assert "train vae" in cli(*command(tmp_path / "bare", tmp_path / "model")).stderr
    shard = write_set(tmp_path / "set", {"train": tinted("d", [0, 1, 2])}) / "train-0.tfrecord"
    shard.write_bytes(shard.read_bytes().replace(b"d001", b"d00x"))
    result = cli(*command(tmp_path / "set", tmp_path / "model"))
    assert (result.returncode, "is damaged" in result.stderr) == (1, True), result.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_several_labels_on_a_held_out_fold_in_bfloat16(cli, tmp_path):
    labels = [[0], [1], [2], [0, 1], [1, 2], []]
    folds = {f"fold{n}": tinted(f"f{n}", labels * (n + 3)) for n in range(3)}
    data = write_set(tmp_path / "set", folds, multi_label=True)
    more = ["--fold", "0", "--precision", "bfloat16", "--class_weights", "--epochs", "8"]
    more += ["--augment", "flip,mixup", "--label_smoothing", "0.05"]
    assert (
        cli(*command(data, tmp_path / "model", *more, devices=["--batch_size=2"])).returncode == 0
    )
    metrics = metrics_of(tmp_path / "model")
    scores = metrics["validation"]
    assert metrics["devices"]["replicas"] == 8
    assert (metrics["precision"], scores["split"], scores["count"]) == ("bfloat16", "fold0", 18)
    assert scores["confusion_matrix"] == [[[12, 0], [0, 6]], [[9, 0], [0, 9]], [[12, 0], [0, 6]]]
    model = keras.saving.load_model(tmp_path / "model/model.keras")
    assert {layer.compute_dtype for layer in model.layers[1:]} == {"float32"}
    flags = ["--model_dir", tmp_path / "model", "--data", data, "--output", tmp_path / "a.csv"]
    cli("predict", *flags, "--split", "fold0")
    answers = [label for _, label in rows_of(tmp_path / "a.csv")[1:7]]
    assert answers == ["red", "green", "blue", "red green", "green blue", ""]
    page = ["--report", tmp_path / "a.html", "--split", "fold0", "--json"]
    evaluated = json.loads(cli("evaluate", *flags[:4], *page).stdout)
    assert evaluated["confusion_matrix"] == scores["confusion_matrix"]


@pytest.mark.slow
def test_class_weights_even_out_a_rare_class_from_bucket_to_bucket(cli, emulator_bucket, tmp_path):
    """Both classes have the same image, so the best answer is the weighted share of each."""
    source = draw_folders(tmp_path / "photos", {"a": 1})
    for name in [f"a/{number}.jpg" for number in range(6)] + ["b/0.jpg"]:
        (source / name).parent.mkdir(exist_ok=True)
        shutil.copy(source / "a/000.jpg", source / name)
    data, folder = f"{emulator_bucket.url}/records", f"{emulator_bucket.url}/model"
    beam_pipeline.convert(source, data, image_size=16, layout="kaggle")
    result = cli(*command(data, folder, "--class_weights", "--steps_per_epoch", "4"))
    assert "Nothing is held out" in result.stderr
    flags = ["--model_dir", folder, "--data", data, "--output", f"{emulator_bucket.url}/a.csv"]
    assert cli("predict", *flags, "--split", "train", "--scores").returncode == 0
    lines = emulator_bucket.get("a.csv").decode().splitlines()
    assert len(lines) == 9
    assert float(lines[1].split(",")[2]) == pytest.approx(0.5, abs=0.1)
    assert emulator_bucket.names("model/checkpoints/") == ["model/checkpoints/epoch-0003.npz"]


@pytest.mark.slow
def test_a_pretrained_backbone_tells_dogs_from_cats(cli, real_data, tmp_path):
    beam_pipeline.convert(real_data / "dogscats", tmp_path / "set", image_size=128, limit=48)
    more = ["--backbone", "hf://timm/resnet18.a1_in1k", "--epochs", "1", "--augment", "none"]
    result = cli(*command(tmp_path / "set", tmp_path / "model", *more))
    assert result.returncode == 0, result.stderr
    assert metrics_of(tmp_path / "model")["validation"]["accuracy"] > 0.8
