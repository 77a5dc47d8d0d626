"""Chooses whether `storage` or TensorFlow opens a data set's files.

TensorFlow may know schemes and have credentials that `storage` does not. It is imported only when
`storage` will not do.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from beam_pipeline import storage
from beam_pipeline.dataset import layout, published
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import NotFoundError, StorageError
from beam_pipeline.imports import is_installed
from beam_pipeline.storage import credentials
from beam_pipeline.storage.base import Entry
from beam_pipeline.training import backend


class TensorFlowFiles:
    """A stand-in for `storage` that reads files through `tf.io.gfile`."""

    def __init__(self, folder: str) -> None:
        self._tf = backend.import_tensorflow(f"Reading {folder}")

    def stat(self, path: str) -> Entry | None:
        """Returns the file's path and size, or None if it does not exist."""
        with contextlib.suppress(NotFoundError), self._translating_errors(path):
            return Entry(path, self._tf.io.gfile.stat(path).length, "")
        return None

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """Returns the file's bytes from `start` up to `end`, or to the end of the file."""
        with self._translating_errors(path), self._tf.io.gfile.GFile(path, "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    @contextlib.contextmanager
    def _translating_errors(self, path: str) -> Iterator[None]:
        """Turns TensorFlow's errors within the block into `NotFoundError` or `StorageError`."""
        try:
            yield
        except self._tf.errors.OpError as error:
            fix = "Check the path and this machine's credentials."
            message = f"Cannot read {path}: {error.message}\n{fix}"
            if isinstance(error, self._tf.errors.NotFoundError):
                raise NotFoundError(message) from None
            raise StorageError(message) from None


def tensorflow_can_open(path: str) -> bool:
    """Returns whether TensorFlow's own file system can be used for a path.

    TensorFlow's bucket client ignores an emulator and cannot name a project to bill, so it is not
    used for a bucket if either is set.
    """
    if not storage.is_address(path):
        return True
    needs_own_client = os.getenv("STORAGE_EMULATOR_HOST") or credentials.billing_project()
    if needs_own_client or not is_installed("tensorflow"):
        return False
    tf = backend.import_tensorflow(f"Reading {path}")
    return path.partition("://")[0] in tf.io.gfile.get_registered_schemes()


def files_for(folder: str) -> Any:
    """Returns the object that reads a folder's files: `storage` or a `TensorFlowFiles`.

    TensorFlow is chosen for a scheme that `storage` does not know, and for a bucket that `storage`
    fails to read.
    """
    if not storage.is_address(folder):
        return TensorFlowFiles(folder) if "://" in folder else storage
    try:
        storage.stat(storage.join(folder, layout.STATS))
    except StorageError:
        # TensorFlow may be the only one that has the credentials, as in a Kaggle notebook.
        if tensorflow_can_open(folder):
            return TensorFlowFiles(folder)
        raise
    return storage


def read_stats(folder: str) -> Stats:
    """Returns a data set's `Stats`, read with whichever library can open the folder."""
    return published.read_stats(folder, files_for(folder))
