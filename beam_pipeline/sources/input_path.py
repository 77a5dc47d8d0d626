"""The path objects that let a --reader see the files of a folder, an archive or a bucket alike."""

import errno
import fnmatch
import functools
import io
import logging
import os
import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import StorageError
from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources.listing import ListFiles, paths
from beam_pipeline.storage import disk, members
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.storage.members import Locator, MemberReader
from beam_pipeline.storage.mount import Mount

_log = logging.getLogger(__name__)

# The attributes of a pathlib path that need no file.
_PURE_ATTRIBUTES = ("name", "stem", "suffix", "suffixes", "parts", "match", "is_absolute")


class InputFiles:
    """The files of one input, with the members of its archives as if they were unpacked.

    `copies` is an empty local folder. Files are copied there if the reader needs a real path.
    """

    def __init__(self, options: SourceOptions, mount: Mount, copies: str) -> None:
        self._input = options.input
        self._members = MemberReader(options.unpacked)
        self._copies = os.path.realpath(copies)
        self._copied: set[str] = set()
        self._is_local = not mount.indexes and not storage.is_remote(options.input)
        self._files: dict[str, Blob] = {}
        # The names of the files and subfolders in each folder.
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        if mount.indexes:
            for entry in mount.files():
                self._add(Blob(*entry))
        elif not self._is_local:
            for name, size, version in ListFiles(options.input, options.data_sets).entries():
                if name and not name.endswith(("/", "_$folder$")) and not is_hidden(name):
                    self._add(Blob(storage.join(options.input, name), size, version))
        is_file = self.file(options.input) is not None
        # The folder that relative paths start from.
        self.folder = paths.parent(options.input) if is_file else options.input

    def _add(self, file: Blob) -> None:
        self._files[file.uri] = file
        folder, _, name = file.uri.rpartition("/")
        while name and name not in self._names[folder]:
            self._names[folder].add(name)
            folder, _, name = folder.rpartition("/")

    @property
    def root(self) -> "Path | InputPath":
        """Returns the input's path, as the reader gets it."""
        return _LocalPath(self._input) if self._is_local else InputPath(self._input, self)

    def address(self, path: Any, folder: str = "") -> str:
        """Returns the address of any path that the reader made, even that of a local copy.

        A relative path starts from `folder`, or else from the input's folder.
        """
        if isinstance(path, InputPath):
            return path.address
        text = self.without_copies(os.fspath(path))
        if storage.is_address(text):
            return text
        if posixpath.isabs(text):
            return posixpath.normpath(text)
        return paths.resolve(folder or self.folder, text)

    def without_copies(self, text: str) -> str:
        """Returns the path of a local copy as its original's address, and other text unchanged."""
        if not text.startswith(self._copies):
            return text
        return re.sub(r"^/(\w+):/", r"\1://", text.removeprefix(self._copies))

    def locate(self, path: Any) -> Blob:
        """Returns the file at a path. It has no version if it is missing, or needs a request."""
        address = self.address(path)
        if address in self._files:
            return self._files[address]
        file = None if storage.is_remote(address) else self.file(address)
        return file or Blob(address, size=0, version="")

    def file(self, address: str) -> Blob | None:
        """Returns the file at an address, or None if there is none."""
        if address in self._files or address in self._names:
            return self._files.get(address)
        entry = storage.backend(address).stat(address)
        return Blob(address, entry.size, entry.version) if entry else None

    def is_folder(self, address: str) -> bool:
        """Tells whether an address is that of a folder."""
        return address in self._names or bool(self.names(address))

    def names(self, folder: str) -> list[str]:
        """Returns the sorted names of the files and subfolders in a folder."""
        names = self._names.get(folder, set())
        if self._is_local or not paths.is_inside(folder, self._input):
            subfolders, files = storage.children(folder)
            unlisted = [*subfolders, *(entry.name for entry in files)]
            names = names | {name for name in unlisted if name and not is_hidden(name)}
        return sorted(names)

    def open(self, address: str) -> IO[bytes]:
        """Opens a file for reading. Raises FileNotFoundError if there is none."""
        file = self.file(address)
        if not file:
            raise FileNotFoundError(errno.ENOENT, "No such file", address)
        if members.is_member(file.version):
            return self._members.open(address, Locator.of(*file))
        return storage.backend(address).open(address)

    def local_copy(self, address: str) -> str:
        """Copies a file or a folder to this machine, once, and returns the copy's path.

        From a folder or an image, code often goes on to other paths, such as that of the image's
        annotation file. For those two, the whole input is therefore copied.
        """
        is_self_contained = not image_formats.has_image_name(address) and self.file(address)
        if is_self_contained or not paths.is_inside(address, self._input):
            self._copy_all(address)
        else:
            self._copy_all(self._input)
        return self._copy_path(address)

    def _copy_all(self, address: str) -> None:
        """Copies the files at or below an address. Raises StorageError if they do not fit."""
        if address in self._copied:
            return
        files = [file for file in self._files_at(address) if file.uri not in self._copied]
        size = sum(file.size for file in files)
        advice = "The path's own `/`, `glob` and `open` copy nothing, nor does giving it as a uri."
        if size > disk.free_bytes(self._copies):
            raise StorageError(
                f"--reader needs a local copy of {address}, and its {size:,} bytes do not fit in "
                f"{self._copies}.\nSet TMPDIR to a larger disk, or use no path as a string. "
                f"{advice}"
            )
        if len(files) > 1:
            _log.info("--reader uses a path as a string, so %s is copied here. %s", address, advice)
        copy_each = storage.parallel_map if len(files) > 1 else map
        self._copied.update(copy_each(self._copy, files))
        self._copied.add(address)

    def _files_at(self, address: str) -> Iterator[Blob]:
        file = self.file(address)
        if file:
            yield file
            return
        for name in self.names(address):
            yield from self._files_at(storage.join(address, name))

    def _copy_path(self, address: str) -> str:
        return posixpath.normpath(f"{self._copies}/{address}")

    def _copy(self, file: Blob) -> str:
        """Copies one file to this machine, and returns its address."""
        target = Path(self._copy_path(file.uri))
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            # Such an image stays empty here, and is rejected when a sample names it.
            if not (members.is_refused(file.version) and image_formats.has_image_name(file.uri)):
                with self.open(file.uri) as stream:
                    shutil.copyfileobj(stream, copy)
        return file.uri


