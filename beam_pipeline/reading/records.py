"""`beam_pipeline.open_dataset`"""

import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.values import parse_byte_count, parse_location
from beam_pipeline.dataset import published
from beam_pipeline.errors import UsageError
from beam_pipeline.reading import batches, pixels
from beam_pipeline.reading.arrays import Example
from beam_pipeline.reading.batches import Batches
from beam_pipeline.reading.cache import PageCache
from beam_pipeline.reading.examples import DRAWS, Preparation, Prepare
from beam_pipeline.reading.feed import Chunk, Feed
from beam_pipeline.reading.source import Folders, RecordSource
from beam_pipeline.reading.stored import ByteRange, StoredSet


def open_dataset(
    folder: Folders,
    split: str | Sequence[str] = "train",
    image_size: int | str | tuple[int, int] | None = None,
    *,
    fields: Sequence[str] | None = None,
    channels: int | None = None,
    fit: str | None = None,
    transform: Callable[[dict[str, Any]], Any] | None = None,
) -> "Records":
    """The records of one or more splits, by number or by id, each a dict of numpy values.

    PyTorch's `DataLoader` and Grain take it as it is, and `batches` feeds any other loop.
    `transform` is called with each item, and gives what takes its place. See docs/reading.md.
    """
    records = Records(_absolute(folder), split, image_size, fields, channels, fit, transform)
    for stored in records._source.sets:
        stored.check_older_shards()
    return records


def _absolute(folders: Any) -> Folders:
    """A worker process may have another working directory."""
    if isinstance(folders, str | os.PathLike):
        return _location(folders)
    paths = list(map(_location, folders))
    return dict(zip(paths, folders.values(), strict=True)) if hasattr(folders, "values") else paths


def _location(path: Any) -> str:
    try:
        return parse_location(path)
    except ValueError as error:
        raise UsageError(f"{path!r} cannot be read: {error}.") from None


