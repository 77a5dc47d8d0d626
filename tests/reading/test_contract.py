"""What `batches()` and `load` both promise."""

import itertools
import shutil
from collections import Counter

import numpy as np
import pytest

from beam_pipeline import convert, open_dataset, storage, update
from beam_pipeline.errors import DataError
from beam_pipeline.reading import order
from beam_pipeline.reading.examples import Preparation
from beam_pipeline.reading.recipe import DRAWS
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.training import load
from beam_pipeline.training.data import read_errors, tensors
from tests.support import released
from tests.support.annotated import lay_out
from tests.support.images import psnr
from tests.support.places import InBucket, OnDisk
from tests.support.records import name_of, read_manifest, read_records
from tests.support.versions import jpeg

AUGMENT = "flip,turn,brightness,crop"
FIELDS = ["image", "label", "id"]


def with_numpy(folder, split, batch_size, image_size=None, fields=FIELDS, **options):
    opening = {
        name: options.pop(name) for name in ("transform", "fit", "channels") if name in options
    }
    records = open_dataset(folder, split, image_size, fields=fields, **opening)
    return records.batches(batch_size, **options)


def with_tensorflow(folder, split, batch_size, image_size=None, fields=FIELDS, **options):
    dataset = load(folder, split, batch_size, image_size, fields=fields, **options)

    def batches():
        with read_errors.explaining_read_errors():
            for batch in dataset.as_numpy_iterator():
                texts = batch.keys() & {"id", "captions"}
                yield batch | {n: np.vectorize(bytes.decode, [object])(batch[n]) for n in texts}

    return batches()


@pytest.fixture(params=[with_numpy, with_tensorflow], ids=["batches", "load"])
def reader(request):
    return request.param


def take(batches, count=None):
    taken = list(itertools.islice(batches, count))
    return {name: np.concatenate([batch[name] for batch in taken]) for name in taken[0]}


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], name)


def test_each_epoch_has_every_record_once(reader, folder, small_windows):
    ids = take(reader(folder, "train", 8, seed=3), 20)["id"].tolist()
    stored = [name_of(record) for record in read_records(folder, "train", "16x16")]
    epochs = [ids[start : start + 53] for start in (0, 53, 106)]
    assert all(sorted(epoch) == sorted(stored) for epoch in epochs)
    assert len({*map(tuple, epochs), tuple(stored)}) == 4
    assert take(reader(folder, "train", 8, seed=4), 20)["id"].tolist() != ids


