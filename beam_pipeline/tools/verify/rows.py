"""Compares the manifest with `stats.json` and with the records."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import derived_rows, layout, manifest, manifest_files, version
from beam_pipeline.dataset.manifest import DROPPED, REJECTED, REMOVED, WRITTEN
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables

# The manifest columns that can also be derived from a record. A record in Kaggle's layout gives
# only the first four.
_COMPARED_AT_EVERY_SIZE = [
    "id",
    "status",
    "split",
    "labels",
    "source_id",
    "sha256",
    "source_width",
    "source_height",
    "captions",
]
# A row counts the objects at the first stored size. A crop to another size can lose some.
_COMPARED_AT_FIRST_SIZE = [*_COMPARED_AT_EVERY_SIZE, "objects"]
# The version is computed from these columns, which stand for a record's image and annotations.
_DIGESTS = ["picture_checksums", "stored_annotations_digest"]
_ROWS_AT_ONCE = 2000

# A row's status and its reason.
_Outcome = tuple[str, str | None]


@dataclass
class ShardRows:
    """The manifest rows that point into one shard, each with its record's `offset` and `length`."""

    tables: list[pa.Table] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.tables))

    def in_order(self) -> Iterator[dict[str, Any]]:
        """Yields the rows as dicts, sorted by the offsets of their records."""
        if not self.tables:
            return
        rows = pa.concat_tables(self.tables).sort_by("offset")
        for batch in rows.to_batches(_ROWS_AT_ONCE):
            yield from batch.to_pylist()


def find_mismatch(
    row: dict[str, Any] | None, record: Record, span: tuple[int, int], shard: Shard, stats: Stats
) -> str | None:
    """Returns a message about the first way in which a row differs from its record, or None.

    `span` is the record's offset and length in the shard. `row` is None if the rows have run out.
    """
    if row is None or (row["offset"], row["length"]) != span:
        return f"{layout.MANIFEST}: no row has the location of {record.id} in {shard.path}"
    derived = derived_rows.row_of(record, stats, shard.split)
    derived["labels"] = tables.as_text(derived["labels"])
    is_first_size = shard.size == next(iter(stats.sizes))
    columns = _COMPARED_AT_FIRST_SIZE if is_first_size else _COMPARED_AT_EVERY_SIZE
    for column in columns:
        if derived[column] is not None and derived[column] != row[column]:
            return (
                f"{layout.MANIFEST}: {row['id']} has {column} {row[column]!r}, "
                f"but {derived[column]!r} in {shard.path}"
            )
    # The rows of a feature set describe the images that it was computed from.
    if stats.version and not stats.feature_map:
        checksum = manifest.picture_checksums([shard.size], [record.image])
        if checksum not in (row["picture_checksums"] or "").split():
            return f"{layout.MANIFEST}: {row['id']} has another image in {shard.path}"
        digest = "stored_annotations_digest"
        # The digest covers the user's columns, which only a complete record holds.
        if is_first_size and LAYOUTS[stats.layout].is_complete and derived[digest] != row[digest]:
            return f"{layout.MANIFEST}: {row['id']} has other annotations in {shard.path}"
    return None


