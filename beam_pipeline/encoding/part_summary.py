"""Describes which records of a part file go into which split's shards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import spans
from beam_pipeline.encoding.parts import Dropped, Footer, Span
from beam_pipeline.sample import tables
from beam_pipeline.selection.units import UnitKey


@dataclass(frozen=True)
class Part:
    """A summary of a part file for planning shards, with totals and no data for each record.

    If some rows of the file have moved to other splits, each of those splits has its own `Part`.
    """

    path: str
    # The split, and the position in it.
    key: UnitKey
    footer_start: int
    dropped: Dropped
    # The number of rows, whatever their status.
    rows: int
    # The number of records of each size that go into shards.
    count: int
    # For each size, the byte ranges of those records.
    spans: list[list[Span]]
    # The indices of the file's rows that have moved. For the `Part` of the rows that stay,
    # `moved_from` is None. Otherwise these rows are all that it has, and that is their old key.
    moved: tuple[int, ...] = ()
    moved_from: UnitKey | None = None

    @classmethod
    def of(cls, path: str, key: UnitKey, footer: Footer, dropped: Dropped | None = None) -> "Part":
        """Returns the `Part` that a footer describes, without the `dropped` rows' records."""
        dropped = dropped or {}
        is_kept = ~np.isin(footer.written_rows, list(dropped))
        return cls(
            path=path,
            key=key,
            footer_start=sum(footer.held),
            dropped=dropped,
            rows=len(footer.rows),
            count=int(is_kept.sum()),
            spans=footer.spans(path, is_kept),
        )

    def bytes(self, size: int) -> int:
        """Returns the bytes of the records that go into shards, at the size with this index."""
        return sum(span.length for span in self.spans[size])

    @property
    def position(self) -> tuple:
        """Returns a sort key for the order of a split's parts."""
        return self.key, self.moved_from or ()

    def divide(self, more: Dropped, moved: Mapping[int, UnitKey]) -> list[tuple["Part", pa.Table]]:
        """Reads the footer, and returns a part with its rows for each split that now has any.

        `more` has further rows to drop. `moved` has the new key for each row that moves.
        """
        footer = self._read_footer()
        dropped = more | self.dropped
        all_rows = footer.rows_with_dropped(dropped)
        divided = [replace(self, dropped=dropped, moved=tuple(sorted(moved)))]
        for key in sorted(set(moved.values())):
            indices = tuple(sorted(row for row in moved if moved[row] == key))
            own_drops = {row: dropped[row] for row in indices if row in dropped}
            divided.append(
                replace(self, key=key, dropped=own_drops, moved=indices, moved_from=self.key)
            )

        result = []
        for part in divided:
            rows = part._own_rows(all_rows)
            others = np.flatnonzero(~part._is_own(len(all_rows)))
            is_kept = ~np.isin(footer.written_rows, [*others, *dropped])
            counted = replace(
                part,
                rows=len(rows),
                count=int(is_kept.sum()),
                spans=footer.spans(self.path, is_kept),
            )
            if len(rows):
                result.append((counted, rows))
        return result

    def _is_own(self, row_count: int) -> np.ndarray:
        """Returns which of the file's rows belong to this part."""
        has_moved = np.zeros(row_count, bool)
        has_moved[list(self.moved)] = True
        return has_moved if self.moved_from else ~has_moved

    def _own_rows(self, all_rows: pa.Table) -> pa.Table:
        """Returns those of the file's rows that belong to this part, with their final split."""
        if not self.moved:
            return all_rows
        rows = all_rows.filter(self._is_own(len(all_rows)))
        if not self.moved_from:
            return rows
        every_row = np.ones(len(rows), bool)
        return tables.set_where(rows, every_row, split=self.key[0], moved_from=rows["split"])

    def read_rows(self) -> pa.Table:
        """Reads the part's manifest rows, with the dropped ones marked as such."""
        return self._own_rows(self._read_footer().rows_with_dropped(self.dropped))

    def read_lengths(self, size: int) -> list[int]:
        """Returns the length of each record that goes into shards, at the size with this index."""
        return spans.lengths(self.read_rows(), len(self.spans))[:, size].tolist()

    def _read_footer(self) -> Footer:
        return Footer.from_bytes(storage.read(self.path, self.footer_start), self.path)
