"""Reads text files such as `train.txt`, which name the images of a split, one on each line."""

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
# Pascal VOC has lists for each class, and one of its classes is `train`.
_LIST_OF_TRAINS = re.compile("(?i)/imagesets/.*/train_[a-z]+.txt$")
_ROWS_TO_TRY = 10_000


class SplitList(NamedTuple):
    """A list of the images of one split, and where those images are."""

    path: str
    # None for `trainval.txt`, which leaves the split to the other lists.
    split: str | None
    resolver: PathResolver
    # A folder that holds all of the list's images.
    folder: str
    # The parser that fits the list's lines.
    read: annotation_files.Reader


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow]:
    """Yields a row with only the image's name for each line of a list that is not blank."""
    for line, content in enumerate(map(str.strip, file.lines()), start=1):
        match = _IMAGE_FIRST.match(content)
        name = match[1] if match else content
        try:
            if name:
                name = fields.path(name, "the image")
                yield AnnotationRow(name, file.path, line, line)
        except fields.ParseError as error:
            raise error.at(file.path, line) from None


def _read_first_words(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow]:
    """Yields the rows of a list in which further columns follow each stem, and # starts a note."""
    for row in read(file, options):
        if not row.uri.startswith("#"):
            yield row._replace(uri=row.uri.split()[0])


def open_list(probe: InputProbe, path: str, split: str | None) -> SplitList | None:
    """Finds the images of a list by its first lines, or returns None if the list is empty.

    Raises NoImagesError if none of the images that it tries exists.
    """
    try:
        return _open_with(read, probe, path, split)
    except NoImagesError:
        if _LIST_OF_TRAINS.search(path):
            raise
        return _open_with(_read_first_words, probe, path, split)


def _open_with(
    reader: annotation_files.Reader, probe: InputProbe, path: str, split: str | None
) -> SplitList | None:
    items = itertools.islice(reader(probe.text(path), probe.options), _ROWS_TO_TRY)
    rows = [item for item in items if isinstance(item, AnnotationRow)]
    if not rows:
        return None
    resolver = find_resolver(probe, rows, split)
    folder = resolver.folder
    if resolver.as_written:
        folder = paths.common_folder([row.uri for row in rows]) or folder
    return SplitList(path=path, split=split, resolver=resolver, folder=folder, read=reader)


def find_lists(probe: InputProbe) -> list[SplitList]:
    """Returns the input's split lists whose images exist, sorted by path.

    A data set may have several folders of lists, as Pascal VOC has one for each task. Only the
    lists in the most fitting folder are then returned.
    """
    # The lists of each data set, by their folders.
    data_sets: defaultdict[str, dict[str, list[SplitList]]] = defaultdict(dict)
    for file in probe.files(".txt"):
        folder, name = posixpath.split(file.uri[: -len(".txt")])
        parsed = roles.read_name(name)
        is_list = (parsed.split and parsed.is_plain) or re.fullmatch("(?i)train_?val", name)
        if not is_list:
            continue
        data_set = _data_set_key(probe, folder)
        if data_set is None:
            continue
        try:
            split_list = open_list(probe, file.uri, parsed.split)
        except NoImagesError:
            continue
        if split_list:
            data_sets[data_set].setdefault(folder, []).append(split_list)

    preferred = ["main", "imagesets"]
    if probe.options.class_masks:
        preferred = ["segmentation", "main"]

    def rank(folder: str) -> tuple[int, int, str]:
        name = posixpath.basename(folder).lower()
        preference = preferred.index(name) if name in preferred else len(preferred)
        return preference, len(folder), folder

    lists = []
    for lists_by_folder in data_sets.values():
        lists += lists_by_folder[min(lists_by_folder, key=rank)]
    return sorted(lists, key=lambda split_list: split_list.path)


def _data_set_key(probe: InputProbe, folder: str) -> str | None:
    """Returns a key that all folders of lists of one data set share, or None for a stray folder."""
    above_image_sets = re.sub("(?i)/imagesets(/.*)?$", "", folder)
    if above_image_sets != folder:
        return above_image_sets
    parsed = probe.roles.parse_path(folder)
    return str(parsed.split) if parsed.is_usual_location else None


def add_lists(plan: ReadPlan, probe: InputProbe, lists: list[SplitList]) -> None:
    """Adds a task for each list to the plan, whose images then have to go through the join."""
    named_splits = {split_list.split for split_list in lists}
    divided = probe.splits_to_divide(named_splits)
    for split_list in lists:
        # An empty split leaves the choice to --splits.
        split = "" if split_list.split in divided else split_list.split
        annotation_files.add_file(
            plan, probe, split_list.path, split_list.read, split, split_list.resolver
        )
        plan.is_plain = False


@dataclass(frozen=True)
class Unlisted:
    """A test for whether an image is written even if no split list names it.

    Where there is no list for training, the images that no list names are the training set.
    """

    # The image folders of the training lists. An image there is written only if a list names it.
    chosen_by_list: tuple[str, ...] = ()

    @classmethod
    def beside(cls, lists: list[SplitList]) -> "Unlisted":
        """Returns the test for an input that has these lists."""
        training_lists = [split_list for split_list in lists if split_list.split in (None, TRAIN)]
        return cls(tuple(split_list.folder for split_list in training_lists))

    def __call__(self, uri: str) -> bool:
        """Returns whether an image lies outside every folder that a training list covers."""
        return not any(paths.is_inside(uri, folder) for folder in self.chosen_by_list)
