"""`WriteDataset`: from samples to a published data set."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.core.notes import Notes
from beam_pipeline.core.publishing import commit, gate, shards, summary
from beam_pipeline.core.publishing.duplicates import DuplicateTally
from beam_pipeline.core.publishing.run import Staged
from beam_pipeline.core.publishing.shards import Sharding, ShardPlan, StagedShard
from beam_pipeline.core.rendering.parts import Part
from beam_pipeline.core.rendering.render import Job
from beam_pipeline.core.rendering.tally import Tally
from beam_pipeline.dataset import layout, side_files
from beam_pipeline.errors import DataError
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.render import OrderSamples, RenderUnits
from beam_pipeline.pipeline.runner import cores_per_worker, equip_workers
from beam_pipeline.pipeline.select import ChooseSamples, Chosen
from beam_pipeline.pipeline.sift import SiftRecords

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
        chosen = Chosen(**(samples | ChooseSamples(config)))
        units = chosen.samples | OrderSamples(config.seed, chosen.census)
        rendering = units | RenderUnits(config, cores, chosen.schema, chosen.notes)
        job = rendering["job"]
        sifted = rendering["rendered"] | SiftRecords(config.duplicates == "drop", job)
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


def _gate(job: Job, tally: Tally) -> Job:
    if job.run.state == "to_do":
        gate.check_result(tally, job.images, job.recipe.config)
    return job


def _cut(split: str, parts: Iterable[Part], job: Job) -> Iterator[ShardPlan]:
    config = job.recipe.config
    files = layout.Layout(config.layout, config.size_names)
    sharding = Sharding(files, config.num_shards, config.shard_size, config.hosts, config.index)
    with job.run.watching_for_rival():
        yield from shards.plan_shards(split, parts, sharding)


def _stage(plans: list[ShardPlan], job: Job) -> Iterator[StagedShard]:
    return storage.overlapped(lambda plan: shards.stage_shard(plan, job.run), plans)


def _publish(staged: list[Any], job: Job, notes: Notes, tally: Tally, seen: DuplicateTally) -> str:
    run, recipe = job.run, job.recipe
    if run.state != "to_do":
        return run.output
    written = [item for item in staged if isinstance(item, StagedShard)]
    stats = summary.build_stats(
        recipe.config, recipe.schema, notes, tally, seen.summary, [item.shard for item in written]
    )
    if problems := stats.miscounts():
        raise DataError(f"{run.output} does not add up: {problems[0]}.\nRun the command again.")
    files = [item for item in staged if isinstance(item, Staged)]
    files += [file for item in written for file in item.files]
    texts = side_files.side_files(stats) | {layout.STATS: stats.to_json()}
    files += [run.stage(name, data) for name, data in texts.items()]
    commit.publish(run, sorted(files, key=lambda file: file.name))
    return run.output
