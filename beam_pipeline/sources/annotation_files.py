"""Files that annotate many images each: tables, Vertex JSONL and COCO."""

import functools
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.sample.split_names import TRAIN, split_named
from beam_pipeline.sources import join, paths, scan
from beam_pipeline.sources.findings import Notes
from beam_pipeline.sources.parsing import fields, text
from beam_pipeline.sources.path_resolver import NoImagesError, PathResolver, find_resolver
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.ranges import NameRange
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.tasks import ReadPlan, Result, Task

Reader = Callable[[str, Config], Iterator[AnnotationRow | Notes]]

_ROWS_TO_TRY = 5000
# Rows of one image that lie within this many of each other travel as one fragment.
_ROWS_TO_HOLD = 250_000
# A listed name costs about a hundredth of a request for one file.
_NAMES_WORTH_LISTING = 50


@dataclass(frozen=True)
class ReadFile(Task):
    read: Reader
    path: str
    # For rows that name none.
    split: str | None
    placement: PathResolver
    # Whether to list the images itself, once it knows the folder that holds them all.
    lists_images: bool
    config: Config

    def run(self) -> Iterator[Task | Result]:
        first, last, images = "", "", 0
        for item in _gathered(self.read(self.path, self.config), self.config):
            if isinstance(item, AnnotationRow):
                item = self._placed(item)
                first, last, images = (
                    min(first or item.uri, item.uri),
                    max(last, item.uri),
                    images + 1,
                )
            yield item
        folder = paths.common_folder([first, last])
        if not self.lists_images or folder in ("", "gs:/"):
            return
        if not self.placement.as_written and paths.is_inside(folder, self.placement.folder):
            yield scan.Scan(folder, self.config, scan.at_its_path, None, frozenset([self.path]))
        else:
            names = NameRange(first[len(folder) + 1 :], last[len(folder) + 1 :] + "~")
            yield scan.Glance(folder, names, 1000 + _NAMES_WORTH_LISTING * images)

    def _placed(self, row: AnnotationRow) -> AnnotationRow:
        split = row.split or self.split
        if split is None and paths.is_absolute(row.uri):
            # The folders of an address are those of its bucket, not of a data set.
            split = ""
        return self.placement.apply(row, split)


def read_names(path: str, config: Config) -> Iterator[AnnotationRow]:
    """A list with one image on each line."""
    for line, name in enumerate(text.lines(path), start=1):
        try:
            if name.strip():
                yield AnnotationRow(fields.path(name, "the image"), path, line, line)
        except fields.Fault as fault:
            raise fault.at(path, line) from None


def _gathered(
    items: Iterable[AnnotationRow | Notes], config: Config
) -> Iterator[AnnotationRow | Notes]:
    """Fewer, larger fragments make the shuffle several times cheaper."""
    held: dict[tuple[object, ...], list[AnnotationRow]] = {}
    count = 0
    for item in items:
        if isinstance(item, Notes):
            yield item
            continue
        rows = held.setdefault((item.uri, item.split, item.group, item.columns), [])
        rows.append(item)
        size = join.size_of(item)
        # Each row but the image's own adds at least one, so this stops a flood early.
        join.check_size(item, max(size, size and len(rows) - 1), config)
        if (count := count + max(1, size)) >= _ROWS_TO_HOLD:
            yield from map(_as_one, held.values())
            held, count = {}, 0
    yield from map(_as_one, held.values())


def _as_one(rows: list[AnnotationRow]) -> AnnotationRow:
    if len(rows) == 1:
        return rows[0]
    return rows[0]._replace(
        labels=tuple(label for row in rows for label in row.labels),
        objects=tuple(instance for row in rows for instance in row.objects),
        captions=tuple(caption for row in rows for caption in row.captions),
    )


def split_of_file(survey: InputProbe, path: str) -> str | None:
    if split := paths.split_of_name(posixpath.basename(path)):
        return split
    if not survey.is_file:
        return paths.split_in(path[paths.id_start(path, survey.root) :])
    # `~/dev` is no split, unless another lies beside it.
    split = split_named(posixpath.basename(survey.root))
    beside = survey.folders(paths.parent(survey.root)) if split else []
    return split if set(map(split_named, beside)) - {None, split} else None


def plan_files(survey: InputProbe, files: list[str], read: Reader) -> ReadPlan:
    config, plan = survey.config, ReadPlan()
    splits = {path: split_of_file(survey, path) for path in files}
    placements = _placements(survey, splits, read, plan.notes)
    named = {splits[path] for path in placements}
    divided = named if survey.is_file and config.splits else splits_to_divide(named, config)
    whole: list[str] = []
    by_name: list[str] = []
    for path, placement in placements.items():
        lists = placement.as_written or (survey.is_file and not placement.anywhere)
        split = "" if splits[path] in divided else splits[path]
        plan.tasks.append(ReadFile(read, path, split, placement, lists, config))
        plan.image_folders.append(placement.folder)
        if not lists:
            (by_name if placement.anywhere else whole).append(placement.folder)
    describers = [(folder, scan.at_its_path) for folder in paths.outermost(whole)]
    for folder in paths.outermost(by_name):
        describers.append((folder, functools.partial(scan.by_its_name, folder, not whole)))
    for folder, describe in describers:
        plan.tasks.append(scan.Scan(folder, config, describe, None, frozenset(files)))
    if describers and not survey.is_file:
        plan.notes.warnings |= set(_unread_splits(survey, whole + by_name))
    return plan


def splits_to_divide(named: set[str | None], config: Config) -> set[str | None]:
    """Kaggle's `train.csv` is all the labelled data, and --splits is there to divide it."""
    return {TRAIN} if config.splits.keys() - {TRAIN} - named else set()


def _placements(
    survey: InputProbe, splits: dict[str, str | None], read: Reader, notes: Notes
) -> dict[str, PathResolver]:
    placements, lost = {}, {}
    for path, split in splits.items():
        items = itertools.islice(read(path, survey.config), _ROWS_TO_TRY)
        rows = [row for row in items if isinstance(row, AnnotationRow) and not row.problem]
        try:
            if not rows:
                raise NoImagesError(f"{path} names no image.\nCheck that it is the whole file.")
            placements[path] = find_resolver(survey, rows, split)
        except NoImagesError as error:
            # COCO's annotations come in one archive, and each split's images in another.
            if rows and not _is_absent(survey, path, split):
                raise
            lost[path] = error
    if not placements:
        raise next(iter(lost.values()))
    notes.warnings |= {f"{path} was not read: none of its images is there." for path in lost}
    return placements


def _is_absent(survey: InputProbe, path: str, split: str | None) -> bool:
    root = survey.config.image_root or survey.root
    folders = [
        root,
        *(storage.join(root, n) for n in survey.folders(root) if paths.names_images(n)),
    ]
    present = {paths.split_of_name(name) for folder in folders for name in survey.folders(folder)}
    return split is not None and split not in present and bool(present - {None})


def _unread_splits(survey: InputProbe, scanned: list[str]) -> Iterator[str]:
    root = survey.config.image_root or survey.root
    for name in filter(split_named, survey.folders(root)):
        folder = storage.join(root, name)
        if not any(paths.is_inside(folder, s) or paths.is_inside(s, folder) for s in scanned):
            yield f"{folder} was not read: no annotation file names its images."