class _LocalPath(type(Path())):  # type: ignore[misc]
    """A `pathlib.Path` to which text can be added, for readers that expect a string."""

    def __add__(self, text: str) -> str:
        return str(self) + text


@dataclass(frozen=True, order=True)
class InputPath:
    """A path in an archive or a bucket, which has the reading methods of `pathlib.Path`.

    Code that knows only the local disk would silently find nothing at such an address. So `str`
    and `os.fspath` copy the file or folder to this machine, and return the path of that copy.
    """

    address: str
    _files: InputFiles = field(compare=False, repr=False)

    def __fspath__(self) -> str:
        return self._files.local_copy(self.address)

    __str__ = __fspath__

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __getattr__(self, name: str) -> Any:
        """Returns any other attribute of a pathlib path, from a local copy if it needs the file."""
        if name in _PURE_ATTRIBUTES:
            return getattr(PurePosixPath(self.address), name)
        if name.startswith("_") or not hasattr(Path, name):
            raise AttributeError(f"A path has no attribute {name!r}")
        return getattr(Path(self), name)

    def __truediv__(self, name: Any) -> "InputPath":
        return InputPath(self._files.address(name, self.address), self._files)

    def joinpath(self, *names: Any) -> "InputPath":
        """Returns the path with these names added."""
        return functools.reduce(InputPath.__truediv__, names, self)

    @property
    def parent(self) -> "InputPath":
        """Returns the folder that holds this path."""
        return self / ".."

    @property
    def parents(self) -> list["InputPath"]:
        """Returns all folders above this path, the nearest first."""
        parent = self.parent
        if parent == self or not parent.address:
            return []
        return [parent, *parent.parents]

    def with_name(self, name: str) -> "InputPath":
        """Returns the path with another name."""
        return self.parent / name

    def with_stem(self, stem: str) -> "InputPath":
        """Returns the path with another stem."""
        return self.with_name(stem + self.suffix)

    def with_suffix(self, suffix: str) -> "InputPath":
        """Returns the path with another extension."""
        return self.with_name(self.stem + suffix)

    def relative_to(self, folder: Any) -> PurePosixPath:
        """Returns the part of the path below a folder. Raises ValueError if it is not in there."""
        return PurePosixPath(self.address).relative_to(self._files.address(folder))

    def resolve(self, strict: bool = False) -> "InputPath":
        """Returns the path itself, which is always absolute."""
        return self

    absolute = resolve

    def is_file(self) -> bool:
        """Tells whether the path is a file."""
        return self._files.file(self.address) is not None

    def is_dir(self) -> bool:
        """Tells whether the path is a folder."""
        return self._files.is_folder(self.address)

    def exists(self) -> bool:
        """Tells whether the path is a file or a folder."""
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["InputPath"]:
        """Yields a folder's files and subfolders. Raises OSError if there is no such folder."""
        if not self.is_dir():
            code = errno.ENOTDIR if self.is_file() else errno.ENOENT
            raise OSError(code, os.strerror(code), self.address)
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["InputPath"]:
        """Yields the paths that match a pattern, in which `**` matches any number of folders."""
        for path in dict.fromkeys(self._matches(PurePosixPath(pattern).parts)):
            if not pattern.endswith("/") or path.is_dir():
                yield path

    def rglob(self, pattern: str) -> Iterator["InputPath"]:
        """Yields the paths at any depth that match a pattern."""
        return self.glob(f"**/{pattern}")

    def _matches(self, steps: tuple[str, ...]) -> Iterator["InputPath"]:
        if not steps:
            yield self
            return
        if steps[0] == "**":
            yield from self._matches(steps[1:])
        for name in self._files.names(self.address):
            child = InputPath(storage.join(self.address, name), self._files)
            if steps[0] != "**":
                if fnmatch.fnmatchcase(name, steps[0]):
                    yield from child._matches(steps[1:])
            elif child.is_dir():
                yield from child._matches(steps)

    def open(
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """Opens the file for reading, as bytes or as text, which is UTF-8 by default."""
        if mode not in ("r", "rt", "rb"):
            raise OSError(errno.EROFS, "The input can only be read", self.address)
        stream = self._files.open(self.address)
        if mode == "rb":
            return stream
        return io.TextIOWrapper(stream, encoding or "utf-8", errors, newline)

    def read_bytes(self) -> bytes:
        """Returns the file's bytes."""
        with self.open("rb") as stream:
            return stream.read()

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        """Returns the file's text."""
        with self.open(encoding=encoding, errors=errors) as stream:
            return stream.read()
