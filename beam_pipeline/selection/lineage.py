"""Matches each new row to its image's row in the base, which is called its old row.

The match takes the three steps that `dataset.changes` describes:

1. `join_by_id` matches files with the same id and the same content. Files whose hashes are not
   known are read first, and `confirm_id_matches` then completes the step for them.
2. `join_by_content` matches the same content under another id, which is a rename.
3. `join_by_id_again` matches the same id with other content, which is an edit.

Each step works on one bucket of new and old rows, and yields tables with the route that they take
next. In the end, a new row has its old row joined in the `OLD` columns, and an old row that
nothing matched is `REMOVED`.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import changes, manifest, spans
from beam_pipeline.dataset.manifest import (
    LIMIT,
    MAX_PER_CLASS,
    MISSING,
    OLD,
    REJECTED,
    REMOVED,
    STORED,
)
from beam_pipeline.sample import tables
from beam_pipeline.sample.split_names import split_order
from beam_pipeline.selection import units

_ROWS_PER_BUCKET = 30_000
_FILES_TO_HASH_AT_ONCE = 500

# The route of new rows whose files must be hashed, and then go to `confirm_id_matches`.
TO_HASH = "to_hash"
# The route to `join_by_content`.
BY_CONTENT = "by_content"
# The route to the next join by id.
BY_ID = "by_id"
# The route of rows that need no further matching, and go to `settle`.
SETTLED = "settled"
# A route, and the rows that take it.
Routed = tuple[str, pa.Table]

# A column that only old rows have. It is true unless a file still has the row's id and content.
_HAS_LEFT = "has_left"
# A column of old rows. It is true if a file still has the row's id, but the row has no hash that
# could show whether that file is the same image.
_IS_UNPROVEN = "is_unproven"
# A data set keeps only these columns of an image that has left its input.
_COLUMNS_OF_REMOVED = [
    "id",
    "reason",
    "split",
    "labels",
    "group",
    "source",
    "source_id",
    "sha256",
    "excluded_as",
    *manifest.HASH_COLUMNS,
]


def bucket_count(rows: int) -> int:
    """Returns the number of buckets for a join of this many old and new rows together."""
    return 1 + rows // _ROWS_PER_BUCKET


def mark_as_old(rows: pa.Table, has_left: np.ndarray | bool = True) -> pa.Table:
    """Returns the rows marked as old rows, so that they can share a bucket with new ones."""
    return tables.with_columns(rows, {_HAS_LEFT: np.full(len(rows), has_left)})


def split_new_and_old(bucket: Iterable[pa.Table]) -> tuple[pa.Table, pa.Table]:
    """Returns a bucket's new rows and its old rows, as two tables that may be empty."""
    new_tables = []
    old_tables = []
    for rows in bucket:
        if _HAS_LEFT in rows.column_names:
            old_tables.append(rows)
        else:
            new_tables.append(rows)
    if not new_tables:
        new_tables = [manifest.new_rows(0, {})]
    if not old_tables:
        empty = manifest.new_rows(0, {"position": pa.nulls(0, pa.float64())})
        old_tables = [mark_as_old(empty.select([*manifest.SCHEMA.names, "spans", "position"]))]
    return tables.concat(new_tables), tables.concat(old_tables)


def _join_old(rows: pa.Table, old: pa.Table, matches: np.ndarray) -> pa.Table:
    """Returns the rows, each with the old row at its index in `matches`, or nulls for -1."""
    markers = [name for name in (_HAS_LEFT, _IS_UNPROVEN) if name in old.column_names]
    return manifest.with_joined_rows(rows, OLD, tables.take(old.drop_columns(markers), matches))


def _has_old(rows: pa.Table) -> np.ndarray:
    return tables.is_known(rows[f"{OLD}id"])


def join_by_id(bucket: Iterable[pa.Table]) -> Iterator[Routed]:
    """Matches new rows to the old rows with the same id, and yields `(route, rows)` pairs.

    A file that still has the version that the base read is not read again. Other files take the
    route `TO_HASH`. The remaining rows take the route `SETTLED`, `BY_CONTENT` or `BY_ID`.
    """
    rows, old = split_new_and_old(bucket)
    is_removed = manifest.has_status(old, REMOVED)
    matchable_ids = tables.set_where(old, is_removed, id=None)["id"]
    matches = tables.find(rows["id"], matchable_ids)
    rows = _join_old(rows, old, matches)
    old = tables.keep(old, changes.unmatched(len(old), matches))

    # An image that was dropped with its class is read only to keep its remembered hash true.
    needs_hash = manifest.is_pending(rows) | tables.is_known(rows[f"{OLD}sha256"])
    rows = units.with_versions(rows, needs_hash)
    rows, is_unchanged = with_known_hashes(rows)
    must_read = needs_hash & ~is_unchanged
    to_hash = tables.keep(rows, must_read)
    for start in range(0, len(to_hash), _FILES_TO_HASH_AT_ONCE):
        yield TO_HASH, to_hash.slice(start, _FILES_TO_HASH_AT_ONCE)
    rows = tables.keep(rows, ~must_read)
    yield from confirm_id_matches(rows)
    yield from _route_old_rows(old)


