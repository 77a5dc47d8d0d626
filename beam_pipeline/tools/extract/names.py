"""From ids and class names, which may hold anything, to paths inside the output."""

import hashlib
import posixpath
import re
from collections.abc import Iterable

from beam_pipeline.sample import image_formats
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.storage.base import is_hidden

_SUFFIXES = {"jpeg": (".jpg", ".jpeg"), "png": (".png",)}
_FILES = (".jpg", ".jpeg", ".png", ".json", ".txt", ".csv")
_LONGEST_STEP, _LONGEST_PATH = 180, 700
_UNSAFE = re.compile(r"[\x00-\x1f\x7f/\\:]")


def safe_step(name: str) -> str:
    """One step of a path, which no reader takes for hidden."""
    step = _UNSAFE.sub("_", name)
    if len(raw := step.encode()) > _LONGEST_STEP:
        start = raw[: _LONGEST_STEP - 20].decode(errors="ignore")
        step = f"{start}~{hashlib.sha256(raw).hexdigest()[:8]}"
    return f"_{step}" if is_hidden(step) or not step else step


def steps_of(image_id: str) -> list[str]:
    steps = [safe_step(each) for each in image_id.split("/") if each] or ["_"]
    return steps if len("/".join(steps).encode()) < _LONGEST_PATH else [safe_step(image_id)]


def class_folders(classes: Iterable[str]) -> dict[str, str]:
    """Returns a folder name of its own for each class."""
    unique = _UniqueNames()
    return {name: unique.take(_as_folder(safe_step(name))) for name in classes}


def _as_folder(step: str) -> str:
    """A folder must not have the name of a file."""
    return f"{step}_" if step.lower().endswith(_FILES) else step


def in_class_folders(image_id: str, split: str | None, label: str | None) -> list[str]:
    """An id that has these folders already keeps them, as it spells them."""
    *folders, name = steps_of(image_id)
    own_split = next((each for each in folders if split_named(each) == split), split)
    if label is None:
        # A folder would be read as a class.
        rest = folders[folders.index(own_split) + 1 :] if own_split in folders else folders
        return [*filter(None, [own_split]), safe_step("_".join([*rest, name]))]
    label = safe_step(label)
    rest = folders[folders.index(label) + 1 :] if label in folders else []
    return [*filter(None, [own_split]), label, *rest, name]


class _UniqueNames:
    """Gives each name once, also on a disk that ignores case. A repeat ends in ~2, ~3 and so on."""

    def __init__(self) -> None:
        # For each name that is taken, the last number that a repeat of it was given.
        self._last_number: dict[str, int] = {}

    def take(self, name: str) -> str:
        key, free = name.casefold(), name
        while free.casefold() in self._last_number:
            self._last_number[key] += 1
            free = f"{name}~{self._last_number[key]}"
        self._last_number[free.casefold()] = 1
        return free


class Paths:
    """Gives each path once, also on a disk that ignores case."""

    def __init__(self, image_format: str) -> None:
        self._suffixes = _SUFFIXES[image_format]
        self._stems = _UniqueNames()

    def new(self, steps: list[str]) -> str:
        """With the stored format's suffix. Stems differ too, as masks are paired by them."""
        folders = map(_as_folder, steps[:-1])
        stem, suffix = posixpath.splitext("/".join([*folders, steps[-1]]))
        if suffix.lower() not in self._suffixes:
            stem, suffix = (
                stem + suffix * (not image_formats.has_image_name(suffix)),
                self._suffixes[0],
            )
        return self._stems.take(stem) + suffix
