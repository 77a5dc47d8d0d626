"""Defines `beam_pipeline.convert` and `beam_pipeline.update`, which build and run the pipeline."""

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

from beam_pipeline.api.arguments import BeamArguments, Inputs, Path, Request, open_request
from beam_pipeline.config.convert import Config
from beam_pipeline.dataset import containers
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Stats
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
    """Converts the images at `input` to a data set of shuffled, size-balanced shards in `output`.

    The layout of the input is detected: class folders, COCO, VOC, YOLO, tables, archives and more.
    If a run is interrupted, the same call carries on from what is finished. If `output` is already
    up to date, it is left as it is.

    Args:
        input: A folder, an archive, a file of annotations or of records, or a data set. It may be
            local or in a bucket. Give a list to merge several inputs.
        output: The data set's folder, local or in a bucket.
        beam_args: Beam's own flags, as a list such as `["--runner=DataflowRunner"]` or as
            `PipelineOptions`. By default, the conversion runs on this machine.
        progress: A function that is called with the number of finished images and their total.
        **options: The options of `shardwright convert`, as strings or Python values. For all of
            them, see `shardwright convert --help` or docs/options.md. The most used are:

            - `image_size`: 224, "320x240" (width x height), or a list of sizes. By default, images
              keep their size.
            - `fit`: How an image is fitted to that size: "crop", "pad", "stretch", "shorter" or
              "longer".
            - `image_format`: "jpeg" or "png".
            - `splits`: The share of each split, such as "train:0.8,validation:0.2".
            - `include`: The annotations to write. The default is "labels,boxes,captions", and
              "masks" and "keypoints" can be added.
            - `duplicates`: "report" (the default), "drop", "drop_near" or "drop_leaks".
            - `limit`: The most images to keep in each split.
            - `container`: "tfrecord" (the default), "array_record", "webdataset" or "parquet".
            - `num_shards`: The number of shards in each split. By default, a shard is about 128 MB.
            - `overwrite`: Whether to replace a different data set in `output`.
            - `config`: A YAML file of options. Options that are passed directly override it.

    Returns:
        The contents of the data set's `stats.json`. A field can be read as an attribute or by key,
        and docs/output.md lists all fields. The most used are:

        - `classes`: The class names, in the order of their label numbers.
        - `counts`: The numbers of images `found`, `written`, `rejected` and `dropped`.
        - `splits`: For each split's name, its `count` of images and its `class_counts`.
        - `shards`: For each shard, its `split`, its `count` of records and its size in `bytes`.
        - `warnings`: The texts of the run's warnings.

        On Dataflow with `wait=False`, the result is instead the job, which has an `id` and a `url`.
        The same holds with `preflight=False` if this account cannot read the finished data
        set. After Beam's `--dry_run` or `--template_location`, no job runs and the result is None.

    Raises:
        ShardwrightError: For every expected failure, such as an invalid option, unreadable input,
            too many rejected images, or a different data set in `output`.

    Example:
        >>> from beam_pipeline import convert
        >>> stats = convert("photos", "pets", image_size=32, splits="train:0.8,validation:0.2")
        >>> stats.classes
        ['cats', 'dogs']
        >>> stats.splits["train"].count, stats.splits["validation"].count
        (12, 3)
    """
    with open_request(input, output, beam_args, options) as request:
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
    """Brings a data set up to date with its input, in place or as a new version.

    This is `convert` with the input and the options that `base` recorded as the defaults. Images
    that are still in the input keep their splits, and classes keep their label numbers. The stored
    images of unchanged files are reused, unless a changed option affects their pixels.

    Args:
        base: The folder of the data set to update, local or in a bucket.
        output: The folder for the new version. By default, `base` is updated in place.
        beam_args: Beam's own flags, as for `convert`.
        progress: A function that is called with the number of finished images and their total.
        **options: Any options of `convert`. Each overrides the recorded value, and an empty string
            resets the option to its default. A recorded `transform` or `reader` must be given
            again. For all options, see `shardwright update --help` or docs/options.md. The most
            used are:

            - `append`: Whether to leave unaffected shards as they are, and to put new images in
              new shards.
            - `add`: Another input, which this update and all later ones read.
            - `exclude`: A file of image ids to leave out, such as the one that `audit` writes.
            - `input`: The input to read instead of the recorded one.
            - `accept`: The names of stops to overrule, such as "removals".

    Returns:
        The same as `convert`: normally the contents of the new `stats.json`. Its field `changes`
        has the numbers of images that were `added`, `removed`, `changed`, `relabelled`, `moved`,
        `renamed` or `unchanged`, and the list of `new_classes`.

    Raises:
        ShardwrightError: For every expected failure, as in `convert`. An update also fails if
            `base` holds no data set, and stops if many images or annotations have left the input.

    Example:
        >>> import os
        >>> from beam_pipeline import update
        >>> os.remove("photos/cats/000.jpg")
        >>> stats = update("records")
        >>> stats.changes.removed, stats.counts.written
        (1, 14)
    """
    with open_request(None, output, beam_args, options | {"base": base}, "update") as request:
        return _run(request, progress)


