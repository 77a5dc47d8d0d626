"""Work units: contiguous runs of the final, shuffled order, each encoded to one part file."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.sample import Sample, batches, hashing
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sample.split_names import TRAIN, split_order
from beam_pipeline.selection.sample_stats import SampleStats

# A unit costs about four storage requests, so large ones keep those under 1% of the reads.
# Small sets still get several, so that progress shows and an interrupted run keeps some.
_FEWEST_IMAGES, _MOST_IMAGES, _FEWEST_UNITS = 16, 500, 16
_MOST_SOURCE_BYTES = 128_000_000

# The split, and the unit's place in it.
UnitKey = tuple[str, int]


class UnitSummary(NamedTuple):
    key: UnitKey
    images: int
    source_bytes: int
    objects: int
    # Of the samples, their annotations and their files' versions.
    digest: str


class WorkUnit(NamedTuple):
    summary: UnitSummary
    batch: Batch

    def samples(self) -> list[Sample]:
        return batches.unpack(self.batch)


def count_units(stats: SampleStats) -> dict[str, int]:
    """How many units each split has. It depends on the input alone, so that any rerun agrees."""
    images: Counter[str] = Counter()
    source_bytes: Counter[str] = Counter()
    for split in stats.images:
        images[split or TRAIN] += stats.images[split]
        source_bytes[split or TRAIN] += stats.source_bytes[split]
    per_unit = min(_MOST_IMAGES, max(_FEWEST_IMAGES, stats.total // _FEWEST_UNITS))
    return {
        split: math.ceil(max(count / per_unit, source_bytes[split] / _MOST_SOURCE_BYTES))
        for split, count in images.items()
    }


def deal(batch: Batch, unit_counts: dict[str, int], seed: int) -> list[tuple[UnitKey, Batch]]:
    def unit_of(sample: Sample) -> UnitKey:
        split, place = sample.split or TRAIN, hashing.position("order", seed, sample.id)
        return split, hashing.bucket(place, unit_counts[split])

    return batches.deal(batches.unpack(batch), unit_of)


def make_unit(key: UnitKey, shares: Iterable[Batch], seed: int) -> WorkUnit:
    samples = batches.unpack(*shares)
    samples.sort(key=lambda sample: (hashing.position("order", seed, sample.id), sample.id))
    if not all(sample.version or sample.problem for sample in samples):
        samples = look_up(samples)
    size, objects = sum(s.size for s in samples), sum(len(s.objects) for s in samples)
    digest = hashing.digest(key, [sample.plain() for sample in samples])
    return WorkUnit(UnitSummary(key, len(samples), size, objects, digest), batches.pack(samples))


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


def first_numbers(summaries: Iterable[UnitSummary]) -> dict[UnitKey, int]:
    """The number of each unit's first sample, in the order of the data set."""
    numbers, following = {}, 1
    for unit in sorted(summaries, key=lambda unit: (split_order(unit.key[0]), unit.key[1])):
        numbers[unit.key] = following
        following += unit.images
    return numbers
