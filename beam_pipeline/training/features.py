"""Implements `shardwright features`, which stores a backbone's output for every record."""

import contextlib
import functools
import logging
import math
import operator
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.computing.inference import BatchFormat, Inference, SharedModel
from beam_pipeline.computing.stage import Advance, Staging, Work, task_size
from beam_pipeline.config.features import FeaturesOptions
from beam_pipeline.dataset import published
from beam_pipeline.dataset.commits import Commit
from beam_pipeline.dataset.layout import ShardLayout
from beam_pipeline.dataset.slices import parse_slice
from beam_pipeline.dataset.stats import FeatureMap, Stats
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.encoding.parts import reusable_part, write_part
from beam_pipeline.errors import UsageError
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.source import RecordSource, as_array
from beam_pipeline.reading.stored import stored_size
from beam_pipeline.sample import hashing
from beam_pipeline.training import embeddings, feature_set, splits, tpu_paths
from beam_pipeline.training.feature_set import ParsedRecord
from beam_pipeline.writing import commit, shards, staging
from beam_pipeline.writing.publish import publish_dataset
from beam_pipeline.writing.shards import Sharding, ShardPlan
from beam_pipeline.writing.transaction import Transaction

_log = logging.getLogger(__name__)
Announce = Callable[[FeatureMap, int], object]
# The name of the model's output.
OUTPUT = "features"
# The limits of one part file, and so the most work that an interruption loses.
_PART_BYTES = 128_000_000
_PART_RECORDS = 2048


def plan(options: FeaturesOptions, model: SharedModel, announce: Announce) -> "FeatureWork":
    """Loads the backbone, opens the output, and returns the work of writing the feature set.

    Unless the output is up to date, `announce` is called with a description of the features and
    the number of records.
    """
    stats = published.read_stats(options.data)
    size = embeddings.input_size(options, options.data, stats)
    source = RecordSource(options.data, list(stats.splits), size)
    stored = source.sets[0]
    views = _open_views(options, source)
    extractor: Any = model.get(size)
    features = FeatureMap(backbone=options.backbone, shape=extractor.shape, dtype=options.dtype)
    batch_format = BatchFormat(("image",), size, channels=3, fit=default_fit(stats))
    settings = extractor.settings | {"backbone": options.backbone, "fit": batch_format.fit}
    content_digest = hashing.digest([shard.crc32c for shard in stored.shards], settings)
    if options.split or options.where:
        settings |= options.model_dump(mode="json", include={"split", "where"})
        numbers = {split: as_array(view.numbers).tolist() for split, view in views.items()}
        content_digest = hashing.digest(content_digest, numbers)
    transaction = _begin_transaction(options, content_digest)
    if transaction.state == "to_do":
        announce(features, sum(view.count for view in views.values()))
    else:
        _log.info("%s is up to date.", options.output)
    layout = ShardLayout("standard", (stored.size,))
    return FeatureWork(
        transaction=transaction,
        inference=Inference.of(source, batch_format, model, extractor.settings, options.workers),
        stats=stored.stats,
        numbers={split: view.numbers for split, view in views.items()},
        features=features,
        settings=settings,
        content_digest=content_digest,
        sharding=Sharding(layout, options.num_shards, options.shard_size, options.hosts),
    )


def _begin_transaction(options: FeaturesOptions, content_digest: str) -> Transaction:
    """Begins the transaction that writes the feature set, and returns it.

    Its fingerprint covers the content and the sharding, so that an existing output that was made
    from other images or options is recognized.
    """
    fingerprint = hashing.digest(
        content_digest, options.num_shards, options.shard_size, options.hosts
    )

    def difference(last: Commit, _: Stats | None) -> str | None:
        if last.fingerprint == fingerprint:
            return None
        return "made from other images or options"

    return commit.begin(options.output, fingerprint, difference, options.overwrite)


def check_paths(options: FeaturesOptions) -> None:
    """Raises UsageError if `--data` is also `--output`, or is out of the TPU's reach."""
    if storage.real_path(options.data) == storage.real_path(options.output):
        raise UsageError("--output is the same folder as --data.\nChoose another --output.")
    tpu_paths.check_reachable(options, options.data)


def _open_views(options: FeaturesOptions, source: RecordSource) -> dict[str, RecordSource]:
    """Returns the records that `--split` and `--where` choose, for each split that has any."""
    stats = source.sets[0].stats
    names = splits.stored_splits(options.data, stats, options.split or list(stats.splits))
    views = {}
    for split in stats.splits:
        slices = [name for name in names if parse_slice(name).split == split]
        if slices:
            view = RecordSource(options.data, slices, source.size, where=options.where)
            if view.count:
                views[split] = view
    if not views:
        raise splits.empty_view_error(options.data, names, options.where)
    return views


def bytes_per_image(features: FeatureMap) -> int:
    """Returns the number of bytes that the features of one image take."""
    return math.prod(features.shape) * np.dtype(features.dtype).itemsize


@dataclass(frozen=True)
class _Task:
    """Consecutive part files of one split."""

    split: str
    # The places of their records among those that the split gives.
    places: range

    def __len__(self) -> int:
        return len(self.places)


