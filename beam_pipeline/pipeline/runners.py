"""Beam's options, the choice of runner, and running a graph to its end."""

import argparse
import contextlib
import copy
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DirectOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
)
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from pydantic import TypeAdapter, ValidationError

from beam_pipeline.config.base import unknown_flag
from beam_pipeline.config.convert import Config
from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.config.submit import SubmitOptions
from beam_pipeline.encoding.pool import usable_cores
from beam_pipeline.errors import UsageError
from beam_pipeline.pipeline import counters, job_service, worker_settings
from beam_pipeline.pipeline.dataflow import worker_package
from beam_pipeline.pipeline.failures import expected_failure
from beam_pipeline.storage import credentials

# `DirectRunner` would first try to download Prism. This is the runner that it falls back to.
_LOCAL_NAMES = {"", "direct", "switchingdirect", "fnapi"}
LOCAL = "direct"
CREDENTIAL_FLAGS = ("no_auth", "impersonate_service_account", "gcp_oauth_scopes")


# With the first, a command would only stage a graph. The others belong to the job that has run.
_OF_ONE_JOB = ("template_location", "job_name", "labels", "beam_plugins")


def beam_options(flags: Sequence[str], strict: bool = True) -> PipelineOptions:
    """Beam only logs a flag that it does not know, and takes any prefix of one that it does."""
    parser, actions = _beam_parser()
    known = {flag[2:]: action for action in actions for flag in action.option_strings}
    spelt = []
    for flag in flags:
        name, equals, value = flag[2:].partition("=")
        name = name if name in known else name.replace("-", "_")
        if not flag.startswith("--") or (name not in known and not strict):
            spelt.append(flag)
        elif name not in known:
            ours = [*Config.model_fields, *SubmitOptions.flags(), *PrintOptions.flags()]
            raise UsageError(unknown_flag(name, [*set(ours) - {name}, *known]))
        elif equals and known[name].nargs == 0:
            spelt += [f"--{name}"] * _is_on(name, value)
        else:
            spelt.append(f"--{name}{equals}{value}")
    if (stray := parser.parse_known_args(spelt)[1]) and strict:
        raise UsageError(f"{stray[0]!r} belongs to no option. Separate a list with commas.")
    return PipelineOptions(spelt)


def flags_to_run_again(options: PipelineOptions) -> list[str]:
    """Returns the flags that would start a job with these options from the command line."""
    flags = []
    for name, value in options.get_all_options(drop_default=True).items():
        if name in _OF_ONE_JOB or value is False:
            continue
        for each in value if isinstance(value, list) else [value]:
            text = json.dumps(each) if isinstance(each, dict) else each
            flags.append(f"--{name}" if each is True else f"--{name}={text}")
    return flags


def switches() -> set[str]:
    """Those of Beam's flags that take no value."""
    return {f for action in _beam_parser()[1] if action.nargs == 0 for f in action.option_strings}


def names_in(group: type[PipelineOptions]) -> set[str]:
    """Those of one class of Beam's options."""
    return {action.dest for action in _beam_parser(group)[1]}


def _is_on(switch: str, value: str) -> bool:
    """Beam's switches take no value, but a template cannot pass one without."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise UsageError(f"--{switch} cannot be {value!r}: it must be true or false.") from None


def _beam_parser(
    *groups: type[PipelineOptions],
) -> tuple[argparse.ArgumentParser, list[argparse.Action]]:
    """Returns a parser of Beam's flags, and those flags. Beam has no public way to list them."""
    from apache_beam.options.pipeline_options import _BeamArgumentParser

    parser = _BeamArgumentParser(prog="shardwright", usage=argparse.SUPPRESS, add_help=False)
    for options in {
        cls.__name__: cls for cls in groups or PipelineOptions.__subclasses__()
    }.values():
        options._add_argparse_args(parser)
    return parser, parser._actions


def _runner_name(runner: object) -> str:
    name = runner if isinstance(runner, str) else "" if runner is None else type(runner).__name__
    name = name.rpartition(".")[2].lower().removesuffix("runner")
    return LOCAL if name in _LOCAL_NAMES else name


