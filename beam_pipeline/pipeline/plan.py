"""Runs the part of the graph that comes before encoding, for the `plan` command."""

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
    """What is known about a conversion before any image is encoded."""

    decision: Decision
    forecast: Forecast
    # Says how the data set in the output differs from the wanted one.
    difference: Difference


def read_metadata(config: Config, options: PipelineOptions, has_output: bool) -> Metadata:
    """Lists the input and selects the rows on this machine, and returns what was decided.

    Only the credential flags of `options` are used, so no job can start elsewhere. `has_output`
    says whether the output has a commit to compare the rows with.
    """
    pipeline = runners.new_pipeline(_credentials_only(options))
    selected = select(pipeline | ReadRows(config), config, may_write=False)
    decisions = prepare.decide(selected, config, may_write=False)
    forecasts = steps.for_each(selected.rows, "Forecast", _forecast, sums={"forecast": Forecast})
    # Without an output to compare with, there are no unit summaries and no matching rows.
    comparison: list[Any] = [[], 0]
    if has_output:
        ordered = prepare.order(selected.rows, decisions, config.seed)
        comparison = [ordered.summaries, ordered.matching_rows]

    results: list[Any] = []
    relay = Relay(results.extend)
    steps.once(
        pipeline,
        "Report",
        _send_to_caller,
        relay,
        steps.only_value(decisions["decided"]),
        steps.total(Forecast, forecasts["forecast"]),
        *comparison,
        # Every step needs a tag, even if it yields nothing.
        tags=["nothing"],
    )
    runners.run_to_end(pipeline)

    decided, forecast, units, matching_rows = results
    difference = decided.decision.wanted.difference(units, decided.candidate, matching_rows)
    return Metadata(decided.decision, forecast, difference)


def _credentials_only(options: PipelineOptions) -> PipelineOptions:
    """Returns the options of a local run that has the same credentials."""
    local = PipelineOptions([])
    for name in runners.CREDENTIAL_FLAGS:
        value = getattr(options.view_as(GoogleCloudOptions), name)
        setattr(local.view_as(GoogleCloudOptions), name, value)
    return local


def _forecast(rows: pa.Table) -> steps.Outputs:
    """Yields the rows under `forecast`, whose sum is a `Forecast`."""
    yield "forecast", rows


def _send_to_caller(relay: Relay, *results: Any) -> None:
    relay.send(results)
