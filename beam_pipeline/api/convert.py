"""`beam_pipeline.convert` and `beam_pipeline.update`"""

import contextlib
import logging
import shlex
from collections import Counter
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    TestOptions,
)

from beam_pipeline.api.arguments import BeamArguments, Inputs, Path, Request, handling
from beam_pipeline.config.convert import Config
from beam_pipeline.dataset import containers
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding import user_transform
from beam_pipeline.errors import StorageError, UsageError
from beam_pipeline.pipeline import counters, ignored_flags, progress_markers, runners
from beam_pipeline.pipeline.read import ReadRows
from beam_pipeline.pipeline.write import WriteDataset
from beam_pipeline.progress import Progress
from beam_pipeline.writing import replaced

if TYPE_CHECKING:
    from beam_pipeline.pipeline.dataflow.job import DataflowJob

_log = logging.getLogger(__name__)


_Result: TypeAlias = "Stats | DataflowJob | None"


@overload
def convert(
    input: Inputs | None = ..., output: Path | None = ..., *, beam_args: tuple[()] = ..., **_: Any
) -> Stats: ...
@overload
def convert(
    input: Inputs | None = ..., output: Path | None = ..., *, beam_args: BeamArguments, **_: Any
) -> _Result: ...
def convert(
    input: Inputs | None = None,
    output: Path | None = None,
    *,
    beam_args: BeamArguments = (),
    progress: Progress | None = None,
    **options: Any,
) -> _Result:
    """Converts the images at `input` to shards in `output`, and returns its `stats.json`.

    `options` are those of `shardwright convert`. `beam_args` are Beam's own flags, such as
    `["--runner=DataflowRunner"]`. With `wait=False` the result is the Dataflow job, with its `id`
    and `url`; after Beam's `--dry_run` or `--template_location` it is None. `progress` is
    called with the images done and their total. Raises ShardwrightError for every expected failure.
    """
    with handling(input, output, beam_args, options) as request:
        return _run(request, progress)


@overload
def update(
    base: Path, output: Path | None = ..., *, beam_args: tuple[()] = ..., **_: Any
) -> Stats: ...
@overload
def update(
    base: Path, output: Path | None = ..., *, beam_args: BeamArguments, **_: Any
) -> _Result: ...
def update(
    base: Path,
    output: Path | None = None,
    *,
    beam_args: BeamArguments = (),
    progress: Progress | None = None,
    **options: Any,
) -> _Result:
    """Brings a data set up to date with its input: in place, or as a new version in `output`.

    It is `convert` with this `base`, whose recorded input and options are the defaults.
    """
    with handling(None, output, beam_args, options | {"base": base}, "update") as request:
        return _run(request, progress)


def _run(request: Request, progress: Progress | None) -> _Result:
    config, submit, beam_options = request
    if config.base:
        _log.info("Reading %s.", " and ".join(config.inputs))
    containers.named(config.container).check_library()
    if config.transform:
        user_transform.function_of(config.transform)
    wait = submit.wait and not beam_options.view_as(StandardOptions).no_wait_until_finish
    if runners.is_dataflow(beam_options):
        ignored_flags.warn(beam_options, config.workers)
        return _on_dataflow(config, beam_options, wait, submit.preflight, progress)
    _refuse_dataflow_flags(beam_options, wait)
    pipeline = _graph(config, beam_options, progress)
    ignored_flags.warn(beam_options, config.workers)
    with contextlib.ExitStack() as stack:
        if progress and runners.starts_workers_here(beam_options):
            stack.enter_context(progress_markers.watched(config.output, progress))
        counted = runners.run_to_end(pipeline)
    _say_what_was_done(counted, config)
    return read_stats(config.output)


def _graph(config: Config, options: PipelineOptions, progress: Progress | None) -> beam.Pipeline:
    pipeline = runners.new_pipeline(options)
    _ = pipeline | ReadRows(config) | WriteDataset(config, progress)
    return pipeline


def _refuse_dataflow_flags(options: PipelineOptions, wait: bool) -> None:
    """Other runners would ignore them, and convert."""
    if options.view_as(TestOptions).dry_run:
        raise UsageError("--dry_run is for Dataflow.\n`shardwright plan` writes nothing.")
    if options.view_as(GoogleCloudOptions).template_location or not wait:
        raise UsageError("Only Dataflow can run a job later.\nAdd --runner DataflowRunner.")


def _on_dataflow(
    config: Config,
    options: PipelineOptions,
    wait: bool,
    try_buckets: bool,
    progress: Progress | None,
) -> _Result:
    # A local run is spared the import of Google's clients.
    from beam_pipeline.pipeline.dataflow import job, preflight

    preflight.check_options(config, options)
    if not options.view_as(TestOptions).dry_run:
        preflight.check_credentials()
        if try_buckets:
            preflight.check_storage(config, options)
    pipeline = _graph(config, options, None)
    cloud = pipeline.options.view_as(GoogleCloudOptions)
    cloud.job_name = cloud.job_name or job.job_name(config.output)
    watch = job.submit(pipeline)
    if watch is None:
        _log.info("The graph is built. No job was submitted from here.")
        return None
    if not wait:
        _log.info("When it is done: shardwright inspect %s", shlex.quote(config.output))
        return watch.job
    _say_what_was_done(watch.wait(progress), config)
    try:
        return read_stats(config.output)
    except StorageError as error:
        if try_buckets:
            raise
        _log.warning("The job is done, but its summary cannot be shown. %s", error.message)
        return watch.job


def _say_what_was_done(counted: Counter[str], config: Config) -> None:
    if counted[counters.state("up_to_date")]:
        _log.info("%s is up to date.%s", config.output, " Nothing has changed." * bool(config.base))
    elif counted[counters.state("completed")]:
        _log.info("Finished publishing an interrupted run; all of its parts were reused.")
    elif parts := counted[counters.PARTS_REUSED]:
        images = counted[counters.IMAGES_REUSED]
        _log.info("Reused %d finished parts (%s images) of an earlier run.", parts, f"{images:,}")
    upset = counted[counters.CLASSES_RENUMBERED], counted[counters.IMAGES_MOVED]
    if warning := replaced.warning(*upset, config.output, ("renumbered", "moved")):
        _log.warning("%s", warning)
