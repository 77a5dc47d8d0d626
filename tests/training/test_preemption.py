import io
import json
import logging
import os
import signal
import socket
import subprocess
import sys

import jax
import keras
import numpy as np
import pytest
from PIL import Image

from beam_pipeline.training.data import graph_choice
from beam_pipeline.training.devices.on_jax import _JaxStepper
from beam_pipeline.training.models.classifier.metrics import ClassificationMetrics
from tests.support.handmade import tinted, write_set


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The held-out labels are all wrong, so each epoch scores worse than the one before."""
    wrong = [each | {"image/class/label": [1]} for each in tinted("v", [0] * 4)]
    splits = {"train": tinted("t", [0, 1, 2] * 8), "validation": wrong}
    return write_set(tmp_path_factory.mktemp("set"), splits)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A backbone with a feature for each colour, and dropout whose state must be checkpointed."""
    path = tmp_path_factory.mktemp("backbone") / "tiny.keras"
    layers = [keras.layers.Conv2D(3, 1), keras.layers.Dropout(0.3), keras.layers.ReLU()]
    model = keras.Sequential([keras.Input((16, 16, 3)), *layers])
    model.set_weights([np.eye(3)[None, None], np.full(3, -0.4)])
    model.save(path)
    return ["--backbone", path, "--pixel_range", "0..1", "--fine_tune"]


@pytest.fixture
def train(cli, data, backbone):
    def run(folder, *more):
        flags = ["--cpu_devices", 2, "--batch_size", 2, "--epochs", 2, "--augment", "flip,crop"]
        return cli(
            "train", "classifier", "--data", data, "--model_dir", folder, *backbone, *flags, *more
        )

    return run


def on_call(monkeypatch, owner, name, number, act):
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def counted(*arguments):
        if next(calls) == number:
            act()
        return real(*arguments)

    monkeypatch.setattr(owner, name, counted)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def die():
    raise KeyboardInterrupt


def outcome(folder):
    weights = keras.saving.load_model(folder / "model.keras").get_weights()
    history = json.loads((folder / "metrics.json").read_text())["history"]
    return [each.tolist() for each in weights], history


@pytest.mark.slow
def test_however_often_it_is_stopped_the_weights_are_those_of_an_unbroken_run(
    train, tmp_path, monkeypatch, caplog
):
    recipe = ["--augment", "resized_crop,flip,randaugment,mixup,cutmix", "--label_smoothing", 0.1]
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        assert "waiting for input" in train(tmp_path / "unbroken", *recipe).stderr
    assert sum(line.startswith("Compiling jit(_train_step)") for line in caplog.messages) == 1

    def stopped(owner, name, number, act, *more):
        with monkeypatch.context() as patch:
            on_call(patch, owner, name, number, act)
            done = train(tmp_path / "broken", "--tensorboard", *recipe, *more)
        [file] = (tmp_path / "broken/checkpoints").iterdir()
        return done.returncode, file.stem

    assert stopped(_JaxStepper, "run", 4, die, "--checkpoint_every", 2) == (
        130,
        "epoch-0000-step-000002",
    )
    assert stopped(_JaxStepper, "run", 1, terminate) == (143, "epoch-0000-step-000003")
    # The machine is gone before a long validation ends.
    notice_then_death = lambda: (terminate(), die())  # noqa: E731
    assert stopped(ClassificationMetrics, "add", 1, notice_then_death) == (
        130,
        "epoch-0000-step-000006",
    )
    resumed = train(tmp_path / "broken", "--tensorboard", *recipe, "--workers", 2)
    assert "after step 6 of epoch 1" in resumed.stderr
    weights, history = outcome(tmp_path / "unbroken")
    assert outcome(tmp_path / "broken") == (weights, history)

    import tensorflow as tf

    files = sorted((tmp_path / "broken/tensorboard/validation").iterdir())
    events = [e for file in files for e in tf.compat.v1.train.summary_iterator(str(file))]
    losses = {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == "loss"}
    assert losses == pytest.approx(dict(zip([6, 12], history["val_loss"], strict=True)))


def test_sigterm_during_compilation_ends_the_run_with_a_checkpoint(train, tmp_path, monkeypatch):
    on_call(monkeypatch, _JaxStepper, "__init__", 1, terminate)
    # Like JAX's own handler, this one would swallow the signal.
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        done = train(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert done.returncode == 143
    assert os.listdir(tmp_path / "checkpoints") == ["epoch-0000-step-000001.npz"]


def test_a_set_that_tensorflow_streams_trains_unless_a_remote_tpu_lacks_the_augmentation(
    train, tmp_path, monkeypatch
):
    monkeypatch.setattr(graph_choice, "_reason_to_fall_back", lambda _: "it has no manifest")
    streamed = train(tmp_path / "streamed")
    assert "cannot be resumed, because it has no manifest" in streamed.stderr
    losses = outcome(tmp_path / "streamed")[1]["loss"]
    assert losses[1] < losses[0]
    monkeypatch.setattr(graph_choice, "_has_remote_workers", lambda: True)
    refused = train(tmp_path / "remote", "--augment", "flip,mixup")
    assert (refused.returncode, "With mixup" in refused.stderr) == (2, True)


JOINS_AND_GETS_SIGTERM = """
import os, signal
from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.training.devices.on_jax import find_devices

find_devices(DeviceOptions(multi_host=True))
os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.slow
def test_a_host_that_has_joined_the_others_still_ends_on_sigterm():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"JAX_NUM_PROCESSES": "1", "JAX_PROCESS_ID": "0", "KERAS_BACKEND": "jax"}
    settings |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    done = subprocess.run([sys.executable, "-c", JOINS_AND_GETS_SIGTERM], env=os.environ | settings)
    assert done.returncode == -signal.SIGTERM


@pytest.mark.slow
def test_patience_stops_and_the_best_epoch_is_kept_also_after_a_restart(train, tmp_path):
    flags = ["--epochs", 9, "--keep", "best", "--patience", 2]
    for _ in range(2):
        assert "no epoch since 1" in train(tmp_path, *flags).stderr
        metrics = json.loads((tmp_path / "metrics.json").read_text())
        losses = metrics["history"]["val_loss"]
        assert (len(losses), metrics["kept_epoch"]) == (3, 1)
        assert metrics["validation"]["loss"] == losses[0] < losses[2]
    red = keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(_pixels())
    assert -np.log(red[:, 1]).mean() == pytest.approx(losses[0], rel=1e-4)


def _pixels():
    return np.array(
        [Image.open(io.BytesIO(each["image/encoded"])) for each in tinted("v", [0] * 4)]
    )


def test_a_wrong_data_folder_is_refused_before_any_framework_is_imported(tmp_path):
    script = "import sys; from beam_pipeline.cli import main\n"
    script += "print(main(sys.argv[1:]), 'keras' in sys.modules)"
    flags = ["train", "vae", "--data", tmp_path, "--model_dir", tmp_path / "m"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert (done.stdout, "not a data set" in done.stderr) == ("1 False\n", True)
