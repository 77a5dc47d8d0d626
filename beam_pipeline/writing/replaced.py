"""What `--overwrite` does to the label numbers and the splits that a folder's users rely on."""

import contextlib
from collections.abc import Iterable, Iterator

import pyarrow as pa

from beam_pipeline.dataset import changes, manifest, manifest_files
from beam_pipeline.dataset.manifest import WRITTEN
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.errors import DataError, NotFoundError
from beam_pipeline.sample import tables
from beam_pipeline.selection import lineage

_COMPARED = ["id", "sha256", "split"]


def count_renumbered(old: Stats, spec: EncodeSpec) -> int:
    numbers = spec.schema.classes, spec.options.label_offset, spec.schema.object_ids
    return len(changes.renumbered(old, *numbers))


def old_rows(folder: str, old: Stats) -> Iterator[tuple[int, pa.Table]]:
    """Deals as many as can be read: damage may be the very reason for the run."""
    with contextlib.suppress(DataError, NotFoundError):
        for rows in manifest_files.read_manifest(folder, old, [*_COMPARED, "status"]):
            for bucket, share in partition(rows.filter(manifest.is_written(rows)), old):
                yield bucket, lineage.as_old(share)


def partition(written: pa.Table, old: Stats) -> Iterator[tuple[int, pa.Table]]:
    """Divides rows among buckets by their bytes, so that a renamed image meets its old row."""
    rows = written.select(_COMPARED).append_column("status", pa.repeat(WRITTEN, len(written)))
    # Kaggle's records have no hashes.
    if not old.manifest and old.layout == "kaggle":
        rows = tables.with_columns(rows, {"sha256": rows["id"]})
    return tables.by_hash(rows, rows["sha256"], lineage.bucket_count(old.counts.written))


def count_moved(bucket: Iterable[pa.Table]) -> int:
    new, old = lineage.new_and_old(bucket)
    matches = changes.by_content(old, new)
    return int(
        ((matches >= 0) & ~tables.are_equal(tables.take(old, matches)["split"], new["split"])).sum()
    )


def warning(classes: int, images: int, folder: str, verbs: tuple[str, str]) -> str | None:
    done = [f"{verbs[0]} {classes:,} of its classes"] * bool(classes)
    done += [f"{verbs[1]} {images:,} of its images to another split"] * bool(images)
    if not done:
        return None
    return (
        f"In {folder}, --overwrite {' and '.join(done)}, so models and scores of the old version "
        "do not fit the new. `shardwright update` keeps both as they are."
    )
