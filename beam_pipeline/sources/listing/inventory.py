"""What a listing saw: a count and a few files of each kind in each folder."""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources.rows import extension

IMAGE, OTHER = "image", "other"
TEXT_KINDS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".cls")
# Others are counted together, so that the kinds stay few.
_KINDS = {
    *TEXT_KINDS,
    *(".md", ".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".pdf", ".svg", ".mp4", ".mov", ".dcm"),
    *(".npy", ".mat", ".parquet", ".tfrecord", ".tfrec", ".jxl", ".psd", ".xls", ".xlsx"),
    ".pbtxt",
}
_FILES_BY_STEM, _LARGEST_FILES = 64, 4
_MOST_GROUPS = 2500
_MOST_PREVIEWS, _DWARFS = 3, 100


def kind_of(name: str) -> str:
    """A file of the kind OTHER may still be an image, by its first bytes."""
    if image_formats.has_image_name(name):
        return IMAGE
    return kind if (kind := extension(name)) in _KINDS else OTHER


def _rank(file: Blob) -> tuple[int, str]:
    """By stem, so that the files kept of a folder of labels are those kept of their images."""
    name = file.uri.rpartition("/")[2].lower()
    return zlib.crc32((name.rpartition(".")[0] or name).encode(errors="surrogatepass")), file.uri


@dataclass
class FileCounts:
    """Of a folder or an archive: whether its images are loose, or lie in containers."""

    images: int = 0
    image_bytes: int = 0
    container_bytes: int = 0

    def add(self, size: int, is_image: bool, is_container: bool) -> None:
        self.images += is_image
        self.image_bytes += size * is_image
        self.container_bytes += max(size, 1) * is_container

    @property
    def has_images(self) -> bool:
        return self.images > _MOST_PREVIEWS

    @property
    def are_in_containers(self) -> bool:
        """A README's few pictures do not count."""
        return not self.has_images and self.container_bytes > _DWARFS * self.image_bytes


@dataclass
class FileGroup:
    """The files of one kind in one folder."""

    folder: str
    kind: str
    count: int = 0
    files: list[Blob] = field(default_factory=list)
    # Whether the files of all folders below belong to it too.
    is_deep: bool = False

    @property
    def is_whole(self) -> bool:
        return self.count == len(self.files)

    def part(self, keeps: Callable[[str], bool]) -> "FileGroup":
        files = [file for file in self.files if keeps(file.uri)]
        return replace(self, files=files, count=self.count * len(files) // len(self.files))

    def add(self, files: list[Blob], count: int) -> None:
        self.count += count
        # An archive may repeat a name.
        files = list({file.uri: file for file in sorted(self.files + files)}.values())
        self.files = heapq.nsmallest(_FILES_BY_STEM, files, key=_rank)
        if self.kind != IMAGE:
            # The one file that annotates all images is larger than those that annotate one.
            largest = heapq.nlargest(_LARGEST_FILES, files, key=lambda f: (f.size, f.uri))
            self.files += [file for file in largest if file not in self.files]


@dataclass
class Inventory:
    """Of one root. Bounded in size, and merged in any order with the same result."""

    root: str
    # Folders that lie deeper count towards the one at this depth. It falls as they get too many.
    depth: int = 64
    _groups: dict[tuple[tuple[str, ...], str], FileGroup] = field(default_factory=dict)

    @classmethod
    def of(cls, root: str, files: list[Blob]) -> Self:
        inventory, start, alike = cls(root), len(root.rstrip("/")) + 1, defaultdict(list)
        for file in files:
            folder, _, name = file.uri[start:].rpartition("/")
            alike[folder, kind_of(name)].append(file)
        for (folder, kind), each in alike.items():
            inventory._add(tuple(folder.split("/")) if folder else (), kind, each, len(each))
        return inventory

    @property
    def files(self) -> int:
        return sum(group.count for group in self._groups.values())

    @property
    def groups(self) -> list[FileGroup]:
        return [self._groups[key] for key in sorted(self._groups)]

    def merge(self, other: Self) -> None:
        if other.depth < self.depth:
            self._fold(other.depth)
        self._add_all(other._groups)
        while len(self._groups) > _MOST_GROUPS:
            self._fold(max(len(steps) for steps, _ in self._groups) - 1)

    def _fold(self, depth: int) -> None:
        groups, self._groups, self.depth = self._groups, {}, depth
        self._add_all(groups)

    def _add_all(self, groups: dict[tuple[tuple[str, ...], str], FileGroup]) -> None:
        for (steps, kind), group in groups.items():
            self._add(steps, kind, group.files, group.count)

    def _add(self, steps: tuple[str, ...], kind: str, files: list[Blob], count: int) -> None:
        steps = steps[: self.depth]
        if (steps, kind) not in self._groups:
            folder = "/".join((self.root.rstrip("/"), *steps))
            self._groups[steps, kind] = FileGroup(folder, kind, is_deep=len(steps) == self.depth)
        self._groups[steps, kind].add(files, count)


@dataclass
class ListingSize:
    """How many files were listed, for steps that need no more of the inventories."""

    files: int = 0

    def add(self, listed: Inventory | Self) -> None:
        self.files += listed.files

    merge = add


@dataclass
class Inventories:
    """Of each root that was listed."""

    by_root: dict[str, Inventory] = field(default_factory=dict)

    @property
    def files(self) -> int:
        return sum(each.files for each in self.by_root.values())

    def add(self, inventory: Inventory) -> None:
        self.by_root.setdefault(inventory.root, Inventory(inventory.root)).merge(inventory)

    def merge(self, other: Self) -> None:
        for inventory in other.by_root.values():
            self.add(inventory)
