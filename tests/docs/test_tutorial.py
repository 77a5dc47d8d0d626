"""The tutorial prints what it shows, and the notebook takes the same path."""

import doctest
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.records import read_stats

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(
    r"```(console|pycon)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL
)
CELLS = [
    "".join(cell["source"]).replace("\\\n", "")
    for cell in json.loads((ROOT / "examples/quickstart.ipynb").read_text())["cells"]
    if cell["cell_type"] == "code"
]


def commands_in(block):
    """Pairs of a command's words and the output that the block shows for it."""
    pieces = [piece.partition("\n") for piece in re.split(r"(?m)^\$ ", block)[1:]]
    return [(shlex.split(command), shown) for command, _, shown in pieces]


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Runs a command's words, and gives what it printed."""
    import jax

    jax.devices()  # All eight, for the tests that follow in this process.
    monkeypatch.chdir(tmp_path)

    def run_words(program, *arguments):
        if program == "cd":
            os.chdir(*arguments)
            return ""
        if program == "shardwright":
            one_device = ["--cpu_devices=1"] * (arguments[0] in ("train", "predict"))
            done = cli(*arguments, *one_device)
        else:
            program = sys.executable if program == "python" else program
            done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr + done.stdout

    return run_words


def comparable(output):
    """The words of an output, without the losses, which depend on the processor."""
    return " ".join(re.sub(r"loss [\d.]+", "loss", output).split())


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(run, optimised):
    Path("scripts").symlink_to(ROOT / "scripts")
    for language, block in BLOCKS:
        if language == "pycon":
            example = doctest.DocTestParser().get_doctest(block, {}, "tutorial", None, 0)
            assert doctest.DocTestRunner().run(example).failed == 0
            continue
        for words, shown in commands_in(block):
            printed = run(*words)
            pattern = ".*".join(re.escape(comparable(piece)) for piece in shown.split("..."))
            assert re.fullmatch(pattern, comparable(printed)), printed
    assert read_stats("records")["counts"]["written"] == 135


def test_the_notebook_has_the_commands_of_the_tutorial():
    in_tutorial = [
        words for _, block in BLOCKS for words, _ in commands_in(block) if words[0] == "shardwright"
    ]
    in_notebook = re.findall(r"(?m)^!(shardwright .*)", "\n".join(CELLS))
    assert [shlex.split(command) for command in in_notebook] == in_tutorial


@pytest.mark.slow
def test_the_notebook_runs(run):
    """It trains the small default network, since the tutorial's test has the backbone."""
    install, enter_folder, *cells = CELLS
    assert "%pip install" in install and enter_folder == "%cd quickstart"
    Path("shardwright").symlink_to(ROOT)
    for cell in cells:
        if not cell.startswith("!"):
            exec(cell, {})
            continue
        for line in cell.splitlines():
            run(*shlex.split(re.sub(r"--backbone \S+", "", line.removeprefix("!"))))
    assert read_stats("records")["counts"]["written"] == 135
    assert len(Path("predictions.csv").read_text().splitlines()) == 16
