"""Encodes rows with as little work as the records that exist already allow.

Such a record is the image's own in the base, that of an identical file there, or the image's source
in an input that is a data set. It is copied whole if it would come out the same. Otherwise its
picture is kept, if that can be done, and the record is built around it.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset import changes, manifest, spans
from beam_pipeline.dataset.manifest import OLD, REJECTED, STORED
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.fetch import StoredRecords
from beam_pipeline.encoding.parts import AddRecords
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.encoding.user_transform import DROPPED_BY_IT
from beam_pipeline.sample import tables
from beam_pipeline.selection.lineage import is_from_data_set
from beam_pipeline.selection.units import UnitNumbers

# A row whose record is copied has these columns from the input, and all others from the stored row.
_OF_THE_INPUT = {"split", "source", "source_version", "source_bytes", "annotations_digest"}
_OF_THE_INPUT |= {"excluded_as", "change", "records"}


@dataclass(frozen=True)
class Reuse:
    """What of the base is still good under this run's options and schema."""

    # This tells the base from any other, and from its own later versions.
    base_digest: str = ""
    images: bool = False
    records: bool = False
    rejects: bool = False
    # New images are numbered on from this, unless they can have the input's own numbers.
    last_source_id: int = 0
    own_source_ids: bool = True


_NO_BASE = Reuse()


def encode_rows(
    encoder: Encoder,
    rows: pa.Table,
    add: AddRecords = lambda frames: None,
    numbers: UnitNumbers = UnitNumbers(1),  # noqa: B008
    reuse: Reuse | None = None,
) -> pa.Table:
    """Returns pending rows with what became of them. It gives each new record to `add`."""
    if reuse:
        rows = tables.with_columns(rows, {"input_id": _source_ids(rows, numbers, reuse)})
    stored, has_picture, is_copied = _find_stored(rows, encoder.spec, reuse or _NO_BASE)
    records = StoredRecords.of(stored.filter(has_picture & ~is_copied))
    by_id = dict(
        zip(tables.values(rows["id"].filter(has_picture & ~is_copied)), records, strict=True)
    )
    own = manifest.without(rows, OLD, STORED)
    results = encoder.encode(to_samples(tables.keep(own, ~is_copied)), numbers.first, by_id)
    found: list[dict] = [{}] * len(rows)
    for row, (columns, frames) in zip(np.flatnonzero(~is_copied).tolist(), results, strict=True):
        found[row] = columns
        add(frames)
    # A file that is there has a hash only if it was read. That of a missing one is remembered.
    own = tables.set_where(own, tables.is_known(rows["source_version"]), sha256=None)
    made = _with_copies(manifest.filled(own, found), stored, is_copied)
    return with_changes(made, manifest.riding_along(rows, OLD)) if reuse else made


def _source_ids(rows: pa.Table, numbers: UnitNumbers, reuse: Reuse) -> tables.Column:
    if reuse.own_source_ids:
        return compute.coalesce(rows["source_id"], rows["input_id"])
    new = reuse.last_source_id + numbers.new_before + np.cumsum(~tables.is_known(rows["source_id"]))
    return compute.coalesce(rows["source_id"], pa.array(new).cast(pa.string()))


def _find_stored(
    rows: pa.Table, spec: EncodeSpec, reuse: Reuse
) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    """Returns each row's stored row, which rows keep its picture, and which are copies of it."""
    old, other = manifest.riding_along(rows, OLD), manifest.riding_along(rows, STORED)
    has_own, is_input = _has_picture(old, rows, spec.options, reuse), is_from_data_set(rows)
    was_rejected = manifest.has_status(old, REJECTED) & tables.is_known(old["sha256"])
    has_record = has_own & tables.is_known(old["stat_moments"])
    was_left_out = tables.is_in(old["reason"], [DROPPED_BY_IT])
    is_final = (was_rejected & reuse.rejects) | ((has_record | was_left_out) & reuse.records)
    is_final &= tables.mask(rows["is_same"])
    # What a transform makes of a picture may depend on all of its sample.
    has_picture = (has_own | _has_picture(other, rows, spec.options, reuse)) & (
        not spec.options.transform
    )
    stored = old
    if tables.is_known(other["id"]).any():
        stored = tables.choose(is_final | (has_own & ~is_input), old, other)
    return stored, has_picture | is_input, is_final | _is_as_in_input(rows, spec)


def _has_picture(
    stored: pa.Table, rows: pa.Table, options: EncodeOptions, reuse: Reuse
) -> np.ndarray:
    """Returns which rows of the base have the picture that the new rows' files would give."""
    if not reuse.images:
        return np.zeros(len(rows), bool)
    pixels = tables.numbers(stored["source_width"]) * tables.numbers(stored["source_height"])
    is_allowed = pixels <= options.max_pixels
    is_allowed &= tables.numbers(rows["source_bytes"]) <= options.max_file_bytes
    return changes.is_same_file(stored, rows) & is_allowed & spans.has_spans(stored)


def _is_as_in_input(rows: pa.Table, spec: EncodeSpec) -> np.ndarray:
    """Returns which records of an input that is a data set would come out just as they are."""
    is_same, options, schema = is_from_data_set(rows), spec.options, spec.schema
    if not (is_same.any() and schema.keep_source_ids and spec.record_format):
        return np.zeros(len(rows), bool)
    stored = tables.section(rows, STORED)
    for name in ("id", "labels", "group"):
        is_same &= tables.are_equal(rows[name], stored[name])
    return (
        is_same
        & tables.are_equal(rows["input_id"], stored["source_id"])
        & tables.is_in(stored["record_format"], [spec.record_format])
        & tables.is_known(stored["stat_moments"])
        & ~tables.is_known(stored["stored_annotations_digest"])
        & (tables.numbers(rows["source_bytes"]) <= options.max_file_bytes)
    )


def _with_copies(rows: pa.Table, stored: pa.Table, is_copied: np.ndarray) -> pa.Table:
    if not is_copied.any():
        return rows
    columns = {n: stored[n] for n in (*manifest.SCHEMA.names, "spans") if n not in _OF_THE_INPUT}
    for name in manifest.user_columns(stored):
        columns[name] = stored[name]
        if name in rows.column_names:
            columns[name] = compute.coalesce(stored[name], rows[name])
    return tables.choose(is_copied, tables.with_columns(rows, columns), rows)


def with_changes(rows: pa.Table, old: pa.Table) -> pa.Table:
    """Fills in how each row differs from its old one. A reject is unchanged if it was one."""
    is_rejected = manifest.has_status(rows, REJECTED)
    found = compute.coalesce(rows["change"], changes.between(old, rows))
    rows = tables.set_where(tables.with_columns(rows, {"change": found}), is_rejected, change=None)
    is_known = is_rejected & manifest.has_status(old, REJECTED)
    return tables.set_where(rows, is_known, change=changes.UNCHANGED)
