"""`--layout tfds` is found and read by TFDS as trainers call it, and by all of our own code."""

import random
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from beam_pipeline import convert, open_dataset, update
from beam_pipeline.dataset import example
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.record import Record
from beam_pipeline.training import load
from tests.support.annotated import images, lay_out
from tests.support.images import draw_folders
from tests.support.kinds import make
from tests.support.records import read_records, read_stats, shard_bytes

pytestmark = pytest.mark.usefixtures("offline_tfds")


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    """Returns a data directory of TFDS with the set `pets`, whose test split has no labels."""
    root = tmp_path_factory.mktemp("pets")
    draw_folders(root / "in", {"train/cat": 5, "train/dog": 4, "val/dog": 2, "test": 1})
    convert(root / "in", root / "pets/2.1.0", layout="tfds", num_shards=2)
    return root


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """Returns a folder with one annotated input in two layouts, as `standard` and `tfds`."""
    root = tmp_path_factory.mktemp("people")
    for layout in ("standard", "tfds"):
        make(root, "keypoints", layout, layout=layout)
    return root


def test_tfds_finds_the_set_by_name_and_gives_pairs(pets):
    splits, info = tfds.load("pets", data_dir=pets, as_supervised=True, with_info=True)
    assert (info.full_name, info.features["label"].names) == ("pets/2.1.0", ["cat", "dog"])
    labels = {name: sorted(int(label) for _, label in pairs) for name, pairs in splits.items()}
    assert labels == {"train": [0] * 5 + [1] * 4, "validation": [1, 1], "test": [-1]}


def test_the_calls_of_flax_and_big_vision(pets):
    builder = tfds.builder("pets", data_dir=pets)
    assert builder.info.splits["train"].num_examples == 9
    labels = {}
    for split in tfds.even_splits("train[0:9]", 2):
        examples = builder.as_dataset(
            split=split,
            decoders={"image": tfds.decode.SkipDecoding()},
            read_config=tfds.ReadConfig(add_tfds_id=True),
        )
        for one in examples:
            crop = tf.io.decode_and_crop_jpeg(one["image"], [0, 0, 8, 8], channels=3)
            assert (crop.shape, one["label"].shape) == ((8, 8, 3), ())
            labels[one["file_name"].numpy().decode()] = int(one["label"])
    sources = (path.relative_to(pets / "in") for path in pets.glob("in/train/*/*"))
    assert labels == {str(path): int(path.parent.name == "dog") for path in sources}


def test_a_copy_as_array_record_keeps_the_layout_and_is_a_data_source(pets):
    convert(pets / "pets/2.1.0", pets / "for_grain/1.0.0", container="array_record")
    source = tfds.data_source("for_grain", data_dir=pets, split="validation")
    assert [(one["label"], one["image"].ndim) for one in source] == [(1, 3), (1, 3)]


@pytest.mark.slow
def test_the_features_are_those_of_the_sets_in_tfds(pets, people, tmp_path):
    for name, folder in (("imagenet2012", pets / "pets/2.1.0"), ("coco_captions", people / "tfds")):
        theirs = tfds.builder_cls(name)(data_dir=tmp_path).info.features
        ours = tfds.builder_from_directory(folder).info.features
        for key, feature in theirs.items():
            pairs = [(feature, ours[key])]
            if isinstance(feature, tfds.features.Sequence):
                pairs = [
                    (item, ours[key].feature[child]) for child, item in feature.feature.items()
                ]
            for wanted, found in pairs:
                assert (type(found), found.np_dtype) == (type(wanted), wanted.np_dtype)
                assert key == "image" or found.shape == wanted.shape


def test_stats_list_the_keys_that_the_records_have(pets, people):
    records = read_records(pets / "pets/2.1.0")
    features = read_stats(pets / "pets/2.1.0")["features"]
    assert {key for record in records for key in record} == set(features)
    for key, feature in features.items():
        assert sum(key in record for record in records) == feature["records"]
    assert {"objects/bbox", "captions/text"} < set(read_stats(people / "tfds")["features"])


@pytest.mark.slow
def test_our_readers_give_the_same_batches_as_from_the_standard_layout(people):
    fields = ["image", "boxes", "box_labels", "is_crowd", "difficult", "keypoints", "captions"]

    def first_batches(folder):
        in_graph = load(folder, "train", batch_size=2, fields=fields, training=False, in_graph=True)
        records = open_dataset(folder, "train", fields=fields)
        return next(iter(records.batches(2, training=False))), next(in_graph.as_numpy_iterator())

    batches = first_batches(people / "tfds")
    assert batches[0]["is_crowd"].any()
    np.testing.assert_equal(batches, first_batches(people / "standard"))


@pytest.mark.slow
def test_either_layout_converts_to_the_other(people, tmp_path):
    convert(people / "standard", tmp_path / "out", layout="tfds")
    assert shard_bytes(tmp_path / "out") == shard_bytes(people / "tfds")
    update(tmp_path / "out", layout="standard")
    assert shard_bytes(tmp_path / "out") == shard_bytes(people / "standard")
    assert not list(tmp_path.glob("out/objects*"))


@pytest.mark.slow
def test_the_shards_can_be_read_without_their_stats(people, tmp_path):
    for shard in people.glob("tfds/*.tfrecord"):
        shutil.copy(shard, tmp_path)
    convert(tmp_path, tmp_path / "out", include="keypoints,captions")
    [record] = (one for one in read_records(tmp_path / "out") if "image/caption" in one)
    assert record["image/object/class/text"] == [b"per: son"]
    assert record["image/object/keypoint/visibility"] == [2, 0]


def test_columns_have_their_own_names_unless_those_are_taken(tmp_path):
    table = "file,age,label,note\na.jpg,1.5,x,\nb.jpg,2,y,old\n"
    source = lay_out(tmp_path / "in", images("a.jpg", "b.jpg") | {"t.csv": table})
    out = tmp_path / "out"
    convert(source / "t.csv", out, layout="tfds", target_column="age", keep_columns="label,note")
    builder = tfds.builder_from_directory(out)
    pairs = builder.as_dataset(split="train", as_supervised=True)
    assert sorted(float(age) for _, age in pairs) == [1.5, 2]
    rows = tfds.as_numpy(builder.as_dataset(split="train"))
    columns = sorted((row["image/column/label"], row["note"].tolist()) for row in rows)
    assert columns == [(b"x", []), (b"y", [b"old"])]
    assert [one["target"] for one in open_dataset(out, where="note = 'old'")] == [2]


def test_a_record_with_any_columns_survives_the_translation():
    generator = random.Random(0)
    names = ["id", "class", "label", "image", "file_name", "objects", "objects/id", "a/b", "é", "x"]
    for _ in range(200):
        features = {"image/encoded": b"jpeg", "image/filename": "a.jpg", "image/source_id": "3"}
        if generator.random() < 0.5:
            features["image/class/label"] = generator.choice([0, [], [1, 2]])
        for name in generator.sample(names, generator.randrange(5)):
            features[f"image/column/{name}"] = generator.choice([-1, 0.5, "text"])
        payload = example.serialize(LAYOUTS["tfds"].to_stored(features, {}))
        assert Record(example.parse(payload)).features == example.parse(example.serialize(features))


def test_other_containers_are_refused(cli, tmp_path):
    result = cli("convert", tmp_path, tmp_path / "out", "--layout=tfds", "--container=parquet")
    assert result.returncode == 2
    assert "--container tfrecord or array_record" in result.stderr
