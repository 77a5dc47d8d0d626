"""Inputs that would give a wrong data set stop, and each printed command gives a right one."""

import pytest

from beam_pipeline import convert, plan, update
from tests.support.annotated import coco, images, lay_out
from tests.support.records import read_stats
from tests.support.stops import ways_on


def table(*labels):
    rows = "".join(f"{n}.jpg,{label}\n" for n, label in enumerate(labels))
    return images(*(f"{n}.jpg" for n in range(len(labels)))) | {"rows.csv": f"file,label\n{rows}"}


def classes(stats):
    return stats["classes"]


def boxes(stats):
    return {name: split["objects"] for name, split in stats["splits"].items()}


def swapped(stats):
    return stats["repairs"].get("box_corners_swapped", 0)


SIZES = "file,label,xmin,ymin,xmax,ymax\n" + "0.jpg,cat,60,30,20,10\n" * 4
# Each case has the files, the flags, a fact from the message, and the result of each command
# that the stop prints, in order.
CASES = {
    "spellings": (table("Cat", "cat"), [], "'Cat' and 'cat'", classes, [["Cat"], ["Cat", "cat"]]),
    "placeholder": (table("cat", "NA"), [], "'NA'", classes, [["cat"], ["NA", "cat"]]),
    "folders": (
        images("annotations/1.jpg", "cats/2.jpg", "dogs/3.jpg"),
        [],
        "annotations",
        classes,
        [["annotations", "cats", "dogs"], []],
    ),
    "splits": (
        images("old_train/cat/1.jpg", "new_test/cat/2.jpg"),
        [],
        "new_test, old_train",
        classes,
        [["new_test", "old_train"], []],
    ),
    "include": (table("a", "b"), ["--include", "boxes"], "boxes", classes, [["a", "b"]]),
    "corners": (images("0.jpg") | {"rows.csv": SIZES}, [], "4 boxes", swapped, [0, 4]),
    "split": (
        images("train/1.jpg", "val/2.jpg")
        | {"train.json": coco(["train/1.jpg"], [{"bbox": [1, 1, 9, 9]}])}
        | {"val.json": coco(["val/2.jpg"], [])},
        [],
        "validation",
        boxes,
        [{"train": 1, "validation": 0}],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_it_stops_and_every_way_on_works(name, cli, tmp_path, monkeypatch):
    files, flags, fact, measure, expected = CASES[name]
    monkeypatch.chdir(tmp_path)
    lay_out("in", files)

    stopped = cli("convert", "in", "out", "--overwrite", *flags)

    assert stopped.returncode == 1 and fact in stopped.stderr.partition("Error: ")[2]
    assert not (tmp_path / "out/stats.json").exists()
    results = []
    for way in ways_on(stopped.stderr):
        assert cli(*way).returncode == 0
        results.append(measure(read_stats("out")))
    assert results == expected


@pytest.mark.slow
def test_plan_predicts_a_late_stop_and_its_parts_are_reused(cli, tmp_path):
    source = lay_out(tmp_path / "in", CASES["corners"][0])
    predicted = plan(source)
    assert predicted.would_fail and "--accept swapped_corners" in predicted.warnings[-1]
    stopped = cli("convert", source, tmp_path / "out")
    assert "Reused 1 finished parts" in cli(*ways_on(stopped.stderr)[-1]).stderr


@pytest.mark.slow
def test_an_update_remembers_what_was_accepted(tmp_path):
    source = lay_out(tmp_path / "in", table("Cat", "cat"))
    convert(source, tmp_path / "out", accept="similar_classes")
    lay_out(source, table("Cat", "cat", "CAT"))
    assert update(tmp_path / "out").classes == ["Cat", "cat", "CAT"]
