"""Chooses one configuration of a Hugging Face repository, by the header of its README.md."""

import fnmatch
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from beam_pipeline import stops, storage
from beam_pipeline.errors import DataError
from beam_pipeline.sources.listing import paths

# Hugging Face calls this file the data set's card.
CARD = "README.md"
STOP_NAME = "all_configurations"
# The reason for which the files of the other configurations are ignored.
OTHER_CONFIGURATION = "outside the configuration"
_HEADER = re.compile(r"\s*---\s*?\n(.*?)\n---", re.DOTALL)
_LARGEST_CARD = 4_000_000
_MOST_WAYS = 10


@dataclass(frozen=True)
class Configuration:
    """One of the data sets that a repository holds."""

    name: str
    is_default: bool
    # The folder of the card.
    folder: str
    # The globs of its files, relative to that folder, each with its split's name or None.
    globs: tuple[tuple[str, str | None], ...]

    def holds(self, path: str) -> bool:
        """Tells whether the file belongs to this configuration."""
        return any(self._matches(glob, path) for glob, _ in self.globs)

    def may_use(self, folder: str) -> bool:
        """Tells whether some of the configuration's files may lie in this folder."""
        for glob, _ in self.globs:
            folder_glob = glob if "**" in glob else posixpath.dirname(glob)
            if self._matches(folder_glob, folder):
                return True
        return False

    def split_name(self, path: str) -> str | None:
        """Returns the card's name for the file's split, or None if the card gives none."""
        return next((split for glob, split in self.globs if self._matches(glob, path)), None)

    def _matches(self, glob: str, path: str) -> bool:
        """Tells whether a path lies in the configuration's folder, where a glob matches it."""
        if not paths.is_inside(path, self.folder):
            return False
        return _glob_matches(_steps(glob), _steps(path[len(self.folder) :]))


def _steps(path: str) -> list[str]:
    """Returns the parts of a path between its slashes, without empty parts and `.`."""
    return [step for step in path.split("/") if step not in ("", ".")]


def _glob_matches(glob: list[str], steps: list[str]) -> bool:
    """Tells whether a glob matches a path, where both are split at their slashes.

    `*` stays within one step of the path, and `**` stands for any number of steps.
    """
    # The numbers of leading steps that the glob so far can match.
    ends = {0}
    for part in glob:
        if part == "**":
            ends = set(range(min(ends), len(steps) + 1))
        else:
            ends = {n + 1 for n in ends if n < len(steps) and fnmatch.fnmatchcase(steps[n], part)}
        if not ends:
            return False
    return len(steps) in ends


def _read_card(path: str) -> list[Configuration]:
    """Returns the configurations in a data set card's YAML header, or [] if it has none.

    Raises DataError if the header has `configs` that are not valid.
    """
    content = storage.read(path, 0, _LARGEST_CARD).decode("utf-8-sig", errors="replace")
    header = _HEADER.match(content)
    if not header or not re.search(r"(?m)^configs\s*:", header[1]):
        return []
    try:
        # This loader makes only text, lists and maps, so a name such as `no` stays text.
        entries = yaml.load(header[1], yaml.BaseLoader)["configs"]
        return [_configuration(entry, posixpath.dirname(path)) for entry in entries]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, RecursionError):
        raise DataError(
            f"{path}: the `configs` in its header are not valid, so it is not clear which files "
            "belong together.\nCorrect them, or give the folder of the files as --input."
        ) from None


def _configuration(entry: dict[str, Any], folder: str) -> Configuration:
    """Returns the configuration that one entry of a card's `configs` describes."""
    name = entry["config_name"].strip()
    is_default = name == "default" or entry.get("default", "").lower() in ("true", "yes")
    globs = tuple(_globs(entry))
    return Configuration(name=name, is_default=is_default, folder=folder, globs=globs)


def _globs(entry: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Yields each glob in an entry's `data_files`, paired with its split or None.

    The globs start with the entry's `data_dir`. Without `data_files`, the only glob is `**`.
    """
    for item in _as_list(entry.get("data_files") or "**"):
        if isinstance(item, str):
            yield posixpath.join(entry.get("data_dir", ""), item), None
            continue
        for glob in _as_list(item["path"]):
            yield posixpath.join(entry.get("data_dir", ""), glob), item["split"].strip()


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def choose(
    card: str, files: Collection[str], partly_seen: Collection[str] = ()
) -> Configuration | None:
    """Returns the configuration to read: the card's default, or the only one with files present.

    The folders in `partly_seen` have more files than `files` shows. The result is None if the card
    describes none of the files. If several configurations are left, the run stops.
    """
    present = []
    for configuration in _read_card(card):
        if any(map(configuration.holds, files)) or any(map(configuration.may_use, partly_seen)):
            present.append(configuration)
    defaults = [configuration for configuration in present if configuration.is_default]
    candidates = defaults or present
    if not candidates:
        return None
    if len(candidates) == 1:
        return candidates[0]
    shown = candidates[:_MOST_WAYS]
    ways = []
    for configuration in shown:
        path = _input_for(configuration, files)
        if path:
            ways.append(stops.Way(f"To read {configuration.name}", {"input": path}))
    names = ", ".join(configuration.name for configuration in shown)
    raise stops.stop(
        f"{card} describes {len(candidates)} configurations, such as {names}, and no single one "
        "is the default.",
        *ways,
        stops.accepting(STOP_NAME, "To merge them all"),
        advice="To read any one of them, add `default: true` to its entry in that file.",
    )


def _input_for(configuration: Configuration, files: Collection[str]) -> str | None:
    """Returns the folder or the file that holds the configuration and nothing else, or None."""
    included = list(filter(configuration.holds, files))
    if not included:
        return None
    folder = paths.common_folder(included)
    if all(configuration.holds(path) for path in files if paths.is_inside(path, folder)):
        return folder
    return included[0] if len(included) == 1 else None
