"""`shardwright verify`"""

import json

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import VerifyOptions
from beam_pipeline.dataset import commits, layout
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.tools.text import byte_size, counted

_ABOUT = """\
Reads every record, and checks the shards, the manifest, stats.json and the side files against them
and against the commit. It also looks for missing and stray files."""
_EXAMPLES = """\
  shardwright verify records
  shardwright verify gs://bucket/records --decode"""
_MOST_SHOWN = 20


def main(arguments: list[str]) -> None:
    parser = FlagParser("verify", VerifyOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = VerifyOptions(**parser.values(arguments))

    from beam_pipeline.tools.verify import find_problems

    try:
        stats = read_stats(options.folder)
    except DataError as error:
        _print_json(options, [error.message], {})
        raise
    problems = find_problems(options.folder, stats, options.decode)
    records, size = sum(s.count for s in stats.shards), sum(s.bytes for s in stats.shards)
    _print_json(options, problems, {"records": records, "shards": len(stats.shards), "bytes": size})
    if problems:
        heading = f"{options.folder} has {counted(len(problems), 'problem')}:"
        raise DataError(
            "\n  ".join([heading, *problems[:_MOST_SHOWN]])
            + "\nRemove stray files. Restore the others, or convert again with --overwrite."
        )
    if not options.as_json and not options.quiet:
        print(
            f"OK: {counted(records, 'record')} in {counted(len(stats.shards), 'shard')}, "
            f"{byte_size(size)}{', all decoded' * options.decode}.{_not_checked(options, stats)}"
        )


def _print_json(options: VerifyOptions, problems: list[str], totals: dict[str, int]) -> None:
    if options.as_json:
        print(json.dumps({"ok": not problems, "problems": problems, **totals}, indent=1))


def _not_checked(options: VerifyOptions, stats: Stats) -> str:
    there = {layout.MANIFEST: stats.manifest, layout.COMMITS: commits.last_number(options.folder)}
    absent = " and no ".join(name for name, found in there.items() if not found)
    return absent and f" It has no {absent} to check."