@dataclass(frozen=True)
class FeatureWork(Work):
    """The work of writing a feature set: part files first, and then shards that are cut from them.

    A task's results are a `Part` for each file, and the number of its records with each key.
    """

    inference: Inference
    # The stats of the source.
    stats: Stats
    # The numbers of the records to take, counted within each split.
    numbers: dict[str, np.ndarray | range]
    features: FeatureMap
    settings: dict[str, Any]
    content_digest: str
    sharding: Sharding

    @property
    def _count(self) -> int:
        return sum(map(len, self.numbers.values()))

    @property
    def _is_view(self) -> bool:
        return self._count < self.stats.counts.written

    @property
    def _part_size(self) -> int:
        """Returns the number of records in a part file, which is the same on every runner."""
        fitting = max(1, _PART_BYTES // bytes_per_image(self.features))
        return min(_PART_RECORDS, fitting, task_size(self._count, is_local=False))

    def tasks(self, is_local: bool) -> Iterator[_Task]:
        """Yields tasks that cover all records, unless the output is up to date."""
        if self.transaction.state != "to_do":
            return
        size = task_size(self._count, is_local) // self._part_size * self._part_size
        for split, numbers in self.numbers.items():
            for first in range(0, len(numbers), size):
                yield _Task(split, range(len(numbers))[first : first + size])

    def compute(self, task: _Task, advance: Advance) -> list[Any]:
        """Writes those of a task's part files that no earlier run has finished."""
        folder = self.transaction.parts
        size = self._part_size
        earlier_splits = self.inference.splits[: self.inference.splits.index(task.split)]
        start = sum(self.stats.splits[split].count for split in earlier_splits)
        numbers_by_place = {
            first: start + as_array(self.numbers[task.split][first : first + size])
            for first in task.places[::size]
        }
        paths = {
            first: folder.path_of(self.content_digest, task.split, first, size)
            for first in numbers_by_place
        }
        with self.transaction.watching_for_conflict():
            footers = {
                first: reusable_part(path) if folder.has_parts else None
                for first, path in paths.items()
            }
            missing = [numbers_by_place[first] for first in paths if footers[first] is None]
            all_missing = np.concatenate([np.empty(0, np.int64), *missing])
            advance(len(task) - len(all_missing))
            results: list[Any] = []
            with contextlib.closing(self._with_features(all_missing, advance)) as items:
                for first, numbers in numbers_by_place.items():
                    footer = footers[first]
                    if footer is None:
                        fill = functools.partial(feature_set.fill_part, islice(items, len(numbers)))
                        footer = write_part(paths[first], 1, fill)
                    results.append(Part.of(paths[first], (task.split, first), footer))
            if self._is_view:
                records = self._records(np.concatenate(list(numbers_by_place.values())))
                results.append(Counter(chain.from_iterable(records)))
        return results

    def _records(self, numbers: np.ndarray) -> Iterator[ParsedRecord]:
        for record in self.inference.source().sets[0].records(numbers):
            yield record.features

    def _with_features(
        self, numbers: np.ndarray, advance: Advance
    ) -> Generator[tuple[ParsedRecord, bytes], None, None]:
        """Runs the model, and yields each record with its features as little-endian bytes."""
        dtype = np.dtype(self.features.dtype).newbyteorder("<")
        records = self._records(numbers)
        for outputs in self.inference.outputs(numbers):
            advance(len(outputs[OUTPUT]))
            for values in outputs[OUTPUT].astype(dtype, copy=False):
                yield next(records), values.tobytes()

    def stagings(self, results: list[Any]) -> Iterable[Staging]:
        """Yields the copying of each shard, and then the staging of all other files."""
        if self.transaction.state != "to_do":
            return
        parts: dict[str, list[Part]] = {split: [] for split in self.numbers}
        for part in sorted(
            (item for item in results if isinstance(item, Part)), key=operator.attrgetter("key")
        ):
            parts[part.key[0]].append(part)
        with self.transaction.watching_for_conflict():
            plans = {
                split: list(shards.plan_shards(split, parts[split], self.sharding))
                for split in parts
            }
        for shard_plan in chain.from_iterable(plans.values()):
            yield functools.partial(staging.stage_shard, self.transaction, shard_plan)
        key_counts = sum((item for item in results if isinstance(item, Counter)), Counter[str]())
        yield functools.partial(self._stage_the_rest, parts, plans, key_counts)

    def _stage_the_rest(
        self,
        parts: dict[str, list[Part]],
        plans: dict[str, list[ShardPlan]],
        key_counts: Counter[str],
    ) -> list[Any]:
        """Returns the staged lists and manifest, and the source's stats for the chosen records."""
        folder = self.inference.folder
        stored = self.inference.source().sets[0]
        with self.transaction.watching_for_conflict(), published.one_version(folder):
            stored.check_unchanged()
            views = {}
            for split, numbers in self.numbers.items():
                whole = RecordSource(folder, [split], None)
                views[split] = whole if isinstance(numbers, range) else whole.view(numbers)
            stats = self.stats
            if self._is_view:
                stats = feature_set.narrowed(stats, views, key_counts)
            return [
                stats,
                *feature_set.stage_lists(folder, self.transaction),
                *feature_set.stage_manifest(
                    folder, self.stats, views, parts, plans, self.transaction
                ),
            ]

    def publish(self, staged: list[Any]) -> int:
        """Commits the feature set, unless it is up to date."""
        if self.transaction.state != "to_do":
            return 0
        (source,) = [item for item in staged if isinstance(item, Stats)]
        size_name = stored_size(source, self.inference.format.size)
        describe = functools.partial(
            feature_set.feature_stats, source, size_name, self.features, self.settings
        )
        publish_dataset(self.transaction, staged, describe, base=self.inference.folder)
        return self._count
