"""Each way of installing gives a working converter, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import UV
from tests.support.images import draw_folders
from tests.support.records import read_stats

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What is committed, in a folder with a space in its name."""
    folder = tmp_path_factory.mktemp("packaging") / "a clone"
    run("git", "clone", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def packages(clone):
    run(*UV, "build", cwd=clone)
    built = {"wheel": next(clone.glob("dist/*.whl")), "sdist": next(clone.glob("dist/*.tar.gz"))}
    return built | {"git": f"git+{clone.as_uri()}"}


def lowest_pins(path):
    text = "".join((ROOT / f"requirements/{name}.txt").read_text() for name in ("base", "convert"))
    path.write_text(re.sub(r"\[\w+\]", "", text).replace(">=", "=="))
    return path


@pytest.mark.parametrize(
    ("source", "python", "pins"),
    [("wheel", "3.11", "lowest"), ("sdist", "3.12", "locked"), ("git", "3.13", "locked")],
)
def test_an_install_converts_a_folder(packages, tmp_path, source, python, pins):
    venv = tmp_path / "venv"
    if subprocess.run([*UV, "venv", "--no-python-downloads", "-p", python, venv]).returncode:
        pytest.skip(f"needs Python {python} on the PATH")
    locked = ROOT / "requirements/constraints.txt"
    constraints = lowest_pins(tmp_path / "lowest.txt") if pins == "lowest" else locked
    run(*UV, "pip", "install", "-p", venv, "-c", constraints, packages[source])
    draw_folders(tmp_path / "in", {"cat": 3, "dog": 2})
    command = venv / "bin/shardwright"
    run(command, "convert", "--input=in", "--output=out", "--image_size=32", cwd=tmp_path)
    run(command, "verify", "out", "--decode", cwd=tmp_path)
    run(command, "report", "out", cwd=tmp_path)
    view = "open_dataset('out', 'train[:100%]', where='len(labels) = 1', fields='labels')"
    script = f"from beam_pipeline import open_dataset; print(len(list({view})))"
    assert run(venv / "bin/python", "-c", script, cwd=tmp_path).strip() == "5"
    assert read_stats(tmp_path / "out")["counts"]["written"] == 5
    [installed] = venv.glob("lib/*/site-packages/shardwright-*.dist-info")
    version = installed.stem.removeprefix("shardwright-")
    assert run(command, "--version", cwd=tmp_path).split() == ["shardwright", version]
    assert read_stats(tmp_path / "out")["versions"]["shardwright"] == version
    assert list(venv.glob("lib/*/site-packages/beam_pipeline/py.typed"))
    train = [command, "train", "classifier", "--data=out", "--model_dir=model"]
    refusal = subprocess.run(train, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "train extra" in refusal and "Traceback" not in refusal


def test_run_local_works_twice_and_from_any_folder(clone, tmp_path):
    script = clone / "run_local.sh"
    settings = {"cwd": tmp_path, "env": os.environ | {"PYTHON": sys.executable}}
    assert "OK: 121 records" in run(script, **settings)
    assert "up to date" in run(script, **settings)
    draw_folders(tmp_path / "my photos", {"cat": 2})
    assert "OK: 2 records" in run(script, "my photos", "out", "--image_size", "16", **settings)
    shutil.rmtree(clone / ".venv")
