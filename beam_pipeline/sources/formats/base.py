"""What the module of an annotation format gives: a `FORMAT`, which is all that the rest knows."""

import re
from collections.abc import Callable
from typing import NamedTuple

from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.annotation_files import Reader
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing.inventory import FileGroup
from beam_pipeline.sources.rows import extension


class Evidence(NamedTuple):
    """What an input has of one format."""

    # Files that each describe many images.
    files: list[str]
    # Files that each describe one.
    groups: list[FileGroup]


Planner = Callable[[InputProbe, Evidence], ReadPlan]


class AnnotationFormat(NamedTuple):
    # The tasks that parse its files to rows. Raises NoImagesError if they lead to no image.
    plan: Planner
    # For the message if an input has none of its files.
    looks_for: str
    # By its content, whether a file is one of its own that describes many images; or one image.
    describes_many: Callable[[InputProbe, str], object] | None = None
    describes_one: Callable[[InputProbe, str], object] | None = None
    # Whether to read a file that is given as the input, and that no format recognises.
    is_default_for: Callable[[str], bool] | None = None
    # Tools keep their own files beside what they export. Such a file is read if nothing else is.
    is_last_resort: bool = False


def signed(sign: re.Pattern[str], *extensions: str) -> Callable[[InputProbe, str], object]:
    """For files that show a sign near their start."""
    return lambda probe, path: extension(path) in extensions and sign.search(probe.head(path))


def read_with(read: Reader) -> Planner:
    """A format's `plan`, where that is all there is to it."""
    return lambda probe, evidence: annotation_files.plan_files(probe, evidence.files, read)
