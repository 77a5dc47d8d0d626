"""Gathers samples into batches, which is how they cross from stage to stage."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_pipeline.sample import Sample
from beam_pipeline.sample.batches import Batch

# A box weighs about as much as a sample, and a mask a few times that.
_SAMPLES_AND_OBJECTS = 10_000


class Packer:
    """Each method gives the batches that are ready: one or none."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._weight = 0

    def add(self, sample: Sample) -> Iterable[Batch]:
        self._samples.append(sample)
        self._weight += 1 + len(sample.objects)
        return self.flush() if self._weight >= _SAMPLES_AND_OBJECTS else ()

    def flush(self) -> Iterable[Batch]:
        samples, self._samples, self._weight = self._samples, [], 0
        return [Batch.of(samples)] if samples else ()


class PackFn(beam.DoFn):
    def start_bundle(self) -> None:
        self._packer = Packer()

    def process(self, sample: Sample) -> Iterable[Any]:
        return self._packer.add(sample)

    def finish_bundle(self) -> Iterator[Any]:
        return map(GlobalWindows.windowed_value, self._packer.flush())
