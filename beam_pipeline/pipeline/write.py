"""`WriteDataset`: from samples to a published data set."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.curation.duplicates import DuplicateStats
from beam_pipeline.dataset import layout, side_files
from beam_pipeline.encoding.encoder import EncodeContext
from beam_pipeline.encoding.parts import Part
from beam_pipeline.encoding.write_stats import WriteStats
from beam_pipeline.errors import DataError
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.dedup import Deduplicate
from beam_pipeline.pipeline.encode import EncodeUnits, OrderSamples
from beam_pipeline.pipeline.runners import cores_per_worker, equip_workers
from beam_pipeline.pipeline.select import Selected, SelectSamples
from beam_pipeline.sources.findings import Notes
from beam_pipeline.writing import commit, shards, summary, validation
from beam_pipeline.writing.shards import Sharding, ShardPlan, StagedShard
from beam_pipeline.writing.transaction import StagedFile

# Some copy while others wait for the disk. From a bucket, each holds tens of megabytes.
_SHARDS_AT_ONCE = 4


class WriteDataset(beam.PTransform):
    """Chooses, orders, renders, cuts and publishes samples to `config.output`.

    Gives one element, the output folder, once the data set is complete there.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def expand(self, samples: beam.PCollection) -> beam.PCollection:
        config = self._config
        equip_workers(samples.pipeline)
        cores = cores_per_worker(samples.pipeline, config)
        chosen = Selected(**(samples | SelectSamples(config)))
        units = chosen.samples | OrderSamples(config.seed, chosen.census)
        rendering = units | EncodeUnits(config, cores, chosen.schema, chosen.notes)
        job = rendering["job"]
        sifted = rendering["rendered"] | Deduplicate(config.duplicates == "drop", job)
        passed = job | "Gate" >> beam.Map(_gate, AsSingleton(sifted["tally"]))
        staged = (sifted["parts"] | WriteShards(cores, passed), sifted["lists"]) | beam.Flatten()
        totals = (chosen.notes, sifted["tally"], sifted["duplicates"])
        return (
            staged
            | "AllStaged" >> beam.combiners.ToList()
            | "Publish" >> beam.Map(_publish, AsSingleton(passed), *map(AsSingleton, totals))
        )


class WriteShards(beam.PTransform):
    """Cuts each split's parts into shards of equal bytes, and stages them in parallel."""

    def __init__(self, cores: int, job: beam.PCollection) -> None:
        super().__init__()
        self._at_once = _SHARDS_AT_ONCE if cores > 1 else 1
        self._job = job

    def expand(self, parts: beam.PCollection) -> beam.PCollection:
        return (
            parts
            | "BySplit" >> beam.Map(lambda part: (part.key[0], part))
            | "Gather" >> beam.GroupByKey()
            | "Cut" >> steps.flat_map_pairs(_cut, AsSingleton(self._job))
            | "Deal" >> beam.Reshuffle()
            | "Batch" >> beam.BatchElements(self._at_once, self._at_once)
            | "Stage" >> beam.FlatMap(_stage, AsSingleton(self._job))
        )


def _gate(job: EncodeContext, tally: WriteStats) -> EncodeContext:
    if job.run.state == "to_do":
        validation.check_result(tally, job.images, job.recipe.config)
    return job


def _cut(split: str, parts: Iterable[Part], job: EncodeContext) -> Iterator[ShardPlan]:
    config = job.recipe.config
    files = layout.ShardLayout(config.layout, config.size_names)
    sharding = Sharding(files, config.num_shards, config.shard_size, config.hosts, config.index)
    with job.run.watching_for_rival():
        yield from shards.plan_shards(split, parts, sharding)


def _stage(plans: list[ShardPlan], job: EncodeContext) -> Iterator[StagedShard]:
    return storage.overlapped(lambda plan: shards.stage_shard(plan, job.run), plans)


def _publish(
    staged: list[Any], job: EncodeContext, notes: Notes, tally: WriteStats, seen: DuplicateStats
) -> str:
    run, recipe = job.run, job.recipe
    if run.state != "to_do":
        return run.output
    written = [item for item in staged if isinstance(item, StagedShard)]
    stats = summary.build_stats(
        recipe.config, recipe.schema, notes, tally, seen.summary, [item.shard for item in written]
    )
    if problems := stats.miscounts():
        raise DataError(f"{run.output} does not add up: {problems[0]}.\nRun the command again.")
    files = [item for item in staged if isinstance(item, StagedFile)]
    files += [file for item in written for file in item.files]
    texts = side_files.side_files(stats) | {layout.STATS: stats.to_json()}
    files += [run.stage(name, data) for name, data in texts.items()]
    commit.publish(run, sorted(files, key=lambda file: file.name))
    return run.output
