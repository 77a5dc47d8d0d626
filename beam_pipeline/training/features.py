"""Implements `shardwright features`, which stores a backbone's output for every record."""

import functools
import hashlib
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import keras
import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.features import FeaturesOptions
from beam_pipeline.dataset import published
from beam_pipeline.dataset.commits import Commit
from beam_pipeline.dataset.layout import ShardLayout
from beam_pipeline.dataset.slices import parse_slice
from beam_pipeline.dataset.stats import FeatureMap, Stats
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.encoding.parts import PartsFolder
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.source import RecordSource, as_array
from beam_pipeline.reading.stored import StoredSet, fixed_size, stored_size
from beam_pipeline.sample import hashing
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training import feature_set, splits, tpu_paths
from beam_pipeline.training.data.reader import open_reader
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.feature_set import ParsedRecord
from beam_pipeline.training.models.backbones import Backbone, load_backbone, pooled
from beam_pipeline.writing import commit, shards, staging
from beam_pipeline.writing.publish import publish_dataset
from beam_pipeline.writing.shards import Sharding
from beam_pipeline.writing.transaction import Transaction

_log = logging.getLogger(__name__)
# The parsed records of a batch, and their images. The images may be followed by padding.
_Batch = tuple[list[ParsedRecord], np.ndarray]

# The limits of one part file, and so the most work that an interruption loses.
_PART_BYTES = 128_000_000
_PART_RECORDS = 2048
# The side at which images of differing sizes are read. Inception and Xception expect a larger one.
_DEFAULT_SIDE = 224
_INCEPTION_SIDE = 299


def extract(
    options: FeaturesOptions, announce: Callable[[FeatureMap, int], None], progress: ProgressCounter
) -> Stats:
    """Writes and publishes the feature set, and returns its statistics.

    Before the work starts, `announce` is called with a description of the features and the number
    of records. Nothing is written if the output is up to date.
    """
    with published.one_version(options.data):
        publish = _stage(options, announce, progress)
    return publish()


def _stage(
    options: FeaturesOptions, announce: Callable[[FeatureMap, int], None], progress: ProgressCounter
) -> Callable[[], Stats]:
    """Stages the feature set, and returns a function that publishes it and gives its statistics."""
    source = _read_source(options)
    size = _input_size(options, source)
    size_name = stored_size(source, size)
    source_shards = StoredSet(options.data, list(source.splits), size).shards
    views = _open_views(options, source, size)
    count = sum(view.count for view in views.values())
    layout = ShardLayout("standard", (size_name,))
    sharding = Sharding(layout, options.num_shards, options.shard_size, options.hosts)
    with connect(options) as devices:
        keras.utils.set_random_seed(0)
        backbone = load_backbone(options, size)
        model = _build_extractor(backbone, size, options.pooling)
        shape = list(model.output_shape[1:])
        feature_map = FeatureMap(backbone=options.backbone, shape=shape, dtype=options.dtype)
        settings = _feature_settings(options, backbone, size, source)
        content_digest = hashing.digest([shard.crc32c for shard in source_shards], settings)
        if options.split or options.where:
            settings |= options.model_dump(mode="json", include={"split", "where"})
            numbers = {split: as_array(view.numbers).tolist() for split, view in views.items()}
            content_digest = hashing.digest(content_digest, numbers)
        transaction = _begin_transaction(options, content_digest)
        if transaction.state != "to_do":
            _log.info("%s is up to date.", options.output)
            return functools.partial(published.read_stats, options.output)

        announce(feature_map, count)
        _log.info("Compiling the backbone.")
        writer = _PartWriter(
            data=options.data,
            source=source,
            views=views,
            features=feature_map,
            size=size,
            batch_size=options.batch_size * devices.replicas,
            workers=options.workers,
            infer=devices.compiled(model),
            progress=progress,
        )
        staged = _stage_files(transaction, writer, sharding, content_digest)
    if count < source.counts.written:
        source = feature_set.narrowed(source, views, writer.key_counts)
    describe = functools.partial(
        feature_set.feature_stats, source, size_name, feature_map, settings
    )
    return functools.partial(publish_dataset, transaction, staged, describe)


def _stage_files(
    transaction: Transaction, writer: "_PartWriter", sharding: Sharding, content_digest: str
) -> list[Any]:
    """Computes the features, and returns the staged lists, shards and manifest."""
    staged: list[Any] = list(feature_set.stage_lists(writer.data, transaction))
    with transaction.watching_for_conflict():
        parts = {
            split: list(writer.write_parts(split, transaction.parts, content_digest))
            for split in writer.views
        }
        plans = {split: list(shards.plan_shards(split, parts[split], sharding)) for split in parts}
        # Shards are staged one at a time, because each copy from a bucket holds tens of megabytes.
        for plan in chain.from_iterable(plans.values()):
            staged += staging.stage_shard(transaction, plan)
        staged += feature_set.stage_manifest(
            writer.data, writer.source, writer.views, parts, plans, transaction
        )
    return staged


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


def _read_source(options: FeaturesOptions) -> Stats:
    """Returns the stats of `--data`.

    Raises an error if that folder is also `--output`, is out of the TPU's reach, or already holds
    features.
    """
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


def _open_views(options: FeaturesOptions, source: Stats, size: Size) -> dict[str, RecordSource]:
    """Returns the records that `--split` and `--where` choose, for each split that has any."""
    names = splits.stored_splits(options.data, source, options.split or list(source.splits))
    views = {}
    for split in source.splits:
        slices = [name for name in names if parse_slice(name).split == split]
        if slices:
            view = splits.open_view(options.data, slices, options.where, size)
            if view.count:
                views[split] = view
    if not views:
        raise splits.empty_view_error(options.data, names, options.where)
    return views


