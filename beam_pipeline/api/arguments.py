"""Resolves and validates the arguments that `convert`, `update` and `plan` share."""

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
    """The validated arguments of one call: conversion options, Dataflow options and Beam's own."""

    config: Config
    submit: SubmitOptions
    beam: PipelineOptions


@contextlib.contextmanager
def open_request(
    input: Inputs | None,
    output: Path | None,
    beam_args: BeamArguments,
    options: dict[str, Any],
    command: Literal["convert", "update", "plan"] = "convert",
) -> Iterator[Request]:
    """Yields the validated arguments of a call, and sets up the context in which the call runs.

    Options that the caller left out come from the `config` file, from the base, or from inputs
    that are data sets. Inside the block, buckets are opened with the credentials that `beam_args`
    name, and a stop prints the command line that matches this call.
    """
    paths = {name: path for name, path in {"input": input, "output": output}.items() if path}
    with contextlib.ExitStack() as stack:
        stack.enter_context(stops.completing(_as_command(command, paths | options, beam_args)))
        beam_args = stack.enter_context(using_beam(beam_args))

        values = with_config_file(options | paths)
        beam_args, processes = runners.without_multi_processing(beam_args)
        if processes:
            values.setdefault("workers", processes)
        submit = SubmitOptions.pop_from(values)
        # A config file may hold these for the command line. A function validates and ignores them.
        PrintOptions.pop_from(values)

        base = values.get("base")
        if base:
            values = _inherit_from_base(values, FolderOptions(folder=base).folder, command)
        if command != "update" and submit.preflight and not beam_args.view_as(TestOptions).dry_run:
            values = _inherit_from_input_data_sets(values)
        if command == "plan":
            values.setdefault("output", os.devnull)

        config = Config(**values)
        check_image_size(config.image_size, config.fit, config.channels)
        yield Request(config, submit, beam_args)


@contextlib.contextmanager
def using_beam(beam_args: BeamArguments) -> Iterator[PipelineOptions]:
    """Yields Beam's options. In the block, buckets are opened with the credentials they name."""
    with _protect_root_logger():
        if not isinstance(beam_args, PipelineOptions):
            beam_args = runners.beam_options(beam_args)
        with runners.credentials_of(beam_args):
            yield beam_args


def _as_command(name: str, options: dict[str, Any], beam_args: BeamArguments) -> stops.Command:
    """Returns the command line that does what this call does."""
    if isinstance(beam_args, PipelineOptions):
        beam_args = runners.flags_to_run_again(beam_args)
    positional = ("base",) if name == "update" else ()
    return stops.Command(name, options, positional, tuple(beam_args))


def _inherit_from_input_data_sets(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values with defaults from the inputs, if every input is itself a data set."""
    # Errors are ignored here, because the run itself explains a bad input better.
    with contextlib.suppress(ShardwrightError, ValueError):
        inputs = parse_inputs(values.get("input"))
        stats_paths = [storage.join(folder, layout.STATS) for folder in inputs]
        if all(map(storage.stat, stats_paths)):
            input_stats = [Stats.from_json(storage.read(path), path) for path in stats_paths]
            return with_options_of_inputs(values, input_stats)
    return values


def _inherit_from_base(values: dict[str, Any], base: str, command: str) -> dict[str, Any]:
    """Returns the values with the base's recorded input and options as defaults.

    `convert` and `plan` inherit no options if they were given an input. Before a data set is
    updated in place, this finishes publishing what an interrupted run had committed.
    """
    if command != "convert":
        values = {"output": base} | values
    if command != "update" and "input" in values:
        return values
    output = FolderOptions(folder=values["output"]).folder if "output" in values else ""
    if command != "plan" and output and storage.real_path(output) == storage.real_path(base):
        commit.finish_interrupted(base)
    stats = read_base_stats(base)
    # Inheriting a function would let whoever wrote the data set choose what code runs here.
    for flag in ("reader", "transform"):
        function = stats.options.get(flag)
        if function and flag not in values:
            raise UsageError(
                f"{base} was made with --{flag} {function}, and Shardwright never runs code just "
                f"because a data set names it.\nIf you trust that code, give --{flag} again. "
                f"To go on without it, give --{flag}= with no value."
            )
    return with_options_of_base(values, stats, base)


@contextlib.contextmanager
def _protect_root_logger() -> Iterator[None]:
    """Gives the root logger a temporary handler, so that Beam does not add a permanent one.

    Beam adds a handler to a root logger that has none, and the caller's later `basicConfig` would
    then do nothing.
    """
    handler: logging.Handler
    if not logging.root.handlers and logging.lastResort:
        handler = logging.lastResort
    else:
        handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
