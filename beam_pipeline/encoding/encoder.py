"""Runs the loop that reads, converts and serializes samples, reading ahead of the decoders."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.dataset.manifest import DROPPED, REJECTED
from beam_pipeline.encoding import user_transform
from beam_pipeline.encoding.fetch import Fetched, StoredRecords, fetch, mask_digest
from beam_pipeline.encoding.parts import spans_in_part
from beam_pipeline.encoding.pixels import convert_file, with_measures
from beam_pipeline.encoding.records import build_records
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Reject, RejectedError, Sample
from beam_pipeline.sources.listing.paths import is_absolute
from beam_pipeline.threads import look_ahead

# Enough requests in flight to hide 30 ms of latency from a core that takes 2 ms an image.
_READERS_PER_CORE = 16
_MAX_READERS = 64
# Reading runs ahead of decoding by at most this many batches, and about this many bytes.
_READ_AHEAD_BATCHES_PER_CORE = 4
_READ_AHEAD_BYTES = 32 * 2**20
# A decoding thread takes at most this many images, or bytes of files, at a time. With only 16
# thumbnails, the fixed cost of a batch would be a tenth of its work.
_BATCH_IMAGES = 64
_BATCH_BYTES = 2 * 2**20
# A network mount, such as gcsfuse, looks local but needs read-ahead as a bucket does. It is
# recognised by a series of slow reads.
_SLOW_READ_SECONDS = 0.002
_SLOW_READS_IN_A_ROW = 8

# A function that returns one sample's files, by reading them or by waiting for a reader thread.
_Read = Callable[[], Fetched | Reject]


class Encoded(NamedTuple):
    """The result of encoding one sample, whether it was written, rejected or dropped."""

    # The manifest columns that encoding fills in.
    row: dict[str, Any]
    # The new serialized records, one for each size. Empty if the sample is not written, or if its
    # `spans` point at existing records.
    records: Sequence[bytes] = ()


class _Batch(NamedTuple):
    samples: list[Sample]
    first_number: int
    source_bytes: int


class Encoder:
    """A set of reading and decoding threads that turns samples into records.

    Any number of threads may call `encode` at once. They share `cores` decoding threads.
    """

    def __init__(self, spec: EncodeSpec, cores: int) -> None:
        self.spec = spec
        self._cores = cores
        self._slow_reads_in_a_row = 0
        self._readers = ThreadPoolExecutor(min(_MAX_READERS, _READERS_PER_CORE * cores), "read")
        self._decoders = ThreadPoolExecutor(cores, "decode")

    def close(self) -> None:
        """Cancels all queued work and lets the threads end, without waiting for them."""
        for pool in (self._readers, self._decoders):
            pool.shutdown(wait=False, cancel_futures=True)

    def encode(
        self,
        samples: list[Sample],
        first_number: int = 1,
        stored: Mapping[str, StoredRecords] | None = None,
    ) -> Iterator[Encoded]:
        """Yields the result for each sample, in order.

        `first_number` is the first sample's position in the data set. `stored` has, by sample id,
        existing records whose images are to be kept. A bad image gives a rejected row, but a failed
        read or a lack of memory raises an error.
        """

        def start(batch: _Batch) -> Future[list[Encoded]]:
            """Starts to read and encode a batch, and returns the future of its results."""
            reads = [
                self._start_reading(sample, (stored or {}).get(sample.id))
                for sample in batch.samples
            ]
            return self._decoders.submit(
                self._encode_batch, batch.samples, batch.first_number, reads
            )

        def are_too_large(batches: Sequence[_Batch]) -> bool:
            # Each core may have one batch, however large it is.
            if len(batches) <= self._cores:
                return False
            return sum(batch.source_bytes for batch in batches) > _READ_AHEAD_BYTES

        max_batches = _READ_AHEAD_BATCHES_PER_CORE * self._cores
        batches = _make_batches(samples, first_number)
        for future in look_ahead(start, batches, max_batches, are_too_large):
            yield from future.result()

    def _start_reading(self, sample: Sample, stored: StoredRecords | None) -> _Read:
        """Returns a function that gives the sample's files.

        On slow storage, a reader thread starts now. A fast disk is read later by the decoding
        thread itself, because a hand-over between threads would cost more than the read.
        """
        read = functools.partial(fetch, sample, self.spec.fetching, stored)
        is_remote = storage.is_remote(stored.spans[0].path if stored else sample.uri)
        if not is_remote and sample.class_mask:
            is_remote = storage.is_remote(sample.class_mask.uri)
        if is_remote or self._slow_reads_in_a_row >= _SLOW_READS_IN_A_ROW:
            return self._readers.submit(read).result
        return functools.partial(self._timed_read, read)

    def _timed_read(self, read: _Read) -> Fetched | Reject:
        """Returns the result of `read`, and counts the slow reads in a row.

        Once the disk counts as slow, it stays so.
        """
        started = time.perf_counter()
        files = read()
        if self._slow_reads_in_a_row < _SLOW_READS_IN_A_ROW:
            if time.perf_counter() - started > _SLOW_READ_SECONDS:
                self._slow_reads_in_a_row += 1
            else:
                self._slow_reads_in_a_row = 0
        return files

    def _encode_batch(
        self, samples: list[Sample], first_number: int, reads: list[_Read]
    ) -> list[Encoded]:
        """Reads, converts and serializes a batch, and returns the result for each sample.

        It takes the whole batch through one step before it starts the next. That is faster than one
        image at a time, whose pixels would push the code of the other steps out of the CPU's cache.
        """
        started = time.thread_time()

        def run_step(step: Callable[[Sample, int, Any], Any], inputs: list[Any]) -> list[Any]:
            """Returns the result of `step`, or a `Reject`, for each sample's input.

            A sample that was rejected stays so.
            """
            results = list(inputs)
            for index, sample in enumerate(samples):
                try:
                    if type(inputs[index]) is not Reject:
                        results[index] = step(sample, first_number + index, inputs[index])
                except (RejectedError, MemoryError) as error:
                    results[index] = _as_reject(error, sample)
            return results

        fetched = run_step(lambda sample, number, read: read(), reads)
        converted = with_measures(
            run_step(functools.partial(convert_file, spec=self.spec), fetched)
        )
        built = run_step(functools.partial(build_records, spec=self.spec), converted)
        seconds_per_image = (time.thread_time() - started) / len(samples)
        return [
            _make_result(sample, files, records_and_row, seconds_per_image)
            for sample, files, records_and_row in zip(samples, fetched, built, strict=True)
        ]


def _make_result(
    sample: Sample,
    files: Fetched | Reject,
    built: tuple[list[bytes], dict[str, Any]] | Reject,
    cpu_seconds: float,
) -> Encoded:
    """Returns a sample's manifest columns and new records, whether or not it was rejected.

    If the built records equal the stored ones, the result only points at those.
    """
    records: Sequence[bytes] = ()
    row: dict[str, Any]
    if isinstance(built, Reject):
        status = DROPPED if built.reason == user_transform.DROPPED_BY_TRANSFORM else REJECTED
        row = {"status": status, "reason": built.reason, "detail": built.detail}
    else:
        records, row = built
        row["spans"] = spans_in_part(records)
    row["cpu_seconds"] = cpu_seconds
    if isinstance(files, Reject):
        return Encoded(row)
    row["sha256"] = files.sha256
    if sample.class_mask:
        row["mask_digest"] = mask_digest(sample, files.class_mask)
    if files.stored and records == files.serialized_records:
        return Encoded(row | {"spans": files.stored.row["spans"]})
    return Encoded(row, records)


def _as_reject(error: RejectedError | MemoryError, sample: Sample) -> Reject:
    """Returns the reject for a RejectedError. For a MemoryError, it raises DataError instead."""
    if isinstance(error, MemoryError):
        raise DataError(
            f"Out of memory on {sample.uri}.\nLower --max_pixels to reject it, or lower --workers."
        ) from None
    # The usual detail quotes the file's first bytes. An id is absolute only for a file outside the
    # input, which may be anybody's secret.
    if error.reason == "not_an_image" and is_absolute(sample.id):
        return Reject(sample.id, error.reason, "it is no image")
    return Reject(sample.id, error.reason, error.detail)


def _make_batches(samples: list[Sample], first_number: int) -> Iterator[_Batch]:
    """Yields the samples in batches for a decoding thread. A large file is a batch of its own."""
    start = 0
    batch_bytes = 0
    for index, sample in enumerate(samples):
        is_full = index - start == _BATCH_IMAGES or batch_bytes + sample.size > _BATCH_BYTES
        if is_full and index > start:
            yield _Batch(samples[start:index], first_number + start, batch_bytes)
            start = index
            batch_bytes = 0
        batch_bytes += sample.size
    if samples:
        yield _Batch(samples[start:], first_number + start, batch_bytes)
