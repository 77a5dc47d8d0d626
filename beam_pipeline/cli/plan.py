"""`shardwright plan`"""

import os

from beam_pipeline.cli.convert import Flags, config_parser

_ABOUT = """\
Shows what convert would write with the same flags, and writes nothing. --output may be left out.
It lists the whole input and converts a sample in memory, on this machine, whatever the --runner."""
_EXAMPLES = """\
  shardwright plan --input photos --image_size 224 --splits train:0.8,validation:0.2
  shardwright plan --config job.yaml"""


def main(arguments: list[str]) -> None:
    parser = config_parser("plan", _ABOUT, _EXAMPLES, Flags)
    parser.usage = "shardwright plan --input PATH [options]"
    values, beam_flags = parser.split(arguments)

    from beam_pipeline.cli import console, process
    from beam_pipeline.config.file import with_config_file

    if not beam_flags:  # Wrong usage shows before Beam's slow import.
        values = with_config_file(values)
        Flags(**{"output": os.devnull} | values)
    process.prepare(bool(beam_flags))
    with console.reporting():
        from beam_pipeline.api.plan import plan
        from beam_pipeline.tools.plan import describe

        planned = plan(beam_args=beam_flags, **values)
    console.show(describe(planned))
