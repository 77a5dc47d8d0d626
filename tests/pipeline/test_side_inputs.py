"""No collection is both a side input and read as a main input. `pipeline.steps` says why."""

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.worker.bundle_processor import DATA_INPUT_URN

from beam_pipeline import Config, ReadSamples, WriteDataset, convert
from tests.support.annotated import lay_out
from tests.support.versions import jpeg

CLEANING = {"exclude": "ids.txt", "rename_classes": "a=c", "max_per_class": 5, "limit": 9}
GROUPS = {"input": "in/rows.csv", "group_by": "camera", "folds": 2}
GRAPHS = {
    "plain": {},
    "cleaned": CLEANING | {"splits": "train:0.5,test:0.5", "duplicates": "drop_leaks"},
    "replacing": GROUPS | {"output": "old", "overwrite": True, "duplicates": "drop"},
    "updated": {"base": "old", "exclude": "ids.txt"},
    "updated in groups": CLEANING | GROUPS | {"base": "old", "append": True},
    "added to": CLEANING | {"base": "old", "add": "more", "duplicates": "drop_near"},
}


class InspectedError(Exception):
    """Ends a run once its stages are known. It holds the collections that are used both ways."""


class InspectingRunner(FnApiRunner):
    def run_stages(self, stage_context, stages):
        side_inputs = {name for stage in stages for name in stage.side_inputs()}
        steps = [step for stage in stages for step in stage.transforms]
        read = {n for s in steps if s.spec.urn == DATA_INPUT_URN for n in s.outputs.values()}
        assert side_inputs and read
        collections = stage_context.components.pcollections
        raise InspectedError([collections[name].unique_name for name in side_inputs & read])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {f"in/{'ab'[n % 2]}/{n}.jpg": jpeg(n) for n in range(4)}
    folder = lay_out(tmp_path_factory.mktemp("project"), files | {"ids.txt": "a/0.jpg"})
    convert(folder / "in", folder / "old")
    return folder


@pytest.mark.parametrize("name", GRAPHS)
def test_no_side_input_is_also_a_main_input(name, project, monkeypatch):
    monkeypatch.chdir(project)
    config = Config(**{"input": "in", "output": "out"} | GRAPHS[name])
    pipeline = beam.Pipeline(InspectingRunner())
    _ = pipeline | ReadSamples(config) | WriteDataset(config)
    with pytest.raises(InspectedError) as raised:
        pipeline.run()
    assert raised.value.args == ([],)
