"""--target_column stores a number for regression, in a data set that has no classes."""

import shutil

import numpy as np
import pytest

from beam_pipeline import Config, convert, plan, update
from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.dataset.samples import to_rows
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.selection.schema import decide_schema
from tests.support import golden
from tests.support.annotated import lay_out, read
from tests.support.records import by_name, read_manifest, read_records

# The folders would be classes, and so would the column `label`.
TABLE = "file,label,age\ncat/a.ppm,x,31\ncat/b.ppm,y,007\ndog/c.ppm,x,NA\ndog/d.ppm,y,-2\n"
AGES = {"cat/a.ppm": 31.0, "cat/b.ppm": 7.0, "dog/c.ppm": None, "dog/d.ppm": -2.0}
IMAGES = {name: golden.picture(name) for name in AGES}


def stored_ages(folder):
    ages = {}
    for name, record in by_name(read_records(folder)).items():
        assert "image/class/label" not in record
        [ages[name]] = record.get("image/column/age", [None])
    return ages


def schema_for(source, **options):
    samples, scan_result = read(source, **options)
    stats = SampleStats()
    stats.add(to_rows(list(samples.values())))
    config = Config(input=source, output="/nowhere", **options)
    return decide_schema(stats, scan_result, config.view(SelectionOptions))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("targets")
    lay_out(root / "in", IMAGES | {"rows.csv": TABLE})
    return root, convert(root / "in", root / "out", target_column="age", image_size=8)


def test_whole_numbers_become_floats_and_no_class_is_stored(converted):
    root, stats = converted
    assert (stats["target_column"], stats["classes"]) == ("age", [])
    assert stats["features"]["image/column/age"]["dtype"] == "float"
    assert stored_ages(root / "out") == AGES
    assert {name: row["age"] for name, row in read_manifest(root / "out").items()} == AGES


def test_convert_and_plan_both_count_the_missing_targets(converted):
    root, stats = converted
    [warning] = stats.warnings
    assert warning.startswith("1 of 4 images in train have no value in age")
    assert warning in plan(root / "in", target_column="age", image_size=8).warnings


@pytest.mark.slow
def test_a_copy_and_an_update_keep_the_target(converted, tmp_path):
    root, stats = converted
    copy = convert(root / "out", tmp_path / "copy", container="parquet")
    assert (copy.target_column, copy.version) == ("age", stats.version)
    source = shutil.copytree(root / "in", tmp_path / "in")
    (source / "rows.csv").write_text(TABLE.replace("NA", "0.1"))
    updated = update(root / "out", input=source, output=tmp_path / "new")
    assert stored_ages(tmp_path / "new") == AGES | {"dog/c.ppm": np.float32(0.1)}
    assert updated.version != stats.version and not updated.warnings
    # A copy has the manifest's number, and not the record's float32, so conditions agree on both.
    samples, _ = read(tmp_path / "new", where="age = 0.1")
    assert [sample.columns for sample in samples.values()] == [(("age", "0.1"),)]


@pytest.mark.slow
def test_an_update_turns_a_data_set_with_classes_into_one_with_a_target(tmp_path):
    names = [f"{number}.ppm" for number in range(12)]
    table = "file,label,age\n" + "".join(f"{name},x,{n}\n" for n, name in enumerate(names))
    lay_out(tmp_path / "in", {name: golden.picture(name) for name in names} | {"rows.csv": table})
    convert(tmp_path / "in", tmp_path / "out", keep_columns="age", image_size=8)
    stats = update(tmp_path / "out", target_column="age")
    assert stats.classes == [] and stats.features["image/column/age"].dtype == "float"
    assert stored_ages(tmp_path / "out") == {name: n for n, name in enumerate(names)}


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"31_a.ppm": golden.picture("a")}, {"path_pattern": "{age}_*.ppm"}),
        ({"cat/a.ppm": golden.picture("a"), "t.csv": "id,age\na,31\n"}, {"table": "t.csv"}),
        ({"a.ppm": golden.picture("a"), "a.json": '{"age": 31, "label": "x"}'}, {}),
        ({"a.ppm": golden.picture("a"), "t.json": '[{"file": "a.ppm", "age": 31}]'}, {}),
    ],
)
def test_the_target_can_come_from_any_column(files, options, tmp_path):
    source = lay_out(tmp_path, files)
    if "table" in options:
        options = {"table": source / options["table"]}
    samples, _ = read(source, target_column="age", **options)
    [sample] = samples.values()
    assert (sample.columns, sample.labels) == ((("age", "31"),), ())


@pytest.mark.parametrize("cell", ["old", "inf", "1e39", "3 4"])
def test_a_target_that_is_no_number_is_refused(cell, tmp_path):
    source = lay_out(tmp_path, IMAGES | {"rows.csv": TABLE.replace("-2", cell)})
    with pytest.raises(DataError, match=f"--target_column age .* holds '{cell}'"):
        schema_for(source, target_column="age")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"rows.csv": TABLE.replace("age", "years")}, "no column 'age'(?s:.*)--target_column"),
        (
            {"rows.csv": "file,age\n" + ",NA\n".join(AGES) + ",\n"},
            "has a value for --target_column age",
        ),
        ({}, "--target_column names a table's column"),
    ],
)
def test_a_target_that_is_not_there_is_refused(files, message, tmp_path):
    with pytest.raises(DataError, match=message):
        schema_for(lay_out(tmp_path, IMAGES | files), target_column="age")


@pytest.mark.parametrize(
    "options", [{"label_column": "label"}, {"include": "masks"}, {"max_per_class": 3}]
)
def test_options_about_classes_are_refused(options):
    with pytest.raises(UsageError, match=f"Drop --{next(iter(options))}"):
        Config(input="in", output="out", target_column="age", **options)
