"""Shuffles the rows and cuts them into work units, each of which is encoded to one part file.

Each row gets a sort key, which is a hash of its id. A unit holds the rows of one split whose keys
fall in one range, so it is a contiguous run of the final order.

Rows that are left out form units too, which have no records. So they reach the manifest in the same
way as all others. In the key of such a unit, the rows' status takes the place of the split. A split
or such a status is called a *section*.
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

# A unit costs about four storage requests, so units this large keep those under 1% of the reads.
_MOST_IMAGES = 500
_MOST_SOURCE_BYTES = 128_000_000
# A small data set still gets several units, so that progress shows and an interrupted run keeps
# some of its work.
_FEWEST_UNITS = 16
_FEWEST_IMAGES = 16
# Units can be this large if their rows are left out, or if their records are only copied.
_MOST_ROWS = 2000
# Rows are shuffled in blocks of consecutive units. One worker holds a whole block in memory.
_MOST_UNITS_PER_BLOCK = 64
# The statuses of rows that get no record.
LEFT_OUT = (DROPPED, REMOVED)
# Together with the options and the base, these columns decide all of a unit's part file.
_DIGEST_COLUMNS = [
    "id",
    "status",
    "reason",
    "detail",
    "split",
    "labels",
    "group",
    "excluded_as",
    "source",
    "source_version",
    "source_bytes",
    "sha256",
    "annotations_digest",
    "input_id",
    "source_id",
    f"{OLD}id",
    f"{STORED}id",
]

# The section, and the unit's index in it.
UnitKey = tuple[str, int]


class UnitSummary(NamedTuple):
    """The totals of one work unit, which are known before it is encoded."""

    key: UnitKey
    # The number of rows, even if they are left out.
    images: int
    source_bytes: int
    objects: int
    # The number of images that bring no source id from a base.
    without_source_id: int
    # A hash of the key and of the rows' `_DIGEST_COLUMNS`.
    digest: str

    @property
    def is_left_out(self) -> bool:
        """Returns whether the unit holds dropped or removed rows, which get no records."""
        return self.key[0] in LEFT_OUT


class UnitNumbers(NamedTuple):
    """The position of a unit in the whole data set."""

    # The number of the unit's first image, counting from 1.
    first: int
    # How many images before the unit need a new source id.
    new_before: int = 0


class WorkUnit(NamedTuple):
    """The rows of one part file, in their final order."""

    summary: UnitSummary
    rows: pa.Table


@dataclasses.dataclass
class SelectedCounts:
    """Counts of all rows after selection. They fix the units, so that every rerun agrees."""

    # These three count by section.
    rows: Counter[str] = dataclasses.field(default_factory=Counter)
    source_bytes: Counter[str] = dataclasses.field(default_factory=Counter)
    # The images that have a record in the same split of the base.
    in_base_split: Counter[str] = dataclasses.field(default_factory=Counter)
    # The rows that are dropped already, by their reason.
    dropped: Counter[str] = dataclasses.field(default_factory=Counter)
    # The images that are just as the base has them, in the same split.
    same: int = 0
    # The images whose source id in the base differs from the one that the input gives.
    with_other_source_id: int = 0
    # The highest source id that any row has in the base.
    last_source_id: int = 0
    # The images whose records are only copied, which makes larger units worthwhile.
    # `writing.decision` sets this; it is not counted here.
    copied: int = 0

    def add(self, rows: pa.Table) -> None:
        """Counts a table of selected rows."""
        codes, sections = tables.codes(_sections(rows))
        file_sizes = tables.numbers(rows["source_bytes"])
        is_in_base_split = _has_record_in_same_split(rows)
        for code, indices in tables.group_rows(codes):
            section = sections[code]
            self.rows[section] += len(indices)
            self.source_bytes[section] += int(file_sizes[indices].sum())
            self.in_base_split[section] += int(is_in_base_split[indices].sum())
        drop_reasons = rows["reason"].filter(manifest.has_status(rows, DROPPED))
        self.dropped.update(tables.counts(drop_reasons))

        is_pending = manifest.is_pending(rows)
        is_same = is_pending & tables.mask(rows["is_same"]) & _keeps_split(rows)
        self.same += int(is_same.sum())
        kept_ids = rows["source_id"]
        has_other_id = tables.is_known(kept_ids) & ~tables.are_equal(kept_ids, rows["input_id"])
        self.with_other_source_id += int((is_pending & has_other_id).sum())
        used_ids = compute.coalesce(kept_ids, manifest.joined_rows(rows, OLD)["source_id"])
        highest_id = compute.max(used_ids.cast(pa.int64())).as_py() or 0
        self.last_source_id = max(self.last_source_id, highest_id)

    def merge(self, other: Self) -> None:
        """Adds the counts of other rows."""
        self.rows.update(other.rows)
        self.source_bytes.update(other.source_bytes)
        self.in_base_split.update(other.in_base_split)
        self.dropped.update(other.dropped)
        self.same += other.same
        self.with_other_source_id += other.with_other_source_id
        self.last_source_id = max(self.last_source_id, other.last_source_id)

    @property
    def images(self) -> int:
        """Returns how many images are to be encoded."""
        return sum(count for section, count in self.rows.items() if section not in LEFT_OUT)

    def unit_counts(self) -> dict[str, int]:
        """Returns into how many units each section is cut."""
        images_to_build = max(1, self.images - self.copied)
        # About `_MOST_IMAGES` of a unit's rows should need more work than copying.
        largest_unit = min(_MOST_ROWS, _MOST_IMAGES * self.images // images_to_build)
        preferred_unit = max(_FEWEST_IMAGES, self.images // _FEWEST_UNITS)
        rows_per_unit = max(1, min(largest_unit, preferred_unit))
        counts = {}
        for section, rows in self.rows.items():
            if section in LEFT_OUT:
                counts[section] = math.ceil(rows / _MOST_ROWS)
            else:
                units_by_bytes = self.source_bytes[section] / _MOST_SOURCE_BYTES
                counts[section] = math.ceil(max(rows / rows_per_unit, units_by_bytes))
        return counts


def _sections(rows: pa.Table) -> tables.Column:
    """Returns each row's status if it is left out, and otherwise its split."""
    return compute.coalesce(rows["status"], manifest.splits_of(rows))


