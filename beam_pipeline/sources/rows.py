"""The items that go into the join, and the file name keys by which the join matches them."""

import posixpath
import unicodedata
from typing import Any, NamedTuple
from urllib.parse import unquote

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box, DeclaredSize, image_formats


class AnnotationRow(NamedTuple):
    """What an annotation file says about one image.

    An image may have several rows, which the join merges. An image without any is not written.
    """

    # The image's path as the annotation file spells it, until a `PathResolver` turns it into a full
    # address. It may lack the file extension.
    uri: str
    # The annotation file, and the row's line and number in that file. The join sorts rows by file
    # and number, so the order in which they arrive does not matter.
    origin: str = ""
    line: int = 0
    row: int = 0
    # With None, the image's folders decide the split. With "", --splits decides.
    split: str | None = None
    labels: tuple[str, ...] = ()
    objects: tuple[Box, ...] = ()
    # The size of the image according to the annotation file.
    declared: DeclaredSize | None = None
    captions: tuple[str, ...] = ()
    # The number that the annotation file gives the image, such as COCO's image id.
    source_id: int | None = None
    # The value of the --group_by column.
    group: str | None = None
    # The name and the value of each column in --keep_columns.
    columns: tuple[tuple[str, str], ...] = ()
    # The reject reason and its detail, if the image must be rejected.
    problem: tuple[str, str] | None = None
    # The image's id is its address without this many leading characters.
    id_start: int = 0
    # The start of the written path that was cut off to find the image under another root.
    old_root: str = ""
    # Whether the row comes from a file that annotates only this image.
    is_sidecar: bool = False
    # Whether the image is written only if another row, which is not optional, names it too.
    optional: bool = False
    # Whether this row was merged from several rows that gave different labels.
    labels_differ: bool = False
    # Whether the image may lie in any folder below the folder of `uri`.
    anywhere: bool = False
    # The split that the annotation file's folders name. The image's own folders take precedence.
    folder_split: str | None = None
    class_mask: Blob | None = None
    # An annotation file that also holds the image's bytes. It is used if the image is missing.
    embedded: Blob | None = None
    # Why the annotation file cannot be parsed. This is an error only if an image has the same stem.
    parse_error: str = ""
    # The reason, if the annotation file itself says that the image must not be written.
    left_out: str = ""
    # Whether the reader has gathered the image's annotations, so none is worth waiting for.
    is_gathered: bool = False

    @property
    def key(self) -> bytes:
        """Returns the join key, which comes from the image's file name.

        The folder is no part of the key, so a row does not need to know where its image lies.
        """
        return key_of(self.uri.rpartition("/")[2])


class FileEntry(NamedTuple):
    """A listed file that may be an image.

    The listing gives the file's size and version, which saves one storage request for each image.
    """

    file: Blob
    # The reason to report for ignoring the file if no row names it. It is empty for a file that is
    # not part of the user's input, and such a file is not reported.
    ignore_reason: str = ""
    # The split that the file's folders name.
    split: str | None = None
    # Whether the user asked for the image, so that it counts as a loss if no row names it.
    is_wanted: bool = False
    # Whether the image should have an annotation file of its own.
    needs_sidecar: bool = False
    # Whether the image lies in a folder that has no class masks at all.
    may_lack_mask: bool = False

    @property
    def key(self) -> bytes:
        """Returns the join key, which comes from the file's name without its folder."""
        return key_of(self.file.uri.rpartition("/")[2])


class RecordRow(NamedTuple):
    """An image from a record file.

    The row is complete. It goes through the join only because its id may not be unique.
    """

    # The values of the manifest's columns.
    row: dict[str, Any]
    # The record file and the record's position in it, which together are unique.
    place: str

    @property
    def key(self) -> bytes:
        """Returns the join key, which is the image's id."""
        return self.row["id"].encode(errors="surrogatepass")


class ExtractedRow(NamedTuple):
    """What `extract` wrote beside a file because its format cannot hold it. It adds no image."""

    uri: str
    # The file that the row is in.
    origin: str
    # The size that the image's file had, in bytes.
    size: int | None = None
    id: str = ""
    fold: str | None = None
    group: str | None = None
    source_id: int | None = None
    columns: tuple[tuple[str, str], ...] = ()
    labels: tuple[str, ...] = ()
    captions: tuple[str, ...] = ()
    # Each object as the format shows it, or None if it cannot, and as it really is.
    objects: tuple[tuple[Box | None, Box], ...] = ()
    lacks_class_mask: bool = False

    @property
    def key(self) -> bytes:
        """Returns the join key, which comes from the file's name without its folder."""
        return key_of(self.uri.rpartition("/")[2])


Joinable = AnnotationRow | FileEntry | RecordRow | ExtractedRow


def count_annotations(row: AnnotationRow) -> int:
    """Returns how many objects, captions and labels the row has in all."""
    return len(row.objects) + len(row.captions) + len(row.labels)


def check_size(row: AnnotationRow, count: int, options: SourceOptions) -> None:
    """Raises DataError, naming the row's file and image, if `count` is over --max_objects."""
    if count > options.max_objects:
        raise DataError(
            f"{row.origin} gives {row.uri} more than {options.max_objects:,} objects, "
            "labels or captions.\nIf that is right, raise --max_objects."
        )


def folded(name: str) -> str:
    """Returns the name URL-decoded, with composed accents, and in lower case.

    Windows ignores case, macOS decomposes accents, and web tools write a space as %20.
    """
    return unicodedata.normalize("NFC", unquote(name)).casefold()


def stem(name: str) -> str:
    """Returns the name without its image extension. Any other extension stays."""
    return name.rpartition(".")[0] if image_formats.has_image_name(name) else name


def key_of(uri: str) -> bytes:
    """Returns a key that is equal for all spellings that may mean the same file.

    The key is the folded name without up to two image extensions, as in `cat.jpg.png`.
    """
    return stem(stem(folded(uri))).encode(errors="surrogatepass")


def extension(name: str) -> str:
    """Returns the name's extension in lower case with its dot, or "" if there is none."""
    return posixpath.splitext(name)[1].lower()
