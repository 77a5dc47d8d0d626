"""Runs the graph's steps that need no pixel on this machine, and brings their results back."""

from typing import Any, NamedTuple

import pyarrow as pa
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions

from beam_pipeline.config.convert import Config
from beam_pipeline.pipeline import prepare, runners, steps
from beam_pipeline.pipeline.read import ReadRows
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.pipeline.select import select
from beam_pipeline.selection.forecast import Forecast
from beam_pipeline.writing.decision import Decision
from beam_pipeline.writing.overwrite import Difference


class Metadata(NamedTuple):
    decision: Decision
    forecast: Forecast
    difference: Difference


def read_metadata(config: Config, options: PipelineOptions, has_output: bool) -> Metadata:
    """Of Beam's options only those about credentials count, so no job can start elsewhere.

    `has_output` says whether the output has a commit to compare with.
    """
    local = PipelineOptions([])
    for name in runners.CREDENTIAL_FLAGS:
        value = getattr(options.view_as(GoogleCloudOptions), name)
        setattr(local.view_as(GoogleCloudOptions), name, value)
    pipeline = runners.new_pipeline(local)
    selected = select(pipeline | ReadRows(config), config, may_write=False)
    decided = prepare.decide(selected, config, may_write=False)
    forecasts = steps.for_each(selected.rows, "Forecast", _forecast, sums={"forecast": Forecast})
    compared = prepare.order(selected.rows, decided, config.seed)[1:] if has_output else ([], 0)
    results: list[Any] = []
    relay = Relay(results.extend)
    known = steps.one(decided["decided"]), steps.total(Forecast, forecasts["forecast"]), *compared
    steps.once(pipeline, "Report", _report, relay, *known, tags=["nothing"])
    runners.run_to_end(pipeline)
    (decision, candidate, _), forecast, units, same = results
    return Metadata(decision, forecast, decision.wanted.difference(units, candidate, same))


def _forecast(rows: pa.Table) -> steps.Outputs:
    yield "forecast", rows


def _report(relay: Relay, *results: Any) -> None:
    relay.send(results)