def _keeps_split(rows: pa.Table) -> np.ndarray:
    return tables.are_equal(manifest.splits_of(rows), rows["pinned"])


def _has_record_in_same_split(rows: pa.Table) -> np.ndarray:
    if f"{OLD}position" not in rows.column_names:
        return np.zeros(len(rows), bool)
    return manifest.is_pending(rows) & _keeps_split(rows) & tables.is_known(rows[f"{OLD}position"])


def _sort_keys_for_append(rows: pa.Table, sort_keys: np.ndarray, base_share: float) -> np.ndarray:
    """Returns sort keys that put the base's records first, in their order, and then the others.

    The base's records get `base_share` of the key range, so that the units stay about even.
    """
    key_range = 2.0**hashing.BITS
    fractions = base_share + sort_keys / key_range * (1 - base_share)
    is_from_base = _has_record_in_same_split(rows)
    if is_from_base.any():
        positions = rows[f"{OLD}position"].to_numpy()
        fractions[is_from_base] = positions[is_from_base] * base_share
    just_below_one = np.nextafter(1, 0)
    return (np.minimum(fractions, just_below_one) * key_range).astype(np.uint64)


def partition(
    rows: pa.Table, counts: SelectedCounts, seed: int, append: bool
) -> Iterator[tuple[UnitKey, pa.Table]]:
    """Adds the column `sort_key`, and yields the rows of each block with its section and index.

    A block is several consecutive units. Dividing the rows among single units would make too many
    tiny tables for the shuffle.
    """
    # An image that was dropped with its class gets a split only if that class returns.
    gets_split = ~tables.is_in(rows["reason"], [CLASS_DROPPED])
    rows = tables.set_where(rows, gets_split, split=manifest.splits_of(rows))
    unit_counts = counts.unit_counts()
    units_per_block = min(_MOST_UNITS_PER_BLOCK, math.isqrt(sum(unit_counts.values())))
    codes, sections = tables.codes(_sections(rows))
    for code, section_rows in tables.partition(rows, codes):
        section = sections[code]
        sort_keys = hashing.positions("order", seed, tables.as_bytes(section_rows["id"]))
        if append:
            base_share = counts.in_base_split[section] / counts.rows[section]
            sort_keys = _sort_keys_for_append(section_rows, sort_keys, base_share)
        block_indices = hashing.scaled(sort_keys, unit_counts[section]) // units_per_block
        keyed_rows = section_rows.append_column("sort_key", [sort_keys])
        for index, block in tables.partition(keyed_rows, block_indices):
            yield (section, index), block


