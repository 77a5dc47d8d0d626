"""The one form in which metadata crosses from stage to stage: a batch of columns.

Beam spends more on an element than we do, and a local runner keeps every element that crosses a
stage. So each column travels compressed, and is unpacked only by a stage that reads it.
"""

import itertools
import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import zstandard

_Key = TypeVar("_Key", bound=Hashable)


class Same(NamedTuple):
    """A column with one value in every row."""

    value: Any


class Batch:
    """Items of one class, which are never changed.

    The class is a named tuple. One that nests others brings a `plain` and a `from_plain`, as
    plain tuples pickle several times faster.
    """

    def __init__(
        self, kind: Any, length: int, columns: Mapping[str, Sequence[Any] | Same | bytes]
    ) -> None:
        self.kind, self._length, self._columns = kind, length, dict(columns)

    @classmethod
    def of(cls, items: Sequence[Any]) -> "Batch":
        if not items:
            return cls(tuple, 0, {})
        kind = type(items[0])
        rows = map(kind.plain, items) if hasattr(kind, "plain") else items
        columns = zip(kind._fields, zip(*rows, strict=True), strict=True)
        return cls(kind, len(items), {name: _simplest(values) for name, values in columns})

    @classmethod
    def join(cls, batches: Iterable["Batch"]) -> "Batch":
        if len(filled := list(filter(len, batches))) < 2:
            return filled[0] if filled else cls.of([])
        columns: dict[str, Any] = {}
        # A column that rides along with only some of them is None for the others.
        blank = {name: Same(None) for batch in filled for name in batch._columns}
        filled = [Batch(each.kind, len(each), blank | each._columns) for each in filled]
        for name, first in filled[0]._columns.items():
            if isinstance(first, Same) and all(_is(first, b._columns[name]) for b in filled):
                columns[name] = first
            else:
                columns[name] = list(itertools.chain.from_iterable(b[name] for b in filled))
        return cls(filled[0].kind, sum(map(len, filled)), columns)

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Sequence[Any]:
        """A column. Keep it at hand: each call unpacks it anew."""
        values = self._columns[name] if self._length else ()
        if isinstance(values, Same):
            return [values.value] * self._length
        return pickle.loads(zstandard.decompress(values)) if isinstance(values, bytes) else values

    def __reduce__(self) -> tuple[Any, ...]:
        packed = {
            name: values
            if isinstance(values, Same | bytes)
            else zstandard.compress(pickle.dumps(values), 1)
            for name, values in self._columns.items()
        }
        return Batch, (self.kind, self._length, packed)

    def columns(self) -> list[Sequence[Any]]:
        return [self[name] for name in self.kind._fields] if self._length else []

    def items(self) -> list[Any]:
        make = getattr(self.kind, "from_plain", self.kind)
        return list(map(make, *self.columns())) if self._length else []

    def with_columns(self, **columns: Sequence[Any] | Same) -> "Batch":
        """One that is no field of the class rides along, and is no part of `items`."""
        return Batch(self.kind, self._length, self._columns | columns)

    def without(self, name: str) -> "Batch":
        return Batch(self.kind, self._length, {k: v for k, v in self._columns.items() if k != name})

    def take(self, rows: Sequence[int]) -> "Batch":
        return self.take_each([rows])[0]

    def take_each(self, shares: Sequence[Sequence[int]]) -> list["Batch"]:
        """A batch for each list of row numbers."""
        made = [Batch(self.kind, len(rows), self._columns) for rows in shares]
        for name, column in self._columns.items():
            if not isinstance(column, Same):
                value_at = self[name].__getitem__
                for batch, rows in zip(made, shares, strict=True):
                    batch._columns[name] = list(map(value_at, rows))
        return made

    def deal(self, keys: Iterable[_Key]) -> list[tuple[_Key, "Batch"]]:
        """Given a key for each row: a batch for each key, to be grouped by it."""
        shares = defaultdict(list)
        for row, key in enumerate(keys):
            shares[key].append(row)
        return list(zip(shares, self.take_each(list(shares.values())), strict=True))


def _simplest(values: tuple[Any, ...]) -> Sequence[Any] | Same:
    # By identity: 1 equals 1.0, and a digest tells them apart.
    first = values[0]
    is_same = values[-1] is first and all(value is first for value in values)
    return Same(first) if is_same else values


def _is(same: Same, column: object) -> bool:
    return isinstance(column, Same) and repr(column) == repr(same)