def _input_size(options: FeaturesOptions, source: Stats) -> Size:
    """Returns `--image_size`, or else the stored size, or a default if the images' sizes vary."""
    size = options.image_size or fixed_size(source, stored_size(source, None))
    if size:
        return size
    side = _DEFAULT_SIDE
    if re.search("inception|xception", options.backbone, re.IGNORECASE):
        side = _INCEPTION_SIDE
    _log.info("The images differ in size, so they are read at %dx%d.", side, side)
    return Size(side, side)


def _build_extractor(backbone: Backbone, size: Size, pooling: str) -> keras.Model:
    """Returns a model from uint8 images to the backbone's features, pooled if `pooling` is "avg".

    Raises `UsageError` if the backbone does not give one array of a fixed shape.
    """
    images = keras.Input((size.height, size.width, 3), dtype="uint8")
    features = backbone(images)
    if not isinstance(features, keras.KerasTensor) or None in features.shape[1:]:
        raise UsageError(
            f"--backbone {backbone.name} does not give one array of a fixed shape.\n"
            "Name another, or pass a .keras model that ends in the layer you want."
        )
    if pooling == "avg":
        features = pooled(features)
    return keras.Model(images, features)


def _feature_settings(
    options: FeaturesOptions, backbone: Backbone, size: Size, source: Stats
) -> dict[str, Any]:
    """Returns everything that the features' values depend on, apart from the images."""
    weights = hashlib.sha256()
    for variable in backbone.model.weights:
        weights.update(variable.numpy().tobytes())
    settings = options.model_dump(include={"backbone", "pooling", "dtype"})
    if backbone.is_rescaled:
        settings["rescaled"] = True
    return settings | {
        "weights_sha256": weights.hexdigest(),
        "pixels": backbone.pixels._asdict(),
        "image_size": str(size),
        "fit": default_fit(source),
        "precision": keras.config.dtype_policy().compute_dtype,
    }


def bytes_per_image(features: FeatureMap) -> int:
    """Returns the number of bytes that the features of one image take."""
    return math.prod(features.shape) * np.dtype(features.dtype).itemsize


@dataclass(frozen=True)
class _PartWriter:
    """Streams a split through the model into part files, one batch in memory at a time."""

    data: str
    source: Stats
    # The records to take from each split.
    views: dict[str, RecordSource]
    features: FeatureMap
    size: Size
    batch_size: int
    workers: int | None
    infer: Callable[[np.ndarray], np.ndarray]
    progress: ProgressCounter
    # The number of records so far that have each key.
    key_counts: Counter[str] = field(default_factory=Counter)

    def write_parts(self, split: str, folder: PartsFolder, content_digest: str) -> Iterator[Part]:
        """Yields the part files of a split, and writes those that no earlier run finished."""
        batches = self._batches(split)
        max_records = min(_PART_RECORDS, _PART_BYTES // bytes_per_image(self.features))
        batches_per_part = max(1, max_records // self.batch_size)
        records_per_part = batches_per_part * self.batch_size
        for first in range(0, self.views[split].count, records_per_part):
            path = folder.path_of(content_digest, split, first, records_per_part)
            part_batches = islice(batches, batches_per_part)
            fill = functools.partial(
                feature_set.fill_part, self._records_with_features(part_batches)
            )
            footer, _ = folder.ensure(path, 1, fill)
            # If an earlier run wrote the part, its batches are still unread and must be skipped.
            for _ in part_batches:
                pass
            yield Part.of(path, (split, first), footer)

    def _batches(self, split: str) -> Iterator[_Batch]:
        """Yields the records and the images of a split, batch by batch.

        The images are prepared exactly as in training. All other keys are read from the shards.
        """
        view = self.views[split]
        total = sum(each.count for each in self.views.values())
        records = view.sets[0].records(as_array(view.numbers))
        settings: dict[str, Any] = {"fields": ["image"], "channels": 3, "workers": self.workers}
        reader = open_reader(self.data, split, self.batch_size, self.size, **settings)
        if view.is_view:
            reader = reader.with_feed(source=reader.feed.source.view(view.numbers))
        for batch in reader:
            count = int(batch["valid"].sum())
            self.progress.advance(count, total)
            parsed = [record.features for record in islice(records, count)]
            self.key_counts.update(chain.from_iterable(parsed))
            yield parsed, batch["image"]

    def _records_with_features(
        self, batches: Iterable[_Batch]
    ) -> Iterator[tuple[ParsedRecord, bytes]]:
        """Runs the model, and yields each record with its features as little-endian bytes."""
        dtype = np.dtype(self.features.dtype).newbyteorder("<")
        for records, images in batches:
            maps = self.infer(images)[: len(records)]
            self._check_dtype_holds(maps)
            for record, numbers in zip(records, maps.astype(dtype), strict=True):
                yield record, numbers.tobytes()

    def _check_dtype_holds(self, maps: np.ndarray) -> None:
        """Raises `DataError` if a feature is NaN, or is too large for the stored dtype."""
        largest = float(np.abs(maps).max())
        limit = float(np.finfo(self.features.dtype).max)
        if math.isnan(largest) or largest > limit:
            fix = "Pass --dtype float32." if math.isfinite(largest) else "Check its weights."
            raise DataError(
                f"{self.features.backbone} gives a feature of {largest:g}, which "
                f"{self.features.dtype} cannot hold.\n{fix}"
            )
