import collections
import json
import os
import subprocess
import sys
import threading
import uuid

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import beam_pipeline
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.training import load
from tests.support import records as read
from tests.support.handmade import record, tinted, write_set
from tests.support.images import draw_folders, psnr

LABELS = [0, 1, 2, 1, None, 0, 2, 2, 1, 0, 1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    splits = {"train": tinted("t", [0, 1, 2] * 4, offset=5), "test": tinted("v", LABELS, offset=5)}
    return write_set(tmp_path_factory.mktemp("set"), splits, cuts=[2, 9], label_offset=5)


def joined(dataset):
    batches = list(dataset.as_numpy_iterator())
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def ids(dataset):
    rows = joined(dataset)
    return [name.decode() for name in rows["id"][rows.get("valid", slice(None))]]


def test_evaluation_gives_each_record_once_and_masks_the_padding(data):
    dataset = load(data, "test", batch_size=4)
    shapes = {name: (s.shape.as_list(), s.dtype.name) for name, s in dataset.element_spec.items()}
    assert shapes == {
        "image": ([4, 16, 16, 3], "uint8"),
        "label": ([4], "int32"),
        "valid": ([4], "bool"),
    }
    assert (dataset.steps_per_epoch, dataset.count, len(dataset)) == (3, 11, 3)
    rows = joined(dataset)
    assert rows["valid"].tolist() == [True] * 11 + [False]
    assert rows["label"].tolist() == [0, 1, 2, 1, -1, 0, 2, 2, 1, 0, 1, -1]
    expected = [read.pixels(each) for each in read.read_records(data, "test")]
    np.testing.assert_array_equal(rows["image"][:11], expected)


def test_training_shuffles_each_pass_again_and_follows_the_seed(data):
    def order(seed):
        return ids(load(data, "train", 4, fields=["id"], seed=seed).take(6))

    first, everything = order(1), [f"t{number:03d}" for number in range(12)]
    assert sorted(first[:12]) == sorted(first[12:]) == everything
    assert everything != first[:12] != first[12:]
    assert order(1) == first != order(2)


@pytest.mark.parametrize("hosts", [2, 12])
def test_hosts_divide_the_records_whatever_the_shards(data, hosts):
    parts = [load(data, "test", 2, fields=["id"], host=n, hosts=hosts) for n in range(hosts)]
    assert [name for part in parts for name in ids(part)] == [f"v{n:03d}" for n in range(11)]
    steps = {2: 3, 12: 1}[hosts]
    assert {(part.steps_per_epoch, len(list(part))) for part in parts} == {(steps, steps)}


def test_each_new_iterator_has_a_new_order(data):
    dataset = load(data, "train", 12, fields=["id"]).take(1)
    assert ids(dataset) != ids(dataset)


def with_noise(example, random):
    return example | {"noise": random.random(2), "name": example["id"].upper()}


@pytest.mark.parametrize(
    ("split", "crop_fraction", "augment"),
    [("train", 1, "resized_crop,randaugment,erase,cutmix"), ("test", 0.75, "none")],
)
def test_a_transform_with_the_generator_resumes_the_very_batches_of_numpy(
    data, split, crop_fraction, augment
):
    options = {"fields": ["image", "label", "id"], "transform": with_noise}
    options["crop_fraction"] = crop_fraction
    dataset = load(data, split, 4, 12, augment=augment, start_step=1, **options)
    assert dataset.element_spec["noise"] == tf.TensorSpec([4, 2], tf.float64)
    expected = beam_pipeline.open_dataset(data, split, 12, **options).batches(4, augment=augment)
    next(expected)
    for batch in dataset.take(3).as_numpy_iterator():
        for name, values in next(expected).items():
            if values.dtype == object:
                values = np.array([text.encode() for text in values], object)
            np.testing.assert_array_equal(batch[name], values, name, strict=True)


def test_mixed_labels_are_shares_for_keras_also_from_worker_processes(data):
    def first(workers):
        dataset = load(
            data, "train", 12, as_supervised=True, augment="mixup:alpha=9", workers=workers
        )
        assert dataset.element_spec[1] == tf.TensorSpec([12, 3], tf.float32)
        return next(dataset.as_numpy_iterator())

    images, shares = first(workers=2)
    assert shares.sum(axis=0) == pytest.approx([4, 4, 4])
    assert shares.max(axis=1).min() < 0.9
    np.testing.assert_array_equal(images, first(workers=0)[0])


def test_a_transform_with_an_optional_argument_still_gets_tensors(data):
    def scaled(example, factor=2):
        assert tf.is_tensor(example["label"])
        return {"label": example["label"] * factor}

    assert joined(load(data, "test", 3, transform=scaled))["label"][:3].tolist() == [0, 2, 4]


def test_without_the_tuner_a_large_host_still_uses_every_core(data):
    cores, options = threading.Barrier(24, timeout=60), tf.data.Options()
    options.threading.private_threadpool_size = cores.parties

    def add_join(example):
        return example | {"arrival": tf.numpy_function(cores.wait, [], tf.int64)}

    twice = load([data, data], batch_size=24, training=False, transform=add_join, pad=False)
    assert twice.options().autotune.enabled is False
    assert sorted(joined(twice.with_options(options))["arrival"]) == list(range(24))


def test_more_hosts_than_shards_train_on_equal_separate_parts(data):
    parts = [load(data, "train", 3, fields=["id"], host=n, hosts=4).take(2) for n in range(4)]
    seen = collections.Counter(name for part in parts for name in ids(part))
    assert seen == {f"t{number:03d}": 2 for number in range(12)}


def test_supervised_batches_leave_unlabelled_images_out(data):
    training = load(data, "test", 5, training=True, as_supervised=True)
    assert (training.count, training.steps_per_epoch) == (10, 2)
    labels = np.concatenate([labels for _, labels in training.take(2)])
    assert sorted(labels) == [0, 0, 0, 1, 1, 1, 1, 2, 2, 2]
    evaluation = load(data, "test", 4, as_supervised=True)
    assert [labels.numpy().tolist() for _, labels in evaluation] == [
        [0, 1, 2, 1],
        [0, 2, 2, 1],
        [0, 1],
    ]
    padded = load(data, "test", 12, as_supervised=True, pad=True)
    _, labels, weights = next(padded.as_numpy_iterator())
    assert weights.tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 0]
    assert labels.min() == 0


