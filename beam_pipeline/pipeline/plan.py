"""Runs the graph's metadata stages on this machine, and brings their results back."""

import functools
from collections import Counter
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.pipeline import runners, steps
from beam_pipeline.pipeline.base import read_base
from beam_pipeline.pipeline.order import OrderSamples
from beam_pipeline.pipeline.read import ReadBatches
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.pipeline.select import SelectSamples
from beam_pipeline.pipeline.survey import take_survey
from beam_pipeline.selection import lineage
from beam_pipeline.selection.size_sampler import SizeSampler


def read_metadata(config: Config, options: PipelineOptions, with_units: bool) -> dict[str, Any]:
    """The `sampler`, the `survey`, the `schema`, the `findings`, and if asked for, the `units`.

    With a base, also that `base` and the `foreseen` changes.

    Of Beam's options only those about credentials count, so no job can start elsewhere.
    """
    local = PipelineOptions([])
    for name in runners.CREDENTIAL_FLAGS:
        value = getattr(options.view_as(GoogleCloudOptions), name)
        setattr(local.view_as(GoogleCloudOptions), name, value)
    pipeline = runners.new_pipeline(local)
    base = read_base(pipeline, config, may_write=False)
    select = SelectSamples(config.view(SelectionOptions), base)
    samples = pipeline | ReadBatches(config)
    selected = samples | "Select" >> select
    batches = selected["batches"]
    sample = steps.merged(functools.partial(SizeSampler, config.seed), add=True)
    wanted = {name: selected[name] for name in ("schema", "findings")}
    wanted["sampler"] = batches | "Samples" >> beam.FlatMap(lambda batch: batch.items()) | sample
    wanted["survey"] = take_survey(samples, batches, config.view(SelectionOptions))
    if base:
        foreseen = batches | "Foresee" >> beam.Map(lambda samples: lineage.foresee(samples))
        wanted["foreseen"] = foreseen | "Changes" >> beam.CombineGlobally(
            lambda c: sum(c, Counter())
        )
        wanted["base"] = base.base
    if with_units or base:
        wanted["units"] = (batches | "Order" >> OrderSamples(config))["summaries"]
    results: dict[str, Any] = {"units": []}
    relay = Relay(results.__setitem__)
    for name, collection in wanted.items():
        _ = collection | name >> beam.Map(lambda value, key: relay.send(key, value), name)
    runners.run_to_end(pipeline)
    return results
