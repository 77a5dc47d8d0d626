"""Lets a data set find its input again after the project's folder was copied or moved.

Options hold absolute paths. For each that the user gave as a relative one, `stats.json` also holds
the way to it from the data set, and `update` looks there first.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from beam_pipeline import storage

# The options that can name files or folders to read.
_PATH_OPTIONS = (
    *("input", "add", "image_root", "class_masks", "exclude"),
    *("class_names", "rename_classes", "keep_classes", "drop_classes"),
)


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def given_relative(given: Mapping[str, Any], config: Any) -> tuple[str, ...]:
    """Returns those of the config's paths that stand in `given` as relative ones."""
    paths = []
    for name in _PATH_OPTIONS:
        parsed = _each(getattr(config, name))
        for value in _each(given.get(name)):
            if not isinstance(value, str | os.PathLike) or os.path.isabs(value):
                continue
            if os.path.abspath(value) in parsed:
                paths.append(os.path.abspath(value))
    return tuple(paths)


def seen_from(folder: str, paths: Iterable[str]) -> dict[str, str]:
    """Returns the way from a data set's folder to each path. A bucket has no way to a disk."""
    if storage.is_remote(folder):
        return {}
    return {path: os.path.relpath(path, folder) for path in paths}


def found_from(folder: str, options: Mapping[str, Any], ways: Mapping[str, str]) -> dict[str, Any]:
    """Returns recorded options with their relative paths found from where the data set is now.

    A data set that was moved without its input finds nothing there, and keeps the absolute path.
    """

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return [found(each) for each in value]
        if not isinstance(value, str) or value not in ways or storage.is_remote(folder):
            return value
        beside = os.path.normpath(os.path.join(folder, ways[value]))
        # It is given as a relative path, so that the new version records it as one too.
        return os.path.join(os.curdir, os.path.relpath(beside)) if os.path.exists(beside) else value

    return {
        name: found(value) if name in _PATH_OPTIONS else value for name, value in options.items()
    }
