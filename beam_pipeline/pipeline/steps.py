"""Turns plain functions into the steps of a Beam graph.

Beam's overhead for each step and each element is larger than our own work on it. So the graph has
few steps, each with several outputs, and an element is a whole table or another large value. This
module packs each value into bytes on its way out of a step, and unpacks it on its way in.

Step functions
--------------
A step function knows nothing of Beam. It yields tuples that start with a *tag*, which names one of
the step's outputs:

    yield "rows", table                # for `for_each`, or for a side input
    yield "blocks", key, table         # for `for_each_key`, which groups values by the key
    yield "tasks", ANYWHERE, task      # for `for_each_shuffled`, which spreads values over workers

An empty Arrow table is not emitted. A function that has no outputs may return None.

Adding a step
-------------
Five functions add a step to the graph. They differ in how often they call the step function:

    once                once
    for_each            for each value of the input
    for_each_shuffled   for each value that was yielded with the key `ANYWHERE`
    for_each_key        for each key, with that key and an iterator of its values
    for_each_plain      for each element of a user's collection, which is not packed

All five take the same arguments, and return a dict with a collection for each tag:

    inputs       a collection, or a list of collections; `once` takes the pipeline instead
    name         the step's label in the graph
    function     the step function
    *arguments   passed to the function after the value, or after the key and its values
    tags         the tags under which the function yields values
    sums         more tags, each with a function that creates an empty *sum*

A sum is an accumulator with the methods `add(value)` and `merge(other)`. Values that are yielded
under its tag go to `add`, and the step emits one partial sum for each bundle. (A bundle is the
batch of elements that Beam gives to a worker at a time.)

Side inputs
-----------
An argument may be any value that can be pickled, or a `SideInput`, which is a placeholder for the
results of other steps. The step function receives those results in the placeholder's position.
`only_value`, `all_values`, `all_items`, `total` and `computed` create such placeholders.

This graph counts the rows, and then gives the count to a step that runs once:

    def count(rows):
        yield "stats", rows                    # goes to SampleStats.add

    def report(prefix, stats):
        yield "text", f"{prefix}{stats.total}"

    counted = for_each(rows, "Count", count, sums={"stats": SampleStats})
    stats = total(SampleStats, counted["stats"])
    text = once(pipeline, "Report", report, "Images: ", stats, tags=["text"])["text"]

A collection must not be both one step's main input and another step's side input, because Beam's
local runner then sometimes leaves the side input empty. Yield such a value under two tags.
"""

import abc
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsIter, PCollection, TaggedOutput
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.decorators import IOTypeHints

from beam_pipeline.pipeline.spill import Spill
from beam_pipeline.sample import tables

# The key for a value that any worker may process. A checksum of the value replaces it, so that
# such values spread over the workers.
ANYWHERE = None

# What a step function yields: `(tag, value)` or `(tag, key, value)`.
Outputs = Iterable[tuple[Any, ...]]
StepFunction = Callable[..., Outputs | None]
# The main input of a step. Several collections are flattened into one.
Inputs: TypeAlias = PCollection | Sequence[PCollection]
# The outputs of a step: a collection for each of its tags.
Results = dict[str, PCollection]
# For each tag whose values are summed, a function that creates an empty sum.
Sums = Mapping[str, Callable[[], Any]]

# The function of this module that added a step. It decides how the step function is called.
_Kind = Literal["once", "for_each", "for_each_plain", "for_each_shuffled", "for_each_key"]


class Plain(NamedTuple):
    """Wraps a yielded value that must not be packed, because a user's own transform reads it."""

    value: Any


class Stateful(abc.ABC):
    """A step function that keeps unfinished work between its calls, until the bundle ends."""

    @abc.abstractmethod
    def start(self) -> None:
        """Resets the state at the start of a bundle."""

    @abc.abstractmethod
    def __call__(self, value: Any, *arguments: Any) -> Outputs:
        """Takes one value, and yields the outputs that are ready so far."""

    @abc.abstractmethod
    def finish(self) -> Outputs:
        """Yields the remaining outputs at the end of a bundle."""

    def close(self) -> None:  # noqa: B027 (most functions hold nothing)
        """Frees threads and processes, also after a bundle that a runner has abandoned."""


class SideInput(NamedTuple):
    """A placeholder for a step's argument that is computed from the outputs of other steps."""

    collections: Sequence[PCollection]
    # Turns the unpacked values of all the collections into the argument.
    read: Callable[[Iterator[Any]], Any]


def only_value(collection: PCollection) -> SideInput:
    """Returns a placeholder for the value of a collection that holds exactly one."""
    return SideInput([collection], next)


def all_values(*collections: PCollection) -> SideInput:
    """Returns a placeholder for an iterator over all values, which can be consumed only once."""
    return SideInput(collections, iter)


def all_items(collection: PCollection) -> SideInput:
    """Returns a placeholder for one list with all the items of a collection of lists."""
    return SideInput([collection], _concatenate)


