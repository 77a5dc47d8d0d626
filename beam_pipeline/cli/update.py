"""Implements `shardwright update`, which brings a data set up to date with its input."""

from beam_pipeline.cli.convert import config_parser, run, split_arguments

_ABOUT = """\
Brings a data set up to date with its input. Unchanged images are not read again, and they keep
their splits, label numbers and stored pixels.
This is the same as convert --base DIR, with the input and options that DIR recorded. A flag
overrides the recorded option, and an empty value resets it. A --transform or a --reader must be
given again."""
_EXAMPLES = """\
  shardwright update records                       in place
  shardwright update records --output records-v2   as a new version
  shardwright update gs://bucket/records --append  without rewriting the unaffected shards
  shardwright update records --add week2           with another input, now and in later updates
  shardwright plan --base records                  what would change"""
# The options that --help shows first.
_COMMON = ("output", "append", "add", "exclude", "input", "accept")


def main(arguments: list[str]) -> None:
    """Updates a data set, and prints its summary."""
    parser = config_parser("update", _ABOUT, _EXAMPLES, _COMMON)
    parser.usage = "shardwright update DIR [--output NEW] [--append] [options]"
    values, beam_flags = split_arguments(parser, arguments, first="base")
    if "base" not in values:
        parser.error("DIR is missing")
    run("update", values, beam_flags)
