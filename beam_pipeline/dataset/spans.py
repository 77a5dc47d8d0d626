"""Lets a run reuse the records of a published data set, which is its base or its input.

A *span* is the byte range of one record in a given version of a file. See `manifest.SPAN`.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import containers, manifest
from beam_pipeline.dataset.containers import tfrecord
from beam_pipeline.dataset.manifest import SPAN
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import hashing, tables


def with_spans(
    rows: pa.Table, folder: str, stats: Stats, versions: Mapping[str, str], sizes: Sequence[str]
) -> pa.Table:
    """Returns the rows with `records` replaced by `spans`, one span for each of the given sizes.

    `versions` maps the path of each readable shard to its version. A row gets no spans if one of
    the shards that it needs is not readable, or if the data set lacks one of the sizes.
    """
    stored_sizes = list(stats.sizes)
    records = rows["records"].combine_chunks()
    rows = rows.drop_columns("records")
    if not set(sizes) <= set(stored_sizes):
        return rows.append_column("spans", pa.nulls(len(rows), pa.list_(SPAN)))
    size_indexes = [stored_sizes.index(size) for size in sizes]

    # `locations` is flat, with one item for each stored size of each row that has records.
    has_records = manifest.list_lengths(records) == len(stored_sizes)
    locations = records.filter(has_records).flatten()
    shard_codes, shards = tables.codes(locations.field("shard"))

    # In these grids, a row is an image with records, and a column is one of the wanted sizes.
    index_grid = np.arange(len(locations)).reshape(-1, len(stored_sizes))[:, size_indexes]
    is_shard_readable = np.array([shard in versions for shard in shards], bool)
    readable_grid = is_shard_readable[shard_codes[index_grid]]
    is_fully_readable = readable_grid.all(axis=1)
    chosen = index_grid[is_fully_readable].ravel()

    shard_paths = tables.array([storage.join(folder, shard) for shard in shards], pa.string())
    shard_versions = tables.array([versions.get(shard) for shard in shards], pa.string())
    fields = (
        shard_paths.take(shard_codes[chosen]),
        shard_versions.take(shard_codes[chosen]),
        locations.field("offset").take(chosen),
        locations.field("length").take(chosen),
    )
    spans = pa.StructArray.from_arrays(fields, fields=list(SPAN))

    span_counts = np.zeros(len(rows), np.int64)
    span_counts[has_records] = np.where(is_fully_readable, len(sizes), 0)
    list_offsets = np.cumsum(np.append(0, span_counts), dtype=np.int32)
    rows = rows.append_column("spans", pa.ListArray.from_arrays(list_offsets, spans))
    if list(sizes) == stored_sizes:
        return rows
    return _select_sizes(rows, sizes, stored_sizes)


def _select_sizes(rows: pa.Table, sizes: Sequence[str], stored_sizes: list[str]) -> pa.Table:
    """Returns the rows with the pixel moments and image checksums of only the given sizes."""
    size_indexes = [stored_sizes.index(size) for size in sizes]
    moments_column = []
    for moments in tables.values(rows["stat_moments"]):
        if moments:
            moments_by_size = np.reshape(moments, (len(stored_sizes), -1))
            moments = moments_by_size[size_indexes].ravel().tolist()
        moments_column.append(moments)
    checksums_column = []
    for checksums in tables.values(rows["picture_checksums"]):
        if checksums:
            by_size = manifest.checksums_by_size(checksums)
            checksums = " ".join(f"{size}:{by_size[size]}" for size in sizes)
        checksums_column.append(checksums)
    columns = {"stat_moments": moments_column, "picture_checksums": checksums_column}
    arrays = {name: pa.array(values, manifest.type_of(name)) for name, values in columns.items()}
    return tables.with_columns(rows, arrays)


def has_spans(rows: pa.Table) -> np.ndarray:
    """Returns a boolean mask of the rows that point to existing records."""
    return manifest.list_lengths(rows["spans"]) > 0


def lengths(rows: pa.Table, size_count: int) -> np.ndarray:
    """Returns the record lengths of the written rows, as an array with a column for each size."""
    spans = compute.list_flatten(rows["spans"].filter(manifest.is_written(rows)))
    return tables.numbers(compute.struct_field(spans, "length")).reshape(-1, size_count)


def record_format(
    container: str, layout: str, classes: Sequence[str], label_offset: int, multi_label: bool
) -> str | None:
    """Returns a digest of how a data set's records encode their labels.

    Records can be copied unchanged between two data sets that have the same digest. For a
    WebDataset the result is None, because its records depend on more of their data set than this.
    """
    if containers.named(container).framing is not tfrecord.FRAMING:
        return None
    return hashing.digest(layout, classes, label_offset, multi_label)
