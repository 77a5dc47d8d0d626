"""Holds what `attach` and `features` share: they take Beam's flags, and run without Beam too."""

import contextlib
from collections.abc import Iterator
from typing import Any

from beam_pipeline.cli import bare_paths
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.base import Options, unknown_flag
from beam_pipeline.errors import UsageError
from beam_pipeline.imports import is_installed
from beam_pipeline.pipeline import quick_import


def parse(
    parser: FlagParser, model: type[Options], arguments: list[str], bare: str = ""
) -> tuple[dict[str, Any], Any]:
    """Returns the values of the command's own flags, and Beam's options or `()` if there are none.

    `bare` names the option that may be given without its flag.
    """
    values, others = parser.split(arguments)
    flags = [argument for argument in others if argument.startswith("-")]
    if flags and not is_installed("apache_beam"):
        name = flags[0].lstrip("-").partition("=")[0]
        raise UsageError(
            f"{unknown_flag(name, model.flags())}\nBeam's own flags need Apache Beam. In "
            "Shardwright's folder, run: pip install -r requirements/convert.txt"
        )
    paths, beam_flags = bare_paths.split_paths_from_flags(others)
    positional = []
    if paths and bare and bare not in values:
        values[bare] = paths.pop(0)
        positional.append(bare)
    options: Any = ()
    if beam_flags:
        from beam_pipeline.pipeline import runners

        options = runners.beam_options(beam_flags, our_flags=model.flags())
    if paths:
        parser.error(f"{paths[0]!r} belongs to no option")
    if bare and bare not in values:
        parser.error("DIR is missing")
    parser.record_command(values, positional, beam_flags)
    return values, options


@contextlib.contextmanager
def running(beam_options: Any, runs_user_code: bool = False) -> Iterator[None]:
    """Sets up the process for a run with the options that `parse` returned."""
    with contextlib.ExitStack() as stack:
        if beam_options:
            from beam_pipeline.cli import worker_noise
            from beam_pipeline.pipeline import runners

            if runners.starts_workers_here(beam_options):
                stack.enter_context(worker_noise.hold_back())
        elif is_installed("apache_beam"):
            quick_import.import_beam_for_local_run(arrow_needs_pandas=runs_user_code)
        yield
