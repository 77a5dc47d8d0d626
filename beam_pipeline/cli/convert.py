"""Implements `shardwright convert`, and the parts of it that `update` and `plan` share."""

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
from beam_pipeline.pipeline import quick_import
from beam_pipeline.progress import Progress

_log = logging.getLogger(__name__)
_ABOUT = """\
Turns images into globally shuffled, size-balanced TFRecord shards and a stats.json.
INPUT and OUTPUT stand for --input and --output.
Beam's own flags (--runner, --project, --region, ...) are passed on."""
_EXAMPLES = """\
  shardwright convert photos records --image_size 224
  shardwright convert pets ~/tensorflow_datasets/pets/1.0.0 --layout tfds
  shardwright convert --input flowers --output records --image_size 192,512 --layout kaggle \\
      --splits train:0.8,validation:0.2
  shardwright convert --input gs://bucket/photos --output gs://bucket/records --image_size 224 \\
      --runner DataflowRunner --project P --region R --temp_location gs://bucket/temp"""
# The options that --help shows first.
_COMMON = (
    "input",
    "output",
    "image_size",
    "fit",
    "image_format",
    "splits",
    "include",
    "duplicates",
    "limit",
    "container",
    "num_shards",
    "overwrite",
)
# The options that run the user's own code, which may need any part of Beam.
_USER_CODE = {"transform", "reader"}


class Flags(PrintOptions, SubmitOptions, Config):
    """All options of `shardwright convert`, apart from Beam's own flags and `--config`."""


def config_parser(
    command: str, about: str, examples: str, common: Sequence[str] = _COMMON
) -> FlagParser:
    """Returns the parser of a command that takes the options of `convert`, and `--config`."""
    parser = FlagParser(command, Flags, about, examples, common=common)
    parser.usage = f"shardwright {command} INPUT OUTPUT [options]"
    parser.groups["Run"].add_argument(
        "--config", metavar="FILE", help="A YAML file of these options. Flags override it."
    )
    return parser


def split_arguments(
    parser: FlagParser, arguments: list[str], first: str = "input"
) -> tuple[dict, list[str]]:
    """Returns the values of Shardwright's own flags, and the flags that are left for Beam.

    The first path without a flag is the option `first`, and the second is the output. The command
    is recorded, so that a stop can print it.
    """
    values, others = parser.split(arguments)
    given_with_flags = set(values)
    beam_flags = bare_paths.take(others, arguments, values, first)
    positional = [name for name in values if name not in given_with_flags]
    parser.record_command(values, positional, beam_flags)
    return values, beam_flags


def parse(parser: FlagParser, arguments: list[str], **defaults: str) -> tuple[dict, list[str]]:
    """Returns the option values and Beam's flags, which it splits as `split_arguments` does.

    The values are also validated, if that needs no Beam. In that case they include those of the
    config file.

    `defaults` stand in for required options during the validation only.
    """
    values, beam_flags = split_arguments(parser, arguments)
    # Validating here reports wrong usage before Beam's slow import. If flags are left over, one of
    # them may be a misspelt option, which is the better error to report and takes Beam to find.
    if not beam_flags:
        values = with_config_file(values)
        if "input" in values or "base" not in values:
            Flags(**defaults | values)
    return values, beam_flags


@contextlib.contextmanager
def prepare_run(
    values: dict, beam_flags: list[str]
) -> Iterator[tuple[Any, PrintOptions, Progress]]:
    """Sets up the process, and yields Beam's options, the print options and a progress callback.

    It changes `values` in place: it adds the options of a `--config` file, which may be in a
    bucket, and removes the print options.
    """
    # Only the command tunes the process. In a library call, the process belongs to the caller.
    allocator.tune_process()
    if not beam_flags:
        _add_config_file(values)
        if _USER_CODE.isdisjoint(values):
            quick_import.import_beam_for_local_run()
    from beam_pipeline.cli import console
    from beam_pipeline.pipeline import runners

    options = runners.beam_options(beam_flags)
    with runners.credentials_of(options):
        _add_config_file(values)
    printing = PrintOptions.pop_from(values)
    with console.reporting(printing.quiet) as progress:
        yield options, printing, progress


def _add_config_file(values: dict) -> None:
    """Replaces any `config` by that file's options, so that a pipe is never read a second time."""
    values |= with_config_file(values)
    values.pop("config", None)


def main(arguments: list[str]) -> None:
    """Converts images to a data set, and prints its summary."""
    parser = config_parser("convert", _ABOUT, _EXAMPLES)
    values, beam_flags = parse(parser, arguments)
    run("convert", values, beam_flags)


def run(command: str, values: dict, beam_flags: list[str]) -> None:
    """Calls the API function `command`, which is "convert" or "update", and prints its result."""
    start_time = time.monotonic()

    from beam_pipeline.cli import console
    from beam_pipeline.dataset.stats import Stats
    from beam_pipeline.tools import inspect

    with prepare_run(values, beam_flags) as (beam_options, printing, progress):
        from beam_pipeline.api import convert as api
        from beam_pipeline.cli import worker_noise
        from beam_pipeline.pipeline import runners

        function = getattr(api, command)
        with contextlib.ExitStack() as stack:
            if runners.starts_workers_here(beam_options):
                stack.enter_context(worker_noise.hold_back())
            result = function(beam_args=beam_options, progress=progress, **values)
        if isinstance(result, Stats):
            _log.info("Done in %.1f s.\n", time.monotonic() - start_time)

    # The result is the data set's stats, a Dataflow job, or None if no job was submitted.
    if isinstance(result, Stats):
        folder = values.get("output") or values["base"]
        summary = inspect.summary(result, folder)
        warnings = inspect.warnings(result, folder)
        console.print_result(printing, result.model_dump(mode="json"), summary, warnings)
    else:
        console.print_job(printing, result)
