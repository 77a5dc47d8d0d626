"""One contract for every kind of shard: all commands work on it, and nothing is lost through it."""

import random
import shutil
import typing

import numpy as np
import pytest

import beam_pipeline
from beam_pipeline.dataset import containers, layout
from beam_pipeline.dataset.stats import ContainerName
from beam_pipeline.encoding import pixels
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.tools.peek import Peek, ReadBudget
from tests.support.containers import jpeg
from tests.support.images import draw_folders, write
from tests.support.kinds import SETS, make
from tests.support.records import published, read_records, read_stats

OTHERS = [name for name in typing.get_args(ContainerName) if name != "tfrecord"]
OPTIONS = {"image_size": 64, "num_shards": 3, "splits": "train:0.9,test:0.1"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    draw_folders(root / "in", {"cat": 90, "dog": 60})
    beam_pipeline.convert(root / "in", root / "tfrecord", **OPTIONS)
    return root


@pytest.fixture(scope="module", params=OTHERS)
def converted(request, root):
    beam_pipeline.convert(root / "in", root / request.param, container=request.param, **OPTIONS)
    return root / request.param


def same_items(first, second):
    ours, theirs = (beam_pipeline.open_dataset(folder, "train") for folder in (first, second))
    assert ours.ids == theirs.ids
    for name in random.Random(0).sample(ours.ids, 20):
        np.testing.assert_equal(ours[name], theirs[name])
    np.testing.assert_equal(*(next(iter(data.batches(64, seed=1))) for data in (ours, theirs)))


def test_every_container_has_a_suffix():
    assert list(layout.SUFFIXES) == ["tfrecord", *OTHERS]


@pytest.mark.slow
def test_every_command_works(converted, root, cli, tmp_path):
    assert cli("verify", converted, "--decode").stdout.startswith("OK: 150 records in 6 shards")
    assert "cat/0" in cli("inspect", converted).stdout
    assert "image/class/text" in cli("inspect", converted, "--id", "dog/007.jpg").stdout
    assert cli("report", converted, "--output", tmp_path / "page.html").returncode == 0
    assert (tmp_path / "page.html").read_text().count("data:image/") > 20
    assert beam_pipeline.diff(root / "tfrecord", converted).unchanged == 150
    assert read_stats(converted)["format_version"] == 3
    assert read_stats(root / "tfrecord")["format_version"] == 3
    stats = beam_pipeline.convert(root / "in", converted, container=converted.name, **OPTIONS)
    for name in beam_pipeline.open_dataset(converted, "train").ids[::20]:
        assert (
            Peek(str(converted), stats.shards_of("train", "64x64"), ReadBudget(10**7))
            .find(name, 0)
            .id
            == name
        )


def test_our_readers_give_the_same_items_as_from_tfrecords(converted, root, fake_bucket):
    from beam_pipeline.training import load

    same_items(converted, root / "tfrecord")
    same_items(fake_bucket.upload(converted, "set"), root / "tfrecord")
    batches = (
        next(load(folder, "test", 8).as_numpy_iterator())
        for folder in (converted, root / "tfrecord")
    )
    np.testing.assert_equal(*batches)
    with pytest.raises(UsageError, match=f"--container {converted.name}"):
        load(converted, in_graph=True)


@pytest.mark.slow
def test_a_model_trains_on_it(converted, cli, tmp_path):
    flags = ["--data", converted, "--model_dir", tmp_path, "--epochs", 1, "--image_size", 16]
    result = cli("train", "vae", *flags)
    assert result.returncode == 0, result.stderr


def test_any_range_of_its_serialized_records_can_be_read(converted):
    rng, shard = random.Random(0), read_stats(converted)["shards"][0]
    path, length = str(converted / shard["path"]), shard["frames"]
    whole = containers.read(path, 0, length)
    assert len(whole) == length
    for start, end in (sorted(rng.sample(range(length + 1), 2)) for _ in range(30)):
        assert containers.read(path, start, end) == whole[start:end]


@pytest.mark.slow
def test_its_bytes_do_not_depend_on_the_runner_or_on_a_failure(
    converted, root, tmp_path, monkeypatch
):
    flags = [
        "--direct_runner_bundle_repeat=1",
        "--direct_num_workers=2",
        "--direct_running_mode=multi_threading",
    ]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("beam_pipeline.writing.commit.publish", lambda *_: 1 / 0)
        beam_pipeline.convert(root / "in", tmp_path, container=converted.name, **OPTIONS)
    monkeypatch.setattr(pixels, "decode", None)
    beam_pipeline.convert(
        root / "in", tmp_path, container=converted.name, beam_args=flags, **OPTIONS
    )
    assert published(tmp_path) == published(converted)


@pytest.mark.parametrize("container", OTHERS)
def test_shards_are_balanced_with_records_of_all_sizes(container, tmp_path):
    rng = random.Random(0)
    for number in range(120):
        write(tmp_path / f"in/{number}.jpg", jpeg(number, (rng.choice([8, 8, 8, 60, 300]), 200)))
    stats = beam_pipeline.convert(
        tmp_path / "in", tmp_path / "out", container=container, num_shards=4
    )
    sizes, largest = (
        [shard.bytes for shard in stats.shards],
        max(p.stat().st_size for p in (tmp_path / "in").iterdir()),
    )
    # ArrayRecord pads its files to blocks.
    leeway = 2**16 if container == "array_record" else largest + 3000
    assert max(abs(size - np.mean(sizes)) for size in sizes) <= leeway


@pytest.mark.slow
@pytest.mark.parametrize("append", [False, True])
def test_an_update_desorted_codes_what_is_new(converted, root, tmp_path, cli, monkeypatch, append):
    source = shutil.copytree(root / "in", tmp_path / "in")
    write(source / "cat/new.jpg", jpeg(999))
    decoded, decode = [], pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda *given: decoded.append(1) or decode(*given))
    stats = beam_pipeline.update(converted, tmp_path / "new", input=source, append=append)
    assert (stats.container, stats.changes.added, len(decoded)) == (converted.name, 1, 1)
    old = {shard["crc32c"] for shard in read_stats(converted)["shards"]}
    assert (old < {shard.crc32c for shard in stats.shards}) == append
    assert cli("verify", tmp_path / "new").returncode == 0


