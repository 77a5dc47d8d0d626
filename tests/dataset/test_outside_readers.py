"""Other people's readers open what is written."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from google.protobuf import descriptor_pb2, text_format

from beam_pipeline import convert
from beam_pipeline.dataset import example, side_files
from tests.support.images import draw_folders
from tests.support.records import name_of, read_records, read_shard

LABELLED = {"train/cat": 12, "train/ëel 猫": 8, "valid/cat": 3, "valid/ëel 猫": 2}

pytestmark = pytest.mark.usefixtures("offline_tfds")


@pytest.fixture(scope="module")
def standard(tmp_path_factory):
    root = tmp_path_factory.mktemp("standard")
    source = draw_folders(root / "in", LABELLED)
    return root / "out", convert(
        source, root / "out", image_size="32,48x40", num_shards=3, index=True
    )


def test_tfds(standard):
    builder = tfds.builder_from_directory(standard[0] / "48x40")
    assert builder.info.features["image/class/label"].names == ["cat", "ëel 猫"]
    lengths = {name: split.num_examples for name, split in builder.info.splits.items()}
    assert lengths == {"train": 20, "validation": 5}
    half = list(builder.as_dataset(split="train[:50%]").as_numpy_iterator())
    expected = read_records(standard[0], "train", "48x40")[:10]
    assert {row["image/filename"].decode() for row in half} == set(map(name_of, expected))
    images, labels = next(iter(builder.as_dataset("validation", as_supervised=True, batch_size=5)))
    assert (images.shape, sorted(labels.numpy())) == ((5, 40, 48, 3), [0, 0, 0, 1, 1])


def test_tfds_with_an_offset_own_sizes_and_unlabelled_images(tmp_path):
    convert(draw_folders(tmp_path / "in", LABELLED | {"test": 2}), tmp_path / "out", label_offset=1)
    builder = tfds.builder_from_directory(tmp_path / "out")
    names = builder.info.features["image/class/label"].names
    for split, count in {"validation": 5, "test": 2}.items():
        rows = list(builder.as_dataset(split).as_numpy_iterator())
        assert [row["image/encoded"].shape for row in rows] == [(48, 64, 3)] * count
        for row in rows:
            folders = row["image/filename"].decode().split("/")[1:-1]
            assert [names[label] for label in row["image/class/label"]] == folders


def test_model_garden_classification_decoder(standard):
    from official.vision.dataloaders.classification_input import Decoder

    paths = sorted(map(str, standard[0].glob("32x32/train*")))
    rows = list(tf.data.TFRecordDataset(paths).map(Decoder().decode))
    assert sorted(int(row["image/class/label"]) for row in rows) == [0] * 12 + [1] * 8
    assert {tuple(tf.io.decode_jpeg(row["image/encoded"]).shape) for row in rows} == {(32, 32, 3)}


def test_the_tfrecord_package_reads_through_the_index(standard):
    folder, stats = standard
    shard = stats.shards_of("train", "32x32")[1]
    # In a process of its own: its protobuf definitions clash with TensorFlow's.
    script = """
import json, sys, tfrecord
halves = (tfrecord.tfrecord_loader(*sys.argv[1:], shard=(n, 2)) for n in range(2))
print(json.dumps([[row["image/filename"].decode() for row in half] for half in halves]))"""
    paths = folder / shard.path, folder / shard.index
    first, second = json.loads(subprocess.check_output([sys.executable, "-c", script, *paths]))
    assert first and second
    assert first + second == [name_of(record) for record in read_shard(paths[0])]


def test_a_flower_competition_notebook(tmp_path):
    source = draw_folders(tmp_path / "in", LABELLED | {"test": 4})
    convert(source, tmp_path / "out", image_size="24,32", layout="kaggle", num_shards=2)
    for side in (24, 32):
        for folder, count in {"train": 20, "val": 5, "test": 4}.items():
            paths = tf.io.gfile.glob(
                f"{tmp_path}/out/tfrecords-jpeg-{side}x{side}/{folder}/*.tfrec"
            )
            assert sum(int(re.search(r"-([0-9]*)\.", path).group(1)) for path in paths) == count
            second = {"id": tf.string} if folder == "test" else {"class": tf.int64}
            schema = {
                k: tf.io.FixedLenFeature([], t) for k, t in ({"image": tf.string} | second).items()
            }
            rows = [tf.io.parse_single_example(r, schema) for r in tf.data.TFRecordDataset(paths)]
            images = [
                tf.reshape(tf.image.decode_jpeg(r["image"], 3), [side, side, 3]) for r in rows
            ]
            assert len(images) == count
    assert {key for record in read_records(tmp_path / "out", "test") for key in record} == {
        "image",
        "id",
    }


def test_examples_are_tensorflows_own():
    features = {"b": b"\xff", "t": ["é", "x"], "i": [-1, 2**40], "f": 0.5, "none": []}
    theirs = tf.train.Example()
    theirs.features.feature["b"].bytes_list.value.append(b"\xff")
    theirs.features.feature["t"].bytes_list.value.extend(["é".encode(), b"x"])
    theirs.features.feature["i"].int64_list.value.extend([-1, 2**40])
    theirs.features.feature["f"].float_list.value.append(0.5)
    assert example.serialize(features) == theirs.SerializeToString(deterministic=True)


def test_any_name_survives_the_label_map():
    rng = np.random.default_rng(0)
    for _ in range(200):
        name = "".join(rng.choice(list("a1 \"'\\\n\r\t}{#é猫"), 6))
        item = side_files.label_map([name], [1]).decode()
        # Any message with a `name` serves to run protobuf's own text parser.
        body = item.removeprefix("item {\n  id: 1\n").removesuffix("}\n")
        assert text_format.Parse(body, descriptor_pb2.DescriptorProto()).name == name
