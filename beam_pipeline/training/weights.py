"""Finds and copies pretrained weights: one file or a preset's folder, local or in a bucket."""

import os

from beam_pipeline import storage
from beam_pipeline.errors import DataError

# The value of --weights that asks for random weights in place of pretrained ones.
RANDOM = "none"
_SUFFIXES = (".keras", ".h5", ".hdf5")


def is_path(backbone: str) -> bool:
    """Returns whether a `--backbone` value is a path, as against the name of a network."""
    if "://" in backbone:
        return storage.is_address(backbone)
    return os.sep in backbone or backbone.endswith(_SUFFIXES) or os.path.exists(backbone)


def list_files(path: str) -> list[list[str]]:
    """Returns, for each file at `path`, the names to join to `path` to reach that file.

    If `path` is itself a file, the result is one empty list. If there are no files, it raises
    `DataError`.
    """
    if storage.stat(path):
        return [[]]
    files = [
        [entry.name] for entry in storage.walk(path) if entry.name and not entry.name.endswith("/")
    ]
    if not files:
        raise DataError(f"There are no weights at {path}.\nCheck --backbone and --weights.")
    return files


def copy_into(path: str, folder: str) -> str:
    """Copies a file or a folder into `folder` under the same name, and returns the copy's path."""
    copy = storage.join(folder, os.path.basename(path.rstrip("/")))
    for names in list_files(path):
        storage.copy(storage.join(path, *names), storage.join(copy, *names))
    return copy


def local_path(path: str, scratch: str) -> str:
    """Returns an absolute local path of the weights, downloading them to `scratch` if needed."""
    if storage.is_address(path):
        return copy_into(path, scratch)
    path = os.path.abspath(os.path.expanduser(path))
    list_files(path)  # This raises an error if there are none.
    return path
