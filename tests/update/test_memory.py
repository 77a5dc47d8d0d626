"""A data set remembers every image that it has seen: its split, its number, and its exclusion."""

import shutil
from collections import Counter

import pytest

from beam_pipeline import convert, update
from tests.support.annotated import lay_out
from tests.support.images import write
from tests.support.records import read_manifest
from tests.support.versions import jpeg, stored

SPLITS = {"splits": "train:0.6,validation:0.2,test:0.2", "image_size": 8}


@pytest.fixture
def source(tmp_path):
    return lay_out(tmp_path / "in", {f"{'abc'[n % 3]}/{n}.jpg": jpeg(n) for n in range(45)})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def table(source, rows):
    lines = ["image,label,camera", *(",".join(row) for row in rows)]
    return write(source / "rows.csv", "\n".join(lines).encode())


@pytest.mark.slow
def test_images_that_leave_and_return_get_their_splits_and_ids_back(source, out, tmp_path, cli):
    convert(source, out, **SPLITS)
    before, away = stored(out), [f"a/{n}.jpg" for n in range(0, 30, 3)]
    for name in away:
        (source / name).rename(tmp_path / name[2:])
    # Newcomers fill the splits that they left.
    lay_out(source, {f"a/new{n}.jpg": jpeg(100 + n) for n in range(10)})
    assert update(out).counts.found == 45
    remembered = read_manifest(out, removed=True)
    assert {n: row["split"] for n, row in remembered.items()} == {n: before[n].split for n in away}
    assert "was removed" in cli("inspect", out, "--id", away[0]).stdout

    returning = {away[0]: "a/under_another_name.jpg"} | {name: name for name in away[1:]}
    for name, now in returning.items():
        (tmp_path / name[2:]).rename(source / now)
    assert update(out).changes.added == 10
    after = stored(out)
    assert all(after[now] == before[name] for name, now in returning.items())
    assert len({each.source_id for each in after.values()}) == 55
    assert not read_manifest(out, removed=True)


@pytest.mark.slow
def test_an_image_whose_file_was_missing_comes_back_as_it_was(source, out):
    names = [f"{'abc'[n % 3]}/{n}.jpg" for n in range(45)]
    convert(table(source, [(name, name[0], "") for name in names]), out, **SPLITS)
    before = stored(out)
    (source / "a/0.jpg").unlink()
    assert update(out).rejects == {"missing": 1}
    write(source / "a/0.jpg", jpeg(0))
    assert update(out).rejects == {}
    assert stored(out) == before


def test_a_class_that_is_let_in_later_is_split_by_the_shares(source, out):
    convert(source, out, keep_classes="b,c", **SPLITS)
    before = stored(out)
    assert update(out, keep_classes="a,b,c").classes == ["b", "c", "a"]
    after = stored(out)
    assert after.items() >= before.items()
    of_a = Counter(each.split for name, each in after.items() if name[0] == "a")
    assert of_a == {"train": 9, "validation": 3, "test": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "value", "classes"),
    [
        ("drop_classes", "a", ["a", "b", "c"]),
        ("rename_classes", "a=z", ["z", "b", "c"]),
        ("rename_classes", "a=b", ["a", "b", "c"]),
        ("rename_classes", "a=b,b=a", ["b", "a", "c"]),
    ],
)
def test_an_edit_of_classes_can_be_undone(source, out, flag, value, classes):
    convert(source, out, **SPLITS)
    before = stored(out)
    assert update(out, **{flag: value}).classes == classes
    assert all(each == before[name] for name, each in stored(out).items() if name[0] == "c")
    assert update(out, **{flag: ""}).classes == ["a", "b", "c"]
    assert stored(out) == before


@pytest.mark.slow
def test_rows_that_are_labelled_later_join_their_groups(source, out):
    def rows(is_sure):
        names = {n: f"{'abc'[n % 3]}/{n}.jpg" for n in range(45)}
        return [(names[n], "ab"[n % 2] if is_sure(n) else "unsure", str(n // 3)) for n in names]

    options = SPLITS | {"group_by": "camera", "drop_classes": "unsure"}
    convert(table(source, rows(lambda n: n % 3 and n < 30)), out, **options)
    before = stored(out)
    table(source, rows(lambda n: True))
    assert update(out).classes == ["a", "b"]
    after = read_manifest(out)
    assert all(after[name]["split"] == each.split for name, each in before.items())
    assert len({(row["group"], row["split"]) for row in after.values()}) == 15
    counts = Counter(row["split"] for row in after.values())
    assert counts == pytest.approx({"train": 27, "validation": 9, "test": 9}, abs=3)


def excluded(folder):
    return {name for name, row in read_manifest(folder).items() if row["reason"] == "excluded"}


@pytest.mark.slow
def test_an_exclusion_follows_its_image(source, out, tmp_path):
    listed = write(tmp_path / "out.txt", b"a/0.jpg")
    convert(source, out, exclude=listed, **SPLITS)
    split = read_manifest(out)["a/0.jpg"]["split"]
    # Another image takes its name, and a delivery holds a copy of it.
    (source / "a/0.jpg").rename(source / "a/moved.jpg")
    (source / "a/3.jpg").rename(source / "a/0.jpg")
    more = lay_out(tmp_path / "more", {"a/same.jpg": jpeg(0), "b/new.jpg": jpeg(99)})
    stats = update(out, add=more)
    assert excluded(out) == {"a/moved.jpg", "more/a/same.jpg"}
    assert not any("no image has" in warning for warning in stats.warnings)
    update(out, seed=1)
    assert excluded(out) == {"a/moved.jpg", "more/a/same.jpg"}

    update(out, exclude="")
    assert stored(out)["a/moved.jpg"].split == stored(out)["more/a/same.jpg"].split == split


@pytest.mark.slow
def test_an_exclusion_holds_when_another_input_changes_every_id(source, out, tmp_path):
    convert(source, out, exclude=write(tmp_path / "out.txt", b"a/0.jpg"))
    update(out, input=[source, lay_out(tmp_path / "more", {"b/new.jpg": jpeg(99)})])
    assert excluded(out) == {"in/a/0.jpg"}


@pytest.mark.slow
def test_the_dropped_copy_of_an_excluded_image_stays_out(source, out, tmp_path):
    shutil.copy(source / "a/0.jpg", source / "a/copy.jpg")
    convert(source, out, duplicates="drop", image_size=8)
    assert read_manifest(out)["a/copy.jpg"]["reason"] == "duplicate"
    update(out, exclude=write(tmp_path / "out.txt", b"a/0.jpg"))
    assert excluded(out) == {"a/0.jpg", "a/copy.jpg"}


@pytest.mark.slow
def test_excluding_an_extra_copy_keeps_the_written_one(source, out, tmp_path):
    shutil.copy(source / "a/0.jpg", source / "a/copy.jpg")
    convert(source, out, image_size=8)
    update(out, exclude=write(tmp_path / "out.txt", b"a/copy.jpg"))
    (source / "a/0.jpg").rename(source / "a/renamed.jpg")
    update(out)
    assert excluded(out) == {"a/copy.jpg"}


def test_overwriting_forgets_the_images_that_have_left(source, out):
    convert(source, out, image_size=8)
    (source / "a/0.jpg").unlink()
    assert update(out).remembered == 1
    assert convert(source, out, image_size=8, overwrite=True).remembered == 0
    assert not read_manifest(out, removed=True)
