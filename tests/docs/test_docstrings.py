"""`help()` is enough for the public API, and the examples that it shows are true."""

import doctest
import inspect
import re
import shutil

import pytest

import beam_pipeline
from beam_pipeline import convert, open_dataset, training
from tests.support.images import draw_folders

PUBLIC = {name: getattr(beam_pipeline, name) for name in beam_pipeline.__all__}
PUBLIC["load"] = training.load


@pytest.fixture(scope="module")
def starting_point(tmp_path_factory):
    """The files that every example may assume."""
    folder = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        draw_folders("photos", {"cats": 10, "dogs": 5})
        convert("photos", "records", image_size=32, splits="train:0.8,validation:0.2")
    return folder


def run_examples(name, text):
    """Returns how many statements ran. It fails if one gave another result than is shown."""
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert not failed
    return attempted


@pytest.fixture
def working_folder(starting_point, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(starting_point, tmp_path / "work"))


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, working_folder):
    assert run_examples(name, PUBLIC[name].__doc__) > 0


def test_the_example_of_the_package_runs(working_folder):
    assert run_examples("beam_pipeline", beam_pipeline.__doc__) > 0


def test_the_examples_of_an_open_data_set_run(working_folder):
    reader = type(open_dataset("records", "train"))
    documented = doctest.DocTestFinder().find(reader)
    assert sum(run_examples(each.name, each.docstring) for each in documented) > 0


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - {"Config"}))
def test_every_argument_is_described(name):
    """`Config` takes every option, and docs/options.md describes those."""
    text = inspect.getdoc(PUBLIC[name])
    described = set(re.findall(r"(?m)^    \**(\w+):", text))
    parameters = inspect.signature(PUBLIC[name]).parameters
    assert {parameter for parameter in parameters if not parameter.startswith("_")} <= described
    if inspect.isfunction(PUBLIC[name]):
        assert "\nReturns:\n" in text and "\nRaises:\n" in text
