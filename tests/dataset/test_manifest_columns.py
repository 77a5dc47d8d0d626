"""A user's columns and the classes of boxes can be read back from the manifest."""

import pytest

from beam_pipeline import convert, update
from beam_pipeline.stops import StopError
from tests.support import released
from tests.support.annotated import TRUE_BOXES, box_set, lay_out
from tests.support.records import read_manifest
from tests.support.stops import way_with
from tests.support.versions import jpeg

ROWS = "image,label,age,zip,source\n0.jpg,a,31,02134,web\n1.jpg,a,NA,10001,scan\n2.jpg,b,x,1,web\n"


@pytest.fixture
def rows(tmp_path):
    return lay_out(tmp_path / "in", {f"{n}.jpg": jpeg(n) for n in range(3)} | {"rows.csv": ROWS})


def measured(image, sample):
    return image, {"wide": image.width > 24, "ratio": image.width / image.height}


@pytest.mark.slow
def test_columns_have_their_types_and_outlast_an_update(rows, tmp_path):
    options = {"keep_columns": "age,zip", "drop_classes": "b", "transform": measured}
    convert(rows, out := tmp_path / "out", **options)
    for _ in range(2):
        manifest_rows = [read_manifest(out)[f"{n}.jpg"] for n in range(3)]
        assert [row["age"] for row in manifest_rows] == [31, None, None]
        assert [row["zip"] for row in manifest_rows] == ["02134", "10001", "1"]
        assert [(row["wide"], row["ratio"]) for row in manifest_rows[:2]] == [(0, 1), (1, 25 / 24)]
        update(out, seed=1, transform=measured)


def test_a_column_that_is_named_like_one_of_ours_stops_the_run(rows, tmp_path, cli):
    with pytest.raises(StopError, match="column source") as stop:
        convert(rows, out := tmp_path / "out", keep_columns="source")
    assert not (out / "stats.json").exists()
    assert cli(*way_with("column_clash", stop.value.message)).returncode == 0
    row = read_manifest(out)["1.jpg"]
    assert (row["image/column/source"], row["source"]) == ("scan", str(rows / "1.jpg"))


def test_the_classes_of_boxes(tmp_path):
    convert(box_set(tmp_path / "in", "coco")[0], tmp_path / "out")
    assert {
        name: row["object_labels"] for name, row in read_manifest(tmp_path / "out").items()
    } == {name: [box[0] for box in boxes] for name, boxes in TRUE_BOXES.items()}


def test_a_copy_of_an_earlier_format_has_its_columns(tmp_path):
    convert(released.DATA_SETS / "1-grouped", tmp_path / "out")
    assert {type(row["age"]) for row in read_manifest(tmp_path / "out").values()} & {int, float}
