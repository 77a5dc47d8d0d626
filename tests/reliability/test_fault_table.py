"""Rows of the fault table in docs/reliability.md that no feature's own tests cover."""

import random
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from pyarrow import parquet

from beam_pipeline import convert, open_dataset, update
from beam_pipeline.dataset import manifest_files
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.errors import ChangedError, DataError, OutputError, StorageError
from beam_pipeline.writing import commit, staging
from tests.support.containers import files_of, jpeg, pack, packed
from tests.support.disks import bytes_in, small_disk
from tests.support.images import write
from tests.support.places import InBucket
from tests.support.records import by_name, published, read_records, shard_bytes

MANIFEST = "manifest/manifest-train-00000.parquet"


@pytest.fixture
def out(noise, tmp_path):
    return shutil.copytree(noise / "out", tmp_path / "out")


def test_a_changed_bit_of_the_manifest_is_noticed(out):
    whole, rng, path = (out / MANIFEST).read_bytes(), random.Random(0), out / MANIFEST
    stats = read_stats(str(out))

    def read():
        return next(manifest_files.read_manifest(str(out), stats, files=[MANIFEST]))

    rows = read()
    outcomes = []
    for _ in range(200):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            write(path, data)
            outcomes.append(read().equals(rows))
        except DataError as error:
            assert f"{path} is damaged" in error.message
    # Parquet has no checksum for its headers, where about one flip in 2,000 passes.
    assert outcomes.count(False) < 4 and len(outcomes) < 100


def test_a_changed_bit_of_the_manifest_never_changes_an_id_in_a_reader(out):
    whole, ids = (out / MANIFEST).read_bytes(), open_dataset(out, "train").ids
    column = parquet.ParquetFile(out / MANIFEST).metadata.row_group(0).column(0)
    refused = 0
    for back in range(1, 60):
        data = bytearray(whole)
        data[column.data_page_offset + column.total_compressed_size - back] ^= 1
        write(out / MANIFEST, data)
        try:
            assert open_dataset(out, "train").ids == ids
        except DataError:
            refused += 1
    assert refused


def test_an_update_refuses_a_damaged_manifest_and_makes_a_missing_one_again(noise, out):
    # Parquet itself would not notice.
    write(out / MANIFEST, (out / MANIFEST).read_bytes().replace(b"parquet-cpp", b"parquet-CPP"))
    with pytest.raises(DataError, match=f"(?s){MANIFEST} is damaged.*delete it"):
        update(out)
    (out / MANIFEST).unlink()
    with pytest.raises(DataError, match=f"{MANIFEST} is .*missing"):
        open_dataset(out, "train")["0/0.jpg"]
    update(out)
    assert shard_bytes(out) == shard_bytes(noise / "out")
    assert open_dataset(out, "train")["0/0.jpg"]["id"] == "0/0.jpg"


@pytest.mark.slow
def test_of_two_updates_in_place_one_wins(noise, out, tmp_path, monkeypatch):
    source, begin = shutil.copytree(noise / "in", tmp_path / "in"), commit.begin

    def after_the_rival(*arguments):
        monkeypatch.setattr(commit, "begin", begin)
        write(source / "0/second.jpg", jpeg(2))
        update(out, input=source)
        return begin(*arguments)

    write(source / "0/first.jpg", jpeg(1))
    monkeypatch.setattr(commit, "begin", after_the_rival)
    with pytest.raises(OutputError, match="Another run"):
        update(out, input=source)
    assert by_name(read_records(out)).keys() == files_of(source).keys()