def make_units(
    block: UnitKey, shares: Iterable[pa.Table], counts: SelectedCounts
) -> Iterator[WorkUnit]:
    """Sorts all tables that `partition` yielded for one block, and yields the block's units."""
    section, _ = block
    rows = tables.concat(shares)
    # The hash breaks ties between removed rows, which alone can share an id.
    order = [(column, "ascending") for column in ("sort_key", "id", "sha256")]
    rows = tables.take(rows, tables.numbers(compute.sort_indices(rows, order)))
    unit_indices = hashing.scaled(rows["sort_key"].to_numpy(), counts.unit_counts()[section])
    rows = rows.drop_columns("sort_key")
    for index, row_indices in tables.group_rows(unit_indices):
        yield _make_unit((section, index), rows.slice(row_indices[0], len(row_indices)))


def _make_unit(key: UnitKey, rows: pa.Table) -> WorkUnit:
    """Returns the work unit of these rows, with a summary that holds their counts and digest.

    It first looks up the files' sizes and versions where they are needed and not yet known.
    """
    if f"{STORED}id" in rows.column_names and rows[f"{STORED}id"].null_count == len(rows):
        rows = manifest.without_joined_rows(rows, STORED)
    rows = with_versions(rows, manifest.is_pending(rows) | needs_hash(rows))
    # A column of nulls must not affect the digest: whether a table has one depends on the rows that
    # it travelled with.
    columns = [
        name
        for name in _DIGEST_COLUMNS
        if name in rows.column_names and rows[name].null_count < len(rows)
    ]
    row_texts = tables.as_bytes(tables.as_key(*rows.select(columns).columns))
    rows_hash = hashlib.sha256(b"\0".join(row_texts)).hexdigest()
    summary = UnitSummary(
        key=key,
        images=len(rows),
        source_bytes=int(tables.numbers(rows["source_bytes"]).sum()),
        objects=int(tables.numbers(rows["objects"]).sum()),
        without_source_id=rows["source_id"].null_count,
        digest=hashing.digest(key, columns, rows_hash),
    )
    return WorkUnit(summary, rows)


def needs_hash(rows: pa.Table) -> np.ndarray:
    """Returns which rows are dropped by --exclude and have no hash yet.

    With its hash in the manifest, such an image stays excluded even if its file is renamed.
    """
    is_excluded = manifest.has_status(rows, DROPPED) & tables.is_known(rows["excluded_as"])
    return is_excluded & ~tables.is_known(rows["sha256"])


def with_versions(rows: pa.Table, wanted: np.ndarray | bool = True) -> pa.Table:
    """Returns the rows with the size and version of each wanted file that no listing saw.

    A pending row whose file does not exist gets the reason `MISSING`.
    """
    is_pending = manifest.is_pending(rows)
    has_problem = is_pending & tables.is_known(rows["reason"])
    needs_lookup = wanted & ~tables.is_known(rows["source_version"]) & ~has_problem
    indices = np.flatnonzero(needs_lookup)
    if not len(indices):
        return rows
    paths = tables.values(rows["source"].take(indices))
    entries = storage.parallel_map(storage.stat, paths)
    updates: list[dict] = [{}] * len(rows)
    for index, path, entry in zip(indices, paths, entries, strict=True):
        if entry:
            updates[index] = {"source_bytes": entry.size, "source_version": entry.version}
        elif is_pending[index]:
            updates[index] = {"reason": MISSING, "detail": f"there is no file {path}"}
    return manifest.with_values(rows, updates)


def first_numbers(summaries: Iterable[UnitSummary]) -> dict[UnitKey, UnitNumbers]:
    """Returns each unit's position in the data set. The units of left-out rows come last."""
    numbers = {}
    next_number = 1
    new_source_ids = 0

    def position(unit: UnitSummary) -> tuple:
        section, index = unit.key
        return unit.is_left_out, split_order(section), index

    for unit in sorted(summaries, key=position):
        numbers[unit.key] = UnitNumbers(next_number, new_source_ids)
        next_number += unit.images
        new_source_ids += unit.without_source_id
    return numbers
