"""Work units: contiguous runs of the final, shuffled order, each encoded to one part file."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from beam_pipeline import storage
from beam_pipeline.sample import Sample, hashing
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sample.split_names import TRAIN, split_order

# A unit costs about four storage requests, so large ones keep those under 1% of the reads.
# Small sets still get several, so that progress shows and an interrupted run keeps some.
_FEWEST_IMAGES, _MOST_IMAGES, _FEWEST_UNITS = 16, 500, 16
_MOST_SOURCE_BYTES = 128_000_000
# One worker holds a block.
_MOST_UNITS_PER_BLOCK = 64

# The split, and the unit's place in it.
UnitKey = tuple[str, int]


class AgainstBase(NamedTuple):
    """Counts of a unit's samples."""

    # Just as the base has them, in the same split.
    same: int = 0
    without_source_id: int = 0
    # Whose source id is not the one that the input gives now.
    with_other_source_id: int = 0


class UnitSummary(NamedTuple):
    key: UnitKey
    images: int
    source_bytes: int
    objects: int
    # Of the samples, their annotations and their files' versions.
    digest: str
    # No part of the fingerprint.
    against_base: AgainstBase = AgainstBase()


class UnitNumbers(NamedTuple):
    """How many samples precede a unit, plus one; and how many of those need a new source id."""

    first: int
    new_before: int = 0


class WorkUnit(NamedTuple):
    summary: UnitSummary
    batch: Batch

    def samples(self) -> list[Sample]:
        return self.batch.items()


@dataclasses.dataclass
class SplitSizes:
    """They fix the units. They depend on the input alone, so that any rerun agrees."""

    images: Counter[str] = dataclasses.field(default_factory=Counter)
    source_bytes: Counter[str] = dataclasses.field(default_factory=Counter)
    # Those whose record is in the same split of a base.
    residents: Counter[str] = dataclasses.field(default_factory=Counter)

    def add(self, samples: Batch) -> None:
        splits, sizes = samples["split"], samples["size"]
        for split, count in Counter(splits).items():
            self.images[split or TRAIN] += count
            own = (size for its, size in zip(splits, sizes, strict=True) if its == split)
            self.source_bytes[split or TRAIN] += sum(own)
        if "position" in samples:
            pairs = zip(splits, _resident_positions(samples), strict=True)
            self.residents.update(split or TRAIN for split, at in pairs if at is not None)

    def merge(self, other: Self) -> None:
        self.images.update(other.images)
        self.source_bytes.update(other.source_bytes)
        self.residents.update(other.residents)

    def unit_counts(self) -> dict[str, int]:
        per_unit = min(_MOST_IMAGES, max(_FEWEST_IMAGES, self.images.total() // _FEWEST_UNITS))
        return {
            split: math.ceil(max(count / per_unit, self.source_bytes[split] / _MOST_SOURCE_BYTES))
            for split, count in self.images.items()
        }


def _resident_positions(samples: Batch) -> list[int | None]:
    rows = zip(samples["split"], samples["pinned"], samples["position"], strict=True)
    return [position if (split or TRAIN) == pinned else None for split, pinned, position in rows]


def _appended(place: int, position: int | None, split: str, sizes: SplitSizes) -> int:
    """The base's records keep their order, and the others follow. Units stay about even."""
    residents, images = sizes.residents[split], sizes.images[split]
    if position is not None:
        return position * residents // images
    return ((residents << hashing.BITS) + place * (images - residents)) // images


def deal(samples: Batch, sizes: SplitSizes, seed: int, append: bool) -> list[tuple[UnitKey, Batch]]:
    """To blocks of consecutive units. Dealt to single units, a batch would fall into crumbs."""
    unit_counts = sizes.unit_counts()
    per_block = min(_MOST_UNITS_PER_BLOCK, math.isqrt(sum(unit_counts.values())))
    places = hashing.positions("order", seed, samples["id"])
    splits = [split or TRAIN for split in samples["split"]]
    if append:
        columns = places, _resident_positions(samples), splits, itertools.repeat(sizes)
        places = tuple(map(_appended, *columns))
    blocks = [
        (split, (place * unit_counts[split] >> hashing.BITS) // per_block)
        for split, place in zip(splits, places, strict=True)
    ]
    return samples.with_columns(place=places).deal(blocks)


def make_units(block: UnitKey, shares: Iterable[Batch], sizes: SplitSizes) -> Iterator[WorkUnit]:
    split, samples = block[0], Batch.join(shares)
    places, count = samples["place"], sizes.unit_counts()[split]
    order = sorted(range(len(samples)), key=places.__getitem__)
    if len(set(places)) < len(places):
        order.sort(key=list(zip(places, samples["id"], strict=True)).__getitem__)
    numbers = [place * count >> hashing.BITS for place in places]
    rows = {number: list(its) for number, its in itertools.groupby(order, numbers.__getitem__)}
    batches = samples.without("place").take_each(list(rows.values()))
    return (_unit((split, number), batch) for number, batch in zip(rows, batches, strict=True))


def _unit(key: UnitKey, samples: Batch) -> WorkUnit:
    samples = with_versions(samples)
    size, objects = sum(samples["size"]), sum(map(len, samples["objects"]))
    digest = hashing.digest(key, list(zip(*samples.columns(), strict=True)))
    counts = _against_base(key[0], samples) if "is_same" in samples else AgainstBase()
    return WorkUnit(UnitSummary(key, len(samples), size, objects, digest, counts), samples)


def _against_base(split: str, samples: Batch) -> AgainstBase:
    kept, pins = samples["kept_source_id"], samples["pinned"]
    return AgainstBase(
        sum(
            is_same and pin == split for is_same, pin in zip(samples["is_same"], pins, strict=True)
        ),
        kept.count(None),
        sum(
            old not in (None, str(own)) for old, own in zip(kept, samples["source_id"], strict=True)
        ),
    )


def with_versions(samples: Batch) -> Batch:
    if all(samples["version"]):
        return samples
    found = Batch.of(look_up(samples.items()))
    return samples.with_columns(**{name: found[name] for name in ("size", "version", "problem")})


def unversioned_digest(samples: list[Sample]) -> str:
    """Of all that is known of them, but their files' versions."""
    rows = map(Sample.plain, samples)
    return hashing.digest([(row[:5], row[6:-1], row[-1] and row[-1][:2]) for row in rows])


def look_up(samples: Iterable[Sample]) -> list[Sample]:
    """Finds the size and the version of each file that no listing saw."""
    return list(storage.overlapped(_looked_up, samples))


def _looked_up(sample: Sample) -> Sample:
    if sample.version or sample.problem:
        return sample
    entry = storage.stat(sample.uri)
    if entry is None:
        return dataclasses.replace(sample, problem=("missing", f"there is no file {sample.uri}"))
    return dataclasses.replace(sample, size=entry.size, version=entry.version)


def first_numbers(summaries: Iterable[UnitSummary]) -> dict[UnitKey, UnitNumbers]:
    """In the order of the data set."""
    numbers, following, new = {}, 1, 0
    for unit in sorted(summaries, key=lambda unit: (split_order(unit.key[0]), unit.key[1])):
        numbers[unit.key] = UnitNumbers(following, new)
        following, new = following + unit.images, new + unit.against_base.without_source_id
    return numbers
