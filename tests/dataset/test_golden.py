"""Released options keep giving the splits, order, source ids and records of commit 28cc180."""

import json

import pytest

from tests.support import golden

PINS = json.loads(golden.PINS.read_text())


@pytest.mark.parametrize("case", golden.CASES)
def test_a_conversion_gives_what_the_release_gave(case, tmp_path):
    facts, colours = golden.converted(case, tmp_path)
    pinned = dict(PINS[case]["facts"])
    # A later release may have more to warn of.
    assert set(facts.pop("warnings")) >= set(pinned.pop("warnings"))
    assert facts == pinned
    assert colours == pytest.approx(list(bytes.fromhex(PINS[case]["colours"])), abs=1)
