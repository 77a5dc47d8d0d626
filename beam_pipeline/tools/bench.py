"""Times the reader and each of its stages, and says which stage limits it."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from rich.console import RenderableType
from rich.text import Text

from beam_pipeline import storage
from beam_pipeline.config.augmentations import Augmentations
from beam_pipeline.config.bench import BenchOptions
from beam_pipeline.reading import machine
from beam_pipeline.reading.batches import Batches, stages_of
from beam_pipeline.reading.feed import Chunk
from beam_pipeline.reading.records import Records, open_dataset
from beam_pipeline.tools import tables
from beam_pipeline.tools.text import byte_size, counted

_log = logging.getLogger(__name__)
# Each stage first runs for this share of its time unmeasured, while workers and reads get going.
_WARM_UP_SHARE = 1 / 3
# Decoding is timed on about this many bytes of records, which are held in memory.
_SAMPLE_BYTES = 32 * 2**20
_MOST_IN_THE_SAMPLE = 4096
# A record with more bytes than this for each pixel of a row holds a much larger image.
_LARGE_BYTES_PER_PIXEL = 1.0
# A process that uses this much of a core is close to what the GIL allows.
_BUSY_CORE = 0.9


@dataclass(frozen=True)
class ReaderSpeed:
    """The images a second of the whole reader, and of each stage when it runs alone."""

    images_per_second: float
    # Reading the records, without decoding them.
    storage: float
    # Decoding and resizing records that are in memory.
    decoding: float
    # The same with the augmentations, or None if there are none.
    decoding_and_augmentation: float | None
    record_bytes: int
    # The pixels of one image in a batch, or 0 for a feature set.
    pixels: int
    cores: int
    workers: int
    # The number of threads that decode, or 0 if workers do.
    threads: int
    cores_used_by_main_process: float

    @property
    def limit(self) -> Literal["storage", "decoding", "augmentation"]:
        """Returns the stage that holds the reader back.

        Storage works beside the other two stages, which share the cores.
        """
        on_cores = self.decoding_and_augmentation or self.decoding
        if self.storage < on_cores:
            return "storage"
        decoding_seconds = 1 / self.decoding
        augmentation_seconds = 1 / on_cores - decoding_seconds
        return "augmentation" if augmentation_seconds > decoding_seconds else "decoding"


def measure(options: BenchOptions) -> ReaderSpeed:
    """Runs each stage alone and then the whole reader, each for `options.seconds`."""
    records = open_dataset(
        options.folder,
        options.split,
        options.image_size[0] if options.image_size else None,
        fields=options.fields or None,
        channels=options.channels,
        fit=options.fit,
        crop_fraction=options.crop_fraction,
    )
    # This comes first, so that a wrong option is reported at once.
    whole = _batches(records, options, options.augment)

    _log.info("Timing storage.")
    storage_rate, sample = _time_storage(_batches(records, options, options.augment), options)
    _log.info("Timing decoding.")
    decoding = _time_from_memory(_batches(records, options, Augmentations()), sample, options)
    augmented = None
    if options.augment:
        _log.info("Timing augmentation.")
        augmented = _time_from_memory(_batches(records, options, options.augment), sample, options)
    _log.info("Timing all stages together.")
    with whole:
        image = next(whole).get("image")
        start = time.perf_counter()
        cpu_at_start = time.process_time()
        rate = _images_per_second(whole, options)
        cores_used = (time.process_time() - cpu_at_start) / (time.perf_counter() - start)

    sizes = [len(record) for chunk in sample for record in chunk.records]
    _, assembler = stages_of(whole)
    return ReaderSpeed(
        images_per_second=rate,
        storage=storage_rate,
        decoding=decoding,
        decoding_and_augmentation=augmented,
        record_bytes=sum(sizes) // len(sizes),
        pixels=0 if image is None else image.shape[1] * image.shape[2],
        cores=machine.own_cores(options.hosts),
        workers=whole.workers,
        threads=0 if whole.workers else assembler.threads,
        cores_used_by_main_process=round(cores_used, 2),
    )


def _batches(records: Records, options: BenchOptions, augment: Augmentations) -> Batches:
    return records.batches(
        options.batch_size,
        training=True,
        augment=augment.as_texts(),
        seed=options.seed,
        host=options.host,
        hosts=options.hosts,
        balance=options.balance,
        threads=options.threads,
        workers=options.workers,
        cache=options.cache,
        cache_size=options.cache_size,
    )


def _time_storage(batches: Batches, options: BenchOptions) -> tuple[float, list[Chunk]]:
    """Returns the rate of reading alone, and the first records that it gave."""
    chunks, _ = stages_of(batches)
    sample = []
    sample_bytes = 0
    for chunk in chunks:
        sample.append(chunk)
        sample_bytes += sum(map(len, chunk.records))
        if sample_bytes > _SAMPLE_BYTES or len(sample) * len(chunk) > _MOST_IN_THE_SAMPLE:
            break
        # Slow storage would take long to give a whole sample of a small data set's many epochs.
        if len(sample) >= batches.steps_per_epoch:
            break
    return _images_per_second(chunks, options), sample


def _time_from_memory(batches: Batches, sample: list[Chunk], options: BenchOptions) -> float:
    _, assembler = stages_of(batches)
    with contextlib.closing(assembler.assemble(itertools.cycle(sample))) as from_memory:
        return _images_per_second(from_memory, options)


def _images_per_second(batches: Iterator[Any], options: BenchOptions) -> float:
    """Returns the steady rate of an endless iterator over batches.

    Slow storage delivers in bursts. The warm-up and the timed run both end with a batch that came
    after their deadline, which is the start of a burst, so the run covers whole bursts.
    """
    next(batches)
    _take_for(batches, options.seconds * _WARM_UP_SHARE)
    count, seconds = _take_for(batches, options.seconds)
    return round(count * options.batch_size / seconds, 2)


def _take_for(batches: Iterator[Any], seconds: float) -> tuple[int, float]:
    """Takes batches for at least this long, and returns their number and the time taken."""
    start = time.perf_counter()
    count = 0
    elapsed = 0.0
    while elapsed < seconds:
        next(batches)
        count += 1
        elapsed = time.perf_counter() - start
    return count, elapsed


def advice(speed: ReaderSpeed, options: BenchOptions) -> list[str]:
    """Returns sentences on what would raise the rate, and on what the figures leave out."""
    is_remote = storage.is_remote(options.folder)
    sentences = []
    if speed.limit == "storage":
        sentences += _storage_advice(options, is_remote)
    else:
        sentences.append(_cores_advice(speed))
    if speed.limit == "augmentation":
        sentences.append("Try --augment without each name in turn, to see what each one costs.")
    elif 0 < speed.pixels * _LARGE_BYTES_PER_PIXEL < speed.record_bytes:
        sentences.append(
            f"A record has {byte_size(speed.record_bytes)}, which is a lot for this image size. "
            "A copy as smaller JPEGs is faster to read and to decode: see --image_size and "
            "--image_format of `shardwright convert`."
        )
    if not is_remote:
        sentences.append(
            "Files that the system has cached are read from memory, so storage may be slower for a "
            "data set that does not fit there."
        )
    elif options.cache:
        sentences.append("The rate of storage depends on how much the cache held already.")
    return sentences


def _storage_advice(options: BenchOptions, is_remote: bool) -> list[str]:
    sentences = []
    if options.balance:
        sentences.append(
            "With --balance each record is a read of its own. Class weights need no such reads."
        )
    if not is_remote:
        sentences.append("Copy the data set to a faster disk.")
    elif options.cache:
        sentences.append("Use a bucket in this machine's region, and a cache that holds the split.")
    else:
        sentences.append(
            "Use a bucket in this machine's region, or keep a local copy with --cache DIR."
        )
    return sentences


def _cores_advice(speed: ReaderSpeed) -> str:
    if speed.workers and speed.cores_used_by_main_process > _BUSY_CORE:
        return (
            "The process that reads the records for the workers fills a core, so more workers "
            "would not help. Several processes, each with its own `host`, would."
        )
    in_use = speed.workers or speed.threads
    threads_queue = not speed.workers and speed.cores > machine.MOST_CORES_FOR_THREADS
    if in_use < speed.cores or threads_queue:
        return f"Not all {speed.cores} cores are kept busy. Try --workers {speed.cores}."
    return "All cores are in use, so a machine with more cores would be faster."


def describe(speed: ReaderSpeed, sentences: list[str]) -> list[RenderableType]:
    """Returns the result for a terminal: the rate and its limit, the stages, and the advice."""
    decoders = counted(speed.threads, "thread")
    if speed.workers:
        decoders = counted(speed.workers, "worker")
    headline = (
        f"{speed.images_per_second:,.0f} images a second, with {decoders} on "
        f"{counted(speed.cores, 'core')}. The limit is {speed.limit}."
    )
    grid = tables.table("Stage, by itself", "Images a second")
    throughput = byte_size(speed.storage * speed.record_bytes)
    tables.add_row(grid, f"storage ({throughput} a second)", round(speed.storage))
    tables.add_row(grid, "decoding", round(speed.decoding))
    if speed.decoding_and_augmentation:
        tables.add_row(grid, "decoding and augmentation", round(speed.decoding_and_augmentation))
    return [Text(headline), Text(), grid, Text(), *map(Text, sentences)]
