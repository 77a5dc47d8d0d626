"""`shardwright diff`"""

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import DiffOptions

_ABOUT = """\
Counts the images that were added, removed, changed, relabelled or moved to another split between
two data sets, from their manifests."""
_EXAMPLES = """\
  shardwright diff records-v1 records-v2
  shardwright diff records-v1 records-v2 --output changes.csv"""


def main(arguments: list[str]) -> None:
    parser = FlagParser("diff", DiffOptions, _ABOUT, _EXAMPLES, positional="old new")
    options = DiffOptions(**parser.values(arguments))

    from beam_pipeline.cli import console
    from beam_pipeline.tools import diff

    found, images = diff.compare(options.old, options.new)
    if options.output:
        diff.write_csv(images, options.output)
    console.conclude(options, found.model_dump(mode="json"), diff.describe(found, images), ())
