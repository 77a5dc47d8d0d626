"""Which images belong to a YOLO set. One without a label file does too: it has no objects."""

import posixpath
import re
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.sources import annotation_files, paths, roles, split_lists
from beam_pipeline.sources.formats.yolo_yaml import YoloSettings
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.roles import Roles
from beam_pipeline.sources.rows import AnnotationRow, extension
from beam_pipeline.sources.sidecars import Home
from beam_pipeline.sources.split_lists import SplitList, Unlisted


def open_places(probe: InputProbe, settings: YoloSettings) -> list[SplitList]:
    """Lists the folders that the YAML file leads to, and gives its lists of images."""
    files = {path: split for path, split in settings.places.items() if extension(path) == ".txt"}
    lists = [each for pair in files.items() if (each := split_lists.open_list(probe, *pair))]
    named = [posixpath.dirname(each.resolver.example[1]) for each in lists]
    for folder in [*(place for place in settings.places if place not in files), *named]:
        if not probe.is_listed(folder):
            probe.include(_top(probe, folder))
            probe.include(_top(probe, labels_of(folder)))
    if probe.is_file and (settings.stale or not settings.places):
        probe.include(probe.root)
        probe.include(probe.options.image_root or probe.root)
    for name in probe.folders(probe.root):
        if roles.read_name(name).kind == roles.ANNOTATIONS:
            probe.include(storage.join(probe.root, name))
    return lists


def labels_of(images: str) -> str:
    """Where Ultralytics looks for them."""
    return re.sub("(.*)/images(/|$)", r"\1/labels\2", images)


def _top(probe: InputProbe, folder: str) -> str:
    """The folder beside the YAML file that holds this one."""
    if not paths.is_inside(paths.parent(folder), probe.root):
        return folder
    return storage.join(probe.root, folder[len(probe.root) + 1 :].partition("/")[0])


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
class Members:
    roles: Roles
    for_shapes: Roles
    root: str
    # The split of each folder that the YAML file names.
    places: dict[str, str]
    # Any other image counts if its path starts like that of a labelled one, ...
    shapes: set[tuple[str, ...]]
    # ... and its split is one of these, if there are any, and no list does the choosing.
    splits: dict[str | None, str] | None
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
        if self.splits is None:
            return row
        own = self.splits.get(self.roles.place(folder).split)
        return None if own is None else row._replace(split=own)

    def has(self, uri: str) -> bool:
        return self.row(uri) is not None


def find_members(
    probe: InputProbe, settings: YoloSettings, lists: list[SplitList], homes: list[Home]
) -> Members:
    at_hand = {probe.roles.place(group.folder).split for group in probe.images}
    stale = settings.stale.keys() & at_hand
    divided = annotation_files.splits_to_divide({*settings.places.values(), *stale}, probe.options)
    kept = {
        split: "" if split in divided else split for split in {*settings.places.values(), *stale}
    }
    # Only a folder that holds the labels too is a wrapper.
    top = paths.common_folder(
        [f"{each}/" for each in (probe.roles.top, *(h.folder for h in homes))]
    )
    known, shapes = probe.roles._replace(top=top), set()
    for home in homes:
        folder = posixpath.dirname(home.resolver.example[1])
        shape = _shape(known, folder)
        by_role = tuple(step for step in shape if not step.endswith("/"))
        shapes.add(by_role if by_role or folder == home.folder or home.resolver.anywhere else shape)
    return Members(
        probe.roles,
        known,
        probe.options.image_root or probe.root,
        {place: kept[split] for place, split in settings.places.items()},
        shapes,
        {split: kept[split] for split in stale} if settings.places or stale else None,
        Unlisted.beside(lists),
    )
