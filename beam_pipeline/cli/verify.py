"""Implements `shardwright verify`, which checks that a data set is complete and consistent."""

import json

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import VerifyOptions
from beam_pipeline.dataset import commits, layout
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.tools.text import byte_size, counted

_ABOUT = """\
Reads every record, and checks that the shards, the manifest, stats.json and the side files agree
with the records and with the commit file. It also checks the version, and looks for missing and
stray files."""
_EXAMPLES = """\
  shardwright verify records
  shardwright verify gs://bucket/records --decode"""
_MAX_PROBLEMS_SHOWN = 20


def main(arguments: list[str]) -> None:
    """Verifies a data set, and prints its totals or raises DataError with the problems."""
    parser = FlagParser("verify", VerifyOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = VerifyOptions(**parser.parse_values(arguments))

    from beam_pipeline.tools.verify import find_problems

    try:
        stats = read_stats(options.folder)
    except DataError as error:
        _print_json_if_asked(options, [error.message], {})
        raise
    problems = find_problems(options.folder, stats, options.decode)
    records = sum(shard.count for shard in stats.shards)
    total_bytes = sum(shard.bytes for shard in stats.shards)
    totals = {"records": records, "shards": len(stats.shards), "bytes": total_bytes}
    _print_json_if_asked(options, problems, totals)
    if problems:
        heading = f"{options.folder} has {counted(len(problems), 'problem')}:"
        raise DataError(
            "\n  ".join([heading, *problems[:_MAX_PROBLEMS_SHOWN]])
            + "\nRemove stray files. Restore the others, or convert again with --overwrite."
        )
    if not options.as_json and not options.quiet:
        decoded = ", all decoded" if options.decode else ""
        print(
            f"OK: {counted(records, 'record')} in {counted(len(stats.shards), 'shard')}, "
            f"{byte_size(total_bytes)}{decoded}.{_describe_unchecked(options.folder, stats)}"
        )


def _print_json_if_asked(
    options: VerifyOptions, problems: list[str], totals: dict[str, int]
) -> None:
    if options.as_json:
        print(json.dumps({"ok": not problems, "problems": problems, **totals}, indent=1))


def _describe_unchecked(folder: str, stats: Stats) -> str:
    """Returns a sentence to append if the data set has no manifest or no commits, else ""."""
    absent = []
    if not stats.manifest:
        absent.append(layout.MANIFEST)
    if not commits.last_number(folder):
        absent.append(layout.COMMITS)
    if not absent:
        return ""
    return f" It has no {' and no '.join(absent)} to check."
