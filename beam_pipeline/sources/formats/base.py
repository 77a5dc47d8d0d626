"""The interface between an annotation format and the rest of the pipeline.

To add a format, write a module in this folder that defines `FORMAT = AnnotationFormat(...)`, and
add the module's name to `AnnotationFormatName` in `config/values.py`. Start from an example:

- `createml.py`, if one file annotates many images.
- `captions.py`, if each image has an annotation file of its own, which is called a sidecar.
"""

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
    """The files of an input that were recognised as belonging to one format."""

    # The paths of files that each describe many images.
    files: list[str]
    # Groups of sidecar files, which each describe one image. A group covers one kind of file in one
    # folder, and holds only a few of the files as examples.
    groups: list[FileGroup]


# Makes the plan for reading an input, from the input's files of one format.
Planner = Callable[[InputProbe, Evidence], ReadPlan]
# Tells whether the file at a path belongs to a format. Any true value, such as a match, means yes.
FileTest = Callable[[InputProbe, str], object]


class AnnotationFormat(NamedTuple):
    """How to recognise the files of one annotation format, and how to read them.

    A format sets `describes_many`, `describes_one` or both. These tests run on files of every
    format, so they must be cheap and must not fail on unexpected content. Most of them look only at
    `probe.head(path)`, which is the start of the file.
    """

    # Returns the plan whose tasks parse the format's files into rows. It raises NoImagesError if
    # the files lead to no image. It may be called more than once, to compare formats.
    plan: Planner
    # What the format's files are. It completes the message "<input> has no ...".
    looks_for: str
    # Whether a file, judging by its content, is in this format and describes many images.
    describes_many: FileTest | None = None
    # Whether a file, judging by its content, is in this format and describes one image.
    describes_one: FileTest | None = None
    # Whether this format should read a file that is given as --input if no format recognises it.
    is_default_for: Callable[[str], bool] | None = None
    # Whether the format is chosen only if no other format can be read. Labelling tools keep their
    # own project files beside what they export, and the export should win.
    is_last_resort: bool = False


def has_signature(sign: re.Pattern[str], *extensions: str) -> FileTest:
    """Returns a test for files that have one of these extensions and a signature near their start.

    Args:
        sign: The signature, a pattern that is searched for in the start of the file.
        extensions: The accepted extensions, in lower case and with the dot, such as ".json".
    """

    def matches(probe: InputProbe, path: str) -> object:
        return extension(path) in extensions and sign.search(probe.head(path))

    return matches


def read_with(read: Reader) -> Planner:
    """Returns a `plan` function that parses each of the format's files with `read`.

    This is enough for most formats whose files describe many images. The plan finds the images that
    the rows name, and takes each file's split from its name or its folder.

    Args:
        read: A function that takes a `TextFile` and the options, and yields `AnnotationRow`s. It is
            pickled for other workers, so it must be defined at the top level of a module.
    """

    def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
        return annotation_files.plan_files(probe, evidence.files, read)

    return plan
