"""Reads numbered captions, as Flickr8k and Flickr30k have them: `a.jpg#0`, a tab and the text."""

import re
from collections.abc import Iterator

from beam_pipeline.sample import image_formats
from beam_pipeline.sources.formats.parsing.delimited import Dialect
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.text import TextFile

# This stands for such a file among the dialects of tables. No real header ends before line 1.
DIALECT = Dialect("\t", header=("image", "caption"), skipped=0)
# Translations put the language before the number, as in `a.jpg#zhc#0`.
_NUMBER = r"#(?:[a-z]+#)?[0-9]+"
_SIGNATURE = re.compile(rf"\s*[^\t\n,;|]+{image_formats.SUFFIX_PATTERN}{_NUMBER}[\t ,|]")
_LINE = re.compile(rf"([^\t]+?){_NUMBER}(?:[\t ,|](.*))?")


def starts(head: str) -> bool:
    """Returns whether a text starts with a numbered caption."""
    return _SIGNATURE.match(head) is not None


def records(file: TextFile) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each line's number, with its image and caption. Quotation marks are plain text."""
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        match = _LINE.fullmatch(line)
        if match:
            yield number, dict(zip(DIALECT.header, match.groups(""), strict=True))
        elif line:
            fix = "Start it like the first line, as in a.jpg#0, or take it out."
            raise ParseError("it has no image and caption number", fix).at(file.path, number)
