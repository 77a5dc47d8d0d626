"""Encodes rows, and reuses existing records wherever that gives the same result.

An existing record can be the image's own in the base, that of an identical file in the base, or
the image's source in an input that is a data set. Each row is handled in one of three ways:

1. If the record would come out the same, the row only points at it, and it is copied later.
2. Otherwise, if the stored image is still right, a new record is built around that image.
3. Otherwise, the source file is encoded.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset import changes, manifest, spans, version
from beam_pipeline.dataset.manifest import OLD, REJECTED, STORED
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.fetch import StoredRecords
from beam_pipeline.encoding.parts import AddRecords
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.encoding.user_transform import DROPPED_BY_TRANSFORM
from beam_pipeline.sample import tables
from beam_pipeline.selection.lineage import is_from_data_set
from beam_pipeline.selection.units import UnitNumbers

# A row whose record is copied keeps these columns, and takes all others from the stored row.
_COLUMNS_NOT_COPIED = {
    "split",
    "source",
    "source_version",
    "source_bytes",
    "annotations_digest",
    "excluded_as",
    "change",
    "moved_from",
    "records",
}


@dataclass(frozen=True)
class Reuse:
    """The parts of a base that are still valid under this run's options and schema."""

    # Tells the base from any other, and from its own later versions.
    base_digest: str = ""
    # Whether the base's encoded images can be kept.
    images: bool = False
    # Whether its records can be copied whole, for samples that have not changed.
    records: bool = False
    # Whether the files that it rejected would be rejected again.
    rejects: bool = False
    # New images are numbered on from this source id, unless `own_source_ids` is set.
    last_source_id: int = 0
    # Whether new images can take the source ids that the input gives them.
    own_source_ids: bool = True


_NO_BASE = Reuse()


def encode_rows(
    encoder: Encoder,
    rows: pa.Table,
    add: AddRecords = lambda records: None,
    numbers: UnitNumbers = UnitNumbers(1),  # noqa: B008
    reuse: Reuse | None = None,
) -> pa.Table:
    """Encodes pending rows, and returns them with their status and encoding's other columns.

    The new records of each image are passed to `add`, in order. `reuse` is None without a base.
    """
    if reuse:
        rows = tables.with_columns(rows, {"input_id": _assign_source_ids(rows, numbers, reuse)})
    stored, can_keep_image, is_copied = _find_stored(rows, encoder.spec, reuse or _NO_BASE)
    is_rebuilt = can_keep_image & ~is_copied
    stored_records = StoredRecords.from_rows(stored.filter(is_rebuilt))
    rebuilt_ids = tables.values(rows["id"].filter(is_rebuilt))
    stored_by_id = dict(zip(rebuilt_ids, stored_records, strict=True))

    new_rows = manifest.without_joined_rows(rows, OLD, STORED)
    samples = to_samples(tables.keep(new_rows, ~is_copied))
    results = encoder.encode(samples, numbers.first, stored_by_id)
    updates: list[dict] = [{}] * len(rows)
    for index, result in zip(np.flatnonzero(~is_copied).tolist(), results, strict=True):
        updates[index] = result.row
        add(result.records)

    # A file that exists gets a hash only by being read. A missing file keeps its earlier hash.
    new_rows = tables.set_where(new_rows, tables.is_known(rows["source_version"]), sha256=None)
    new_rows = manifest.with_values(new_rows, updates)
    new_rows = _fill_copied_rows(new_rows, stored, is_copied)
    new_rows = version.with_image_checksums(new_rows, encoder.spec.options.size_names)
    if reuse:
        return with_changes(new_rows, manifest.joined_rows(rows, OLD))
    return new_rows


def _assign_source_ids(rows: pa.Table, numbers: UnitNumbers, reuse: Reuse) -> tables.Column:
    """Returns each row's source id: the base's, or else the input's or the next unused number."""
    if reuse.own_source_ids:
        return compute.coalesce(rows["source_id"], rows["input_id"])
    needs_id = ~tables.is_known(rows["source_id"])
    new_ids = reuse.last_source_id + numbers.new_before + np.cumsum(needs_id)
    return compute.coalesce(rows["source_id"], pa.array(new_ids).cast(pa.string()))


