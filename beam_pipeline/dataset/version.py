"""Computes a data set's version, which is a short hash of what its records hold.

Each written image has a hash of its id, split, labels, stored images, annotations and columns. The
version is a digest of the sum of those hashes, and of what the label numbers mean. A sum does not
depend on the order of the images, so each worker can add up its own rows. Attached columns are
hashed in the same way, and then mixed in.

Users log versions with their models, so the result for a given data set must never change.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import manifest, manifest_files, published
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import hashing, tables

_HEX_DIGITS = 12
_COLUMNS = [
    "status",
    "id",
    "split",
    "labels",
    "sha256",
    "picture_checksums",
    "stored_annotations_digest",
]


def with_attached(records_version: str, stats: Stats, names: Iterable[str]) -> str:
    """Returns the version of the records together with the attached columns among `names`."""
    versions = {name: stats.attached[name].version for name in names if name in stats.attached}
    if not versions:
        return records_version
    return hashing.digest(records_version, sorted(versions.items()))[:_HEX_DIGITS]


def of_records(folder: str, stats: Stats) -> str:
    """Returns the version of a data set without its attached columns.

    It is free if `stats.version` is set. Formats 1 and 2 stored neither a version nor checksums of
    their images, so all of their shards are read once. Raises DataError if a file is damaged.
    """
    return stats.version or compute_version(folder, stats)


def compute_version(folder: str, stats: Stats) -> str:
    """Returns the version that a data set's manifest gives, whatever `stats.version` says."""
    # The records of a feature set hold no images.
    complete = [] if stats.feature_map else ["picture_checksums"]
    pieces = manifest_files.read_manifest(folder, stats, _COLUMNS, complete=complete)
    return from_hash_sum(sum(map(hash_sum, pieces)), stats)


def hash_sum(rows: pa.Table) -> int:
    """Returns the sum of the hashes of the written rows. Add such sums for `from_hash_sum`."""
    rows = tables.keep(rows.select(_COLUMNS), manifest.is_written(rows))
    # Only the feature set of an earlier format lacks checksums.
    images = compute.coalesce(rows["picture_checksums"], rows["sha256"])
    contents = tables.as_key(
        tables.escaped(rows["id"]),
        manifest.splits_of(rows),
        tables.escaped(rows["labels"]),
        images,
        rows["stored_annotations_digest"],
    )
    return int(hashing.positions("version", 0, tables.as_bytes(contents)).sum())


def from_hash_sum(total: int, stats: Stats) -> str:
    """Returns the version of the data set with these stats, given the `hash_sum` of all rows."""
    features = None
    if stats.feature_map:
        features = stats.feature_map.backbone, stats.feature_map.shape, stats.feature_map.dtype
    digest = hashing.digest(
        f"{total % 2**hashing.BITS:x}",
        sorted(stats.sizes),
        tables.as_text(stats.classes),
        stats.label_offset,
        stats.multi_label,
        stats.object_ids,
        tables.as_text(stats.keypoint_names),
        stats.keypoint_mirrors,
        stats.target_column,
        features,
    )
    return digest[:_HEX_DIGITS]


def with_image_checksums(rows: pa.Table, sizes: Sequence[str]) -> pa.Table:
    """Returns the rows with the `picture_checksums` that a version needs.

    A row lacks them if its records are copied from an earlier format. They are read at its `spans`.
    """
    is_lacking = manifest.is_written(rows) & ~tables.is_known(rows["picture_checksums"])
    if not is_lacking.any():
        return rows

    def read_checksums(spans: list[dict[str, Any]]) -> dict[str, str]:
        images = [published.read_record(**span).image for span in spans]
        return {"picture_checksums": manifest.picture_checksums(sizes, images)}

    found = storage.parallel_map(read_checksums, tables.values(rows["spans"].filter(is_lacking)))
    return manifest.with_values(rows, [next(found) if lacks else {} for lacks in is_lacking])
