"""Each container is opened by its own ecosystem's readers, with no code of ours."""

import io
import json

import datasets
import grain
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
import webdataset
from PIL import Image

from beam_pipeline import convert, update
from tests.support.annotated import images, lay_out
from tests.support.kinds import SETS, make
from tests.support.records import by_name, read_records, read_stats

KINDS = sorted(SETS.keys() - {"kaggle"})


@pytest.fixture(scope="module", params=KINDS)
def root(request, tmp_path_factory):
    """Returns a folder with one kind of input, and its TFRecords under `old/` for comparison."""
    folder = tmp_path_factory.mktemp("set") / request.param
    make(folder, request.param)
    return folder


def written(root, container):
    """Converts to a container, and returns its folder, last size and expected records by split."""
    folder, stats = make(root, root.name, container, container=container), read_stats(root / "old")
    size = list(stats["sizes"])[-1]
    expected = {split: read_records(root / "old", split, size) for split in stats["splits"]}
    return folder, size if len(stats["sizes"]) > 1 else "", expected


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.mark.slow
def test_array_record(root, offline_tfds):
    folder, size, expected = written(root, "array_record")
    builder = tfds.builder_from_directory(folder / size)
    for split, records in expected.items():
        source = grain.sources.ArrayRecordDataSource(
            list(map(str, sorted((folder / size).glob(f"{split}-*"))))
        )
        last = tf.train.Example.FromString(source[len(source) - 1]).features.feature
        assert (len(source), last["image/encoded"].bytes_list.value) == (
            len(records),
            records[-1]["image/encoded"],
        )
        for row, record in zip(builder.as_data_source(split), records, strict=True):
            assert row["image/filename"] == record["image/filename"][0]
            assert (row["image/encoded"] == decoded(record["image/encoded"][0])).all()
            assert np.ravel(row.get("image/class/label", [])).tolist() == record.get(
                "image/class/label", []
            )


def check_tfds_example(example, record, info):
    """Checks what TFDS read from `--layout tfds` against the standard record of that image."""

    def listed(values):
        return np.ravel(values).tolist()

    assert [example["file_name"]] == [example["image/filename"]] == record["image/filename"]
    assert example["image/id"] == int(record["image/source_id"][0])
    # TensorFlow's fast decoder differs from Pillow's at sharp edges.
    image = decoded(record["image/encoded"][0])
    assert np.abs(example["image"].astype(int) - image).mean() < 3
    if "label" in info.features:
        assert listed(example["label"]) == record.get("image/class/label", [-1])
        names = [info.features["label"].int2str(n) for n in listed(example["label"]) if n >= 0]
        assert [name.encode() for name in names] == record.get("image/class/text", [])
    texts = example["captions"]["text"] if "captions" in example else []
    assert listed(texts) == record.get("image/caption", [])
    for key, values in record.items():
        if key.startswith("image/column/"):
            assert listed(example[key.removeprefix("image/column/")]) == values
    for mask in record.get("image/segmentation/class/encoded", ()):
        assert (example["segmentation_mask"][..., 0] == decoded(mask)).all()
    if "objects" in example:
        objects = example["objects"]
        stored = {key.removeprefix("image/object/"): values for key, values in record.items()}
        names = map(info.features["objects"]["label"].int2str, objects["label"])
        assert [name.encode() for name in names] == stored.get("class/text", [])
        for column, corner in enumerate(("ymin", "xmin", "ymax", "xmax")):
            assert listed(objects["bbox"])[column::4] == stored.get(f"bbox/{corner}", [])
        assert listed(objects["area"]) == pytest.approx(stored.get("area", []), abs=0.5)
        assert listed(objects["is_crowd"]) == stored.get("is_crowd", [])
        assert listed(objects["is_difficult"]) == stored.get("difficult", [])
        for index, mask in enumerate(stored.get("mask", ())):
            assert (objects["mask"][index][..., 0] == decoded(mask)).all()
        if "keypoint/x" in stored:
            for column, part in enumerate(("y", "x", "visibility")):
                assert listed(objects["keypoints"])[column::3] == stored[f"keypoint/{part}"]


