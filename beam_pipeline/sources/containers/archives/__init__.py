"""Makes archives look like folders.

Each kind of archive has a module with a `FORMAT`, which lists the members. The module `unpack`
gives the members paths, and `index` lets later steps look them up by those paths.
"""

from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from beam_pipeline.storage import members

# The reject reason and the detail for a member that is a link.
LINK = "link", "it is a link that is not followed; pack the file itself"


class Member(NamedTuple):
    """A file in an archive."""

    # Bytes that are not UTF-8 appear as surrogates, as they do in the name of a local file.
    name: str
    # The size when unpacked.
    size: int
    # These four say where and how the bytes are stored in the archive, as in a `Locator`.
    offset: int = 0
    length: int = 0
    packing: str = members.PLAIN
    crc: int = 0
    # The reject reason and the detail, if the member may not be read.
    refusal: tuple[str, str] | None = None
    # For a hard link, the name of the earlier member that holds its bytes.
    link_target: str = ""


class ArchiveFormat(NamedTuple):
    """The functions that recognise and list one kind of archive."""

    # Tells from a file's first bytes whether it has this format.
    recognises: Callable[[bytes], bool]
    # Yields the members of a stream, in bounded memory. Raises Damage.
    members: Callable[[IO[bytes]], Iterator[Member]]
    # Whether `members` can read a stream that only goes forward. If so, the stream is at the start
    # of each member's data when that member is yielded.
    is_sequential: bool
    # The encodings other than UTF-8 that the members' names may have.
    encodings: tuple[str, ...] = ()
