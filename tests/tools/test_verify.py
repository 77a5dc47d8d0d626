import json
import shutil

import pytest
from pyarrow import parquet

from beam_pipeline import convert
from tests.support import released
from tests.support.images import draw_folders
from tests.support.records import read_shard

SHARD = "train-00001-of-00003.tfrecord"
MANIFEST = "manifest/manifest-train-00000.parquet"
INDEX = "index/index-train-00001-of-00003.idx"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("verify")
    convert(draw_folders(root / "in", {"cat": 6, "dog": 6}), root / "out", num_shards=3, index=True)
    return root / "out"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "records")


def problem(cli, folder):
    result = cli("verify", folder)
    assert result.returncode == 1
    return result.stderr


def test_a_sound_data_set(folder, cli, emulator_bucket):
    for location in (folder, emulator_bucket.upload(folder, "records")):
        result = cli("verify", "--decode", location)
        assert (result.returncode, result.stdout[:26]) == (0, "OK: 12 records in 3 shards")


@pytest.mark.parametrize("offset", [0, 9, 500, -1])
def test_a_flipped_byte(folder, cli, offset):
    data = bytearray((folder / SHARD).read_bytes())
    data[offset] ^= 1
    (folder / SHARD).write_bytes(data)
    assert SHARD in problem(cli, folder)


def test_a_cut_at_a_record_boundary_that_tensorflow_misses(folder, cli):
    data = (folder / SHARD).read_bytes()
    (folder / SHARD).write_bytes(data[: 16 + int.from_bytes(data[:8], "little")])
    assert len(read_shard(folder / SHARD)) == 1
    assert f"{SHARD}: cut short" in problem(cli, folder)


def test_records_in_another_order(folder, cli):
    data = (folder / SHARD).read_bytes()
    first = 16 + int.from_bytes(data[:8], "little")
    (folder / SHARD).write_bytes(data[first:] + data[:first])
    assert f"{SHARD}: its checksum" in problem(cli, folder)


def test_a_missing_shard_and_a_stray_one(folder, cli):
    (folder / SHARD).rename(folder / "train-old.tfrecord")
    message = problem(cli, folder)
    assert f"{SHARD}: missing" in message and "train-old.tfrecord: a stray" in message


def test_a_wrong_index(folder, cli):
    (folder / INDEX).write_text("0 1\n")
    assert INDEX in problem(cli, folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"counts": {"found": 13, "written": 13}}, "the splits hold 12"),
        ({"shards": []}, "no shard"),
    ],
)
def test_stats_that_cannot_be_trusted(folder, cli, change, message):
    path = folder / "stats.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in problem(cli, folder)


def test_a_folder_that_is_no_data_set(tmp_path, cli):
    assert "no stats.json" in problem(cli, tmp_path)


def edit_stats(folder, change):
    """Without the commit, whose checksums would show any edit."""
    shutil.rmtree(folder / "_commits")
    stats = json.loads((folder / "stats.json").read_text())
    change(stats)
    (folder / "stats.json").write_text(json.dumps(stats))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stats: stats["classes"].reverse(), "label 0 is 'dog', but 'cat' in records"),
        (lambda stats: stats["classes"].pop(), "no class for label 1"),
        (lambda stats: stats["splits"]["train"]["class_counts"].update(cat=1), "1 images of 'cat'"),
        (lambda stats: stats["rejects"].update(damaged=1), "0 rows are rejected as damaged"),
        (lambda stats: stats.update(version="0123456789ab"), "its version is 0123456789ab"),
    ],
)
def test_stats_that_the_records_contradict(folder, cli, change, message):
    edit_stats(folder, change)
    assert message in problem(cli, folder)


def test_reversed_classes_in_a_released_set(tmp_path, cli):
    folder = shutil.copytree(released.DATA_SETS / "1", tmp_path / "old")
    edit_stats(folder, lambda stats: stats["classes"].reverse())
    assert "in records" in problem(cli, folder)


@pytest.mark.parametrize("name", ["stats.json", "features.json", "image.class.label.labels.txt"])
def test_any_edit_of_a_side_file(folder, cli, name):
    (folder / name).write_bytes((folder / name).read_bytes() + b" ")
    assert f"{name}: it is not the file that commit 1 published" in problem(cli, folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.pop(3), "no row has the location"),
        (lambda rows: rows.append(rows[-1]), "13 rows are written, not 12"),
        (lambda rows: rows[2].update(labels=["owl"]), "has labels ['owl']"),
        (lambda rows: rows[2].update(sha256="0"), "has sha256 '0'"),
        (lambda rows: rows[2].update(picture_checksums="original:0"), "has another image"),
        (lambda rows: rows[2].update(stored_annotations_digest="0"), "has other annotations"),
        (lambda rows: rows[5]["records"][0].update(offset=1), "no row has the location"),
    ],
)
def test_a_manifest_that_the_records_contradict(folder, cli, change, message):
    shutil.rmtree(folder / "_commits")
    table = parquet.read_table(folder / MANIFEST)
    change(rows := table.to_pylist())
    parquet.write_table(table.from_pylist(rows, table.schema), folder / MANIFEST)
    assert message in problem(cli, folder)


def test_a_damaged_manifest_and_a_stray_one(folder, cli):
    shutil.copy(folder / MANIFEST, folder / "manifest/copy.parquet")
    (folder / MANIFEST).write_bytes(b"PAR1")
    result = cli("verify", folder, "--json")
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["ok"], summary["records"]) == (1, False, 12)
    assert (
        f"{MANIFEST}: damaged" in summary["problems"] and "copy.parquet: a stray" in result.stderr
    )


def test_a_copy_without_its_commit_says_so(folder, cli):
    shutil.rmtree(folder / "_commits")
    assert "no _commits to check" in cli("verify", folder).stdout
    assert cli("verify", folder, "--quiet").stdout == ""
