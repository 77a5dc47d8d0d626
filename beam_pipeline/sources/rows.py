"""What the files of an annotated input say about one image, before `join` brings it together."""

import pickle
import posixpath
import unicodedata
from typing import NamedTuple

from beam_pipeline.sample import Blob, Box, DeclaredSize, as_box, image_formats


class AnnotationRow(NamedTuple):
    """One or more rows about an image. An image that has none is not written."""

    # As the row spells it, until a `Placement` makes it an address. It may lack its extension.
    uri: str
    # The file, and the row's line and number. They order fragments, whichever arrives first.
    origin: str = ""
    line: int = 0
    row: int = 0
    # None leaves it to the image's folders, and "" to --splits.
    split: str | None = None
    labels: tuple[str, ...] = ()
    objects: tuple[Box, ...] = ()
    declared: DeclaredSize | None = None
    captions: tuple[str, ...] = ()
    source_id: int | None = None
    group: str | None = None
    columns: tuple[tuple[str, str], ...] = ()
    problem: tuple[str, str] | None = None
    # The image's id is its address less this many characters.
    id_start: int = 0
    # The start of the spelling that re-rooting took off.
    old_root: str = ""
    # Set by a list of images that should each have an annotation file.
    expects_more: bool = False
    # Whether it counts only if another fragment names the image too.
    optional: bool = False

    @property
    def key(self) -> bytes:
        return key_of(self.uri)


# `declared` follows it.
_OBJECTS = AnnotationRow._fields.index("objects")


class FileEntry(NamedTuple):
    """A file that a listing saw. It spares the image a request of its own."""

    # The address by which rows name it, or name the image that it is the class mask of.
    alias: str
    file: Blob
    is_mask: bool = False
    # Whether it is worth a mention if no row names it.
    counted: bool = False

    @property
    def key(self) -> bytes:
        return key_of(self.alias)


def pack(item: AnnotationRow | FileEntry) -> bytes:
    """As plain tuples, which pickle in half the bytes and a quarter of the time."""
    if isinstance(item, FileEntry):
        return pickle.dumps((item.alias, tuple(item.file), *item[2:]))
    objects, declared = list(map(tuple, item.objects)), item.declared and tuple(item.declared)
    return pickle.dumps((*item[:_OBJECTS], objects, declared, *item[_OBJECTS + 2 :]))


def unpack(data: bytes) -> AnnotationRow | FileEntry:
    values = list(pickle.loads(data))
    if len(values) == len(FileEntry._fields):
        return FileEntry(values[0], Blob(*values[1]), *values[2:])
    objects, declared = values[_OBJECTS : _OBJECTS + 2]
    values[_OBJECTS] = tuple(map(as_box, objects))
    values[_OBJECTS + 1] = declared and DeclaredSize(*declared)
    return AnnotationRow._make(values)


def folded(name: str) -> str:
    """Windows ignores case, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", name).casefold()


def stem(name: str) -> str:
    return name.rpartition(".")[0] if image_formats.has_image_name(name) else name


def key_of(uri: str) -> bytes:
    """The same for every spelling that may mean one file."""
    return stem(stem(folded(uri))).encode(errors="surrogatepass")


def extension(name: str) -> str:
    return posixpath.splitext(name)[1].lower()
