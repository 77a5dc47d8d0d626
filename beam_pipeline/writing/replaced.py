"""Counts the classes that --overwrite renumbers, and the images that it moves to another split.

Models and scores that were made from the old data set rely on both, so the run warns about them.
"""

import contextlib
from collections.abc import Iterable, Iterator

import pyarrow as pa

from beam_pipeline.dataset import changes, manifest, manifest_files
from beam_pipeline.dataset.manifest import WRITTEN
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.errors import DataError, NotFoundError
from beam_pipeline.sample import tables
from beam_pipeline.selection import lineage

_COMPARED_COLUMNS = ["id", "sha256", "split"]


def count_renumbered(old: Stats, spec: EncodeSpec) -> int:
    """Returns how many of the old data set's classes get another number under the new spec."""
    schema = spec.schema
    names = changes.renumbered_classes(
        old, schema.classes, spec.options.label_offset, schema.object_ids
    )
    return len(names)


def partition_old_rows(folder: str, old: Stats) -> Iterator[tuple[int, pa.Table]]:
    """Yields the old data set's written rows with their buckets, marked as old rows.

    It stops silently at a damaged or missing file, because repairing that may be the very purpose
    of the run.
    """
    with contextlib.suppress(DataError, NotFoundError):
        for rows in manifest_files.read_manifest(folder, old, [*_COMPARED_COLUMNS, "status"]):
            for bucket, bucket_rows in partition(rows.filter(manifest.is_written(rows)), old):
                yield bucket, lineage.mark_as_old(bucket_rows)


def partition(written: pa.Table, old: Stats) -> Iterator[tuple[int, pa.Table]]:
    """Yields `(bucket, rows)` pairs by content hash, so that a renamed image joins its old row."""
    rows = written.select(_COMPARED_COLUMNS).append_column(
        "status", pa.repeat(WRITTEN, len(written))
    )
    # Without a manifest, only complete records have hashes. For others, ids are compared.
    if not old.manifest and not LAYOUTS[old.layout].is_complete:
        rows = tables.with_columns(rows, {"sha256": rows["id"]})
    return tables.partition_by_hash(rows, rows["sha256"], lineage.bucket_count(old.counts.written))


def count_moved(bucket: Iterable[pa.Table]) -> int:
    """Returns how many images of a bucket were in another split in the old data set."""
    new, old = lineage.split_new_and_old(bucket)
    matches = changes.by_content(old, new)
    has_old_row = matches >= 0
    has_same_split = tables.are_equal(tables.take(old, matches)["split"], new["split"])
    return int((has_old_row & ~has_same_split).sum())


def warning(classes: int, images: int, folder: str, verbs: tuple[str, str]) -> str | None:
    """Returns the warning about renumbered classes and moved images, or None if both counts are 0.

    `verbs` gives the tense, as in ("renumbered", "moved") or ("would renumber", "would move").
    """
    renumber, move = verbs
    effects = []
    if classes:
        effects.append(f"{renumber} {classes:,} of its classes")
    if images:
        effects.append(f"{move} {images:,} of its images to another split")
    if not effects:
        return None
    return (
        f"In {folder}, --overwrite {' and '.join(effects)}, so models and scores of the old "
        "version do not fit the new. `shardwright update` keeps both as they are."
    )
