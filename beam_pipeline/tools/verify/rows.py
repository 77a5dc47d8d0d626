"""The manifest, against `stats.json` and against the records."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import derived_rows, layout, manifest, manifest_files
from beam_pipeline.dataset.manifest import DROPPED, REJECTED, REMOVED, WRITTEN
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables

# What a record tells as well. Kaggle's layout has only the first four.
_COMPARED = ["id", "status", "split", "labels", "source_id", "sha256"]
_COMPARED += ["source_width", "source_height", "captions", "objects"]
_ROWS_AT_ONCE = 2000


@dataclass
class ShardRows:
    """The rows that say that their record is in one shard, each with `offset` and `length`."""

    tables: list[pa.Table] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.tables))

    def in_order(self) -> Iterator[dict[str, Any]]:
        if self.tables:
            for batch in pa.concat_tables(self.tables).sort_by("offset").to_batches(_ROWS_AT_ONCE):
                yield from batch.to_pylist()


def difference(
    row: dict[str, Any] | None, record: Record, place: tuple[int, int], shard: Shard, stats: Stats
) -> str | None:
    if row is None or (row["offset"], row["length"]) != place:
        return f"{layout.MANIFEST}: no row has the place of {record.id} in {shard.path}"
    own = derived_rows.row_of(record, stats, shard.split)
    own["labels"] = tables.as_text(own["labels"])
    # A crop can cost an image objects, and rows count those of the first size.
    for column in _COMPARED if shard.size == next(iter(stats.sizes)) else _COMPARED[:-1]:
        if own[column] is not None and own[column] != row[column]:
            return (
                f"{layout.MANIFEST}: {row['id']} has {column} {row[column]!r}, "
                f"but {own[column]!r} in {shard.path}"
            )
    return None


class ManifestCheck:
    """`problems` is complete once `by_shard` has run out."""

    def __init__(self, folder: str, stats: Stats) -> None:
        self._folder, self._stats = folder, stats
        self._unread: list[str] = []
        self._left_over: list[str] = []
        self._outcomes: Counter[tuple[str, str | None]] = Counter()

    def by_shard(self) -> Iterator[tuple[Shard, ShardRows | None]]:
        """Every shard, as soon as its rows are read. None if they cannot be known."""
        waiting = {shard.path: shard for shard in self._stats.shards}
        held: defaultdict[str, ShardRows] = defaultdict(ShardRows)
        for table in self._tables():
            for path, rows in _by_shard(table):
                held[path].tables.append(rows)
                if path in waiting and len(held[path]) >= waiting[path].count:
                    yield waiting.pop(path), held.pop(path)
        is_known = self._stats.manifest and not self._unread
        yield from ((shard, held[path] if is_known else None) for path, shard in waiting.items())
        self._left_over = sorted(held.keys() - waiting.keys())

    def _tables(self) -> Iterator[pa.Table]:
        for name in self._stats.manifest:
            path = storage.join(self._folder, name)
            try:
                [table] = manifest_files.read_manifest(self._folder, self._stats, files=[name])
            except DataError:
                self._unread.append(f"{name}: {'damaged' if storage.stat(path) else 'missing'}")
                continue
            # A removed row keeps the reason that it had, and is counted without it.
            is_removed = manifest.has_status(table, REMOVED)
            outcomes = map(
                tables.values,
                tables.set_where(table, is_removed, reason=None).select(["status", "reason"]),
            )
            self._outcomes.update(zip(*outcomes, strict=True))
            yield table

    def problems(self) -> Iterator[str]:
        stats = self._stats
        yield from self._unread
        if self._unread or not stats.manifest:
            return
        for path in self._left_over[:1]:
            yield f"{layout.MANIFEST}: it has rows for records that {path} does not hold"
        stated: Counter[tuple[str, str | None]] = Counter({(WRITTEN, None): stats.counts.written})
        stated[REMOVED, None] = stats.remembered
        stated.update({(REJECTED, reason): count for reason, count in stats.rejects.items()})
        stated.update({(DROPPED, reason): count for reason, count in stats.drops.items()})
        for outcome in sorted(stated.keys() | self._outcomes.keys(), key=str):
            rows, count = self._outcomes[outcome], stated[outcome]
            # Features may come from a data set without a manifest, whose caps left no trace.
            if rows != count and not (stats.feature_map and outcome[0] == DROPPED and not rows):
                what = " as ".join(filter(None, outcome))
                yield f"{layout.MANIFEST}: {rows:,} rows are {what}, not {count:,}"


def _by_shard(table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    places = table["records"].combine_chunks()
    rows = table.select(_COMPARED).take(compute.list_parent_indices(places))
    for name in ("shard", "offset", "length"):
        rows = rows.append_column(name, places.flatten().field(name))
    rows, start = rows.sort_by("shard"), 0
    for run in rows["shard"].value_counts().to_pylist():
        yield str(run["values"]), rows.slice(start, run["counts"])
        start += run["counts"]
