import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.detectors import automl_csv
from tests.support.images import draw_folders


@pytest.fixture
def predict(cli, detector, tmp_path):
    def run(*flags, data=detector.data):
        output = tmp_path / "boxes.json"
        paths = ["--model_dir", detector.model_dir, "--data", data, "--output", output]
        result = cli(
            "predict", *paths, "--split", "val", "--cpu_devices", 2, "--batch_size", 2, *flags
        )
        assert result.returncode == 0, result.stderr
        return json.loads(output.read_text())

    return run


def scored(detector, results):
    """COCO's twelve figures, against the file that the data set was made from."""
    truth = COCO(detector.source / "annotations/instances_val2017.json")
    truth.dataset["info"] = {}
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats


def test_it_learns_and_its_metrics_are_those_of_its_predictions(detector, predict):
    metrics = json.loads((detector.model_dir / "metrics.json").read_text())
    validation, history = metrics["validation"], metrics["history"]
    assert validation["count"] == 11
    assert validation["ap50"] > 0.7
    assert history["loss"][1] < history["loss"][0]
    assert history["val_ap50"][1] == validation["ap50"]
    ap, ap50, ap75 = scored(detector, predict())[:3]
    assert [validation[n] for n in ("ap", "ap50", "ap75")] == pytest.approx(
        [ap, ap50, ap75], abs=0.01
    )


def test_images_of_another_size_give_source_pixels_and_pictures(detector, predict, cli, tmp_path):
    data, pictures = tmp_path / "originals", tmp_path / "pictures"
    assert cli("convert", "--input", detector.source, "--output", data).returncode == 0
    results = predict("--min_score", 0.2, "--draw", pictures, data=data)
    assert min(each["score"] for each in results) >= 0.2
    assert scored(detector, results)[1] > 0.6
    assert {path.name for path in pictures.iterdir()} == {
        f"{n}-{100 + n}.jpg" for n in range(65, 76)
    }
    # The first class is drawn in yellow, which no source image has. 160x100 is drawn at 640x480.
    best = max((r for r in results if r["category_id"] == 3), key=lambda each: each["score"])
    x, y, width, height = best["bbox"]
    picture = Image.open(pictures / f"{best['image_id'] - 100}-{best['image_id']}.jpg")
    red, green, blue = picture.getpixel((4 * (x + width / 2), 40 + 4 * (y + height) - 0.5))
    assert min(red, green) > 200 > blue


@pytest.mark.parametrize("name", ["../../up.jpg", "/etc/up.jpg", "a/" + "é" * 300, "..", "a\nb"])
def test_any_id_makes_a_plain_file_name(name, tmp_path):
    from beam_pipeline.training.models.detector.prediction import _picture_name

    (tmp_path / _picture_name(name, 7)).touch()
    (written,) = tmp_path.iterdir()
    assert written.name.endswith("-7.jpg") and written.name.isprintable()


def test_a_data_set_without_boxes_is_refused(cli, tmp_path):
    photos = draw_folders(tmp_path / "photos", {"a": 2, "b": 2})
    assert cli("convert", "--input", photos, "--output", tmp_path / "data").returncode == 0
    result = cli("train", "detector", "--data", tmp_path / "data", "--model_dir", tmp_path / "m")
    assert result.returncode == 1
    assert "has no boxes" in result.stderr


def test_a_backbone_without_a_pyramid_is_refused(cli, detector, tmp_path):
    import keras

    keras.Sequential([keras.Input((64, 96, 3)), keras.layers.ReLU()]).save(tmp_path / "flat.keras")
    paths = ["--data", detector.data, "--model_dir", tmp_path / "m"]
    flags = ["--backbone", tmp_path / "flat.keras", "--pixel_range", "0..1"]
    result = cli("train", "detector", *paths, *flags)
    assert result.returncode == 2
    assert "no feature pyramid" in result.stderr


@pytest.mark.slow
def test_from_an_automl_csv_in_a_bucket_to_litert_on_tensorflow(
    real_data, emulator_bucket, tmp_path
):
    """The recipe in small, on two replicas and in bfloat16, as under TPUStrategy."""
    from ai_edge_litert.interpreter import Interpreter

    voc, url = real_data / "voc_blood", emulator_bucket.url
    emulator_bucket.put(
        "boxes.csv", automl_csv(voc, emulator_bucket.upload(voc / "JPEGImages", "jpg"))
    )
    commands = [
        f"convert --input {url}/boxes.csv --output {url}/data --image_size 128x96",
        f"train detector --data {url}/data --model_dir {url}/model --epochs 1 --freeze all "
        "--backend tensorflow --cpu_devices 2 --batch_size 2 --precision bfloat16",
        f"export --model_dir {url}/model --output {url}/blood.tflite",
    ]
    for command in commands:
        subprocess.run([sys.executable, "-m", "beam_pipeline", *command.split()], check=True)
    validation = json.loads(emulator_bucket.get("model/metrics.json"))["validation"]
    assert validation["count"] == 87
    assert validation["ap50"] > 0.1
    assert emulator_bucket.get("blood.labels.txt") == b"Platelets\nRBC\nWBC\n"
    runner = Interpreter(model_content=emulator_bucket.get("blood.tflite")).get_signature_runner()
    photo = Image.open(voc / "JPEGImages/BloodImage_00000.jpg").resize((128, 96))
    assert runner(images=np.asarray(photo)[None])["count"][0] > 0