class ManifestCheck:
    """One pass over the manifest, which hands out each shard's rows and counts all rows.

    Call `problems` only after `by_shard` has been iterated to its end.
    """

    def __init__(self, folder: str, stats: Stats) -> None:
        self._folder = folder
        self._stats = stats
        # A message for each manifest file that could not be read.
        self._read_problems: list[str] = []
        # The shard paths that have more rows than records, or that `stats.json` does not list.
        self._paths_with_extra_rows: list[str] = []
        self._outcomes: Counter[_Outcome] = Counter()
        self._hash_sum = 0

    def by_shard(self) -> Iterator[tuple[Shard, ShardRows | None]]:
        """Yields every shard with its rows, as soon as those rows have been read.

        The rows are None if there is no manifest, or if some may be in a file that cannot be read.
        """
        waiting = {shard.path: shard for shard in self._stats.shards}
        rows_by_path: defaultdict[str, ShardRows] = defaultdict(ShardRows)
        for table in self._read_tables():
            for path, rows in _group_by_shard(table):
                rows_by_path[path].tables.append(rows)
                if path in waiting and len(rows_by_path[path]) >= waiting[path].count:
                    yield waiting.pop(path), rows_by_path.pop(path)
        has_all_rows = self._stats.manifest and not self._read_problems
        for path, shard in waiting.items():
            yield shard, (rows_by_path[path] if has_all_rows else None)
        self._paths_with_extra_rows = sorted(rows_by_path.keys() - waiting.keys())

    def _read_tables(self) -> Iterator[pa.Table]:
        """Yields the table of each readable manifest file, and counts its rows by outcome."""
        for name in self._stats.manifest:
            path = storage.join(self._folder, name)
            try:
                [table] = manifest_files.read_manifest(self._folder, self._stats, files=[name])
            except DataError:
                problem = "damaged" if storage.stat(path) else "missing"
                self._read_problems.append(f"{name}: {problem}")
                continue
            # A removed row keeps the reason that it had before, but is counted without it.
            is_removed = manifest.has_status(table, REMOVED)
            outcomes = tables.set_where(table, is_removed, reason=None)
            statuses = tables.values(outcomes["status"])
            reasons = tables.values(outcomes["reason"])
            self._outcomes.update(zip(statuses, reasons, strict=True))
            self._hash_sum += version.hash_sum(table)
            yield table

    def problems(self) -> Iterator[str]:
        """Yields messages about unreadable files, extra rows, wrong counts and a wrong version."""
        stats = self._stats
        yield from self._read_problems
        if self._read_problems or not stats.manifest:
            return
        if self._paths_with_extra_rows:
            path = self._paths_with_extra_rows[0]
            yield f"{layout.MANIFEST}: it has rows for records that {path} does not hold"
        stated = _stated_outcomes(stats)
        for outcome in sorted(stated.keys() | self._outcomes.keys(), key=str):
            status, reason = outcome
            row_count = self._outcomes[outcome]
            if row_count == stated[outcome]:
                continue
            # Features may come from a data set without a manifest, which has no rows for the
            # images that a cap dropped.
            if stats.feature_map and status == DROPPED and not row_count:
                continue
            description = " as ".join(word for word in (status, reason) if word)
            yield (
                f"{layout.MANIFEST}: {row_count:,} rows are {description}, not {stated[outcome]:,}"
            )
        computed = version.from_hash_sum(self._hash_sum, stats)
        if stats.version and stats.version != computed:
            yield f"{layout.STATS}: its version is {stats.version}, but should be {computed}"


def _stated_outcomes(stats: Stats) -> Counter[_Outcome]:
    """Returns how many rows `stats.json` expects with each status and reason."""
    stated: Counter[_Outcome] = Counter()
    stated[WRITTEN, None] = stats.counts.written
    stated[REMOVED, None] = stats.remembered
    for reason, count in stats.rejects.items():
        stated[REJECTED, reason] = count
    for reason, count in stats.drops.items():
        stated[DROPPED, reason] = count
    return stated


def _group_by_shard(table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Yields each shard path that a table mentions, with one row for each record in that shard."""
    locations = table["records"].combine_chunks()
    compared = table.select([*_COMPARED_AT_FIRST_SIZE, *_DIGESTS])
    rows = compared.take(compute.list_parent_indices(locations))
    for name in ("shard", "offset", "length"):
        rows = rows.append_column(name, locations.flatten().field(name))
    rows = rows.sort_by("shard")
    start = 0
    for group in rows["shard"].value_counts().to_pylist():
        yield str(group["values"]), rows.slice(start, group["counts"])
        start += group["counts"]
