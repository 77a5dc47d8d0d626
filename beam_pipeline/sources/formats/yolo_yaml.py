"""Reads the YAML file of a YOLO set, and finds the folders that its paths mean.

The paths are often stale, because they were written on another machine.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import split_named, split_order
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import path_resolver, roles
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import extension

_MAX_YAML_LENGTH = 1_000_000
_MAX_YAML_DEPTH = 32
# How many ever shorter endings of a stale path are tried.
_MAX_PATH_ENDINGS = 32
# The loader leaves these as text, but they mean that a split has no path.
_NULL_SPELLINGS = ("", "null", "~", "None")


@dataclass
class YoloSettings:
    """What the YAML file of a YOLO set says. The defaults describe a set without such a file."""

    # The class names by number.
    names: dict[int, str] = field(default_factory=dict)
    # How many keypoints an object has, and how many numbers each keypoint has.
    keypoint_shape: tuple[int, int] = (0, 0)
    # For each keypoint, the index of the keypoint that it becomes when the image is mirrored.
    flip_idx: tuple[int, ...] = ()
    # The split of each folder of images, and of each .txt list of images, that was found.
    split_by_path: dict[str, str] = field(default_factory=dict)
    # For each split whose path leads nowhere, that path as it is written.
    stale_paths: dict[str, str] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)


def read_settings(probe: InputProbe, path: str) -> YoloSettings:
    """Returns the settings in a YAML file, with the paths of its splits looked up.

    Raises DataError if the file is not valid.
    """
    document = _load(probe.text(path))
    settings = YoloSettings()
    try:
        settings.names = _parse_names(document.get("names"))
        settings.keypoint_shape = _parse_keypoint_shape(document.get("kpt_shape"))
        if "keypoints" in probe.options.include:
            keypoint_count, _ = settings.keypoint_shape
            settings.flip_idx = parse_flip_idx(document.get("flip_idx"), keypoint_count)

        base = fields.text(document.get("path"), "`path`")
        for split, written_path in _split_paths(document):
            location = _locate(probe, paths.parent(path), split, base, written_path)
            if not location:
                settings.stale_paths[split] = written_path
                continue
            first_split = settings.split_by_path.setdefault(location, split)
            if first_split != split:
                settings.warnings.add(
                    f"{location} is both {first_split} and {split}; it is written as {first_split}."
                )
    except ParseError as error:
        cause, fix = error.args
        raise DataError(f"{path}: {cause}.\n{fix}") from None
    return settings


def _locate(
    probe: InputProbe, yaml_folder: str, split: str, base: str, written_path: str
) -> str | None:
    """Returns the folder or list that a split's path means, or None if it cannot be found.

    `base` is the YAML file's `path`. The input is searched first. A path that leads elsewhere is
    followed only if the input has no folder that is named for the split.
    """
    exists = storage.stat if extension(written_path) == ".txt" else probe.holds_anything
    root = probe.options.image_root or yaml_folder
    for candidate in _candidates_in_root(root, base, written_path):
        if exists(candidate):
            return candidate
    if split in splits_with_folders(probe, root):
        return None
    literal_path = _literal_path(probe, yaml_folder, base, written_path)
    if literal_path is not None and exists(literal_path):
        return literal_path
    return None


def splits_with_folders(probe: InputProbe, root: str) -> set[str | None]:
    """Returns the splits that the folders of images are named for, with None for other folders."""
    if probe.is_listed(root):
        folders = [group.folder for group in probe.images]
    else:
        folders = list(path_resolver.folders_near(probe, root))
    return {probe.roles.parse_path(folder).split for folder in folders}


def _load(source: TextFile) -> dict[str, Any]:
    """Returns a YAML file's top-level map, in which every scalar is text.

    Raises DataError if the file is too long, is nested too deeply, is not valid or is not a map.
    """
    path = source.path
    with source.opened() as file:
        content = file.read(_MAX_YAML_LENGTH + 1)
    if len(content) > _MAX_YAML_LENGTH:
        raise DataError(f"{path} is over 1 MB.\nGive the YAML file that names the classes.")
    try:
        _check_nesting(content)
        # This loader makes only text, lists and dicts. It runs no code, and a class called `no`
        # does not become False.
        document = yaml.load(content, yaml.BaseLoader)
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", None) or "a bad character"
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        raise ParseError(f"it is not valid YAML ({problem})").at(path, line) from None
    if not isinstance(document, dict):
        raise DataError(f"{path} has no `names:` or `train:`.\nGive the data set's YAML file.")
    return document


def _check_nesting(content: str) -> None:
    """Raises a YAML error if lists and maps are nested over _MAX_YAML_DEPTH deep."""
    depth = 0
    for event in yaml.parse(content, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_YAML_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"nested over {_MAX_YAML_DEPTH} deep",
                problem_mark=event.start_mark,  # type: ignore[arg-type]
            )


def _parse_names(names: Any) -> dict[int, str]:
    """Returns the class names by number, from a YAML list or map."""
    # Old sets give the name of a class file here. That file is later sought among the usual names.
    if isinstance(names, str) and re.search(r"^$|\.(txt|names)$", names):
        return {}
    if not isinstance(names, dict):
        names = dict(enumerate(fields.as_list(names, "`names`")))
    names_by_number = {}
    for key, name in names.items():
        if not re.fullmatch("[0-9]{1,9}", str(key)):
            raise ParseError(f"`names` has the key {fields.show(key)}, not a class number")
        names_by_number[int(key)] = fields.class_name(name, f"the name of class {key}")
    return names_by_number


def _parse_keypoint_shape(value: Any) -> tuple[int, int]:
    """Returns the count of keypoints and the numbers in each, or (0, 0) without a `kpt_shape`."""
    shape = [int(number) for number in fields.numbers(value, "`kpt_shape`")]
    if not shape:
        return 0, 0
    if len(shape) != 2 or shape[0] < 1 or shape[1] not in (2, 3):
        raise ParseError(f"`kpt_shape` is {shape}, not a count and 2 or 3")
    return shape[0], shape[1]


def parse_flip_idx(value: Any, keypoint_count: int) -> tuple[int, ...]:
    """Returns the indices in `flip_idx`, or () if there are none.

    Raises ParseError unless they name each keypoint once.
    """
    order = tuple(map(int, fields.numbers(value or None, "`flip_idx`")))
    if order and sorted(order) != list(range(keypoint_count)):
        raise ParseError(
            f"`flip_idx` does not name each of the {keypoint_count} keypoints once, from 0"
        )
    return order


def _split_paths(document: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns a (split, path) pair for each path in the YAML file, sorted by split."""
    pairs = []
    for key, value in document.items():
        split = split_named(key)
        if not split:
            continue
        written_paths = value if isinstance(value, list) else [value]
        for written_path in written_paths:
            if written_path not in _NULL_SPELLINGS:
                pairs.append((split, fields.path(written_path, f"`{key}`")))
    return sorted(pairs, key=lambda pair: split_order(pair[0]))


