"""`shardwright plan`"""

import os

from beam_pipeline.cli.convert import config_parser, parse, running

_ABOUT = """\
Shows what convert would write with the same flags, and writes nothing. OUTPUT may be left out.
It lists the whole input and converts a sample in memory, on this machine, whatever the --runner."""
_EXAMPLES = """\
  shardwright plan photos --image_size 224 --splits train:0.8,validation:0.2
  shardwright plan --config job.yaml"""


def main(arguments: list[str]) -> None:
    parser = config_parser("plan", _ABOUT, _EXAMPLES)
    parser.usage = "shardwright plan INPUT [OUTPUT] [options]"
    values, beam_flags = parse(parser, arguments, output=os.devnull)

    from beam_pipeline.cli import console

    with running(values, beam_flags) as (options, printing, _):
        from beam_pipeline.api.plan import plan
        from beam_pipeline.tools.plan import as_json, describe

        planned = plan(beam_args=options, **values)
    console.conclude(printing, as_json(planned), describe(planned), planned.warnings)
    if planned.would_fail and planned.config.strict:
        raise SystemExit(1)
