"""Implements `shardwright inspect`, which prints what a data set holds."""

import dataclasses
import sys

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import InspectOptions
from beam_pipeline.dataset.published import one_version, read_stats
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, StorageError

_ABOUT = """\
Prints a data set's version, classes, record keys, attached columns, first records and shards.
With --id, it prints everything that is known about one image.
With --where, it counts the images that match a condition, and prints the first of them."""
_EXAMPLES = """\
  shardwright inspect records
  shardwright inspect records --records 20
  shardwright inspect records --id cats/1.jpg
  shardwright inspect records --where "source_width < 200"
  shardwright inspect gs://bucket/records --json"""
# An older data set stores no version, and computing it reads all of the shards.
_MOST_BYTES_FOR_A_VERSION = 200_000_000


def main(arguments: list[str]) -> None:
    """Prints the details of a data set, or of the images that `--id` or `--where` selects."""
    parser = FlagParser("inspect", InspectOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = InspectOptions(**parser.parse_values(arguments))
    stats = read_stats(options.folder)
    if options.id is not None:
        _print_image(options, stats, options.id)
    elif options.where is not None:
        _print_matches(options, stats, options.where)
    else:
        _print_data_set(options, stats)


def _print_data_set(options: InspectOptions, stats: Stats) -> None:
    if not stats.version and stats.bytes_out <= _MOST_BYTES_FOR_A_VERSION:
        stats = _with_version(options.folder, stats)
    from beam_pipeline.cli import console
    from beam_pipeline.tools import inspect

    if options.as_json:
        sys.stdout.write(inspect.as_json(stats, options.folder))
        return
    details = inspect.details(stats, options.folder, options.records)
    console.print_result(options, None, details, inspect.warnings(stats, options.folder))


def _with_version(folder: str, stats: Stats) -> Stats:
    """Returns an older data set's stats with its version, or unchanged if it cannot be read.

    All else that `inspect` prints needs only `stats.json`.
    """
    from beam_pipeline.dataset.version import of_records

    try:
        with one_version(folder):
            return stats.model_copy(update={"version": of_records(folder, stats)})
    except (DataError, StorageError):
        return stats


def _print_image(options: InspectOptions, stats: Stats, name: str) -> None:
    from beam_pipeline.cli import console
    from beam_pipeline.tools import lookup

    row = lookup.find_row(options.folder, stats, name)
    console.print_result(options, row, lookup.describe(row, options.folder, stats))


def _print_matches(options: InspectOptions, stats: Stats, where: str) -> None:
    from beam_pipeline.cli import console
    from beam_pipeline.tools import lookup

    first = lookup.first_matches(options.folder, stats, where, options.records)
    console.print_result(options, dataclasses.asdict(first), lookup.describe_matches(first))
