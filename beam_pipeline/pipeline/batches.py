"""Samples cross from stage to stage in batches: Beam spends more on an element than we do."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_pipeline.sample import Sample

# A box weighs about as much as a sample, and a mask a few times that.
_SAMPLES_AND_OBJECTS = 1000


class Packer:
    """Each method gives the batches that are ready, one or none, for `unpack_samples`."""

    def __init__(self) -> None:
        self._rows: list[tuple[Any, ...]] = []
        self._weight = 0

    def add(self, sample: Sample) -> Iterable[bytes]:
        self._rows.append(sample.values())
        self._weight += 1 + len(sample.objects)
        return self.flush() if self._weight >= _SAMPLES_AND_OBJECTS else ()

    def flush(self) -> Iterable[bytes]:
        rows, self._rows, self._weight = self._rows, [], 0
        return [pickle.dumps(rows)] if rows else ()


class PackFn(beam.DoFn):
    def start_bundle(self) -> None:
        self._packer = Packer()

    def process(self, sample: Sample) -> Iterable[Any]:
        return self._packer.add(sample)

    def finish_bundle(self) -> Iterator[Any]:
        return map(GlobalWindows.windowed_value, self._packer.flush())
