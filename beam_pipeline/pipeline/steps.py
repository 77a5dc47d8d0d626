"""Makes Beam steps of plain functions.

Beam spends more on a step, and on an element, than we do. So the graph has few steps, each with
several outputs, and an element is a whole table or another large value, packed into bytes.

A step's function yields `(tag, value)`, or `(tag, key, value)` for a step that gathers by key. Its
arguments may be any values. `one`, `total` and `each` stand for the results of other steps.

A collection must not be both a step's main input and another's side input. Beam's local runner then
sometimes leaves the side input empty. Yield such a value under two tags.
"""

import abc
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsIter, PCollection, TaggedOutput
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.decorators import IOTypeHints

from beam_pipeline.pipeline.spill import Spill
from beam_pipeline.sample import tables

# As a key, this sends a value to any worker.
ANYWHERE = None
Outputs = Iterable[tuple[Any, ...]]
# A step has a collection for each of its tags.
Results = dict[str, PCollection]
# The function is called once; for each value; for each element of a user's collection; for each
# value that was sent `ANYWHERE`; or for each key, with that key and its values.
_Kind = Literal["once", "each", "plain", "spread", "by key"]


class Plain(NamedTuple):
    """A value that is not packed, because it goes to a user's own transform."""

    value: Any


class Stateful(abc.ABC):
    """A step's function that holds work between its calls."""

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def __call__(self, value: Any, *arguments: Any) -> Outputs: ...

    @abc.abstractmethod
    def finish(self) -> Outputs: ...


class Side(NamedTuple):
    """The results of other steps, as an argument. `read` makes that argument of their values."""

    collections: Sequence[PCollection]
    read: Callable[[Iterator[Any]], Any]


def one(collection: PCollection) -> Side:
    """Stands for a collection's only value."""
    return Side([collection], next)


def each(*collections: PCollection) -> Side:
    """Stands for an iterator of all values, which can be gone through once."""
    return Side(collections, iter)


def total(empty: Callable[[], Any], *collections: PCollection) -> Side:
    """Stands for an `empty` sum that has had each value given to its `merge`."""
    return Side(collections, functools.partial(_merged, empty))


def _merged(empty: Callable[[], Any], values: Iterator[Any]) -> Any:
    result = empty()
    for value in values:
        result.merge(value)
    return result


class _Step(beam.DoFn):
    def __init__(
        self,
        kind: _Kind,
        function: Callable[..., Outputs | None],
        arguments: Sequence[Any],
        tags: Sequence[str],
        sums: Mapping[str, Callable[[], Any]],
        spill: Spill,
    ) -> None:
        self._kind, self._function, self._spill = kind, function, spill
        self._tags, self._empty_sums = tags, sums
        # A collection cannot be pickled, and only their number is needed here.
        self._given = [
            Side([None] * len(each.collections), each.read) if isinstance(each, Side) else each
            for each in arguments
        ]

    def default_type_hints(self) -> IOTypeHints:
        """Any element may come and go. Beam would take longer to find that out than to run."""
        return IOTypeHints.empty()

    def infer_output_type(self, input_type: Any) -> Any:
        return beam.typehints.Any

    def start_bundle(self) -> None:
        self._arguments: list[Any] | None = None
        self._sums: dict[str, Any] = {}
        if isinstance(self._function, Stateful):
            self._function.start()

    def process(self, element: Any, *sides: Any) -> Iterator[Any]:
        if self._arguments is None:
            self._arguments = list(self._read_arguments(iter(sides)))
        for values in self._calls(element):
            yield from self._packed(self._function(*values, *self._arguments) or ())

    def finish_bundle(self) -> Iterator[Any]:
        last = self._function.finish() if isinstance(self._function, Stateful) else ()
        yield from self._packed(last, GlobalWindows.windowed_value)
        for tag, value in self._sums.items():
            yield self._tagged(tag, GlobalWindows.windowed_value(tables.pack(value)))
        self._arguments, self._sums = None, {}

    def _read_arguments(self, sides: Iterator[Iterable[bytes]]) -> Iterator[Any]:
        for given in self._given:
            if isinstance(given, Side):
                packed = itertools.chain(*itertools.islice(sides, len(given.collections)))
                given = given.read(map(self._unpack, packed))
            yield given

    def _unpack(self, element: bytes) -> Any:
        return tables.unpack(self._spill.get(element))

    def _calls(self, element: Any) -> Iterable[tuple[Any, ...]]:
        """Returns the first arguments of each call that an element leads to."""
        match self._kind:
            case "once":
                return [()]
            case "plain":
                return [(element,)]
            case "each":
                return [(self._unpack(element),)]
            case "spread":
                return ((self._unpack(value),) for value in element[1])
        return [(element[0], map(self._unpack, element[1]))]

    def _packed(self, outputs: Outputs, wrap: Callable[[Any], Any] = lambda x: x) -> Iterator[Any]:
        for tag, *key, value in outputs:
            if tag in self._empty_sums:
                if tag not in self._sums:
                    self._sums[tag] = self._empty_sums[tag]()
                self._sums[tag].add(value)
            elif isinstance(value, Plain):
                yield self._tagged(tag, wrap(value.value))
            elif not (isinstance(value, pa.Table) and len(value) == 0):
                data = tables.pack(value)
                if key == [ANYWHERE]:
                    key = [zlib.crc32(data)]
                data = self._spill.put(data)
                yield self._tagged(tag, wrap((*key, data) if key else data))

    def _tagged(self, tag: str, element: Any) -> Any:
        # Beam would drop the element without a word.
        assert tag in self._tags, f"the step has no output {tag}"
        return element if tag == self._tags[0] else TaggedOutput(tag, element)


