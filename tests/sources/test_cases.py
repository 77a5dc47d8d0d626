"""Inputs rebuilt from public bug reports, each with its right result."""

import json
import os
from pathlib import Path

import pytest

from beam_pipeline import ShardwrightError, convert
from beam_pipeline.cli.convert import config_parser
from tests.support.records import read_records


def pytest_generate_tests(metafunc):
    root = os.environ.get("SHARDWRIGHT_TEST_DATA")
    names = (
        sorted(path.parent.name for path in Path(root).glob("cases/*/case.json")) if root else []
    )
    # With no data, the one case is there to be skipped or to fail.
    metafunc.parametrize("name", names or ["absent"])


@pytest.mark.slow
def test_case(name, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := real_data / "cases" / name)
    case = json.loads((folder / "case.json").read_text())
    expected, options = case["expect"], config_parser("convert", "", "").split(case["flags"])[0]
    word = expected.pop("message_mentions", None)
    try:
        stats = convert("input", tmp_path, **options)
    except ShardwrightError as error:
        assert word in error.message if word else case.get("may_refuse"), error.message
        cause, _, way_on = error.message.partition("\n")
        assert f"{folder}/input/" in cause and way_on
        return
    records = read_records(tmp_path)
    actual = {
        "images": len(records),
        "boxes": sum(len(each.get("image/object/bbox/xmin", ())) for each in records),
        "masks": sum("image/segmentation/class/encoded" in each for each in records),
        "captions": sum(len(each.get("image/caption", ())) for each in records),
        "classes": stats.classes,
        "splits": {split: each.count for split, each in stats.splits.items()},
    }
    assert {key: actual[key] for key in expected} == expected
    assert not word or word in " ".join(stats.warnings)
