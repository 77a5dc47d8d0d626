"""Weights as files: one file or a preset's folder, on this disk or in a bucket."""

import os

from beam_pipeline import storage
from beam_pipeline.errors import DataError

# The value of --weights that asks for none.
RANDOM = "none"
_SUFFIXES = (".keras", ".h5", ".hdf5")


def is_path(backbone: str) -> bool:
    if "://" in backbone:
        return storage.is_address(backbone)
    return os.sep in backbone or backbone.endswith(_SUFFIXES) or os.path.exists(backbone)


def files_at(path: str) -> list[list[str]]:
    """The names to join to `path` for each file there: none, if it is a file itself."""
    if storage.stat(path):
        return [[]]
    if names := [[e.name] for e in storage.walk(path) if e.name and not e.name.endswith("/")]:
        return names
    raise DataError(f"There are no weights at {path}.\nCheck --backbone and --weights.")


def copy_into(path: str, folder: str) -> str:
    """Copies a file or a folder under its own name, and returns the copy's path."""
    copy = storage.join(folder, os.path.basename(path.rstrip("/")))
    for names in files_at(path):
        storage.copy(storage.join(path, *names), storage.join(copy, *names))
    return copy


def on_this_disk(path: str, scratch: str) -> str:
    if storage.is_address(path):
        return copy_into(path, scratch)
    path = os.path.abspath(os.path.expanduser(path))
    files_at(path)
    return path