def _candidates_in_root(root: str, base: str, written_path: str) -> Iterator[str]:
    """Yields the path below `root`, then ever shorter endings of it that still name its split."""
    full_path = written_path
    if not paths.is_absolute(written_path):
        full_path = posixpath.join(base.replace("\\", "/"), written_path)
    parts = [part for part in paths.parts(full_path) if part != ".."]
    split_indices = [index for index, part in enumerate(parts) if roles.read_name(part).split]
    last_start = max(split_indices, default=len(parts) - 1)
    for start in range(min(last_start + 1, _MAX_PATH_ENDINGS)):
        yield paths.resolve(root, "/".join(parts[start:]))


def _literal_path(probe: InputProbe, yaml_folder: str, base: str, written_path: str) -> str | None:
    """Returns where a path leads if it is taken as written, or None if it must not be followed.

    Raises ParseError if a relative path leads to something outside the input without permission.
    """
    if probe.options.image_root:
        return None
    full_path = written_path
    if not paths.is_absolute(written_path):
        full_path = posixpath.join(base, written_path)
    is_local_absolute = full_path.startswith("/") and not storage.is_address(probe.root)
    if storage.is_address(full_path) or is_local_absolute:
        return full_path.rstrip("/")

    location = paths.resolve(yaml_folder, full_path)
    if probe.options.allow_outside_root or paths.is_inside(location, probe.root):
        return location
    if storage.stat(location) or probe.holds_anything(location):
        raise ParseError(
            f"{full_path} climbs out of {probe.root}",
            "If you trust the file, add --allow_outside_root.",
        )
    return None
