"""Finds each image's row in the base, in the three steps that `dataset.changes` describes.

Each step works on one bucket of new rows and old rows, and says where each of them goes next. In
the end a new row has its `OLD` row riding along, and an old row that nothing took is `REMOVED`.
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

# These say where rows go next.
TO_HASH, BY_CONTENT, BY_ID, SETTLED = "to_hash", "by_content", "by_id", "settled"
Routed = tuple[str, pa.Table]

# Only old rows have this column. It says whether no file has both the row's id and its bytes now.
_HAS_LEFT = "has_left"
# This marks an old row whose id a file still has, though nothing shows that it is the same image.
_IS_UNPROVEN = "is_unproven"
# This is all that a data set keeps of an image that has left its input.
_REMEMBERED = ["id", "reason", "split", "labels", "group", "source", "source_id", "sha256"]
_REMEMBERED += ["excluded_as"]


def bucket_count(rows: int) -> int:
    """Returns among how many buckets this many old and new rows are divided."""
    return 1 + rows // _ROWS_PER_BUCKET


def as_old(rows: pa.Table, has_left: np.ndarray | bool = True) -> pa.Table:
    """Marks rows as those of an earlier version, so that they can share a bucket with new ones."""
    return tables.with_columns(rows, {_HAS_LEFT: np.full(len(rows), has_left)})


def new_and_old(bucket: Iterable[pa.Table]) -> tuple[pa.Table, pa.Table]:
    new, old = list[pa.Table](), list[pa.Table]()
    for rows in bucket:
        (old if _HAS_LEFT in rows.column_names else new).append(rows)
    nothing = manifest.new_rows(0, {"position": pa.nulls(0, pa.float64())})
    none_old = as_old(nothing.select([*manifest.SCHEMA.names, "spans", "position"]))
    return tables.concat(new or [manifest.new_rows(0, {})]), tables.concat(old or [none_old])


def _with_old(rows: pa.Table, old: pa.Table, matches: np.ndarray) -> pa.Table:
    marks = [name for name in (_HAS_LEFT, _IS_UNPROVEN) if name in old.column_names]
    return manifest.with_riding(rows, OLD, tables.take(old.drop_columns(marks), matches))


def _has_old(rows: pa.Table) -> np.ndarray:
    return tables.is_known(rows[f"{OLD}id"])


def join_by_id(bucket: Iterable[pa.Table]) -> Iterator[Routed]:
    """Takes the first step. A file at the version that the base read is not read again."""
    rows, old = new_and_old(bucket)
    is_removed = manifest.has_status(old, REMOVED)
    matches = tables.find(rows["id"], tables.set_where(old, is_removed, id=None)["id"])
    rows, old = (
        _with_old(rows, old, matches),
        tables.keep(old, changes.unmatched(len(old), matches)),
    )
    # An image that was dropped with its class is read only to keep its remembered hash true.
    is_wanted = manifest.is_pending(rows) | tables.is_known(rows[f"{OLD}sha256"])
    rows, is_known = with_known_hashes(units.with_versions(rows, is_wanted))
    to_hash = tables.keep(rows, is_wanted & ~is_known)
    for start in range(0, len(to_hash), _FILES_TO_HASH_AT_ONCE):
        yield TO_HASH, to_hash.slice(start, _FILES_TO_HASH_AT_ONCE)
    rows = tables.keep(rows, is_known | ~is_wanted)
    yield from sort_out(rows)
    yield from _offered(old)


def with_known_hashes(rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Gives rows the hash of their old row if their file is at its version, and says which."""
    old = manifest.riding_along(rows, OLD)
    is_known = tables.is_known(old["source_version"])
    for name in ("source", "source_version"):
        is_known &= tables.are_equal(rows[name], old[name])
    # A file that a cap left unread stays so. Any other cause for that may be over.
    is_known &= tables.is_known(old["sha256"]) | tables.is_in(old["reason"], (MAX_PER_CLASS, LIMIT))
    return tables.set_where(rows, is_known, sha256=old["sha256"]), is_known


def _offered(old: pa.Table) -> Iterator[Routed]:
    has_hash = tables.is_known(old["sha256"])
    yield BY_CONTENT, tables.keep(old, has_hash)
    yield BY_ID, old.filter(~has_hash & tables.mask(old[_HAS_LEFT]))


def sort_out(rows: pa.Table) -> Iterator[Routed]:
    """Ends the first step, once the hashes are known. A row keeps an old row of the same bytes."""
    old, has_old = tables.section(rows, OLD), _has_old(rows)
    has_hash = tables.is_known(rows["sha256"])
    is_unproven = has_hash & ~tables.is_known(old["sha256"])
    stays = has_old & ~is_unproven & ~changes.has_other_bytes(old, rows)
    offered = as_old(old, has_left=~stays).append_column(_IS_UNPROVEN, pa.array(is_unproven))
    yield from _offered(tables.keep(offered, has_old))
    if (has_old & ~stays).any():
        rows = _with_old(rows, old, np.where(stays, np.arange(len(rows)), -1))
    # A row whose own record is lost may find the same picture in an identical file's.
    has_all = spans.has_spans(old) | manifest.has_status(old, REJECTED)
    is_settled = stays & (has_all | ~has_hash)
    yield SETTLED, tables.keep(rows, is_settled)
    yield BY_CONTENT, rows.filter(~is_settled & has_hash)
    yield BY_ID, rows.filter(~is_settled & ~has_hash)


