"""`export --data` scores the real file, and writes none that is much worse than its model."""

import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert
from beam_pipeline.training import model_folder
from beam_pipeline.training.data import files
from beam_pipeline.training.data.reader import open_reader
from beam_pipeline.training.export.frames import MissingFrameError, StretchedFrames
from beam_pipeline.training.export.scoring import Comparison
from beam_pipeline.training.model_folder import ModelCard
from tests.support.images import encoded, write
from tests.support.stops import way_with

RED, BLUE = (255, 0, 0), (0, 0, 255)
CARD = ModelCard(kind="classifier", classes=["blue", "red"], width=16, height=16)


@pytest.mark.parametrize(
    ("keras_score", "export_score", "count", "is_large"),
    [
        (0.823, 0.567, 87, True),
        (0.823, 0.815, 87, False),
        (0.511, 0.486, 87, False),
        (0.95, 0.89, 500, True),
        (0.08, 0.04, 500, True),
        (1.0, 8 / 9, 9, False),
        (1.0, 7 / 9, 9, True),
        (0.5, 0.9, 100, False),
    ],
)
def test_which_drops_are_large(keras_score, export_score, count, is_large):
    assert Comparison("test", count, "ap50", keras_score, export_score).is_large_drop() == is_large


def draw_flags(folder):
    """A class is the colour of the central square. The other colour fills both sides."""
    for name, centre, sides in (("red", RED, BLUE), ("blue", BLUE, RED)):
        for number in range(3):
            image = Image.new("RGB", (96, 32), sides)
            image.paste(centre, (32, 0, 64, 32))
            image.putpixel((number, 0), (0, 0, 0))
            write(folder / name / f"{number}.png", encoded(image, "PNG"))
    return folder


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_mediapipe_sees_the_whole_image_and_no_padding(tmp_path, fit):
    data = str(tmp_path / "set")
    convert(draw_flags(tmp_path / "in"), data, image_size=16, fit=fit, image_format="png")
    fields = ["image", "id", "source_size", "scale", "offset"]
    batch = next(iter(open_reader(data, "train", 1, fields=fields)))
    example = {name: values[0] for name, values in batch.items()}
    frames = StretchedFrames(data, files.read_stats(data), "train", CARD)

    frame = frames.stretch(example)

    source = Image.open(tmp_path / "in" / example["id"])
    assert np.abs(frame["image"] - np.asarray(source.resize((16, 16)), float)).mean() < 10
    assert frame["scale"] == pytest.approx([16 / 96, 16 / 32])
    if fit == "crop":
        shutil.rmtree(tmp_path / "in")
        with pytest.raises(MissingFrameError, match=example["id"]):
            frames.stretch(example)


def save_linear_model(folder, first, second):
    """The model multiplies an image's mean colour by the two matrices."""
    layers = [keras.Input((16, 16, 3), dtype="uint8"), keras.layers.Rescaling(1 / 255)]
    layers += [keras.layers.GlobalAveragePooling2D()]
    layers += [keras.layers.Dense(3, "relu", False), keras.layers.Dense(2, "softmax", False)]
    model = keras.Sequential(layers)
    model.set_weights([np.array(first, float), np.array(second, float)])
    model_folder.save_model(str(folder), model, CARD)
    return folder


@pytest.mark.parametrize("framing", [{"fit": "crop"}, {"fit": "stretch", "crop_fraction": 0.5}])
def test_mediapipe_needs_a_score_unless_the_model_sees_whole_frames(cli, tmp_path, framing):
    model_folder.save_card(str(tmp_path), CARD.model_copy(update=framing))
    flags = ["--model_dir", tmp_path, "--output", tmp_path / "a.tflite", "--metadata", "mediapipe"]
    stopped = cli("export", *flags)
    assert stopped.returncode == 1
    assert way_with("--accept unscored", stopped.stderr)


# Export needs Keras on TensorFlow, so one other process runs all of a test's commands.
SERVER = """
import contextlib, io, json, sys
from beam_pipeline.cli import main

for line in sys.stdin:
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        status = main(json.loads(line))
    print(json.dumps([status, text.getvalue()]), flush=True)
"""


@pytest.fixture(scope="module")
def on_tensorflow():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as process:

        def run(*arguments):
            print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


@pytest.fixture
def paths(tmp_path):
    convert(draw_flags(tmp_path / "in"), tmp_path / "set", image_size=16, image_format="png")
    output = ["--output", tmp_path / "out/a.tflite"]
    return ["--model_dir", tmp_path / "model", "--data", tmp_path / "set", *output]


@pytest.mark.slow
def test_a_model_that_integers_ruin_is_not_written(on_tensorflow, paths, tmp_path):
    # One useless number is so large that the two useful ones round to 0 in eight bits.
    first = [[0, 1, 9000], [0, 0, 0], [1, 0, 9000]]
    save_linear_model(tmp_path / "model", first, [[5, 0], [0, 5], [0, 0]])

    status, message = on_tensorflow("export", *paths, "--quantize", "full_int8")

    assert status == 1
    assert "accuracy on 6 images of train: 1.000 in Keras, 0.500 in the export" in message
    assert not (tmp_path / "out").exists()
    status, printed = on_tensorflow(*way_with("--quantize float16", message))
    assert (status, "1.000 in Keras, 1.000 in the export" in printed) == (0, True)
    status, printed = on_tensorflow(*way_with("--accept lower_score", message))
    assert (status, "0.500 in the export" in printed) == (0, True)


@pytest.mark.slow
def test_a_model_that_stretching_ruins_is_not_written(on_tensorflow, paths, tmp_path):
    save_linear_model(tmp_path / "model", np.eye(3), [[0, 5], [0, 0], [5, 0]])
    command = ["export", *paths, "--metadata", "mediapipe", "--quantize", "float16"]

    status, message = on_tensorflow(*command)

    assert (status, "1.000 in Keras, 0.000 in the export" in message) == (1, True)
    assert "--quantize none" not in message
    assert not (tmp_path / "out").exists()
    assert on_tensorflow(*way_with("export", message))[0] == 0

    shutil.rmtree(tmp_path / "in")
    status, message = on_tensorflow(*command)
    assert (status, "cannot be scored" in message) == (1, True)
    assert on_tensorflow(*way_with("--accept unscored", message))[0] == 0


@pytest.mark.slow
def test_an_export_is_scored_with_the_models_crop(on_tensorflow, paths, tmp_path):
    """The whole of a stretched flag has mostly the wrong colour, and its centre the right one."""
    convert(tmp_path / "in", tmp_path / "set", image_size=48, fit="stretch", overwrite=True)
    folder = save_linear_model(tmp_path / "model", np.eye(3), [[0, 5], [0, 0], [5, 0]])
    card = CARD.model_copy(update={"fit": "stretch", "crop_fraction": 0.3})
    model_folder.save_card(str(folder), card)

    status, printed = on_tensorflow("export", *paths)

    assert (status, "1.000 in Keras, 1.000 in the export" in printed) == (0, True)
    assert "central 30.0%" in printed
    status, message = on_tensorflow("export", *paths, "--metadata", "mediapipe")
    assert (status, "1.000 in Keras, 0.000 in the export" in message) == (1, True)
    assert "--crop_fraction 0.3" in message
