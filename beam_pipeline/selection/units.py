"""Work units: contiguous runs of the final, shuffled order, each encoded to one part file.

Rows that are left out form units too, which have no records. So they reach the manifest in the same
way as all others. In the key of such a unit, their status stands in the place of a split.
"""

import dataclasses
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.manifest import CLASS_DROPPED, DROPPED, MISSING, OLD, REMOVED, STORED
from beam_pipeline.sample import hashing, tables
from beam_pipeline.sample.split_names import split_order

# A unit costs about four storage requests, so large ones keep those under 1% of the reads.
# Small sets still get several, so that progress shows and an interrupted run keeps some.
_FEWEST_IMAGES, _MOST_IMAGES, _FEWEST_UNITS = 16, 500, 16
_MOST_SOURCE_BYTES = 128_000_000
_MOST_ROWS = 2000
# One worker holds a block.
_MOST_UNITS_PER_BLOCK = 64
LEFT_OUT = DROPPED, REMOVED
# With the options and the base, these columns decide all of a unit's part.
_DECIDING = ["id", "status", "reason", "detail", "split", "labels", "group", "excluded_as"]
_DECIDING += ["source", "source_version", "source_bytes", "sha256", "annotations_digest"]
_DECIDING += ["input_id", "source_id", f"{OLD}id", f"{STORED}id"]

# The split, and the unit's place in it.
UnitKey = tuple[str, int]


class UnitSummary(NamedTuple):
    key: UnitKey
    images: int
    source_bytes: int
    objects: int
    # This counts the images that bring no source id from a base.
    without_source_id: int
    digest: str

    @property
    def is_left_out(self) -> bool:
        return self.key[0] in LEFT_OUT


class UnitNumbers(NamedTuple):
    """How many images precede a unit, plus one; and how many of those need a new source id."""

    first: int
    new_before: int = 0


class WorkUnit(NamedTuple):
    summary: UnitSummary
    rows: pa.Table