def _find_stored(
    rows: pa.Table, spec: EncodeSpec, reuse: Reuse
) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    """Finds the existing record that serves each row best.

    Returns the manifest row of that record, which rows can keep its image, and which rows can be
    copied from it whole.
    """
    old = manifest.joined_rows(rows, OLD)
    # The row of an identical file in the base, or of the image in an input data set.
    other = manifest.joined_rows(rows, STORED)
    old_has_image = _has_usable_image(old, rows, spec.options, reuse)
    other_has_image = _has_usable_image(other, rows, spec.options, reuse)
    is_passthrough = is_from_data_set(rows)

    was_rejected = manifest.has_status(old, REJECTED) & tables.is_known(old["sha256"])
    has_record = old_has_image & tables.is_known(old["stat_moments"])
    was_dropped = tables.is_in(old["reason"], [DROPPED_BY_TRANSFORM])
    old_is_valid = (was_rejected & reuse.rejects) | ((has_record | was_dropped) & reuse.records)
    old_is_valid &= tables.mask(rows["is_same"])

    can_keep_image = is_passthrough
    # What a transform makes of an image may depend on any part of its sample.
    if not spec.options.transform:
        can_keep_image = is_passthrough | old_has_image | other_has_image

    stored = old
    if tables.is_known(other["id"]).any():
        prefers_old = old_is_valid | (old_has_image & ~is_passthrough)
        stored = tables.choose(prefers_old, old, other)
    is_copied = old_is_valid | _can_copy_from_input(rows, spec)
    return stored, can_keep_image, is_copied


def _has_usable_image(
    stored: pa.Table, rows: pa.Table, options: EncodeOptions, reuse: Reuse
) -> np.ndarray:
    """Returns which `stored` rows of the base have the image that the new row's file would give."""
    if not reuse.images:
        return np.zeros(len(rows), bool)
    pixels = tables.numbers(stored["source_width"]) * tables.numbers(stored["source_height"])
    is_within_limits = pixels <= options.max_pixels
    is_within_limits &= tables.numbers(rows["source_bytes"]) <= options.max_file_bytes
    return changes.is_same_file(stored, rows) & is_within_limits & spans.has_spans(stored)


def _can_copy_from_input(rows: pa.Table, spec: EncodeSpec) -> np.ndarray:
    """Returns which records of an input that is a data set would come out just as they are."""
    is_same = is_from_data_set(rows)
    if not (is_same.any() and spec.schema.keep_source_ids and spec.record_format):
        return np.zeros(len(rows), bool)
    stored = tables.select_prefixed(rows, STORED)
    for name in ("id", "labels", "group"):
        is_same &= tables.are_equal(rows[name], stored[name])
    return (
        is_same
        & tables.are_equal(rows["input_id"], stored["source_id"])
        & tables.is_in(stored["record_format"], [spec.record_format])
        & tables.is_known(stored["stat_moments"])
        & ~tables.is_known(stored["stored_annotations_digest"])
        & (tables.numbers(rows["source_bytes"]) <= spec.options.max_file_bytes)
    )


def _fill_copied_rows(rows: pa.Table, stored: pa.Table, is_copied: np.ndarray) -> pa.Table:
    """Gives the rows whose records are copied the columns of their stored rows."""
    if not is_copied.any():
        return rows
    names = (*manifest.SCHEMA.names, "spans")
    columns = {name: stored[name] for name in names if name not in _COLUMNS_NOT_COPIED}
    for name in manifest.user_columns(stored):
        columns[name] = stored[name]
        if name in rows.column_names:
            columns[name] = compute.coalesce(stored[name], rows[name])
    return tables.choose(is_copied, tables.with_columns(rows, columns), rows)


def with_changes(rows: pa.Table, old: pa.Table) -> pa.Table:
    """Returns the rows with a `change` column, which says how each differs from its old row.

    A rejected row counts as unchanged if the base rejected it too, and otherwise has no change.
    """
    is_rejected = manifest.has_status(rows, REJECTED)
    change = compute.coalesce(rows["change"], changes.between(old, rows))
    rows = tables.with_columns(rows, {"change": change})
    rows = tables.set_where(rows, is_rejected, change=None)
    is_rejected_again = is_rejected & manifest.has_status(old, REJECTED)
    return tables.set_where(rows, is_rejected_again, change=changes.UNCHANGED)
