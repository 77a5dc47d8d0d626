"""Finds each sample's row in the base, by the rule in `dataset.changes`, in three groupings.

Samples gain these columns on the way:

| `sha256` | of its file, if that can be read |
| `own` | the packed row of the same image |
| `twin` | that of another image with the same bytes |
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from beam_pipeline.dataset import changes
from beam_pipeline.dataset.manifest import (
    DROPPED,
    REJECTED,
    WRITTEN,
    ManifestRow,
    annotations_digest,
)
from beam_pipeline.sample import Sample, hashing
from beam_pipeline.sample.batches import Batch, Same
from beam_pipeline.sample.split_names import TRAIN, split_order
from beam_pipeline.selection import units
from beam_pipeline.selection.base import LAST_ID, BaseRow, PackedRow, unpacked
from beam_pipeline.sources.containers.data_set import CARRIED, Carried

# Small buckets reuse their memory. Too many would cut each batch into crumbs.
_ROWS_PER_BUCKET, _FEW_BUCKETS, _MOST_ROWS_PER_BUCKET = 8000, 32, 50_000
_FILES_TO_HASH_AT_ONCE = 500

# Where a batch goes next.
TO_HASH, HASHED, BY_BYTES, BY_ID, SETTLED = "to_hash", "hashed", "by_bytes", "by_id", "settled"
GONE = "gone"
Routed = tuple[str, Batch]


def deal(batch: Batch, column: str, rows: int) -> list[tuple[int, Batch]]:
    """Of samples or of packed rows. `rows` is how many there are of both."""
    keys = (key or "" for key in batch[column])
    buckets = max(min(rows // _ROWS_PER_BUCKET, _FEW_BUCKETS), rows // _MOST_ROWS_PER_BUCKET)
    return batch.without(LAST_ID).deal(hashing.scatter(keys, 1 + buckets))


def _both_kinds(bucket: Iterable[Batch]) -> tuple[Batch, Batch]:
    shares = list(bucket)
    samples, rows = (Batch.join(b for b in shares if b.kind is k) for k in (Sample, PackedRow))
    return samples, rows


def _divided(batch: Batch, routes: list[str]) -> Iterator[Routed]:
    return iter(batch.deal(routes) if len(set(routes)) != 1 else [(routes[0], batch)])


def meet_by_id(bucket: Iterable[Batch]) -> Iterator[Routed]:
    """A file at the version that the base read is not read again."""
    samples, rows = _both_kinds(bucket)
    samples, places = units.with_versions(samples), {name: n for n, name in enumerate(rows["id"])}
    packed = rows["packed"]
    own = [packed[places.pop(name)] if name in places else None for name in samples["id"]]
    hashes, routes = [], []
    for uri, version, earlier in zip(samples["uri"], samples["version"], own, strict=True):
        row = BaseRow.unpack(earlier).row if earlier else None
        is_known = row and (row.source, row.source_version) == (uri, version)
        hashes.append(row.sha256 if row and is_known else None)
        routes.append(HASHED if is_known else TO_HASH)
    met = samples.with_columns(own=own, twin=Same(None), sha256=hashes)
    for route, batch in _divided(met, routes):
        step = _FILES_TO_HASH_AT_ONCE if route == TO_HASH else len(batch)
        shares = [range(len(batch))[at : at + step] for at in range(0, len(batch), step)]
        yield from ((route, each) for each in (batch.take_each(shares) if shares[1:] else [batch]))
    yield BY_BYTES, rows.take(list(places.values()))


def sort_out(samples: Batch) -> Iterator[Routed]:
    """Once their hashes are known."""
    own, routes, offered = list(samples["own"]), [], []
    for number, (packed, sha256) in enumerate(zip(own, samples["sha256"], strict=True)):
        is_placed = False
        if packed:
            row, places, _ = BaseRow.unpack(packed)
            has_left = not changes.same_bytes(row.sha256, sha256)
            own[number] = None if has_left else packed
            is_placed = not has_left and (bool(places) or row.status == REJECTED)
            offered += [PackedRow(row.id, row.sha256, packed, has_left)] if row.sha256 else []
        routes.append(SETTLED if is_placed or not sha256 else BY_BYTES)
    yield from _divided(samples.with_columns(own=own), routes)
    yield BY_BYTES, Batch.of(offered)


def meet_by_bytes(bucket: Iterable[Batch]) -> Iterator[Routed]:
    samples, rows = _both_kinds(bucket)
    ids, own, twins = samples["id"], list(samples["own"]), list(samples["twin"])
    seekers, alike, left = defaultdict(list), defaultdict(list), {}
    for number, sha256 in enumerate(samples["sha256"]):
        seekers[sha256].append(number)
    for name, sha256, packed, has_left in zip(*rows.columns(), strict=True):
        if sha256 in seekers:
            alike[sha256].append((BaseRow.unpack(packed), packed))
        if has_left:
            left[name] = PackedRow(name, sha256, packed)
    for sha256, earlier in alike.items():
        arrived = {ids[number]: number for number in seekers[sha256] if not own[number]}
        vacant = (each.row for each, _ in earlier if each.row.id in left)
        for name, old_name in changes.pair_moves(arrived, vacant).items():
            own[arrived[name]] = left.pop(old_name).packed
        twin = max(earlier, key=lambda pair: _as_a_twin(pair[0]))[1]
        for number in seekers[sha256]:
            twins[number] = twin
    routes = [SETTLED if each else BY_ID for each in own]
    yield from _divided(samples.with_columns(own=own, twin=twins), routes)
    yield BY_ID, Batch.of(list(left.values()))


def _as_a_twin(earlier: BaseRow) -> tuple[Any, ...]:
    """An image that is evaluated on must not be trained on."""
    return bool(earlier.places), split_order(earlier.row.split or TRAIN), earlier.row.id


class DroppedId(NamedTuple):
    """An image that a class edit has left out. It has not left the input."""

    id: str


def dropped_ids(dropped: Batch) -> Batch:
    return Batch(DroppedId, len(dropped), {"id": dropped["id"]})


def meet_edited(bucket: Iterable[Batch]) -> Iterator[Routed]:
    """Matches the remaining samples to the base by id. Rows that still match nothing are gone."""
    shares = list(bucket)
    samples, rows = _both_kinds(shares)
    left = dict(zip(rows["id"], rows["packed"], strict=True))
    own = [left.pop(name, None) for name in samples["id"]]
    yield SETTLED, samples.with_columns(own=own)
    for dropped in (share for share in shares if share.kind is DroppedId):
        for name in dropped["id"]:
            left.pop(name, None)
    yield GONE, Batch.of([PackedRow(name, None, packed) for name, packed in left.items()])


class Standing(NamedTuple):
    """What selection needs of a sample's past. Each field becomes a column."""

    # The split that it keeps, or joins as a copy.
    pinned: str | None
    # Caps prefer 0, which they kept; then 1, which they kept under other labels.
    seniority: int
    # `BaseRow.position`
    position: int | None
    kept_source_id: str | None
    # Whether the base knows it just as it is, but for its split.
    is_same: bool


