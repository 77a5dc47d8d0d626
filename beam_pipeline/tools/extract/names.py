"""Turns ids and class names, which may hold any text, into safe paths inside the output."""

import hashlib
import posixpath
import re
from collections.abc import Iterable

from beam_pipeline.sample import image_formats
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.storage.base import is_hidden

# The suffixes that suit each format. The first is used if a name has none of them.
_SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "GIF": (".gif",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif"),
    "JPEG2000": (".jp2",),
    "PPM": (".ppm", ".pgm", ".pbm"),
}
# The suffixes of all files that `extract` writes.
_FILE_SUFFIXES = (*image_formats.SUFFIXES, ".json", ".jsonl", ".txt", ".csv", ".parquet")
# These limits are in UTF-8 bytes. A "part" is one folder name or file name in a path.
_LONGEST_PART = 180
_LONGEST_PATH = 700
# A part that is too long keeps this many bytes, followed by a hash.
_KEPT_OF_A_LONG_PART = _LONGEST_PART - 20
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x1f\x7f/\\:]")


def safe_part(name: str) -> str:
    """Returns any text as a folder or file name that is valid, short enough and not hidden."""
    part = _UNSAFE_CHARACTER.sub("_", name)
    encoded = part.encode()
    if len(encoded) > _LONGEST_PART:
        start = encoded[:_KEPT_OF_A_LONG_PART].decode(errors="ignore")
        part = f"{start}~{hashlib.sha256(encoded).hexdigest()[:8]}"
    if is_hidden(part) or not part:
        return f"_{part}"
    return part


def safe_parts(image_id: str) -> list[str]:
    """Returns an id split into safe path parts. An id too long for a path becomes one part."""
    parts = [safe_part(name) for name in image_id.split("/") if name] or ["_"]
    if len("/".join(parts).encode()) >= _LONGEST_PATH:
        return [safe_part(image_id)]
    return parts


def class_folders(classes: Iterable[str]) -> dict[str, str]:
    """Returns a distinct, safe folder name for each class."""
    unique = _UniqueNames()
    return {name: unique.take(_as_folder(safe_part(name))) for name in classes}


def _as_folder(part: str) -> str:
    """Returns a folder name, with "_" appended if it could clash with the name of a file."""
    return f"{part}_" if part.lower().endswith(_FILE_SUFFIXES) else part


def in_class_folders(image_id: str, split: str | None, label: str | None) -> list[str]:
    """Returns the path parts of an image in the layout `split/label/name`.

    A split or a label that is None gets no folder. If the id already has a folder for the split,
    such as "val", its spelling is kept. The id's folders below its class folder are kept too.
    """
    *folders, name = safe_parts(image_id)
    split_folder = None
    if split:
        split_folder = next((folder for folder in folders if split_named(folder) == split), split)
    parts = [split_folder] if split_folder else []
    if label is None:
        if split_folder in folders:
            folders = folders[folders.index(split_folder) + 1 :]
        # `convert` would read a folder as a class, so the folders become part of the file name.
        return [*parts, safe_part("_".join([*folders, name]))]
    class_folder = safe_part(label)
    subfolders = []
    if class_folder in folders:
        subfolders = folders[folders.index(class_folder) + 1 :]
    return [*parts, class_folder, *subfolders, name]


class _UniqueNames:
    """A source of names that are distinct even on a disk that ignores case."""

    def __init__(self) -> None:
        # For each name that is taken, the last number that a repeat of it was given.
        self._last_number: dict[str, int] = {}

    def take(self, name: str) -> str:
        """Reserves and returns the name, with ~2, ~3 and so on appended if it is already taken."""
        key = name.casefold()
        candidate = name
        while candidate.casefold() in self._last_number:
            self._last_number[key] += 1
            candidate = f"{name}~{self._last_number[key]}"
        self._last_number[candidate.casefold()] = 1
        return candidate


class Paths:
    """A source of image paths that are distinct even on a disk that ignores case."""

    def __init__(self) -> None:
        self._stems = _UniqueNames()

    def new(self, parts: list[str], image_format: str) -> str:
        """Reserves and returns an unused path of these parts, with a suffix that suits the format.

        Paths also differ without their suffixes, because masks are paired with images by stem.
        """
        suffixes = _SUFFIXES_BY_FORMAT[image_format]
        folders = map(_as_folder, parts[:-1])
        stem, suffix = posixpath.splitext("/".join([*folders, parts[-1]]))
        if suffix.lower() not in suffixes:
            # Another image format's suffix is replaced, and any other ending is part of the name.
            if not image_formats.has_image_name(suffix):
                stem += suffix
            suffix = suffixes[0]
        return self._stems.take(stem) + suffix
