"""Which images belong to a YOLO set. One without a label file does too, as a background image."""

import posixpath
import re
from dataclasses import dataclass

from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION
from beam_pipeline.sources.formats.yolo_yaml import YoloSettings
from beam_pipeline.sources.layout import annotation_files, roles, split_lists
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.roles import Roles
from beam_pipeline.sources.layout.sidecars import SidecarMapping
from beam_pipeline.sources.layout.split_lists import SplitList, Unlisted
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, extension


def open_places(probe: InputProbe, settings: YoloSettings) -> tuple[list[str], list[SplitList]]:
    """The folders of images and labels that the YAML file leads to, now listed; and its lists."""
    files = {path: split for path, split in settings.places.items() if extension(path) == ".txt"}
    lists = [each for pair in files.items() if (each := split_lists.open_list(probe, *pair))]
    folders = [
        *(place for place in settings.places if place not in files),
        *(e.folder for e in lists),
    ]
    # Where Ultralytics looks for the labels.
    folders += [re.sub("(.*)/images(/|$)", r"\1/labels\2", folder) for folder in folders]
    wanted = [_set_around(folder, probe.root) for folder in folders]
    wanted += [probe.root] * bool(settings.stale or not settings.places or probe.options.image_root)
    for folder in paths.outermost([*wanted, *filter(None, [probe.options.image_root])]):
        probe.include(folder)
    return folders, lists


def _set_around(folder: str, root: str) -> str:
    """`pets` for `pets/images/train`. The YAML file may lie among other, vast folders."""
    while paths.is_inside(above := paths.parent(folder), root):
        name = roles.read_name(posixpath.basename(folder))
        if not (name.is_plain and any(name)):
            break
        folder = above
    return folder


def _shape(known: Roles, folder: str) -> tuple[str, ...]:
    """The roles of a path's first folders, then the first name: `images`, `split`, `day1`."""
    path, shape = folder[: paths.id_start(folder, *known.roots)], list[str]()
    for step in filter(None, folder[len(path) :].split("/")):
        path, kind = f"{path}{step}/", roles.read_name(step).kind
        if paths.is_inside(known.top, path):
            continue
        if not kind and step not in dict(known.splits):
            return *shape, f"{step}/"
        shape.append("split" if step in dict(known.splits) else str(kind))
    return tuple(shape)


@dataclass(frozen=True)
class YoloImages:
    roles: Roles
    for_shapes: Roles
    root: str
    # The split of each folder that the YAML file names.
    places: dict[str, str | None]
    # Any other image counts if its path starts like that of a labelled one, ...
    shapes: set[tuple[str, ...]]
    # ... no list does the choosing, and its split is among these. Each is written as its value.
    splits: dict[str | None, str | None]
    needs_no_list: Unlisted

    def row(self, uri: str) -> AnnotationRow | None:
        row = AnnotationRow(uri, id_start=paths.id_start(uri, self.root))
        for place, split in self.places.items():
            if paths.is_inside(uri, place):
                return row._replace(split=split)
        shape = _shape(self.for_shapes, folder := posixpath.dirname(uri))
        is_alike = any(shape[: len(each)] == each for each in self.shapes)
        if not (is_alike and row.id_start and self.needs_no_list(uri)):
            return None
        split = self.roles.place(folder).split
        return row._replace(split=self.splits[split]) if split in self.splits else None

    def has(self, uri: str) -> bool:
        return self.row(uri) is not None


def find_images(
    probe: InputProbe,
    settings: YoloSettings,
    lists: list[SplitList],
    mappings: list[SidecarMapping],
) -> YoloImages:
    stale = probe.splits & settings.stale.keys()
    # An inventory of very many folders may show no file of a small split.
    by_folder = stale if settings.places or stale else {TRAIN, VALIDATION, TEST, None}
    named = {*settings.places.values(), *(by_folder & probe.splits)}
    divided = annotation_files.splits_to_divide(named, probe.options)
    kept = {split: "" if split in divided else split for split in named | by_folder}
    # Only a folder that holds the labels too is a wrapper.
    top = paths.common_folder(
        [f"{each}/" for each in (probe.roles.top, *(h.folder for h in mappings))]
    )
    known, shapes = probe.roles._replace(top=top), set()
    for mapping in mappings:
        folder = posixpath.dirname(mapping.resolver.example[1])
        shape = _shape(known, folder)
        by_role = tuple(step for step in shape if not step.endswith("/"))
        shapes.add(
            by_role if by_role or folder == mapping.folder or mapping.resolver.anywhere else shape
        )
    return YoloImages(
        probe.roles,
        known,
        probe.options.image_root or probe.root,
        {place: kept[split] for place, split in settings.places.items()},
        shapes,
        {split: None if lists else kept[split] for split in by_folder},
        Unlisted.beside(lists),
    )
