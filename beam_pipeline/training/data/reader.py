"""Gives the trainer and `load` the numpy batches of a data set's splits, without TensorFlow."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from beam_pipeline.reading.batches import Batches, open_batches
from beam_pipeline.reading.examples import Preparation
from beam_pipeline.reading.feed import Feed
from beam_pipeline.reading.rows import Layout, RowMaker
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.training.data import files


@dataclasses.dataclass(frozen=True)
class Reader:
    """One host's batches of some splits, which can be read any number of times."""

    feed: Feed
    preparation: Preparation
    # Whether the end of an evaluation is filled up with rows that are not `valid`.
    pad: bool = True
    workers: int | None = None
    # A user's function of one example in numpy.
    transform: Callable[..., Any] | None = None
    # Whether TensorFlow's own operations read the records, in an order that cannot be resumed.
    in_graph: bool = False
    # The iterators to close, which copies of this reader share.
    _opened: weakref.WeakSet[Batches] = dataclasses.field(default_factory=weakref.WeakSet)

    @property
    def count(self) -> int:
        """Returns the number of images in an epoch, on all hosts together."""
        return self.feed.count

    @property
    def is_padded(self) -> bool:
        """Returns whether blank rows fill up the last batch. The field `valid` then marks them."""
        return self.pad and not self.feed.training

    def with_feed(self, **changes: Any) -> Self:
        """Returns a copy whose feed has other values, such as another `start_step`."""
        return dataclasses.replace(self, feed=dataclasses.replace(self.feed, **changes))

    def row_maker(self) -> RowMaker:
        """Returns the object that turns this reader's records into rows."""
        return RowMaker(self.preparation, self.transform)

    def layout(self) -> Layout:
        """Returns the shape of one row and the dtype of each field."""
        first_row = self.feed.any_row() if self.transform else None
        return self.row_maker().layout(first_row)

    def open(self, repetition: int = 0) -> Batches:
        """Returns a new iterator that reads with numpy. Each `repetition` has another order."""
        batches = open_batches(
            self.feed, self.row_maker(), repetition=repetition, pad=self.pad, workers=self.workers
        )
        self._opened.add(batches)
        return batches

    def close(self) -> None:
        """Stops the threads and processes of all iterators that are still open."""
        for batches in list(self._opened):
            batches.close()

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        """Yields the batches that numpy reads, from the feed's `start_step` on."""
        with self.open() as batches:
            yield from batches


def open_reader(
    folder: str,
    split: str | Sequence[str],
    batch_size: int,
    image_size: tuple[int, int] | None = None,
    *,
    fields: Sequence[str],
    where: str | None = None,
    channels: int | None = None,
    fit: str | None = None,
    crop_fraction: float = 1.0,
    training: bool = False,
    augment: Any = (),
    labelled_only: bool = False,
    seed: int = 0,
    host: int = 0,
    hosts: int = 1,
    pad: bool = True,
    workers: int | None = None,
) -> Reader:
    """Returns a reader for a command. By default it gives the padded batches of an evaluation.

    `labelled_only` leaves out the images that have no label, or no target. The other arguments are
    `load`'s.
    """
    source = RecordSource(folder, split, image_size, files.files_for, where)
    names = source.choose_fields(fields)
    preparation = Preparation(source, names, channels, fit, augment, crop_fraction)
    preparation.check_one_shape()
    feed = Feed(
        source=preparation.source,
        batch_size=batch_size,
        training=training,
        seed=seed,
        host=host,
        hosts=hosts,
        start_step=0,
        balance=False,
        labelled_only=labelled_only,
    )
    return Reader(feed, preparation, pad, workers)
