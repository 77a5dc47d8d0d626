"""Implements `shardwright diff`, which compares two data sets."""

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import DiffOptions

_ABOUT = """\
Counts the images that were added, removed, changed, relabelled or moved to another split between
two data sets, from their manifests."""
_EXAMPLES = """\
  shardwright diff records-v1 records-v2
  shardwright diff records-v1 records-v2 --output changes.csv"""


def main(arguments: list[str]) -> None:
    """Prints how two data sets differ, and writes the differing images to `--output` if given."""
    parser = FlagParser("diff", DiffOptions, _ABOUT, _EXAMPLES, positional="old new")
    options = DiffOptions(**parser.parse_values(arguments))

    from beam_pipeline.cli import console
    from beam_pipeline.tools import diff

    difference, changed_images = diff.compare(options.old, options.new)
    if options.output:
        diff.write_csv(changed_images, options.output)
    json_value = difference.model_dump(mode="json")
    console.print_result(options, json_value, diff.describe(difference, changed_images))
