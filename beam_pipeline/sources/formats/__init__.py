"""A module for each annotation format. Its `FORMAT` is all that the rest knows of it."""

from collections.abc import Callable
from typing import NamedTuple

from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.tasks import ReadPlan


class AnnotationFormat(NamedTuple):
    # Its files or folders in an input folder, recognised by their content.
    find: Callable[[InputProbe], list[str]]
    # The tasks that parse those to rows, and list their images.
    plan: Callable[[InputProbe, list[str]], ReadPlan]
    # For the message if `find` finds none.
    looks_for: str
    # Whether a file that is given as the input is its own. None if no one file can be.
    claims: Callable[[str], bool] | None = None
