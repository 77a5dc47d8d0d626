"""Defines `beam_pipeline.convert` and `beam_pipeline.update`, which build and run the pipeline."""

import functools
import logging
from collections import Counter
from typing import Any, overload

import apache_beam as beam

from beam_pipeline.api.arguments import BeamArguments, Inputs, Path, Request, open_request
from beam_pipeline.api.running import Graph, RunResult, run_graph
from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import commits, containers
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.pipeline import counters
from beam_pipeline.pipeline.read import ReadRows
from beam_pipeline.pipeline.write import WriteDataset
from beam_pipeline.progress import Progress
from beam_pipeline.selection.base import read_base_stats
from beam_pipeline.writing import identity, overwrite, replaced

_log = logging.getLogger(__name__)
# The metavars of the options that can name a file or a folder. NAMES and PAIRS do so only if
# their value is a single string: it is then the path of a file that holds the list.
_PATH_METAVARS = {"PATH", "DIR", "FILE", "NAMES", "PAIRS"}


@overload
def convert(
    input: Inputs | None = ..., output: Path | None = ..., *, beam_args: tuple[()] = ..., **_: Any
) -> Stats: ...
@overload
def convert(
    input: Inputs | None = ..., output: Path | None = ..., *, beam_args: BeamArguments, **_: Any
) -> RunResult: ...
def convert(
    input: Inputs | None = None,
    output: Path | None = None,
    *,
    beam_args: BeamArguments = (),
    progress: Progress | None = None,
    **options: Any,
) -> RunResult:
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
) -> RunResult: ...
def update(
    base: Path,
    output: Path | None = None,
    *,
    beam_args: BeamArguments = (),
    progress: Progress | None = None,
    **options: Any,
) -> RunResult:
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


def _run(request: Request, progress: Progress | None) -> RunResult:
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
    graph = Graph(
        build=functools.partial(_build, config),
        output=config.output,
        reads=_paths_to_read(config),
        check_output=functools.partial(_check_output, config),
        log_outcome=functools.partial(_log_outcome, config=config),
        workers=config.workers,
        accept=config.accept,
    )
    return run_graph(graph, beam_options, submit, progress)


def _build(config: Config, pipeline: beam.Pipeline, progress: Progress | None) -> None:
    _ = pipeline | ReadRows(config) | WriteDataset(config, progress)


def _paths_to_read(config: Config) -> list[tuple[str, str]]:
    """Returns the flag and the path of every option that names a file or a folder to read."""
    extras: dict[str, Any] = {
        flag: field.json_schema_extra for flag, field in Config.flags().items()
    }
    values = [("input", path) for path in config.inputs]
    values += [(flag, value) for flag, value in config if flag not in ("input", "output")]
    return [
        (flag, value)
        for flag, value in values
        if isinstance(value, str) and extras[flag]["metavar"] in _PATH_METAVARS
    ]


def _check_output(config: Config) -> None:
    """Raises an error if the output was made with other options, or the base cannot be read.

    Whether the output was made from other images shows only once the job has listed the input.
    """
    write_options = config.view(WriteOptions)
    overwrite.check(
        config.output,
        commits.last(config.output),
        lambda _, stats: identity.describe_changed_option(write_options, stats),
        config.overwrite,
        is_base=write_options.is_in_place,
    )
    if config.base and not write_options.is_in_place:
        read_base_stats(config.base)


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
