"""`shardwright update`"""

from beam_pipeline.cli.convert import config_parser, run, split_arguments

_ABOUT = """\
Brings a data set up to date with its input. Images that stay keep their splits, label numbers and
stored pictures, and are not read again. It is convert --base DIR, with the input and options that
DIR recorded. A flag overrides one of those, and an empty value resets it. A --transform
must be given again."""
_EXAMPLES = """\
  shardwright update records                       in place
  shardwright update records --output records-v2   as a new version
  shardwright update gs://bucket/records --append  without copying the shards that stay whole
  shardwright update records --add week2           with another input, now and in later updates
  shardwright plan --base records                  what would change"""
_COMMON = ("output", "append", "add", "exclude", "input", "accept")


def main(arguments: list[str]) -> None:
    parser = config_parser("update", _ABOUT, _EXAMPLES, _COMMON)
    parser.usage = "shardwright update DIR [--output NEW] [--append] [options]"
    values, beam_flags = split_arguments(parser, arguments, first="base")
    if "base" not in values:
        parser.error("DIR is missing")
    run("update", values, beam_flags)
