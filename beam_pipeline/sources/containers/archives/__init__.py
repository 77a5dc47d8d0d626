"""Archives become folders. A module for each kind has a `FORMAT`, and `unpack` does the rest."""

from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from beam_pipeline.storage import members

LINK = "link", "it is a link that is not followed; pack the file itself"


class Member(NamedTuple):
    """A file. A name that is not UTF-8 has surrogates for its bytes, as a local file's has."""

    name: str
    size: int
    # The rest of its `Locator`.
    offset: int = 0
    length: int = 0
    packing: str = members.PLAIN
    crc: int = 0
    # The reason and the detail, if it may not be read.
    refusal: tuple[str, str] | None = None
    # For a hard link, the name of the earlier member that holds its bytes.
    same_as: str = ""


class ArchiveFormat(NamedTuple):
    # By its first bytes.
    recognises: Callable[[bytes], bool]
    # In bounded memory. Raises Damage.
    members: Callable[[IO[bytes]], Iterator[Member]]
    # Whether it reads a stream that only goes forward. That then stands at each member's data.
    is_sequential: bool
    # The encodings that its names may have, beside UTF-8.
    encodings: tuple[str, ...] = ()
