"""What every annotation format must do. A new one needs an example in `support.annotated`."""

import pickle

import pytest

from beam_pipeline import Config
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sources import stages
from beam_pipeline.sources.formats.recognition import FORMATS, recognise
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.listing import FileBatch
from beam_pipeline.sources.listing.inventory import Inventories, Inventory
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage.mount import Mount
from tests.support.annotated import (
    BOX_SETS,
    TEXT_SETS,
    TRUE_BOXES,
    box_set,
    boxes,
    images,
    lay_out,
    read,
)

pytestmark = pytest.mark.parametrize("name", FORMATS)


def example(root, name):
    if name in BOX_SETS:
        return box_set(root, name)[0]
    return lay_out(root, TEXT_SETS[name][0] | images("a.jpg", "b.jpg"))


def assert_true(samples, name):
    if name in BOX_SETS:
        assert boxes(samples) == TRUE_BOXES
    else:
        _, field, values = TEXT_SETS[name]
        assert [getattr(sample, field) for sample in samples.values()] == values


def listed(folder):
    options, inventories = (
        Config(input=folder, output="/nowhere").view(SourceOptions),
        Inventories(),
    )
    for item in stages.ListInput(options).run():
        if isinstance(item, Inventory):
            inventories.add(item)
    return inventories, options


def test_only_this_format_recognises_its_example(name, tmp_path):
    assert list(recognise(InputProbe(*listed(example(tmp_path, name))[::-1]))) == [name]


@pytest.mark.parametrize("flag", [True, False], ids=["named", "detected"])
def test_the_format_gives_the_true_annotations(name, tmp_path, flag):
    samples, scan_result = read(example(tmp_path, name), input_format=name if flag else "auto")
    assert scan_result.metadata.input_formats == {name}
    assert_true(samples, name)


def test_one_annotation_file_as_the_input_is_read_or_refused(name, tmp_path):
    folder = example(tmp_path, name)
    file = folder / next(iter(BOX_SETS.get(name) or TEXT_SETS[name][0]))
    if FORMATS[name].describes_many and name != "yolo":
        samples, scan_result = read(file)
        assert scan_result.metadata.input_formats == {name}
        assert_true(samples, name)
    else:
        with pytest.raises(DataError, match=file.name):
            read(file)


def test_the_plan_can_go_to_another_worker(name, tmp_path):
    sorter, *rest = stages.find_layout(*listed(example(tmp_path, name)), Mount(""))
    files = next(i for i in stages.ListInput(sorter.options).run() if isinstance(i, FileBatch))
    first = [*pickle.loads(pickle.dumps(sorter)).sort_out(files), *rest]
    tasks = [item for item in first if isinstance(item, Task)]
    assert tasks
    for task in tasks:
        assert list(pickle.loads(pickle.dumps(task)).run()) == list(task.run()) != []


def test_a_folder_without_annotations_says_what_is_missing(name, tmp_path):
    with pytest.raises(DataError) as refusal:
        read(lay_out(tmp_path, images("a.jpg")), input_format=name)
    assert f"{tmp_path} has no {FORMATS[name].looks_for}" in refusal.value.message
