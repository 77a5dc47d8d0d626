"""Renders a survey's sample, in memory, and scales what it sees up to the whole input."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.dataset.stats import Split
from beam_pipeline.encoding.encoder import read_source
from beam_pipeline.encoding.records import make_records
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.encoding.write_stats import WriteStats
from beam_pipeline.sample import Reject, RejectedError, Sample
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.schema import Schema
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.selection.size_sampler import Band, SizeSampler
from beam_pipeline.sources.findings import Notes
from beam_pipeline.writing import cuts

# What a run spends beside rendering: starting and publishing, each image's way through the graph,
# and writing each byte to a part and then to a shard. Fitted to local runs; that of a bucket is a
# guess.
_FIXED_SECONDS, _SECONDS_PER_IMAGE = 2.5, 0.0003
_BYTES_PER_SECOND = {False: 200e6, True: 30e6}


class Trial(NamedTuple):
    """One image of the sample, and how many images of the input it stands for."""

    weight: float
    split: str | None
    source_bytes: int
    cpu_seconds: float
    reject: Reject | None = None
    record_bytes: tuple[int, ...] = ()
    facts: ManifestRow = ManifestRow("", "", [], {}, {"width": 1, "height": 1}, "[]", [])

    @property
    def source(self) -> Size:
        return Size(self.facts.measures["width"], self.facts.measures["height"])

    def has(self, *counts: str) -> bool:
        """Whether any of these keys of `ManifestRow.counts`, such as "mode/RGBA", applies."""
        return any(map(self.facts.counts.get, counts))


class PlannedShards(NamedTuple):
    split: str
    size: str
    shards: int
    bytes: int


@dataclass
class Estimate:
    """What `convert` would write. Counts are exact, but for rejects and duplicates.

    Those show only when every file is read. Bytes, shards and seconds are estimates.
    """

    config: Config
    schema: Schema
    notes: Notes
    splits: dict[str, Split]
    shards: list[PlannedShards]
    images: int
    bytes_in: int
    seconds: float
    cores: int
    trials: list[Trial]
    warnings: list[str] = field(default_factory=list)

    @property
    def bytes_out(self) -> int:
        return sum(shards.bytes for shards in self.shards)

    @property
    def copies_sources(self) -> bool:
        """Whether the sample's JPEGs were all stored as they are."""
        tally = self.sample_tally()
        return tally.section("source")["copied"] == tally.written() > 0

    def sample_tally(self) -> WriteStats:
        return WriteStats.of(TRAIN, [trial.facts for trial in self.trials if not trial.reject])

    def images_like(self, test: Callable[[Trial], object]) -> float:
        """How many images of the input would pass a test, to judge by the sample."""
        return sum(trial.weight for trial in self.trials if test(trial))


def estimate(
    survey: SizeSampler, recipe: EncodeSpec, notes: Notes, cores: int, listing_seconds: float
) -> Estimate:
    config = recipe.config
    started = time.monotonic()
    tried = list(_try_bands(survey, recipe, cores))
    trials = [trial for _, its_trials in tried for trial in its_trials]
    waited = time.monotonic() - started - sum(trial.cpu_seconds for trial in trials) / cores
    splits = survey.splits(recipe.schema.classes)
    shards = [
        _shards(name, split.count, place, tried, config)
        for place in range(len(config.size_names))
        for name, split in splits.items()
    ]
    images = sum(band.images.total() for band, _ in tried)
    bytes_in = round(sum(_source_bytes(*pair) for pair in tried))
    rendering = sum(trial.weight * trial.cpu_seconds for trial in trials) / cores
    # Reading runs ahead of rendering, so the slower of the two decides.
    reading = waited * images / len(trials) if storage.is_remote(config.input) else 0
    writing = (
        sum(each.bytes for each in shards) / _BYTES_PER_SECOND[storage.is_remote(config.output)]
    )
    seconds = _FIXED_SECONDS + listing_seconds + images * _SECONDS_PER_IMAGE
    seconds += max(rendering, reading) + writing
    return Estimate(
        config, recipe.schema, notes, splits, shards, images, bytes_in, seconds, cores, trials
    )


def _try_bands(
    survey: SizeSampler, recipe: EncodeSpec, cores: int
) -> Iterator[tuple[Band, list[Trial]]]:
    with ThreadPoolExecutor(cores) as decoders:
        for band, samples in survey.draw():
            weight = band.images.total() / len(samples)

            def attempt(sample: Sample, weight: float = weight) -> Trial:
                try:
                    data = read_source(sample, recipe.config)
                    return decoders.submit(_render, sample, data, recipe, weight).result()
                except RejectedError as error:
                    reject = Reject(sample.id, error.reason, error.detail)
                    return Trial(weight, sample.split, sample.size, 0, reject)

            yield band, list(storage.overlapped(attempt, samples))


def _render(sample: Sample, data: bytes, recipe: EncodeSpec, weight: float) -> Trial:
    started = time.thread_time()
    frames, facts = make_records(sample, 1, data, recipe)
    seconds = time.thread_time() - started
    return Trial(weight, sample.split, sample.size, seconds, None, tuple(map(len, frames)), facts)


def _source_bytes(band: Band, trials: list[Trial]) -> float:
    return band.source_bytes.total() or sum(trial.weight * trial.source_bytes for trial in trials)


def _stored_bytes(band: Band, trials: list[Trial], split: str, size: int, config: Config) -> float:
    if len(trials) == band.images.total():  # All were rendered, so nothing needs scaling.
        its_own = (trial for trial in trials if (trial.split or TRAIN) == split)
        return sum(trial.record_bytes[size] for trial in its_own if not trial.reject)
    stored = sum(trial.record_bytes[size] for trial in trials if not trial.reject)
    # An image that keeps its size takes bytes in proportion to its file. A resized one does not.
    if not config.image_size and band.source_bytes[split] and stored:
        return band.source_bytes[split] * stored / sum(trial.source_bytes for trial in trials)
    return band.images[split] * stored / len(trials)


def _shards(
    split: str, images: int, size: int, tried: list[tuple[Band, list[Trial]]], config: Config
) -> PlannedShards:
    total = round(sum(_stored_bytes(band, trials, split, size, config) for band, trials in tried))
    wanted = cuts.wanted_shards(total, config.num_shards, config.shard_size, config.hosts)
    shards = cuts.possible_shards(wanted, images, config.hosts)
    return PlannedShards(split, config.size_names[size], shards, total)
