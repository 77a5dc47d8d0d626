"""`shardwright convert`"""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

from beam_pipeline.cli import bare_paths
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.convert import Config
from beam_pipeline.config.file import with_config_file
from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.config.submit import SubmitOptions
from beam_pipeline.encoding import allocator
from beam_pipeline.progress import Progress

_log = logging.getLogger(__name__)
_ABOUT = """\
Turns images into globally shuffled, size-balanced TFRecord shards and a stats.json.
INPUT and OUTPUT stand for --input and --output.
Beam's own flags (--runner, --project, --region, ...) are passed on."""
_EXAMPLES = """\
  shardwright convert photos records --image_size 224
  shardwright convert --input flowers --output records --image_size 192,512 --layout kaggle \\
      --splits train:0.8,validation:0.2
  shardwright convert --input gs://bucket/photos --output gs://bucket/records --image_size 224 \\
      --runner DataflowRunner --project P --region R --temp_location gs://bucket/temp"""
_COMMON = (
    *("input", "output", "image_size", "fit", "image_format", "splits"),
    *("include", "duplicates", "limit", "container", "num_shards", "overwrite"),
)


class Flags(PrintOptions, SubmitOptions, Config):
    """Everything that `convert` takes beside Beam's flags."""


def config_parser(
    command: str, about: str, examples: str, common: Sequence[str] = _COMMON
) -> FlagParser:
    parser = FlagParser(command, Flags, about, examples, common=common)
    parser.usage = f"shardwright {command} INPUT OUTPUT [options]"
    parser.groups["Run"].add_argument(
        "--config", metavar="FILE", help="A YAML file of these options. Flags win."
    )
    return parser


def split_arguments(
    parser: FlagParser, arguments: list[str], first: str = "input"
) -> tuple[dict, list[str]]:
    """Returns the values of our own flags, and Beam's flags. A bare path is the option `first`."""
    values, others = parser.split(arguments)
    with_flags = set(values)
    beam_flags = bare_paths.take(others, arguments, values, first)
    parser.note_command(values, [name for name in values if name not in with_flags], beam_flags)
    return values, beam_flags


def parse(parser: FlagParser, arguments: list[str], **defaults: str) -> tuple[dict, list[str]]:
    """As `split_arguments`, but it also checks the values where that needs no Beam."""
    values, beam_flags = split_arguments(parser, arguments)
    # Wrong usage shows before Beam's slow import. A misspelt flag is the likelier cause, though.
    if not beam_flags:
        values = with_config_file(values)
        if "input" in values or "base" not in values:
            Flags(**defaults | values)
    return values, beam_flags


@contextlib.contextmanager
def running(values: dict, beam_flags: list[str]) -> Iterator[tuple[Any, PrintOptions, Progress]]:
    """Gives Beam's options. It adds those of a `--config` file, which may lie in a bucket."""
    # A library call leaves this out, because its process is the caller's.
    allocator.tune_process()
    from beam_pipeline.cli import console
    from beam_pipeline.pipeline import runners

    options = runners.beam_options(beam_flags)
    with runners.credentials_of(options):
        values |= with_config_file(values)
    values.pop("config", None)
    printing = PrintOptions.taken_from(values)
    with console.reporting(printing.quiet) as progress:
        yield options, printing, progress


def main(arguments: list[str]) -> None:
    run("convert", *parse(config_parser("convert", _ABOUT, _EXAMPLES), arguments))


def run(command: str, values: dict, beam_flags: list[str]) -> None:
    """Calls the function of that name, and prints its result."""
    started = time.monotonic()

    from beam_pipeline.cli import console
    from beam_pipeline.dataset.stats import Stats
    from beam_pipeline.tools import inspect

    with running(values, beam_flags) as (options, printing, progress):
        from beam_pipeline.api import convert as functions
        from beam_pipeline.cli import worker_noise
        from beam_pipeline.pipeline import runners

        is_noisy = runners.starts_workers_here(options)
        with worker_noise.held_back() if is_noisy else contextlib.nullcontext():
            result = getattr(functions, command)(beam_args=options, progress=progress, **values)
        if isinstance(result, Stats):
            _log.info("Done in %.1f s.\n", time.monotonic() - started)
    if isinstance(result, Stats):
        folder = values.get("output") or values["base"]
        tables, warnings = inspect.summary(result, folder), inspect.warnings(result, folder)
        console.conclude(printing, result.model_dump(mode="json"), tables, warnings)
    elif printing.as_json:
        console.print_json(result and {"id": result.id, "url": result.url})
    elif result:
        print(result.id)
