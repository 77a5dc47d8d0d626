"""Inputs rebuilt from public bug reports, each with its right result."""

import json
import os
import shutil
from pathlib import Path

import pytest

from beam_pipeline import ShardwrightError, convert
from beam_pipeline.cli.convert import config_parser
from tests.support.records import totals
from tests.support.stops import ways_on


def pytest_generate_tests(metafunc):
    root = os.environ.get("SHARDWRIGHT_TEST_DATA")
    folder = "layouts" if metafunc.function is test_layout else "cases"
    files = Path(root).glob(f"{folder}/*/case.json") if root else []
    # With no data, the one case is there to be skipped or to fail.
    metafunc.parametrize("name", sorted(path.parent.name for path in files) or ["absent"])


def gives(expected, folder):
    actual = totals(folder)
    return {key: actual[key] for key in expected} == expected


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
    assert gives(expected, tmp_path), totals(tmp_path)
    assert not word or word in " ".join(stats.warnings)


@pytest.mark.slow
def test_layout(name, real_data, tmp_path, monkeypatch, cli):
    """The input is read, or else the run asks, and every command that it offers works."""
    monkeypatch.chdir(folder := real_data / "layouts" / name)
    case = json.loads((folder / "case.json").read_text())
    output = tmp_path / "out"
    run = cli("convert", "input", output, *case["flags"])
    if run.returncode == 0:
        assert gives(case["expect"], output), totals(output)
        return
    assert run.returncode == 1 and case["outcome"] != "read", run.stderr

    is_offered = False
    for way in ways_on(run.stderr):
        followed = cli(*way)
        assert followed.returncode == 0, (run.stderr, followed.stderr)
        is_offered |= gives(case["expect"], output)
        shutil.rmtree(output)
    points_to_reader = "--reader" in run.stderr and f"{folder}/input" in run.stderr
    assert is_offered or (case["outcome"] == "code" and points_to_reader), run.stderr
