"""From chosen samples to part files. Beam carries metadata, totals and paths, never pixels."""

import contextlib
import logging
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from beam_pipeline.config.convert import Config
from beam_pipeline.encoding.encoder import EncodeContext, EncodedUnit
from beam_pipeline.encoding.pool import WorkerPool, wants_processes
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.pipeline import batches, counters, steps
from beam_pipeline.sample import hashing, unpack_samples
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection import units
from beam_pipeline.selection.units import UnitSummary
from beam_pipeline.sources.findings import Notes
from beam_pipeline.writing import commit

_log = logging.getLogger(__name__)
# Enough records to put the channel statistics within about a tenth of a grey level.
_RECORDS_TO_AUDIT = 1000


class OrderSamples(beam.PTransform):
    """Shuffles the samples by a hash of their ids, and groups them into units."""

    def __init__(self, seed: int, census: beam.PCollection) -> None:
        super().__init__()
        self._seed = seed
        self._census = census

    def expand(self, samples: beam.PCollection) -> beam.PCollection:
        unit_counts = self._census | "CountUnits" >> beam.Map(units.count_units)
        return (
            samples
            | "Pack" >> beam.ParDo(batches.PackFn())
            | "ByUnit" >> beam.FlatMap(_by_unit, AsSingleton(unit_counts), self._seed)
            | "Gather" >> beam.GroupByKey()
            | "Sort" >> steps.map_pairs(units.make_unit)
        )


def _by_unit(batch: bytes, unit_counts: dict[str, int], seed: int) -> Iterator[Any]:
    return units.deal(unpack_samples(batch), unit_counts, seed)


class EncodeUnits(beam.PTransform):
    """Looks at the output, then renders each unit. Gives `rendered`, and the one `job`."""

    def __init__(
        self, config: Config, cores: int, schema: beam.PCollection, notes: beam.PCollection
    ) -> None:
        super().__init__()
        self._config = config
        self._cores = cores
        self._schema = schema
        self._notes = notes

    def expand(self, all_units: beam.PCollection) -> Any:
        look = beam.FlatMap(
            _look, self._config, AsSingleton(self._schema), AsSingleton(self._notes)
        )
        looked = (
            all_units
            | "Summarise" >> beam.Map(lambda unit: unit.summary)
            | "AllSummaries" >> beam.combiners.ToList()
            | "Look" >> look.with_outputs("job", main="numbers")
        )
        keyed = all_units | "ByKey" >> beam.Map(lambda unit: (unit.summary.key, unit))
        rendered = (
            (keyed, looked.numbers)
            | "Number" >> beam.CoGroupByKey()
            | "Render" >> beam.ParDo(_RenderFn(self._cores), AsSingleton(looked.job))
        )
        return {"rendered": rendered, "job": looked.job}


def _look(
    summaries: list[UnitSummary], config: Config, schema: Schema, notes: Notes
) -> Iterator[Any]:
    images = sum(unit.images for unit in summaries)
    recipe = EncodeSpec(config, schema, audit_every=max(1, images // _RECORDS_TO_AUDIT))
    fingerprint = hashing.digest(
        recipe.digest(), config.dataset_options(), sorted(summaries), notes.dropped
    )
    formats = " and ".join(sorted(notes.input_formats)) or "samples"
    found = images + notes.dropped.total()
    _log.info("Found %s images and %d classes (%s).", f"{found:,}", len(schema.classes), formats)
    run = commit.begin(config.output, fingerprint, config.overwrite)
    counters.add(counters.state(run.state))
    source_bytes = sum(unit.source_bytes for unit in summaries)
    objects = sum(unit.objects for unit in summaries)
    yield TaggedOutput("job", EncodeContext(recipe, run, images, source_bytes, objects))
    if run.state == "to_do":
        counters.add(counters.IMAGES_TO_DO, images)
        _log.debug("Rendering.", extra={"progress": (0, images)})
        yield from units.first_numbers(summaries).items()


class _RenderFn(beam.DoFn):
    """Keeps several units in flight, so that no core waits at the end of one."""

    def __init__(self, cores: int) -> None:
        self._cores = cores

    def start_bundle(self) -> None:
        self._crew: WorkerPool | None = None
        self._pending: set[futures.Future[EncodedUnit]] = set()

    def process(self, element: Any, job: EncodeContext) -> Iterator[Any]:
        same_key, numbers = element[1]
        for first_number in numbers:
            self._images = job.images
            with self._closing_on_failure():
                if self._crew is None:
                    self._crew = WorkerPool(job, self._cores, wants_processes(job, self._cores))
                self._pending.add(self._crew.submit(next(iter(same_key)), first_number))
                yield from self._collect(leave=self._crew.units_at_once)

    def finish_bundle(self) -> Iterator[Any]:
        with self._closing_on_failure():
            yield from map(GlobalWindows.windowed_value, self._collect(leave=0))
        if self._crew:
            self._crew.close()

    def _collect(self, leave: int) -> Iterator[EncodedUnit]:
        while len(self._pending) > leave:
            done, self._pending = futures.wait(self._pending, return_when=futures.FIRST_COMPLETED)
            for future in done:
                self._count(rendered := future.result())
                yield rendered

    def _count(self, rendered: EncodedUnit) -> None:
        images = rendered.part.count + len(rendered.rejects)
        counters.add(counters.IMAGES_DONE, images)
        if rendered.reused:
            counters.add(counters.IMAGES_REUSED, images)
            counters.add(counters.PARTS_REUSED)
        _log.debug("Rendered a unit.", extra={"progress": (images, self._images)})

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._crew:
                self._crew.close(wait=isinstance(error, Exception))
            raise
