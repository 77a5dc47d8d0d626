"""The iterators that hand batches to a training loop, as numpy arrays or on its devices."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np

from beam_pipeline.errors import ShardwrightError, UsageError
from beam_pipeline.reading.assembly import Assembler, Batch, empty_batch
from beam_pipeline.reading.devices import JaxTransfer, TorchTransfer, Transfer
from beam_pipeline.reading.feed import Chunk, Feed, ReadRange
from beam_pipeline.reading.rows import RowMaker
from beam_pipeline.reading.stored import StoredSet

# This many batches wait on the devices, besides the one that is in use.
_BATCHES_ON_DEVICES = 2
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.25

_Item = TypeVar("_Item")
# A batch's numeric fields on the devices, and its text fields.
_Sent = tuple[dict[str, Any], Batch]


class ErrorKeepingIterator(Iterator[_Item]):
    """An iterator that, once it has raised an error, raises it again on every further call.

    A generator would end instead, and a loop that caught the error would take that for the end
    of the data.
    """

    def __init__(self, items: Iterator[_Item]) -> None:
        self._items = items
        self._error: Exception | None = None

    def __next__(self) -> _Item:
        if self._error:
            raise self._error
        try:
            return next(self._items)
        except StopIteration:
            raise
        except Exception as error:
            self._error = error
            raise
        except BaseException:
            self._error = ShardwrightError(
                "This iterator was interrupted, and cannot go on.\n"
                "Make a new one. For batches, pass the old one's step as start_step."
            )
            raise


class _Prefetcher:
    """Takes batches from a generator on a thread, and keeps each until the consumer has it.

    The consumer only ever waits, so Ctrl-C cannot leave the generator in a broken state.
    """

    def __init__(self, batches: Iterator[Batch], assembler: Assembler, step: int) -> None:
        self.step = step
        self._batches: Iterator[Batch] = ErrorKeepingIterator(batches)
        self._assembler = assembler
        self._thread = ThreadPoolExecutor(1, "batches")
        # The batches from `step` on, by their steps. None stands for the end of the data.
        self._futures: dict[int, Future[Batch | None]] = {}
        self._is_closed = False
        # The process in which the work has started.
        self._process_id: int | None = None

    def future(self, step: int) -> Future[Batch | None]:
        """Returns a coming batch. Steps must be asked for in order, and may be asked for again."""
        self._check_usable()
        if step not in self._futures:
            self._process_id = os.getpid()
            self._futures[step] = self._thread.submit(next, self._batches, None)
        return self._futures[step]

    def wait_for(self, future: Future[_Item | None]) -> _Item:
        """Returns the result of a future for the current step, and moves on to the next step."""
        # A signal that reaches another thread does not end a wait, and its handler runs after it.
        while not future.done():
            with contextlib.suppress(TimeoutError, CancelledError):
                future.exception(_SECONDS_BETWEEN_SIGNAL_CHECKS)
        self._check_usable()
        error = future.exception()
        if error and not isinstance(error, Exception):
            # A transform's KeyboardInterrupt is raised once. The generator has an error for later.
            self._futures.clear()
        result = future.result()
        if result is None:
            raise StopIteration
        self.step += 1
        self._futures.pop(self.step - 1, None)
        return result

    def _check_usable(self) -> None:
        if self._is_closed:
            raise UsageError(
                "These batches have been closed.\n"
                "Make new ones, and pass the old ones' step as start_step."
            )
        if self._process_id not in (None, os.getpid()):
            raise UsageError(
                "These batches were started in another process, before a fork.\n"
                "Call `batches` in the process that uses them."
            )

    def close(self, wait: bool) -> None:
        """Ends the work. With `wait`, the worker processes are gone when it returns."""
        if self._process_id not in (None, os.getpid()):
            return
        self._is_closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._assembler.stop(wait)
        self._futures = {}
        # Dropping the generator closes it: now, or as soon as the thread has left it.
        self._batches = iter(())


class Batches(Iterator[Batch]):
    """An iterator over batches that counts its steps, which `Records.batches` returns.

    Each batch is a dict from a field's name to a numpy array with one row for each image. You may
    keep a batch, or any view of it, for as long as you like. Once the iterator has raised an error,
    every further call raises an error too. To carry on after a repair, make new batches with
    `start_step=batches.step`.

    Its threads and worker processes start with the first batch. They end with the data, or when
    the iterator is closed or dropped. A `with` block closes it.

    Attributes:
        step: The number of the next batch that you will get. Save it with a checkpoint, and pass it
            as `start_step` to resume.
        steps_per_epoch: The number of batches in an epoch, which is the same on every host.
        count: The number of images in an epoch, on all hosts together.
        workers: The number of worker processes, or 0 if threads decode.

    Example:
        >>> from beam_pipeline import open_dataset
        >>> records = open_dataset("records", "train")
        >>> batches = records.batches(5)
        >>> batches.count, batches.steps_per_epoch
        (12, 3)
        >>> first = next(batches)
        >>> batches.step
        1
        >>> resumed = records.batches(5, start_step=batches.step)
        >>> next(resumed)["id"].tolist() == next(batches)["id"].tolist()
        True
    """

    steps_per_epoch: int
    count: int

    def __init__(
        self,
        feed: Feed,
        chunks: Iterator[Chunk],
        assembler: Assembler,
        batches: Iterator[Batch],
        unpadded: tuple[str, ...],
    ) -> None:
        self.steps_per_epoch = feed.steps
        self.count = feed.count
        self._feed = feed
        self._unpadded = unpadded
        # The reading threads end when the last reference to the chunks is gone.
        self._chunks = weakref.proxy(chunks)
        self._assembler = assembler
        self._prefetcher = _Prefetcher(batches, assembler, feed.start_step)
        weakref.finalize(self, self._prefetcher.close, wait=False)

    @property
    def step(self) -> int:
        """Returns the number of the next batch that you will get, however many are prefetched."""
        return self._prefetcher.step

    @property
    def workers(self) -> int:
        """Returns the number of worker processes, or 0 if threads decode."""
        return self._assembler.workers

    def __next__(self) -> Batch:
        """Returns the next batch, and adds 1 to `step`."""
        future = self._prefetcher.future(self.step)
        self._prefetcher.future(self.step + 1)
        return self._prefetcher.wait_for(future)

    def to_jax(self, sharding: Any = None) -> "DeviceBatches":
        """Returns the remaining batches as global JAX arrays, which reach the devices in advance.

        Each array has the rows of all hosts. With several processes, pass
        `host=jax.process_index()` and `hosts=jax.process_count()` to `Records.batches`.

        Args:
            sharding: A `jax.sharding.Sharding` for all fields. A field with fewer axes than its
                `PartitionSpec` takes the leading ones. None divides the rows among all devices, on
                a mesh with the one axis "batch".

        Returns:
            An iterator over dicts of `jax.Array`. Text fields are in its `text` attribute instead.

        Raises:
            ShardwrightError: The devices cannot share a batch equally, `host` and `hosts` do not
                fit the sharding, or the objects are not padded.

        Example:
            >>> from beam_pipeline import open_dataset
            >>> batches = open_dataset("records", "train").batches(8)
            >>> batch = next(batches.to_jax())
            >>> sorted(batch), batch["image"].shape, batches.step
            (['image', 'label'], (8, 32, 32, 3), 1)
        """
        if self._unpadded:
            raise UsageError(
                "JAX needs the same shape for every image, and these objects are not padded.\n"
                "Leave out pad_objects=False."
            )
        return DeviceBatches(self, JaxTransfer(self._feed, sharding))

    def to_torch(self, device: Any = "cpu") -> "DeviceBatches":
        """Returns the remaining batches as PyTorch tensors, which reach the device in advance.

        Shapes stay as they are, so an image is uint8 [height, width, channels]. int32 becomes
        int64, which PyTorch's losses need. With `pad_objects=False`, each field of the objects is
        a list with a tensor for each image.

        Args:
            device: A `torch.device`, or a name such as "cuda".

        Returns:
            An iterator over dicts of tensors. Text fields are in its `text` attribute instead.

        Raises:
            RuntimeError: PyTorch has no such device. A build without CUDA raises `AssertionError`.

        Example:
            >>> from beam_pipeline import open_dataset
            >>> batches = open_dataset("records", "train").batches(8)
            >>> next(batches.to_torch("cpu"))["image"].shape  # doctest: +SKIP
            torch.Size([8, 32, 32, 3])
        """
        return DeviceBatches(self, TorchTransfer(device))

    def close(self) -> None:
        """Ends the worker processes and the threads. Batches that you have kept stay valid.

        Example:
            >>> from beam_pipeline import open_dataset
            >>> batches = open_dataset("records", "train").batches(4)
            >>> batch = next(batches)
            >>> batches.close()
            >>> batch["label"].shape, batches.step
            ((4,), 1)
        """
        self._prefetcher.close(wait=True)

    def __enter__(self) -> Self:
        """Returns these batches, which the end of the block closes."""
        return self

    def __exit__(self, *_: object) -> None:
        """Closes these batches."""
        self.close()


class DeviceBatches(Iterator[dict[str, Any]]):
    """An iterator over batches on devices, which `Batches.to_jax` and `Batches.to_torch` return.

    It shares its position with those `Batches`. Dropping it loses none of the prefetched batches.

    Attributes:
        text: The text fields of the latest batch, such as `id`, as numpy arrays of this host's
            rows.
    """

    text: Batch

    def __init__(self, batches: Batches, transfer: Transfer) -> None:
        self.text = {}
        self._batches = batches
        self._transfer = transfer
        self._thread = ThreadPoolExecutor(1, "to_device")
        self._futures: dict[int, Future[_Sent | None]] = {}

    @property
    def step(self) -> int:
        """Returns the number of the next batch that you will get."""
        return self._batches.step

    def __next__(self) -> dict[str, Any]:
        """Returns the numeric fields of the next batch, and adds 1 to `step`."""
        prefetcher = self._batches._prefetcher
        step = prefetcher.step
        futures = {}
        for coming in range(step, step + 1 + _BATCHES_ON_DEVICES):
            on_host = prefetcher.future(coming)
            if coming not in self._futures:
                self._futures[coming] = self._thread.submit(
                    _send, self._transfer, on_host, self._batches._unpadded
                )
            futures[coming] = self._futures[coming]
        self._futures = futures
        arrays, self.text = prefetcher.wait_for(futures[step])
        del futures[step]
        self._transfer.hand_over(arrays)
        return arrays

    def close(self) -> None:
        """Closes the batches, and frees those that wait on the devices."""
        self._batches.close()
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._futures = {}


def _send(
    transfer: Transfer, on_host: Future[Batch | None], unpadded: tuple[str, ...]
) -> _Sent | None:
    batch = on_host.result()
    if batch is None:
        return None
    text = {}
    numeric = {}
    for name, values in batch.items():
        if values.dtype.kind in "OSU" and name not in unpadded:
            text[name] = values
        else:
            numeric[name] = values
    return transfer.send(numeric), text


def open_batches(
    feed: Feed,
    rows: RowMaker,
    *,
    repetition: int = 0,
    pad: bool = True,
    threads: int | None = None,
    workers: int | None = None,
    read: ReadRange = StoredSet.read,
) -> Batches:
    """Returns a feed's batches, from its `start_step` on.

    Each `repetition` number has another shuffled order. `pad` fills up the end of an evaluation,
    and adds the field `valid`.
    """
    rows.check_feed(feed)
    assembler = Assembler(feed, rows, threads, workers)
    chunks = feed.open_chunks(repetition, read)
    batches: Iterator[Batch] = assembler.assemble(chunks)
    if pad and not feed.training:
        batches = _padded(batches, feed, rows)
    return Batches(feed, chunks, assembler, batches, rows.unpadded)


def stages_of(batches: Batches) -> tuple[Iterator[Chunk], Assembler]:
    """Returns the two stages of unused batches, so that each can be timed alone."""
    return batches._chunks, batches._assembler


def _padded(batches: Iterator[Batch], feed: Feed, rows: RowMaker) -> Iterator[Batch]:
    """Yields a full batch for each step of an evaluation, with `valid` false for blank rows."""
    fillers = feed.source.vocabulary.fillers
    for _ in range(feed.start_step, feed.steps):
        batch = next(batches, None) or empty_batch(rows.layout(feed.any_row()), 0)
        count = len(next(iter(batch.values())))
        if count < feed.batch_size:
            for name, values in batch.items():
                filler = "" if values.dtype == object else fillers.get(name, 0)
                blank = np.full((feed.batch_size - count, *values.shape[1:]), filler, values.dtype)
                if name in rows.unpadded:
                    blank.fill(rows.no_objects(name))
                batch[name] = np.concatenate([values, blank])
        yield batch | {"valid": np.arange(feed.batch_size) < count}