def with_known_hashes(rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Gives each row the hash of its old row, if its file has the same path and version.

    Returns the rows, and which of them therefore need not be read.
    """
    old = manifest.joined_rows(rows, OLD)
    is_unchanged = tables.is_known(old["source_version"])
    for name in ("source", "source_version"):
        is_unchanged &= tables.are_equal(rows[name], old[name])
    # A file that a cap left unread stays unread. Any other cause of a missing hash may be over.
    was_capped = tables.is_in(old["reason"], (MAX_PER_CLASS, LIMIT))
    is_unchanged &= tables.is_known(old["sha256"]) | was_capped
    return tables.set_where(rows, is_unchanged, sha256=old["sha256"]), is_unchanged


def _route_old_rows(old: pa.Table) -> Iterator[Routed]:
    """Yields old rows with a hash as `BY_CONTENT`, and unmatched ones without as `BY_ID`."""
    has_hash = tables.is_known(old["sha256"])
    yield BY_CONTENT, tables.keep(old, has_hash)
    yield BY_ID, old.filter(~has_hash & tables.mask(old[_HAS_LEFT]))


def confirm_id_matches(rows: pa.Table) -> Iterator[Routed]:
    """Confirms or undoes the matches of `join_by_id` by hash, and yields `(route, rows)` pairs.

    The routes are `SETTLED`, `BY_CONTENT` and `BY_ID`. A row keeps its old row only if the content
    is the same. Even a matched old row goes on to the join by content, because a new file may be a
    copy of its image.
    """
    old = tables.select_prefixed(rows, OLD)
    has_old = _has_old(rows)
    has_hash = tables.is_known(rows["sha256"])
    is_unproven = has_hash & ~tables.is_known(old["sha256"])
    is_confirmed = has_old & ~is_unproven & ~changes.has_other_bytes(old, rows)
    marked_old = mark_as_old(old, has_left=~is_confirmed)
    marked_old = marked_old.append_column(_IS_UNPROVEN, pa.array(is_unproven))
    yield from _route_old_rows(tables.keep(marked_old, has_old))

    if (has_old & ~is_confirmed).any():
        rows = _join_old(rows, old, np.where(is_confirmed, np.arange(len(rows)), -1))
    # A row whose own record is lost may find the same image in the record of an identical file.
    old_is_complete = spans.has_spans(old) | manifest.has_status(old, REJECTED)
    is_settled = is_confirmed & (old_is_complete | ~has_hash)
    yield SETTLED, tables.keep(rows, is_settled)
    yield BY_CONTENT, rows.filter(~is_settled & has_hash)
    yield BY_ID, rows.filter(~is_settled & ~has_hash)


def join_by_content(bucket: Iterable[pa.Table]) -> Iterator[Routed]:
    """Matches renamed files to their old rows by content hash, and finds copies of old images.

    It yields `(route, rows)` pairs. New rows that have an old row are `SETTLED`. The unmatched
    rows, new and old, take the route `BY_ID`.
    """
    rows, old = split_new_and_old(bucket)
    unmatched_old = old.filter(old[_HAS_LEFT])
    if len(rows):
        rows = _join_content_matches(rows, old)
        has_old = _has_old(rows)
        yield SETTLED, rows.filter(has_old)
        rows = rows.filter(~has_old)
        matches = changes.by_content(unmatched_old, rows)
        rows = _join_old(rows, unmatched_old, matches)
        yield SETTLED, rows.filter(matches >= 0)
        yield BY_ID, rows.filter(matches < 0)
        unmatched_old = unmatched_old.filter(changes.unmatched(len(unmatched_old), matches))
    yield BY_ID, unmatched_old


def _join_content_matches(rows: pa.Table, old: pa.Table) -> pa.Table:
    """Returns the rows, each pinned to the split of an old row with the same content, if any.

    That old row is joined in the `STORED` columns, so that its encoded image can be reused,
    unless the row has a stored row from the input already.
    """
    old = old.filter(tables.find(old["sha256"], rows["sha256"]) >= 0)
    if not len(old):
        return rows
    # Of several old rows with one hash, one with a record wins, and then the one in the last split,
    # because an image that is evaluated on must not be trained on.
    split_ranks = [split_order(split) if split else () for split in tables.values(old["split"])]
    preferences = list(
        zip(spans.has_spans(old), split_ranks, tables.values(old["id"]), strict=True)
    )
    best_first = sorted(range(len(old)), key=preferences.__getitem__, reverse=True)
    old = old.take(best_first)
    content_matches = tables.take(old, tables.find(rows["sha256"], old["sha256"]))
    rows = tables.with_columns(rows, {"pinned": content_matches["split"]})
    from_input = manifest.joined_rows(rows, STORED)
    stored = tables.choose(tables.is_known(from_input["id"]), from_input, content_matches)
    return manifest.with_joined_rows(rows, STORED, stored)


def join_by_id_again(bucket: Iterable[pa.Table]) -> Iterator[Routed]:
    """Matches edited files to their old rows by id, and marks all other old rows as removed.

    It yields the new rows and the rows of removed images, both with the route `SETTLED`.
    """
    rows, old = split_new_and_old(bucket)
    # Of several old rows with one id, that of the image that was there last comes first.
    old = old.sort_by("sha256")
    old = old.take(np.argsort(manifest.has_status(old, REMOVED), kind="stable"))
    matches = changes.by_id(old, rows)
    matched = tables.take(old, matches)
    # A different image under the id of a removed one takes its split, but not its row, because the
    # removed image may yet return.
    reuses_id = manifest.has_status(matched, REMOVED) & changes.has_other_bytes(matched, rows)
    matches[reuses_id] = -1
    pinned = compute.coalesce(rows["pinned"], matched["split"])
    rows = tables.set_where(rows, reuses_id, pinned=pinned)
    yield SETTLED, _join_old(rows, old, matches)

    gone = old.filter(changes.unmatched(len(old), matches))
    if _IS_UNPROVEN in gone.column_names:
        gone = gone.filter(~tables.mask(gone[_IS_UNPROVEN]))
    removed = manifest.new_rows(len(gone), {name: gone[name] for name in _COLUMNS_OF_REMOVED})
    removed = tables.set_where(removed, np.ones(len(gone), bool), status=REMOVED)
    yield SETTLED, tables.set_where(removed, manifest.is_written(gone), change=changes.REMOVED)


def settle(rows: pa.Table) -> pa.Table:
    """Returns `SETTLED` rows with the pinned split and the source id of their old rows.

    It also keeps the old hash of a file that was not read, and fills in the column `is_same`.
    """
    if f"{OLD}id" not in rows.column_names:
        # These are the rows of removed images, which remember their own split.
        return tables.with_columns(rows, {"pinned": rows["split"]})
    old = tables.select_prefixed(rows, OLD)
    is_pending = manifest.is_pending(rows)
    # While an image had no record, the input may have given its source id to another image.
    is_renumbered = ~manifest.is_written(old) & tables.is_known(rows["input_id"])
    pinned = compute.coalesce(old["split"], rows["pinned"])
    rows = tables.with_columns(rows, {"pinned": pinned, "source_id": old["source_id"]})
    rows = tables.set_where(rows, is_renumbered, source_id=None)
    rows = tables.set_where(rows, ~is_pending, split=compute.coalesce(rows["split"], pinned))

    # A hash that is only remembered gets no version, so that no file is ever assumed to have it.
    is_unread = ~is_pending | ~tables.is_known(rows["source_version"])
    keeps_old_hash = is_unread & ~tables.is_known(rows["sha256"]) & tables.is_known(old["sha256"])
    rows = tables.set_where(rows, keeps_old_hash, sha256=old["sha256"], source_version=None)
    return tables.with_columns(rows, {"is_same": matches_old_row(rows) & ~has_other_images(rows)})


def matches_old_row(rows: pa.Table) -> np.ndarray:
    """Returns which rows have the id, content, annotations and problem of their old rows.

    The split is not compared. A row that the base did not select never counts as the same.
    """
    old = manifest.joined_rows(rows, OLD)
    is_same = manifest.was_selected(old)
    for name in ("id", "sha256", "labels", "group", "annotations_digest"):
        is_same &= tables.are_equal(rows[name], old[name])
    # A row that was derived from a record does not know its annotations as the input has them.
    is_derived = ~tables.is_known(old["stat_moments"])
    is_same &= ~(is_derived & tables.is_known(old["stored_annotations_digest"]))
    has_problem = tables.is_known(rows["reason"]) | tables.is_in(old["reason"], [MISSING])
    for name in ("reason", "detail"):
        is_same &= ~has_problem | tables.are_equal(rows[name], old[name])
    return is_same


def is_from_data_set(rows: pa.Table) -> np.ndarray:
    """Returns which rows come from an input that is itself a data set.

    Their `STORED` row has a `fit`, which that of a content match in the base lacks.
    """
    if f"{STORED}fit" not in rows.column_names:
        return np.zeros(len(rows), bool)
    return tables.is_known(rows[f"{STORED}fit"])


def has_other_images(rows: pa.Table) -> np.ndarray:
    """Returns which rows from an input data set may have another encoded image than in the base.

    The `sha256` cannot show that, because it is the hash of the original file, whatever was done
    to the image since. So this compares the images' checksums, or else the files' versions.
    """
    old = manifest.joined_rows(rows, OLD)
    is_comparable = is_from_data_set(rows) & manifest.is_written(old)
    if not is_comparable.any():
        return is_comparable
    old_checksums = old["picture_checksums"]
    new_checksums = rows[f"{STORED}picture_checksums"]
    has_checksums = tables.is_known(old_checksums) & tables.is_known(new_checksums)
    has_same_checksums = tables.are_equal(old_checksums, new_checksums)
    old_files = tables.as_key(old["source"], old["source_version"])
    new_files = tables.as_key(rows["source"], rows["source_version"])
    is_same = np.where(has_checksums, has_same_checksums, tables.are_equal(old_files, new_files))
    return is_comparable & ~is_same