@pytest.mark.slow
def test_a_base_that_is_replaced_under_an_update(noise, out, tmp_path, monkeypatch):
    stage = staging.stage_shard

    def after_an_overwrite(*arguments, **named):
        monkeypatch.setattr(staging, "stage_shard", stage)
        convert(noise / "in", out, num_shards=6, seed=1, overwrite=True)
        return stage(*arguments, **named)

    monkeypatch.setattr(staging, "stage_shard", after_an_overwrite)
    with pytest.raises(ChangedError, match=f"{out}/train-"):
        update(out, tmp_path / "new", workers=1)
    assert published(tmp_path / "new") == {}


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_that_is_replaced_after_the_listing(tmp_path, monkeypatch, kind):
    source, begin = pack(tmp_path / f"set.{kind}", {"a.jpg": jpeg(1)}), commit.begin

    def replacing(*arguments):
        pack(source, {"a.jpg": jpeg(2)})
        return begin(*arguments)

    monkeypatch.setattr(commit, "begin", replacing)
    with pytest.raises(ChangedError, match=f"set.{kind} changed"):
        convert(source, tmp_path / "out", max_rejected="100%")


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_an_outage_within_an_archive_is_neither_damage_nor_a_reject(fake_gcs, tmp_path, kind):
    bucket, address = InBucket(fake_gcs), f"gs://bucket/set.{kind}"
    bucket.put(f"set.{kind}", packed({f"{n}.jpg": jpeg(n) for n in range(2)}, kind))
    convert(address, tmp_path / "calm")
    reads = sum(request.action == "read" for request in fake_gcs.requests)
    for allowed in {1, reads - 1}:
        answers = iter([None] * allowed)
        fake_gcs.fault = lambda r, left=answers: next(left, 403) if r.action == "read" else None
        with pytest.raises(StorageError, match=f"Cannot read {address}"):
            convert(address, tmp_path / "out", max_rejected="100%")


@pytest.mark.slow
def test_a_disk_that_fills_while_a_stream_is_unpacked(noise, tmp_path, cut_short):
    source = shutil.make_archive(tmp_path / "set", "gztar", noise / "in")
    size = bytes_in(noise / "out")
    with small_disk(tmp_path / "disk", 3.1 * size) as root:
        ballast = write(root / "ballast", bytes(round(2.5 * size)))
        with pytest.raises(StorageError, match=r"(?s)_work/unpacked/.*No space.*Free some"):
            convert(source, root / "out", num_shards=6)
        # As a kill would have left it.
        ballast.rename(root / f"out/_work/unpacked/.{'0' * 32}.tmp")
        cut_short(source, root / "out", num_shards=6)
        convert(source, root / "out", num_shards=6)
        assert shard_bytes(root / "out") == shard_bytes(noise / "out")


def test_a_temporary_folder_too_small_for_an_array_record_shard(noise, tmp_path, monkeypatch):
    with small_disk(tmp_path / "disk", 10**6) as root:
        monkeypatch.setattr(tempfile, "tempdir", str(root))
        with pytest.raises(StorageError, match=f"(?s)a shard in {root}.*No space.*TMPDIR"):
            convert(noise / "in", tmp_path / "out", container="array_record")


@pytest.mark.parametrize("container", ["array_record", "webdataset", "parquet"])
def test_a_disk_that_fills_within_a_shard(noise, tmp_path, monkeypatch, container):
    size, stage, staged = bytes_in(noise / "out"), staging.stage_shard, []
    with small_disk(tmp_path / "disk", 3 * size) as root:

        def at_first_on_a_full_disk(*arguments, **named):
            ballast = write(root / "ballast", bytes(shutil.disk_usage(root).free - size // 2))
            with pytest.raises(StorageError, match=r"(?s)staged/.*No space.*Free some space"):
                stage(*arguments, **named)
            ballast.unlink()
            staged.extend(root.glob("out/_work/1/staged/*"))
            return stage(*arguments, **named)

        monkeypatch.setattr(staging, "stage_shard", at_first_on_a_full_disk)
        convert(noise / "in", root / "out", container=container, workers=1)
        assert not staged and len(open_dataset(root / "out", "train")) == 128


def test_each_row_names_a_test_that_exists():
    tests = Path(__file__).parents[1]
    page = (tests.parent / "docs/reliability.md").read_text()
    cited = re.findall(r"`(\w+/test_\w+\.py)`: ((?:`\w+`(?:, )?)+)", page)
    assert len(cited) > 25
    for file, phrases in cited:
        for phrase in set(re.findall(r"\w+", phrases)) - {"s3"}:
            assert re.search(rf"def test_\w*{phrase}", (tests / file).read_text()), (file, phrase)
