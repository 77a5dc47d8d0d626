"""Implements `shardwright inspect`, which prints what a data set holds."""

import sys

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import InspectOptions
from beam_pipeline.dataset.published import read_stats

_ABOUT = """\
Prints a data set's classes, record keys, first records, splits and shards.
With --id, it prints everything that is known about one image."""
_EXAMPLES = """\
  shardwright inspect records
  shardwright inspect records --records 20
  shardwright inspect records --id cats/1.jpg
  shardwright inspect gs://bucket/records --json"""


def main(arguments: list[str]) -> None:
    """Prints the details of a data set, or of the one image that `--id` names."""
    parser = FlagParser("inspect", InspectOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = InspectOptions(**parser.parse_values(arguments))
    stats = read_stats(options.folder)
    if options.as_json and options.id is None:
        sys.stdout.write(stats.to_json().decode())
        return

    from beam_pipeline.cli import console
    from beam_pipeline.tools import inspect

    if options.id is None:
        details = inspect.details(stats, options.folder, options.records)
        console.print_result(options, None, details, inspect.warnings(stats, options.folder))
        return

    from beam_pipeline.tools import lookup

    row = lookup.find_row(options.folder, stats, options.id)
    if options.as_json:
        console.print_json(row)
    elif not options.quiet:
        console.show(lookup.describe(row, options.folder))
