"""Parses Beam's options, chooses the runner, and runs a graph to its end."""

import argparse
import contextlib
import copy
import json
import weakref
from collections import Counter
from collections.abc import Collection, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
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

# What `name_of` returns for a local run.
LOCAL = "direct"
# All of these runner names get `FnApiRunner`. Beam's `DirectRunner` would first try to download
# Prism, and then fall back to that runner.
_LOCAL_NAMES = {"", "direct", "switchingdirect", "fnapi"}
# The Beam flags that say which account opens buckets.
CREDENTIAL_FLAGS = ("no_auth", "impersonate_service_account", "gcp_oauth_scopes")
# The Beam flags that a repeated command must not have. With `template_location` the command would
# only stage a graph, and the others belong to the job that has already run.
_FLAGS_OF_ONE_JOB = ("template_location", "job_name", "labels", "beam_plugins")


def beam_options(
    flags: Sequence[str], strict: bool = True, our_flags: Collection[str] = ()
) -> PipelineOptions:
    """Returns Beam's parsed flags, and raises UsageError for an unknown flag or a stray value.

    Beam itself only logs an unknown flag, and accepts any prefix of a known one. This function
    also accepts hyphens in place of underscores, and `=true` or `=false` after a switch. If
    `strict` is false, unknown flags and stray values are passed on to Beam. `our_flags` are the
    command's own, for suggestions. By default they are those of `convert`.
    """
    parser, actions = _beam_parser()
    actions_by_name = {}
    for action in actions:
        for option_string in action.option_strings:
            actions_by_name[option_string[2:]] = action

    normalized = []
    for flag in flags:
        name, equals, value = flag[2:].partition("=")
        if name not in actions_by_name:
            name = name.replace("-", "_")
        is_known = name in actions_by_name
        if not flag.startswith("--") or (not is_known and not strict):
            normalized.append(flag)
        elif not is_known:
            convert_flags = [*Config.model_fields, *SubmitOptions.flags(), *PrintOptions.flags()]
            our_names = set(our_flags or convert_flags)
            raise UsageError(unknown_flag(name, [*(our_names - {name}), *actions_by_name]))
        elif equals and actions_by_name[name].nargs == 0:
            if _parse_switch(name, value):
                normalized.append(f"--{name}")
        else:
            normalized.append(f"--{name}{equals}{value}")

    _, stray = parser.parse_known_args(normalized)
    if stray and strict:
        raise UsageError(f"{stray[0]!r} belongs to no option. Separate a list with commas.")
    return PipelineOptions(normalized)


def flags_to_run_again(options: PipelineOptions) -> list[str]:
    """Returns the flags that would start a job with these options from the command line."""
    flags = []
    for name, value in options.get_all_options(drop_default=True).items():
        if name in _FLAGS_OF_ONE_JOB or value is False:
            continue
        items = value if isinstance(value, list) else [value]
        for item in items:
            if item is True:
                flags.append(f"--{name}")
            elif isinstance(item, dict):
                flags.append(f"--{name}={json.dumps(item)}")
            else:
                flags.append(f"--{name}={item}")
    return flags


def switches() -> set[str]:
    """Returns the Beam flags that take no value, such as "--streaming"."""
    _, actions = _beam_parser()
    flags: set[str] = set()
    for action in actions:
        if action.nargs == 0:
            flags.update(action.option_strings)
    return flags


def names_in(group: type[PipelineOptions]) -> set[str]:
    """Returns the names of the options that one of Beam's option classes defines."""
    _, actions = _beam_parser(group)
    return {action.dest for action in actions}


def _parse_switch(switch: str, value: str) -> bool:
    """Returns whether the value given to a switch turns it on.

    Beam's switches take no value, but a Dataflow template cannot pass a flag without one.
    """
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise UsageError(f"--{switch} cannot be {value!r}: it must be true or false.") from None


