"""Work files for what can only be read in sequence. In them, each member is a range."""

import contextlib
from collections.abc import Iterable
from typing import IO

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import hashing
from beam_pipeline.storage import disk, members, scratch
from beam_pipeline.storage.members import Locator

IMAGES_TO_PREVIEW = 200
# On its way to a bucket, one waits on the worker's disk.
_BYTES_PER_FILE = 256_000_000


class SpillFile(contextlib.ExitStack):
    """Its files are named for their origin, so a rerun has the same versions and parts."""

    def __init__(self, options: SourceOptions, *origin: object, pictures: int = 0) -> None:
        """`pictures` is how many of those it takes for a `plan`."""
        super().__init__()
        self._folder, self._name = options.unpacked, hashing.digest(origin)[:16]
        self._pictures_left = pictures if options.is_preview else -1
        self._file: IO[bytes] | None = None
        self._number = self._size = 0

    def add_image(self, chunks: Iterable[bytes]) -> str:
        """Gives its version."""
        if not self._pictures_left:
            return members.UNREAD
        self._pictures_left -= 1
        return self.add(chunks).as_version()

    def add(self, chunks: Iterable[bytes]) -> Locator:
        if not self._file or self._size >= _BYTES_PER_FILE:
            self.close()
            self._number, self._size = self._number + 1, 0
            path = self._path_for(f"{self._name}-{self._number}")
            self._file = self.enter_context(storage.writer(path, replace=True, durable=False))
        start = self._size
        self._size += sum(map(self._file.write, chunks))
        return Locator(f"{self._name}-{self._number}", "", start, self._size - start)

    def _path_for(self, name: str) -> str:
        if storage.is_remote(self._folder):
            return scratch.place(self._folder, name, _BYTES_PER_FILE)
        disk.remove_dead_drafts(self._folder)
        earlier = storage.stat(path := storage.join(self._folder, name))
        # Otherwise it stays until it is replaced, for a run that is still reading it.
        if earlier and disk.free_bytes(self._folder) < 2 * earlier.size:
            storage.delete(path)
        return path
