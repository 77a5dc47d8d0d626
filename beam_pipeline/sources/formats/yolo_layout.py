"""Where a YOLO set keeps its images, labels and class names. Its YAML's paths are often stale."""

import itertools
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import split_named, split_order
from beam_pipeline.sources import annotation_files, paths
from beam_pipeline.sources.class_names import given_class_names, read_names
from beam_pipeline.sources.parsing import fields, text
from beam_pipeline.sources.parsing.fields import Fault
from beam_pipeline.sources.path_resolver import NoImagesError, PathResolver, find_resolver
from beam_pipeline.sources.probe import InputProbe, first_text
from beam_pipeline.sources.rows import extension

YAML = (".yaml", ".yml")
_YAML_SIGN = re.compile(r"""^[ \t{]*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_LABEL_SIGN = re.compile(r"\s*[0-9.]+([ \t,]+[-+0-9.,eE]+){4}")
_LARGEST_YAML = 1_000_000
_NAME_FILES = ("classes.txt", "labels.txt", "obj.names", "classes.names", "_darknet.labels")


class Folder(NamedTuple):
    images: str
    labels: str
    split: str | None
    # Whether only the images that a list names belong to the set.
    by_list: bool = False


@dataclass
class YoloLayout:
    folders: list[Folder] = field(default_factory=list)
    # Each text file of image paths, its split, and where those paths lead.
    lists: list[tuple[str, str, PathResolver]] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    # How many keypoints an object has, and how many numbers each.
    keypoint_shape: tuple[int, int] = (0, 0)
    flip_idx: tuple[int, ...] = ()
    warnings: list[str] = field(default_factory=list)


def find(probe: InputProbe) -> list[str]:
    """The YAML files that describe a data set; without any, one label file."""
    files = probe.files(probe.root, *YAML)[:10]
    if described := [path for path in files if _YAML_SIGN.search(first_text(path))]:
        return described
    for place in probe.places():
        if posixpath.basename(place) == "labels":
            files = [storage.join(place, name) for name in probe.files_below(place, ".txt")]
        else:
            files = [path for path in probe.files(place, ".txt")[:8] if probe.is_sidecar(path)]
        for path in files[:8]:
            if holds_labels(path):
                return [path]
    return []


def holds_labels(path: str) -> bool:
    return _LABEL_SIGN.match(first_text(path)) is not None


def swapped(path: str, old: str, new: str) -> str:
    """With the last folder called `old` renamed."""
    before, found, after = f"/{path}".rpartition(f"/{old}/")
    return f"{before}/{new}/{after}"[1:] if found else path


def read_layout(probe: InputProbe, evidence: list[str]) -> YoloLayout:
    if evidence[1:]:
        raise DataError(
            f"Both {evidence[0]} and {evidence[1]} describe a YOLO set.\nGive one as --input."
        )
    layout, path = YoloLayout(), next((each for each in evidence if extension(each) in YAML), "")
    settings = _load(path) if path else {}
    beside = list(_folders_beside(probe))
    try:
        layout.names = _names(settings.get("names"))
        layout.keypoint_shape = _keypoint_shape(settings.get("kpt_shape"))
        if "keypoints" in probe.options.include:
            layout.flip_idx = _flip_idx(settings.get("flip_idx"), layout.keypoint_shape[0])
        for split, value in _split_paths(settings):
            _add(layout, probe, split, fields.text(settings.get("path"), "`path`"), value, beside)
    except Fault as fault:
        raise DataError(f"{path}: {fault.args[0]}.\n{fault.args[1]}") from None
    if not layout.folders:
        for split, list_file in _lists_beside(probe):
            _add_list(layout, probe, split, list_file)
    layout.folders = layout.folders or [_folder(probe, *each) for each in beside]
    if not any(_has_labels(probe, folder) for folder in layout.folders):
        looked = ", ".join(folder.labels for folder in layout.folders) or probe.root
        raise NoImagesError(
            f"No YOLO label file was found in {looked}.\nEach image's labels belong at its path "
            "with `images` made `labels`, and the extension .txt."
        )
    layout.names = layout.names or _names_elsewhere(probe, layout)
    return layout


def _has_labels(probe: InputProbe, folder: Folder) -> bool:
    if folder.labels != folder.images or probe.holds_anything(f"{folder.labels}/labels"):
        return True
    names = itertools.islice(probe.files_below(folder.labels, ".txt"), 20)
    return any(probe.has_image(folder.images, name[:-4]) for name in names)


def _load(path: str) -> dict[str, Any]:
    with text.opened(path) as file:
        content = file.read(_LARGEST_YAML + 1)
    if len(content) > _LARGEST_YAML:
        raise DataError(f"{path} is over 1 MB.\nGive the YAML file that names the classes.")
    try:
        # This loader makes only text, lists and maps: it runs nothing, and `no` stays a name.
        _check_nesting(content)
        settings = yaml.load(content, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        fault = Fault(
            f"it is not valid YAML ({getattr(error, 'problem', None) or 'a bad character'})"
        )
        raise fault.at(path, mark.line + 1 if mark else 1) from None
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
            raise Fault(f"`names` has the key {fields.show(key)}, not a class number")
        numbered[int(key)] = fields.class_name(name, f"the name of class {key}")
    return numbered


def _names_elsewhere(probe: InputProbe, layout: YoloLayout) -> dict[int, str]:
    places = [probe.root, *(folder.labels for folder in layout.folders), *probe.places()]
    for place, name in itertools.product(dict.fromkeys(places), _NAME_FILES):
        if storage.stat(path := storage.join(place, name)):
            return dict(enumerate(read_names(path)))
    return dict(enumerate(given_class_names(probe.options.class_names)))


def _keypoint_shape(value: Any) -> tuple[int, int]:
    shape = [int(each) for each in fields.numbers(value, "`kpt_shape`")]
    if shape and (len(shape) != 2 or shape[0] < 1 or shape[1] not in (2, 3)):
        raise Fault(f"`kpt_shape` is {shape}, not a count and 2 or 3")
    return (shape[0], shape[1]) if shape else (0, 0)


def _flip_idx(value: Any, keypoints: int) -> tuple[int, ...]:
    order = tuple(map(int, fields.numbers(value or None, "`flip_idx`")))
    if order and sorted(order) != list(range(keypoints)):
        raise Fault(f"`flip_idx` does not name each of the {keypoints} keypoints once, from 0")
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


def _add(
    layout: YoloLayout,
    probe: InputProbe,
    split: str,
    base: str,
    value: str,
    beside: list[tuple[str, str | None]],
) -> None:
    is_list = extension(value) == ".txt"
    exists = storage.stat if is_list else probe.holds_anything
    places = list(itertools.islice(filter(exists, _candidates(probe, base, value)), 1))
    if not places and (same := [images for images, its_split in beside if its_split == split]):
        places, is_list = same, False
    places = places or list(filter(exists, _outside(probe, base, value)))
    if not places:
        layout.warnings.append(f"The {split} images of the YAML file, {value}, are not there.")
    for place in places:
        if is_list:
            _add_list(layout, probe, split, place)
        elif taken := [folder.split for folder in layout.folders if folder.images == place]:
            if split not in taken:
                layout.warnings.append(
                    f"{place} is both {taken[0]} and {split}; it is written as {taken[0]}."
                )
        else:
            layout.folders.append(_folder(probe, place, split))


def _candidates(probe: InputProbe, base: str, value: str) -> Iterator[str]:
    """The path as written, then ever shorter ends of it that still name its split."""
    whole = value if paths.is_absolute(value) else posixpath.join(base.replace("\\", "/"), value)
    parts = [part for part in paths.parts(whole) if part != ".."]
    own = max(
        (i for i, part in enumerate(parts) if paths.split_of_name(part)), default=len(parts) - 1
    )
    for cut in range(min(own + 1, 32)):
        yield paths.resolve(probe.options.image_root or probe.root, "/".join(parts[cut:]))


def _outside(probe: InputProbe, base: str, value: str) -> list[str]:
    whole = value if paths.is_absolute(value) else posixpath.join(base, value)
    if probe.options.image_root:
        return []
    if storage.is_address(whole) or (whole.startswith("/") and not storage.is_address(probe.root)):
        return [whole.rstrip("/")]
    place = paths.resolve(probe.root, whole)
    if probe.options.allow_outside_root or paths.is_inside(place, probe.root):
        return [place]
    if storage.stat(place) or probe.holds_anything(place):
        raise Fault(
            f"{whole} climbs out of {probe.root}",
            "If you trust the file, add --allow_outside_root.",
        )
    return []


def _add_list(layout: YoloLayout, probe: InputProbe, split: str, path: str) -> None:
    if any(path == other for other, _, _ in layout.lists):
        layout.warnings.append(f"{path} lists two splits; it is written as the first.")
    elif rows := list(itertools.islice(annotation_files.read_names(path, probe.options), 10_000)):
        resolver = find_resolver(probe, rows, split)
        layout.lists.append((path, split, resolver))
        common = paths.common_folder([row.uri for row in rows])
        folder = _folder(probe, common if resolver.as_written else resolver.folder, None)
        layout.folders.append(folder._replace(by_list=True))


def _lists_beside(probe: InputProbe) -> Iterator[tuple[str, str]]:
    """Darknet's `train.txt`."""
    for path in probe.files(probe.root, ".txt"):
        split = split_named(posixpath.basename(path)[:-4])
        if split and not probe.is_sidecar(path):
            yield split, path


def _folders_beside(probe: InputProbe) -> Iterator[tuple[str, str | None]]:
    """`images/train`, `train/images`, `train`, `images`, or the root itself."""
    root = probe.options.image_root or probe.root
    names = probe.folders(root)
    splits = [
        (storage.join(root, n), paths.split_of_name(n)) for n in names if paths.split_of_name(n)
    ]
    for folder, split in splits:
        yield storage.join(folder, "images") if "images" in probe.folders(folder) else folder, split
    if "images" in names:
        images = storage.join(root, "images")
        inner = [(storage.join(images, n), split_named(n)) for n in probe.folders(images)]
        yield from inner if inner and all(split for _, split in inner) else [(images, None)]
    elif not splits:
        yield root, None


def _folder(probe: InputProbe, images: str, split: str | None) -> Folder:
    root = probe.options.image_root
    mirrored = probe.root + images[len(root) :] if root else images
    # With --image_root, the labels may have stayed with the input.
    for place in (
        images,
        mirrored,
        f"{probe.root}/images{mirrored[len(probe.root) :]}" if root else images,
    ):
        labels = swapped(f"{place}/", "images", "labels")[:-1]
        if labels != place and probe.holds_anything(labels):
            return Folder(images, labels, split)
    return Folder(images, images, split)
