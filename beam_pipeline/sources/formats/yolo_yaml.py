"""The YAML file of a YOLO set. Its paths are often stale."""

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

_LARGEST_YAML = 1_000_000


@dataclass
class YoloSettings:
    names: dict[int, str] = field(default_factory=dict)
    # How many keypoints an object has, and how many numbers each.
    keypoint_shape: tuple[int, int] = (0, 0)
    flip_idx: tuple[int, ...] = ()
    # The split of each folder of images, and of each list of them.
    places: dict[str, str] = field(default_factory=dict)
    # For each split whose path leads nowhere, that path.
    stale: dict[str, str] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)


def read_settings(probe: InputProbe, path: str) -> YoloSettings:
    made, settings = YoloSettings(), _load(probe.text(path))
    try:
        made.names = _names(settings.get("names"))
        made.keypoint_shape = _keypoint_shape(settings.get("kpt_shape"))
        if "keypoints" in probe.options.include:
            made.flip_idx = _flip_idx(settings.get("flip_idx"), made.keypoint_shape[0])
        base = fields.text(settings.get("path"), "`path`")
        for split, value in _split_paths(settings):
            if not (place := _place(probe, paths.parent(path), split, base, value)):
                made.stale[split] = value
            elif (first := made.places.setdefault(place, split)) != split:
                made.warnings.add(f"{place} is both {first} and {split}; it is written as {first}.")
    except ParseError as parse_error:
        raise DataError(f"{path}: {parse_error.args[0]}.\n{parse_error.args[1]}") from None
    return made


def _place(probe: InputProbe, origin_folder: str, split: str, base: str, value: str) -> str | None:
    exists = storage.stat if extension(value) == ".txt" else probe.holds_anything
    root = probe.options.image_root or origin_folder
    if place := next(filter(exists, _candidates(root, base, value)), None):
        return place
    if split in splits_at_hand(probe, root):
        return None
    return next(filter(exists, _outside(probe, origin_folder, base, value)), None)


def splits_at_hand(probe: InputProbe, root: str) -> set[str | None]:
    """Those that folders of images are named for."""
    listed = (group.folder for group in probe.images)
    folders = listed if probe.is_listed(root) else path_resolver.folders_near(probe, root)
    return {probe.roles.place(folder).split for folder in folders}


def _load(source: TextFile) -> dict[str, Any]:
    path = source.path
    with source.opened() as file:
        content = file.read(_LARGEST_YAML + 1)
    if len(content) > _LARGEST_YAML:
        raise DataError(f"{path} is over 1 MB.\nGive the YAML file that names the classes.")
    try:
        # This loader makes only text, lists and maps: it runs nothing, and `no` stays a name.
        _check_nesting(content)
        settings = yaml.load(content, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        parse_error = ParseError(
            f"it is not valid YAML ({getattr(error, 'problem', None) or 'a bad character'})"
        )
        raise parse_error.at(path, mark.line + 1 if mark else 1) from None
    if not isinstance(settings, dict):
        raise DataError(f"{path} has no `names:` or `train:`.\nGive the data set's YAML file.")
    return settings


def _check_nesting(content: str) -> None:
    depth = 0
    for event in yaml.parse(content, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > 32:
            raise yaml.MarkedYAMLError(problem="nested over 32 deep", problem_mark=event.start_mark)  # type: ignore[arg-type]


def _names(names: Any) -> dict[int, str]:
    if not isinstance(names, dict):
        # A lone word is a file's name in old sets; it is looked for among the usual ones.
        listed = (
            []
            if isinstance(names, str) and re.search(r"^$|\.(txt|names)$", names)
            else fields.listed(names, "`names`")
        )
        names = dict(enumerate(listed))
    numbered = {}
    for key, name in names.items():
        if not re.fullmatch("[0-9]{1,9}", str(key)):
            raise ParseError(f"`names` has the key {fields.show(key)}, not a class number")
        numbered[int(key)] = fields.class_name(name, f"the name of class {key}")
    return numbered


def _keypoint_shape(value: Any) -> tuple[int, int]:
    shape = [int(each) for each in fields.numbers(value, "`kpt_shape`")]
    if shape and (len(shape) != 2 or shape[0] < 1 or shape[1] not in (2, 3)):
        raise ParseError(f"`kpt_shape` is {shape}, not a count and 2 or 3")
    return (shape[0], shape[1]) if shape else (0, 0)


def _flip_idx(value: Any, keypoints: int) -> tuple[int, ...]:
    order = tuple(map(int, fields.numbers(value or None, "`flip_idx`")))
    if order and sorted(order) != list(range(keypoints)):
        raise ParseError(f"`flip_idx` does not name each of the {keypoints} keypoints once, from 0")
    return order


def _split_paths(settings: dict[str, Any]) -> list[tuple[str, str]]:
    pairs = [
        (split, fields.path(each, f"`{key}`"))
        for key, value in settings.items()
        if (split := split_named(key))
        for each in (value if isinstance(value, list) else [value])
        if each not in ("", "null", "~", "None")
    ]
    return sorted(pairs, key=lambda pair: split_order(pair[0]))


def _candidates(root: str, base: str, value: str) -> Iterator[str]:
    """The path as written, then ever shorter ends of it that still name its split."""
    whole = value if paths.is_absolute(value) else posixpath.join(base.replace("\\", "/"), value)
    parts = [part for part in paths.parts(whole) if part != ".."]
    own = max(
        (i for i, part in enumerate(parts) if roles.read_name(part).split), default=len(parts) - 1
    )
    for cut in range(min(own + 1, 32)):
        yield paths.resolve(root, "/".join(parts[cut:]))


def _outside(probe: InputProbe, origin_folder: str, base: str, value: str) -> list[str]:
    whole = value if paths.is_absolute(value) else posixpath.join(base, value)
    if probe.options.image_root:
        return []
    if storage.is_address(whole) or (whole.startswith("/") and not storage.is_address(probe.root)):
        return [whole.rstrip("/")]
    place = paths.resolve(origin_folder, whole)
    if probe.options.allow_outside_root or paths.is_inside(place, probe.root):
        return [place]
    if storage.stat(place) or probe.holds_anything(place):
        raise ParseError(
            f"{whole} climbs out of {probe.root}",
            "If you trust the file, add --allow_outside_root.",
        )
    return []
