import json

import pytest

from beam_pipeline.cli import console
from tests.support.images import draw_folders
from tests.support.records import read_stats


@pytest.fixture
def paths(tmp_path):
    """Returns an input with only one class, which causes a warning, and an output."""
    return draw_folders(tmp_path / "in", {"cat": 3}), tmp_path / "out"


def test_json_is_all_of_standard_output(paths, cli):
    planned, converted = (cli(command, *paths, "--json") for command in ("plan", "convert"))
    assert json.loads(converted.stdout) == read_stats(paths[1])
    assert json.loads(planned.stdout)["splits"]["train"]["count"] == 3
    assert "only one class" in converted.stderr and "only one class" in planned.stderr


@pytest.mark.parametrize("command", ["plan", "convert"])
def test_quiet_leaves_warnings(paths, cli, command):
    result = cli(command, "--quiet", *paths)
    assert (result.returncode, result.stdout) == (0, "")
    assert {line[:8] for line in result.stderr.splitlines()} == {"Warning:"}


def test_piped_progress_has_the_rate_and_the_time_left(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr(console.time, "monotonic", lambda: now[0])
    with console.reporting() as progress:
        for now[0], done in [(0, 0), (5, 1000), (20, 4000)]:
            progress(done, 10_000)
    assert capsys.readouterr().err == "4,000 of 10,000 images, 200 a second, 30 s left\n"
