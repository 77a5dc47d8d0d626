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

CARD = "README.md"
STOP_NAME = "all_configurations"
# The reason for which the files of the others are ignored.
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
    # Each glob of its files, from that folder, with the name of its split if the card gives one.
    globs: tuple[tuple[str, str | None], ...]

    def holds(self, path: str) -> bool:
        """Tells whether the file belongs to this configuration."""
        return any(self._matches(glob, path) for glob, _ in self.globs)

    def may_use(self, folder: str) -> bool:
        """Tells whether some of its files may lie in this folder."""
        folders = (glob if "**" in glob else posixpath.dirname(glob) for glob, _ in self.globs)
        return any(self._matches(glob, folder) for glob in folders)

    def split_name(self, path: str) -> str | None:
        """Returns the card's name for the file's split."""
        return next((split for glob, split in self.globs if self._matches(glob, path)), None)

    def _matches(self, glob: str, path: str) -> bool:
        if not paths.is_inside(path, self.folder):
            return False
        return _matches(_steps(glob), _steps(path[len(self.folder) :]))


def _steps(path: str) -> list[str]:
    return [step for step in path.split("/") if step not in ("", ".")]


def _matches(glob: list[str], steps: list[str]) -> bool:
    """`*` stays within one step of a path, and `**` stands for any number of steps."""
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
    name = entry["config_name"].strip()
    is_default = name == "default" or entry.get("default", "").lower() in ("true", "yes")
    return Configuration(name, is_default, folder, tuple(_globs(entry)))


def _globs(entry: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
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
    """Returns the card's default, or its only configuration whose files are there.

    The folders in `partly_seen` have more files than `files` shows. The result is None if the card
    describes none of the files. If several configurations are left, the run stops.
    """
    present = [
        each
        for each in _read_card(card)
        if any(map(each.holds, files)) or any(map(each.may_use, partly_seen))
    ]
    candidates = [each for each in present if each.is_default] or present
    if len(candidates) <= 1:
        return candidates[0] if candidates else None
    ways = []
    for each in candidates[:_MOST_WAYS]:
        if place := _own_place(each, files):
            ways.append(stops.Way(f"To read {each.name}", {"input": place}))
    names = ", ".join(each.name for each in candidates[:_MOST_WAYS])
    raise stops.stop(
        f"{card} describes {len(candidates)} configurations, such as {names}, and no single one "
        "is the default.",
        *ways,
        stops.accepting(STOP_NAME, "To merge them all"),
        advice="To read any one of them, add `default: true` to its entry in that file.",
    )


def _own_place(configuration: Configuration, files: Collection[str]) -> str | None:
    """Returns the folder or the file that holds the configuration and nothing else."""
    own = list(filter(configuration.holds, files))
    if not own:
        return None
    folder = paths.common_folder(own)
    if all(configuration.holds(path) for path in files if paths.is_inside(path, folder)):
        return folder
    return own[0] if len(own) == 1 else None