@pytest.mark.slow
def test_an_update_changes_the_container_in_place(converted, root, tmp_path, cli, monkeypatch):
    folder = shutil.copytree(converted, tmp_path / "set")
    monkeypatch.setattr(pixels, "decode", None)
    beam_pipeline.update(folder, container="tfrecord", append=True)
    assert read_records(folder) == read_records(root / "tfrecord")
    assert published(folder).keys() == published(root / "tfrecord").keys()


@pytest.mark.slow
def test_damage_is_found_and_never_copied(converted, root, tmp_path, cli):
    folder = shutil.copytree(converted, tmp_path / "set")
    shard = folder / read_stats(converted)["shards"][0]["path"]
    data = bytearray(shard.read_bytes())
    data[data.index(b"\xff\xda") + 40] ^= 1
    shard.write_bytes(data)
    assert f"{shard.name}: its checksum is" in cli("verify", folder).stderr
    with pytest.raises(DataError, match=f"{shard.name} is damaged"):
        beam_pipeline.convert(folder, tmp_path / "copy")
    result = cli("update", folder, "--output", tmp_path / "new", "--container", "tfrecord")
    assert shard.name in result.stderr + result.stdout
    assert result.returncode or read_records(tmp_path / "new") == read_records(root / "tfrecord")


def test_random_damage_to_a_shard_is_read_or_named(converted, tmp_path):
    rng, shard = random.Random(0), read_stats(converted)["shards"][-1]
    whole, container = (converted / shard["path"]).read_bytes(), containers.named(converted.name)
    nonzero_offsets, refused = [n for n, byte in enumerate(whole) if byte], 0
    for attempt in range(200):
        data = bytearray(whole)
        # The damage goes to the end and to the start of the file in turn.
        candidates = nonzero_offsets[-600:] if attempt % 2 else nonzero_offsets[:150]
        data[rng.choice(candidates)] = rng.randrange(256)
        path = str(write(tmp_path / f"{attempt}{layout.SUFFIXES[converted.name]}", data))
        try:
            with containers.open_records(path, shard["frames"]) as stream:
                list(container.framing.payloads(stream))
        except (DataError, containers.FramingError):
            refused += 1
    assert refused > 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(SETS.keys() - {"kaggle"}))
def test_through_every_container_and_back_nothing_changes(kind, tmp_path, monkeypatch, cli):
    folder = first = make(tmp_path, kind)
    monkeypatch.setattr(pixels, "decode", None)
    for container in [*random.Random(kind).sample(OTHERS, len(OTHERS)), "tfrecord"]:
        beam_pipeline.convert(folder, folder := tmp_path / container, container=container)
        assert cli("verify", folder).returncode == 0
    assert read_records(folder) == read_records(first)
    assert read_stats(folder)["splits"] == read_stats(first)["splits"]


@pytest.mark.parametrize("flags", [{"index": True}, {"layout": "kaggle", "image_size": 8}])
def test_options_for_tfrecords_are_refused_with_another_container(flags):
    with pytest.raises(UsageError, match=r"TFRecords|--container tfrecord"):
        beam_pipeline.Config(input="in", output="out", container="parquet", **flags)
