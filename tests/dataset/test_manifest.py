"""The manifest has one row for each image, which says what became of it and where it is."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from pyarrow import parquet

from beam_pipeline import ShardwrightError, convert
from beam_pipeline.dataset import manifest, manifest_files, published
from tests.support import released
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.records import name_of, read_manifest, read_records, read_shard, read_stats


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("manifest")
    source = draw_folders(root / "in", {"train/cat": 45, "train/dog": 9, "valid/dog": 4})
    write(source / "train/dog/bad.jpg", b"bad")
    write(source / "train/dog/notes.txt", b"notes")
    write(source / os.fsdecode(b"train/dog/caf\xe9.jpg"), encoded(photo(99)))
    shutil.copy(source / "valid/dog/000.jpg", source / "train/dog/copy.jpg")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest_files, "ROWS_PER_FILE", 10)
        options = {"max_per_class": 30, "duplicates": "drop", "num_shards": 3}
        convert(source, root / "out", image_size="16,24", **options)
    return root


def test_each_image_has_one_row_with_its_outcome(root):
    rows = read_manifest(root / "out")
    assert len(read_stats(root / "out")["manifest"]) > 4
    assert Counter((row["status"], row["reason"]) for row in rows.values()) == {
        ("written", None): 44,
        ("dropped", "max_per_class"): 15,
        ("dropped", "duplicate"): 1,
        ("rejected", "not_an_image"): 1,
    }
    assert "valid/dog/000.jpg" in rows["train/dog/copy.jpg"]["detail"]
    assert rows.pop("train/dog/caf\\xe9.jpg")["status"] == "written"
    for name, row in rows.items():
        data, (split, label, _) = (root / "in" / name).read_bytes(), name.split("/")
        assert (row["source"], row["source_bytes"]) == (str(root / "in" / name), len(data))
        assert (row["split"][:5], row["labels"]) == (split, [label])
        if row["status"] == "written":
            assert row["sha256"] == hashlib.sha256(data).hexdigest()
            assert (row["source_width"], row["source_height"]) == (64, 48)
        else:
            assert row["records"] == []


def test_each_record_location_holds_a_tfrecord_of_that_image(root, tmp_path):
    for row in (row for row in read_manifest(root / "out").values() if row["status"] == "written"):
        assert [location["size"] for location in row["records"]] == ["16x16", "24x24"]
        for location in row["records"]:
            data = (root / "out" / location["shard"]).read_bytes()[location["offset"] :]
            [record] = read_shard(write(tmp_path / "one", data[: location["length"]]))
            assert (name_of(record), record["image/width"]) == (
                row["id"],
                [int(location["size"][:2])],
            )
            assert record["image/source_id"] == [row["source_id"].encode()]


def test_derived_rows_agree_with_the_manifest(root):
    stats = published.read_stats(str(root / "out")).model_copy(update={"manifest": []})
    tables = manifest_files.read_manifest(str(root / "out"), stats)
    derived = {row["id"]: row for table in tables for row in table.to_pylist()}
    rows = {k: r for k, r in read_manifest(root / "out").items() if r["reason"] != "max_per_class"}
    assert derived.keys() == rows.keys()
    for name, row in derived.items():
        known = ["status", "reason", "records"]
        known += ["split", "labels", "source_id", "sha256"] * (row["status"] == "written")
        assert [row[column] for column in known] == [rows[name][column] for column in known]


@pytest.mark.parametrize("name", ["1", "1-kaggle", "1-sizes", "1-masks", "1-features"])
def test_an_image_of_a_released_set_is_looked_up(name, cli):
    folder = released.DATA_SETS / name
    last = read_records(folder)[-1]
    image = last.get("image/filename", last.get("id"))[0].decode()
    result = cli("inspect", folder, "--id", image)
    assert result.stdout.startswith(f"{image} was written.") and "Its record" in result.stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("valid/dog/001.jpg", r"was written\..*validation.*Its record at 24x24.*image/encoded"),
        ("train/dog/bad.jpg", r"was rejected \(not_an_image: "),
        ("train/dog/copy.jpg", r"was dropped \(duplicate: it is the same file as valid/dog/000"),
        ("train/dog/notes.txt", r"was ignored \(\.txt\)"),
    ],
)
def test_inspect_tells_what_became_of_a_file(root, cli, name, expected):
    assert re.search(expected, cli("inspect", root / "out", "--id", name).stdout, re.DOTALL)
    assert json.loads(cli("inspect", root / "out", "--id", name, "--json").stdout)["id"] == name


def test_an_unknown_id_gets_a_suggestion(root, cli):
    result = cli("inspect", root / "out", "--id", "044.JPG")
    assert result.returncode == 1 and "Did you mean train/cat/044.jpg?" in result.stderr


def test_reading_it_imports_neither_beam_nor_tensorflow(root):
    script = f"""
import sys
from beam_pipeline.cli import main
folder = {str(root / "out")!r}
statuses = [main(["inspect", folder, "--id", "valid/dog/001.jpg"]), main(["verify", folder])]
print(statuses, {{"apache_beam", "tensorflow"}} & set(sys.modules))"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.endswith("[0, 0] set()\n"), result.stderr


def test_a_run_that_fails_on_rejects_names_a_file_with_all(tmp_path):
    names = [f"{number:02d}.jpg" for number in range(40)]
    for name in names:
        write(tmp_path / "in" / name, b"bad")
    with pytest.raises(ShardwrightError) as failure:
        convert(tmp_path / "in", tmp_path / "out")
    lines = Path(re.search("listed in (.*)", failure.value.message)[1]).read_text().splitlines()
    assert sorted(json.loads(line)["id"] for line in lines) == names


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_report_goes_with_its_data_set(root, tmp_path, cli, is_ours):
    folder = shutil.copytree(root / "out", tmp_path / "out")
    cli("report", folder) if is_ours else write(folder / "report.html", b"<p>mine")
    assert (folder / "report.html").exists()
    convert(root / "in/valid", folder, overwrite=True)
    assert (folder / "report.html").exists() != is_ours
    assert len(read_manifest(folder)) == 4


def test_a_manifest_file_does_not_depend_on_how_its_rows_are_batched():
    rows = [{"id": f"{number}.jpg", "status": "rejected"} for number in range(12_000)]
    pieces = (manifest.from_dicts(rows[start : start + 700]) for start in range(0, len(rows), 700))
    data = manifest_files.to_parquet(pieces, {})
    assert data == manifest_files.to_parquet([manifest.from_dicts(rows)], {})
    assert parquet.read_table(io.BytesIO(data))["id"].to_pylist() == [row["id"] for row in rows]