def test_several_labels_become_a_vector(tmp_path):
    records = tinted("m", [[0, 2], [], [1]], offset=1)
    write_set(tmp_path, {"test": records}, multi_label=True, label_offset=1)
    labels = joined(load(tmp_path, "test", 4))["label"]
    assert labels.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_transparent_images_have_no_label_and_can_be_flattened(tmp_path):
    pixels = np.zeros((16, 16, 4))
    pixels[:8] = [10, 20, 30, 255]
    write_set(tmp_path, {"test": [record("a", pixels)]}, classes=(), channels=4)
    rows = joined(load(tmp_path, "test", 1))
    assert set(rows) == {"image", "valid"}
    np.testing.assert_array_equal(rows["image"][0], pixels)
    flat = joined(load(tmp_path, "test", 1, channels=3))["image"][0]
    assert flat[[0, 15], 0].tolist() == [[10, 20, 30], [255, 255, 255]]


def test_a_feature_set_gives_its_maps_and_captions(tmp_path):
    maps = np.arange(24, dtype="<f2").reshape(2, 2, 2, 3)
    records = [
        {"image/features": maps[0].tobytes(), "image/caption": ["a cat", "ein Käter"]},
        {"image/features": maps[1].tobytes()},
    ]
    described = {"backbone": "any", "shape": [2, 2, 3], "dtype": "float16"}
    write_set(tmp_path, {"test": records}, feature_map=described, max_captions=2)
    rows = joined(load(tmp_path, "test", 2))
    np.testing.assert_array_equal(rows["features"], maps, strict=True)
    assert rows["captions"].tolist() == [[b"a cat", "ein Käter".encode()], [b"", b""]]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return draw_folders(tmp_path_factory.mktemp("photos"), {"val/a": 2, "val/b": 3}, size=(96, 64))


