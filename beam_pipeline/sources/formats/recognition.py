"""Recognises annotation files by their content, looking at a few files of each kind and folder."""

import importlib
import posixpath
import re
import typing
from collections import defaultdict
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.values import AnnotationFormatName
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.sidecars import stem_of
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import OTHER, TEXT_KINDS, FileGroup
from beam_pipeline.sources.rows import key_of

# The formats that can be read, by name. Each name in `AnnotationFormatName` is a module here.
FORMATS: dict[str, AnnotationFormat] = {
    name: importlib.import_module(f"beam_pipeline.sources.formats.{name}").FORMAT
    for name in typing.get_args(AnnotationFormatName)
}
# Formats that cannot be read, each with its signature. They are recognised so that a message can
# name them.
UNSUPPORTED_FORMATS = {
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
# How many files of each group are tested as sidecars.
_SIDECARS_PER_GROUP = 3
# How many files of each kind are tested as files that describe many images.
_CANDIDATES_PER_KIND = 60


class _Candidate(NamedTuple):
    """A file that may describe many images. The most likely candidates sort first."""

    is_far: bool
    files_in_group: int
    negated_size: int
    path: str


def _unsupported_format_of(probe: InputProbe, path: str) -> str | None:
    head = probe.head(path)
    for name, signature in UNSUPPORTED_FORMATS.items():
        if re.search(signature, head):
            return name
    return None


def is_paired(probe: InputProbe, path: str) -> bool:
    """Returns whether the inventory has an image with this file's stem, in any folder."""
    return key_of(stem_of(path, posixpath.dirname(path))) in probe.folders_by_key


def recognise(probe: InputProbe) -> dict[str, Evidence]:
    """Returns the input's annotation files by the name of their format, supported or not."""
    groups = [
        group
        for group in probe.groups
        if group.kind in (*TEXT_KINDS, OTHER) and group not in probe.images
    ]
    examples_by_group = [_sidecar_examples(probe, group) for group in groups]
    candidates = _candidates_for_many_images(probe, groups)
    # `probe.head` caches what it reads, so this fetches all files in parallel for the tests below.
    list(storage.parallel_map(probe.head, set(candidates).union(*examples_by_group)))

    recognised: defaultdict[str, Evidence] = defaultdict(lambda: Evidence(files=[], groups=[]))
    for group, examples in zip(groups, examples_by_group, strict=True):
        name = _format_of_sidecars(probe, examples)
        if name:
            recognised[name].groups.append(group)
    for path in sorted(candidates):
        name = format_of_file(probe, path)
        if name:
            recognised[name].files.append(path)
    return dict(recognised)


def _format_of_sidecars(probe: InputProbe, examples: list[str]) -> str | None:
    """Returns the first format in which any of these files describes one image, or None."""
    for path in examples:
        if is_paired(probe, path):
            unsupported = _unsupported_format_of(probe, path)
            if unsupported:
                return unsupported
    for name, annotation_format in FORMATS.items():
        describes_one = annotation_format.describes_one
        if describes_one and any(describes_one(probe, path) for path in examples):
            return name
    return None


def format_of_file(probe: InputProbe, path: str) -> str | None:
    """Returns the format, supported or not, of a file that describes many images, or None."""
    unsupported = _unsupported_format_of(probe, path)
    if unsupported:
        return unsupported
    # Many files pass for a table, so the formats with a signature of their own are tried first.
    for name in sorted(FORMATS, key=lambda name: name == "table"):
        describes_many = FORMATS[name].describes_many
        if describes_many and describes_many(probe, path):
            return name
    return None


def _sidecar_examples(probe: InputProbe, group: FileGroup) -> list[str]:
    """Returns a few of a group's non-empty files, preferring those with the stem of an image."""
    files = (file.uri for file in group.files if file.size)
    return sorted(files, key=lambda path: not is_paired(probe, path))[:_SIDECARS_PER_GROUP]


def _candidates_for_many_images(probe: InputProbe, groups: list[FileGroup]) -> list[str]:
    """Returns the paths of the files of each kind that most likely describe many images.

    It prefers files near the top of the input, then files with few neighbours, then large files.
    """
    candidates_by_kind = defaultdict(list)
    for group in groups:
        if group.kind == OTHER or not paths.is_inside(group.folder, probe.root):
            continue
        is_far = not probe.roles.parse_path(group.folder).is_usual_location
        for file in group.files:
            if not file.size:
                continue
            is_sidecar = group.count > 1 and is_paired(probe, file.uri)
            if not is_sidecar:
                candidate = _Candidate(
                    is_far=is_far,
                    files_in_group=group.count,
                    negated_size=-file.size,
                    path=file.uri,
                )
                candidates_by_kind[group.kind].append(candidate)

    most_likely = []
    for candidates in candidates_by_kind.values():
        most_likely += sorted(candidates)[:_CANDIDATES_PER_KIND]
    return [candidate.path for candidate in most_likely]
