"""Reads captions from a .txt file for each image, as img2dataset and diffusion trainers keep them.

The text file has the same stem as its image, and each of its lines is one caption:

    cat.jpg
    cat.txt     A grey cat asleep on a sofa.
"""

import posixpath
import re
from collections.abc import Iterator

from beam_pipeline.sample import Blob
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout import folders, sidecars
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.sidecars import Sidecars
from beam_pipeline.sources.rows import AnnotationRow, extension, key_of

# Matches two letters in a row, in any script.
_WORD = re.compile(r"[^\W\d_]{2}")


def parse(file: Blob, content: str) -> Iterator[AnnotationRow]:
    """Yields one row, with a caption for each line of the file that is not blank."""
    lines = map(str.strip, content.split("\n"))
    captions = tuple(filter(None, lines))
    yield AnnotationRow(
        # The caller fills in the image's path, from the stem of the text file.
        uri="",
        # The split comes from the row that the image gets from its folders, not from this one.
        split="",
        captions=captions,
        # A text file that is named for no image, such as a README, must not add an image.
        optional=True,
    )


def _is_caption_file(probe: InputProbe, path: str) -> bool:
    """Returns whether captions are wanted, and the file is prose with the stem of an image."""
    if "captions" not in probe.options.include or extension(path) != ".txt":
        return False
    stem = posixpath.basename(path)[: -len(".txt")]
    if key_of(stem) not in probe.folders_by_key:
        return False

    # A label file, such as KITTI's, also has a word on each line, but it is mostly numbers.
    content = probe.head(path)
    tokens = content.split()
    number_count = sum(map(fields.is_number, tokens))
    is_mostly_numbers = number_count > len(tokens) / 2
    return not is_mostly_numbers and bool(_WORD.search(content))


def _plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for plain folders of images, with the caption files added as sidecars.

    The folders still give the splits and the classes, and an image without a caption is kept.
    """
    # For each folder of text files, find the folder that holds their images.
    mappings = sidecars.pair(probe, evidence.groups)
    if not mappings:
        raise sidecars.no_images(evidence.groups)

    plan = folders.plan(probe)
    # The input is reported as "captions", which the caller adds, and not as "folders" too.
    plan.metadata.input_formats.clear()
    plan.add_sidecars(Sidecars(mappings, parse))
    return plan


FORMAT = AnnotationFormat(
    plan=_plan,
    looks_for="text file of words for an image",
    describes_one=_is_caption_file,
    is_last_resort=True,
)
