"""Units: contiguous runs of the final, shuffled order, each rendered to one part file."""

import dataclasses
import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.sample import Sample, from_values, hashing, unpack_samples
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


@dataclass
class WorkUnit:
    summary: UnitSummary
    # As bytes, the samples cost nothing to pass from stage to stage.
    _pickled_values: bytes

    def samples(self) -> list[Sample]:
        return unpack_samples(self._pickled_values)


def count_units(census: SampleStats) -> dict[str, int]:
    """How many units each split has. It depends on the input alone, so that any rerun agrees."""
    images: Counter[str] = Counter()
    source_bytes: Counter[str] = Counter()
    for split in census.images:
        images[split or TRAIN] += census.images[split]
        source_bytes[split or TRAIN] += census.source_bytes[split]
    per_unit = min(_MOST_IMAGES, max(_FEWEST_IMAGES, census.total // _FEWEST_UNITS))
    return {
        split: math.ceil(max(count / per_unit, source_bytes[split] / _MOST_SOURCE_BYTES))
        for split, count in images.items()
    }


def deal(
    samples: Iterable[Sample], unit_counts: dict[str, int], seed: int
) -> Iterator[tuple[UnitKey, bytes]]:
    """Each unit's share of the samples, as `make_unit` takes it."""
    shares = defaultdict(list)
    for sample in samples:
        split, place = sample.split or TRAIN, hashing.position("order", seed, sample.id)
        shares[split, hashing.bucket(place, unit_counts[split])].append(_member(place, sample))
    return ((key, pickle.dumps(members)) for key, members in shares.items())


def _member(place: int, sample: Sample) -> tuple[Any, ...]:
    """Its place in the order, what it adds to the summary, and its values: all plain."""
    size = sample.size if sample.version or sample.problem else None
    return (place, sample.id, sample.uri), size, len(sample.objects), sample.values()


def make_unit(key: UnitKey, shares: Iterable[bytes]) -> WorkUnit:
    members = (member for share in shares for member in pickle.loads(share))
    _, sizes, objects, rows = zip(*sorted(members, key=lambda member: member[0]), strict=True)
    if None in sizes:
        samples = look_up(from_values(*values) for values in rows)
        sizes, rows = zip(*((sample.size, sample.values()) for sample in samples), strict=True)
    summary = UnitSummary(key, len(rows), sum(sizes), sum(objects), hashing.digest(key, rows))
    return WorkUnit(summary, pickle.dumps(rows))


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
