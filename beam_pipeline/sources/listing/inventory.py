"""A small summary of a listing: for each folder and kind of file, a count and a few examples."""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources.rows import extension

# A file's kind is one of these two, or else its extension.
IMAGE = "image"
OTHER = "other"
# The kinds of file in which trainers and tagging tools keep the captions of one image.
CAPTION_KINDS = (
    *(".txt", ".text", ".caption", ".captions", ".cap", ".desc", ".description", ".prompt"),
    *(".tags", ".wd14", ".wd14_cap"),
)
# The kinds of file that may hold annotations.
TEXT_KINDS = (
    *CAPTION_KINDS,
    *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".cls", ".token"),
)
# Files with any other extension have the kind OTHER, so that there are only a few kinds.
_KNOWN_EXTENSIONS = {
    *TEXT_KINDS,
    *(".md", ".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".pdf", ".svg", ".mp4", ".mov", ".dcm"),
    *(".npy", ".mat", ".parquet", ".tfrecord", ".tfrec", ".jxl", ".psd", ".xls", ".xlsx"),
    ".pbtxt",
}
# A group keeps this many example files, chosen by a hash of their stems.
_EXAMPLES_PER_GROUP = 64
# A group of files that are not images also keeps this many of its largest files.
_LARGEST_FILES = 4
# An inventory with more groups than this merges its deepest folders into their parents.
_MAX_GROUPS = 2500
# Up to this many images beside containers may be mere illustrations, such as those of a README.
_MAX_ILLUSTRATIONS = 3
# The containers must also be over this many times as large as those images.
_MIN_CONTAINER_TO_IMAGE_RATIO = 100

# The parts of a folder's path below the root, and a kind of file.
_GroupKey = tuple[tuple[str, ...], str]


def kind_of(name: str) -> str:
    """Returns IMAGE, a known extension such as ".json", or OTHER, judging by the name alone.

    A file of the kind OTHER may still turn out to be an image when its first bytes are read.
    """
    if image_formats.has_image_name(name):
        return IMAGE
    kind = extension(name)
    return kind if kind in _KNOWN_EXTENSIONS else OTHER


def _example_sort_key(file: Blob) -> tuple[int, str]:
    """Returns a hash of the file's stem, and its address to break ties.

    With this order, the examples of a folder of labels belong to the examples of their images.
    """
    name = file.uri.rpartition("/")[2].lower()
    stem = name.rpartition(".")[0] or name
    if "." in stem and stem.endswith(image_formats.SUFFIXES):
        # `cat.jpg.txt` belongs to `cat.jpg`.
        stem = stem.rpartition(".")[0]
    # `gt_cat.txt` belongs to `cat.jpg`.
    stem = stem.removeprefix("gt_")
    return zlib.crc32(stem.encode(errors="surrogatepass")), file.uri


@dataclass
class FileCounts:
    """Counts that show whether the images of a folder or archive are loose or lie in containers."""

    images: int = 0
    image_bytes: int = 0
    container_bytes: int = 0

    def add(self, size: int, is_image: bool, is_container: bool) -> None:
        """Counts one file. An empty container counts as one byte, so that it is still noticed."""
        if is_image:
            self.images += 1
            self.image_bytes += size
        if is_container:
            self.container_bytes += max(size, 1)

    @property
    def has_images(self) -> bool:
        """Returns whether there are more loose images than a README would have."""
        return self.images > _MAX_ILLUSTRATIONS

    @property
    def are_in_containers(self) -> bool:
        """Returns whether there are containers, and at most a few small images beside them."""
        if self.has_images:
            return False
        return self.container_bytes > _MIN_CONTAINER_TO_IMAGE_RATIO * self.image_bytes


@dataclass
class FileGroup:
    """The number of files of one kind in one folder, and a few of them as examples."""

    folder: str
    kind: str
    count: int = 0
    # The examples.
    files: list[Blob] = field(default_factory=list)
    # Whether the group also counts the files in all folders below `folder`.
    is_deep: bool = False

    @property
    def is_whole(self) -> bool:
        """Returns whether the examples are all of the group's files."""
        return self.count == len(self.files)

    def uris_by_folder(self) -> dict[str, list[str]]:
        """Returns the addresses of the examples by their folders. Only a deep group has several."""
        if not self.is_deep:
            return {self.folder: [file.uri for file in self.files]}
        uris = defaultdict(list)
        for file in self.files:
            uris[file.uri.rpartition("/")[0]].append(file.uri)
        return uris

    def part(self, keeps: Callable[[str], bool]) -> "FileGroup":
        """Returns a copy with only the examples whose addresses pass `keeps`.

        The copy's count is an estimate, from the share of the examples that passed.
        """
        files = [file for file in self.files if keeps(file.uri)]
        return replace(self, files=files, count=self.count * len(files) // len(self.files))

    def add(self, files: list[Blob], count: int) -> None:
        """Counts `count` more files, and chooses the examples again from the old and new ones."""
        self.count += count
        # An archive may repeat a name.
        files_by_uri = {file.uri: file for file in sorted(self.files + files)}
        files = list(files_by_uri.values())
        self.files = heapq.nsmallest(_EXAMPLES_PER_GROUP, files, key=_example_sort_key)
        if self.kind != IMAGE:
            # A file that annotates all images is larger than the files that each annotate one.
            largest = heapq.nlargest(_LARGEST_FILES, files, key=lambda file: (file.size, file.uri))
            self.files += [file for file in largest if file not in self.files]


@dataclass
class Inventory:
    """The file groups below one root folder.

    An inventory stays small however many files there are. Merging gives the same result in any
    order.
    """

    root: str
    # Files in deeper folders count towards their ancestor at this depth. The depth is lowered when
    # there are too many groups.
    depth: int = 64
    _groups: dict[_GroupKey, FileGroup] = field(default_factory=dict)

    @classmethod
    def of(cls, root: str, files: list[Blob]) -> Self:
        """Returns the inventory of these files, which must all lie below `root`."""
        relative_start = len(root.rstrip("/")) + 1
        files_by_group = defaultdict(list)
        for file in files:
            folder, _, name = file.uri[relative_start:].rpartition("/")
            files_by_group[folder, kind_of(name)].append(file)

        inventory = cls(root)
        for (folder, kind), group_files in files_by_group.items():
            folder_parts = tuple(folder.split("/")) if folder else ()
            inventory._add(folder_parts, kind, group_files, len(group_files))
        return inventory

    @property
    def files(self) -> int:
        """Returns the number of files below the root."""
        return sum(group.count for group in self._groups.values())

    @property
    def groups(self) -> list[FileGroup]:
        """Returns the groups, sorted by folder and kind."""
        return [self._groups[key] for key in sorted(self._groups)]

    def merge(self, other: Self) -> None:
        """Adds another inventory of the same root, and lowers `depth` if groups get too many."""
        if other.depth < self.depth:
            self._limit_depth(other.depth)
        self._add_all(other._groups)
        while len(self._groups) > _MAX_GROUPS:
            deepest = max(len(folder_parts) for folder_parts, _ in self._groups)
            self._limit_depth(deepest - 1)

    def _limit_depth(self, depth: int) -> None:
        old_groups = self._groups
        self._groups = {}
        self.depth = depth
        self._add_all(old_groups)

    def _add_all(self, groups: dict[_GroupKey, FileGroup]) -> None:
        for (folder_parts, kind), group in groups.items():
            self._add(folder_parts, kind, group.files, group.count)

    def _add(self, folder_parts: tuple[str, ...], kind: str, files: list[Blob], count: int) -> None:
        """Adds files and their count to the group of a folder and a kind, which is made if new.

        A folder that lies deeper than `depth` counts as its ancestor at that depth.
        """
        folder_parts = folder_parts[: self.depth]
        key = folder_parts, kind
        if key not in self._groups:
            folder = "/".join((self.root.rstrip("/"), *folder_parts))
            self._groups[key] = FileGroup(folder, kind, is_deep=len(folder_parts) == self.depth)
        self._groups[key].add(files, count)


@dataclass
class ListingSize:
    """The number of listed files, for steps that need nothing else from the inventories."""

    files: int = 0

    def add(self, listed: Inventory | Self) -> None:
        """Adds the number of files in an inventory or in another `ListingSize`."""
        self.files += listed.files

    merge = add


@dataclass
class Inventories:
    """One inventory for each root folder that was listed."""

    by_root: dict[str, Inventory] = field(default_factory=dict)

    @property
    def files(self) -> int:
        """Returns the number of files below all roots."""
        return sum(inventory.files for inventory in self.by_root.values())

    def add(self, inventory: Inventory) -> None:
        """Merges an inventory into the one for its root."""
        merged = self.by_root.setdefault(inventory.root, Inventory(inventory.root))
        merged.merge(inventory)

    def merge(self, other: Self) -> None:
        """Merges each of the other's inventories into the one for its root."""
        for inventory in other.by_root.values():
            self.add(inventory)