@pytest.mark.slow
@pytest.mark.parametrize("container", ["tfrecord", "array_record"])
def test_the_tfds_layout(root, container, cli, offline_tfds):
    folder = make(root, root.name, f"tfds-{container}", layout="tfds", container=container)
    stats = read_stats(root / "old")
    assert read_stats(folder)["version"] == stats["version"]
    assert cli("verify", folder).returncode == 0
    # The top folder stands for the first size.
    builder = tfds.builder_from_directory(folder)
    for split in stats["splits"]:
        if container == "tfrecord":
            examples = tfds.as_numpy(builder.as_dataset(split=split))
        else:
            examples = builder.as_data_source(split)
        records = read_records(root / "old", split, next(iter(stats["sizes"])))
        for example, record in zip(examples, records, strict=True):
            check_tfds_example(example, record, builder.info)


def check_row(row, record, types):
    """Checks a row that Hugging Face read against the record, apart from its images."""
    assert row["id"].encode() == record["image/filename"][0]
    if labels := row.get("label") is not None:
        kind, labels = types["label"], np.ravel(row["label"]).tolist()
        labels = getattr(kind, "feature", kind).int2str(labels)
    assert [name.encode() for name in labels or ()] == record.get("image/class/text", [])
    assert [text.encode() for text in row.get("captions") or ()] == record.get("image/caption", [])
    if "objects" in row:
        names = types["objects"]["category"].feature.int2str(row["objects"]["category"])
        assert [name.encode() for name in names] == record.get("image/object/class/text", [])
        rights = [(x + w) / row["width"] for x, _, w, _ in row["objects"]["bbox"]]
        assert rights == pytest.approx(record.get("image/object/bbox/xmax", []))


def test_parquet(root, tmp_path):
    folder, size, expected = written(root, "parquet")
    loaded = datasets.load_dataset(str(folder), size or None, cache_dir=tmp_path)
    assert list(loaded) == list(expected)
    for split, records in expected.items():
        assert isinstance(loaded[split].features["image"], datasets.Image)
        for row, record in zip(loaded[split], records, strict=True):
            check_row(row, record, loaded[split].features)
            if "captions" in row:
                assert row["text"].encode() == record.get("image/caption", [b""])[0]
            row_images = [
                row["image"],
                *row.get("objects", {}).get("mask", ()),
                row.get("class_mask"),
            ]
            keys = "image/encoded", "image/object/mask", "image/segmentation/class/encoded"
            wanted = [decoded(data) for key in keys for data in record.get(key, ())]
            np.testing.assert_equal(list(map(np.asarray, filter(None, row_images))), wanted)
    first = next((folder / size).glob("train-*"))
    alone = datasets.Dataset.from_parquet(str(first), cache_dir=str(tmp_path))
    assert alone.features == loaded["train"].features


def test_webdataset(root, tmp_path):
    folder, size, expected = written(root, "webdataset")
    loaded = datasets.load_dataset(str(folder), size or None, cache_dir=tmp_path)
    extension = "png" if root.name == "sprites" else "jpg"
    for split, records in expected.items():
        # timm finds the shards and their lengths in this way.
        info = json.loads((folder / size / "_info.json").read_text())["splits"][split]
        paths = [str(folder / size / name) for name in info["filenames"]]
        lengths = [len(list(webdataset.WebDataset(path, shardshuffle=False))) for path in paths]
        assert (info["name"], info["num_samples"]) == (split, len(records))
        assert info["shard_lengths"] == lengths
        rows = list(webdataset.WebDataset(paths, shardshuffle=False).decode("pil"))
        assert [row["json"]["id"] for row in rows] == list(by_name(records))
        for row, theirs, record in zip(rows, loaded[split], records, strict=True):
            check_row(theirs["json"], record, loaded[split].features["json"])
            assert (np.asarray(theirs[extension]) == decoded(record["image/encoded"][0])).all()
            assert row[extension].size == (record["image/width"][0], record["image/height"][0])
            assert row.get("txt", "").encode() == record.get("image/caption", [b""])[0]
            if root.name in ("sizes", "sprites"):
                assert [row["cls"]] == [theirs["cls"]] == record.get("image/class/label", [-1])


def test_every_webdataset_record_has_a_text_once_one_image_has_a_caption(tmp_path):
    source, out = lay_out(tmp_path / "in", images("a.jpg", "b.jpg")), tmp_path / "out"
    lay_out(source, {"t.csv": "file,caption,label\na.jpg,,cat\nb.jpg,,cat\n"})
    convert(source / "t.csv", out, container="webdataset")
    lay_out(source, {"t.csv": "file,caption,label\na.jpg,A cat.,cat\nb.jpg,,cat\n"})
    update(out)
    shards = webdataset.WebDataset(list(map(str, out.glob("*.tar"))), shardshuffle=False)
    assert sorted(text for _, text in shards.to_tuple("jpg", "txt")) == [b"", b"A cat."]