def name_of(options: PipelineOptions) -> str:
    """The runner's, in lower case and without "runner"."""
    return _runner_name(options.view_as(StandardOptions).runner)


def is_dataflow(options: PipelineOptions) -> bool:
    return name_of(options) == "dataflow"


def starts_workers_here(options: PipelineOptions) -> bool:
    """Whether Beam may run threads or processes of its own for this, beside the caller's."""
    if name_of(options) == LOCAL:
        return options.view_as(DirectOptions).direct_running_mode == "multi_threading"
    return not is_dataflow(options)


def on_own_pool(options: PipelineOptions) -> tuple[PipelineOptions, int]:
    """Turns Beam's `multi_processing` mode into a plain local run, and returns its worker count.

    Beam would wait for ever for a process that died. The count is 0 for all cores.
    """
    direct = options.view_as(DirectOptions)
    if name_of(options) != LOCAL or direct.direct_running_mode != "multi_processing":
        return options, 0
    plain = copy.deepcopy(options)
    plain.view_as(DirectOptions).direct_running_mode = "in_memory"
    plain.view_as(DirectOptions).direct_num_workers = 1
    return plain, direct.direct_num_workers


def credentials_of(options: PipelineOptions) -> AbstractContextManager[None]:
    """Within it, buckets are opened as Beam's credential options say."""
    cloud = options.view_as(GoogleCloudOptions)
    chain = (cloud.impersonate_service_account or "").split(",")
    scopes = () if cloud.gcp_oauth_scopes == cloud.OAUTH_SCOPES else cloud.gcp_oauth_scopes
    return credentials.acting_as(
        credentials.Identity(bool(cloud.no_auth), tuple(filter(None, chain)), tuple(scopes))
    )


def new_pipeline(options: PipelineOptions) -> beam.Pipeline:
    name = name_of(options)
    if name == "dask":
        raise UsageError("DaskRunner silently drops branches of a graph. Choose another --runner.")
    try:
        pipeline = beam.Pipeline(FnApiRunner() if name == LOCAL else None, options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    # For Dataflow, Beam would pickle the calling script, and workers would need all it imports.
    if options.view_as(SetupOptions).save_main_session is None:
        pipeline.options.view_as(SetupOptions).save_main_session = False
    return pipeline


def equip_workers(pipeline: beam.Pipeline) -> None:
    """With what they do not inherit from this process: settings, and on Dataflow the code."""
    if (name := _runner_name(pipeline.runner)) != LOCAL:
        worker_settings.send(pipeline.options)
    if name == "dataflow":
        worker_package.ship(pipeline)


def cores_per_worker(pipeline: beam.Pipeline, workers: int | None) -> int:
    """One process does a local run, on all cores. Other runners start a worker for each core."""
    is_local = _runner_name(pipeline.runner) == LOCAL
    alone = is_local and pipeline.options.view_as(DirectOptions).direct_num_workers == 1
    return (workers or usable_cores()) if alone else 1


def _finished(pipeline: beam.Pipeline) -> AbstractContextManager[Any]:
    if isinstance(pipeline.runner, PortableRunner):
        return job_service.finished(pipeline)
    (result := pipeline.run()).wait_until_finish()
    return contextlib.nullcontext(result)


def run_to_end(pipeline: beam.Pipeline) -> Counter[str]:
    """Returns the counters. A worker's expected failure is raised as itself."""
    try:
        with credentials_of(pipeline.options), _finished(pipeline) as result:
            counted = result.metrics().query()["counters"]
    except Exception as error:
        if expected := expected_failure(error):
            raise expected from None
        # Beam wraps an interrupt that strikes inside a step.
        if str(error).startswith("KeyboardInterrupt"):
            raise KeyboardInterrupt from None
        raise
    found: Counter[str] = Counter()
    for counter in counted:
        if counter.key.metric.namespace == counters.NAMESPACE:
            found[counter.key.metric.name] += counter.result
    return found
