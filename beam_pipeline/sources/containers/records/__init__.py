"""Files of records, each a picture with its annotations. A module for each kind has a `FORMAT`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from beam_pipeline.sources.containers.container import Opened
from beam_pipeline.sources.layout.columns.cells import Declared, Values
from beam_pipeline.storage.members import Locator


class Row(NamedTuple):
    # Its place in the file, from 0.
    number: int
    values: Values
    # Its bytes and where they lie, if its pictures can be read in place.
    data: bytes = b""
    at: Locator | None = None
    # Why it cannot be parsed.
    parse_error: str = ""


class Outline(NamedTuple):
    """What a file says before its records."""

    declared: Declared
    # Pieces that can be read at the same time.
    pieces: tuple[Any, ...] = (None,)
    rows: int = 0


class RecordFormat(NamedTuple):
    # By its first bytes.
    recognises: Callable[[bytes], bool]
    # Of a piece. The flag is off if the pictures are not needed. Raises Damage.
    rows: Callable[[Opened, Any, bool], Iterator[Row]]
    outline: Callable[[Opened], Outline] = lambda opened: Outline(Declared())
    # Whether it reads a stream that only goes forward.
    is_sequential: bool = True