@dataclasses.dataclass
class SelectedCounts:
    """Counts the rows once all are selected. They fix the units, so any rerun agrees on those."""

    # These count by split, or by the status of rows that are left out.
    rows: Counter[str] = dataclasses.field(default_factory=Counter)
    source_bytes: Counter[str] = dataclasses.field(default_factory=Counter)
    # These are the images whose record is in the same split of the base.
    residents: Counter[str] = dataclasses.field(default_factory=Counter)
    # This counts the rows that are dropped already, by their reason.
    dropped: Counter[str] = dataclasses.field(default_factory=Counter)
    # This counts the images that are just as the base has them, in the same split.
    same: int = 0
    # This counts the images whose source id in the base is not the one that the input gives now.
    with_other_source_id: int = 0
    last_source_id: int = 0
    # The decision sets this. Records that are only copied make larger units worth while.
    copied: int = 0

    def add(self, rows: pa.Table) -> None:
        codes, names = tables.codes(_homes(rows))
        sizes, is_resident = tables.numbers(rows["source_bytes"]), _is_resident(rows)
        for code, members in tables.group_rows(codes):
            self.rows[names[code]] += len(members)
            self.source_bytes[names[code]] += int(sizes[members].sum())
            self.residents[names[code]] += int(is_resident[members].sum())
        self.dropped.update(
            tables.counts(rows["reason"].filter(manifest.has_status(rows, DROPPED)))
        )
        is_pending, kept_ids = manifest.is_pending(rows), rows["source_id"]
        self.same += int((is_pending & tables.mask(rows["is_same"]) & _stays(rows)).sum())
        is_other = tables.is_known(kept_ids) & ~tables.are_equal(kept_ids, rows["input_id"])
        self.with_other_source_id += int((is_pending & is_other).sum())
        given = compute.coalesce(kept_ids, manifest.riding_along(rows, OLD)["source_id"])
        largest = compute.max(given.cast(pa.int64())).as_py() or 0
        self.last_source_id = max(self.last_source_id, largest)

    def merge(self, other: Self) -> None:
        self.rows.update(other.rows)
        self.source_bytes.update(other.source_bytes)
        self.residents.update(other.residents)
        self.dropped.update(other.dropped)
        self.same += other.same
        self.with_other_source_id += other.with_other_source_id
        self.last_source_id = max(self.last_source_id, other.last_source_id)

    @property
    def images(self) -> int:
        """Returns how many images are to be encoded."""
        return sum(count for name, count in self.rows.items() if name not in LEFT_OUT)

    def unit_counts(self) -> dict[str, int]:
        most = min(_MOST_ROWS, _MOST_IMAGES * self.images // max(1, self.images - self.copied))
        per_unit, counts = max(1, min(most, max(_FEWEST_IMAGES, self.images // _FEWEST_UNITS))), {}
        for name, rows in self.rows.items():
            wanted = max(rows / per_unit, self.source_bytes[name] / _MOST_SOURCE_BYTES)
            counts[name] = math.ceil(rows / _MOST_ROWS if name in LEFT_OUT else wanted)
        return counts


def _homes(rows: pa.Table) -> tables.Column:
    """Returns the first half of each row's `UnitKey`."""
    return compute.coalesce(rows["status"], manifest.splits_of(rows))


def _stays(rows: pa.Table) -> np.ndarray:
    return tables.are_equal(manifest.splits_of(rows), rows["pinned"])


def _is_resident(rows: pa.Table) -> np.ndarray:
    if f"{OLD}position" not in rows.column_names:
        return np.zeros(len(rows), bool)
    return manifest.is_pending(rows) & _stays(rows) & tables.is_known(rows[f"{OLD}position"])


def _appended(rows: pa.Table, places: np.ndarray, share_of_residents: float) -> np.ndarray:
    """The base's records keep their order, and the others follow. Units stay about even."""
    fractions = share_of_residents + places / 2.0**hashing.BITS * (1 - share_of_residents)
    if (is_resident := _is_resident(rows)).any():
        positions = rows[f"{OLD}position"].to_numpy()
        fractions[is_resident] = positions[is_resident] * share_of_residents
    return (np.minimum(fractions, np.nextafter(1, 0)) * 2.0**hashing.BITS).astype(np.uint64)


def partition(
    rows: pa.Table, counts: SelectedCounts, seed: int, append: bool
) -> Iterator[tuple[UnitKey, pa.Table]]:
    """Divides rows among blocks of consecutive units. Among single units, they would be crumbs."""
    # An image that was dropped with its class is dealt to a split when the class returns.
    is_dealt = ~tables.is_in(rows["reason"], [CLASS_DROPPED])
    rows = tables.set_where(rows, is_dealt, split=manifest.splits_of(rows))
    unit_counts = counts.unit_counts()
    per_block = min(_MOST_UNITS_PER_BLOCK, math.isqrt(sum(unit_counts.values())))
    codes, names = tables.codes(_homes(rows))
    for code, own in tables.partition(rows, codes):
        name, places = names[code], hashing.positions("order", seed, tables.as_bytes(own["id"]))
        if append:
            places = _appended(own, places, counts.residents[name] / counts.rows[name])
        blocks = hashing.scaled(places, unit_counts[name]) // per_block
        for number, block in tables.partition(own.append_column("place", [places]), blocks):
            yield (name, number), block


def make_units(
    block: UnitKey, shares: Iterable[pa.Table], counts: SelectedCounts
) -> Iterator[WorkUnit]:
    # Only removed rows can share an id.
    order = [(name, "ascending") for name in ("place", "id", "sha256")]
    name, rows = block[0], tables.concat(shares)
    rows = tables.take(rows, tables.numbers(compute.sort_indices(rows, order)))
    numbers = hashing.scaled(rows["place"].to_numpy(), counts.unit_counts()[name])
    rows = rows.drop_columns("place")
    for number, members in tables.group_rows(numbers):
        yield _unit((name, number), rows.slice(members[0], len(members)))


def _unit(key: UnitKey, rows: pa.Table) -> WorkUnit:
    if f"{STORED}id" in rows.column_names and rows[f"{STORED}id"].null_count == len(rows):
        rows = manifest.without(rows, STORED)
    rows = with_versions(rows, manifest.is_pending(rows) | needs_hash(rows))
    # Whether a table has a column of nulls depends on the rows that it travelled with.
    names = [n for n in _DECIDING if n in rows.column_names and rows[n].null_count < len(rows)]
    texts = tables.as_bytes(tables.as_key(*rows.select(names).columns))
    summary = UnitSummary(
        key=key,
        images=len(rows),
        source_bytes=int(tables.numbers(rows["source_bytes"]).sum()),
        objects=int(tables.numbers(rows["objects"]).sum()),
        without_source_id=rows["source_id"].null_count,
        digest=hashing.digest(key, names, hashlib.sha256(b"\0".join(texts)).hexdigest()),
    )
    return WorkUnit(summary, rows)


def needs_hash(rows: pa.Table) -> np.ndarray:
    """Returns the excluded images that are yet to be hashed, so that a rename cannot undo that."""
    is_excluded = manifest.has_status(rows, DROPPED) & tables.is_known(rows["excluded_as"])
    return is_excluded & ~tables.is_known(rows["sha256"])


def with_versions(rows: pa.Table, wanted: np.ndarray | bool = True) -> pa.Table:
    """Looks up the size and the version of each wanted file that no listing saw."""
    is_pending = manifest.is_pending(rows)
    is_known = tables.is_known(rows["source_version"]) | (
        is_pending & tables.is_known(rows["reason"])
    )
    unknown = np.flatnonzero(wanted & ~is_known)
    if not len(unknown):
        return rows
    found: list[dict] = [{}] * len(rows)
    paths = tables.values(rows["source"].take(unknown))
    for row, path, entry in zip(
        unknown, paths, storage.parallel_map(storage.stat, paths), strict=True
    ):
        if entry:
            found[row] = {"source_bytes": entry.size, "source_version": entry.version}
        elif is_pending[row]:
            found[row] = {"reason": MISSING, "detail": f"there is no file {path}"}
    return manifest.filled(rows, found)


def first_numbers(summaries: Iterable[UnitSummary]) -> dict[UnitKey, UnitNumbers]:
    """Numbers the images in the order of the data set."""
    numbers, following, new = {}, 1, 0
    for unit in sorted(summaries, key=lambda unit: (split_order(unit.key[0]), unit.key[1])):
        if unit.is_left_out:
            numbers[unit.key] = UnitNumbers(0)
            continue
        numbers[unit.key] = UnitNumbers(following, new)
        following, new = following + unit.images, new + unit.without_source_id
    return numbers
