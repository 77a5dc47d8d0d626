"""Each test needs processes of its own, because a backend and its devices are fixed at start."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest

from tests.support import records as read
from tests.support.commands import UV, in_one_process
from tests.support.handmade import tinted, write_set

ROOT = Path(__file__).parents[2]
# No TPU is looked for: the resolver is replaced, and two CPU replicas stand in for its cores.
WITH_A_STAND_IN_TPU = """
import json, sys
import tensorflow as tf
from beam_pipeline.cli import main
from beam_pipeline.training.devices.on_tensorflow import _mirrored_strategy

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

def resolver(name):
    if name != "local":
        raise ValueError("Could not lookup TPU metadata")

class Strategy(tf.distribute.MirroredStrategy):
    pass

Strategy.__new__ = lambda *_: _mirrored_strategy("/device:CPU:0", "/device:CPU:1")
tf.distribute.cluster_resolver.TPUClusterResolver = resolver
tf.config.experimental_connect_to_cluster = tf.tpu.experimental.initialize_tpu_system = id
tf.distribute.TPUStrategy = Strategy
print([main(command) for command in json.loads(sys.argv[1])])
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    splits = {"train": tinted("t", [0, 1, 2] * 8), "validation": tinted("v", [0, 1, 2] * 3)}
    return write_set(tmp_path_factory.mktemp("set"), splits)


def train(kind, data, folder, *more):
    flags = ["--data", data, "--model_dir", folder, "--batch_size", 2, "--epochs", 2, *more]
    return ["train", kind, *map(str, flags)]


def predict(data, folder, *more):
    flags = ["--data", data, "--model_dir", folder, "--output", folder / "a.csv", *more]
    return ["predict", "--split", "validation", "--batch_size", "2", *map(str, flags)]


def check_classifier(data, folder, tolerance=1e-4):
    """The run's scores must be those of the saved model, run here without batches or padding."""
    metrics = json.loads((folder / "metrics.json").read_text())
    images = np.array([read.pixels(each) for each in read.read_records(data, "validation")])
    given = keras.saving.load_model(folder / "model.keras").predict_on_batch(images)
    loss = -np.log(given[range(9), [0, 1, 2] * 3]).mean()
    assert (metrics["validation"]["count"], metrics["validation"]["accuracy"]) == (9, 1)
    assert metrics["validation"]["loss"] == pytest.approx(loss, abs=tolerance)
    # From zeros, three classes start at ln 3, however many replicas share the batch.
    assert 0.5 < metrics["history"]["loss"][0] < 1.15
    return metrics


def answers(folder):
    return (folder / "a.csv").read_text().split()[1:]


EXPECTED = [f"v{n:03d},{name}" for n, name in enumerate(["red", "green", "blue"] * 3)]


@pytest.mark.slow
def test_tensorflow_trains_on_two_replicas(data, tmp_path, fake_bucket):
    folder, remote = tmp_path / "classifier", fake_bucket.upload(data, "set")
    recipe = ["--augment", "flip,mixup", "--label_smoothing", 0.1, "--class_weights"]
    commands = [
        train("classifier", data, folder, "--tpu", "local", *recipe, "--epochs", 1),
        train("classifier", data, folder, "--tpu", "local", *recipe),
        predict(data, folder, "--tpu", "local"),
        train("vae", data, tmp_path / "vae", "--backend", "tensorflow", "--cpu_devices", 2),
        train("classifier", data, tmp_path / "refused", "--tpu", "node"),
        train("classifier", remote, f"{fake_bucket.url}/model", "--tpu", "node"),
    ]
    result = subprocess.run(
        [sys.executable, "-c", WITH_A_STAND_IN_TPU, json.dumps(commands)],
        env=os.environ | {"KERAS_BACKEND": "tensorflow"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.endswith("[0, 0, 0, 0, 2, 1]\n"), result.stderr
    for text in ("after epoch 1", "cannot reach --data", "cannot use the TPU 'node'"):
        assert text in result.stderr
    metrics = check_classifier(data, folder, tolerance=0.02)
    assert (metrics["devices"]["replicas"], metrics["precision"]) == (2, "bfloat16")
    assert answers(folder) == EXPECTED
    losses = json.loads((tmp_path / "vae/metrics.json").read_text())["history"]["loss"]
    assert losses[1] < losses[0] == pytest.approx(16 * 16 * 3 * np.log(2), rel=0.3)


def on_two_hosts(*commands):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = os.environ | {"JAX_NUM_PROCESSES": "2", "JAX_NUM_CPU_DEVICES": "2"}
    shared |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    hosts = [
        subprocess.Popen(
            in_one_process([*command, "--multi_host"] for command in commands),
            env=shared | {"JAX_PROCESS_ID": str(number)},
        )
        for number in range(2)
    ]
    try:
        assert [host.wait(400) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.slow
def test_two_jax_hosts_share_one_shard(data, tmp_path):
    on_two_hosts(
        train("classifier", data, tmp_path, "--epochs", 1, "--steps_per_epoch", 6),
        train("classifier", data, tmp_path, "--steps_per_epoch", 6),
        predict(data, tmp_path),
        train("vae", data, tmp_path / "vae"),
    )
    assert check_classifier(data, tmp_path)["devices"] == {"kind": "cpu", "replicas": 4, "hosts": 2}
    assert answers(tmp_path) == EXPECTED
    assert (tmp_path / "vae/samples.png").exists()


@pytest.mark.slow
def test_at_the_lower_bounds_and_without_beam_a_killed_run_resumes(data, tmp_path):
    def run(*command, **settings):
        return subprocess.run(command, check=True, text=True, cwd=tmp_path, **settings)

    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "tests", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=ignored)
    python = tmp_path / "venv/bin/python"
    run(*UV, "venv", "--python", sys.executable, "venv")
    install = [*UV, "pip", "install", "--python", python]
    lists = [f"-r{source}/requirements/{name}.txt" for name in ("base", "train")]
    bounds = dict(
        re.findall(r"^([\w-]+)>=([\d.]+)", (source / "requirements/train.txt").read_text(), re.M)
    )
    locked = (source / "requirements/constraints.txt").read_text()
    shared = re.findall(r"^(?:numpy|protobuf|pyarrow|pillow)==.*", locked, re.M)
    (tmp_path / "pins.txt").write_text("\n".join([*map("==".join, bounds.items()), *shared]))
    run(*install, *lists, "-c", "pins.txt")
    run(*install, "--no-deps", source)
    run(
        python, "-c", "import importlib.util as u, keras_hub; assert not u.find_spec('apache_beam')"
    )

    folder, program = tmp_path / "model", python.with_name("shardwright")
    flags = ["--cpu_devices", 2, "--steps_per_epoch", 6]
    with subprocess.Popen(
        [program, *train("classifier", data, folder, *flags, "--epochs", 999)]
    ) as job:
        while job.poll() is None and not list(folder.glob("checkpoints/epoch-*.npz")):
            time.sleep(0.05)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    reached = int(max(folder.glob("checkpoints/epoch-*.npz")).stem[-4:])
    again = train("classifier", data, folder, *flags, "--epochs", reached + 2)
    printed = run(program, *again, capture_output=True).stderr
    assert f"after epoch {reached}" in printed
    assert printed.startswith("Running on 2 CPU devices")
    assert len(check_classifier(data, folder)["history"]["loss"]) == reached + 2
