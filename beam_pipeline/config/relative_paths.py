"""Lets a data set find its input again after the project's folder was copied or moved.

Options hold absolute paths. For each path that the user gave as a relative path, `stats.json` also
holds the path relative to the data set's folder, and `update` looks there first.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from beam_pipeline import storage

# The options that can name files or folders to read.
_PATH_OPTIONS = (
    "input",
    "add",
    "table",
    "image_root",
    "class_masks",
    "exclude",
    "class_names",
    "rename_classes",
    "keep_classes",
    "drop_classes",
)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def find_relative(given: Mapping[str, Any], config: Any) -> tuple[str, ...]:
    """Returns the absolute paths in `config` that are relative in `given`, the unparsed options."""
    paths = []
    for name in _PATH_OPTIONS:
        parsed = _as_list(getattr(config, name))
        for value in _as_list(given.get(name)):
            if not isinstance(value, str | os.PathLike) or os.path.isabs(value):
                continue
            # A value such as a class name is not a path, so parsing did not make it absolute.
            if os.path.abspath(value) in parsed:
                paths.append(os.path.abspath(value))
    return tuple(paths)


def relative_to_data_set(folder: str, paths: Iterable[str]) -> dict[str, str]:
    """Maps each local path to the same path relative to the data set's `folder`.

    The result is empty for a folder in a bucket, from which no relative path leads to a disk.
    """
    if storage.is_remote(folder):
        return {}
    return {path: os.path.relpath(path, folder) for path in paths}


def relocate(
    folder: str, options: Mapping[str, Any], relative_paths: Mapping[str, str]
) -> dict[str, Any]:
    """Returns recorded options with their paths resolved from the data set's current `folder`.

    `relative_paths` is the recorded result of `relative_to_data_set`. If nothing exists at the
    resolved path, as when the data set was moved without its input, the absolute path is kept.
    """
    relocated = dict(options)
    for name, value in options.items():
        if name in _PATH_OPTIONS:
            relocated[name] = _relocate_value(value, folder, relative_paths)
    return relocated


def _relocate_value(value: Any, folder: str, relative_paths: Mapping[str, str]) -> Any:
    """Returns an option's value with each recorded relative path resolved against `folder`.

    A resolved path is given relative to the working directory. A path stays as it is if `folder` is
    remote, or if nothing exists at the resolved path.
    """
    if isinstance(value, list):
        return [_relocate_value(item, folder, relative_paths) for item in value]
    if not isinstance(value, str) or value not in relative_paths or storage.is_remote(folder):
        return value
    resolved = os.path.normpath(os.path.join(folder, relative_paths[value]))
    if not os.path.exists(resolved):
        return value
    # The result is a relative path, so that the new version records it as relative too.
    return os.path.join(os.curdir, os.path.relpath(resolved))