def total(new_sum: Callable[[], Any], *collections: PCollection) -> SideInput:
    """Returns a placeholder for a `new_sum()` into which all partial sums have been merged."""
    return SideInput(collections, functools.partial(_merge_sums, new_sum))


def computed(
    pipeline: beam.Pipeline, name: str, function: Callable[..., Any], *arguments: Any
) -> SideInput:
    """Adds a step that calls an ordinary function once, and returns a placeholder for the result.

    Unlike a step function, `function` returns its result and uses no tags.
    """
    results = once(pipeline, name, _yield_result, function, *arguments, tags=["result"])
    return only_value(results["result"])


def _concatenate(lists: Iterable[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))


def _merge_sums(new_sum: Callable[[], Any], partial_sums: Iterator[Any]) -> Any:
    result = new_sum()
    for partial_sum in partial_sums:
        result.merge(partial_sum)
    return result


def _yield_result(function: Callable[..., Any], *arguments: Any) -> Outputs:
    """Yields the result of `function(*arguments)` under `result`."""
    yield "result", function(*arguments)


def once(
    pipeline: beam.Pipeline,
    name: str,
    function: StepFunction,
    *arguments: Any,
    tags: Sequence[str] = (),
    sums: Sums | None = None,
) -> Results:
    """Adds a step that calls `function(*arguments)` once, and returns its outputs by tag."""
    impulse = pipeline | f"{name}/Start" >> beam.Impulse()
    return _add_step("once", impulse, name, function, arguments, tags, sums)


def for_each(
    inputs: Inputs,
    name: str,
    function: StepFunction,
    *arguments: Any,
    tags: Sequence[str] = (),
    sums: Sums | None = None,
) -> Results:
    """Adds a step that calls `function(value, *arguments)` for each value, with no shuffle.

    Returns the step's outputs by tag.
    """
    return _add_step("for_each", flatten(inputs, name), name, function, arguments, tags, sums)


def for_each_plain(
    inputs: Inputs,
    name: str,
    function: StepFunction,
    *arguments: Any,
    tags: Sequence[str] = (),
    sums: Sums | None = None,
) -> Results:
    """Adds a step like `for_each` for a user's collection, whose elements are not packed.

    Returns the step's outputs by tag.
    """
    return _add_step("for_each_plain", flatten(inputs, name), name, function, arguments, tags, sums)


def for_each_shuffled(
    inputs: Inputs,
    name: str,
    function: StepFunction,
    *arguments: Any,
    tags: Sequence[str] = (),
    sums: Sums | None = None,
) -> Results:
    """Adds a step that spreads values over the workers and calls `function(value, *arguments)`.

    The values must have been yielded with the key `ANYWHERE`. Without the shuffle, Beam would
    process them all on the worker that yielded them.

    Returns the step's outputs by tag.
    """
    groups = _group_by_key(inputs, name)
    return _add_step("for_each_shuffled", groups, name, function, arguments, tags, sums)


def for_each_key(
    inputs: Inputs,
    name: str,
    function: StepFunction,
    *arguments: Any,
    tags: Sequence[str] = (),
    sums: Sums | None = None,
) -> Results:
    """Adds a step that groups values by key and calls `function(key, values, *arguments)`.

    `values` is an iterator, and its order is not defined.

    Returns the step's outputs by tag.
    """
    groups = _group_by_key(inputs, name)
    return _add_step("for_each_key", groups, name, function, arguments, tags, sums)


def flatten(inputs: Inputs, name: str) -> PCollection:
    """Returns one collection with the elements of all inputs. A single input costs no step."""
    if isinstance(inputs, PCollection):
        return inputs
    if len(inputs) == 1:
        return inputs[0]
    return list(inputs) | f"{name}/All" >> beam.Flatten()


def _group_by_key(inputs: Inputs, name: str) -> PCollection:
    return flatten(inputs, name) | f"{name}/Gather" >> beam.GroupByKey()


def _add_step(
    kind: _Kind,
    main_input: PCollection,
    name: str,
    function: StepFunction,
    arguments: Sequence[Any],
    tags: Sequence[str],
    sums: Sums | None,
) -> Results:
    """Adds the `ParDo` of a step to the graph, and returns a collection for each of its tags."""
    sums = sums or {}
    all_tags = [*tags, *sums]
    main_tag, *other_tags = all_tags

    # Each collection is a separate side input. If they were flattened first, the local runner
    # would read them as main inputs too.
    views = []
    for argument in arguments:
        if isinstance(argument, SideInput):
            views += [AsIter(collection) for collection in argument.collections]

    step = _Step(kind, function, arguments, all_tags, sums, Spill(main_input.pipeline))
    transform = beam.ParDo(step, *views).with_outputs(*other_tags, main=main_tag)
    outputs = main_input | name >> transform
    return {tag: outputs[tag] for tag in all_tags}


