"""Text files such as `train.txt`, which name the images of a split, one on each line."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import image_formats
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import annotation_files, roles
from beam_pipeline.sources.layout.path_resolver import NoImagesError, PathResolver, find_resolver
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow

# A label or the path of an annotation file may follow the image.
_IMAGE_FIRST = re.compile(rf"(.+?{image_formats.SUFFIX_PATTERN})\s")
_ROWS_TO_TRY = 10_000


class SplitList(NamedTuple):
    path: str
    # None for `trainval.txt`, which leaves the split to the other lists.
    split: str | None
    resolver: PathResolver
    # One that holds all of its images.
    folder: str


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow]:
    for line, content in enumerate(map(str.strip, file.lines()), start=1):
        name = match[1] if (match := _IMAGE_FIRST.match(content)) else content
        try:
            if name:
                name = fields.path(name, "the image")
                yield AnnotationRow(name, file.path, line, line)
        except fields.ParseError as parse_error:
            raise parse_error.at(file.path, line) from None


def open_list(probe: InputProbe, path: str, split: str | None) -> SplitList | None:
    rows = list(itertools.islice(read(probe.text(path), probe.options), _ROWS_TO_TRY))
    if not rows:
        return None
    resolver = find_resolver(probe, rows, split)
    common = paths.common_folder([row.uri for row in rows]) if resolver.as_written else ""
    return SplitList(path, split, resolver, common or resolver.folder)


def find_lists(probe: InputProbe) -> list[SplitList]:
    """Where a set has several folders of lists, as VOC has one for each task, one counts."""
    by_set: defaultdict[str, defaultdict[str, list[SplitList]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for file in probe.files(".txt"):
        folder, name = posixpath.split(file.uri[:-4])
        read_name, set_folder = roles.read_name(name), re.sub("(?i)/imagesets(/.*)?$", "", folder)
        is_list = (read_name.split and read_name.is_plain) or re.fullmatch("(?i)train_?val", name)
        place = probe.roles.place(folder)
        if not is_list or (set_folder == folder and not place.is_near):
            continue
        try:
            if found := open_list(probe, file.uri, read_name.split):
                by_set[set_folder if set_folder != folder else str(place.split)][folder].append(
                    found
                )
        except NoImagesError:
            continue
    tasks = ["segmentation", "main"] if probe.options.class_masks else ["main", "imagesets"]

    def rank(folder: str) -> tuple[int, int, str]:
        return [*tasks, name := posixpath.basename(folder).lower()].index(name), len(folder), folder

    return sorted(each for folders in by_set.values() for each in folders[min(folders, key=rank)])


def add_lists(plan: ReadPlan, probe: InputProbe, lists: list[SplitList]) -> None:
    divided = annotation_files.splits_to_divide({each.split for each in lists}, probe.options)
    for path, split, resolver, _ in lists:
        split = "" if split in divided else split
        annotation_files.add_file(plan, probe, path, read, split, resolver)
        plan.is_plain = False


@dataclass(frozen=True)
class Unlisted:
    """Tells the images that need no list. Without one for training, they are the training set."""

    chosen_by_list: tuple[str, ...] = ()

    @classmethod
    def beside(cls, lists: list[SplitList]) -> "Unlisted":
        return cls(tuple(each.folder for each in lists if each.split in (None, TRAIN)))

    def __call__(self, uri: str) -> bool:
        return not any(paths.is_inside(uri, folder) for folder in self.chosen_by_list)