class Records:
    """It holds no open file, so threads and forked processes can share it."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments
        folders, split, image_size, names, self._channels, self._fit, self._transform = arguments
        source = self._source = RecordSource(folders, split, image_size)
        self._names = tuple(
            dict.fromkeys(source.choose_fields(names) + source.choose_fields(["id"]))
        )
        self._prepare = self._preparers(self._preparation(()))
        for stored in source.sets:
            _ = stored.offsets
        self.classes, self.class_weights = source.vocabulary.classes, source.class_weights()

    def _preparation(self, augment: Any) -> Preparation:
        return Preparation(self._source, self._names, self._channels, self._fit, augment)

    def _preparers(self, preparation: Preparation) -> list[Prepare]:
        return preparation.for_each_set(pixels.parse, pixels.NumpyDecoder)

    def __reduce__(self) -> tuple[Any, ...]:
        known = [(stored.digest, set(stored.checked)) for stored in self._source.sets]
        return _reopen, (self._arguments, known)

    def __repr__(self) -> str:
        """Grain compares this when it restores a checkpoint, so it names contents, not places."""
        versions = "+".join(f"{stored.digest} at {stored.size}" for stored in self._source.sets)
        return f"<{len(self):,} records of {'+'.join(self._source.splits)}, version {versions}>"

    def __len__(self) -> int:
        return self._source.count

    def __iter__(self) -> Iterator[Any]:
        return batches.ErrorKeepingIterator(self._in_order())

    def _in_order(self) -> Iterator[Any]:
        for start in range(0, len(self), batches.ROWS_IN_A_CHUNK):
            yield from self.__getitems__(range(len(self))[start : start + batches.ROWS_IN_A_CHUNK])

    def __contains__(self, name: object) -> bool:
        return name in self._numbers

    def __getitem__(self, key: int | str) -> Any:
        return self.__getitems__([key])[0]

    def __getitems__(self, keys: Sequence[int | str]) -> list[Any]:
        """PyTorch asks for a batch at once, so that its requests can overlap."""
        source, numbers = self._source, np.array(list(map(self._number, keys)), np.int64)

        def read(wanted: tuple[int, ByteRange]) -> dict[int, bytes]:
            place, stored = wanted[0], source.sets[wanted[0]]
            payloads = stored.payloads(wanted[1], stored.read(wanted[1]))
            return {int(source.starts[place]) + n: data for n, data in payloads.items()}

        is_slow = len(keys) > 1 and any(storage.is_remote(each.folder) for each in source.sets)
        parts = (storage.parallel_map if is_slow else map)(read, source.ranges(numbers))
        found = {number: record for part in parts for number, record in part.items()}
        records, draws = [found[n] for n in numbers.tolist()], np.zeros((len(keys), DRAWS))
        return self._items(self._prepare, Chunk(records, source.set_of(numbers), draws))

    def _number(self, key: Any) -> int:
        if isinstance(key, str):
            if (number := self._numbers.get(key)) is None:
                splits = ", ".join(self._source.splits)
                raise KeyError(f"{self._source.name} has no image {key!r} in {splits}")
            return number
        if not -len(self) <= (number := operator.index(key)) < len(self):
            raise IndexError(f"There are {len(self):,} records, and no number {number:,}")
        return number % len(self)

    @functools.cached_property
    def ids(self) -> list[str]:
        """Of all records, in their order."""
        return [name for stored in self._source.sets for name in stored.column("id")]

    @functools.cached_property
    def _numbers(self) -> dict[object, int]:
        """Of several data sets that have an id, the first."""
        return dict(zip(self.ids[::-1], range(len(self))[::-1], strict=True))

    def _items(self, prepare: list[Prepare], chunk: Chunk) -> list[Any]:
        """Step by step: pixels would drive the code of the other steps out of the CPU's cache."""
        own = [prepare[place] for place in chunk.sets.tolist()]
        parsed = [each.parse(record) for each, record in zip(own, chunk.records, strict=True)]
        items = [each.finish(*row) for each, *row in zip(own, parsed, chunk.draws, strict=True)]
        for item in items if "captions" in self._names else ():
            # PyTorch collates lists of text, but no arrays of it.
            item["captions"] = item["captions"].tolist()
        # Not `map`: a StopIteration from the transform would silently cut the list short.
        return [self._transform(item) for item in items] if self._transform else items

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        host: int = 0,
        hosts: int = 1,
        start_step: int = 0,
        training: bool | None = None,
        augment: str | Sequence[str] = (),
        balance: bool = False,
        pad: bool = True,
        threads: int | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_size: int | str = "10GB",
    ) -> Batches:
        """This host's part of each batch, as a dict of numpy arrays, in the order of `load`.

        Training batches are shuffled and never end. Otherwise each record comes once, and with
        `pad`, `valid` is false for the rows that fill the last batch.
        """
        source, preparation = self._source, self._preparation(augment)
        if not self._transform or "crop" in augment:
            preparation.check_one_shape()
        training = not source.is_held_out if training is None else training
        feed = Feed(source, batch_size, training, seed, host, hosts, start_step, balance)
        read = _cache(cache, cache_size, source).read if cache else StoredSet.read
        make = functools.partial(self._rows, self._preparers(preparation))
        chunks = feed.opened(read)(batches.ROWS_IN_A_CHUNK, 0, feed.start_step)
        examples = batches.decoded(chunks, make, threads or _cores(), batch_size)
        if pad and not training:
            examples = batches.padded(examples, feed, lambda: self[0])
        return Batches(batches.batched(examples, batch_size), feed)

    def _rows(self, prepare: list[Prepare], chunk: Chunk) -> list[Example]:
        if not isinstance((items := self._items(prepare, chunk))[0], dict):
            raise UsageError(f"For batches, the transform must give a dict, not {type(items[0])}.")
        return items


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cache(folder: Any, size: int | str, source: RecordSource) -> PageCache:
    try:
        return PageCache(_location(folder), parse_byte_count(size), source.sets)
    except ValueError as error:
        raise UsageError(f"cache_size cannot be {size!r}: {error}.") from None


def _reopen(arguments: tuple[Any, ...], known: list[tuple[str, set[tuple[int, str]]]]) -> Records:
    records = Records(*arguments)
    for stored, (digest, checked) in zip(records._source.sets, known, strict=True):
        if stored.digest != digest:
            raise published.replaced(stored.folder)
        stored.checked = checked
    return records
