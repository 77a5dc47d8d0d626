"""A caption in a .txt file beside each image, as img2dataset and diffusion trainers keep them."""

import posixpath
import re
from collections.abc import Iterator

from beam_pipeline.sample import Blob
from beam_pipeline.sources import pairing
from beam_pipeline.sources.formats import AnnotationFormat
from beam_pipeline.sources.parsing import fields, text
from beam_pipeline.sources.probe import InputProbe, first_text
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.tasks import ReadPlan

_WORD = re.compile(r"[^\W\d_]{2}")


def _parse(file: Blob) -> Iterator[AnnotationRow]:
    """Each line is a caption. A file that is named for no image, such as a README, adds nothing."""
    lines = map(str.strip, text.decode(pairing.read_sidecar(file)).split("\n"))
    yield AnnotationRow(file.uri[:-4], file.uri, captions=tuple(filter(None, lines)), optional=True)


def _find(probe: InputProbe) -> list[str]:
    files = probe.sidecars(".txt") if "captions" in probe.options.include else []
    # In a folder that may be a class, it is the class that would be lost.
    plain = [path for path in files if posixpath.dirname(path) in probe.places()]
    return [path for path in plain if _is_prose(first_text(path))][:1]


def _is_prose(content: str) -> bool:
    """KITTI's and DOTA's label files have a word on each line too, among numbers."""
    words = content.split()
    return 2 * sum(map(fields.is_number, words)) <= len(words) and bool(_WORD.search(content))


def _plan(probe: InputProbe, _: list[str]) -> ReadPlan:
    return pairing.plan_beside_images(probe, ".txt", _parse, keeps_all=True)


FORMAT = AnnotationFormat(_find, _plan, "text file of words beside an image", None, True)
