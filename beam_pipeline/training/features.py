"""`shardwright features`: a backbone's output for every record, as a data set of its own."""

import functools
import hashlib
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import keras
import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.features import FeaturesOptions
from beam_pipeline.dataset import published
from beam_pipeline.dataset.commits import Commit
from beam_pipeline.dataset.layout import ShardLayout
from beam_pipeline.dataset.stats import FeatureMap, Stats
from beam_pipeline.encoding.parts import Part, PartsFolder
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.stored import StoredSet, fixed_size, stored_size
from beam_pipeline.sample import hashing
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training import feature_set, tpu_paths
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.feature_set import ParsedRecord
from beam_pipeline.training.models.backbones import Backbone, load_backbone, pooled
from beam_pipeline.writing import commit, shards, staging
from beam_pipeline.writing.publish import publish_dataset
from beam_pipeline.writing.shards import Sharding
from beam_pipeline.writing.transaction import Transaction

_log = logging.getLogger(__name__)
_Batch = tuple[list[ParsedRecord], np.ndarray]

# The most work that an interruption loses.
_PART_BYTES, _PART_RECORDS = 128_000_000, 2048


def extract(
    options: FeaturesOptions, announce: Callable[[FeatureMap, int], None], progress: ProgressCounter
) -> Stats:
    """`announce` is told the kind of features and the number of records, before the work."""
    with published.one_version(options.data):
        publish = _stage(options, announce, progress)
    return publish()


def _stage(
    options: FeaturesOptions, announce: Callable[[FeatureMap, int], None], progress: ProgressCounter
) -> Callable[[], Stats]:
    source = _read_source(options)
    size = _input_size(options, source)
    stored = stored_size(source, size)
    sources = StoredSet(options.data, list(source.splits), size).shards
    layout = ShardLayout("standard", (stored,))
    sharding = Sharding(layout, options.num_shards, options.shard_size, options.hosts)
    with connect(options) as devices:
        keras.utils.set_random_seed(0)
        backbone = load_backbone(options, size)
        model = _extractor(backbone, size, options.pooling)
        shape = list(model.output_shape[1:])
        described = FeatureMap(backbone=options.backbone, shape=shape, dtype=options.dtype)
        settings = _settings(options, backbone, size, source)
        content = hashing.digest([shard.crc32c for shard in sources], settings)
        transaction = _begin(options, content)
        if transaction.state != "to_do":
            _log.info("%s is up to date.", options.output)
            return functools.partial(published.read_stats, options.output)
        announce(described, source.counts.written)
        _log.info("Compiling the backbone.")
        batch_size, infer = options.batch_size * devices.replicas, devices.compiled(model)
        work = _Work(options.data, source, described, size, batch_size, infer, progress)
        staged: list[Any] = list(feature_set.staged_lists(options.data, transaction))
        with transaction.watching_for_conflict():
            parts = {s: list(work.parts(s, transaction.parts, content)) for s in source.splits}
            plans = {s: list(shards.plan_shards(s, parts[s], sharding)) for s in parts}
            # One at a time: each copy from a bucket holds tens of megabytes.
            for plan in chain.from_iterable(plans.values()):
                staged += staging.stage_shard(transaction, plan)
            staged += feature_set.staged_manifest(options.data, source, parts, plans, transaction)
    describe = functools.partial(feature_set.feature_stats, source, stored, described, settings)
    return functools.partial(publish_dataset, transaction, staged, describe)


def _begin(options: FeaturesOptions, content: str) -> Transaction:
    fingerprint = hashing.digest(content, options.num_shards, options.shard_size, options.hosts)

    def difference(last: Commit, _: Stats | None) -> str | None:
        return None if last.fingerprint == fingerprint else "made from other images or options"

    return commit.begin(options.output, fingerprint, difference, options.overwrite)


def _read_source(options: FeaturesOptions) -> Stats:
    if storage.real_path(options.data) == storage.real_path(options.output):
        raise UsageError("--output is the same folder as --data.\nChoose another --output.")
    tpu_paths.check_reachable(options, options.data)
    source = published.read_stats(options.data)
    if source.feature_map:
        raise DataError(
            f"{options.data} already holds features, and no images.\n"
            "Pass the data set that they were made from."
        )
    return source


