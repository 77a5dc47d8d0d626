"""Defines the manifest row, which is the one model of an image, and works on tables of rows.

Arrow tables of these rows travel from the listing to the published files, and each stage fills in
its own columns. docs/manifest.md describes the published columns.

A user's column travels as text, under the key that it has in the records (`image/column/NAME`). It
gets its own name and type only when it is published.
"""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import example, keys
from beam_pipeline.sample import tables
from beam_pipeline.sample.split_names import TRAIN

# The values of the `status` column. A row is *pending*, with a null status, until a stage sets one.
WRITTEN = "written"
REJECTED = "rejected"
DROPPED = "dropped"
# An update found that the image has left the input.
REMOVED = "removed"

# The values of the `reason` column for an image that was dropped before its file was read.
CLASS_DROPPED = "class_dropped"
EXCLUDED = "excluded"
MAX_PER_CLASS = "max_per_class"
LIMIT = "limit"
DROPPED_BEFORE_READING = CLASS_DROPPED, EXCLUDED, MAX_PER_CLASS, LIMIT

# The values of `reason` for an image that was dropped as a copy of another.
DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near_duplicate"
LEAK = "leak"

# The columns by which near-duplicates are found.
HASH_COLUMNS = ["phash", "colours", "darkest", "lightest"]

# The `reason` of an image that was rejected because its file does not exist.
MISSING = "missing"

# An image's pixel count, then the sum of each channel, then the sum of squares of each channel.
Moments = list[int]

# The key in an image's `stat_counts` for the largest number of boxes that it has at any size.
MOST_OBJECTS = "most/objects"

_TEXT = pa.string()
_NUMBER = pa.int64()
_TEXTS = pa.list_(pa.string())
# Where an image's record at one size lies in the published shards.
RECORD_LOCATION = pa.struct({"size": _TEXT, "shard": _TEXT, "offset": _NUMBER, "length": _NUMBER})
# The published columns.
SCHEMA = pa.schema(
    {
        "id": _TEXT,
        "status": _TEXT,
        "reason": _TEXT,
        "detail": _TEXT,
        "split": _TEXT,
        "labels": _TEXTS,
        "object_labels": _TEXTS,
        "source_id": _TEXT,
        "sha256": _TEXT,
        "source": _TEXT,
        "source_version": _TEXT,
        "source_bytes": _NUMBER,
        "source_width": _NUMBER,
        "source_height": _NUMBER,
        "source_format": _TEXT,
        "source_orientation": _NUMBER,
        "group": _TEXT,
        "objects": _NUMBER,
        "captions": _NUMBER,
        "odd_boxes": _NUMBER,
        "phash": _TEXT,
        "colours": _TEXT,
        "darkest": _NUMBER,
        "lightest": _NUMBER,
        "sharpness": pa.float64(),
        "annotations_digest": _TEXT,
        "stored_annotations_digest": _TEXT,
        # For an image with a class mask: a digest of its annotations and the mask file's bytes.
        "mask_digest": _TEXT,
        "picture_checksums": _TEXT,
        "excluded_as": _TEXT,
        "change": _TEXT,
        # The provisional split of an image that was moved to keep copies together.
        "moved_from": _TEXT,
        # The result of `example.describe` for the record, as JSON.
        "record_keys": _TEXT,
        # What the image adds to `stats.json`: counts under keys such as "format/JPEG", and the
        # `Moments` of its pixels, one size after another.
        "stat_counts": pa.map_(_TEXT, _NUMBER),
        "stat_moments": pa.list_(_NUMBER),
        "records": pa.list_(RECORD_LOCATION),
    }
)

# Where a record lies before shards are cut. The path is empty if the record is in the same part
# file as its row.
SPAN = pa.struct({"path": _TEXT, "version": _TEXT, "offset": _NUMBER, "length": _NUMBER})
# The columns that only the pipeline needs. They are never published.
WORKING = pa.schema(
    {
        # The sources fill in these columns. `dataset.samples` packs and unpacks `annotations`.
        "annotations": pa.binary(),
        "input_id": _TEXT,
        "masks": _NUMBER,
        "keypoints": _NUMBER,
        "implausible_boxes": _NUMBER,
        "has_class_mask": pa.bool_(),
        "had_boxes": pa.bool_(),
        # The split that the image had before --splits and --folds were applied.
        "stated_split": _TEXT,
        # In an update: the split that the image keeps from the base, or that it joins because it
        # is a copy of an image there.
        "pinned": _TEXT,
        # In an update: whether the base has the image exactly as it is, apart from its split.
        "is_same": pa.bool_(),
        # Where the image's record lies at each size, until shards are cut.
        "spans": pa.list_(SPAN),
        "cpu_seconds": pa.float64(),
    }
)

