"""A data set's version changes when its contents do, and only then."""

import random
import shutil

import pyarrow as pa
import pytest

from beam_pipeline import convert, update
from beam_pipeline.dataset import manifest, version
from beam_pipeline.dataset.published import read_stats
from tests.support import golden, released
from tests.support.annotated import lay_out


def derived(folder):
    return version.compute_version(str(folder), read_stats(str(folder)))


def of_release(name):
    folder = str(released.DATA_SETS / name)
    return version.of_records(folder, read_stats(folder))


@pytest.mark.parametrize(
    ("pinned", "names"),
    [
        ("6faa85d98ba7", ["2", "2-array_record", "2-webdataset", "3"]),
        ("0dbce07ec2c4", ["1-updated", "1-appended", "2-appended"]),
        ("9dd743be4c19", ["1-original", "1-copied"]),
        ("553f02ab7032", ["2-objects", "2-captions"]),
        ("80af818a36fd", ["1-features"]),
        ("ecb9ea490552", ["1"]),
    ],
)
def test_the_same_records_have_one_lasting_version_in_any_format_and_container(pinned, names):
    assert {of_release(name) for name in names} == {pinned}


ROW = {
    "status": "written",
    "id": "a.jpg",
    "split": "train",
    "labels": ["cat"],
    "picture_checksums": "8x8:00000001",
    "stored_annotations_digest": "1",
}


@pytest.mark.parametrize("seed", range(5))
def test_the_sum_does_not_depend_on_order_or_division(seed):
    rng = random.Random(seed)
    rows = [ROW | {"id": f"{number}\udcff.jpg"} for number in range(40)]
    whole = version.hash_sum(manifest.from_dicts(rows))
    rng.shuffle(rows)
    cut = rng.randrange(len(rows))
    pieces = [manifest.from_dicts(rows[:cut]), manifest.from_dicts(rows[cut:])]
    assert sum(map(version.hash_sum, pieces)) % 2**64 == whole
    assert version.hash_sum(pa.concat_tables(pieces)) == whole


@pytest.mark.parametrize(
    ("column", "other"),
    [
        ("split", "test"),
        ("labels", ["dog"]),
        ("picture_checksums", "8x8:00000002"),
        ("stored_annotations_digest", None),
    ],
)
def test_two_images_that_swap_a_value_give_another_sum(column, other):
    second = ROW | {"id": "b.jpg"}
    before = manifest.from_dicts([ROW, second | {column: other}])
    after = manifest.from_dicts([ROW | {column: other}, second])
    assert version.hash_sum(before) != version.hash_sum(after)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1-sizes", "2-objects", "2-appended"])
def test_a_copy_of_a_released_data_set_stores_its_version(name, tmp_path):
    stats = convert(released.DATA_SETS / name, tmp_path / "copy")
    assert stats.version == derived(tmp_path / "copy") == of_release(name)


@pytest.mark.slow
def test_only_contents_change_the_version(tmp_path):
    source = lay_out(tmp_path / "in", golden.INPUTS["folders"])
    options = {"image_size": 8, "splits": "train:0.5,test:0.5", "max_rejected": 1}
    first = convert(source, tmp_path / "first", **options).version
    assert first == derived(tmp_path / "first")

    moved = shutil.copytree(source, tmp_path / "moved")
    (moved / "dog/bad.jpg").unlink()
    same = {"input": moved, "num_shards": 3, "container": "webdataset", "seed": 5, "workers": 1}
    assert update(tmp_path / "first", **same).version == first

    (moved / "cat/3.ppm").write_bytes(golden.picture("another cat"))
    edited = update(tmp_path / "first").version
    renumbered = update(tmp_path / "first", class_names="dog,cat,émeu").version
    assert len({first, edited, renumbered}) == 3
