"""Each private name of a library that we use is still there, and its version has an upper bound.

Raise a bound only when these tests and the slow ones pass with the newer version.
"""

import csv
import io
import re
from pathlib import Path

import cloudpickle
import pytest
import requests
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.portability.portable_runner import JobServiceHandle, PortableRunner
from google.cloud import storage
from packaging.requirements import Requirement

from beam_pipeline.pipeline import runners
from beam_pipeline.sources.formats.parsing import delimited

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["apache-beam", "cloudpickle", "google-cloud-storage", "keras"])
def test_the_library_has_an_upper_bound(name):
    files = (ROOT / "requirements" / f"{kind}.txt" for kind in ("base", "convert", "train"))
    lines = [line for file in files for line in file.read_text().splitlines() if line[:1] != "#"]
    [requirement] = [each for each in map(Requirement, lines) if each.name == name]
    assert "<" in {bound.operator for bound in requirement.specifier}


def test_beams_flags_can_be_listed():
    assert {"--streaming", "--no_auth"} <= runners.switches()
    assert "--runner" not in runners.switches()


def test_the_local_runner_has_a_setting_for_its_cache():
    assert worker_handlers.STATE_CACHE_SIZE_MB >= 0


def test_a_job_service_can_be_started_and_waited_for_by_us():
    runner = PortableRunner()
    handle = runner.create_job_service_handle(
        None, runners.beam_options(["--job_server_timeout=7"])
    )
    assert callable(runner.create_job_service) and callable(runner.default_job_server)
    assert isinstance(handle, JobServiceHandle) and callable(handle.run) and handle.timeout == 7


def test_the_storage_client_has_a_session_and_a_cache_of_buckets():
    client = storage.Client.create_anonymous_client()
    assert isinstance(client._http, requests.Session)
    assert "_bucket_metadata_cache" in vars(client)


def test_keras_finds_layers_inside_other_layers():
    import keras

    from beam_pipeline.training.models.backbones import batch_normalizations

    inner = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.layers.TimeDistributed(inner)])
    assert inner not in model.layers and batch_normalizations(model) == [inner]


def test_cloudpickle_gives_a_class_its_random_id_as_the_last_argument_but_one():
    class Local:
        pass

    make_class, arguments, *_ = cloudpickle.Pickler(io.BytesIO()).reducer_override(Local)
    assert make_class.__name__.startswith("_make_skeleton_")
    assert re.fullmatch("[0-9a-f]{32}", arguments[-2])


def test_our_copy_of_the_csv_parser_has_a_limit_of_its_own():
    cell = "1" * (csv.field_size_limit() + 1)
    assert delimited.cells_of(f"a,{cell}", ",") == ["a", cell]
    with pytest.raises(csv.Error):
        next(csv.reader([cell]))
