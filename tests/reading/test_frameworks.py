"""The examples of docs/reading.md, with the real libraries."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from beam_pipeline import open_dataset
from beam_pipeline.training import load
from tests.support.manual import python_example

ROOT = Path(__file__).parents[2]
TORCH = ROOT / ".cache/torch/bin/python"


@pytest.mark.slow
@pytest.mark.skipif(
    not (ROOT / ".cache/torch/installed").exists(),
    reason="needs PyTorch: run scripts/install_tools.sh",
)
def test_pytorch_on_a_machine_that_only_reads(here, real_coco):
    checks = f"""
assert images.shape == (53, 3, 224, 224) and labels.bincount().tolist() == [40, 9, 4]
for start in ("fork", "spawn"):
    plain = beam_pipeline.open_dataset({str(real_coco)!r}, "validation")
    batches = list(DataLoader(plain, 16, num_workers=2, multiprocessing_context=start))
    assert [name for batch in batches for name in batch["id"]] == plain.ids
    assert sum(int((batch["box_labels"] >= 0).sum()) for batch in batches) == 382
import importlib.util
assert not any(map(importlib.util.find_spec, ["tensorflow", "apache_beam"]))"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [TORCH, "-c", python_example("reading.md", "PyTorch") + checks]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_grain_resumes_from_its_own_checkpoint(here):
    exec(python_example("reading.md", "Grain"), namespace := {})
    unbroken = [batch["id"].tolist() for batch in itertools.islice(namespace["dataset"], 4)]
    assert [next(namespace["resumed"])["id"].tolist() for _ in range(3)] == unbroken[1:]


@pytest.mark.slow
def test_grains_loader_with_worker_processes(folder):
    script = f"""
import beam_pipeline, grain
def loader():
    records = beam_pipeline.open_dataset({str(folder)!r})
    sampler = grain.samplers.IndexSampler(len(records), shuffle=True, seed=0, num_epochs=1)
    return iter(grain.DataLoader(data_source=records, sampler=sampler, worker_count=2))
from absl import flags; flags.FLAGS.mark_as_parsed()
first, second = loader(), loader()
seen = [next(first)["id"] for _ in range(20)]
second.set_state(first.get_state())
rest = [item["id"] for item in first]
assert rest == [item["id"] for item in second] and len(set(seen + rest)) == 53"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_jax(here):
    exec(python_example("reading.md", "JAX, or any loop"), namespace := {})
    assert namespace["images"].shape == (128, 16, 16, 3) and namespace["batches"].step == 1201


def test_python_exits_cleanly_with_batches_under_way(here):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", python_example("reading.md", "JAX, or any loop")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_keras_scores_an_evaluation_rightly_by_default(folder, caplog):
    import keras

    dense = keras.layers.Dense(
        3, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant([1, 0, 0])
    )
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten(), dense])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    data = load(folder, "validation", 8, as_supervised=True)
    loss, accuracy = model.evaluate(data, verbose=0)
    assert (loss, accuracy) == pytest.approx((np.log(np.e + 2) - 6 / 11, 6 / 11), abs=1e-5)
    assert "pad=False" not in caplog.text
    load(folder, "validation", 11, as_supervised=True, pad=True)
    assert "pad=False" not in caplog.text
    hosts = [load(folder, "validation", 4, as_supervised=True, host=n, hosts=2) for n in (0, 1)]
    assert [[float(sum(weights)) for *_, weights in host] for host in hosts] == [[4, 1], [4, 2]]
    assert "5 rows of this evaluation" in caplog.text
    train = load(folder, "train", 8, as_supervised=True)
    assert (train.classes, train.class_weights) == (
        ["a", "b", "c"],
        open_dataset(folder).class_weights,
    )
    model.fit(
        train, steps_per_epoch=train.steps_per_epoch, class_weight=train.class_weights, verbose=0
    )


def test_in_graph_reading_calls_no_python(folder):
    import tensorflow as tf

    dataset = load(folder, "train", 53, fields=["image", "id"], augment="flip", in_graph=True)
    assert b"PyFunc" not in dataset._as_serialized_graph().numpy()
    assert sorted(next(iter(dataset))["id"].numpy()) == sorted(
        map(str.encode, open_dataset(folder).ids)
    )
    shares = [load(folder, "val", 4, host=h, hosts=2, in_graph=True, fields=["id"]) for h in (0, 1)]
    ids = [
        n.decode() for s in shares for b in s for n in tf.boolean_mask(b["id"], b["valid"]).numpy()
    ]
    assert ids == open_dataset(folder, "val").ids
    with pytest.raises(ValueError, match="start_step"):
        load(folder, in_graph=True, start_step=1)


def test_many_iterators_of_one_load_do_not_disturb_each_other(folder):
    dataset = load(folder, "train", 2, fields=["id"], start_step=3)
    expected = [batch["id"].tolist() for batch in dataset.take(150).as_numpy_iterator()]
    iterators = []
    for number in range(6):
        iterators.append(dataset.as_numpy_iterator())
        for age, iterator in enumerate(reversed(iterators)):
            batch_ids = [next(iterator)["id"].tolist() for _ in range(25)]
            assert batch_ids == expected[25 * age : 25 * (age + 1)], number


def test_the_manuals_transform_resumes(here):
    exec(python_example("reading.md", "Your own transform"), namespace := {})
    unbroken = namespace["records"].batches(32, seed=1, hosts=2, host=1, start_step=1199)
    _, batch = itertools.islice(unbroken, 2)
    np.testing.assert_array_equal(batch["image"], namespace["batch"]["image"][32:])
