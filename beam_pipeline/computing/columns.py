"""Attaches a model's outputs as columns, for those images that have no values yet."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from beam_pipeline import stops
from beam_pipeline.computing.function import UserFunction
from beam_pipeline.computing.inference import BatchFormat, Inference, SharedModel, rows_in
from beam_pipeline.computing.stage import Advance, Work, task_size
from beam_pipeline.config.attach import AttachOptions
from beam_pipeline.dataset import layout, manifest, published
from beam_pipeline.dataset.attached import KEY
from beam_pipeline.dataset.attached_list import ColumnSource
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, ShardwrightError
from beam_pipeline.reading import column_fields
from beam_pipeline.reading.examples import Preparation, default_fit
from beam_pipeline.reading.source import RecordSource, as_array
from beam_pipeline.sample import hashing, tables
from beam_pipeline.sample.geometry import Size
from beam_pipeline.writing import attach, commit

_log = logging.getLogger(__name__)
# Values wait in memory until they are this share of all that the process has computed, or until
# one of the two limits. So a kill loses little, and a long run writes few files.
_UNSAVED_SHARE = 0.2
_MOST_UNSAVED_SECONDS = 60
_MOST_UNSAVED_BYTES = 32 * 2**20
# What the key of a value must cover if the function is given one of these fields of a record. The
# image itself is always covered, and any other field is an annotation.
_INPUTS_BY_FIELD: dict[str, list[str]] = {
    "image": [],
    "features": [],
    "source_size": [],
    "scale": [],
    "offset": [],
    "label": ["labels"],
    "id": ["id"],
    "source_id": ["source_id"],
}


def read_stats(folder: str) -> Stats:
    """Returns a data set's stats, after finishing any commit that a killed run has left."""
    commit.finish_interrupted(folder)
    return published.read_stats(folder)


def shared_function(options: AttachOptions) -> SharedModel:
    """Returns the user's `--function` as a model."""
    assert options.function
    return SharedModel(functools.partial(UserFunction, options.function, options.batch_size))


def plan_function(options: AttachOptions, model: SharedModel) -> "ColumnWork":
    """Returns the work of attaching what `--function` gives. It does not run the user's code."""
    assert options.function
    stats = read_stats(options.folder)
    records = RecordSource(options.folder, list(stats.splits), options.image_size)
    fields = records.choose_fields(options.fields or None)
    if not options.fields:
        fields += records.choose_fields(["id"])
    size = records.size
    if not size and "image" in fields:
        size = _size_of_all_images(records)
    batch_format = BatchFormat(
        fields=tuple(sorted(fields)),
        size=size,
        channels=options.channels or stats.channels,
        fit=options.fit or default_fit(stats),
    )
    inputs, array_versions = _inputs_of(fields, records)
    source = ColumnSource(
        kind="function",
        name=options.function.spelling,
        digest=hashing.digest(options.function.digest, batch_format, array_versions),
        inputs=inputs,
        arguments=options.arguments_to_fill(),
    )
    return plan(options, source, stats, model, {}, batch_format)


def _size_of_all_images(records: RecordSource) -> Size:
    """Returns the one size of images that were not resized, or raises a stop if there is none."""
    stored = records.sets[0]
    if stored.size == layout.ORIGINAL and not stored.stats.options.get("transform"):
        sides = ["source_width", "source_height"]
        sizes = records.table(sides).group_by(sides).aggregate([]).to_pylist()
        if len(sizes) == 1 and all(sizes[0].values()):
            return Size(sizes[0]["source_width"], sizes[0]["source_height"])
    raise stops.stop(
        f"The images in {stored.folder} have no fixed size, and a batch needs one.",
        stops.Way("To give the function 224 x 224 pixels of each", {"image_size": "224"}),
    )


def _inputs_of(fields: tuple[str, ...], records: RecordSource) -> tuple[list[str], dict[str, str]]:
    """Returns the `inputs` of a function with these fields, and a version of each array column.

    A value's key cannot cover an array, so the function's digest covers what made the array.
    """
    stats = records.sets[0].stats
    column_by_field = column_fields.available(stats, records.record_fields())
    inputs = []
    array_versions = {}
    for name in fields:
        if name in column_by_field:
            inputs.append(column_by_field[name])
        elif name == "target":
            inputs.append(manifest.published_name(stats.target_key or ""))
        else:
            inputs += _INPUTS_BY_FIELD.get(name, ["annotations"])
    for name in list(inputs):
        column = stats.attached.get(name)
        if column and column.shape:
            inputs += column.source.inputs
            is_table = column.source.kind == "table"
            array_versions[name] = column.version if is_table else column.source.digest
    return sorted(set(inputs)), array_versions


