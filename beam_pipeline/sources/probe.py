"""A look at the top of an input: few requests, and none twice."""

import copy
import itertools
import posixpath
import re
from collections.abc import Iterator

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import image_formats
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources import listing, paths
from beam_pipeline.sources.parsing import text
from beam_pipeline.sources.rows import extension, folded, key_of
from beam_pipeline.storage.base import Children, is_hidden

# One page of a bucket's listing.
_PAGE = 1000
_HEAD_BYTES = 256_000
_MOST_PLACES = 12
# Asked for by name in a folder that has more files than one page shows.
_USUAL_NAMES = (
    *("_annotations.coco.json", "_annotations.csv", "_classes.csv", "annotations.json"),
    *("labels.csv", "train.csv", "metadata.csv", "metadata.jsonl", "data.yaml"),
)


class InputProbe:
    def __init__(self, options: SourceOptions) -> None:
        self.options = options
        self.is_file = storage.stat(options.input) is not None
        # The input, or the folder that it lies in.
        self.root = paths.parent(options.input) if self.is_file else options.input
        # Whether absolute addresses in annotation files are looked up.
        self.follows_addresses = True
        self._children: dict[str, Children] = {}
        self._files: dict[str, list[str]] = {}
        self._walks: dict[str, list[str]] = {}
        self._keys: dict[str, set[bytes]] = {}

    def inside_only(self) -> "InputProbe":
        """For a file that may be a stray: it must not send requests to somebody's bucket."""
        other = copy.copy(self)
        other.follows_addresses = False
        return other

    def holds_anything(self, folder: str) -> bool:
        return any(self._listing(folder))

    def _listing(self, folder: str) -> Children:
        if folder not in self._children:
            self._children[folder] = storage.children(folder or "/", _PAGE)
        return self._children[folder]

    def _first_names(self, folder: str) -> list[str]:
        """Of its first files at any depth, relative to it, less the hidden ones."""
        if folder not in self._walks:
            entries = itertools.islice(storage.walk(folder), _PAGE)
            self._walks[folder] = [entry.name for entry in entries if not is_hidden(entry.name)]
        return self._walks[folder]

    def _is_cut_short(self, folder: str) -> bool:
        folders, files = self._listing(folder)
        return len(folders) + len(files) >= _PAGE

    def folders(self, folder: str) -> list[str]:
        """The names of the folders in it that may hold input."""
        others = filter(None, (self.options.output, self.options.class_masks))
        excluded = {listing.excluded_prefix(folder, other) for other in others}
        names = self._listing(folder).folders
        return [n for n in names if n and not is_hidden(n) and f"{n}/" not in excluded]

    def files(self, folder: str, *extensions: str) -> list[str]:
        """The paths of the files in it that have one of the extensions."""
        if folder not in self._files:
            names = {entry.name for entry in self._listing(folder).files if entry.size}
            if self._is_cut_short(folder):
                usual = [storage.join(folder, name) for name in _USUAL_NAMES]
                names |= {entry.name for entry in storage.overlapped(storage.stat, usual) if entry}
            self._files[folder] = sorted(name for name in names if not is_hidden(name))
        return [storage.join(folder, n) for n in self._files[folder] if extension(n) in extensions]

    def files_below(self, folder: str, *extensions: str) -> Iterator[str]:
        """Those with one of the extensions among its first files at any depth, relative to it."""
        return (name for name in self._first_names(folder) if extension(name) in extensions)

    def places(self) -> list[str]:
        """Where annotation files are kept: the input, and folders named for them or for a split."""
        found = [self.root]
        for folder in found:
            steps = [s for s in folder[len(self.root) :].split("/") if s and not _is_kit(s)]
            names = self.folders(folder) if len(steps) < 2 else []
            found += [storage.join(folder, n) for n in names if _is_place(n, len(steps))]
            del found[_MOST_PLACES:]
        return found

    def has_class_folders(self) -> bool:
        """Whether the input makes sense as `class/...` or `split/class/...`."""
        splits = [name for name in self.folders(self.root) if split_named(name)]
        folders = [self.root, *(storage.join(self.root, name) for name in splits[:3])]
        return any(sum(map(_may_be_class, self.folders(folder))) > 1 for folder in folders)

    def has_image(self, folder: str, name: str) -> bool:
        """Whether the join would find a file for this name, which may lack its extension."""
        *steps, last = name.split("/")
        for step in steps:
            known = {folded(each): each for each in self._listing(folder).folders}
            if folded(step) not in known and not self._is_cut_short(folder):
                return False
            folder = storage.join(folder, known.get(folded(step), step))
        files = self._listing(folder).files
        if folder not in self._keys:
            self._keys[folder] = {key_of(entry.name) for entry in files}
        if key_of(last) in self._keys[folder]:
            return True
        if not self._is_cut_short(folder):
            return False
        usual = {
            posixpath.splitext(e.name)[1] for e in files if image_formats.has_image_name(e.name)
        }
        endings = [""] if image_formats.has_image_name(last) else [*sorted(usual), ""]
        return any(storage.stat(storage.join(folder, last + ending)) for ending in endings)

    def sidecars(self, kind: str) -> list[str]:
        """A few files of this extension, at any depth, that each lie beside their image."""
        names = self._first_names(self.root)
        images = {key_of(name) for name in names if image_formats.has_image_name(name)}
        own = (n for n in self.files_below(self.root, kind) if key_of(n[: -len(kind)]) in images)
        return [storage.join(self.root, name) for name in itertools.islice(own, 8)]

    def is_sidecar(self, path: str) -> bool:
        """Whether an image beside the file has its stem."""
        folder, name = posixpath.split(path)
        return self.has_image(folder, posixpath.splitext(name)[0])


def first_text(path: str) -> str:
    return text.decode(storage.read(path, 0, _HEAD_BYTES))


def _is_kit(name: str) -> bool:
    """`VOCdevkit/VOC2012` only wraps the data set."""
    return re.fullmatch(r"VOC(devkit|[0-9]+)", name, re.IGNORECASE) is not None


def _is_place(name: str, depth: int) -> bool:
    if paths.names_annotations(name) or _is_kit(name):
        return True
    return depth == 0 and bool(split_named(name) or paths.names_images(name))


def _may_be_class(name: str) -> bool:
    words = ("image", "mask", "segment", "annot", "label")
    known = paths.split_of_name(name) or paths.names_images(name) or paths.names_annotations(name)
    return not known and not any(word in name.lower() for word in words)
