"""The one loop that encodes samples, reading ahead of the decoding threads."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.dataset.manifest import DROPPED, REJECTED
from beam_pipeline.encoding import user_transform
from beam_pipeline.encoding.fetch import Fetched, StoredRecords, fetch, mask_digest
from beam_pipeline.encoding.parts import own_spans
from beam_pipeline.encoding.pixels import convert_file, with_metrics
from beam_pipeline.encoding.records import build_records
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Reject, RejectedError, Sample
from beam_pipeline.sources.listing.paths import is_absolute
from beam_pipeline.threads import look_ahead

# Enough requests in flight to hide 30 ms of latency from a core that takes 2 ms an image.
_READERS_PER_CORE = 16
_READ_AHEAD_BYTES = 32 * 2**20
_BATCH_IMAGES, _BATCH_BYTES = 16, 2 * 2**20
# A network mount, such as gcsfuse, looks local but needs read-ahead as a bucket does.
_SLOW_READ_SECONDS, _SLOW_READS_IN_A_ROW = 0.002, 8

_Read = Callable[[], Fetched | Reject]


class Encoded(NamedTuple):
    """What became of one sample."""

    # These are the columns that encoding fills in.
    row: dict[str, Any]
    # These are its new records, one for each size. It has none if its `spans` lie elsewhere.
    frames: Sequence[bytes] = ()


class _Batch(NamedTuple):
    samples: list[Sample]
    first_number: int
    size: int


class Encoder:
    """Any number of threads may call `encode` at once. They share `cores` decoding threads."""

    def __init__(self, spec: EncodeSpec, cores: int) -> None:
        self.spec = spec
        self._cores = cores
        self._slow_reads_in_a_row = 0
        self._readers = ThreadPoolExecutor(min(64, _READERS_PER_CORE * cores), "read")
        self._decoders = ThreadPoolExecutor(cores, "decode")

    def close(self) -> None:
        for pool in (self._readers, self._decoders):
            pool.shutdown(wait=False, cancel_futures=True)

    def encode(
        self,
        samples: list[Sample],
        first_number: int = 1,
        stored: Mapping[str, StoredRecords] | None = None,
    ) -> Iterator[Encoded]:
        """In order. A number is a place in the data set. `stored` has pictures to keep, by id."""

        def start(batch: _Batch) -> Future[list[Encoded]]:
            reads = [
                self._start_reading(each, (stored or {}).get(each.id)) for each in batch.samples
            ]
            return self._decoders.submit(self._make_all, batch.samples, batch.first_number, reads)

        def are_too_large(batches: Sequence[_Batch]) -> bool:
            return (
                len(batches) > self._cores
                and sum(each.size for each in batches) > _READ_AHEAD_BYTES
            )

        at_once = 4 * _READERS_PER_CORE * self._cores // _BATCH_IMAGES
        for future in look_ahead(start, _batches(samples, first_number), at_once, are_too_large):
            yield from future.result()

    def _start_reading(self, sample: Sample, stored: StoredRecords | None) -> _Read:
        """A fast disk is read by the decoding thread: a hand-over would cost more than the read."""
        read = functools.partial(fetch, sample, self.spec.fetching, stored)
        is_remote = storage.is_remote(stored.spans[0].path if stored else sample.uri)
        is_remote = is_remote or bool(
            sample.class_mask and storage.is_remote(sample.class_mask.uri)
        )
        if is_remote or self._slow_reads_in_a_row >= _SLOW_READS_IN_A_ROW:
            return self._readers.submit(read).result
        return functools.partial(self._timed, read)

    def _timed(self, read: _Read) -> Fetched | Reject:
        started = time.perf_counter()
        files = read()
        if self._slow_reads_in_a_row < _SLOW_READS_IN_A_ROW:
            is_slow = time.perf_counter() - started > _SLOW_READ_SECONDS
            self._slow_reads_in_a_row = self._slow_reads_in_a_row + 1 if is_slow else 0
        return files

    def _make_all(self, batch: list[Sample], first: int, reads: list[_Read]) -> list[Encoded]:
        """Step by step: pixels would drive the code of the other steps out of the CPU's cache."""
        spec, started = self.spec, time.thread_time()

        def step(function: Callable[[Sample, int, Any], Any], items: list[Any]) -> list[Any]:
            results = list(items)
            for place, sample in enumerate(batch):
                try:
                    if type(items[place]) is not Reject:
                        results[place] = function(sample, first + place, items[place])
                except (RejectedError, MemoryError) as error:
                    results[place] = _as_reject(error, sample)
            return results

        files = step(lambda sample, number, read: read(), reads)
        converted = with_metrics(step(functools.partial(convert_file, spec=spec), files))
        built = step(functools.partial(build_records, spec=spec), converted)
        seconds = (time.thread_time() - started) / len(batch)
        return [_encoded(*each, seconds) for each in zip(batch, files, built, strict=True)]


def _encoded(sample: Sample, read: Fetched | Reject, built: Any, seconds: float) -> Encoded:
    frames: Sequence[bytes] = ()
    row: dict[str, Any]
    if isinstance(built, Reject):
        status = DROPPED if built.reason == user_transform.DROPPED_BY_IT else REJECTED
        row = {"status": status, "reason": built.reason, "detail": built.detail}
    else:
        frames, row = built
        row["spans"] = own_spans(frames)
    row["cpu_seconds"] = seconds
    if isinstance(read, Reject):
        return Encoded(row)
    row["sha256"] = read.sha256
    if sample.class_mask:
        row["mask_digest"] = mask_digest(sample, read.class_mask)
    if read.stored and frames == read.frames:
        return Encoded(row | {"spans": read.stored.row["spans"]})
    return Encoded(row, frames)


def _as_reject(error: RejectedError | MemoryError, sample: Sample) -> Reject:
    if isinstance(error, MemoryError):
        raise DataError(
            f"Out of memory on {sample.uri}.\nLower --max_pixels to reject it, or --workers."
        ) from None
    # An id is absolute only outside the input, where a file may be anybody's secret.
    is_private = error.reason == "not_an_image" and is_absolute(sample.id)
    return Reject(sample.id, error.reason, "it is no image" if is_private else error.detail)


def _batches(samples: list[Sample], number: int) -> Iterator[_Batch]:
    """Small files go to a decoding thread several at a time, large ones alone."""
    start = size = 0
    for end, sample in enumerate(samples):
        if end > start and (end - start == _BATCH_IMAGES or size + sample.size > _BATCH_BYTES):
            yield _Batch(samples[start:end], number + start, size)
            start, size = end, 0
        size += sample.size
    if samples:
        yield _Batch(samples[start:], number + start, size)
