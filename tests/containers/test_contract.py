"""What every kind of container must do. A new one needs a writer here."""

import gzip
import random
import subprocess
import sys

import pytest

import beam_pipeline
from beam_pipeline.errors import DataError
from beam_pipeline.sources.containers.archives.contents import ARCHIVES
from beam_pipeline.sources.containers.records.files import RECORDS
from tests.support import containers
from tests.support.containers import jpeg, packed
from tests.support.images import write
from tests.support.records import by_name, read_records, shard_bytes

IMAGES = {f"{'cat' if n % 2 else 'dog'}/{n}.jpg": jpeg(n) for n in range(12)}


def rows(files):
    return [{"image": data, "id": name, "label": name[:3]} for name, data in files.items()]


WRITERS = {
    "zip": lambda path, files: write(path, packed(files, "zip")),
    "tar": lambda path, files: write(path, packed(files, "tar")),
    "tfrecord": lambda path, files: containers.write_tfrecord(path, rows(files)),
    "array_record": lambda path, files: containers.write_array_record(path, rows(files)),
    "parquet": lambda path, files: containers.write_parquet(path, rows(files), row_group_size=5),
}
each_kind = pytest.mark.parametrize("kind", WRITERS)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    root = tmp_path_factory.mktemp("loose")
    for name, data in IMAGES.items():
        write(root / "in" / name, data)
    beam_pipeline.convert(root / "in", root / "out", image_size=16)
    return shard_bytes(root / "out")


def test_every_kind_has_a_writer():
    assert WRITERS.keys() == ARCHIVES.keys() | RECORDS.keys()


@each_kind
@pytest.mark.parametrize("where", ["nameless", "gzipped", "in a zip in a bucket"])
def test_a_container_gives_the_same_shards_as_loose_files(
    kind, where, expected, tmp_path, fake_bucket
):
    source = WRITERS[kind](tmp_path / "download", IMAGES)
    if where == "gzipped":
        source.write_bytes(gzip.compress(source.read_bytes()))
    elif where != "nameless":
        fake_bucket.put("in/all.zip", packed({f"set.{kind}": source.read_bytes()}))
        source = f"{fake_bucket.url}/in"
    beam_pipeline.convert(source, tmp_path / "out", image_size=16)
    assert shard_bytes(tmp_path / "out") == expected
    assert not (tmp_path / "out/_work").exists()


@pytest.mark.slow
@each_kind
def test_an_update_from_a_new_container_desorted_codes_what_is_new(kind, tmp_path, monkeypatch):
    from beam_pipeline.encoding import pixels

    source = WRITERS[kind](tmp_path / f"set.{kind}", IMAGES)
    beam_pipeline.convert(source, tmp_path / "out", image_size=16)
    newer = {"cat/new.jpg": jpeg(99)} | dict(list(IMAGES.items())[1:])
    WRITERS[kind](source, newer)
    decoded, decode = [], pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda *given: decoded.append(given[0]) or decode(*given))
    changes = beam_pipeline.update(tmp_path / "out").changes
    assert (changes.added, changes.removed, changes.unchanged, decoded) == (1, 1, 11, [jpeg(99)])
    assert by_name(read_records(tmp_path / "out")).keys() == newer.keys()


@each_kind
def test_a_cut_one_is_an_error_that_names_it(kind, tmp_path, read):
    source = WRITERS[kind](tmp_path / f"set.{kind}", IMAGES)
    data = source.read_bytes().rstrip(b"\0")
    for length in (len(data) // 2, len(data) // 3, 1024, 100):
        source.write_bytes(data[:length])
        with pytest.raises(DataError, match=f"Cannot read .*set.{kind}: "):
            read(source)


@pytest.mark.parametrize("kind", [*WRITERS, "tar.gz"])
def test_random_damage_gives_samples_or_a_clear_error(kind, tmp_path, read):
    few, rng = {name: IMAGES[name][:40] for name in list(IMAGES)[:4]}, random.Random(kind)
    source = WRITERS[kind.partition(".")[0]](tmp_path / f"set.{kind}", few)
    whole = source.read_bytes()
    whole = gzip.compress(whole) if kind == "tar.gz" else whole
    telling, outcomes = [n for n, byte in enumerate(whole) if byte], set()
    for _ in range(150):
        data = bytearray(whole)
        for offset in rng.sample(telling, rng.choice([1, 1, 4])):
            data[offset] = rng.choice([0, 255, data[offset] ^ 1 << rng.randrange(8)])
        source.write_bytes(data)
        try:
            outcomes.add(len(read(source)[0]))
        except DataError as error:
            assert source.name in error.message and "\n" in error.message
            outcomes.add("refused")
    assert outcomes == {4, "refused"} or kind in ("zip", "parquet"), "none is lost in silence"
    assert "refused" in outcomes


@pytest.mark.slow
def test_no_container_imports_tensorflow(tmp_path):
    inputs = [str(WRITERS[kind](tmp_path / f"{kind}.{kind}", IMAGES)) for kind in WRITERS]
    code = f"""
import sys, beam_pipeline
assert beam_pipeline.convert({inputs}, {str(tmp_path / "out")!r}).counts.written == 60
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
