"""Runs the graph's metadata stages on this machine, and brings their results back."""

import functools
import pickle
import tempfile
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from apache_beam.pvalue import AsSingleton

from beam_pipeline.config.convert import Config
from beam_pipeline.pipeline import runners, steps
from beam_pipeline.pipeline.read import ReadSamples
from beam_pipeline.pipeline.select import Selected, SelectSamples
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection.size_sampler import SizeSampler
from beam_pipeline.sources.findings import Notes

_CREDENTIALS = ("no_auth", "impersonate_service_account", "gcp_oauth_scopes")


def survey_input(config: Config, options: PipelineOptions) -> tuple[SizeSampler, Schema, Notes]:
    """Of Beam's options only those about credentials count, so no job can start elsewhere."""
    local = PipelineOptions([])
    for name in _CREDENTIALS:
        value = getattr(options.view_as(GoogleCloudOptions), name)
        setattr(local.view_as(GoogleCloudOptions), name, value)
    pipeline = runners.new_pipeline(local)
    chosen = Selected(**(pipeline | ReadSamples(config) | SelectSamples(config)))
    # A graph returns nothing to its caller.
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        path = Path(folder, "survey")
        _ = (
            chosen.samples
            | "Survey" >> steps.merged(functools.partial(SizeSampler, config.seed), add=True)
            | "Save" >> beam.Map(_save, AsSingleton(chosen.schema), AsSingleton(chosen.notes), path)
        )
        runners.run_to_end(pipeline)
        return pickle.loads(path.read_bytes())


def _save(survey: SizeSampler, schema: Schema, notes: Notes, path: Path) -> None:
    path.write_bytes(pickle.dumps((survey, schema, notes)))