def join_by_content(bucket: Iterable[pa.Table]) -> Iterator[Routed]:
    """Takes the second step, which finds renamed files and copies."""
    rows, old = new_and_old(bucket)
    vacant = old.filter(old[_HAS_LEFT])
    if len(rows):
        rows = _with_copies(rows, old)
        has_old = _has_old(rows)
        yield SETTLED, rows.filter(has_old)
        rows = rows.filter(~has_old)
        matches = changes.by_content(vacant, rows)
        rows = _with_old(rows, vacant, matches)
        yield SETTLED, rows.filter(matches >= 0)
        yield BY_ID, rows.filter(matches < 0)
        vacant = vacant.filter(changes.unmatched(len(vacant), matches))
    yield BY_ID, vacant


def _with_copies(rows: pa.Table, old: pa.Table) -> pa.Table:
    """Gives each row the split and the stored picture of an old row with the same bytes."""
    old = old.filter(tables.find(old["sha256"], rows["sha256"]) >= 0)
    if not len(old):
        return rows
    # An image that is evaluated on must not be trained on, so the last split comes first.
    splits = [split_order(split) if split else () for split in tables.values(old["split"])]
    ranks = list(zip(spans.has_spans(old), splits, tables.values(old["id"]), strict=True))
    old = old.take(sorted(range(len(old)), key=ranks.__getitem__, reverse=True))
    copies = tables.take(old, tables.find(rows["sha256"], old["sha256"]))
    rows = tables.with_columns(rows, {"pinned": copies["split"]})
    own = manifest.riding_along(rows, STORED)
    stored = tables.choose(tables.is_known(own["id"]), own, copies)
    return manifest.with_riding(rows, STORED, stored)


def join_by_id_again(bucket: Iterable[pa.Table]) -> Iterator[Routed]:
    """Takes the last step, which finds edited files. Old rows that are still left are removed."""
    rows, old = new_and_old(bucket)
    # Of several old rows with one id, that of the image that was there last comes first.
    old = old.sort_by("sha256")
    old = old.take(np.argsort(manifest.has_status(old, REMOVED), kind="stable"))
    matches = changes.by_id(old, rows)
    found = tables.take(old, matches)
    # Another image under a removed one's id takes its split. The removed one may yet return.
    is_other = manifest.has_status(found, REMOVED) & changes.has_other_bytes(found, rows)
    matches[is_other] = -1
    rows = tables.set_where(rows, is_other, pinned=compute.coalesce(rows["pinned"], found["split"]))
    yield SETTLED, _with_old(rows, old, matches)
    left = old.filter(changes.unmatched(len(old), matches))
    if _IS_UNPROVEN in left.column_names:
        left = left.filter(~tables.mask(left[_IS_UNPROVEN]))
    removed = manifest.new_rows(len(left), {name: left[name] for name in _REMEMBERED})
    removed = tables.set_where(removed, np.ones(len(left), bool), status=REMOVED)
    yield SETTLED, tables.set_where(removed, manifest.is_written(left), change=changes.REMOVED)


def settle(rows: pa.Table) -> pa.Table:
    """Fills in what `SETTLED` rows take over from their old rows."""
    if f"{OLD}id" not in rows.column_names:
        return tables.with_columns(rows, {"pinned": rows["split"]})
    old, is_pending = tables.section(rows, OLD), manifest.is_pending(rows)
    # While its image was away, the input may have given a number to another one.
    is_renumbered = ~manifest.is_written(old) & tables.is_known(rows["input_id"])
    pinned = compute.coalesce(old["split"], rows["pinned"])
    rows = tables.with_columns(rows, {"pinned": pinned, "source_id": old["source_id"]})
    rows = tables.set_where(rows, is_renumbered, source_id=None)
    rows = tables.set_where(rows, ~is_pending, split=compute.coalesce(rows["split"], pinned))
    # A hash that is only remembered has no version, so that no file is ever taken to have it.
    is_unread = ~is_pending | ~tables.is_known(rows["source_version"])
    remembers = is_unread & ~tables.is_known(rows["sha256"]) & tables.is_known(old["sha256"])
    rows = tables.set_where(rows, remembers, sha256=old["sha256"], source_version=None)
    return tables.with_columns(rows, {"is_same": is_as_it_was(rows) & ~has_other_images(rows)})


def is_as_it_was(rows: pa.Table) -> np.ndarray:
    """Returns which images their old rows describe just as they are, apart from their splits."""
    old = manifest.riding_along(rows, OLD)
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
    """Returns which rows have a `STORED` row of an input that is a data set, and not of a copy."""
    if f"{STORED}fit" not in rows.column_names:
        return np.zeros(len(rows), bool)
    return tables.is_known(rows[f"{STORED}fit"])


def has_other_images(rows: pa.Table) -> np.ndarray:
    """Returns which pictures of an input that is a data set may differ from their old ones.

    Such a picture has the hash of its first source, whatever was done to it since.
    """
    old = manifest.riding_along(rows, OLD)
    applies = is_from_data_set(rows) & manifest.is_written(old)
    if not applies.any():
        return applies
    before, now = old["picture_checksums"], rows[f"{STORED}picture_checksums"]
    files = (tables.as_key(each["source"], each["source_version"]) for each in (old, rows))
    has_both = tables.is_known(before) & tables.is_known(now)
    return applies & ~np.where(has_both, tables.are_equal(before, now), tables.are_equal(*files))
