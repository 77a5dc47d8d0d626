"""Where new images go, and what holds old ones in place."""

import random
import shutil
from collections import Counter

import pytest

from beam_pipeline import ShardwrightError, convert, update
from beam_pipeline.selection.rules import Partition
from tests.support.images import write
from tests.support.records import read_manifest
from tests.support.versions import counts, jpeg, stored


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def add(folder, seeds):
    for seed in seeds:
        write(folder / f"{seed}.jpg", jpeg(seed))


@pytest.mark.slow
def test_new_images_fill_what_each_class_lacks(source, out):
    add(source / "a", range(20))
    convert(source, out, splits="train:0.5,test:0.5")
    for name in [name for name, each in stored(out).items() if each.split == "test"][:6]:
        (source / name).unlink()
    add(source / "a", range(20, 26))
    add(source / "b", range(30, 38))
    splits = update(out).splits
    assert [splits[name].class_counts for name in splits] == [{"a": 10, "b": 4}] * 2


def test_free_images_are_assigned_as_near_to_the_shares_as_they_can_be():
    rng = random.Random(0)
    for _ in range(500):
        shares = {f"fold{n}": rng.randint(1, 9) for n in range(rng.randint(2, 5))}
        pinned, free = (
            Counter({n: rng.randrange(30) for n in range(len(shares))}),
            rng.randrange(40),
        )
        ends = [0, *Partition("folds", 0, (None,), shares).ranks("a", free, pinned), free]
        given = [ends[n + 1] - ends[n] for n in range(len(shares))]
        unit = (free + pinned.total()) / sum(shares.values())
        over = [pinned[n] + given[n] - unit * share for n, share in enumerate(shares.values())]
        assert min(given) >= 0
        assert all(over[n] < min(over) + 3 and over[n] < 1 for n in range(len(given)) if given[n])


@pytest.mark.slow
def test_a_split_that_the_input_states_wins(source, out, work):
    add(source / "train/a", range(4))
    add(source / "test/a", range(4, 6))
    convert(source, out)
    before = stored(out)
    (source / "train/a/0.jpg").rename(source / "test/a/0.jpg")
    work.clear()
    assert counts(update(out).changes) == {"moved": 1, "renamed": 1, "unchanged": 5}
    assert stored(out)["test/a/0.jpg"] == before["train/a/0.jpg"]._replace(split="test")
    assert not work.decoded


@pytest.mark.slow
@pytest.mark.parametrize("split_options", [{"splits": "train:0.5,test:0.5"}, {"folds": 3}])
def test_a_new_image_joins_its_group(source, out, split_options):
    def write_table(groups):
        add(source, groups)
        rows = "".join(f"{seed}.jpg,a,{group}\n" for seed, group in groups.items())
        write(source / "t.csv", f"file,label,patient\n{rows}".encode())

    write_table(groups := {seed: seed // 2 for seed in range(24)})
    convert(source, out, group_by="patient", **split_options)
    before = stored(out)
    write_table(groups := groups | {100 + group: group for group in range(12)})
    assert not update(out).warnings[1:]
    after = stored(out)
    assert all(after[f"{s}.jpg"].split == before[f"{2 * g}.jpg"].split for s, g in groups.items())
    other = next(s for s in range(24) if before[f"{s}.jpg"].split != before["0.jpg"].split)
    write_table(groups | {other: 0})
    assert "Groups that lie in several splits" in str(update(out).warnings)


@pytest.mark.slow
@pytest.mark.parametrize("cap", [{"max_per_class": 5}, {"limit": 10}])
def test_a_cap_keeps_what_it_kept(source, out, cap, work):
    add(source / "a", range(12))
    add(source / "b", range(20, 32))
    convert(source, out, **cap)
    before = stored(out)
    add(source / "a", range(40, 70))
    update(out)
    assert stored(out) == before and len(read_manifest(out)) == 54
    work.clear()
    update(out)
    assert not work.names(source) and len(list(out.glob("_commits/*"))) == 2
    (source / (gone := min(before))).unlink()
    assert counts(update(out).changes) == {"added": 1, "removed": 1, "unchanged": 9}
    assert before.keys() - stored(out).keys() == {gone}


@pytest.mark.slow
def test_a_dropped_duplicate_is_written_once_its_copy_is_gone(source, out, work):
    add(source / "a", range(3))
    convert(source, out, duplicates="drop")
    before = stored(out)
    shutil.copy(source / "a/1.jpg", source / "a/0-copy.jpg")
    work.clear()
    assert update(out).drops == {"duplicate": 1} and stored(out) == before
    (source / "a/1.jpg").unlink()
    update(out)
    assert stored(out)["a/0-copy.jpg"].picture == before["a/1.jpg"].picture
    assert work.names(source) == {"a/0-copy.jpg"} and not work.decoded


@pytest.mark.slow
def test_a_class_keeps_its_number_when_it_empties(source, out):
    for number, name in enumerate("bcd"):
        add(source / name, [number])
    convert(source, out)
    (source / "b").rename(source / "a")
    stats = update(out)
    assert (stats.classes, stats.changes.new_classes) == (["b", "c", "d", "a"], ["a"])
    assert {name: each.labels for name, each in stored(out).items()} == {
        "a/0.jpg": [3],
        "c/1.jpg": [1],
        "d/2.jpg": [2],
    }


@pytest.mark.slow
def test_other_shares_move_nothing_and_say_so(source, out):
    add(source / "a", range(10))
    convert(source, out, splits="train:0.5,test:0.5")
    before = stored(out)
    with pytest.raises(ShardwrightError, match="keep their splits"):
        update(out, splits="train:0.5,validation:0.5")
    assert "--splits is not the base's" in str(update(out, splits="").warnings)
    assert stored(out) == before
