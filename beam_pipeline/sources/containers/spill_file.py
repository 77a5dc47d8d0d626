"""Copies members that can only be read in sequence to work files, where each is a byte range."""

import contextlib
import hashlib
from collections.abc import Iterable
from typing import IO

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, hashing
from beam_pipeline.storage import disk, members, scratch
from beam_pipeline.storage.members import Locator

# About how many images `plan` copies. It only counts the others.
IMAGES_TO_PREVIEW = 200
# A file that goes to a bucket first waits on the worker's disk, so it must not be too large.
_BYTES_PER_FILE = 256_000_000


class SpillFile(contextlib.ExitStack):
    """A writer that appends members to a series of work files, for use in a `with` block.

    The files are named by a hash of `origin`. A rerun therefore gives each member the same version,
    and can reuse the parts that were already encoded.

    In a preview for `plan`, only the first `preview_images` images are copied.
    """

    def __init__(self, options: SourceOptions, *origin: object, preview_images: int = 0) -> None:
        super().__init__()
        self._folder = options.unpacked
        self._name = hashing.digest(origin)[:16]
        # None means that there is no limit.
        self._images_left = preview_images if options.is_preview else None
        self._file: IO[bytes] | None = None
        self._file_number = 0
        self._file_size = 0

    def add_image(self, chunks: Iterable[bytes]) -> str:
        """Appends an image and returns its version, which is UNREAD once a preview has enough."""
        if self._images_left is not None:
            if not self._images_left:
                return members.UNREAD
            self._images_left -= 1
        return self.add(chunks).as_version()

    def add_bytes(self, uri: str, data: bytes) -> Blob:
        """Appends bytes that the user's code made, and returns them as a file called `uri`.

        `origin` cannot vouch for such bytes, so their version includes a hash of them.
        """
        digest = int.from_bytes(hashlib.sha256(data).digest()[:12])
        locator = self.add([data])._replace(crc=digest)
        return Blob(uri, len(data), locator.as_version())

    def add(self, chunks: Iterable[bytes]) -> Locator:
        """Appends a member, in a new file if the current one is full, and returns where it lies."""
        if not self._file or self._file_size >= _BYTES_PER_FILE:
            self.close()
            self._file_number += 1
            self._file_size = 0
            path = self._prepare_path(f"{self._name}-{self._file_number}")
            self._file = self.enter_context(storage.writer(path, replace=True, durable=False))
        offset = self._file_size
        length = sum(map(self._file.write, chunks))
        self._file_size += length
        return Locator(f"{self._name}-{self._file_number}", "", offset, length)

    def _prepare_path(self, name: str) -> str:
        """Returns the path for a new work file, after making room for it on a local disk."""
        if storage.is_remote(self._folder):
            return scratch.path_for_new_file(self._folder, name, _BYTES_PER_FILE)
        disk.remove_dead_drafts(self._folder)
        path = storage.join(self._folder, name)
        earlier = storage.stat(path)
        # Another run may be reading an earlier copy, so that is deleted only if room is short.
        if earlier and disk.free_bytes(self._folder) < 2 * earlier.size:
            storage.delete(path)
        return path
