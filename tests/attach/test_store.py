"""What the workers of an `attach` write is published whole, once, and only where it applies."""

import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest

from beam_pipeline import ShardwrightError, diff, open_dataset
from beam_pipeline.dataset import attached, columns
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.reading import fields
from beam_pipeline.tools.verify import find_problems
from beam_pipeline.writing import attach
from tests.support import golden, released
from tests.support.attached import attach_values, source_of, stored_values

CAT = "cats/000.jpg"
DOG = "dogs/001.jpg"


def begin(folder, digest="1"):
    run = attach.begin(str(folder), source_of(digest))
    [rows] = run.rows()
    return run, rows


def problems(folder):
    return find_problems(str(folder), read_stats(str(folder)))


def version_of(folder):
    return open_dataset(folder).version


def test_no_file_of_the_data_set_is_touched(records):
    (records / "report.html").write_text("<title>A Shardwright report</title>")
    before = {path: path.stat() for path in records.rglob("*") if path.is_file()}
    attach_values(records, {"score": {CAT: 1}})
    attach.remove(str(records), ["score"])
    for path, status in before.items():
        assert (path.stat().st_ino, path.stat().st_ctime_ns) == (status.st_ino, status.st_ctime_ns)
    added = {path.name for path in records.rglob("*") if path not in before}
    assert added == {"_commits", "manifest", "2.json", "3.json"}


def test_a_killed_run_resumes_and_repeated_work_counts_once(records):
    run, rows = begin(records)
    run.write(rows[:4], {"n": [0, 1, 2, 3]})
    run.write(rows[2:6], {"n": [2, 3, 4, 5]})

    assert not any(begin(records, digest="edited")[1]["done"].to_pylist())
    run, rows = begin(records)
    assert rows["done"].to_pylist() == [True] * 6 + [False] * 4
    pickle.loads(pickle.dumps(run)).write(rows[6:], {"n": [6.5, 7, 8, 9]})
    assert run.publish().columns == {"n": ("float64", (), 10, 0)}
    assert list(stored_values(records, "n").values()) == [0, 1, 2, 3, 4, 5, 6.5, 7, 8, 9]
    assert not (records / "_work").exists()
    assert problems(records) == []


def test_an_edited_function_leaves_none_of_its_old_values(records):
    attach_values(records, {"score": {CAT: 1, DOG: 2}}, source_of("old"))
    attach_values(records, {"score": {CAT: "one"}}, source_of("new"))
    assert stored_values(records, "score") == {CAT: "one"}


@pytest.mark.parametrize("loss", ["removed", "deleted"])
def test_a_lost_column_is_computed_again(records, loss):
    run, rows = begin(records)
    run.write(rows, {"a": range(10), "b": range(10)})
    run.publish()
    assert all(begin(records)[1]["done"].to_pylist())
    if loss == "removed":
        attach.remove(str(records), ["b"])
    else:
        shutil.rmtree(records / "attached/b")
    run, rows = begin(records)
    assert not any(rows["done"].to_pylist())
    run.write(rows, {"a": range(10), "b": range(10)})
    run.publish()
    assert len(stored_values(records, "b")) == 10
    assert problems(records) == []


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", ">f4"])
def test_arrays_come_back_as_they_were_given(records, dtype, monkeypatch):
    monkeypatch.setattr(attached, "_GROUP_BYTES", 200)
    given = np.random.default_rng(0).integers(0, 3, (10, 3, 2)).astype(dtype).transpose(0, 2, 1)
    for part in (slice(0, 5), slice(5, 9)):
        run, rows = begin(records)
        run.write(rows[part], {"a/../b.c": given[part]})
        run.publish()
    values = attached.Values(str(records), read_stats(str(records)), "a/../b.c")
    positions = pickle.loads(pickle.dumps(values)).find(rows["id"])
    assert positions[9] == -1
    found = values.take(positions[[8, 0, 4, 4]])
    assert found.dtype.name == given.dtype.name
    np.testing.assert_array_equal(found, given[[8, 0, 4, 4]])
    everything = np.concatenate([chunk for _, chunk in values.chunks()])
    np.testing.assert_array_equal(everything[positions[:9]], given[:9])
    assert problems(records) == []


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1, 2], "no columns"),
        ({"a": [1]}, r"shape \(1,\), for 2 images"),
        ({"a": 1}, r"shape \(\)"),
        ({"a": [[1], [1, 2]]}, "not an array"),
        ({"a": [1, None]}, "None is not allowed"),
        ({"a": ["one", 2]}, "None is not allowed"),
        ({"a": [1j, 2j]}, "complex"),
        ({"label": [1, 2]}, "a field of that name"),
        ({"": [1, 2]}, "printable"),
        ({3: [1, 2]}, "printable"),
    ],
)
def test_values_that_cannot_be_stored_are_refused(records, values, cause):
    run, rows = begin(records)
    with pytest.raises(ShardwrightError, match=cause) as raised:
        run.write(rows[:2], values)
    assert "score.py:score" in raised.value.message


