"""`convert --where` copies some images of a data set, and `update` selects them again."""

import shutil

import pytest

from beam_pipeline import convert, plan, update
from beam_pipeline.errors import DataError, UsageError
from tests.support import golden, released
from tests.support.annotated import lay_out, read
from tests.support.records import by_name, read_records, read_stats

# Image number n of `golden.NAMES` has the age n.5. The first has the ages only in its records.
WITH_AGES = [released.DATA_SETS / "1-grouped", released.DATA_SETS / "3-columns"]


@pytest.mark.parametrize("source", WITH_AGES)
def test_a_condition_selects_by_a_column(source):
    samples, _ = read(source, where="age > 20")
    assert sorted(samples) == sorted(golden.NAMES[20:])


def test_a_data_set_without_a_manifest_is_selected_by_its_records():
    samples, _ = read(released.DATA_SETS / "1-sizes", where="list_contains(labels, 'dog')")
    assert sorted(samples) == golden.NAMES[14:16]


@pytest.mark.parametrize(
    ("where", "message"),
    [("weight > 1", "The columns are age, patient, id"), ("random() < 0.5", r"random\(\)")],
)
def test_a_bad_condition_is_refused(where, message):
    with pytest.raises(UsageError, match=message):
        read(WITH_AGES[1], where=where)


def test_a_condition_that_nothing_meets_is_named():
    with pytest.raises(DataError, match="meets the condition 'age > 99'"):
        plan(WITH_AGES[1], where="age > 99")


def test_an_input_that_is_no_data_set_is_refused(tmp_path):
    with pytest.raises(DataError, match="--where selects images by a manifest"):
        read(lay_out(tmp_path, {"a.ppm": golden.picture("a")}), where="true")


def test_a_split_that_the_condition_empties_can_be_made_anew():
    source = released.DATA_SETS / "1-manifest"
    training = by_name(read_records(source, "train"))
    samples, _ = read(source, where="split = 'train'", splits="train:0.5,validation:0.5")
    assert {name: sample.split for name, sample in samples.items()} == dict.fromkeys(training)


@pytest.mark.slow
def test_an_update_repeats_the_condition_and_reads_an_added_folder_whole(tmp_path, cli):
    source = lay_out(tmp_path / "in", golden.INPUTS["table"])
    options = {"label_separator": "space", "keep_columns": "age", "image_size": 8}
    convert(source, tmp_path / "all", **options)
    copy = tmp_path / "copy"
    assert cli("convert", tmp_path / "all", copy, "--where", "age < 2").returncode == 0
    assert sorted(by_name(read_records(copy))) == golden.NAMES[:2]
    assert read_stats(copy)["options"]["where"] == "age < 2"
    assert "is up to date" in cli("update", copy).stderr

    table = source / "rows.csv"
    table.write_text(table.read_text().replace(",0.5", ",50.5").replace(",5.5", ",1.25"))
    update(tmp_path / "all")
    more = shutil.copytree(source / "émeu", tmp_path / "more/émeu").parent
    update(copy, add=more)
    added = [f"more/{name}" for name in golden.NAMES[-3:]]
    assert sorted(by_name(read_records(copy))) == [golden.NAMES[1], golden.NAMES[5], *added]
