"""The one model of an image: a row of the manifest.

Tables of these rows travel from the listing to the published files, and each stage fills in its
own columns. docs/manifest.md describes the published ones. A user's column travels as text, under
its key in the records, and gets its own name and type when it is published.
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

# A row's status is null until a stage settles it. A removed image has left the input.
WRITTEN, REJECTED, DROPPED, REMOVED = "written", "rejected", "dropped", "removed"
CLASS_DROPPED, EXCLUDED, MAX_PER_CLASS, LIMIT = (
    "class_dropped",
    "excluded",
    "max_per_class",
    "limit",
)
DROPPED_BEFORE_READING = CLASS_DROPPED, EXCLUDED, MAX_PER_CLASS, LIMIT
DUPLICATE, NEAR_DUPLICATE, LEAK = "duplicate", "near_duplicate", "leak"
# The pixel count, the sum of each channel, then the sum of squares of each channel.
Moments = list[int]
# This is the reason of a reject whose file is not there.
MISSING = "missing"

# Among an image's `stat_counts`, this is the most boxes that it has at any size.
MOST_OBJECTS = "most/objects"

_TEXT, _NUMBER, _TEXTS = pa.string(), pa.int64(), pa.list_(pa.string())
PLACE = pa.struct({"size": _TEXT, "shard": _TEXT, "offset": _NUMBER, "length": _NUMBER})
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
        # This is of the annotations of an image that has a class mask, with that file's bytes.
        "mask_digest": _TEXT,
        "picture_checksums": _TEXT,
        "excluded_as": _TEXT,
        "change": _TEXT,
        # `example.describe` of the record, as JSON.
        "record_keys": _TEXT,
        # What the image adds to `stats.json`: counts under keys such as "format/JPEG", and the
        # `moments` of its pixels, one size after another.
        "stat_counts": pa.map_(_TEXT, _NUMBER),
        "stat_moments": pa.list_(_NUMBER),
        "records": pa.list_(PLACE),
    }
)

# The path is empty for a record in the part file that holds the row.
SPAN = pa.struct({"path": _TEXT, "version": _TEXT, "offset": _NUMBER, "length": _NUMBER})
# These columns are needed only on the way.
WORKING = pa.schema(
    {
        # The sources fill in these. `dataset.samples` packs and unpacks the annotations.
        "annotations": pa.binary(),
        "input_id": _TEXT,
        "masks": _NUMBER,
        "keypoints": _NUMBER,
        "implausible_boxes": _NUMBER,
        "has_class_mask": pa.bool_(),
        "had_boxes": pa.bool_(),
        # In an update: the split that the image keeps, or joins as a copy; and whether the base
        # knows it just as it is, apart from its split.
        "pinned": _TEXT,
        "is_same": pa.bool_(),
        # Where its record lies at each size, until shards are cut.
        "spans": pa.list_(SPAN),
        "cpu_seconds": pa.float64(),
    }
)
# Another row may ride along, with a prefix before its columns' names. This is the same image's row
# in the base.
OLD = "old."
# This is a row whose stored picture the image can use: in an input that is a data set, or else
# that of an identical file in the base.
STORED = "stored."

_TYPES = {field.name: field.type for field in (*SCHEMA, *WORKING)}
# This long text is the same in most rows, and would be a third of their bytes.
_TYPES["record_keys"] = pa.dictionary(pa.int32(), _TEXT)
_DEFAULTS = {"labels": [], "object_labels": [], "objects": 0, "captions": 0, "odd_boxes": 0}
_ANNOTATIONS = ("image/object/", keys.CAPTION, keys.CLASS_MASK, keys.COLUMN_PREFIX)


def type_of(column: str) -> pa.DataType:
    return _TYPES.get(column, _TEXT)


def new_rows(count: int, columns: Mapping[str, Any]) -> pa.Table:
    """Returns rows with every column. Those that are given may be lists or Arrow columns."""
    made = {}
    for name in _TYPES | dict(columns):
        given = columns.get(name)
        if isinstance(given, tables.Column):
            made[name] = given
        elif given is not None:
            made[name] = tables.array(given, type_of(name))
        elif name in _DEFAULTS:
            made[name] = pa.array([_DEFAULTS[name]], type_of(name)).take(np.zeros(count, int))
        else:
            made[name] = pa.nulls(count, type_of(name))
    return pa.table(made)


def from_dicts(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Returns rows with every column, from a dict for each that holds some of them."""
    return filled(new_rows(len(rows), {}), rows)