# Each row can have a second row *joined*, in extra columns whose names start with a prefix.
# The prefix of the same image's row in the base of an update.
OLD = "old."
# The prefix of a row whose stored image can be reused. That row comes from an input that is itself
# a data set, or else from an identical file in the base.
STORED = "stored."

_TYPES = {field.name: field.type for field in (*SCHEMA, *WORKING)}
# This long text is the same in most rows. Without a dictionary, it would be a third of their bytes.
_TYPES["record_keys"] = pa.dictionary(pa.int32(), _TEXT)
_DEFAULTS = {"labels": [], "object_labels": [], "objects": 0, "captions": 0, "odd_boxes": 0}
_ANNOTATION_KEY_PREFIXES = ("image/object/", keys.CAPTION, keys.CLASS_MASK, keys.COLUMN_PREFIX)


def type_of(column: str) -> pa.DataType:
    """Returns the Arrow type that a column has in memory. Any unknown column is text."""
    return _TYPES.get(column, _TEXT)


def new_rows(count: int, columns: Mapping[str, Any]) -> pa.Table:
    """Returns a table of `count` rows with all published and working columns.

    `columns` gives the values of some columns, as lists or Arrow columns, and may add the user's
    columns. Every other column gets its default value, or nulls.
    """
    arrays = {}
    for name in _TYPES | dict(columns):
        values = columns.get(name)
        if isinstance(values, tables.Column):
            arrays[name] = values
        elif values is not None:
            arrays[name] = tables.array(values, type_of(name))
        elif name in _DEFAULTS:
            default = pa.array([_DEFAULTS[name]], type_of(name))
            arrays[name] = default.take(np.zeros(count, int))
        else:
            arrays[name] = pa.nulls(count, type_of(name))
    return pa.table(arrays)


