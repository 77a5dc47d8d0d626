"""What every annotation format must do. A new one needs an example in `support.annotated`."""

import pickle

import pytest

from beam_pipeline import Config
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sources.detect import FORMATS
from beam_pipeline.sources.probe import InputProbe
from tests.support.annotated import BOX_SETS, TRUE_BOXES, box_set, boxes, images, lay_out, read

pytestmark = pytest.mark.parametrize("name", FORMATS)


def probe_of(folder):
    return InputProbe(Config(input=folder, output="/nowhere").view(SourceOptions))


def test_it_alone_recognises_its_folder(name, tmp_path):
    probe = probe_of(box_set(tmp_path, name)[0])
    assert [other for other, each in FORMATS.items() if each.find(probe)] == [name]


@pytest.mark.parametrize("flag", [True, False], ids=["named", "detected"])
def test_it_gives_the_true_boxes(name, tmp_path, flag):
    samples, found = read(box_set(tmp_path, name)[0], input_format=name if flag else "auto")
    assert (boxes(samples), found.metadata.input_formats) == (TRUE_BOXES, {name})


def test_it_alone_claims_its_file(name, tmp_path):
    [evidence, *_] = FORMATS[name].find(probe_of(box_set(tmp_path, name)[0]))
    for path in (str(tmp_path / file) for file in BOX_SETS[name] if not file.endswith(".txt")):
        claimants = [other for other, each in FORMATS.items() if each.claims and each.claims(path)]
        assert claimants == [name] * (path == evidence)
        if claimants:
            assert boxes(read(path)[0]) == TRUE_BOXES


def test_its_tasks_can_go_to_another_worker(name, tmp_path):
    probe = probe_of(box_set(tmp_path, name)[0])
    for task in FORMATS[name].plan(probe, FORMATS[name].find(probe)).tasks:
        assert len(list(pickle.loads(pickle.dumps(task)).run())) == len(list(task.run())) > 0


def test_it_says_what_it_missed_in_a_folder_of_images(name, tmp_path):
    with pytest.raises(DataError) as refusal:
        read(lay_out(tmp_path, images("a.jpg")), input_format=name)
    assert f"{tmp_path} has no {FORMATS[name].looks_for}" in refusal.value.message
