"""Renders units to part files, reading ahead of the decoding threads."""

import collections
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.curation import duplicates
from beam_pipeline.encoding import parts
from beam_pipeline.encoding.parts import Part
from beam_pipeline.encoding.pixels import convert_file
from beam_pipeline.encoding.records import Records, build_records
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.encoding.write_stats import WriteStats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Reject, RejectedError, Sample, hashing
from beam_pipeline.selection.units import WorkUnit
from beam_pipeline.writing.transaction import Transaction

# Enough requests in flight to hide 30 ms of latency from a core that takes 2 ms an image.
_READERS_PER_CORE = 16
_READ_AHEAD_BYTES = 32 * 2**20
_BATCH_IMAGES, _BATCH_BYTES = 16, 2 * 2**20
# A network mount, such as gcsfuse, looks local but needs read-ahead as a bucket does.
_SLOW_READ_SECONDS, _SLOW_READS_IN_A_ROW = 0.002, 8

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class EncodeContext:
    """What all units of a run share."""

    recipe: EncodeSpec
    run: Transaction
    images: int
    source_bytes: int
    objects: int


class EncodedUnit(NamedTuple):
    part: Part
    tally: WriteStats
    sightings: list[tuple[int, bytes]]
    rejects: list[Reject]
    reused: bool


def read_source(sample: Sample, config: Config) -> bytes:
    """Raises RejectedError for what the listing already shows. A failed read is no reject."""
    if sample.problem:
        raise RejectedError(*sample.problem)
    if sample.size > config.max_file_bytes:
        detail = f"{sample.size} bytes is over --max_file_bytes {config.max_file_bytes}; raise that"
        raise RejectedError("too_many_bytes", detail)
    return storage.read(sample.uri, version=sample.version) if sample.size else b""


class UnitEncoder:
    """Any number of threads may call `render` at once. They share `cores` decoding threads."""

    def __init__(self, job: EncodeContext, cores: int) -> None:
        self._job = job
        self._cores = cores
        self._slow_reads_in_a_row = 0
        self._digest = job.recipe.digest()
        self._readers = ThreadPoolExecutor(min(64, _READERS_PER_CORE * cores), "read")
        self._decoders = ThreadPoolExecutor(cores, "decode")

    def close(self) -> None:
        for pool in (self._readers, self._decoders):
            pool.shutdown(wait=False, cancel_futures=True)

    def render(self, unit: WorkUnit, first_number: int) -> EncodedUnit:
        run, key = self._job.run, unit.summary.key
        path = run.part_path(hashing.digest(self._digest, unit.summary.digest, first_number))
        with run.watching_for_rival():
            reused = parts.reusable_part(path) if run.has_parts else None
            sizes = len(self._job.recipe.config.size_names)
            footer = reused or parts.write_part(path, sizes, self._records(unit, first_number))
        sightings = duplicates.pack_by_bucket(key, footer.records, self._job.images)
        tally = WriteStats.of(key[0], footer.records, footer.rejects)
        part = Part.of(path, key, footer)
        return EncodedUnit(part, tally, sightings, footer.rejects, reused is not None)

    def _records(self, unit: WorkUnit, first_number: int) -> Iterator[Records | Reject]:
        window: collections.deque[tuple[Future[list[Records | Reject]], int]] = collections.deque()
        held = 0
        for batch in _batches(unit.samples()):
            size = sum(sample.size for sample in batch)
            while self._is_full(len(window), held + size):
                future, its_size = window.popleft()
                held -= its_size
                yield from future.result()
            reads = [self._start_reading(sample) for sample in batch]
            window.append((self._decoders.submit(self._make_all, batch, first_number, reads), size))
            held += size
            first_number += len(batch)
        while window:
            yield from window.popleft()[0].result()

    def _is_full(self, batches: int, size: int) -> bool:
        if batches * _BATCH_IMAGES >= 4 * _READERS_PER_CORE * self._cores:
            return True
        return batches >= self._cores and size > _READ_AHEAD_BYTES

    def _start_reading(self, sample: Sample) -> Callable[[], bytes]:
        """A fast disk is read by the decoding thread: a hand-over would cost more than the read."""
        if storage.is_remote(sample.uri) or self._slow_reads_in_a_row >= _SLOW_READS_IN_A_ROW:
            return self._readers.submit(read_source, sample, self._job.recipe.config).result
        return functools.partial(self._read_timed, sample)

    def _read_timed(self, sample: Sample) -> bytes:
        started = time.perf_counter()
        data = read_source(sample, self._job.recipe.config)
        if self._slow_reads_in_a_row < _SLOW_READS_IN_A_ROW:
            is_slow = time.perf_counter() - started > _SLOW_READ_SECONDS
            self._slow_reads_in_a_row = self._slow_reads_in_a_row + 1 if is_slow else 0
        return data

    def _make_all(
        self, batch: list[Sample], first_number: int, reads: list[Callable[[], bytes]]
    ) -> list[Records | Reject]:
        """Step by step: pixels would drive the code of the other steps out of the CPU's cache."""
        recipe, numbered = self._job.recipe, list(enumerate(batch, first_number))

        def step(
            function: Callable[[Sample, int, Any], _Result], items: list[Any]
        ) -> list[_Result | Reject]:
            return [
                item if isinstance(item, Reject) else _attempt(function, sample, number, item)
                for (number, sample), item in zip(numbered, items, strict=True)
            ]

        files = step(lambda sample, number, read: read(), reads)
        converted = step(lambda sample, number, data: convert_file(data, number, recipe), files)
        return step(functools.partial(build_records, recipe=recipe), converted)


def _attempt(
    function: Callable[[Sample, int, Any], _Result], sample: Sample, number: int, item: Any
) -> _Result | Reject:
    try:
        return function(sample, number, item)
    except RejectedError as error:
        return Reject(sample.id, error.reason, error.detail)
    except MemoryError:
        raise DataError(
            f"Out of memory on {sample.uri}.\nLower --max_pixels to reject it, or --workers."
        ) from None


def _batches(samples: list[Sample]) -> Iterator[list[Sample]]:
    """Small files go to a decoding thread several at a time, large ones alone."""
    batch: list[Sample] = []
    size = 0
    for sample in samples:
        if batch and (len(batch) == _BATCH_IMAGES or size + sample.size > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(sample)
        size += sample.size
    if batch:
        yield batch