def from_dicts(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Returns a table with all columns, from one dict per row that holds some of the columns."""
    return with_values(new_rows(len(rows), {}), rows)


def with_values(rows: pa.Table, new_values: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Returns the rows updated from `new_values`, which holds one dict of columns per row.

    Where a row's dict lacks a column, or has None for it, the row keeps its value.
    """
    names = sorted(set().union(*new_values))
    if not names:
        return rows
    structs = tables.array(new_values, pa.struct({name: type_of(name) for name in names}))
    columns = dict(zip(names, structs.flatten(), strict=True))
    for name, column in columns.items():
        has_old_values = name in rows.column_names and rows[name].null_count < len(rows)
        if column.null_count and has_old_values:
            columns[name] = compute.coalesce(column, rows[name])
    return tables.with_columns(rows, columns)


def joined_rows(rows: pa.Table, prefix: str) -> pa.Table:
    """Returns the rows joined under the prefix `OLD` or `STORED`, with plain column names.

    The result is aligned with `rows`. Where a row has nothing joined, the result's id is null.
    """
    joined = tables.select_prefixed(rows, prefix)
    if joined.num_columns:
        return joined
    return _null_rows(len(rows))


@functools.lru_cache(maxsize=1)
def _null_rows(count: int) -> pa.Table:
    return pa.table({name: pa.nulls(count, arrow_type) for name, arrow_type in _TYPES.items()})


def with_joined_rows(rows: pa.Table, prefix: str, others: pa.Table) -> pa.Table:
    """Returns the rows with the aligned table `others` joined under the prefix `OLD` or `STORED`.

    Whatever was joined under that prefix before is replaced.
    """
    return tables.with_columns(
        without_joined_rows(rows, prefix), tables.with_prefix(others, prefix)
    )


def without_joined_rows(rows: pa.Table, *prefixes: str) -> pa.Table:
    """Returns the rows without the columns that are joined under these prefixes."""
    return rows.select([name for name in rows.column_names if not name.startswith(prefixes)])


def splits_of(rows: pa.Table) -> tables.Column:
    """Returns the split of each row. A row that has no split counts as a training row."""
    return rows["split"].fill_null(TRAIN)


def user_columns(rows: pa.Table) -> list[str]:
    """Returns the names of the user's columns in a table, each with `keys.COLUMN_PREFIX`."""
    return [name for name in rows.column_names if name.startswith(keys.COLUMN_PREFIX)]


def is_reserved_name(name: str) -> bool:
    """Returns whether a user's column has the name of a published column.

    Letter case does not count, because SQL ignores it.
    """
    return name.casefold() in SCHEMA.names


def published_name(key: str) -> str:
    """Returns the manifest's name for a user's column: its own if that is free, else its key."""
    name = key.removeprefix(keys.COLUMN_PREFIX)
    return key if is_reserved_name(name) else name


def has_status(rows: pa.Table, status: str) -> np.ndarray:
    """Returns a boolean mask of the rows that have this status."""
    return tables.mask(compute.equal(rows["status"], status))


def is_written(rows: pa.Table) -> np.ndarray:
    """Returns a boolean mask of the rows whose images have records."""
    return has_status(rows, WRITTEN)


def is_pending(rows: pa.Table) -> np.ndarray:
    """Returns a boolean mask of the rows that have no status yet, and are still to be encoded."""
    return ~tables.is_known(rows["status"])


def was_selected(rows: pa.Table) -> np.ndarray:
    """Returns a boolean mask of the published rows that reached encoding, whatever the outcome."""
    is_in_input = tables.is_in(rows["status"], (WRITTEN, REJECTED, DROPPED))
    return is_in_input & ~tables.is_in(rows["reason"], DROPPED_BEFORE_READING)


class RowClasses(NamedTuple):
    """The distinct pairs of a row and one of its classes, as two parallel arrays."""

    # The index of each pair's row, in ascending order.
    rows: np.ndarray
    # The index in `names` of each pair's class.
    codes: np.ndarray
    names: list[str]


def classes_of(rows: pa.Table) -> RowClasses:
    """Returns the classes that each row has, whether as a label or as the class of a box."""
    columns = [rows[name].combine_chunks() for name in ("labels", "object_labels")]
    codes, names = tables.codes(pa.concat_arrays([column.flatten() for column in columns]))
    row_indexes = np.concatenate(
        [tables.numbers(compute.list_parent_indices(column)) for column in columns]
    )
    # Pack each pair into one integer, so that `np.unique` removes the repeated pairs.
    class_count = max(1, len(names))
    packed_pairs = np.unique(row_indexes * class_count + codes)
    pair_rows, pair_codes = np.divmod(packed_pairs, class_count)
    return RowClasses(pair_rows, pair_codes, names)


def list_lengths(column: tables.Column) -> np.ndarray:
    """Returns the length of each list in a column of lists."""
    return tables.numbers(compute.list_value_length(column))


def picture_checksums(sizes: Iterable[str], images: Iterable[bytes]) -> str:
    """Returns the CRC-32C of the encoded image at each size, as in `224x224:0a1b2c3d`.

    These checksums show when a transform has changed the stored image. A row's `sha256` cannot,
    because it is the hash of the source file.
    """
    return " ".join(map("{}:{:08x}".format, sizes, map(google_crc32c.value, images)))


def checksums_by_size(checksums: str | None) -> dict[str, str]:
    """Returns `{size: checksum}` for a value of the `picture_checksums` column, or {} for None."""
    return dict(pair.split(":") for pair in (checksums or "").split())


def stored_annotations_digest(features: Mapping[str, Any]) -> str | None:
    """Returns a digest of a record's objects, captions, class mask and user's columns.

    Returns None if the record has none of these. The image's labels do not count. Nor do the
    numbers of the boxes' classes, because the record also has the names of those classes.
    """
    annotations = {
        key: value for key, value in features.items() if key.startswith(_ANNOTATION_KEY_PREFIXES)
    }
    annotations.pop(keys.OBJECT_LABEL, None)
    if not annotations:
        return None
    return hashlib.sha256(example.serialize(annotations)).hexdigest()[:32]
