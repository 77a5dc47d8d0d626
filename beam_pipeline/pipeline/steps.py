"""Adapters that make Beam steps of the plain functions and classes of the stages."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam


class MergeFn(beam.CombineFn):
    """Merges elements into an empty accumulator; with `add`, it feeds them to that method."""

    def __init__(self, empty: Callable[[], Any], add: bool = False) -> None:
        self._empty = empty
        self._add = add

    def create_accumulator(self) -> Any:
        return self._empty()

    def add_input(self, total: Any, element: Any) -> Any:
        (total.add if self._add else total.merge)(element)
        return total

    def merge_accumulators(self, totals: Iterable[Any]) -> Any:
        merged, *others = totals
        for total in others:
            merged.merge(total)
        return merged

    def extract_output(self, total: Any) -> Any:
        return total


def merged(empty: Callable[[], Any], add: bool = False) -> beam.PTransform:
    """To exactly one element, also from no input."""
    return beam.CombineGlobally(MergeFn(empty, add))


def side_copy() -> beam.ParDo:
    """Copies a collection that is needed both as a side input and as a main input.

    Beam's local runner may take a step that reads such a collection for the one that makes it. The
    side input is then empty, in some runs only. A copy that is only a side input has no such step.
    """
    return beam.Map(lambda element: element)


def map_pairs(function: Callable[..., Any], *arguments: Any) -> beam.ParDo:
    """`function(key, value, *arguments)`. Beam's `MapTuple` wants a default for each argument."""
    return beam.Map(_unpack, function, *arguments)


def flat_map_pairs(function: Callable[..., Iterable[Any]], *arguments: Any) -> beam.ParDo:
    return beam.FlatMap(_unpack, function, *arguments)


def _unpack(pair: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*pair, *arguments)
