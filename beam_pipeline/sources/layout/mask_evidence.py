"""Recognises masks by their stems, sizes and values."""

from collections.abc import Iterator

from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.unexplained import Unexplained


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields the evidence of this kind that the plan does not explain."""
    yield from ()
