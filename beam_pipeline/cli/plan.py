"""Implements `shardwright plan`, which shows what `convert` would write."""

import os

from beam_pipeline.cli.convert import config_parser, parse, prepare_run

_ABOUT = """\
Shows what convert would write with the same flags, and writes nothing. OUTPUT may be left out.
It lists the whole input and converts a sample of the images in memory. It always runs on this
machine, even with another --runner."""
_EXAMPLES = """\
  shardwright plan photos --image_size 224 --splits train:0.8,validation:0.2
  shardwright plan --config job.yaml"""


def main(arguments: list[str]) -> None:
    """Prints the plan, and exits with status 1 if `--strict` is set and the run would fail."""
    parser = config_parser("plan", _ABOUT, _EXAMPLES)
    parser.usage = "shardwright plan INPUT [OUTPUT] [options]"
    values, beam_flags = parse(parser, arguments, output=os.devnull)

    from beam_pipeline.cli import console

    with prepare_run(values, beam_flags) as (beam_options, printing, _):
        from beam_pipeline.api.plan import plan
        from beam_pipeline.tools.plan import as_json, describe

        planned = plan(beam_args=beam_options, **values)
    console.print_result(printing, as_json(planned), describe(planned), planned.warnings)
    if planned.would_fail and planned.config.strict:
        raise SystemExit(1)