def filled(rows: pa.Table, found: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Returns the rows with the values from a dict for each. Where that has none, theirs stay."""
    names = sorted(set().union(*found))
    if not names:
        return rows
    structs = tables.array(found, pa.struct({name: type_of(name) for name in names}))
    columns = dict(zip(names, structs.flatten(), strict=True))
    for name, column in columns.items():
        has_values = name in rows.column_names and rows[name].null_count < len(rows)
        if column.null_count and has_values:
            columns[name] = compute.coalesce(column, rows[name])
    return tables.with_columns(rows, columns)


def riding_along(rows: pa.Table, prefix: str) -> pa.Table:
    """Returns the `OLD` or the `STORED` row of each. Where there is none, its id is null."""
    section = tables.section(rows, prefix)
    if section.num_columns:
        return section
    return _nulls(len(rows))


@functools.lru_cache(maxsize=1)
def _nulls(count: int) -> pa.Table:
    return pa.table({name: pa.nulls(count, kind) for name, kind in _TYPES.items()})


def with_riding(rows: pa.Table, prefix: str, others: pa.Table) -> pa.Table:
    """Returns the rows with these, one for each, as their `OLD` or their `STORED` rows."""
    return tables.with_columns(without(rows, prefix), tables.with_prefix(others, prefix))


def without(rows: pa.Table, *prefixes: str) -> pa.Table:
    """Returns the rows without those that ride along under these prefixes."""
    return rows.select([name for name in rows.column_names if not name.startswith(prefixes)])


def splits_of(rows: pa.Table) -> tables.Column:
    """Returns the split of each row. One that nothing has dealt to a split is for training."""
    return rows["split"].fill_null(TRAIN)


def user_columns(rows: pa.Table) -> list[str]:
    return [name for name in rows.column_names if name.startswith(keys.COLUMN_PREFIX)]


def clashes(name: str) -> bool:
    """Returns whether a user's column has the name of one of ours. SQL ignores case."""
    return name.casefold() in SCHEMA.names


def has_status(rows: pa.Table, status: str) -> np.ndarray:
    return tables.mask(compute.equal(rows["status"], status))


def is_written(rows: pa.Table) -> np.ndarray:
    return has_status(rows, WRITTEN)


def is_pending(rows: pa.Table) -> np.ndarray:
    """Returns which rows are still on their way to being encoded."""
    return ~tables.is_known(rows["status"])


def was_selected(rows: pa.Table) -> np.ndarray:
    """Returns which published rows reached encoding, whatever became of them then."""
    is_present = tables.is_in(rows["status"], (WRITTEN, REJECTED, DROPPED))
    return is_present & ~tables.is_in(rows["reason"], DROPPED_BEFORE_READING)


class RowClasses(NamedTuple):
    """A pair of a row and a class for each different label and class of a box."""

    rows: np.ndarray
    # These are places in `names`.
    codes: np.ndarray
    names: list[str]


def classes_of(rows: pa.Table) -> RowClasses:
    lists = [rows[name].combine_chunks() for name in ("labels", "object_labels")]
    codes, names = tables.codes(pa.concat_arrays([each.flatten() for each in lists]))
    owners = np.concatenate([tables.numbers(compute.list_parent_indices(each)) for each in lists])
    width = max(1, len(names))
    return RowClasses(*np.divmod(np.unique(owners * width + codes), width), names)


def list_lengths(column: tables.Column) -> np.ndarray:
    return tables.numbers(compute.list_value_length(column))


def picture_checksums(sizes: Iterable[str], pictures: Iterable[bytes]) -> str:
    """Returns the CRC-32C of the stored picture at each size, as in `224x224:0a1b2c3d`.

    A row's `sha256` is of the source file, so it stays the same when a transform changes.
    """
    return " ".join(map("{}:{:08x}".format, sizes, map(google_crc32c.value, pictures)))


def checksums_by_size(checksums: str | None) -> dict[str, str]:
    return dict(pair.split(":") for pair in (checksums or "").split())


def stored_annotations_digest(features: Mapping[str, Any]) -> str | None:
    """Returns a digest of all that annotates a record, apart from its labels.

    The record has the names of its boxes' classes, so their numbers do not count.
    """
    held = {k: v for k, v in features.items() if k.startswith(_ANNOTATIONS)}
    held.pop(keys.OBJECT_LABEL, None)
    return hashlib.sha256(example.serialize(held)).hexdigest()[:32] if held else None
