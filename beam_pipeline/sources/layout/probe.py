"""What is known of an input's files: from its listing, or else by a few requests."""

import copy
import functools
import itertools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources import listing
from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout.roles import Roles
from beam_pipeline.sources.listing import FileBatch, paths
from beam_pipeline.sources.listing.inventory import IMAGE, OTHER, FileGroup, Inventories, Inventory
from beam_pipeline.sources.rows import folded, key_of
from beam_pipeline.sources.scan_result import Diagnostics
from beam_pipeline.sources.tasks import exhaust_at_once
from beam_pipeline.storage.base import is_hidden

# One page of a bucket's listing.
_PAGE = 1000
_HEAD_BYTES = 256_000
_FILES_TO_SNIFF = 3


@dataclass
class _Folder:
    # By their folded names.
    folders: dict[str, str] = field(default_factory=dict)
    # The names of its files, by their keys.
    files: defaultdict[bytes, list[str]] = field(default_factory=lambda: defaultdict(list))
    is_whole: bool = True


class InputProbe:
    def __init__(self, options: SourceOptions, listed: Inventories) -> None:
        self.options = options
        self.is_file = options.input not in listed.by_root
        # The input, or the folder that it lies in.
        self.root = paths.parent(options.input) if self.is_file else options.input
        # Whether absolute addresses in annotation files are looked up.
        self.follows_addresses = True
        # What `include` listed, and the run has yet to see.
        self.included: list[FileBatch | Diagnostics] = []
        self.groups: list[FileGroup] = []
        self._images: list[FileGroup] = []
        self._listed = Inventories(dict(listed.by_root))
        self._is_mask: Callable[[str], bool] = lambda path: False
        self._folders: dict[str, _Folder] = {}
        self.head = functools.cache(self._head)
        self.text = functools.cache(functools.partial(TextFile, encoding=options.encoding))
        for root in sorted(listed.by_root):
            self._learn(listed.by_root[root])

    def inside_only(self) -> "InputProbe":
        """For a file that may be a stray: it must not send requests to somebody's bucket."""
        other = copy.copy(self)
        other.follows_addresses = False
        return other

    def without(self, is_mask: Callable[[str], bool] = lambda path: False) -> "InputProbe":
        """One that takes exactly these files for no images."""
        other = copy.copy(self)
        other._is_mask = is_mask
        other._forget()
        return other

    def _forget(self) -> None:
        for name in ("images", "folders_by_key", "roles", "folders_by_names"):
            self.__dict__.pop(name, None)

    @functools.cached_property
    def images(self) -> list[FileGroup]:
        parts = (group.part(lambda path: not self._is_mask(path)) for group in self._images)
        return [part for part in parts if part.files]

    @functools.cached_property
    def folders_by_key(self) -> dict[bytes, set[str]]:
        """The folders that are known to hold an image with each key."""
        folders_by_key = defaultdict(set)
        for file in (file for group in self.images for file in group.files):
            folder, _, name = file.uri.rpartition("/")
            folders_by_key[key_of(name)].add(folder)
        return dict(folders_by_key)

    @functools.cached_property
    def folders_by_names(self) -> dict[tuple[str | None, tuple[str, ...]], list[str]]:
        """Those that may hold the images, by their split and their own names."""
        folders, root = defaultdict(list), self.options.image_root or self.root
        for group in (group for group in self.images if paths.is_inside(group.folder, root)):
            place = self.roles.place(group.folder)
            folders[place.split, place.names].append(group.folder)
        return dict(folders)

    @property
    def splits(self) -> set[str | None]:
        """Those that the folders of its images name."""
        folders = set().union(*self.folders_by_key.values())
        return {self.roles.place(folder).split for folder in folders}

    @property
    def image_count(self) -> int:
        return sum(group.count for group in self.images)

    @property
    def listed_roots(self) -> list[str]:
        return sorted(self._listed.by_root)

    def is_listed(self, path: str) -> bool:
        return any(paths.is_inside(path, root) for root in self._listed.by_root)

    def include(self, folder: str) -> None:
        """Lists a folder that only an annotation file led to."""
        if self.is_listed(folder):
            return
        task = listing.ScanInput(folder, (*self.options.data_sets, *self._listed.by_root))
        self._listed.add(Inventory(folder))
        for item in exhaust_at_once(task):
            if isinstance(item, Inventory):
                self._listed.add(item)
            elif isinstance(item, FileBatch | Diagnostics):
                self.included.append(item)
        for known in [each for each in self._folders if paths.is_inside(each, folder)]:
            self._folders[known].is_whole = True
        self._learn(self._listed.by_root[folder])
        self._forget()

    def _learn(self, inventory: Inventory) -> None:
        groups = inventory.groups
        unclear = [group for group in groups if group.kind == OTHER]
        verdicts = zip(unclear, storage.parallel_map(_holds_images, unclear), strict=True)
        self._images += [g for g in groups if g.kind == IMAGE] + [
            g for g, holds in verdicts if holds
        ]
        self.groups += groups
        for group in groups:
            for file in group.files:
                folder, name = posixpath.split(file.uri)
                self._known(folder, inventory.root).files[key_of(name)].append(name)
            self._known(group.folder, inventory.root).is_whole &= group.is_whole

    def _known(self, folder: str, root: str) -> _Folder:
        if folder not in self._folders:
            self._folders[folder] = _Folder(is_whole=not self._is_folded(folder))
            if len(folder) > len(root):
                above, name = posixpath.split(folder)
                self._known(above, root).folders[folded(name)] = name
        return self._folders[folder]

    def _is_folded(self, folder: str) -> bool:
        """Whether it lies so deep that the inventory may have none of its files."""
        return any(
            paths.is_inside(folder, root) and folder[len(root) :].count("/") > each.depth
            for root, each in self._listed.by_root.items()
        )

    def _folder(self, folder: str) -> _Folder:
        if folder not in self._folders and self.is_listed(folder):
            return _Folder(is_whole=not self._is_folded(folder))
        if folder not in self._folders:
            folders, files = storage.children(folder or "/", _PAGE)
            seen = self._folders[folder] = _Folder(is_whole=len(folders) + len(files) < _PAGE)
            ours = {listing.excluded_prefix(folder, each) for each in self.options.data_sets}
            names = (n for n in folders if n and not is_hidden(n) and f"{n}/" not in ours)
            seen.folders = {folded(name): name for name in names}
            for entry in files:
                seen.files[key_of(entry.name)].append(entry.name)
        return self._folders[folder]

    @functools.cached_property
    def roles(self) -> Roles:
        options = self.options
        roots = options.image_root, self.root, options.class_masks, paths.parent(self.root)
        inside = options.image_root or self.root
        folders = [f"{g.folder}/" for g in self._images if paths.is_inside(g.folder, inside)]
        siblings = (each.folders.values() for each in self._folders.values())
        return Roles.of(filter(None, roots), paths.common_folder(folders or [""]), siblings)

    def folders(self, folder: str) -> list[str]:
        """The names of the folders in it that may hold input."""
        return sorted(self._folder(folder).folders.values())

    def file_names(self, folder: str) -> list[str]:
        """All that are known."""
        return [name for names in self._folder(folder).files.values() for name in names]

    def holds_anything(self, folder: str) -> bool:
        seen = self._folder(folder)
        return bool(seen.folders or seen.files)

    def files(self, *kinds: str) -> Iterator[Blob]:
        """Those of these kinds that the inventory has, and that are not empty."""
        return (f for g in self.groups if g.kind in kinds for f in g.files if f.size)

    def find(self, folder: str, name: str, is_image: bool = True) -> str | None:
        """The file that the join would take for this name, which may lack its extension."""
        *steps, last = name.split("/")
        for step in steps:
            seen = self._folder(folder)
            if folded(step) not in seen.folders and seen.is_whole:
                return None
            folder = storage.join(folder, seen.folders.get(folded(step), step))
        seen, key = self._folder(folder), key_of(last)
        if folder in self.folders_by_key.get(key, ()) or not (is_image and self.is_listed(folder)):
            names = sorted(seen.files.get(key, ()), key=lambda each: (each != last, each))
            files = (storage.join(folder, each) for each in names)
            if found := next(itertools.filterfalse(self._is_mask, files), None):
                return found
        if seen.is_whole:
            return None
        endings = {""}
        if is_image and not image_formats.has_image_name(last):
            usual = [n for each in seen.files.values() for n in each] or self._some_images()
            endings |= {posixpath.splitext(n)[1] for n in usual if image_formats.has_image_name(n)}
        tried = (storage.join(folder, last + ending) for ending in sorted(endings, reverse=True))
        return next(filter(storage.stat, itertools.filterfalse(self._is_mask, tried)), None)

    def _some_images(self) -> list[str]:
        return [group.files[0].uri for group in self.images]

    def start_of(self, path: str) -> TextFile:
        """For a file that may be a vast stray, and is not to be searched for its encoding."""
        start = storage.read(path, 0, _HEAD_BYTES)
        return TextFile(path, self.options.encoding or text.encoding_of(start))

    def _head(self, path: str) -> str:
        return text.preview(storage.read(path, 0, _HEAD_BYTES), self.options.encoding)


def is_image(file: Blob) -> bool:
    """By its first bytes."""
    length = min(file.size, image_formats.HEAD_BYTES)
    return bool(length and image_formats.format_of(storage.read(file.uri, 0, length)))


def _holds_images(group: FileGroup) -> bool:
    return any(map(is_image, group.files[:_FILES_TO_SNIFF]))