def _run(request: Request, progress: Progress | None) -> _Result:
    """Runs the conversion on the requested runner, and returns what `convert` returns."""
    config, submit, beam_options = request
    if config.base:
        _log.info("Reading %s.", " and ".join(config.inputs))
    # A missing library or a broken file of the user's code should fail before any work starts.
    containers.named(config.container).check_library()
    if config.transform:
        config.transform.load("--transform")
    if config.reader:
        config.reader.load("--reader")
    wait = submit.wait and not beam_options.view_as(StandardOptions).no_wait_until_finish
    if runners.is_dataflow(beam_options):
        ignored_flags.warn(beam_options, config.workers)
        return _run_on_dataflow(config, beam_options, wait, submit.preflight, progress)
    _refuse_dataflow_flags(beam_options, wait)
    pipeline = _build_pipeline(config, beam_options, progress)
    ignored_flags.warn(beam_options, config.workers)
    with contextlib.ExitStack() as stack:
        if progress and runners.starts_workers_here(beam_options):
            stack.enter_context(progress_markers.watched(config.output, progress))
        counter_values = runners.run_to_end(pipeline)
    _log_outcome(counter_values, config)
    return read_stats(config.output)


def _build_pipeline(
    config: Config, options: PipelineOptions, progress: Progress | None
) -> beam.Pipeline:
    pipeline = runners.new_pipeline(options)
    _ = pipeline | ReadRows(config) | WriteDataset(config, progress)
    return pipeline


def _refuse_dataflow_flags(options: PipelineOptions, wait: bool) -> None:
    """Raises UsageError for Dataflow's own flags, which other runners would ignore and convert."""
    if options.view_as(TestOptions).dry_run:
        raise UsageError(
            "--dry_run is for Dataflow.\nFor a local trial, `shardwright plan` writes nothing."
        )
    if options.view_as(GoogleCloudOptions).template_location or not wait:
        raise UsageError("Only Dataflow can run a job later.\nAdd --runner DataflowRunner.")


def _run_on_dataflow(
    config: Config,
    options: PipelineOptions,
    wait: bool,
    check_buckets: bool,
    progress: Progress | None,
) -> _Result:
    """Checks and submits a Dataflow job, and waits for it if `wait` is set.

    Returns the data set's stats once the job is done. Returns the job instead if `wait` is off, or
    if the stats cannot be read and `check_buckets` is off. Returns None if no job was submitted.
    """
    # This import is lazy, so that a local run does not load Google's clients.
    from beam_pipeline.pipeline.dataflow import job, preflight

    preflight.check_options(config, options)
    if not options.view_as(TestOptions).dry_run:
        preflight.check_credentials()
        if check_buckets:
            preflight.check_storage(config, options)
    pipeline = _build_pipeline(config, options, None)
    cloud_options = pipeline.options.view_as(GoogleCloudOptions)
    cloud_options.job_name = cloud_options.job_name or job.job_name(config.output)
    watch = job.submit(pipeline)
    if watch is None:
        _log.info("The graph is built. No job was submitted from here.")
        return None
    if not wait:
        _log.info("When it is done: shardwright inspect %s", shlex.quote(config.output))
        return watch.job
    _log_outcome(watch.wait(progress), config)
    try:
        return read_stats(config.output)
    except StorageError as error:
        if check_buckets:
            raise
        _log.warning("The job is done, but its summary cannot be shown. %s", error.message)
        return watch.job


def _log_outcome(counter_values: Counter[str], config: Config) -> None:
    """Logs what the run reused, and warns if overwriting changed label numbers or splits."""
    if counter_values[counters.state("up_to_date")]:
        remark = " Nothing has changed." if config.base else ""
        _log.info("%s is up to date.%s", config.output, remark)
    elif counter_values[counters.state("completed")]:
        _log.info("Finished publishing an interrupted run; all of its parts were reused.")
    elif counter_values[counters.PARTS_REUSED]:
        parts = counter_values[counters.PARTS_REUSED]
        images = counter_values[counters.IMAGES_REUSED]
        _log.info("Reused %d finished parts (%s images) of an earlier run.", parts, f"{images:,}")

    classes_renumbered = counter_values[counters.CLASSES_RENUMBERED]
    images_moved = counter_values[counters.IMAGES_MOVED]
    verbs = ("renumbered", "moved")
    warning = replaced.warning(classes_renumbered, images_moved, config.output, verbs)
    if warning:
        _log.warning("%s", warning)
