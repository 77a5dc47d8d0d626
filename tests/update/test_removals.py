"""An update that would lose much stops, changes nothing, and offers commands that work."""

import shutil

import pytest

from beam_pipeline import ShardwrightError, convert, plan, update
from tests.support.annotated import lay_out
from tests.support.records import published, read_manifest
from tests.support.stops import way_with, ways_on
from tests.support.versions import jpeg


def image_files(numbers):
    return {f"{'ab'[n % 2]}/{n}.jpg": jpeg(n) for n in numbers}


def delete(folder, names):
    for name in names:
        (folder / name).unlink()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_half_synced_folder_removes_nothing_until_it_is_accepted(project, cli):
    lay_out("in", image_files(range(30)))
    convert("in", "out")
    before = published("out")
    delete(project / "in", image_files(range(11)))

    stopped = cli("update", "out", "--seed", "0")

    assert stopped.returncode == 1 and "11 of the 30 images" in stopped.stderr
    assert published("out") == before
    assert ways_on(stopped.stderr) == [["update", "out", "--seed", "0", "--accept", "removals"]]
    predicted = plan(base="out")
    assert predicted.would_fail and "--accept removals" in predicted.warnings[-1]
    assert cli(*way_with("removals", stopped.stderr)).returncode == 0
    assert read_manifest("out").keys() == image_files(range(11, 30)).keys()

    # The answer held for that run alone.
    delete(project / "in", image_files(range(11, 22)))
    with pytest.raises(ShardwrightError, match="shardwright update out --accept removals"):
        update("out")


@pytest.mark.parametrize(("total", "deleted"), [(30, 10), (120, 12)])
@pytest.mark.slow
def test_ten_images_or_a_tenth_may_go(project, total, deleted):
    lay_out("in", image_files(range(total)))
    convert("in", "out")
    delete(project / "in", image_files(range(deleted)))
    assert update("out").changes.removed == deleted


@pytest.mark.slow
def test_renames_and_removals_that_flags_ask_for_do_not_count(project):
    lay_out("in", image_files(range(48)))
    convert("in", "out")
    (project / "in/a").rename(project / "in/c")
    (project / "list.txt").write_text("\n".join(f"c/{n}.jpg" for n in range(0, 24, 2)))
    assert update("out", drop_classes="b", exclude="list.txt").counts.written == 12


@pytest.mark.slow
def test_files_that_a_table_still_names_have_left_too(project):
    rows = "".join(f"{name},{name[0]}\n" for name in image_files(range(20)))
    lay_out("in", image_files(range(20)) | {"rows.csv": f"file,label\n{rows}"})
    convert("in", "out", input_format="table")
    delete(project / "in", image_files(range(12)))
    with pytest.raises(ShardwrightError, match="12 of the 20 images"):
        update("out", max_rejected="100%")


def yolo(count):
    files = {f"images/{n}.jpg": jpeg(n) for n in range(count)} | {"classes.txt": "cat\ndog\n"}
    return files | {f"labels/{n}.txt": f"{n % 2} 0.5 0.5 0.5 0.5\n" for n in range(count)}


@pytest.mark.slow
def test_absent_label_files_remove_no_boxes(project, cli):
    lay_out("in", yolo(30))
    convert("in", "out")
    assert update("out", "cats", drop_classes="dog").splits["train"].objects == 15
    delete(project / "in", [f"labels/{n}.txt" for n in range(12)])

    stopped = cli("update", "out")

    assert "12 images" in stopped.stderr and "remove their boxes" in stopped.stderr
    assert cli(*way_with("removals", stopped.stderr)).returncode == 0
    assert sum(row["objects"] for row in read_manifest("out").values()) == 18


@pytest.mark.slow
def test_a_weekly_delivery_is_added_and_read_by_later_updates(project, cli):
    lay_out("week1", image_files(range(8)))
    lay_out("week2", image_files(range(8, 12)))
    convert("week1", "out", splits="train:0.5,test:0.5")
    before = read_manifest("out")

    stopped = cli("update", "out", "--input", "week2", "--append")

    way = way_with("--add", stopped.stderr)
    assert way == ["update", "out", "--append", "--add", str(project / "week2")]
    assert cli(*way).returncode == 0
    # A folder of the same name as an earlier one renames nothing either.
    lay_out("week2", image_files([12]))
    lay_out("late/week2", image_files([13]))
    assert update("out", add="late/week2").changes.added == 2
    after = read_manifest("out")
    added = {f"week2/{name}" for name in image_files(range(8, 13))} | {"late_week2/b/13.jpg"}
    assert after.keys() == before.keys() | added
    for name, row in before.items():
        assert (after[name]["split"], after[name]["source_id"]) == (row["split"], row["source_id"])
    assert "is up to date" in cli("update", "out", "--add", "week2").stderr


def test_an_added_input_may_not_repeat_images_or_ids(project):
    lay_out("in", image_files(range(4)))
    lay_out("other/a", {"0.jpg": jpeg(9)})
    convert("in", "out")
    with pytest.raises(ShardwrightError, match="read twice"):
        update("out", add="in/a")
    with pytest.raises(ShardwrightError, match=r"would get the id a/0\.jpg"):
        update("out", add="other/a")


@pytest.mark.slow
def test_a_copy_of_a_project_reads_its_own_input(project, cli, monkeypatch):
    lay_out("first/in", image_files(range(4)))
    convert("first/in", "first/out")
    shutil.copytree("first", "second")
    lay_out("second/in", image_files([4]))

    assert f"Reading {project}/second/in." in cli("update", "second/out").stderr
    assert len(read_manifest("second/out")) == 5

    shutil.copytree("second", "third")
    monkeypatch.chdir("third/out")
    assert f"Reading {project}/third/in." in cli("update", ".").stderr
    # A data set that moved alone still finds the input where it was.
    alone = shutil.copytree(project / "first/out", project / "alone")
    assert f"Reading {project}/first/in." in cli("update", alone).stderr
