"""Recognises annotation files by their content, from a few of each kind and folder."""

import importlib
import posixpath
import re
import typing
from collections import defaultdict

from beam_pipeline import storage
from beam_pipeline.config.values import AnnotationFormatName
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.sidecars import stem_of
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import OTHER, TEXT_KINDS, FileGroup
from beam_pipeline.sources.rows import key_of

FORMATS: dict[str, AnnotationFormat] = {
    name: importlib.import_module(f"beam_pipeline.sources.formats.{name}").FORMAT
    for name in typing.get_args(AnnotationFormatName)
}
_NUMBER = r"-?[0-9.]+"
# Those that are known, and not read.
FOREIGN = {
    "KITTI": rf"\A\s*[A-Za-z_]\S*( +{_NUMBER}){{14}}",
    "DOTA": rf"\A((imagesource|gsd):.*\n)*({_NUMBER} +){{8}}[A-Za-z]",
    "Keras YOLO": r"\A[^\n,]+\.[A-Za-z]{3,4} +[0-9.]+(,[0-9.]+){4}\s",
    "WIDER FACE": r"\A\S+\.jpg\n[0-9]+\n([0-9]+ ){4}",
    "Supervisely": r'"classTitle"\s*:',
    "Cityscapes polygons": r'\A\s*\{\s*"imgHeight"\s*:',
    "BDD100K": r'"box2d"\s*:\s*\{',
    "Datumaro": r'"dm_format_version"|"items"\s*:\s*\[\s*\{\s*"id"[^\]]{0,99}"annotations"',
    "Labelbox": r'"data_row"\s*:\s*\{',
    "VoTT": r'"boundingBox"\s*:\s*\{\s*"height"',
    "dlib": r"<image file=[^>]+>\s*<box ",
}
_FILES_OF_A_GROUP, _FILES_OF_A_KIND = 3, 60


def foreign_format(probe: InputProbe, path: str) -> str | None:
    return next((name for name, sign in FOREIGN.items() if re.search(sign, probe.head(path))), None)


def is_paired(probe: InputProbe, path: str) -> bool:
    """Whether an image is known to have its stem."""
    return key_of(stem_of(path, posixpath.dirname(path))) in probe.folders_by_key


def recognise(probe: InputProbe) -> dict[str, Evidence]:
    """By the name of each format that the input shows, be it read or foreign."""
    seen: defaultdict[str, Evidence] = defaultdict(lambda: Evidence([], []))
    groups = [g for g in probe.groups if g.kind in (*TEXT_KINDS, OTHER) and g not in probe.images]
    shown, files = [_some_files(probe, group) for group in groups], _lone_files(probe, groups)
    list(storage.parallel_map(probe.head, {*files, *(path for each in shown for path in each)}))
    for group, some in zip(groups, shown, strict=True):
        paired = (foreign_format(probe, path) for path in some if is_paired(probe, path))
        names = [name for name in paired if name][:1] or [
            name
            for name, each in FORMATS.items()
            if each.describes_one and any(each.describes_one(probe, path) for path in some)
        ]
        for name in names[:1]:
            seen[name].groups.append(group)
    for path in sorted(files):
        if found := format_of_file(probe, path):
            seen[found].files.append(path)
    return dict(seen)


def format_of_file(probe: InputProbe, path: str) -> str | None:
    """Of one that describes many images. A tool's own sign says more than a table's."""
    ranked = sorted(FORMATS.items(), key=lambda pair: pair[0] == "table")
    names = (n for n, each in ranked if each.describes_many and each.describes_many(probe, path))
    return foreign_format(probe, path) or next(names, None)


def _some_files(probe: InputProbe, group: FileGroup) -> list[str]:
    files = (file.uri for file in group.files if file.size)
    return sorted(files, key=lambda path: not is_paired(probe, path))[:_FILES_OF_A_GROUP]


def _lone_files(probe: InputProbe, groups: list[FileGroup]) -> list[str]:
    """Those that may describe many images: the nearest to the top, and the largest."""
    by_kind = defaultdict(list)
    for group in groups:
        is_far = not probe.roles.place(group.folder).is_near
        is_own = paths.is_inside(group.folder, probe.root) and group.kind != OTHER
        for file in group.files if is_own else ():
            if file.size and not (group.count > 1 and is_paired(probe, file.uri)):
                by_kind[group.kind].append((is_far, group.count, -file.size, file.uri))
    return [each[-1] for files in by_kind.values() for each in sorted(files)[:_FILES_OF_A_KIND]]
