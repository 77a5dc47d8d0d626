"""What a unit takes from the base: whole records, stored pictures, or the reason for a reject."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset import changes
from beam_pipeline.dataset.manifest import REJECTED, ManifestRow
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.fetch import NO_MASK, StoredRecords
from beam_pipeline.encoding.parts import Encoded, Span
from beam_pipeline.encoding.user_transform import DROPPED_BY_IT
from beam_pipeline.sample import Sample, hashing
from beam_pipeline.selection.base import BaseRow, unpacked
from beam_pipeline.selection.units import UnitNumbers, WorkUnit


@dataclass(frozen=True)
class Reuse:
    """What of the base is still good under this run's options and schema."""

    folder: str
    # As `Base.versions`.
    versions: dict[str, str]
    # The base's sizes, in its order.
    sizes: tuple[str, ...]
    pictures: bool
    records: bool
    rejects: bool
    # New images are numbered on from this, unless they can have the input's own numbers.
    last_source_id: int
    own_source_ids: bool

    def digest(self, unit: WorkUnit, numbers: UnitNumbers) -> str:
        """Of all that a part depends on through the base."""
        packed = (each or b"-" for name in ("own", "twin") for each in unit.batch[name])
        rows = hashlib.sha256(b"".join(packed)).hexdigest()
        return hashing.digest(vars(self), rows, numbers.new_before)

    def encode(
        self, encoder: Encoder, options: EncodeOptions, unit: WorkUnit, numbers: UnitNumbers
    ) -> Iterator[Encoded]:
        samples, batch, split = unit.samples(), unit.batch, unit.summary.key[0]
        own, done, stored = list(map(unpacked, batch["own"])), dict[str, Encoded](), {}
        self._number(samples, batch["kept_source_id"], numbers)
        columns = samples, own, batch["twin"], batch["sha256"], batch["is_same"]
        for sample, earlier, twin, sha256, is_same in zip(*columns, strict=True):
            kept = self._stored(sample, sha256, earlier, options)
            row = earlier.row if is_same and earlier else None
            if row and self._is_final(row, kept):
                done[sample.id] = _as_it_was(row, kept, sample, split)
            # What a transform makes of a picture may depend on all of its sample.
            elif not options.transform and (
                kept := kept or self._stored(sample, sha256, unpacked(twin), options)
            ):
                stored[sample.id] = kept
        stored |= StoredRecords.carried_by(batch)
        built = encoder.encode([s for s in samples if s.id not in done], numbers.first, stored)
        for sample, earlier in zip(samples, own, strict=True):
            yield done.get(sample.id) or _with_change(earlier, next(built))

    def _number(self, samples: list[Sample], kept: Sequence[str | None], at: UnitNumbers) -> None:
        new = itertools.count(self.last_source_id + at.new_before + 1)
        for sample, source_id in zip(samples, kept, strict=True):
            if source_id or not self.own_source_ids:
                sample.source_id = int(source_id) if source_id else next(new)

    def _is_final(self, row: ManifestRow, kept: StoredRecords | None) -> bool:
        """Of an image that is just as it was."""
        if row.status == REJECTED:
            return self.rejects and bool(row.sha256)
        if row.reason == DROPPED_BY_IT:
            return self.records
        return self.records and bool(kept and row.summands)

    def _stored(
        self, sample: Sample, sha256: str | None, earlier: BaseRow | None, options: EncodeOptions
    ) -> StoredRecords | None:
        if not (self.pictures and sha256 and earlier and earlier.places):
            return None
        row, sizes = earlier.row, options.size_names
        pixels = (row.source_width or 0) * (row.source_height or 0)
        is_allowed = pixels <= options.max_pixels and sample.size <= options.max_file_bytes
        if row.sha256 != sha256 or not is_allowed:
            return None
        spans = [self._span(*earlier.places[size]) for size in sizes]
        return StoredRecords(row.for_sizes(sizes, self.sizes), spans)

    def _span(self, shard: str, offset: int, length: int) -> Span:
        path = storage.join(self.folder, shard)
        return Span(path, offset, offset + length, "", self.versions[shard])


def _as_it_was(row: ManifestRow, kept: StoredRecords | None, sample: Sample, split: str) -> Encoded:
    change = changes.MOVED if kept and row.split != split else changes.UNCHANGED
    now = split, sample.uri, sample.version, change
    if now != (row.split, row.source, row.source_version, row.change):
        row = row._replace(split=split, source=sample.uri, source_version=now[2], change=change)
    return Encoded(row, (), f"{row.sha256}{NO_MASK}", 0, kept.spans if kept else ())


def _with_change(earlier: BaseRow | None, item: Encoded) -> Encoded:
    old, row = earlier.row if earlier else None, item.row
    if row.status != REJECTED:
        return item._replace(row=row._replace(change=" ".join(changes.between(old, row))))
    is_known = old and old.status == REJECTED
    return item._replace(row=row._replace(change=changes.UNCHANGED)) if is_known else item
