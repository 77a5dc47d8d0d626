"""Runs a command's Beam graph on the runner that the user chose, and checks that runner's flags."""

import contextlib
import logging
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    TestOptions,
)

from beam_pipeline.config.submit import SubmitOptions
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import StorageError, UsageError
from beam_pipeline.pipeline import ignored_flags, progress_markers, runners
from beam_pipeline.progress import Progress

if TYPE_CHECKING:
    from beam_pipeline.pipeline.dataflow.job import DataflowJob

_log = logging.getLogger(__name__)

# The stats of the output, or a Dataflow job whose output cannot be read yet, or None for no job.
RunResult: TypeAlias = "Stats | DataflowJob | None"


class Graph(NamedTuple):
    """A graph that writes to one data set's folder, with what must be known to run it."""

    # Adds the steps to an empty pipeline. They report to the callback, if there is one.
    build: Callable[[beam.Pipeline, Progress | None], object]
    output: str
    # The flag and the path of each file or folder that the workers read.
    reads: Sequence[tuple[str, str]]
    # Raises the errors that can be foreseen from what the output holds. Only Dataflow calls it.
    check_output: Callable[[], object]
    # Logs what the finished run did, from the values of its counters.
    log_outcome: Callable[[Counter[str]], None]
    # The values of our own --workers and --accept.
    workers: int | None = None
    accept: Collection[str] = ()
    # The flag that names `output`.
    output_flag: str = "output"


def run_graph(
    graph: Graph, options: PipelineOptions, submit: SubmitOptions, progress: Progress | None
) -> RunResult:
    """Runs or submits the graph, and returns the stats of its output if it has finished."""
    wait = submit.wait and not options.view_as(StandardOptions).no_wait_until_finish
    if runners.is_dataflow(options):
        ignored_flags.warn(options, graph.workers)
        return _run_on_dataflow(graph, options, wait, submit.preflight, progress)
    _refuse_dataflow_flags(options, wait)
    pipeline = runners.new_pipeline(options)
    graph.build(pipeline, progress)
    ignored_flags.warn(options, graph.workers)
    with contextlib.ExitStack() as stack:
        if progress and runners.starts_workers_here(options):
            stack.enter_context(progress_markers.watched(graph.output, progress))
        counter_values = runners.run_to_end(pipeline)
    graph.log_outcome(counter_values)
    return read_stats(graph.output)


def _refuse_dataflow_flags(options: PipelineOptions, wait: bool) -> None:
    """Raises UsageError for Dataflow's own flags, which other runners would ignore and run."""
    if options.view_as(TestOptions).dry_run:
        raise UsageError(
            "--dry_run is for Dataflow.\n"
            "For a local trial of a conversion, `shardwright plan` writes nothing."
        )
    if options.view_as(GoogleCloudOptions).template_location or not wait:
        raise UsageError("Only Dataflow can run a job later.\nAdd --runner DataflowRunner.")


def _run_on_dataflow(
    graph: Graph,
    options: PipelineOptions,
    wait: bool,
    check_buckets: bool,
    progress: Progress | None,
) -> RunResult:
    """Checks and submits a Dataflow job, and waits for it if `wait` is set.

    Returns the data set's stats once the job is done. Returns the job instead if `wait` is off, or
    if the stats cannot be read and `check_buckets` is off. Returns None if no job was submitted.
    """
    # This import is lazy, so that a local run does not load Google's clients.
    from beam_pipeline.pipeline.dataflow import job, preflight

    paths = [*graph.reads, (graph.output_flag, graph.output)]
    preflight.check_options(paths, graph.accept, options)
    if not options.view_as(TestOptions).dry_run:
        preflight.check_credentials()
        if check_buckets:
            preflight.check_storage(graph.reads, graph.output, graph.check_output, options)
    pipeline = runners.new_pipeline(options)
    graph.build(pipeline, None)
    cloud_options = pipeline.options.view_as(GoogleCloudOptions)
    cloud_options.job_name = cloud_options.job_name or job.job_name(graph.output)
    watch = job.submit(pipeline)
    if watch is None:
        _log.info("The graph is built. No job was submitted from here.")
        return None
    if not wait:
        _log.info("When it is done: shardwright inspect %s", shlex.quote(graph.output))
        return watch.job
    graph.log_outcome(watch.wait(progress))
    try:
        return read_stats(graph.output)
    except StorageError as error:
        if check_buckets:
            raise
        _log.warning("The job is done, but its summary cannot be shown. %s", error.message)
        return watch.job
