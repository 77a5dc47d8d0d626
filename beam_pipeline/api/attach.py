"""Defines `beam_pipeline.attach`, which adds columns to a published data set."""

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from beam_pipeline import stops
from beam_pipeline.api.compute import Computation, run_computation
from beam_pipeline.computing import columns
from beam_pipeline.config.attach import AttachOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import UsageError
from beam_pipeline.progress import Progress
from beam_pipeline.training import embeddings
from beam_pipeline.writing.attach import AttachResult, remove, summarize

if TYPE_CHECKING:
    from beam_pipeline.api.arguments import BeamArguments
    from beam_pipeline.pipeline.dataflow.job import DataflowJob

_Path: TypeAlias = str | os.PathLike[str]
_Result: TypeAlias = "AttachResult | DataflowJob | None"


@overload
def attach(folder: _Path, *, beam_args: tuple[()] = ..., **_: Any) -> AttachResult: ...
@overload
def attach(folder: _Path, *, beam_args: "BeamArguments", **_: Any) -> _Result: ...
def attach(
    folder: _Path,
    *,
    beam_args: "BeamArguments" = (),
    progress: Progress | None = None,
    **options: Any,
) -> _Result:
    r"""Adds columns to a data set, or removes them, without touching its shards.

    The columns work at once in `fields=` and `where=`, and `update` keeps the values of unchanged
    images. A function or a backbone is given only the images that have no value yet, so the same
    call resumes an interrupted run, and catches up after an update.

    Args:
        folder: The data set's folder, local or in a bucket.
        beam_args: Beam's own flags, as for `convert`. By default, a function or a backbone runs on
            this machine.
        progress: A function that is called with the number of computed images and their total.
        **options: The flags of `shardwright attach`, without their dashes. Give one of these:

            - `table`: A CSV, JSONL or Parquet file with an id in each row.
            - `function`: A function, or "FILE.py:NAME". It takes a batch, and returns a dict with
              an array for each column. A class is created once in each worker, and then called.
              Workers get a pickled copy, so it cannot change the caller's variables.
            - `backbone`: A pretrained network, whose features become the column `embedding`.
            - `remove`: The names of attached columns.

    Returns:
        An object with these fields:

        - `columns`: For each column that was filled, its `dtype` and `shape`, and the numbers of
          images with a value (`values`) and without one (`missing`).
        - `written`: The number of images that got new values.
        - `unmatched`: The ids in the table that match no image.
        - `removed`: The names of the columns that were removed.

        On Dataflow with `wait=False`, the result is instead the job, as for `convert`.

    Raises:
        ShardwrightError: If the folder holds no data set, an option or the table is invalid, most
            ids match no image, the function fails, or another run publishes to the folder first.

    Example:
        >>> from pathlib import Path
        >>> from beam_pipeline import attach
        >>> _ = Path("scores.csv").write_text("id,score\ncats/000.jpg,7.5\ndogs/001.jpg,3\n")
        >>> attach("records", table="scores.csv").columns["score"]
        ColumnSummary(dtype='float64', shape=(), values=2, missing=13)
        >>> attach("records", remove="score").removed
        ('score',)
        >>> def measure(batch):
        ...     return {"brightness": batch["image"].mean(axis=(1, 2, 3))}
        >>> attach("records", function=measure).written
        15
        >>> attach("records", function=measure).written
        0
    """
    values = {"folder": folder, **options}
    beam_flags = beam_args
    if not isinstance(beam_args, Sequence):
        from beam_pipeline.pipeline import runners

        beam_flags = runners.flags_to_run_again(beam_args)
    with stops.completing(stops.Command("attach", values, ("folder",), tuple(beam_flags))):
        return run(AttachOptions(**values), beam_args, progress)


def run(options: AttachOptions, beam_args: "BeamArguments", progress: Progress | None) -> _Result:
    """Does what the options of `attach` ask for."""
    if options.function or options.backbone:
        return _compute(options, beam_args, progress)
    if isinstance(beam_args, Sequence) and not beam_args:
        if options.remove:
            return remove(options.folder, options.remove)
        from beam_pipeline.writing.attach_table import attach_table

        return attach_table(options)
    raise UsageError("Only a --function or a --backbone runs on Beam.\nDrop Beam's flags.")


def _compute(
    options: AttachOptions, beam_args: "BeamArguments", progress: Progress | None
) -> _Result:
    """Attaches the columns of a function or a backbone."""
    weight_paths = embeddings.weight_paths(options)
    options = options.model_copy(update=weight_paths)
    if options.function:
        options.function.check_syntax("--function")
        model = columns.shared_function(options)
        plan = functools.partial(columns.plan_function, options)
    else:
        model = embeddings.shared_backbone("attach --backbone", options, options.column)
        plan = functools.partial(embeddings.plan, options)
    computation = Computation(
        model=model,
        plan=plan,
        runs_backbone=not options.function,
        output=("folder", options.folder),
        reads=list(weight_paths.items()),
        data=options.folder,
        accept=options.accept,
    )
    stats, written = run_computation(computation, beam_args, options, progress)
    if not isinstance(stats, Stats):
        return stats
    arguments = options.arguments_to_fill()
    summaries = {
        name: summarize(column, stats)
        for name, column in stats.attached.items()
        if column.source.arguments == arguments
    }
    return AttachResult(summaries, written)