def test_batches_of_different_shapes_are_refused(records):
    run, rows = begin(records)
    run.write(rows[:1], {"a": [[1]]})
    run.write(rows[1:2], {"a": [[1, 2]]})
    with pytest.raises(ShardwrightError, match="two types"):
        run.publish()


def test_no_column_can_hide_a_field_of_a_batch(records):
    stats = read_stats(str(records))
    assert all(columns.name_problem(name, stats) for name in [*fields._STANDARD_KEYS, "valid"])


@pytest.mark.parametrize("has_written", [True, False])
def test_the_loser_of_a_race_says_so_and_changes_nothing(records, has_written):
    run, rows = begin(records)
    if has_written:
        run.write(rows, {"slow": range(10)})
    attach_values(records, {"quick": {CAT: 1}})
    if not has_written:
        run.write(rows, {"slow": range(10)})
    with pytest.raises(ShardwrightError, match="Another run published"):
        run.publish()
    assert list(read_stats(str(records)).attached) == ["quick"]
    assert problems(records) == []


def test_the_version_follows_the_values_and_not_their_files(records, tmp_path):
    plain = version_of(records)
    other = shutil.copytree(records, tmp_path / "other")
    attach_values(records, {"score": {CAT: 1, DOG: 2}})
    attach_values(other, {"score": {DOG: 2}})
    assert len({plain, version_of(records), version_of(other)}) == 3
    assert diff(records, other).attached == {"score": "changed"}
    attach_values(other, {"score": {CAT: 1}})
    assert version_of(other) == version_of(records)
    assert diff(records, other).attached == {}
    attach_values(other, {"score": {CAT: 2, DOG: 1}})
    assert version_of(other) != version_of(records)
    attach.remove(str(other), ["score"])
    assert version_of(other) == plain
    assert diff(records, other).attached == {"score": "removed"}


def test_removing_an_unknown_column_lists_the_known_ones(records, cli):
    attach_values(records, {"score": {CAT: 1}})
    result = cli("attach", records, "--remove", "score,scor")
    assert result.returncode == 1
    assert "'scor'" in result.stderr
    assert "are score" in result.stderr
    assert stored_values(records, "score")


def test_a_changed_bit_is_found_and_never_served(records):
    attach_values(records, {"score": {CAT: 1.5, DOG: 2.5}})
    [path] = (records / "attached/score").iterdir()
    data = path.read_bytes()
    stats = read_stats(str(records))
    for position in range(0, len(data), 7):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        try:
            found = attached.Values(str(records), stats, "score").column(pa.array([CAT, DOG]))
        except ShardwrightError as error:
            assert path.name in error.message
        else:
            assert found.to_pylist() == [1.5, 2.5], position
    [problem] = problems(records)
    assert problem.startswith(f"attached/score/{path.name}")


def test_verify_names_missing_and_stray_files(records):
    attach_values(records, {"score": {CAT: 1.5}})
    [path] = (records / "attached/score").iterdir()
    path.rename(path.with_name("stray.parquet"))
    missing, stray = problems(records)
    assert missing == f"attached/score/{path.name}: missing"
    assert stray.startswith("attached/score/stray.parquet: a stray")
    (records / "attached.json").unlink()
    assert "attached.json: missing" in problems(records)


def test_the_columns_of_another_data_set_are_not_served(records):
    other = released.DATA_SETS / "3-attached"
    shutil.copytree(other / "attached", records / "attached")
    shutil.copy(other / "attached.json", records)
    with pytest.raises(ShardwrightError, match="another version"):
        attached.Values(str(records), read_stats(str(records)), "score")
    assert any("'score' has values for no written image" in text for text in problems(records))


def test_released_columns_still_open():
    folder = str(released.DATA_SETS / "3-attached")
    stats = read_stats(folder)
    [rows] = columns.read_columns(folder, stats, ["id", "score", "note", "grid"])
    assert rows.sort_by("id").drop_columns("id").to_pydict() == {
        "score": [0.5, 1.5, 2.5, None],
        "note": ["é0", "é1", "é2", None],
        "grid": [True, True, True, None],
    }
    grids = attached.Values(folder, stats, "grid")
    assert grids.take(grids.find(pa.array([golden.NAMES[14]]))).tolist() == [[[2], [1]]]
    assert version_of(folder) == "a37a8af4b653"
    assert problems(folder) == []


@pytest.mark.parametrize("name", ["1-updated", "2", "2-appended", "2-array_record"])
def test_a_folder_that_a_release_wrote_takes_columns(name, tmp_path):
    folder = shutil.copytree(released.DATA_SETS / name, tmp_path / "records")
    attach_values(folder, {"score": {golden.NAMES[13]: 7}})
    assert stored_values(folder, "score") == {golden.NAMES[13]: 7}
    assert problems(folder) == []


def test_a_folder_without_a_manifest_is_told_how_to_get_one(tmp_path):
    folder = shutil.copytree(released.DATA_SETS / "1-sizes", tmp_path / "records")
    with pytest.raises(ShardwrightError, match=f"shardwright update {folder} --output"):
        begin(folder)