@pytest.mark.parametrize("more", [{}, {"balance": True}], ids=str)
def test_a_run_resumes_exactly_on_any_number_of_hosts(reader, folder, small_windows, more):
    options = {"augment": AUGMENT, "seed": 1, **more}
    unbroken = take(itertools.islice(reader(folder, "train", 6, **options), 11, None), 9)
    for hosts in (1, 3):
        parts = [
            reader(folder, "train", 6 // hosts, host=host, hosts=hosts, start_step=11, **options)
            for host in range(hosts)
        ]
        in_turn = itertools.chain.from_iterable(zip(*parts, strict=True))
        assert_same(take(in_turn, 9 * hosts), unbroken)


def test_what_is_skipped_is_not_read(reader, folder, small_windows, tmp_path, monkeypatch):
    assert len(take(reader(folder, "train", 4, start_step=10**12), 1)["id"]) == 4
    # A copy, as a closed reader does not wait for the reads it has under way.
    copy = str(shutil.copytree(folder, tmp_path / "copy"))
    read, sizes = storage.read, []

    def logged(path, *more):
        data = read(path, *more)
        if path.startswith(copy) and path.endswith(".tfrecord"):
            sizes.append(len(data))
        return data

    monkeypatch.setattr(storage, "read", logged)
    assert len(take(reader(copy, "train", 4, training=False, start_step=12))["id"]) == 8
    assert 0 < sum(sizes) < 6 * 1500


def test_evaluation_gives_each_record_once(reader, folder):
    stored = [name_of(record) for record in read_records(folder, "validation", "16x16")]
    parts = [take(reader(folder, "val", 5, host=host, hosts=2)) for host in range(2)]
    assert [part["valid"].tolist() for part in parts] == [
        [True] * n + [False] * (10 - n) for n in (5, 6)
    ]
    assert [name for part in parts for name in part["id"][part["valid"]]] == stored
    assert set(parts[0]["label"][5:]) == {-1} and set(parts[0]["id"][5:]) == {""}
    short = list(reader(folder, "val", 4, pad=False))
    assert [len(batch["id"]) for batch in short] == [4, 4, 3] and "valid" not in short[0]
    assert take(reader(folder, "val", 4, pad=False, start_step=2))["id"].tolist() == stored[8:]
    assert not take(reader(folder, "val", 1, host=0, hosts=12))["valid"].any()


def test_classes_are_drawn_evenly(reader, folder):
    rows = take(reader(folder, "train", 53, balance=True), 9)
    assert Counter(rows["label"].tolist()) == {0: 159, 1: 159, 2: 159}
    assert set(Counter(rows["id"][rows["label"] == 0]).values()) == {3, 4}


def test_data_sets_mix_by_weight_and_join_their_classes_by_name(reader, folder, tmp_path):
    files = {f"{name}/{n}.jpg": jpeg(100 + n) for name in "cd" for n in range(3)}
    convert(lay_out(tmp_path / "in", files), tmp_path / "other", image_size=20, image_format="png")
    rows = take(reader({folder: 1, tmp_path / "other": 3}, "train", 59), 8)
    assert rows["image"].shape[1:] == (16, 16, 3)
    assert sum(name in files for name in rows["id"]) == 354
    assert ["abcd"[label] for label in rows["label"]] == [n.split("/")[-2] for n in rows["id"]]
    assert len(set(take(reader([folder, tmp_path / "other"], "train", 59), 1)["id"])) == 59


def test_classes_are_drawn_evenly_over_several_data_sets(reader, folder, tmp_path):
    files = {f"{name}/{n}.jpg": jpeg(100 + n) for name in "cd" for n in range(2)}
    other = tmp_path / "other"
    convert(lay_out(tmp_path / "in", files), other, image_size=16)
    rows = take(reader([folder, other], "train", 57, balance=True), 4)
    assert Counter(rows["label"].tolist()) == {0: 57, 1: 57, 2: 57, 3: 57}
    # Shares that the user gave take priority over balancing.
    rows = take(reader({folder: 3, other: 1}, "train", 57, balance=True), 8)
    assert sum(name in files for name in rows["id"]) == pytest.approx(114, abs=1)
    # With the class weights, each class weighs the same in what is drawn by those shares.
    weights = open_dataset({folder: 1, other: 1}).class_weights
    drawn = {0: 40 / 53, 1: 9 / 53, 2: 4 / 53 + 2 / 4, 3: 2 / 4}
    assert [drawn[n] * weights[n] for n in drawn] == pytest.approx([0.5] * 4, abs=1e-4)


def test_a_users_function(reader, folder):
    def darker(example):
        return {"image": example["image"] // 2, "id": example["id"], "twice": example["label"] * 2}

    plain, rows = take(reader(folder, "val", 4)), take(reader(folder, "val", 4, transform=darker))
    np.testing.assert_array_equal(rows["image"], plain["image"] // 2)
    assert rows["twice"].tolist() == [*(plain["label"][:11] * 2), 0]


def test_a_bucket_gives_the_same_in_a_few_requests(reader, folder, fake_gcs):
    InBucket(fake_gcs).restore("set", OnDisk(folder.parent, None).files("out"))
    rows = take(reader("gs://bucket/set", "train", 8, training=False))
    assert_same(rows, take(reader(folder, "train", 8, training=False)))
    assert sum(r.action == "read" and r.name.endswith(".tfrecord") for r in fake_gcs.requests) == 3


@pytest.mark.parametrize("name", ["1", "1-kaggle", "1-sizes", "1-masks", "1-features"])
def test_a_released_set_resumes(reader, name):
    folder = released.DATA_SETS / name
    unbroken = take(itertools.islice(reader(folder, "train", 2, fields=None), 3, None), 4)
    assert_same(take(reader(folder, "train", 2, fields=None, start_step=3), 4), unbroken)


def test_a_damaged_record_names_its_shard(reader, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    location = read_manifest(copy)["train/a/7.jpg"]["records"][0]
    data = bytearray((copy / location["shard"]).read_bytes())
    data[location["offset"] + 99] ^= 1
    (copy / location["shard"]).write_bytes(data)
    with pytest.raises(DataError, match=f"(?s){location['shard']} is damaged.*Restore it"):
        take(reader(copy, "train", 8), 7)


def in_graph(*arguments, **options):
    return with_tensorflow(*arguments, in_graph=True, **options)


@pytest.mark.parametrize("reader", [with_numpy, with_tensorflow, in_graph])
@pytest.mark.parametrize("change", [{"class_names": "c,b,a"}, {"num_shards": 2}], ids=str)
def test_two_versions_are_never_mixed(reader, folder, tmp_path, change):
    copy = shutil.copytree(folder, tmp_path / "copy")
    next(batches := reader(copy, "train", 8))
    update(copy, **change)
    with pytest.raises(DataError, match=r"(?s)was replaced while.*--output"):
        for batch in itertools.islice(batches, 10_000):
            assert ["abc"[label] for label in batch["label"]] == [n[6] for n in batch["id"]]


def test_both_give_the_same_rows(folder, small_windows):
    options = {"augment": "flip,flip_vertical,turn,brightness", "seed": 5, "start_step": 4}
    assert_same(*(take(r(folder, "train", 8, **options), 9) for r in (with_numpy, with_tensorflow)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"image_size": 40, "augment": AUGMENT, "channels": 1},
        {"image_size": "48x24", "fit": "crop", "augment": "flip,crop", "channels": 4},
    ],
    ids=str,
)
def test_numpy_and_the_graph_move_annotations_alike(real_coco, options):
    fields = (*open_dataset(real_coco)[0], "source_id", "source_size", "scale", "offset")
    fields = tuple(name for name in fields if name not in ("id", "captions"))
    batches = with_numpy(real_coco, "train", 12, fields=fields, training=False, **options)
    ours = {name: values for name, values in next(batches).items() if name in fields}

    source = RecordSource(real_coco, "train", options.get("image_size"))
    settings = [options.get(name) for name in ("channels", "fit", "augment")]
    [recipe] = Preparation(source, fields, *settings).recipes
    decode = tensors.TensorDecoder(recipe, fields)
    [stored] = source.sets
    payloads = [
        p for r in stored.ranges(np.arange(12)) for p in stored.payloads(r, stored.read(r)).values()
    ]
    rows = list(map(decode, payloads, order.draws(order.key_of(0), np.arange(12), DRAWS)))
    theirs = {name: np.stack([row[name] for row in rows]) for name in fields}
    assert {n: (v.dtype, v.shape) for n, v in ours.items()} == {
        n: (v.dtype, v.shape) for n, v in theirs.items()
    }
    assert psnr(ours.pop("image"), theirs.pop("image")) > (28 if options else 99)
    for name, values in ours.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, theirs[name], rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(values, theirs[name], name)
