"""What the files of an annotated input say about one image, before `join` brings it together."""

import posixpath
import unicodedata
from typing import Any, NamedTuple
from urllib.parse import unquote

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box, DeclaredSize, as_box, image_formats


class AnnotationRow(NamedTuple):
    """One or more rows about an image. An image that has none is not written."""

    # As the row spells it, until a `PathResolver` makes it an address. It may lack its extension.
    uri: str
    # The file, and the row's line and number. They order rows, whichever arrives first.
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
    # Whether it comes from an annotation file of the image's own.
    is_sidecar: bool = False
    # Whether it counts only if another row names the image too.
    optional: bool = False
    # Whether it stands for several rows that gave different labels.
    labels_differ: bool = False
    # Whether the image may lie in any folder below that of `uri`.
    anywhere: bool = False
    # The split that the folders of its file name. Those of the image come first.
    folder_split: str | None = None
    class_mask: Blob | None = None
    # The file that holds the image's bytes too, should the image not be there.
    embedded: Blob | None = None
    # Why its file cannot be parsed. That matters only if an image has the file's stem.
    parse_error: str = ""
    # Why the annotation file itself says that the image is not to be written.
    left_out: str = ""

    @property
    def key(self) -> bytes:
        """Rows meet files by name alone, so that a row need not know its image's folder."""
        return key_of(self.uri.rpartition("/")[2])

    def __reduce__(self) -> tuple[Any, ...]:
        # Boxes pickle several times faster as plain tuples.
        boxes = tuple(map(tuple, self.objects))
        return _with_boxes, (self[:_OBJECTS], boxes, self[_OBJECTS + 1 :])


_OBJECTS = AnnotationRow._fields.index("objects")


def _with_boxes(before: tuple, boxes: tuple, after: tuple) -> AnnotationRow:
    return tuple.__new__(AnnotationRow, (*before, tuple(map(as_box, boxes)), *after))


class FileEntry(NamedTuple):
    """A file that a listing saw. It spares the image a request of its own."""

    file: Blob
    # The reason that it is ignored for if no row names it. Empty for one that is not the user's.
    if_unnamed: str = ""
    # The split that its folders name.
    split: str | None = None
    # Whether the user asked for the image, so that it is a loss if no row names it.
    is_wanted: bool = False
    # Whether it should have an annotation file of its own.
    needs_sidecar: bool = False

    @property
    def key(self) -> bytes:
        return key_of(self.file.uri.rpartition("/")[2])


class RecordRow(NamedTuple):
    """An image from a file of records. It is complete, but its id may not be unique."""

    # These are columns of the manifest.
    row: dict[str, Any]
    # Its file and its place there, which are unique.
    place: str

    @property
    def key(self) -> bytes:
        return self.row["id"].encode(errors="surrogatepass")


Joinable = AnnotationRow | FileEntry | RecordRow


def size_of(row: AnnotationRow) -> int:
    return len(row.objects) + len(row.captions) + len(row.labels)


def check_size(row: AnnotationRow, count: int, options: SourceOptions) -> None:
    if count > options.max_objects:
        raise DataError(
            f"{row.origin} gives {row.uri} more than {options.max_objects:,} objects, "
            "labels or captions.\nIf that is right, raise --max_objects."
        )


def folded(name: str) -> str:
    """Windows ignores case, macOS decomposes accents, and web tools write a space as %20."""
    return unicodedata.normalize("NFC", unquote(name)).casefold()


def stem(name: str) -> str:
    return name.rpartition(".")[0] if image_formats.has_image_name(name) else name


def key_of(uri: str) -> bytes:
    """The same for every spelling that may mean one file."""
    return stem(stem(folded(uri))).encode(errors="surrogatepass")


def extension(name: str) -> str:
    return posixpath.splitext(name)[1].lower()
