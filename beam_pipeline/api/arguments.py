"""The arguments that `convert`, `update` and `plan` share."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from apache_beam.options.pipeline_options import PipelineOptions, TestOptions

from beam_pipeline import stops, storage
from beam_pipeline.config.convert import Config
from beam_pipeline.config.file import with_config_file
from beam_pipeline.config.inherited import with_options_of_base, with_options_of_inputs
from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.config.submit import SubmitOptions
from beam_pipeline.config.tools import FolderOptions
from beam_pipeline.config.values import parse_inputs
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.image.encode import check_image_size
from beam_pipeline.errors import ShardwrightError, UsageError
from beam_pipeline.pipeline import runners
from beam_pipeline.selection.base import read_base_stats
from beam_pipeline.writing import commit

Path = str | os.PathLike[str]
Inputs = Path | Sequence[Path]
BeamArguments: TypeAlias = Sequence[str] | PipelineOptions


class Request(NamedTuple):
    config: Config
    submit: SubmitOptions
    beam: PipelineOptions


@contextlib.contextmanager
def handling(
    input: Inputs | None,
    output: Path | None,
    beam_args: BeamArguments,
    options: dict[str, Any],
    command: Literal["convert", "update", "plan"] = "convert",
) -> Iterator[Request]:
    """The checked arguments. Within it, buckets are opened with the credentials that they name."""
    paths = {name: path for name, path in {"input": input, "output": output}.items() if path}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_root_logger_kept())
        stack.enter_context(stops.completing(_as_command(command, paths | options, beam_args)))
        if not isinstance(beam_args, PipelineOptions):
            beam_args = runners.beam_options(beam_args)
        stack.enter_context(runners.credentials_of(beam_args))
        values = with_config_file(options | paths)
        beam_args, processes = runners.on_own_pool(beam_args)
        if processes:
            values.setdefault("workers", processes)
        submit = SubmitOptions.taken_from(values)
        PrintOptions.taken_from(values)
        if base := values.get("base"):
            values = _with_base(values, FolderOptions(folder=base).folder, command)
        if command != "update" and submit.preflight and not beam_args.view_as(TestOptions).dry_run:
            values = _with_data_sets(values)
        if command == "plan":
            values.setdefault("output", os.devnull)
        config = Config(**values)
        check_image_size(config.image_size, config.fit, config.channels)
        yield Request(config, submit, beam_args)


def _as_command(name: str, options: dict[str, Any], beam_args: BeamArguments) -> stops.Command:
    """Returns the command line that does what this call does."""
    if isinstance(beam_args, PipelineOptions):
        beam_args = runners.flags_to_run_again(beam_args)
    positional = ("base",) if name == "update" else ()
    return stops.Command(name, options, positional, tuple(beam_args))


def _with_data_sets(values: dict[str, Any]) -> dict[str, Any]:
    """Whatever is wrong with an input, the run itself says it better."""
    with contextlib.suppress(ShardwrightError, ValueError):
        paths = [storage.join(each, layout.STATS) for each in parse_inputs(values.get("input"))]
        if all(map(storage.stat, paths)):
            return with_options_of_inputs(
                values, [Stats.from_json(storage.read(p), p) for p in paths]
            )
    return values


def _with_base(values: dict[str, Any], base: str, command: str) -> dict[str, Any]:
    if command != "convert":
        values = {"output": base} | values
    if command != "update" and "input" in values:
        return values
    output = FolderOptions(folder=values["output"]).folder if "output" in values else ""
    if command != "plan" and output and storage.real_path(output) == storage.real_path(base):
        commit.settle(base)
    stats = read_base_stats(base)
    # Whoever wrote the data set would choose what code runs here.
    if (transform := stats.options.get("transform")) and "transform" not in values:
        raise UsageError(
            f"{base} was made with --transform {transform}, and no code is run because a data set "
            "names it.\nIf you trust that code, give --transform again. --transform= does without."
        )
    return with_options_of_base(values, stats, base)


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Beam gives it a handler if it has none, and a later `basicConfig` would then do nothing."""
    stand_in = logging.lastResort if not logging.root.handlers else None
    logging.root.addHandler(handler := stand_in or logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
