"""Lets a run use the records of a published data set: a base, or an input."""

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
    """Puts `spans` in the place of `records`: where each record lies at the wanted sizes.

    `versions` has those of the shards that can be read. A row gets no spans if one of its shards
    cannot, or if the data set lacks one of the sizes.
    """
    held, records = list(stats.sizes), rows["records"].combine_chunks()
    rows = rows.drop_columns("records")
    if not set(sizes) <= set(held):
        return rows.append_column("spans", pa.nulls(len(rows), pa.list_(SPAN)))
    columns = [held.index(size) for size in sizes]
    is_usable = manifest.list_lengths(records) == len(held)
    places = records.filter(is_usable).flatten()
    codes, shards = tables.codes(places.field("shard"))
    can_be_read = np.array([shard in versions for shard in shards], bool)
    is_whole = can_be_read[codes].reshape(-1, len(held))[:, columns].all(axis=1)
    is_usable[is_usable] = is_whole
    chosen = np.arange(len(places)).reshape(-1, len(held))[is_whole][:, columns].ravel()
    paths = tables.array([storage.join(folder, shard) for shard in shards], pa.string())
    fields = (
        paths.take(codes[chosen]),
        tables.array([versions.get(shard) for shard in shards], pa.string()).take(codes[chosen]),
        places.field("offset").take(chosen),
        places.field("length").take(chosen),
    )
    ends = np.cumsum(np.append(0, is_usable * len(sizes)), dtype=np.int32)
    spans = pa.ListArray.from_arrays(ends, pa.StructArray.from_arrays(fields, fields=list(SPAN)))
    rows = rows.append_column("spans", spans)
    return rows if list(sizes) == held else _at_sizes(rows, sizes, held)


def _at_sizes(rows: pa.Table, sizes: Sequence[str], held: list[str]) -> pa.Table:
    """Keeps the statistics and the checksums of only some sizes."""
    moments, checksums = [], []
    for each in tables.values(rows["stat_moments"]):
        by_size = each and dict(zip(held, np.reshape(each, (len(held), -1)).tolist(), strict=True))
        moments.append(by_size and [number for size in sizes for number in by_size[size]])
    for text in tables.values(rows["picture_checksums"]):
        by_size = manifest.checksums_by_size(text)
        checksums.append(text and " ".join(f"{size}:{by_size[size]}" for size in sizes))
    columns = {"stat_moments": moments, "picture_checksums": checksums}
    return tables.with_columns(
        rows, {name: pa.array(each, manifest.type_of(name)) for name, each in columns.items()}
    )


def has_spans(rows: pa.Table) -> np.ndarray:
    return manifest.list_lengths(rows["spans"]) > 0


def lengths(rows: pa.Table, sizes: int) -> np.ndarray:
    """Returns the length of each written row's record, with a column for each size."""
    spans = compute.list_flatten(rows["spans"].filter(manifest.is_written(rows)))
    return tables.numbers(compute.struct_field(spans, "length")).reshape(-1, sizes)


def record_format(
    container: str, layout: str, classes: Sequence[str], label_offset: int, multi_label: bool
) -> str | None:
    """Returns a digest of how records state their labels. Where it is equal, they can be copied.

    It is None for a WebDataset, whose records show more of their data set.
    """
    if containers.named(container).framing is not tfrecord.FRAMING:
        return None
    return hashing.digest(layout, classes, label_offset, multi_label)
