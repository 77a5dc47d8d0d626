"""A module for each annotation format. Its `FORMAT` is all that the rest knows of it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from beam_pipeline.sources.probe import InputProbe, first_text
from beam_pipeline.sources.rows import extension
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
    # Tools keep their own files beside what they export. Such a file is read if nothing else is.
    is_last_resort: bool = False


_MOST_FILES = 40


def signed_files(
    extensions: tuple[str, ...],
    sign: re.Pattern[str],
    plan: Callable[[InputProbe, list[str]], ReadPlan],
    looks_for: str,
) -> AnnotationFormat:
    """A tool's format, whose files each annotate many images and show a sign near their start."""

    def claims(path: str) -> bool:
        return extension(path) in extensions and sign.search(first_text(path)) is not None

    def find(probe: InputProbe) -> list[str]:
        files = [path for place in probe.places() for path in probe.files(place, *extensions)]
        return [path for path in files[:_MOST_FILES] if not probe.is_sidecar(path) and claims(path)]

    return AnnotationFormat(find, plan, looks_for, claims, is_last_resort=True)
