"""Runs only the reading of an input, for `extract --from_sources`."""

import pyarrow as pa

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.pipeline import runners, steps
from beam_pipeline.pipeline.read import ReadRows
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.selection import class_edits

_COLUMNS = [*manifest.SCHEMA.names, *manifest.WORKING.names]


def read_input(config: Config) -> pa.Table:
    """Lists and parses the input on this machine, and returns its rows after any class edits."""
    pieces: list[pa.Table] = []
    relay = Relay(pieces.append)
    pipeline = runners.new_pipeline(runners.beam_options([]))
    # Every step needs a tag, even if it yields nothing.
    steps.for_each(pipeline | ReadRows(config), "Collect", _send_to_caller, relay, tags=["nothing"])
    runners.run_to_end(pipeline)

    options = config.view(SelectionOptions)
    if class_edits.are_asked_for(options):
        edits = class_edits.read_edits(options)
        pieces = [class_edits.edit(rows, edits)[0] for rows in pieces]
    no_rows = manifest.new_rows(0, {})
    return pa.concat_tables(rows.select(_COLUMNS) for rows in [no_rows, *pieces])


def _send_to_caller(rows: pa.Table, relay: Relay) -> None:
    relay.send(rows)
