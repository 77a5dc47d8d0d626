"""`to_jax` and `to_torch` give the same rows as numpy batches, and keep `step` right."""

import doctest
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from beam_pipeline import convert, open_dataset
from beam_pipeline.errors import UsageError
from beam_pipeline.reading.batches import Batches
from tests.support.images import draw_folders
from tests.support.manual import python_example

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


def test_rows_are_divided_among_the_devices_and_none_is_lost(folder):
    records = open_dataset(folder)
    expected = records.batches(16, augment="flip", start_step=5)
    batches = records.batches(16, augment="flip", start_step=5)
    on_devices = batches.to_jax()
    for step in range(6, 12):
        if step == 8:
            on_devices = batches.to_jax()
        if step == 10:
            assert next(batches)["id"].tolist() == next(expected)["id"].tolist()
            continue
        batch, wanted = next(on_devices), next(expected)
        assert (batches.step, on_devices.step, list(batch)) == (step, step, ["image", "label"])
        assert on_devices.text["id"].tolist() == wanted["id"].tolist()
        for name, array in batch.items():
            shards = sorted(array.addressable_shards, key=lambda shard: shard.device.id)
            np.testing.assert_array_equal([each.data for each in shards], np.split(wanted[name], 8))


def test_a_sharding_of_your_own(folder):
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "space"))
    batches = open_dataset(folder, "validation").batches(6)
    batch = next(batches.to_jax(NamedSharding(mesh, PartitionSpec("data", "space", None, None))))
    shapes = {name: array.addressable_shards[0].data.shape for name, array in batch.items()}
    assert shapes == {"image": (3, 4, 16, 3), "label": (3,), "valid": (3,)}
    [last] = batches.to_jax(SingleDeviceSharding(jax.devices()[3]))
    assert (last["image"].devices(), int(last["valid"].sum())) == ({jax.devices()[3]}, 5)
    assert batches.step == 2


def test_what_jax_cannot_hold_is_refused(folder):
    records = open_dataset(folder)
    with pytest.raises(UsageError, match="multiple of 8"):
        records.batches(12).to_jax()
    with pytest.raises(UsageError, match=r"(?s)host 1 of 2.*jax.distributed.initialize"):
        records.batches(8, host=1, hosts=2).to_jax()
    with pytest.raises(UsageError, match="sharding must be"):
        records.batches(8).to_jax("gpu")
    short = open_dataset(folder, "validation").batches(8, pad=False)
    with pytest.raises(UsageError, match=r"(?s)3 rows.*pad=True"):
        list(short.to_jax())
    assert short.step == 1
    large = open_dataset(folder, transform=lambda item: {"hash": np.int64(2**40)})
    with pytest.raises(UsageError, match=r"'hash'.*int32"):
        next(large.batches(8).to_jax())


def test_the_jax_example(here):
    exec(python_example("feeding.md", "JAX"), namespace := {})
    assert (namespace["batch"]["image"].shape, namespace["batches"].step) == ((64, 224, 224, 3), 3)


def test_the_examples_in_the_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_folders("photos", {"cats": 10, "dogs": 5})
    convert("photos", "records", image_size=32, splits="train:0.8,validation:0.2")
    results = [doctest.DocTestRunner().run(each) for each in doctest.DocTestFinder().find(Batches)]
    assert sum(result.failed for result in results) == 0 < len(results)


IN_EACH_PROCESS = """
import sys, jax, numpy as np, beam_pipeline
from jax.experimental import multihost_utils
host = int(sys.argv[2])
jax.distributed.initialize("127.0.0.1:7777", 2, host, cluster_detection_method="deactivate")
records = beam_pipeline.open_dataset(sys.argv[1])
expected = records.batches(8, augment="flip")
batches = records.batches(4, augment="flip", host=host, hosts=2, workers=1).to_jax()
for _ in range(3):
    whole = multihost_utils.process_allgather(next(batches)["image"], tiled=True)
    np.testing.assert_array_equal(whole, next(expected)["image"])
try:
    records.batches(4).to_jax()
except beam_pipeline.ShardwrightError as error:
    assert "host=jax.process_index()" in error.message
    print("ok")
"""


@pytest.mark.slow
def test_two_jax_processes_make_the_batch_of_one(folder):
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    if subprocess.run([*alone, "ip link set lo up"]).returncode:
        pytest.skip("needs a network namespace")
    both = 'ip link set lo up; "$@" 0 & "$@" 1 && wait $!'
    command = [*alone, both, "sh", "timeout", "120", sys.executable, "-c", IN_EACH_PROCESS, folder]
    environment = ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split().count("ok")) == (0, 2), done.stderr


@pytest.mark.slow
@pytest.mark.skipif(
    not (ROOT / ".cache/torch/installed").exists(),
    reason="needs PyTorch: run scripts/install_tools.sh",
)
def test_pytorch(here):
    checks = """
assert images.shape == (64, 3, 224, 224) and batches.step == 3
records = beam_pipeline.open_dataset("records")
batches = records.batches(4, workers=1)
on_device = batches.to_torch("cpu")
kept = [next(on_device) for _ in range(30)]
assert batches.step == 30 and list(kept[0]) == ["image", "label"]
for batch, wanted in zip(kept, records.batches(4, workers=0)):
    assert batch["image"].dtype == torch.uint8 and batch["label"].dtype == torch.int64
    assert all((batch[name].numpy() == wanted[name]).all() for name in batch)
assert on_device.text["id"].tolist() == wanted["id"].tolist()
assert next(batches.to_torch("meta"))["image"].is_meta"""
    command = [
        ROOT / ".cache/torch/bin/python",
        "-c",
        python_example("feeding.md", "PyTorch") + checks,
    ]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