def _apply(
    kind: _Kind,
    inputs: Any,
    name: str,
    function: Callable[..., Outputs | None],
    *arguments: Any,
    tags: Sequence[str] = (),
    sums: Mapping[str, Callable[[], Any]] | None = None,
) -> Results:
    """Adds a step to the graph, and returns a collection for each of its tags.

    Args:
        inputs: One collection or a list of them. For a step that runs once, the pipeline.
        tags: Those under which the function yields values.
        sums: More tags, each with a function that makes an empty sum. Their values are given to
            that sum's `add`, and the step yields a few such sums for `total`.
    """
    source = inputs | f"{name}/Start" >> beam.Impulse() if kind == "once" else united(inputs, name)
    if kind in ("spread", "by key"):
        source |= f"{name}/Gather" >> beam.GroupByKey()
    # Each goes by itself, since the local runner would read their `Flatten` as a main input.
    views = [
        AsIter(one) for each in arguments if isinstance(each, Side) for one in each.collections
    ]
    main, *others = *tags, *(sums or {})
    step = beam.ParDo(
        _Step(kind, function, arguments, [main, *others], sums or {}, Spill(source.pipeline)),
        *views,
    )
    outputs = source | name >> step.with_outputs(*others, main=main)
    return {tag: outputs[tag] for tag in (main, *others)}


def computed(
    pipeline: beam.Pipeline, name: str, function: Callable[..., Any], *arguments: Any
) -> Side:
    """Adds a step that calls a function once, and stands for what that returns."""
    return one(once(pipeline, name, _call, function, *arguments, tags=["result"])["result"])


def _call(function: Callable[..., Any], *arguments: Any) -> Outputs:
    yield "result", function(*arguments)


def united(inputs: PCollection | Sequence[PCollection], name: str) -> PCollection:
    """Returns one collection with the elements of one or several."""
    if isinstance(inputs, PCollection):
        return inputs
    return inputs[0] if len(inputs) == 1 else list(inputs) | f"{name}/All" >> beam.Flatten()


once = functools.partial(_apply, "once")
for_each = functools.partial(_apply, "each")
for_each_plain = functools.partial(_apply, "plain")
spread = functools.partial(_apply, "spread")
for_each_key = functools.partial(_apply, "by key")


def chained(lists: Iterable[list[Any]]) -> list[Any]:
    """Joins the lists of a side input into one."""
    return [item for each in lists for item in each]