def _unchanged(element: Any) -> Any:
    return element


class _Step(beam.DoFn):
    """The `DoFn` of every step. It unpacks inputs, calls the step function and packs outputs."""

    def __init__(
        self,
        kind: _Kind,
        function: StepFunction,
        arguments: Sequence[Any],
        tags: Sequence[str],
        sums: Sums,
        spill: Spill,
    ) -> None:
        self._kind = kind
        self._function = function
        # The first tag is that of Beam's main output.
        self._tags = tags
        self._new_sums = sums
        self._spill = spill
        self._declared_arguments = []
        for argument in arguments:
            if isinstance(argument, SideInput):
                # A collection cannot be pickled, and a worker needs only the number of them.
                argument = SideInput([None] * len(argument.collections), argument.read)
            self._declared_arguments.append(argument)

    def __dir__(self) -> list[str]:
        """Lists only the methods that could have Beam's special parameters, such as state.

        Beam inspects the signature of every listed method several times for each step. With all
        inherited methods, that takes longer than a small conversion.
        """
        return ["start_bundle", "process", "finish_bundle"]

    def default_type_hints(self) -> IOTypeHints:
        """Returns no hints, because Beam would take longer to infer types than to run the step."""
        return IOTypeHints.empty()

    def infer_output_type(self, input_type: Any) -> Any:
        return beam.typehints.Any

    def start_bundle(self) -> None:
        # Beam passes side inputs only to `process`, so the bundle's first element fills this in.
        self._arguments: list[Any] | None = None
        self._sums: dict[str, Any] = {}
        if isinstance(self._function, Stateful):
            self._function.start()

    def process(self, element: Any, *side_inputs: Any) -> Iterator[Any]:
        if self._arguments is None:
            self._arguments = list(self._resolve_arguments(iter(side_inputs)))
        for leading_arguments in self._calls_for(element):
            outputs = self._function(*leading_arguments, *self._arguments)
            yield from self._emit(outputs or ())

    def finish_bundle(self) -> Iterator[Any]:
        """Yields a `Stateful` function's remaining outputs, and then the bundle's partial sums."""
        # Beam requires a window on every element that is emitted here.
        add_window = GlobalWindows.windowed_value
        if isinstance(self._function, Stateful):
            yield from self._emit(self._function.finish(), add_window)
        for tag, partial_sum in self._sums.items():
            yield self._tagged(tag, add_window(tables.pack(partial_sum)))
        self._arguments = None
        self._sums = {}

    def teardown(self) -> None:
        if isinstance(self._function, Stateful):
            self._function.close()

    def _resolve_arguments(self, side_inputs: Iterator[Iterable[bytes]]) -> Iterator[Any]:
        """Yields the step function's arguments, with each `SideInput` replaced by its value."""
        for argument in self._declared_arguments:
            if isinstance(argument, SideInput):
                collections = itertools.islice(side_inputs, len(argument.collections))
                values = map(self._unpack, itertools.chain(*collections))
                yield argument.read(values)
            else:
                yield argument

    def _unpack(self, element: bytes) -> Any:
        """Returns the value in a packed element, which may have to be read from the spill file."""
        return tables.unpack(self._spill.get(element))

    def _calls_for(self, element: Any) -> Iterable[tuple[Any, ...]]:
        """Returns the leading arguments of each call of the step function for one Beam element."""
        if self._kind == "once":
            return [()]
        if self._kind == "for_each_plain":
            return [(element,)]
        if self._kind == "for_each":
            return [(self._unpack(element),)]
        key, packed_values = element
        if self._kind == "for_each_shuffled":
            return ((self._unpack(packed),) for packed in packed_values)
        return [(key, map(self._unpack, packed_values))]

    def _emit(self, outputs: Outputs, wrap: Callable[[Any], Any] = _unchanged) -> Iterator[Any]:
        """Adds each output to its sum, or yields it as a Beam element, passed through `wrap`."""
        # `key` is a list, which is empty for an output that has no key.
        for tag, *key, value in outputs:
            if tag in self._new_sums:
                if tag not in self._sums:
                    self._sums[tag] = self._new_sums[tag]()
                self._sums[tag].add(value)
            elif isinstance(value, Plain):
                yield self._tagged(tag, wrap(value.value))
            elif isinstance(value, pa.Table) and len(value) == 0:
                continue
            else:
                data = tables.pack(value)
                if key == [ANYWHERE]:
                    key = [zlib.crc32(data)]
                data = self._spill.put(data)
                element = (*key, data) if key else data
                yield self._tagged(tag, wrap(element))

    def _tagged(self, tag: str, element: Any) -> Any:
        """Returns the element as a `TaggedOutput`, or unchanged if `tag` is the main output's."""
        # Beam would silently drop an element with an unknown tag.
        assert tag in self._tags, f"the step has no output {tag}"
        if tag == self._tags[0]:
            return element
        return TaggedOutput(tag, element)