def _input_size(options: FeaturesOptions, source: Stats) -> Size:
    if size := options.image_size or fixed_size(source, stored_size(source, None)):
        return size
    side = 299 if re.search("inception|xception", options.backbone, re.IGNORECASE) else 224
    _log.info("The images differ in size, so they are read at %dx%d.", side, side)
    return Size(side, side)


def _extractor(backbone: Backbone, size: Size, pooling: str) -> keras.Model:
    images = keras.Input((size.height, size.width, 3), dtype="uint8")
    features = backbone(images)
    if not isinstance(features, keras.KerasTensor) or None in features.shape[1:]:
        raise UsageError(
            f"--backbone {backbone.name} does not give one array of a fixed shape.\n"
            "Name another, or pass a .keras model that ends in the layer you want."
        )
    return keras.Model(images, pooled(features) if pooling == "avg" else features)


def _settings(
    options: FeaturesOptions, backbone: Backbone, size: Size, source: Stats
) -> dict[str, Any]:
    """All that the numbers depend on, beside the images."""
    weights = hashlib.sha256()
    for variable in backbone.model.weights:
        weights.update(variable.numpy().tobytes())
    return options.model_dump(include={"backbone", "pooling", "dtype"}) | {
        **({"rescaled": True} if backbone.is_rescaled else {}),
        "weights_sha256": weights.hexdigest(),
        "pixels": backbone.pixels._asdict(),
        "image_size": str(size),
        "fit": default_fit(source),
        "precision": keras.config.dtype_policy().compute_dtype,
    }


def bytes_each(features: FeatureMap) -> int:
    return math.prod(features.shape) * np.dtype(features.dtype).itemsize


@dataclass(frozen=True)
class _Work:
    """Streams a split through the model into part files, one batch in memory at a time."""

    data: str
    source: Stats
    features: FeatureMap
    size: Size
    batch_size: int
    infer: Callable[[np.ndarray], np.ndarray]
    progress: ProgressCounter

    def parts(self, split: str, folder: PartsFolder, content: str) -> Iterator[Part]:
        batches = self._batches(split)
        most = min(_PART_RECORDS, _PART_BYTES // bytes_each(self.features))
        steps = max(1, most // self.batch_size)
        length = steps * self.batch_size
        for first in range(0, self.source.splits[split].count, length):
            path, own = folder.path_of(content, split, first, length), islice(batches, steps)
            footer, _ = folder.ensure(
                path, 1, functools.partial(feature_set.fill_part, self._items(own))
            )
            for _ in own:  # Those of a part that an earlier run made.
                pass
            yield Part.of(path, (split, first), footer)

    def _batches(self, split: str) -> Iterator[_Batch]:
        """The reader gives the images, exactly as in training, and the shards every other key."""
        shards = self.source.shards_of(split, stored_size(self.source, self.size))
        records = (
            record for shard in shards for record in published.read_records(self.data, shard)
        )
        settings: dict[str, Any] = {"training": False, "fields": ["image"], "channels": 3}
        for batch in load(self.data, split, self.batch_size, self.size, pad=True, **settings):
            count = int(batch["valid"].numpy().sum())
            self.progress.advance(count, self.source.counts.written)
            yield list(islice(records, count)), batch["image"].numpy()

    def _items(self, batches: Iterable[_Batch]) -> Iterator[tuple[ParsedRecord, bytes]]:
        dtype = np.dtype(self.features.dtype).newbyteorder("<")
        for records, images in batches:
            maps = self.infer(images)[: len(records)]
            self._check_fit(maps)
            for record, numbers in zip(records, maps.astype(dtype), strict=True):
                yield record, numbers.tobytes()

    def _check_fit(self, maps: np.ndarray) -> None:
        if not (largest := float(np.abs(maps).max())) <= float(np.finfo(self.features.dtype).max):
            fix = "Pass --dtype float32." if math.isfinite(largest) else "Check its weights."
            raise DataError(
                f"{self.features.backbone} gives a feature of {largest:g}, which "
                f"{self.features.dtype} cannot hold.\n{fix}"
            )
