"""Models are trained here on JAX, and exported by one other process, which runs on TensorFlow."""

import ctypes.util
import json
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest

from tests.support.commands import in_one_process
from tests.support.images import draw_folders, write
from tests.support.records import pixels, read_records


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    from beam_pipeline.cli import main

    root = tmp_path_factory.mktemp("classifier")
    draw_folders(root / "photos", {"café": 3, "tea": 3, "zinc": 3})
    for command in (
        f"convert --input {root}/photos --output {root}/data --image_size 32x24",
        f"train classifier --data {root}/data --model_dir {root}/model --epochs 1 "
        "--cpu_devices 1 --batch_size 3 --precision bfloat16 --learning_rate 0.01",
    ):
        assert main(command.split()) == 0
    return root


@pytest.fixture(scope="module")
def exports(detector, classifier, tmp_path_factory):
    out = tmp_path_factory.mktemp("exports")
    boxes = f"export --model_dir {detector.model_dir} --output {out}/"
    labels = f"export --model_dir {classifier}/model --output {out}/"
    for_phones = "--metadata mediapipe --quantize full_int8"
    commands = [
        boxes + "detector.tflite --format litert --max_detections 5",
        boxes + "detector --format saved_model --max_detections 5",
        labels + "classifier.tflite",
        labels + "classifier --format saved_model",
        boxes + "float16.tflite --quantize float16",
        boxes + "int8.tflite --quantize int8",
        boxes + f"boxes.tflite {for_phones} --data {detector.data}",
        labels + f"labels.tflite {for_phones} --data {classifier}/data",
    ]
    # Earlier exports, which these replace.
    write(out / "classifier.tflite", b"\x1c\0\0\0TFL3")
    write(out / "classifier/saved_model.pb", b"old")
    subprocess.run(in_one_process(map(str.split, commands)), check=True)
    return out


def images_and_outputs(data, split, model_dir):
    import keras
    import keras_hub  # noqa: F401  It registers the backbone.

    images = np.stack([pixels(record) for record in read_records(data, split)])
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = keras.saving.load_model(model_dir / "model.keras")
    return images, model.predict_on_batch(images), model


def overlap(first, second):
    sides = np.maximum(0, np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]))
    areas = np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2])
    return sides.prod() / (areas - sides.prod())


@pytest.fixture(scope="module")
def detections(detector):
    """The images, and five (box, score, class) each: by Keras's own decoding and a plain loop."""
    import keras
    import keras_hub

    images, outputs, _ = images_and_outputs(detector.data, "validation", detector.model_dir)
    side, last = json.loads((detector.model_dir / "model.json").read_text())["details"][
        "anchors"
    ].values()
    generator = keras_hub.layers.AnchorGenerator("xyxy", 3, last, 3, [0.5, 1.0, 2.0], side)
    levels = generator(np.zeros((64, 96, 3)))
    corners = keras.utils.bounding_boxes.decode_deltas_to_boxes(
        np.concatenate(list(levels.values())), outputs[..., :4], "xyxy", "xyxy", "center_xywh"
    )
    all_boxes = (np.asarray(corners) / [80, 60, 80, 60]).clip(0, 1)[..., [1, 0, 3, 2]]
    expected = []
    for boxes, scores in zip(all_boxes, 1 / (1 + np.exp(-outputs[..., 4:])), strict=True):
        kept = []
        for row, label in sorted(np.argwhere(scores > 0.05).tolist(), key=lambda at: -scores[*at]):
            rivals = (overlap(boxes[row], box) for box, _, other in kept if other == label)
            if len(kept) < 5 and max(rivals, default=0) <= 0.5:
                kept.append((boxes[row], scores[row, label], label))
        expected.append(kept)
    assert min(map(len, expected)) >= 2
    return images, expected


def run_litert(path, images):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    runner = interpreter.get_signature_runner()
    assert {each["name"] for each in interpreter.get_output_details()} == {
        *runner.get_output_details()
    }
    results = [runner(images=image[None]) for image in images]
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]}


def run_saved_model(path, images):
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    outputs = loaded.signatures["serving_default"](images=tf.constant(images))
    return {name: value.numpy() for name, value in outputs.items()}


FORMATS = pytest.mark.parametrize(
    ("suffix", "run"), [(".tflite", run_litert), ("", run_saved_model)]
)


@FORMATS
@pytest.mark.slow
def test_the_detector_gives_what_keras_gives(exports, detections, suffix, run):
    images, expected = detections
    found = run(exports / f"detector{suffix}", images)
    assert found["boxes"].shape == (11, 5, 4)
    assert found["count"].tolist() == [len(kept) for kept in expected]
    for index, kept in enumerate(expected):
        boxes, scores, classes = zip(*kept, *[([0] * 4, 0, -1)] * (5 - len(kept)), strict=True)
        np.testing.assert_allclose(found["boxes"][index], boxes, atol=1e-4)
        np.testing.assert_allclose(found["scores"][index], scores, atol=1e-4)
        assert found["classes"][index].tolist() == list(classes)


