"""Answers questions about an input's files, from its listing or else by a few requests."""

import copy
import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources import listing
from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout.roles import Roles
from beam_pipeline.sources.listing import FileBatch, paths
from beam_pipeline.sources.listing.inventory import IMAGE, OTHER, FileGroup, Inventories, Inventory
from beam_pipeline.sources.rows import folded, key_of
from beam_pipeline.sources.scan_result import Diagnostics
from beam_pipeline.sources.tasks import exhaust_in_parallel
from beam_pipeline.storage.base import is_hidden

# The number of names on one page of a bucket's listing.
_PAGE = 1000
_HEAD_BYTES = 256_000
_FILES_TO_SNIFF = 3


@dataclass
class _Folder:
    """What is known of the contents of one folder."""

    # The names of its subfolders, by their `folded` form.
    folders: dict[str, str] = field(default_factory=dict)
    # The names of its files, by their `key_of`.
    files: defaultdict[bytes, list[str]] = field(default_factory=lambda: defaultdict(list))
    # Whether those are all of its contents.
    is_whole: bool = True


class InputProbe:
    """A view of an input's files, from which the layout and the format are worked out.

    The probe starts from the inventories, which hold a sample of the files in each listed folder.
    It makes a request to storage only where they cannot answer a question.
    """

    def __init__(self, options: SourceOptions, listed: Inventories) -> None:
        self.options = options
        # Whether the input is a single file, and not a folder.
        self.is_file = options.input not in listed.by_root
        # The input, or the folder that it lies in.
        self.root = paths.parent(options.input) if self.is_file else options.input
        # Whether absolute addresses in annotation files are looked up.
        self.follows_addresses = True
        # What `include` has listed. The caller must pass this on to the rest of the run.
        self.included: list[FileBatch | Diagnostics] = []
        # The splits that the input names, and that `splits_to_divide` has left to --splits.
        self.divided_splits: set[str | None] = set()
        # The files of every kind, with a group for each folder and kind.
        self.groups: list[FileGroup] = []
        self._images_and_masks: list[FileGroup] = []
        self._listed = Inventories(dict(listed.by_root))
        self._is_mask: Callable[[str], bool] = lambda path: False
        self._folders: dict[str, _Folder] = {}
        # `head(path)` returns the start of a file as text, and `text(path)` returns a `TextFile`.
        self.head = functools.cache(self._read_head)
        self.text = functools.cache(functools.partial(TextFile, encoding=options.encoding))
        for root in sorted(listed.by_root):
            self._add_inventory(listed.by_root[root])

    def splits_to_divide(self, named: set[str | None]) -> set[str | None]:
        """Returns those of the input's splits whose images --splits assigns to splits again.

        That is the training split, if --splits asks for another split that is not among the
        `named`. Kaggle's `train.csv`, for example, is all the labelled data, and --splits is there
        to divide it.
        """
        if not self.options.splits.keys() - {TRAIN} - named:
            return set()
        self.divided_splits |= named & {TRAIN}
        return {TRAIN}

    def inside_only(self) -> "InputProbe":
        """Returns a copy that does not look up absolute addresses.

        It is meant for a file that may be a stray, which must not cause requests to somebody
        else's bucket.
        """
        probe = copy.copy(self)
        probe.follows_addresses = False
        return probe

    def with_options(self, options: SourceOptions) -> "InputProbe":
        """Returns a copy for trying other options, which shares what was read and listed."""
        probe = self.without()
        probe.options = options
        return probe

    def without(self, is_mask: Callable[[str], bool] = lambda path: False) -> "InputProbe":
        """Returns a copy that treats the files for which `is_mask` is true as masks, not images.

        This replaces any earlier rule, so `without()` treats no file as a mask.
        """
        probe = copy.copy(self)
        probe._is_mask = is_mask
        probe._clear_cached_properties()
        return probe

    def hiding(self, is_left_out: Callable[[str], bool]) -> "InputProbe":
        """Returns a copy in which these files belong to no group, because they are read apart."""

        def others(groups: list[FileGroup]) -> list[FileGroup]:
            parts = (group.part(lambda path: not is_left_out(path)) for group in groups)
            return [part for part in parts if part.files]

        probe = self.without()
        probe.groups = others(self.groups)
        probe._images_and_masks = others(self._images_and_masks)
        return probe

    def _clear_cached_properties(self) -> None:
        for name in ("images", "folders_by_key", "roles", "folders_by_names"):
            self.__dict__.pop(name, None)

    @functools.cached_property
    def images(self) -> list[FileGroup]:
        """Returns the groups of images, without any masks. No group is empty."""
        parts = (
            group.part(lambda path: not self._is_mask(path)) for group in self._images_and_masks
        )
        return [part for part in parts if part.files]

    @functools.cached_property
    def folders_by_key(self) -> dict[bytes, set[str]]:
        """Maps the `key_of` each known image's name to the folders that hold such an image."""
        folders = defaultdict(set)
        for group in self.images:
            for file in group.files:
                folder, _, name = file.uri.rpartition("/")
                folders[key_of(name)].add(folder)
        return dict(folders)

    @functools.cached_property
    def folders_by_names(self) -> dict[tuple[str | None, tuple[str, ...]], list[str]]:
        """Maps the `split` and `names` of a parsed path to the image folders with such a path."""
        root = self.options.image_root or self.root
        folders = defaultdict(list)
        for group in self.images:
            if paths.is_inside(group.folder, root):
                parsed = self.roles.parse_path(group.folder)
                folders[parsed.split, parsed.names].append(group.folder)
        return dict(folders)

    @property
    def splits(self) -> set[str | None]:
        """Returns the splits that the image folders name, with None for a folder without one."""
        folders = set().union(*self.folders_by_key.values())
        return {self.roles.parse_path(folder).split for folder in folders}

    @property
    def image_count(self) -> int:
        """Returns the number of listed images, which is an estimate if masks lie among them."""
        return sum(group.count for group in self.images)

    @property
    def listed_roots(self) -> list[str]:
        """Returns the folders whose whole trees have been listed, in sorted order."""
        return sorted(self._listed.by_root)

    def is_listed(self, path: str) -> bool:
        """Tells whether a path lies in one of the `listed_roots`."""
        return any(paths.is_inside(path, root) for root in self._listed.by_root)

    def include(self, folder: str) -> None:
        """Lists a folder that only an annotation file led to, unless it is already listed.

        The probe then knows the folder's files, and `included` holds the listing.
        """
        if self.is_listed(folder):
            return
        task = listing.ScanInput(folder, (*self.options.data_sets, *self._listed.by_root))
        self._listed.add(Inventory(folder))
        for item in exhaust_in_parallel(task):
            if isinstance(item, Inventory):
                self._listed.add(item)
            elif isinstance(item, FileBatch | Diagnostics):
                self.included.append(item)
        for path, contents in self._folders.items():
            if paths.is_inside(path, folder):
                contents.is_whole = True
        self._add_inventory(self._listed.by_root[folder])
        self._clear_cached_properties()

    def _add_inventory(self, inventory: Inventory) -> None:
        """Records an inventory's groups and folders, and which of the groups hold images.

        For files without a known extension, that is judged by their content.
        """
        groups = inventory.groups
        image_groups = [group for group in groups if group.kind == IMAGE]
        # Files without a known extension may be images too.
        unclear = [group for group in groups if group.kind == OTHER]
        verdicts = storage.parallel_map(_holds_images, unclear)
        for group, holds_images in zip(unclear, verdicts, strict=True):
            if holds_images:
                image_groups.append(group)
        self._images_and_masks += image_groups
        self.groups += groups
        for group in groups:
            for file in group.files:
                folder, name = posixpath.split(file.uri)
                self._add_folder(folder, inventory.root).files[key_of(name)].append(name)
            self._add_folder(group.folder, inventory.root).is_whole &= group.is_whole

    def _add_folder(self, folder: str, root: str) -> _Folder:
        """Returns a listed folder's entry, and adds it and its parents if they are new."""
        if folder not in self._folders:
            self._folders[folder] = _Folder(is_whole=not self._is_below_inventory(folder))
            if len(folder) > len(root):
                parent, name = posixpath.split(folder)
                self._add_folder(parent, root).folders[folded(name)] = name
        return self._folders[folder]

    def _is_below_inventory(self, folder: str) -> bool:
        """Tells whether a folder lies so deep that the inventory may have none of its files."""
        return any(
            paths.is_inside(folder, root) and folder[len(root) :].count("/") > inventory.depth
            for root, inventory in self._listed.by_root.items()
        )

    def _contents(self, folder: str) -> _Folder:
        """Returns what is known of a folder. Outside the listing, one page of it is requested."""
        if folder in self._folders:
            return self._folders[folder]
        if self.is_listed(folder):
            return _Folder(is_whole=not self._is_below_inventory(folder))
        subfolders, files = storage.children(folder or "/", _PAGE)
        contents = _Folder(is_whole=len(subfolders) + len(files) < _PAGE)
        self._folders[folder] = contents
        excluded = {listing.excluded_prefix(folder, path) for path in self.options.data_sets}
        for name in subfolders:
            if name and not is_hidden(name) and f"{name}/" not in excluded:
                contents.folders[folded(name)] = name
        for entry in files:
            contents.files[key_of(entry.name)].append(entry.name)
        return contents

    @functools.cached_property
    def roles(self) -> Roles:
        """Returns the `Roles` that interpret the paths of this input."""
        options = self.options
        roots = options.image_root, self.root, options.class_masks, paths.parent(self.root)
        image_root = options.image_root or self.root
        image_folders = [
            f"{group.folder}/"
            for group in self._images_and_masks
            if paths.is_inside(group.folder, image_root)
        ]
        top = paths.common_folder(image_folders or [""])
        siblings = (contents.folders.values() for contents in self._folders.values())
        return Roles.from_siblings(filter(None, roots), top, siblings)

    def folders(self, folder: str) -> list[str]:
        """Returns the sorted names of a folder's known subfolders that may hold input."""
        return sorted(self._contents(folder).folders.values())

    def file_names(self, folder: str) -> list[str]:
        """Returns the names of a folder's known files, which for a large folder are a sample."""
        return [name for names in self._contents(folder).files.values() for name in names]

    def holds_anything(self, folder: str) -> bool:
        """Tells whether any file or subfolder of a folder is known."""
        contents = self._contents(folder)
        return bool(contents.folders or contents.files)

    def files(self, *kinds: str) -> Iterator[Blob]:
        """Yields the files of these kinds that are in the inventory and are not empty."""
        for group in self.groups:
            if group.kind in kinds:
                yield from (file for file in group.files if file.size)

    def find(self, folder: str, name: str, is_image: bool = True) -> str | None:
        """Returns the file that the join would match to a name, or None if there is none.

        The name is relative to `folder`. It may have subfolders, differ in case, or lack its
        extension. A mask is never returned.
        """
        *subfolders, file_name = name.split("/")
        for subfolder in subfolders:
            contents = self._contents(folder)
            if folded(subfolder) not in contents.folders and contents.is_whole:
                return None
            folder = storage.join(folder, contents.folders.get(folded(subfolder), subfolder))

        contents = self._contents(folder)
        key = key_of(file_name)
        is_known_image = folder in self.folders_by_key.get(key, ())
        # In a listed folder it is known which files are images, and no other file may pass for one.
        if is_known_image or not (is_image and self.is_listed(folder)):
            matches = contents.files.get(key, ())
            # The exact spelling comes first.
            for match in sorted(matches, key=lambda match: (match != file_name, match)):
                path = storage.join(folder, match)
                if not self._is_mask(path):
                    return path
        if contents.is_whole:
            return None
        return self._find_by_request(folder, file_name, is_image)

    def _find_by_request(self, folder: str, file_name: str, is_image: bool) -> str | None:
        """Asks storage for a file, and returns its path, or None if it is missing or is a mask.

        An image's name without an extension is also tried with the extensions of its neighbours.
        """
        extensions = {""}
        if is_image and not image_formats.has_image_name(file_name):
            neighbours = self.file_names(folder) or [group.files[0].uri for group in self.images]
            for name in filter(image_formats.has_image_name, neighbours):
                extensions.add(posixpath.splitext(name)[1])
        for extension in sorted(extensions, reverse=True):
            path = storage.join(folder, file_name + extension)
            if not self._is_mask(path) and storage.stat(path):
                return path
        return None

    def start_of(self, path: str) -> TextFile:
        """Returns a `TextFile` whose encoding is guessed from the start of the file alone.

        It is meant for a file that may be a vast stray, which must not be read whole.
        """
        start = storage.read(path, 0, _HEAD_BYTES)
        return TextFile(path, self.options.encoding or text.encoding_of(start))

    def _read_head(self, path: str) -> str:
        return text.preview(storage.read(path, 0, _HEAD_BYTES), self.options.encoding)


def is_image(file: Blob) -> bool:
    """Reads a file's first bytes, and tells whether they are those of an image."""
    length = min(file.size, image_formats.HEAD_BYTES)
    return bool(length and image_formats.format_of(storage.read(file.uri, 0, length)))


def _holds_images(group: FileGroup) -> bool:
    return any(map(is_image, group.files[:_FILES_TO_SNIFF]))