def _beam_parser(
    *groups: type[PipelineOptions],
) -> tuple[argparse.ArgumentParser, list[argparse.Action]]:
    """Returns a parser and its actions for these option classes, or by default for all of them.

    This uses private names, because Beam has no public way to list its flags.
    """
    from apache_beam.options.pipeline_options import _BeamArgumentParser

    parser = _BeamArgumentParser(prog="shardwright", usage=argparse.SUPPRESS, add_help=False)
    # Of several classes with one name, only the last is used.
    groups_by_name = {group.__name__: group for group in groups or PipelineOptions.__subclasses__()}
    for group in groups_by_name.values():
        group._add_argparse_args(parser)
    return parser, parser._actions


def _runner_name(runner: object) -> str:
    """Returns the short name of a runner, which may be given as an object, a string or None."""
    if runner is None:
        full_name = ""
    elif isinstance(runner, str):
        full_name = runner
    else:
        full_name = type(runner).__name__
    class_name = full_name.rpartition(".")[2]
    name = class_name.lower().removesuffix("runner")
    return LOCAL if name in _LOCAL_NAMES else name


def name_of(options: PipelineOptions) -> str:
    """Returns the runner's name in lower case and without "runner", or `LOCAL` for a local run."""
    return _runner_name(options.view_as(StandardOptions).runner)


def is_dataflow(options: PipelineOptions) -> bool:
    """Returns whether the options choose the Dataflow runner."""
    return name_of(options) == "dataflow"


def starts_workers_here(options: PipelineOptions) -> bool:
    """Returns whether Beam may start worker threads or processes of its own on this machine."""
    if name_of(options) == LOCAL:
        return options.view_as(DirectOptions).direct_running_mode == "multi_threading"
    return not is_dataflow(options)


def is_one_process(options: PipelineOptions) -> bool:
    """Returns whether the run is local, and does one piece of work after another."""
    return name_of(options) == LOCAL and not starts_workers_here(options)


def without_multi_processing(options: PipelineOptions) -> tuple[PipelineOptions, int]:
    """Replaces Beam's `multi_processing` mode by a plain local run, which uses our own pool.

    Beam would wait forever for a worker process that has died. Returns the options to run with,
    and the number of workers that they asked for, where 0 means all cores. Options for any other
    mode are returned unchanged, with 0.
    """
    direct = options.view_as(DirectOptions)
    if name_of(options) != LOCAL or direct.direct_running_mode != "multi_processing":
        return options, 0
    plain = copy.deepcopy(options)
    plain.view_as(DirectOptions).direct_running_mode = "in_memory"
    plain.view_as(DirectOptions).direct_num_workers = 1
    return plain, direct.direct_num_workers


def credentials_of(options: PipelineOptions) -> AbstractContextManager[None]:
    """Returns a context in which buckets are opened as Beam's credential flags say."""
    cloud = options.view_as(GoogleCloudOptions)
    is_anonymous = bool(cloud.no_auth)
    accounts = (cloud.impersonate_service_account or "").split(",")
    impersonation_chain = tuple(account for account in accounts if account)
    has_default_scopes = cloud.gcp_oauth_scopes == cloud.OAUTH_SCOPES
    scopes = () if has_default_scopes else tuple(cloud.gcp_oauth_scopes)
    return credentials.acting_as(credentials.Identity(is_anonymous, impersonation_chain, scopes))