def test_the_kaggle_layout_is_read_at_the_nearest_stored_size(photos, tmp_path):
    beam_pipeline.convert(photos, tmp_path, image_size="16,48,32", layout="kaggle")
    stored = read.read_records(tmp_path, size="32x32")
    rows = joined(load(tmp_path, "val", 5, 32, fields=["image", "label", "id"]))
    np.testing.assert_array_equal(rows["image"], [read.pixels(each, "image") for each in stored])
    assert rows["label"].tolist() == ["ab".index(name.decode()[4]) for name in rows["id"]]
    assert load(tmp_path, "val", 5).element_spec["image"].shape == (5, 16, 16, 3)
    smaller = joined(load(tmp_path, "val", 5, 24))["image"][0]
    expected = Image.fromarray(rows["image"][0]).resize((24, 24), Image.Resampling.BILINEAR)
    assert psnr(smaller, expected) > 35


def test_images_that_keep_their_size_are_cropped_to_the_one_asked_for(photos, tmp_path):
    beam_pipeline.convert(photos, tmp_path)
    with pytest.raises(UsageError, match="differ in size"):
        load(tmp_path, "validation")
    rows = joined(load(tmp_path, "validation", 5, (24, 32), fields=["image", "id"]))
    for name, image in zip(rows["id"], rows["image"], strict=True):
        middle = Image.open(photos / name.decode()).crop((24, 0, 72, 64))
        assert psnr(image, middle.resize((24, 32), Image.Resampling.BILINEAR)) > 35


def test_a_remote_folder_is_read_through_gfile():
    import tensorflow as tf

    folder = f"ram://{uuid.uuid4().hex}"
    write_set(folder, {"test": tinted("r", [2, 0, 1])}, cuts=[1])
    assert joined(load(folder, "test", 3))["label"].tolist() == [2, 0, 1]
    tf.io.gfile.remove(f"{folder}/test-1.tfrecord")
    with pytest.raises(DataError, match=r"test-1\.tfrecord is missing"):
        load(folder, "test")
    with pytest.raises(DataError, match=r"has no stats\.json"):
        load(f"{folder}/other", "test")


def test_a_short_shard_is_refused_before_anything_is_read(tmp_path):
    write_set(tmp_path, {"train": tinted("s", [0, 1, 2])})
    shard = tmp_path / "train-0.tfrecord"
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(DataError, match=r"train-0\.tfrecord has 100 bytes"):
        load(tmp_path, "train")


def test_a_shard_with_too_few_records_is_named(tmp_path):
    stats = read.read_stats(write_set(tmp_path, {"train": tinted("s", [0, 1, 2])}))
    stats["shards"][0]["count"] = stats["splits"]["train"]["count"] = 4
    (tmp_path / "stats.json").write_text(json.dumps(stats | {"counts": {"found": 4, "written": 4}}))
    with pytest.raises(DataError, match=r"train-0\.tfrecord is damaged: it has 3 records, not 4"):
        load(tmp_path, "train", 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "validation"}, "no split 'validation'.\nChoose from train, test"),
        ({"fields": ["boxes"]}, "no field 'boxes'.\nChoose from image, label, id"),
        ({"batch_size": 0}, "at least 1"),
        ({"image_size": "big"}, "image_size must be"),
        ({"augment": "blur"}, "no augmentation is called 'blur'"),
        ({"in_graph": True, "augment": "flip,erase"}, "With erase .*but flip, flip_vertical"),
        ({"in_graph": True, "crop_fraction": 0.9}, "With crop_fraction, this process must"),
        ({"in_graph": True, "transform": lambda row, random: row}, "takes the generator"),
        ({"augment": "mixup", "batch_size": 3}, "even"),
        ({"host": 2, "hosts": 2}, "host must be"),
        ({"hosts": 13}, "12 images for 13 hosts"),
    ],
)
def test_wrong_arguments_are_explained(data, arguments, message):
    with pytest.raises(beam_pipeline.ShardwrightError, match=message):
        load(data, **arguments)


@pytest.mark.slow
def test_the_reader_needs_neither_beam_nor_jax_and_exits_quietly(data):
    script = f"""
import sys
from beam_pipeline.training import load
assert not {{"apache_beam", "jax", "keras"}} & set(sys.modules)
sys.modules.update(apache_beam=None, jax=None)
import os; os.environ["KERAS_BACKEND"] = "tensorflow"
print(len(list(load({str(data)!r}, "test", 4))))
import time
unfinished = iter(load({str(data)!r}, transform=lambda row, _: time.sleep(0.005) or row))
next(unfinished)"""
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "1"}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (0, "3\n"), result.stderr
    assert "Traceback" not in result.stderr