def with_standing(samples: Batch) -> Batch:
    columns = (samples[name] for name in ("sha256", "own", "twin"))
    found = Batch.of(list(map(_standing, samples.items(), *columns, _carried_checksums(samples))))
    return samples.with_columns(**dict(zip(Standing._fields, found.columns(), strict=True)))


def _carried_checksums(samples: Batch) -> Iterator[str | None]:
    """Yields the `picture_checksums` of each sample whose pictures come from a data set.

    They are empty if that set does not know them, and None for any other sample.
    """
    for packed in samples[CARRIED] if CARRIED in samples else [None] * len(samples):
        yield (Carried.unpack(packed).row.picture_checksums or "") if packed else None


def _has_same_pictures(sample: Sample, carried: str | None, row: ManifestRow) -> bool:
    """A carried picture has the hash of its first source, whatever was done to it since."""
    if carried is None or not row.is_written:
        return True
    if carried and row.picture_checksums:
        return carried == row.picture_checksums
    return (row.source, row.source_version) == (sample.uri, sample.version)


def _standing(
    sample: Sample, sha256: str | None, own: bytes | None, twin: bytes | None, carried: str | None
) -> Standing:
    if not (earlier := unpacked(own)):
        return Standing(BaseRow.unpack(twin).row.split if twin else None, 2, None, None, False)
    row = earlier.row
    was_capped = row.status == DROPPED and not row.sha256
    seniority = 2 if was_capped else int(tuple(row.labels) != sample.labels)
    is_same = (
        not was_capped
        and is_as_it_was(sample, sha256, row)
        and _has_same_pictures(sample, carried, row)
    )
    return Standing(row.split, seniority, earlier.position, row.source_id, is_same)


def is_as_it_was(sample: Sample, sha256: str | None, row: ManifestRow) -> bool:
    """A row that was derived from a record does not know its annotations as the input has them."""
    annotations = annotations_digest(sample)
    return (
        (row.id, row.sha256, tuple(row.labels)) == (sample.id, sha256, sample.labels)
        and row.annotations_digest == annotations
        and row.group == (None if sample.group is None else str(sample.group))
        and bool(annotations or row.summands or not row.stored_annotations_digest)
        and (not sample.problem or sample.problem == (row.reason, row.detail))
    )


def foresee(samples: Batch) -> Counter[str]:
    """The counts of `changes.between`, and of `WRITTEN`, if reading brings no surprise."""
    counts: Counter[str] = Counter()
    columns = samples.items(), samples["sha256"], map(unpacked, samples["own"])
    for sample, sha256, earlier, carried in zip(*columns, _carried_checksums(samples), strict=True):
        old = earlier.row if earlier else None
        row = ManifestRow.of(sample, WRITTEN, sha256=sha256, picture_checksums=carried)
        if sample.problem or (old and not old.is_written and old.sha256 and old.sha256 == sha256):
            continue
        # Where the old row cannot tell, annotations that are still there count as the same.
        stored = row.annotations_digest
        if old and stored and old.annotations_digest in (None, stored):
            stored = old.stored_annotations_digest or stored
        counts.update(
            [WRITTEN, *changes.between(old, row._replace(stored_annotations_digest=stored))]
        )
    return counts
