"""Released options keep giving the splits, order, source ids and records of commit 28cc180."""

import json

import pytest

from tests.support import golden

PINS = json.loads(golden.PINS.read_text())


@pytest.mark.parametrize("case", sorted(golden.CASES.keys() - {"splits", "groups"}))
def test_a_conversion_gives_what_the_release_gave(case, tmp_path):
    facts, colours = golden.converted(case, tmp_path)
    pinned = dict(PINS[case]["facts"])
    # A later release may have more to warn of.
    assert set(facts.pop("warnings")) >= set(pinned.pop("warnings"))
    assert facts == pinned
    assert colours == pytest.approx(list(bytes.fromhex(PINS[case]["colours"])), abs=1)


def split_by_record(facts):
    return {line: split for split, lines in facts["records"].items() for line in lines}


def test_only_a_copy_and_one_other_image_have_left_the_splits_of_the_release(tmp_path):
    facts, _ = golden.converted("splits", tmp_path)
    pinned = PINS["splits"]["facts"]
    assert facts | {"records": None} == pinned | {"records": None}
    new, old = split_by_record(facts), split_by_record(pinned)
    assert new.keys() == old.keys()
    stayed = {line for line in old if new[line] == old[line]}
    assert len(old) - len(stayed) == 2
    assert [line for line in new if line in stayed] == [line for line in old if line in stayed]


def test_grouped_folds_hold_the_images_and_features_of_the_release(tmp_path):
    facts, _ = golden.converted("groups", tmp_path)
    pinned = PINS["groups"]["facts"]
    for key in ("counts", "classes", "features"):
        assert facts[key] == pinned[key]
    new, old = ({line.split()[0] for line in split_by_record(each)} for each in (facts, pinned))
    assert new == old
