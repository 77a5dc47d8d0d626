"""Implements `shardwright bench`, which measures how fast this machine makes batches."""

import dataclasses

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.bench import BenchOptions

_ABOUT = """\
Measures how many images a second this machine turns into training batches, and finds what limits
them: storage, decoding or augmentation. It needs no accelerator."""
_EXAMPLES = """\
  shardwright bench records --image_size 224 --augment resized_crop,flip
  shardwright bench gs://bucket/records --batch_size 1024 --workers 48 --json"""


def main(arguments: list[str]) -> None:
    """Times each stage of the reader, and prints the rates and the limit."""
    parser = FlagParser("bench", BenchOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = BenchOptions(**parser.parse_values(arguments))

    from beam_pipeline.cli import console
    from beam_pipeline.tools import bench

    with console.reporting(options.quiet or options.as_json):
        speed = bench.measure(options)
    advice = bench.advice(speed, options)
    as_json = dataclasses.asdict(speed) | {"limit": speed.limit, "advice": advice}
    console.print_result(options, as_json, bench.describe(speed, advice))
