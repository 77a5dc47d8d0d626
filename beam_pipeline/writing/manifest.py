"""Plans and stages the files of the manifest.

The rows come from the parts' footers. This module adds the shard, offset and length of each record,
which are known only after the shards are planned.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import layout, manifest_files, spans
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.manifest_files import ShardStarts
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.sample import tables
from beam_pipeline.writing.shards import ShardPlan
from beam_pipeline.writing.transaction import Transaction

_PARTS_AT_ONCE = 8


class ManifestPlan(NamedTuple):
    """The plan for one manifest file, which holds the rows of consecutive parts."""

    path: str
    parts: list[Part]
    # For each image size, the shards that the parts' records lie in.
    shards: list[ShardStarts]
    # For each image size, the bytes of the split's records that precede those of the parts.
    offsets: list[int]


def shard_starts(plans: Iterable[ShardPlan]) -> list[ShardStarts]:
    """Returns, for each image size, the byte at which each of one split's shards begins.

    The plans must be in the order in which `plan_shards` yields them.
    """
    starts_by_size = []
    for size, group in itertools.groupby(plans, lambda plan: plan.size):
        size_plans = list(group)
        paths = [plan.path for plan in size_plans]
        starts = [0, *itertools.accumulate(plan.bytes for plan in size_plans[:-1])]
        starts_by_size.append(ShardStarts(size, paths, starts))
    return starts_by_size


def plan_manifest(
    split: str, parts: Iterable[Part], plans: Sequence[ShardPlan]
) -> Iterator[ManifestPlan]:
    """Yields a plan for each of a split's manifest files, of about `ROWS_PER_FILE` rows each."""
    ordered = sorted(parts, key=lambda part: part.position)
    starts_by_size = shard_starts(plans)
    rows_before = [0, *itertools.accumulate(part.rows for part in ordered)]
    indices_by_file = itertools.groupby(
        range(len(ordered)), lambda index: rows_before[index] // manifest_files.ROWS_PER_FILE
    )
    offsets = [0] * len(starts_by_size)
    for number, (_, indices) in enumerate(indices_by_file):
        file_parts = [ordered[index] for index in indices]
        ends = []
        shards = []
        for size_index, start in enumerate(offsets):
            end = start + sum(part.bytes(size_index) for part in file_parts)
            ends.append(end)
            shards.append(_shards_between(starts_by_size[size_index], start, end))
        path = layout.manifest_path(split, number)
        yield ManifestPlan(path=path, parts=file_parts, shards=shards, offsets=offsets)
        offsets = ends


def _shards_between(shards: ShardStarts, start: int, end: int) -> ShardStarts:
    """Returns only the shards that touch the bytes from `start` to `end`."""
    first = bisect.bisect_right(shards.starts, start) - 1
    after_last = bisect.bisect_right(shards.starts, end)
    return ShardStarts(shards.size, shards.paths[first:after_last], shards.starts[first:after_last])


def stage_manifest(
    transaction: Transaction, plan: ManifestPlan, user_columns: Mapping[str, str]
) -> StagedFile:
    """Writes one planned manifest file as Parquet, and returns the staged work file."""
    data = manifest_files.to_parquet(_rows_with_locations(transaction, plan), user_columns)
    return transaction.stage(plan.path, data)


def _rows_with_locations(transaction: Transaction, plan: ManifestPlan) -> Iterator[pa.Table]:
    """Yields the rows of a few parts at a time, with the location of each record filled in."""
    offsets = list(plan.offsets)
    for first in range(0, len(plan.parts), _PARTS_AT_ONCE):
        parts = plan.parts[first : first + _PARTS_AT_ONCE]
        map_parts = storage.parallel_map if storage.is_remote(transaction.output) else map
        with transaction.watching_for_conflict():
            rows = tables.concat(map_parts(Part.read_rows, parts))
        # This has a row for each record, and a column for each image size.
        lengths = spans.lengths(rows, len(parts[0].spans))
        locations = []
        for size_index, shards in enumerate(plan.shards):
            locations.append(shards.record_locations(offsets[size_index], lengths[:, size_index]))
            offsets[size_index] += int(lengths[:, size_index].sum())
        yield manifest_files.with_record_locations(rows, locations)