IN_MEDIAPIPE = """
import json, sys
import mediapipe as mp, numpy as np
from mediapipe.tasks.python import vision

def frames(name):
    return [mp.Image(mp.ImageFormat.SRGB, np.array(each)) for each in np.load(name)]

with vision.ObjectDetector.create_from_model_path("boxes.tflite") as task:
    found = [task.detect(frame).detections for frame in frames("boxes.npy")]
with vision.ImageClassifier.create_from_model_path("labels.tflite") as task:
    classes = [task.classify(frame).classifications[0].categories for frame in frames("labels.npy")]
row = lambda each: [each.categories[0].category_name, *vars(each.bounding_box).values()]
boxes = [list(map(row, each)) for each in found]
json.dump([boxes, [{c.category_name: c.score for c in each} for each in classes]], sys.stdout)
"""


@pytest.mark.slow
def test_mediapipe_runs_both_kinds_in_integers(exports, detections, classifier):
    from ai_edge_litert.interpreter import Interpreter

    tensors = Interpreter(str(exports / "boxes.tflite")).get_tensor_details()
    types = {(*t["shape"], t["dtype"]) for t in tensors}
    # A map of the backbone, and the box deltas at its stride.
    assert {(1, 8, 12, 16, np.int8), (1, 8, 12, 36, np.float32)} <= types
    assert (1, 8, 12, 16, np.float32) not in types
    if (
        not ctypes.util.find_library("GLESv2")
        or subprocess.run(["unshare", "-rn", "true"]).returncode
    ):
        pytest.skip("MediaPipe needs libGLESv2, and a network namespace to keep it off the network")
    images, expected = detections
    photos, scores, _ = images_and_outputs(classifier / "data", "train", classifier / "model")
    np.save(exports / "boxes.npy", images.repeat(4, axis=1).repeat(4, axis=2))
    np.save(exports / "labels.npy", photos)
    command = ["unshare", "-rn", sys.executable, "-c", IN_MEDIAPIPE]
    boxes, classes = json.loads(subprocess.check_output(command, cwd=exports))
    overlaps = []
    for found, [(box, _, label), *_] in zip(boxes, expected, strict=True):
        same = [rest for name, *rest in found[:5] if name == ["red", "blue"][label]]
        corners = [np.array([y, x, y + h, x + w]) / [240, 320, 240, 320] for x, y, w, h in same]
        overlaps.append(max(overlap(each, box) for each in corners))
    assert min(overlaps) > 0.5 and np.median(overlaps) > 0.85
    given = [[each.get(name, 0) for name in ("café", "tea", "zinc")] for each in classes]
    np.testing.assert_allclose(given, scores, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "share"), [("float16", 0.6), ("int8", 0.4)])
def test_quantized_weights_are_smaller_and_find_the_same(exports, detections, weights, share):
    images, expected = detections
    small, whole = exports / f"{weights}.tflite", exports / "detector.tflite"
    assert small.stat().st_size < share * whole.stat().st_size
    found = run_litert(small, images)
    overlaps = []
    for boxes, scores, kept in zip(found["boxes"], found["scores"], expected, strict=True):
        overlaps.append(max(overlap(box, kept[0][0]) for box in boxes))
        assert scores[0] == pytest.approx(kept[0][1], abs=0.05)
    # Rounding can break a near tie for a rival, which suppresses any box that it overlaps by half.
    assert min(overlaps) > 0.5 and np.median(overlaps) > 0.95


@FORMATS
@pytest.mark.slow
def test_the_classifier_gives_what_keras_gives(exports, classifier, suffix, run):
    images, expected, _ = images_and_outputs(classifier / "data", "train", classifier / "model")
    assert np.ptp(expected, axis=0).max() > 1e-3
    scores = run(exports / f"classifier{suffix}", images)["scores"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "labels"), [("detector", "red\nblue\n"), ("classifier", "café\ntea\nzinc\n")]
)
@pytest.mark.slow
def test_labels_go_with_the_model(exports, name, labels):
    with zipfile.ZipFile(exports / f"{name}.tflite") as inside:
        assert inside.read("labels.txt") == labels.encode()
        assert json.loads(inside.read("model.json"))["kind"] == name
    assert (exports / f"{name}.labels.txt").read_bytes() == labels.encode()
    assert (exports / name / "assets.extra/labels.txt").read_bytes() == labels.encode()


@pytest.mark.parametrize("form", ["litert", "saved_model"])
@pytest.mark.parametrize("output", ["notes", "notes/mine.txt"])
def test_nothing_but_an_export_is_replaced(cli, classifier, tmp_path, form, output):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("mine")
    flags = ["--format", form, "--output", tmp_path / output]
    result = cli("export", "--model_dir", classifier / "model", *flags)
    assert result.returncode == 1
    assert "is in the way" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max_detections 5", "is for a detector"),
        ("--quantize full_int8", "Pass --data DIR"),
        ("--format saved_model --metadata mediapipe", "is for --format litert"),
        ("--format saved_model --quantize int8", "is for --format litert"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(cli, classifier, tmp_path, flags, cause):
    paths = ["--model_dir", classifier / "model", "--output", tmp_path / "out"]
    result = cli("export", *paths, *flags.split())
    assert result.returncode == 2
    assert cause in result.stderr


def test_mobilenet_v3_in_integers_draws_a_warning(cli, classifier, tmp_path):
    card = json.loads((classifier / "model/model.json").read_text())
    write(tmp_path / "model.json", json.dumps(card | {"backbone": "MobileNetV3Small"}).encode())
    flags = ["--output", tmp_path / "a.tflite", "--quantize=full_int8", "--data", tmp_path]
    assert "--quantize int8" in cli("export", "--model_dir", tmp_path, *flags).stderr