def plan(
    options: AttachOptions,
    source: ColumnSource,
    stats: Stats,
    model: SharedModel,
    settings: dict[str, Any],
    batch_format: BatchFormat,
) -> "ColumnWork":
    """Returns the work of attaching a model's outputs to the data set that has these stats."""
    attachment = attach.begin(options.folder, source)
    records = RecordSource(options.folder, list(stats.splits), batch_format.size)
    if not stats == attachment.stats == records.sets[0].stats:
        raise published.replaced_error(options.folder)
    inference = Inference.of(records, batch_format, model, settings, options.workers)
    return ColumnWork(attachment.transaction, attachment, inference, options.where)


@dataclass(frozen=True)
class ColumnWork(Work):
    """The work of attaching columns. A task is a table of ids, keys and record numbers."""

    attachment: attach.Attachment
    inference: Inference
    where: str | None

    def tasks(self, is_local: bool) -> Iterator[pa.Table]:
        """Yields the chosen images that lack values, in stored order."""
        is_chosen = self._chosen()
        chosen = int(is_chosen.sum())
        size = task_size(chosen, is_local)
        to_do = 0
        waiting: list[pa.Table] = []
        for rows in self._rows_to_do(is_chosen):
            to_do += len(rows)
            waiting.append(rows)
            while sum(map(len, waiting)) >= size:
                joined = pa.concat_tables(waiting)
                yield joined.slice(0, size)
                waiting = [joined.slice(size)]
        if sum(map(len, waiting)):
            yield pa.concat_tables(waiting)
        if to_do:
            _log.info("Computing values for %s of %s images.", f"{to_do:,}", f"{chosen:,}")
        else:
            _log.info("No image needs a new value.")

    def _chosen(self) -> np.ndarray:
        """Returns whether `--where` chooses each record. Raises an error if it chooses none."""
        inference = self.inference
        fields, size, channels, fit = inference.format
        view = RecordSource(inference.folder, inference.splits, size, where=self.where)
        if not view.count:
            raise DataError(f"{inference.folder} has no image where {self.where}.\nWiden --where.")
        # A field that cannot be read should fail before any model is loaded for it.
        Preparation(view, fields, channels, fit).check_one_shape()
        is_chosen = np.zeros(view.sets[0].count, bool)
        is_chosen[as_array(view.numbers)] = True
        return is_chosen

    def _rows_to_do(self, is_chosen: np.ndarray) -> Iterator[pa.Table]:
        stats = self.attachment.stats
        next_number = {}
        start = 0
        for split in self.inference.splits:
            next_number[split] = start
            start += stats.splits[split].count
        for rows in self.attachment.rows():
            if not len(rows):
                continue
            # A file of the manifest has the rows of only one split.
            split = rows["split"][0].as_py()
            numbers = next_number[split] + np.arange(len(rows))
            next_number[split] += len(rows)
            is_wanted = is_chosen[numbers] & ~rows["done"].to_numpy()
            yield rows.select(["id", KEY]).append_column("number", [numbers]).filter(is_wanted)

    def compute(self, task: pa.Table, advance: Advance) -> list[Any]:
        """Stores the values of a task's images in work files, which `publish` finds by itself."""
        unsaved = _Unsaved(self.attachment, task)
        state = self.inference.model.state
        try:
            for outputs in self.inference.outputs(tables.numbers(task["number"])):
                unsaved.add(outputs)
                advance(rows_in(outputs))
                if unsaved.is_due(state.records):
                    unsaved.save()
        except (ShardwrightError, KeyboardInterrupt):
            with contextlib.suppress(ShardwrightError):
                unsaved.save()
            raise
        unsaved.save()
        return []

    def publish(self, staged: list[Any]) -> int:
        """Commits the values, unless none is new."""
        return self.attachment.publish().written


class _Unsaved:
    """The outputs for the next rows of a task, until they are written to a work file."""

    def __init__(self, attachment: attach.Attachment, rows: pa.Table) -> None:
        self._attachment = attachment
        self._rows = rows
        self._clear()

    def _clear(self) -> None:
        self._batches: list[dict[str, np.ndarray]] = []
        self._count = 0
        self._bytes = 0
        self._since = time.monotonic()

    def add(self, outputs: dict[str, np.ndarray]) -> None:
        self._batches.append(outputs)
        self._count += rows_in(outputs)
        self._bytes += sum(array.nbytes for array in outputs.values())

    def is_due(self, computed: int) -> bool:
        """Returns whether to save now, given the number of records that the process has done."""
        return (
            self._count >= _UNSAVED_SHARE * computed
            or self._bytes >= _MOST_UNSAVED_BYTES
            or time.monotonic() - self._since >= _MOST_UNSAVED_SECONDS
        )

    def save(self) -> None:
        # The state moves on first, so that an interrupt cannot pair values with the wrong rows.
        batches = self._batches
        count = self._count
        self._clear()
        rows = self._rows.slice(0, count)
        self._rows = self._rows.slice(count)
        if batches:
            columns = {
                name: np.concatenate([each[name] for each in batches]) for name in batches[0]
            }
            self._attachment.write(rows, columns)