class _OptionsThatKeepViews(PipelineOptions):
    """Beam's options, with each of their views made only once.

    Beam asks for several views for each transform, and builds a new argument parser for each. All
    views share one set of values, so a view that is kept never goes stale.
    """

    # The views are kept outside the object, so that a copy of it gets views of its own.
    _views: ClassVar[MutableMapping[Any, dict[type, Any]]] = weakref.WeakKeyDictionary()

    def view_as(self, cls: type) -> Any:
        views = self._views.setdefault(self, {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


def new_pipeline(options: PipelineOptions) -> beam.Pipeline:
    """Returns an empty pipeline. Raises UsageError for invalid options or an unusable runner."""
    name = name_of(options)
    if name == "dask":
        raise UsageError("DaskRunner silently drops branches of a graph. Choose another --runner.")
    try:
        if name == LOCAL:
            pipeline = beam.Pipeline(FnApiRunner(), options.view_as(_OptionsThatKeepViews))
        else:
            pipeline = beam.Pipeline(options=options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    # On Dataflow, Beam pickles the calling script by default. The workers would then need every
    # package that the script imports.
    if options.view_as(SetupOptions).save_main_session is None:
        pipeline.options.view_as(SetupOptions).save_main_session = False
    return pipeline


def equip_workers(pipeline: beam.Pipeline, runs_backbone: bool = False) -> None:
    """Adds what remote workers do not inherit from this process to the pipeline's options.

    That is the settings of `worker_settings`, and on Dataflow also a wheel of this package. With
    `runs_backbone`, the wheel requires the libraries of the extra `train`.
    """
    name = _runner_name(pipeline.runner)
    if name != LOCAL:
        worker_settings.send(pipeline.options)
    if name == "dataflow":
        worker_package.ship(pipeline, runs_backbone)


def share_one_process(options: PipelineOptions, runs_backbone: bool) -> None:
    """Has Dataflow start one Python process on each machine, if its model uses the whole machine.

    By default there is a process for each vCPU, and each would load a model of its own.
    """
    service_options = options.view_as(GoogleCloudOptions).dataflow_service_options or []
    debug = options.view_as(DebugOptions)
    given = [*service_options, *(debug.experiments or [])]
    has_accelerator = any(option.startswith("worker_accelerator") for option in given)
    if is_dataflow(options) and (runs_backbone or has_accelerator):
        debug.add_experiment("no_use_multiple_sdk_containers")


def cores_per_worker(pipeline: beam.Pipeline, workers: int | None) -> int:
    """Returns the number of cores that each Beam worker should use.

    A plain local run has a single Beam worker, which uses `workers` cores, or by default all.
    Other runners start a worker for each core.
    """
    is_local = _runner_name(pipeline.runner) == LOCAL
    if is_local and pipeline.options.view_as(DirectOptions).direct_num_workers == 1:
        return workers or usable_cores()
    return 1


def cores_in_this_process(pipeline: beam.Pipeline, workers: int | None) -> int:
    """Returns the number of cores for all the Beam workers that run in this process, if any do.

    They do in a local run, and in the `LOOPBACK` environment that Prism has by default.
    """
    if _runner_name(pipeline.runner) != LOCAL:
        return usable_cores()
    beam_workers = pipeline.options.view_as(DirectOptions).direct_num_workers
    if beam_workers == 1:
        return workers or usable_cores()
    return beam_workers or usable_cores()


def run_to_end(pipeline: beam.Pipeline) -> Counter[str]:
    """Runs the pipeline, waits for it, and returns the values of our counters by name.

    A ShardwrightError from a worker is raised again as itself, without Beam's additions.
    """
    try:
        with credentials_of(pipeline.options), _run_and_wait(pipeline) as result:
            all_counters = result.metrics().query()["counters"]
    except Exception as error:
        expected = expected_failure(error)
        if expected:
            raise expected from None
        # Beam wraps an interrupt that strikes inside a step in another exception.
        if str(error).startswith("KeyboardInterrupt"):
            raise KeyboardInterrupt from None
        raise
    counts: Counter[str] = Counter()
    for counter in all_counters:
        if counter.key.metric.namespace == counters.NAMESPACE:
            counts[counter.key.metric.name] += counter.result
    return counts


def _run_and_wait(pipeline: beam.Pipeline) -> AbstractContextManager[Any]:
    """Returns a context that gives the finished job's result, and keeps its metrics readable."""
    if isinstance(pipeline.runner, PortableRunner):
        return job_service.run_and_wait(pipeline)
    result = pipeline.run()
    result.wait_until_finish()
    return contextlib.nullcontext(result)
