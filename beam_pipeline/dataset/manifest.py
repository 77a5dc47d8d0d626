"""What is known of each image, beside its record."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import google_crc32c

from beam_pipeline.dataset import example, keys
from beam_pipeline.sample import Reject, Sample, fast_json, hashing
from beam_pipeline.sample.split_names import TRAIN

WRITTEN, REJECTED, DROPPED = "written", "rejected", "dropped"
_ANNOTATIONS = ("image/object/", keys.CAPTION, keys.CLASS_MASK, keys.COLUMN_PREFIX)

# The pixel count, the sum of each channel, then the sum of squares of each channel.
Moments = list[int]


class Summands(NamedTuple):
    """What one written image adds to `stats.json`."""

    # Summed under keys such as "format/JPEG" or "repair/box_clipped".
    counts: dict[str, int]
    # The smallest and the largest are kept.
    measures: dict[str, int]
    # For each size.
    moments: list[Moments]

    def to_json(self) -> str:
        return fast_json.dumps(tuple(self)).decode()


class ManifestRow(NamedTuple):
    """JSON values only. docs/manifest.md describes each, and the `records` that join them last."""

    id: str
    status: str
    reason: str | None = None
    detail: str | None = None
    split: str | None = None
    labels: Sequence[str] = ()
    source_id: str | None = None
    sha256: str | None = None
    source: str | None = None
    source_version: str | None = None
    source_bytes: int | None = None
    source_width: int | None = None
    source_height: int | None = None
    source_format: str | None = None
    source_orientation: int | None = None
    group: str | None = None
    objects: int = 0
    captions: int = 0
    odd_boxes: int = 0
    # `Looks`
    phash: str | None = None
    colours: str | None = None
    darkest: int | None = None
    lightest: int | None = None
    sharpness: float | None = None
    annotations_digest: str | None = None
    stored_annotations_digest: str | None = None
    # See `picture_checksums`. Rows that an earlier release wrote have none.
    picture_checksums: str | None = None
    # What `changes.between` says of it and its row in the base, joined by spaces.
    change: str | None = None
    # `example.describe` of the record, and its `Summands`, as JSON.
    record_keys: str | None = None
    summands: str | None = None

    @classmethod
    def of(cls, sample: Sample, status: str, **more: Any) -> Self:
        known: dict[str, Any] = {
            "split": sample.split or TRAIN,
            "labels": sample.labels,
            "source": sample.uri,
            "source_version": sample.version or None,
            "source_bytes": sample.size if sample.version else None,
            "group": None if sample.group is None else str(sample.group),
            "objects": len(sample.objects),
            "captions": len(sample.captions),
            "annotations_digest": annotations_digest(sample),
        }
        return cls(sample.id, status, **known | more)

    @property
    def is_written(self) -> bool:
        return self.status == WRITTEN

    def sums(self) -> Summands:
        return Summands(*fast_json.loads(self.summands)) if self.summands else Summands({}, {}, [])

    def for_sizes(self, wanted: Sequence[str], held: Sequence[str]) -> Self:
        if not self.summands or tuple(wanted) == tuple(held):
            return self
        sums = self.sums()
        moments = [sums.moments[held.index(size)] for size in wanted]
        checksums = self.checksums_by_size()
        kept = " ".join(f"{size}:{checksums[size]}" for size in wanted) if checksums else None
        summands = sums._replace(moments=moments).to_json()
        return self._replace(summands=summands, picture_checksums=kept)

    def checksums_by_size(self) -> dict[str, str]:
        """Returns the checksum of the stored picture at each size, or nothing if not known."""
        return dict(pair.split(":") for pair in (self.picture_checksums or "").split())

    def as_reject(self) -> Reject:
        return Reject(self.id, self.reason or "", self.detail or "")


def picture_checksums(sizes: Iterable[str], pictures: Iterable[bytes]) -> str:
    """Returns the CRC-32C of the stored picture at each size, as in `224x224:0a1b2c3d`.

    A row's `sha256` is of the source file, so it stays the same when a transform changes.
    """
    pairs = zip(sizes, map(google_crc32c.value, pictures), strict=True)
    return " ".join([f"{size}:{checksum:08x}" for size, checksum in pairs])


def annotations_digest(sample: Sample) -> str | None:
    """Of all that annotates it but its labels. A class mask counts by its file's version."""
    held = sample.objects, sample.captions, sample.columns, sample.class_mask
    return hashing.digest(*held, sample.declared) if any(held) else None


def stored_annotations_digest(features: Mapping[str, Any]) -> str | None:
    """The same of a record. It has the classes' names, so their numbers do not count."""
    held = {k: v for k, v in features.items() if k.startswith(_ANNOTATIONS)}
    held.pop(keys.OBJECT_LABEL, None)
    return hashlib.sha256(example.serialize(held)).hexdigest()[:32] if held else None


class HashEntry(NamedTuple):
    """What the search for duplicates needs of a row, and where its record is."""

    sha256: str
    id: str
    labels: Sequence[str]
    unit: tuple[str, int]
    record: int
    # Whether a base lacked its record.
    is_added: bool = False
    pixels: int = 0
    # Only if near-duplicates are looked for.
    phash: str | None = None
    colours: str | None = None
