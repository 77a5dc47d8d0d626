import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.commands import in_one_process
from tests.support.detectors import automl_csv
from tests.support.images import draw_folders

TWO_DEVICES = ["--cpu_devices", 2, "--batch_size", 2]


@pytest.fixture
def predict(cli, detector, tmp_path):
    def run(*flags):
        output = tmp_path / "boxes.json"
        paths = ["--model_dir", detector.model_dir, "--data", detector.data, "--output", output]
        result = cli("predict", *paths, "--split", "val", *TWO_DEVICES, *flags)
        assert result.returncode == 0, result.stderr
        return json.loads(output.read_text())

    return run


def scored(detector, results, images=()):
    """COCO's twelve figures, against the file that the data set was made from."""
    truth = COCO(detector.source / "annotations/instances_val2017.json")
    truth.dataset["info"] = {}
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.params.imgIds = images or evaluation.params.imgIds
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats


@pytest.mark.slow
def test_a_detector_learns_and_its_metrics_are_those_of_its_predictions(detector, predict):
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


@pytest.mark.slow
def test_loose_images_give_source_pixels_and_drawings(detector, cli, tmp_path):
    photos, drawings = shutil.copytree(detector.source / "val2017", tmp_path / "in"), tmp_path / "a"
    # On its side, as a phone saves it.
    exif = Image.Exif()
    exif[0x112] = 6
    Image.open(photos / "65.png").rotate(90, expand=True).save(photos / "65.png", exif=exif)
    (photos / "99.jpg").write_bytes(b"no photo")
    (photos / "notes.txt").write_text("mine")
    paths = ["--model_dir", detector.model_dir, "--input", photos, "--output", tmp_path / "a.json"]
    done = cli("predict", *paths, "--min_score", 0.2, "--draw", drawings, *TWO_DEVICES)
    assert "99.jpg has no answer" in done.stderr and "such as notes.txt" in done.stderr
    results = json.loads((tmp_path / "a.json").read_text())
    for each in results:
        assert each["file_name"] == f"{64 + each['image_id']}.png"
        each["image_id"] += 164
    assert scored(detector, results, [165])[1] > 0.5
    assert min(each["score"] for each in results) >= 0.2
    assert scored(detector, results)[1] > 0.6
    assert {path.name for path in drawings.iterdir()} == {
        f"{n}-{n - 64}.jpg" for n in range(65, 76)
    }
    # The first class is drawn in yellow, which no source image has. 160x100 is drawn at 640x480.
    best = max((r for r in results if r["category_id"] == 3), key=lambda each: each["score"])
    x, y, width, height = best["bbox"]
    drawing = Image.open(drawings / f"{best['image_id'] - 100}-{best['image_id'] - 164}.jpg")
    red, green, blue = drawing.getpixel((4 * (x + width / 2), 40 + 4 * (y + height) - 0.5))
    assert min(red, green) > 200 > blue


@pytest.mark.slow
def test_evaluate_goes_by_class_names_and_warns_of_a_crop(detector, cli, tmp_path):
    flags = ["--image_size", "80x60", "--fit", "crop", "--class_names", "blue,red"]
    cli("convert", detector.source, tmp_path / "cropped", *flags)
    command = ["evaluate", "--model_dir", detector.model_dir, *TWO_DEVICES, "--json", "--data"]
    done = cli(*command, tmp_path / "cropped")
    assert "cannot see what was cut off" in done.stderr
    assert json.loads(done.stdout)["ap50"] > 0.5

    done = cli(*command, detector.data, "--report", tmp_path / "a.html")
    scores = json.loads(done.stdout)
    trained = json.loads((detector.model_dir / "metrics.json").read_text())["validation"]
    assert "Warning" not in done.stderr
    assert scores["ap"] == pytest.approx(trained["ap"], abs=1e-3)
    boxes = COCO(detector.source / "annotations/instances_val2017.json").catToImgs
    assert np.sum(scores["confusion_matrix"], axis=1)[:2].tolist() == [
        len(boxes[3]),
        len(boxes[17]),
    ]
    assert "(nothing)" in (tmp_path / "a.html").read_text()


def test_a_box_is_right_misnamed_false_missed_or_in_a_crowd():
    from beam_pipeline.training.models.detector.evaluation import match_boxes

    def box(x, category, width=10, **more):
        return {"bbox": [x, 0, width, 10], "category_id": category, "iscrowd": 0, "score": 1} | more

    true = [box(0, 1), box(1, 0), box(20, 1), box(40, 0, 50, iscrowd=1)]
    found = [box(0, 0), box(20, 0), box(21, 1), box(50, 0), box(60, 1), box(0, 1, score=0.1)]
    assert list(match_boxes(true, found)) == [(0, 0), (1, 0), (-1, 1), (-1, 1), (1, -1)]


@pytest.mark.parametrize("name", ["../../up.jpg", "/etc/up.jpg", "a/" + "é" * 300, "..", "a\nb"])
def test_any_id_makes_a_plain_file_name(name, tmp_path):
    from beam_pipeline.training.models.detector.prediction import _drawing_name

    (tmp_path / _drawing_name(name, 7)).touch()
    (written,) = tmp_path.iterdir()
    assert written.name.endswith("-7.jpg") and written.name.isprintable()


def test_a_data_set_without_boxes_is_refused(cli, tmp_path):
    photos = draw_folders(tmp_path / "photos", {"a": 2, "b": 2})
    assert cli("convert", "--input", photos, "--output", tmp_path / "data").returncode == 0
    result = cli("train", "detector", "--data", tmp_path / "data", "--model_dir", tmp_path / "m")
    assert result.returncode == 1
    assert "has no boxes" in result.stderr


def test_mixing_is_refused_before_anything_is_loaded(cli):
    result = cli("train", "detector", "--data", "a", "--model_dir", "b", "--augment", "cutmix")
    assert (result.returncode, "cannot carry a detector's boxes" in result.stderr) == (2, True)


@pytest.mark.slow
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
        "--pyramid_width 64 --learning_rate 2e-3 "
        "--backend tensorflow --cpu_devices 2 --batch_size 2 --precision bfloat16",
        f"export --model_dir {url}/model --output {url}/blood.tflite",
    ]
    subprocess.run(in_one_process(map(str.split, commands)), check=True)
    validation = json.loads(emulator_bucket.get("model/metrics.json"))["validation"]
    assert validation["count"] == 87
    assert validation["ap50"] > 0.1
    assert emulator_bucket.get("blood.labels.txt") == b"Platelets\nRBC\nWBC\n"
    runner = Interpreter(model_content=emulator_bucket.get("blood.tflite")).get_signature_runner()
    photo = Image.open(voc / "JPEGImages/BloodImage_00000.jpg").resize((128, 96))
    assert runner(images=np.asarray(photo)[None])["count"][0] > 0
