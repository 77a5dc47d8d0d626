"""Feeds records to a model that each process loads only once, and decodes ahead of the model."""

import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from beam_pipeline.dataset import published
from beam_pipeline.errors import DataError
from beam_pipeline.reading.assembly import Batch
from beam_pipeline.reading.batches import open_batches
from beam_pipeline.reading.examples import Preparation
from beam_pipeline.reading.feed import Feed
from beam_pipeline.reading.rows import RowMaker
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.sample.geometry import Size


class LoadedModel(Protocol):
    """A backbone or a user's function that is ready for batches."""

    # The most rows that a batch may have.
    batch_size: int
    # All that decides the outputs, apart from the batch.
    settings: dict[str, Any]

    def __call__(self, batch: Batch) -> dict[str, np.ndarray]:
        """Returns arrays with a row for each row of the batch."""


# A function that loads a model for images of a size. It must be picklable.
ModelLoader = Callable[[Size | None], LoadedModel]


@dataclass
class _ProcessState:
    """What the threads of one process share during a run."""

    # Runners such as Prism run several tasks at once, and a model need not be thread-safe.
    lock: threading.Lock = field(default_factory=threading.Lock)
    model: LoadedModel | None = None
    source: RecordSource | None = None
    # The number of records that the model has had.
    records: int = 0


_state_by_run: dict[str, _ProcessState] = {}


class SharedModel:
    """A picklable reference to a model. All copies in one process give the same loaded model."""

    def __init__(self, load: ModelLoader) -> None:
        self._load = load
        self._run = uuid.uuid4().hex

    @property
    def state(self) -> _ProcessState:
        """Returns what this process holds for the run."""
        return _state_by_run.setdefault(self._run, _ProcessState())

    def get(self, size: Size | None) -> LoadedModel:
        """Returns the model, and loads it if this process has not done so yet."""
        state = self.state
        with state.lock:
            if state.model is None:
                state.model = self._load(size)
            return state.model

    def release(self) -> None:
        """Lets go of all that this process holds for the run."""
        _state_by_run.pop(self._run, None)


class BatchFormat(NamedTuple):
    """What a model's batches hold. The fields are arguments of `open_dataset`."""

    fields: tuple[str, ...]
    size: Size | None
    channels: int
    fit: str


@dataclass(frozen=True)
class Inference:
    """A model, and the data set whose records it is given by their numbers."""

    model: SharedModel
    # The model's settings when the run was planned.
    settings: dict[str, Any]
    folder: str
    # The splits through which the record numbers count.
    splits: tuple[str, ...]
    # The `digest` of the `StoredSet` when the run was planned.
    digest: str
    format: BatchFormat
    # The number of processes that decode, as for `Records.batches`.
    workers: int | None

    @classmethod
    def of(
        cls,
        source: RecordSource,
        batch_format: BatchFormat,
        model: SharedModel,
        settings: dict[str, Any],
        workers: int | None,
    ) -> Self:
        """Returns the inference over the whole splits of an opened data set."""
        stored = source.sets[0]
        return cls(
            model=model,
            settings=settings,
            folder=stored.folder,
            splits=tuple(source.splits),
            digest=stored.digest,
            format=batch_format,
            workers=workers,
        )

    def source(self) -> RecordSource:
        """Returns all the records, which each process opens only once.

        Raises DataError if the data set has been replaced since the run was planned.
        """
        state = self.model.state
        with state.lock:
            if state.source is None:
                source = RecordSource(self.folder, self.splits, self.format.size)
                if source.sets[0].digest != self.digest:
                    raise published.replaced_error(self.folder)
                state.source = source
            return state.source

    def outputs(self, numbers: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        """Yields the model's outputs for these records, one batch at a time.

        While the model has one batch, other threads or processes read and decode the next ones.
        """
        if not len(numbers):
            return
        fields, _, channels, fit = self.format
        preparation = Preparation(self.source().view(numbers), fields, channels, fit)
        model = self._checked_model()
        feed = Feed(
            source=preparation.source,
            batch_size=model.batch_size,
            training=False,
            seed=0,
            host=0,
            hosts=1,
            start_step=0,
            balance=False,
        )
        rows = RowMaker(preparation, None)
        state = self.model.state
        with open_batches(feed, rows, pad=False, workers=self.workers) as batches:
            for batch in batches:
                with state.lock:
                    state.records += rows_in(batch)
                    outputs = model(batch)
                yield outputs

    def _checked_model(self) -> LoadedModel:
        """Returns the model, or raises DataError if it is not the one that the run began with."""
        model = self.model.get(self.format.size)
        for name, value in self.settings.items():
            if model.settings[name] != value:
                raise DataError(
                    f"A worker's model has the {name} {model.settings[name]}, and the run began "
                    f"with {value}.\nLeave the weights as they are during a run, and give all "
                    "workers the same kind of device. Then run the same command again."
                )
        return model


def rows_in(arrays: dict[str, np.ndarray]) -> int:
    """Returns the number of rows in a batch, or in a model's outputs for one."""
    return len(next(iter(arrays.values())))
