"""Reads a text file of boxes for each image, by --line_format."""

from collections.abc import Iterator

from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.unexplained import Unexplained


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields the evidence of this kind that the plan does not explain."""
    yield from ()


def plan(probe: InputProbe) -> ReadPlan:
    """Returns the plan for an input whose text files have the fields of --line_format."""
    raise NotImplementedError
