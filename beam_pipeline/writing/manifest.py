"""Stages the manifest: the parts' rows, each with the places that the cuts gave its records."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import layout, manifest_files, spans
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.manifest_files import ShardStarts
from beam_pipeline.encoding.parts import Part
from beam_pipeline.sample import tables
from beam_pipeline.writing.shards import ShardPlan
from beam_pipeline.writing.transaction import Transaction

_PARTS_AT_ONCE = 8


class ManifestPlan(NamedTuple):
    path: str
    parts: list[Part]
    # For each size: the shards that its records lie in, and the byte at which they begin.
    shards: list[ShardStarts]
    offsets: list[int]


def shard_starts(plans: Iterable[ShardPlan]) -> list[ShardStarts]:
    """For each size of one split."""
    found = []
    for size, group in itertools.groupby(plans, lambda plan: plan.size):
        paths, sizes = zip(*((plan.path, plan.bytes) for plan in group), strict=True)
        found.append(ShardStarts(size, list(paths), [0, *itertools.accumulate(sizes[:-1])]))
    return found


def plan_manifest(
    split: str, parts: Iterable[Part], plans: Sequence[ShardPlan]
) -> Iterator[ManifestPlan]:
    ordered, shards = sorted(parts, key=lambda part: part.key), shard_starts(plans)
    rows_before, offsets = [0, *itertools.accumulate(p.rows for p in ordered)], [0] * len(shards)
    files = itertools.groupby(
        range(len(ordered)), lambda place: rows_before[place] // manifest_files.ROWS_PER_FILE
    )
    for number, (_, places) in enumerate(files):
        own = [ordered[place] for place in places]
        ends = [start + sum(p.bytes(size) for p in own) for size, start in enumerate(offsets)]
        near = list(map(_between, shards, offsets, ends))
        yield ManifestPlan(layout.manifest_path(split, number), own, near, offsets)
        offsets = ends


def _between(shards: ShardStarts, start: int, end: int) -> ShardStarts:
    near = slice(bisect.bisect_right(shards.starts, start) - 1, bisect.bisect(shards.starts, end))
    return ShardStarts(shards.size, shards.paths[near], shards.starts[near])


def stage_manifest(
    transaction: Transaction, plan: ManifestPlan, user_columns: Mapping[str, str]
) -> StagedFile:
    data = manifest_files.to_parquet(_tables(transaction, plan), user_columns)
    return transaction.stage(plan.path, data)


def _tables(transaction: Transaction, plan: ManifestPlan) -> Iterator[pa.Table]:
    offsets = list(plan.offsets)
    for first in range(0, len(plan.parts), _PARTS_AT_ONCE):
        parts = plan.parts[first : first + _PARTS_AT_ONCE]
        read = storage.parallel_map if storage.is_remote(transaction.output) else map
        with transaction.watching_for_conflict():
            rows = tables.concat(read(Part.read_rows, parts))
        lengths, places = spans.lengths(rows, len(parts[0].spans)), []
        for size, shards in enumerate(plan.shards):
            places.append(shards.places(offsets[size], lengths[:, size]))
            offsets[size] += int(lengths[:, size].sum())
        yield manifest_files.with_places(rows, places)
