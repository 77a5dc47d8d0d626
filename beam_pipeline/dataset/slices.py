"""Parses a split with an optional slice, such as `train[:10%]` or `train[1000:2000]`."""

import re
from fractions import Fraction
from typing import NamedTuple

from beam_pipeline.errors import UsageError
from beam_pipeline.sample.split_names import split_named

_BOUND = r"\s*(-?[0-9]{1,18}|-?[0-9]{1,3}(?:\.[0-9]{1,18})?%|)\s*"
_SLICED = re.compile(rf"([^\[\]]+)\[{_BOUND}:{_BOUND}\]")


class SplitSlice(NamedTuple):
    """A split, and the bounds of its slice as they were written. A missing bound is ""."""

    split: str
    start: str = ""
    stop: str = ""

    @property
    def is_whole(self) -> bool:
        """Returns whether the split has no bounds."""
        return not (self.start or self.stop)

    def __str__(self) -> str:
        """Returns the text that `parse_slice` reads."""
        if self.is_whole:
            return self.split
        return f"{self.split}[{self.start}:{self.stop}]"

    def ranks(self, count: int) -> range:
        """Returns the slice's places in the shuffled order of a split of `count` records."""
        return range(count)[_index(self.start, count) : _index(self.stop, count)]


def _index(bound: str, count: int) -> int | None:
    if not bound:
        return None
    if not bound.endswith("%"):
        return int(bound)
    share = Fraction(bound.removesuffix("%")) / 100
    # Counting from the start makes -10% the same place as 90%.
    if share < 0:
        share += 1
    return round(share * count)


def parse_slice(text: str) -> SplitSlice:
    """Returns the split and the bounds in `text`, or raises a `UsageError`.

    Another spelling of a split, such as "val", gives its usual name.
    """
    if "[" not in text and "]" not in text:
        return SplitSlice(split_named(text) or text)
    match = _SLICED.fullmatch(text.strip())
    if match:
        name, start, stop = match.groups()
        shares = [float(bound[:-1]) for bound in (start, stop) if bound.endswith("%")]
        if all(abs(share) <= 100 for share in shares):
            name = name.strip()
            return SplitSlice(split_named(name) or name, start, stop)
    raise UsageError(
        f"{text!r} is not a slice of a split.\n"
        "Give two bounds, as counts or as shares up to 100%: train[:10%] or train[1000:2000]."
    )
