"""Finds the manifest rows that a command's `--where` selects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import columns, manifest, published
from beam_pipeline.dataset.conditions import Condition
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables

# A condition on one of these columns asks about the images that were left out.
_OUTCOME_COLUMNS = {"status", "reason", "detail"}


class Matches(NamedTuple):
    """The rows for which a condition is true."""

    # The rows in stored order, with the columns that were asked for and those of the condition.
    rows: pa.Table
    # The names of the columns that the condition uses.
    condition_columns: list[str]
    # The number of rows on which the condition was tried.
    total: int


def find(
    folder: str, stats: Stats, where: str, names: Sequence[str], with_left_out: bool = False
) -> Matches:
    """Returns the written images that match a condition, with the manifest columns `names`.

    With `with_left_out`, a condition on an image's outcome is also tried on the images that have no
    record. An invalid condition raises a `UsageError`, and one that needs a missing value of an
    attached column raises a `DataError`.
    """
    condition = Condition.of(where, folder, stats)
    tries_all = with_left_out and not _OUTCOME_COLUMNS.isdisjoint(condition.columns)
    kept_names = list(dict.fromkeys([*names, *condition.columns]))
    read_names = list(dict.fromkeys([*kept_names, "status"]))
    pieces = []
    total = 0
    with published.one_version(folder):
        tried = columns.read_columns(folder, stats, read_names)
        if not tries_all:
            tried = (rows.filter(manifest.is_written(rows)) for rows in tried)
        for rows, is_match in condition.masks(tried):
            total += len(rows)
            pieces.append(rows.select(kept_names).filter(is_match))
    if not tries_all and total != stats.counts.written:
        raise published.damaged_shard(folder, "its manifest does not fit stats.json")
    return Matches(pa.concat_tables(pieces), condition.columns, total)


def find_some(folder: str, stats: Stats, where: str, names: Sequence[str]) -> Matches:
    """Returns the same as `find`, but raises a `DataError` if no image matches."""
    found = find(folder, stats, where, names)
    if not len(found.rows):
        raise no_match_error(folder, where)
    return found


def no_match_error(searched: str, where: str | None) -> DataError:
    """Returns the error for a condition that leaves a command with no image to work on."""
    return DataError(
        f"No image of {searched} matches {where!r}.\n"
        "Widen the condition. `shardwright inspect --where` counts its matches."
    )


def count_by_split(rows: pa.Table) -> dict[str, int]:
    """Returns how many of the rows each split has. Rows that have no split are not counted."""
    return tables.counts(rows["split"].drop_null())


def rows_to_show(rows: pa.Table, stats: Stats) -> list[dict[str, Any]]:
    """Returns each row as a dict for people or for JSON. An attached array is given by its type."""
    shown = tables.dicts(rows)
    for name, column in stats.attached.items():
        for row in shown:
            if row.get(name) is None:
                continue
            if column.shape:
                row[name] = column.type_name
            else:
                row[name] = plain_value(np.array(row[name], column.numpy_dtype))
    return shown


def plain_value(value: np.ndarray) -> Any:
    """Returns an attached value in Python's types, as JSON can hold it.

    A float gets only the digits of its own precision. One that is not finite becomes text.
    """
    if value.dtype.kind != "f":
        return value.tolist()
    texts = value.astype(str)
    return np.where(np.isfinite(value), texts.astype(float).astype(object), texts).tolist()


def value_text(value: Any) -> str:
    """Returns one value of a manifest column as text, with "NULL" for a missing one."""
    if value is None:
        return "NULL"
    if isinstance(value, list):
        return ", ".join(value)
    return str(value)
