"""What `--overwrite` does to the label numbers and the splits that a folder's users rely on."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from beam_pipeline.dataset import changes, manifest_files
from beam_pipeline.dataset.manifest import HashEntry
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.errors import DataError, NotFoundError
from beam_pipeline.sample import hashing
from beam_pipeline.sample.batches import Batch

_IMAGES_PER_BUCKET = 50_000


class OldImage(NamedTuple):
    id: str
    sha256: str | None
    split: str


def count_renumbered(old: Stats, spec: EncodeSpec) -> int:
    numbers = spec.schema.classes, spec.options.label_offset, spec.schema.object_ids
    return len(changes.renumbered(old, *numbers))


def old_images(folder: str, old: Stats) -> Iterator[Batch]:
    """As far as they can be read: damage may be the very reason for the run."""
    with contextlib.suppress(DataError, NotFoundError):
        for table in manifest_files.read_manifest(folder, old, [*OldImage._fields, "status"]):
            written = table.filter(manifest_files.is_written(table))
            columns = {name: manifest_files.as_list(written[name]) for name in OldImage._fields}
            yield Batch(OldImage, len(written), columns)


def deal(images: Batch, old: Stats) -> list[tuple[int, Batch]]:
    """Of old images, or of `HashEntry`s. By their bytes, so that a renamed one is known."""
    has_hashes = old.manifest or old.layout != "kaggle"
    keys = images["sha256" if has_hashes else "id"]
    buckets = hashing.scatter(keys, 1 + old.counts.written // _IMAGES_PER_BUCKET)
    return images.with_columns(key=keys).deal(buckets)


def count_moved(bucket: Iterable[Batch]) -> int:
    shares, splits = list(bucket), defaultdict(set)
    for old in (batch for batch in shares if batch.kind is OldImage):
        for key, split in zip(old["key"], old["split"], strict=True):
            splits[key].add(split)
    return sum(
        key in splits and unit[0] not in splits[key]
        for new in shares
        if new.kind is HashEntry
        for key, unit in zip(new["key"], new["unit"], strict=True)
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
