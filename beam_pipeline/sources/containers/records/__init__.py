"""Reads files of records, where each record is an image with its annotations.

Each kind of file has a module with a `FORMAT`, which yields the records. The module `plan` decides
which files and keys are read, and `files` turns their records into samples.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from beam_pipeline.sources.containers.container import Opened
from beam_pipeline.sources.layout.columns.cells import Declared, Values
from beam_pipeline.storage.members import Locator


class Row(NamedTuple):
    """One record of a file."""

    # The record's position in the file, from 0.
    number: int
    values: Values
    # The serialized record, if the format has one.
    data: bytes = b""
    # Where `data` lies, if the record's images can later be read in place.
    locator: Locator | None = None
    # Why the record cannot be parsed, as words that follow "its record".
    parse_error: str = ""


class Outline(NamedTuple):
    """What a file's metadata says, before any record is read."""

    declared: Declared
    # The pieces of the file that can be read in parallel. Only the format knows what each means.
    pieces: tuple[Any, ...] = (None,)
    # The number of records, or 0 if the file does not state it.
    rows: int = 0


class RecordFormat(NamedTuple):
    """The functions that recognise and read one kind of file of records."""

    # Tells from a file's first bytes whether it has this format.
    recognises: Callable[[bytes], bool]
    # Takes the file, one of its pieces, and whether the images' bytes are needed. Yields the
    # records of that piece. Raises Damage.
    rows: Callable[[Opened, Any, bool], Iterator[Row]]
    outline: Callable[[Opened], Outline] = lambda opened: Outline(Declared())
    # Whether `rows` can read a stream that only goes forward.
    is_sequential: bool = True
