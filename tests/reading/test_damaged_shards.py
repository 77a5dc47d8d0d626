"""A flipped bit gives an error that names the shard, or changes nothing, in every container."""

import pickle
import random
import shutil
import tarfile

import numpy as np
import pytest
import tensorflow as tf

import beam_pipeline
from beam_pipeline import open_dataset, storage
from beam_pipeline.dataset import published
from beam_pipeline.errors import DataError, ShardwrightError
from beam_pipeline.tools.peek import Peek, ReadBudget
from beam_pipeline.training import load
from tests.support import released
from tests.support.images import draw_folders
from tests.support.records import read_records, read_stats

CONTAINERS = ["tfrecord", "array_record", "webdataset", "parquet"]
# These have no checksums in their records.
OLDER = ["2-array_record", "2-webdataset"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    draw_folders(root / "in", {"cat": 4, "dog": 4})
    for container in CONTAINERS:
        beam_pipeline.convert(root / "in", root / container, container=container, image_size=24)
    for name in OLDER:
        shutil.copytree(released.DATA_SETS / name, root / name)
    return root


@pytest.fixture
def copy(name, originals, tmp_path):
    return shutil.copytree(originals / name, tmp_path / name)


def first_shard(folder):
    return folder / read_stats(folder)["shards"][0]["path"]


def flip(shard, whole, at, bit=0):
    data = bytearray(whole)
    data[at] ^= 1 << bit
    shard.write_bytes(data)


def damage_an_image(folder):
    """Changes the first shard's last image so that it still decodes. Returns the shard."""
    shard = first_shard(folder)
    whole = shard.read_bytes()
    flip(shard, whole, whole.rindex(b"\xff\xdb\x00\x43") + 9)
    return shard


def by_number(folder):
    records = open_dataset(folder)
    return [records[number] for number in range(len(records))]


def in_batches(folder):
    return list(open_dataset(folder).batches(4, training=False, threads=1))


def as_a_stream(folder):
    return list(published.read_records(folder, published.read_stats(folder).shards[0]))


def by_peeking(folder):
    peek = Peek(folder, published.read_stats(folder).shards, ReadBudget(10**7))
    return [record.features for record in peek.first(8)]


@pytest.mark.parametrize("name", CONTAINERS + OLDER)
@pytest.mark.slow
def test_a_flipped_bit_is_named_or_changes_nothing(copy):
    readers = [by_number, in_batches, as_a_stream, by_peeking]
    expected = {reader: reader(str(copy)) for reader in readers}
    shard = first_shard(copy)
    whole, rng, refused = shard.read_bytes(), random.Random(0), 0
    # Most of a small tar or ArrayRecord is padding. Their indexes, and Parquet's, come last.
    offsets = [at for at, byte in enumerate(whole) if byte]
    for turn in range(120):
        flip(shard, whole, rng.choice(offsets[-4000:] if turn % 3 else offsets), rng.randrange(8))
        reader = readers[turn % len(readers)]
        try:
            np.testing.assert_equal(reader(str(copy)), expected[reader])
        except DataError as error:
            assert f"{shard.name} is damaged" in str(error)
            refused += 1
    assert refused > 60


@pytest.mark.parametrize("name", ["parquet"])
def test_a_parquet_footer_that_still_parses(copy):
    shard = first_shard(copy)
    whole = shard.read_bytes()
    # Another name for a column; and "required" for "optional", on which pyarrow can abort.
    name = whole.index(b"\x25\x02\x18\x09source_id") + 4
    for at, bit in [(name, 0), (name - 3, 1), (whole.rindex(b"jpeg "), 0)]:
        flip(shard, whole, at, bit)
        with pytest.raises(DataError, match=f"{shard.name} is damaged"):
            as_a_stream(str(copy))


@pytest.mark.parametrize("name", ["webdataset"])
def test_a_zeroed_header_is_not_the_end_of_a_tar(copy):
    shard = first_shard(copy)
    with tarfile.open(shard) as tar:
        start = [member.offset for member in tar if member.name.endswith(".jpg")][3]
    whole = shard.read_bytes()
    shard.write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
    with pytest.raises(DataError, match=f"{shard.name} is damaged"):
        as_a_stream(str(copy))


@pytest.mark.parametrize("name", CONTAINERS + OLDER)
def test_every_command_names_the_shard(copy, cli, tmp_path):
    last = open_dataset(copy).ids[-1]
    shard = damage_an_image(copy)
    commands = [
        ["verify", copy],
        ["inspect", copy, "--id", last],
        ["report", copy, "--output", tmp_path / "page.html"],
        ["extract", copy, "--output", tmp_path / "files"],
    ]
    for command in commands:
        done = cli(*command)
        assert done.returncode == 1 and shard.name in done.stderr, (command, done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTAINERS)
def test_damage_is_not_copied_to_another_data_set(copy, originals, tmp_path):
    shard = damage_an_image(copy)
    with pytest.raises(DataError, match=f"{shard.name} is damaged"):
        beam_pipeline.convert(copy, tmp_path / "converted", container=copy.name)
    try:
        beam_pipeline.update(copy, tmp_path / "updated", input=originals / "in")
    except DataError as error:
        assert f"{shard.name} is damaged" in str(error)
    else:
        np.testing.assert_equal(by_number(tmp_path / "updated"), by_number(originals / copy.name))


@pytest.mark.parametrize("name", OLDER)
def test_an_older_shard_that_changes_after_it_was_opened(copy):
    records = open_dataset(copy)
    assert records[-1]["id"]
    shard = damage_an_image(copy)
    with pytest.raises(DataError, match=f"{shard.name} is damaged"):
        records[-1]


@pytest.mark.parametrize("name", CONTAINERS + OLDER)
def test_only_older_shards_are_read_whole_and_only_once(copy, monkeypatch):
    checksum, summed = storage.checksum, []
    monkeypatch.setattr(storage, "checksum", lambda path: summed.append(path) or checksum(path))
    records = open_dataset(copy)
    for opened in (records, pickle.loads(pickle.dumps(records))):
        assert len(list(opened)) == len(records)
        next(opened.batches(2))
    assert summed == ([str(first_shard(copy))] if copy.name in OLDER else [])


@pytest.mark.parametrize("name", ["array_record", "webdataset", *OLDER])
def test_in_a_bucket_and_through_the_cache(copy, fake_bucket, tmp_path):
    shard = damage_an_image(copy)
    address = fake_bucket.upload(copy, "set")
    for _ in range(2):
        with pytest.raises(DataError, match=f"{shard.name} is damaged"):
            list(open_dataset(address).batches(4, training=False, cache=tmp_path / "cache"))


@pytest.mark.parametrize("name", OLDER)
def test_a_copy_of_an_older_data_set_has_checksums(copy, tmp_path, monkeypatch):
    new = tmp_path / "new"
    beam_pipeline.convert(copy, new, container=copy.name.removeprefix("2-"))
    assert as_a_stream(str(new)) == as_a_stream(str(copy))
    shard = damage_an_image(new)
    monkeypatch.setattr(storage, "checksum", None)
    with pytest.raises(DataError, match=f"{shard.name} is damaged"):
        by_number(new)


@pytest.mark.parametrize("name", ["array_record"])
def test_tensorflow_parses_a_record_with_its_checksum(copy, originals):
    from array_record.python.array_record_module import ArrayRecordReader

    records = ArrayRecordReader(str(first_shard(copy))).read_all()
    parsed = tf.io.parse_example(records, {"image/encoded": tf.io.FixedLenFeature([], tf.string)})
    expected = [record["image/encoded"][0] for record in read_records(originals / "tfrecord")]
    assert parsed["image/encoded"].numpy().tolist() == expected


@pytest.mark.parametrize("name", ["tfrecord"])
def test_an_iterator_raises_its_error_again(copy):
    shard = damage_an_image(copy)
    iterators = [
        iter(open_dataset(copy)),
        open_dataset(copy).batches(2),
        load(copy, batch_size=2).as_numpy_iterator(),
    ]
    for iterator in iterators:
        with pytest.raises((DataError, tf.errors.OpError), match=f"{shard.name} is damaged"):
            for _ in range(9):
                next(iterator)
        for _ in range(6):
            with pytest.raises((DataError, tf.errors.OpError), match=f"{shard.name} is damaged"):
                next(iterator)


def test_interrupted_batches_do_not_just_end(originals):
    def interrupt(item):
        raise KeyboardInterrupt

    batches = open_dataset(originals / "tfrecord", transform=interrupt).batches(2)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.raises(ShardwrightError, match=r"(?s)interrupted.*start_step"):
        next(batches)
