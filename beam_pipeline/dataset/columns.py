"""Gives the manifest's columns as users see them: with their own names and types, in any format."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import attached, keys, manifest, manifest_files, migration
from beam_pipeline.dataset.stats import Stats

_INTERNAL = ("record_keys", "stat_counts", "stat_moments", "records")
# The columns that the records of a data set without a manifest still tell.
_DERIVED = (
    *("id", "status", "split", "labels", "object_labels", "source_id", "sha256"),
    *("source_width", "source_height", "objects", "captions"),
)
# The names that a batch has for its own fields, and that a file of values has for its keys.
_FIELDS = (
    *("image", "features", "label", "target", "boxes", "box_labels", "is_crowd", "difficult"),
    *("area", "masks", "keypoints", "class_mask", "source_size", "scale", "offset", "valid"),
    attached.KEY,
)
_USER_TYPES = {"int64": pa.int64(), "float": pa.float64(), "bytes": pa.string()}


def user_keys(stats: Stats) -> dict[str, str]:
    """Returns the record key of each of the user's columns, by its name in the manifest."""
    column_keys = [key for key in stats.features if key.startswith(keys.COLUMN_PREFIX)]
    return {manifest.published_name(key): key for key in column_keys}


def schema_of(stats: Stats) -> pa.Schema:
    """Returns the columns that a condition can use: the user's, and then the documented ones."""
    types = {name: _USER_TYPES[stats.features[key].dtype] for name, key in user_keys(stats).items()}
    types |= {name: attached.condition_type(column) for name, column in stats.attached.items()}
    for field in manifest.SCHEMA:
        is_known = bool(stats.manifest) or field.name in _DERIVED
        if is_known and field.name not in _INTERNAL:
            types[field.name] = field.type
    return pa.schema(types)


def name_problem(name: Any, stats: Stats, others: Iterable[str] = ()) -> str | None:
    """Returns why a column cannot be attached under a name, or None if it can.

    `others` are the names of the other attached columns. Letter case does not count in SQL.
    """
    if not isinstance(name, str) or not name.isprintable() or name != name.strip() or not name:
        return "a name must be printable text, with no space at either end"
    if "," in name:
        return "a name cannot have a comma"
    if manifest.is_reserved_name(name) or name.casefold() in _FIELDS:
        return "Shardwright has a column or a field of that name"
    if name.casefold() in map(str.casefold, user_keys(stats)):
        return "the records have a column of that name"
    for other in others:
        if other != name and other.casefold() == name.casefold():
            return f"only its letter case differs from that of the column {other!r}"
    return None


def only_in_records(stats: Stats, names: Sequence[str]) -> list[str]:
    """Returns the `complete` argument with which `read_manifest` gives these columns' values."""
    wanted = {key for name, key in user_keys(stats).items() if name in names}
    return [key for key in migration.user_columns(stats) if key in wanted]


def typed(rows: pa.Table, stats: Stats, names: Sequence[str]) -> pa.Table:
    """Returns these columns of the rows that `read_manifest` gives, as `schema_of` describes them.

    In those rows, a user's column is text under its record key. For attached columns, use a
    `Selector`.
    """
    schema = schema_of(stats)
    key_by_name = user_keys(stats)
    # A table without columns keeps its length.
    result = rows.select([])
    for name in names:
        key = key_by_name.get(name, name)
        if name in stats.attached:
            raise ValueError(f"The manifest does not hold the attached column {name!r}.")
        if key not in rows.column_names:
            column = pa.nulls(len(rows), schema.field(name).type)
        elif name not in key_by_name:
            column = rows[name]
        else:
            column = rows[key].cast(schema.field(name).type)
            if pa.types.is_floating(column.type) and only_in_records(stats, [name]):
                # A record has a float32. Its shortest spelling makes 0.1 equal to 0.1 again.
                column = column.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
        result = result.append_column(name, column)
    return result


class Selector:
    """Takes some columns of `schema_of`, attached ones too, from the rows of `read_manifest`."""

    def __init__(self, folder: str, stats: Stats, names: Sequence[str]) -> None:
        self._stats = stats
        self._names = list(names)
        self._values = {
            name: attached.Values(folder, stats, name) for name in names if name in stats.attached
        }

    def select(self, rows: pa.Table) -> pa.Table:
        """Returns the columns for these rows. An attached one is null where it has no value."""
        own_names = [name for name in self._names if name not in self._values]
        result = typed(rows, self._stats, own_names)
        for name, values in self._values.items():
            # A removed image may have had the id of a written one.
            ids = compute.if_else(manifest.is_written(rows), rows["id"], None)
            result = result.append_column(name, values.column(ids))
        return result.select(self._names)


def read_columns(
    folder: str,
    stats: Stats,
    names: Sequence[str],
    files: Sequence[str] | None = None,
    complete: Sequence[str] = (),
) -> Iterator[pa.Table]:
    """Yields these columns of `schema_of`, in tables whose rows are those of `read_manifest`.

    An attached column is null where an image has no value. An older data set has the user's columns
    only in its records, so asking for one of those reads the shards. `files` and `complete` are as
    for `read_manifest`.
    """
    selector = Selector(folder, stats, names)
    to_read: list[str] | None = None
    if names and not set(names) & set(user_keys(stats)):
        to_read = [name for name in names if name not in stats.attached]
        if len(to_read) < len(names):
            to_read = list(dict.fromkeys(["id", "status", *to_read]))
    complete = [*complete, *only_in_records(stats, names)]
    for rows in manifest_files.read_manifest(
        folder, stats, to_read, files=files, complete=complete
    ):
        yield selector.select(rows)
