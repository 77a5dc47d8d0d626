"""`shardwright verify`"""

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import VerifyOptions
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.errors import DataError
from beam_pipeline.tools.text import byte_size, counted
from beam_pipeline.tools.verify import find_problems

_ABOUT = (
    "Checks each shard's size, record count and checksums, and looks for missing and stray ones."
)
_EXAMPLES = """\
  shardwright verify records
  shardwright verify gs://bucket/records --decode"""
_MOST_SHOWN = 20


def main(arguments: list[str]) -> None:
    parser = FlagParser("verify", VerifyOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = VerifyOptions(**parser.values(arguments))
    stats = read_stats(options.folder)
    if problems := find_problems(options.folder, stats, options.decode):
        heading = f"{options.folder} has {counted(len(problems), 'problem')}:"
        raise DataError(
            "\n  ".join([heading, *problems[:_MOST_SHOWN]])
            + "\nRemove stray shards. Restore other files, or convert again with --overwrite."
        )
    records = sum(shard.count for shard in stats.shards)
    print(
        f"OK: {counted(records, 'record')} in {counted(len(stats.shards), 'shard')}, "
        f"{byte_size(sum(shard.bytes for shard in stats.shards))}"
        + (", all decoded." if options.decode else ".")
    )
