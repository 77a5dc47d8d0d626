"""A caption in a .txt file for each image, as img2dataset and diffusion trainers keep them."""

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

_WORD = re.compile(r"[^\W\d_]{2}")


def parse(file: Blob, content: str) -> Iterator[AnnotationRow]:
    """Each line is a caption. A file that is named for no image, such as a README, adds nothing."""
    captions = tuple(filter(None, map(str.strip, content.split("\n"))))
    yield AnnotationRow("", split="", captions=captions, optional=True)


def _is_caption(probe: InputProbe, path: str) -> bool:
    """Label files have a word on each line too, among numbers."""
    is_paired = (
        extension(path) == ".txt" and key_of(posixpath.basename(path)[:-4]) in probe.folders_by_key
    )
    if not is_paired or "captions" not in probe.options.include:
        return False
    words = (content := probe.head(path)).split()
    return 2 * sum(map(fields.is_number, words)) <= len(words) and bool(_WORD.search(content))


def _plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """The folders still give splits and classes, and an image needs no caption."""
    if not (mappings := sidecars.pair(probe, evidence.groups)):
        raise sidecars.no_images(evidence.groups)
    made = folders.plan(probe)
    made.metadata.input_formats.clear()
    made.add_sidecars(Sidecars(mappings, parse))
    return made


FORMAT = AnnotationFormat(
    _plan, "text file of words for an image", describes_one=_is_caption, is_last_resort=True
)
