import multiprocessing
import operator
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from beam_pipeline import ShardwrightError, convert, open_dataset, update
from beam_pipeline.errors import DataError
from tests.support import released
from tests.support.images import draw_folders
from tests.support.places import InBucket, OnDisk
from tests.support.records import name_of, pixels, read_records, read_stats


@pytest.mark.parametrize("size", ["16x16", "24x24"])
def test_items_are_the_records(folder, size):
    records = open_dataset(folder, ["val", "train"], size)
    stored = read_records(folder, "validation", size) + read_records(folder, "train", size)
    assert (len(records), records.classes) == (64, ["a", "b", "c"])
    assert records.ids == list(map(name_of, stored))
    for item, record in zip(records, stored, strict=True):
        assert item.keys() == {"image", "label", "id"} and type(item["id"]) is str
        assert (item["id"], [item["label"]]) == (name_of(record), record["image/class/label"])
        np.testing.assert_array_equal(item["image"], pixels(record))
    assert records[np.int64(-1)]["id"] == records[63]["id"] == records.ids[63]
    assert records["train/b/3.jpg"]["id"] == "train/b/3.jpg" and "train/b/3.jpg" in records
    assert list(records.class_weights.values()) == list(
        read_stats(folder)["class_weights"].values()
    )
    with pytest.raises(IndexError):
        records[64]
    with pytest.raises(KeyError, match="no image 'absent'"):
        records["absent"]


@pytest.mark.parametrize("name", ["1", "1-kaggle", "1-sizes", "1-masks", "1-features"])
def test_a_released_set_on_disk_and_in_a_bucket(name, fake_gcs):
    InBucket(fake_gcs).restore("old", OnDisk(released.DATA_SETS, None).files(name))
    last = read_records(released.DATA_SETS / name, "train")[-1]
    image = last.get("image/filename", last.get("id"))[0].decode()
    for location in (released.DATA_SETS / name, "gs://bucket/old"):
        assert open_dataset(location)[image]["id"] == open_dataset(location)[-1]["id"] == image


def test_images_keep_their_own_sizes_until_a_batch_needs_one(tmp_path):
    draw_folders(tmp_path / "in/a", {"": 2}, size=(30, 20))
    convert(draw_folders(tmp_path / "in", {"b": 2}), tmp_path / "out", folds=2)
    records = open_dataset(tmp_path / "out", "fold0,fold1")
    assert {item["image"].shape for item in records} == {(20, 30, 3), (48, 64, 3)}
    with pytest.raises(ShardwrightError, match="differ in size"):
        records.batches(2)
    assert next(open_dataset(tmp_path / "out", "fold0", 8).batches(3))["image"].shape == (
        3,
        8,
        8,
        3,
    )


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("how", ["fork", "spawn", "threads"])
def test_workers_share_it(folder, how):
    records = open_dataset(folder, transform=operator.itemgetter("id"))
    assert len(pickle.dumps(records)) < 500
    pool = ThreadPoolExecutor(8) if how == "threads" else multiprocessing.get_context(how).Pool(2)
    with pool:
        assert list(pool.map(records.__getitem__, range(53))) == records.ids


def test_a_pickle_is_of_one_version(folder, tmp_path):
    records = open_dataset(copy := shutil.copytree(folder, tmp_path / "copy"))
    pickled = pickle.dumps(records)
    for shard in copy.glob("*/*.tfrecord"):
        shard.touch()
    assert records[0]["id"] == pickle.loads(pickled)[0]["id"]
    update(copy, class_names="c,b,a")
    for use in (
        lambda: records[0],
        lambda: pickle.loads(pickled),
        lambda: records["train/a/0.jpg"],
    ):
        with pytest.raises(DataError, match="was replaced while"):
            use()


def test_it_imports_neither_tensorflow_nor_beam(folder):
    script = f"""
import sys, beam_pipeline
view = beam_pipeline.open_dataset({str(folder)!r}, "train[:90%]", where="len(labels) > 0")
next(view.batches(4, augment="crop", balance=True))
print({{"tensorflow", "apache_beam", "jax", "pandas"}} & set(sys.modules))"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "set()\n", result.stderr


def test_a_cache_spares_the_bucket_and_keeps_to_its_size(folder, fake_gcs, tmp_path, monkeypatch):
    monkeypatch.setattr("beam_pipeline.reading.cache._PAGE_BYTES", 4000)
    for name in ("set", "other"):
        InBucket(fake_gcs).restore(name, OnDisk(folder.parent, None).files("out"))
    expected = next(open_dataset(folder).batches(53, training=False))["image"]
    whole = sum(path.stat().st_size for path in folder.glob("16x16/train*"))

    def downloaded(name, **options):
        records = open_dataset(f"gs://bucket/{name}")
        fake_gcs.bytes_read.clear()
        [batch] = records.batches(53, training=False, cache=tmp_path, **options)
        np.testing.assert_array_equal(batch["image"], expected)
        return fake_gcs.bytes_read.total()

    assert [downloaded("set"), downloaded("set")] == [whole, 0]
    (page := min(tmp_path.iterdir())).write_bytes(b"?" + page.read_bytes()[1:])
    assert 0 < downloaded("set") <= 4000
    (tmp_path / "mine.txt").write_text("stays")
    assert downloaded("other", cache_size=20_000) == whole
    assert whole - 20_000 < downloaded("other", cache_size=20_000) < whole - 15_000
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 20_005
    assert (tmp_path / "mine.txt").exists()


def test_batches_count_their_steps(folder):
    batches = open_dataset(folder).batches(8, start_step=5, hosts=2)
    next(batches)
    assert (batches.step, batches.steps_per_epoch, batches.count) == (6, 4, 53)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_step": -1}, "at least 0"),
        ({"augment": "blur"}, "no augmentation is called"),
        ({"balance": True, "training": False}, "balance is for training"),
        ({"cache": "c", "cache_size": "big"}, "cache_size cannot be"),
    ],
)
def test_wrong_arguments_are_explained_at_once(folder, options, message):
    with pytest.raises(ShardwrightError, match=message):
        open_dataset(folder).batches(4, **options)
