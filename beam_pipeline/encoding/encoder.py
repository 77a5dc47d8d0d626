"""The one loop that encodes samples, reading ahead of the decoding threads."""

import collections
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from beam_pipeline import storage
from beam_pipeline.dataset.manifest import DROPPED, REJECTED, ManifestRow
from beam_pipeline.encoding import user_transform
from beam_pipeline.encoding.fetch import Fetched, StoredRecords, fetch
from beam_pipeline.encoding.parts import Encoded
from beam_pipeline.encoding.pixels import convert_file, with_looks
from beam_pipeline.encoding.records import build_records
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Reject, RejectedError, Sample
from beam_pipeline.sources.listing.paths import is_absolute

# Enough requests in flight to hide 30 ms of latency from a core that takes 2 ms an image.
_READERS_PER_CORE = 16
_READ_AHEAD_BYTES = 32 * 2**20
_BATCH_IMAGES, _BATCH_BYTES = 16, 2 * 2**20
# A network mount, such as gcsfuse, looks local but needs read-ahead as a bucket does.
_SLOW_READ_SECONDS, _SLOW_READS_IN_A_ROW = 0.002, 8

_Read = Callable[[], Fetched | Reject]


class Encoder:
    """Any number of threads may call `encode` at once. They share `cores` decoding threads."""

    def __init__(self, spec: EncodeSpec, cores: int) -> None:
        self._spec = spec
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
        window: collections.deque[tuple[Future[list[Encoded]], int]] = collections.deque()
        held = 0
        for batch in _batches(samples):
            size = sum(sample.size for sample in batch)
            while self._is_full(len(window), held + size):
                future, its_size = window.popleft()
                held -= its_size
                yield from future.result()
            reads = [self._start_reading(each, (stored or {}).get(each.id)) for each in batch]
            window.append((self._decoders.submit(self._make_all, batch, first_number, reads), size))
            held += size
            first_number += len(batch)
        while window:
            yield from window.popleft()[0].result()

    def _is_full(self, batches: int, size: int) -> bool:
        if batches * _BATCH_IMAGES >= 4 * _READERS_PER_CORE * self._cores:
            return True
        return batches >= self._cores and size > _READ_AHEAD_BYTES

    def _start_reading(self, sample: Sample, stored: StoredRecords | None) -> _Read:
        """A fast disk is read by the decoding thread: a hand-over would cost more than the read."""
        read = functools.partial(fetch, sample, self._spec.fetching, stored)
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
        spec, started = self._spec, time.thread_time()

        def step(function: Callable[[Sample, int, Any], Any], items: list[Any]) -> list[Any]:
            return [
                item if isinstance(item, Reject) else _attempt(function, sample, number, item)
                for (number, sample), item in zip(enumerate(batch, first), items, strict=True)
            ]

        files = step(lambda sample, number, read: read(), reads)
        converted = with_looks(step(functools.partial(convert_file, spec=spec), files))
        built = step(functools.partial(build_records, spec=spec), converted)
        seconds = (time.thread_time() - started) / len(batch)
        return [_encoded(*each, seconds) for each in zip(batch, files, built, strict=True)]


def _encoded(sample: Sample, read: Fetched | Reject, built: Any, seconds: float) -> Encoded:
    sha256, contents = (None, "") if isinstance(read, Reject) else (read.sha256, read.contents)
    if isinstance(built, Reject):
        why = {"reason": built.reason, "detail": built.detail}
        status = DROPPED if built.reason == user_transform.DROPPED_BY_IT else REJECTED
        built = (), ManifestRow.of(sample, status, sha256=sha256, **why)
    elif isinstance(read, Fetched) and read.stored and built[0] == read.frames:
        return Encoded(built[1], (), contents, seconds, read.stored.spans)
    return Encoded(built[1], built[0], contents, seconds)


def _attempt(function: Callable[..., Any], sample: Sample, number: int, item: Any) -> Any:
    try:
        return function(sample, number, item)
    except RejectedError as error:
        # An id is absolute only outside the input, where a file may be anybody's secret.
        is_private = error.reason == "not_an_image" and is_absolute(sample.id)
        return Reject(sample.id, error.reason, "it is no image" if is_private else error.detail)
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
