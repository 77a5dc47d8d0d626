"""Files that annotate many images each, such as tables and COCO."""

import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION, split_named
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.layout.path_resolver import NoImagesError, PathResolver, find_resolver
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import ListFiles, ListVersions, paths
from beam_pipeline.sources.listing.ranges import NameRange
from beam_pipeline.sources.rows import AnnotationRow, check_size, folded, size_of
from beam_pipeline.sources.scan_result import SPLIT_WITHOUT_IMAGES, ScanNote, SourceMetadata
from beam_pipeline.sources.tasks import Result, Task

Reader = Callable[[TextFile, SourceOptions], Iterator[AnnotationRow | ScanNote]]

_AFTER_TRAINING = 10**9
_ROWS_TO_TRY = 5000
# Rows of one image that lie within this many of each other travel as one. A box takes 300 bytes.
_ROWS_TO_HOLD = 1_000_000
# A listed name costs about a hundredth of a request for one file.
_NAMES_WORTH_LISTING = 50
_FEW_IMAGES = 10_000


@dataclass(frozen=True)
class ReadFile(Task):
    read: Reader
    file: TextFile
    # For rows that name none.
    split: str | None
    resolver: PathResolver
    options: SourceOptions
    # If set, it lists those of its images itself that lie outside these folders.
    listed: tuple[str, ...] | None = None

    def run(self) -> Iterator[Task | Result]:
        first, last, images, some = "", "", 0, []
        for item in _gathered(self.read(self.file, self.options), self.options):
            if isinstance(item, AnnotationRow):
                item = self._placed(item)
                first, last = min(first or item.uri, item.uri), max(last, item.uri)
                some += [item.uri] * ((images := images + 1) <= _FEW_IMAGES)
            elif isinstance(item, SourceMetadata) and self.split in (VALIDATION, TEST):
                # Such a file may declare fewer classes. The training file's order wins.
                places = item.declared_classes
                item.declared_classes = {name: _AFTER_TRAINING + places[name] for name in places}
            yield item
        yield self.file.notice()
        folder = paths.common_folder([first, last])
        if self.listed is None or not folder or folder.endswith(":/"):
            return
        if any(paths.is_inside(folder, each) for each in self.listed):
            return
        if self.resolver.as_written or not paths.is_inside(folder, self.resolver.folder):
            names = NameRange(first[len(folder) + 1 :], last[len(folder) + 1 :] + "~")
            yield ListVersions(folder, names, 1000 + _NAMES_WORTH_LISTING * images)
        elif images > _FEW_IMAGES:
            yield ListFiles(folder, (*self.options.data_sets, *self.listed))
        else:
            yield from _list_named(ListFiles(folder, (*self.options.data_sets, *self.listed)), some)

    def _placed(self, row: AnnotationRow) -> AnnotationRow:
        split = row.split or self.split
        if split is None and paths.is_absolute(row.uri):
            # The folders of an address are those of its bucket, not of a data set.
            split = ""
        return self.resolver.apply(row, split)


def _list_named(whole: ListFiles, uris: list[str]) -> Iterator[Any]:
    """A small table may lie among vast folders that it has nothing to do with."""
    named = {folded(uri[len(whole.root) + 1 :].partition("/")[0]) for uri in uris}
    folders, files = storage.children(whole.root)
    yield from whole.emit(files)
    for name in (name for name in folders if folded(name) in named):
        yield from replace(whole, root=storage.join(whole.root, name)).run()


def _gathered(
    items: Iterable[AnnotationRow | ScanNote], options: SourceOptions
) -> Iterator[AnnotationRow | ScanNote]:
    """Fewer, larger rows make the shuffle several times cheaper."""
    held: dict[tuple[object, ...], _RowsOfImage] = {}
    count = 0
    for item in items:
        if not isinstance(item, AnnotationRow):
            yield item
            continue
        if (rows := held.get(key := (item.uri, item.split, item.group, item.columns))) is None:
            rows = held[key] = _RowsOfImage(item)
        count += rows.add(item, options) or 1
        if count >= _ROWS_TO_HOLD:
            yield from _emptied(held)
            count = 0
    yield from _emptied(held)


class _RowsOfImage:
    __slots__ = ("_captions", "_first", "_labels", "_objects", "_sized")

    def __init__(self, first: AnnotationRow) -> None:
        self._first, self._sized = first, 0
        self._labels: list[tuple[str, ...]] = []
        self._objects: list[Box] = []
        self._captions: list[str] = []

    def add(self, row: AnnotationRow, options: SourceOptions) -> int:
        """Gives the row's size."""
        self._objects += row.objects
        self._captions += row.captions
        if row.labels:
            self._labels.append(row.labels)
        size = size_of(row)
        # This stops a flood early. The join counts exactly.
        self._sized += size > 0
        if self._sized > options.max_objects or size > options.max_objects:
            check_size(row, max(size, self._sized), options)
        return size

    def as_one(self) -> AnnotationRow:
        return self._first._replace(
            labels=tuple(itertools.chain.from_iterable(self._labels)),
            labels_differ=len(set(map(frozenset, self._labels))) > 1,
            objects=tuple(self._objects),
            captions=tuple(self._captions),
        )


def _emptied(held: dict[Any, _RowsOfImage]) -> Iterator[AnnotationRow]:
    return (held.pop(key).as_one() for key in list(held))


def split_of_file(probe: InputProbe, path: str) -> str | None:
    if split := roles.read_name(posixpath.basename(path)).split:
        return split
    if not probe.is_file:
        return probe.roles.place(paths.parent(path)).split
    # `~/dev` is no split, unless another lies beside it.
    split = split_named(posixpath.basename(probe.root))
    beside = probe.folders(paths.parent(probe.root)) if split else []
    return split if set(map(split_named, beside)) - {None, split} else None


def plan_files(probe: InputProbe, files: list[str], read: Reader) -> ReadPlan:
    options, plan = probe.options, ReadPlan()
    splits = {path: split_of_file(probe, path) for path in files}
    resolvers = _resolvers(probe, splits, read, plan)
    named = {splits[path] for path in resolvers}
    divided = named if probe.is_file and options.splits else splits_to_divide(named, options)
    for path, resolver in resolvers.items():
        add_file(plan, probe, path, read, "" if splits[path] in divided else splits[path], resolver)
    return plan


def add_file(
    plan: ReadPlan,
    probe: InputProbe,
    path: str,
    read: Reader,
    split: str | None,
    resolver: PathResolver,
) -> None:
    lists_images = resolver.as_written or (probe.is_file and not resolver.anywhere)
    listed = tuple(probe.listed_roots) if lists_images else None
    plan.tasks.append(ReadFile(read, probe.text(path), split, resolver, probe.options, listed))
    plan.used.add(path)
    plan.image_folders.append(resolver.folder)
    plan.to_list += [] if lists_images else [resolver.folder]
    (name, image), relative = resolver.example, probe.roles.relative
    of_split = f", for {split}," if split else ""
    plan.metadata.readings.append(f"{relative(path)}{of_split} names {name}: {relative(image)}")


def splits_to_divide(named: set[str | None], options: SourceOptions) -> set[str | None]:
    """Kaggle's `train.csv` is all the labelled data, and --splits is there to divide it."""
    return {TRAIN} if options.splits.keys() - {TRAIN} - named else set()


def _resolvers(
    probe: InputProbe, splits: dict[str, str | None], read: Reader, plan: ReadPlan
) -> dict[str, PathResolver]:
    resolvers, lost = {}, {}
    for path, split in splits.items():
        items = itertools.islice(read(probe.text(path), probe.options), _ROWS_TO_TRY)
        rows = [row for row in items if isinstance(row, AnnotationRow) and not row.problem]
        try:
            if not rows:
                raise NoImagesError(f"{path} names no image.\nCheck that it is the whole file.")
            resolvers[path] = find_resolver(probe, rows, split)
        except NoImagesError as error:
            # COCO's annotations come in one archive, and each split's images in another.
            if rows and not _is_absent(probe, split):
                raise
            if rows:
                input = probe.options.input
                plan.diagnostics.tally(input, SPLIT_WITHOUT_IMAGES, split, example=path)
            lost[path] = error
    if not resolvers:
        raise next(iter(lost.values()))
    for path in lost:
        plan.pass_over(path, "none of its images is there")
    return resolvers


def _is_absent(probe: InputProbe, split: str | None) -> bool:
    present = probe.splits
    return split is not None and split not in present and bool(present - {None})


def each_row(
    path: str, items: Iterable[tuple[Any, ...]], parse: Callable[..., AnnotationRow]
) -> Iterator[AnnotationRow]:
    """Each item is a line, then the arguments of `parse`. A fault gets the item's place."""
    for number, (line, *values) in enumerate(items, start=1):
        try:
            yield parse(*values)._replace(origin=path, line=line, row=number)
        except fields.ParseError as parse_error:
            raise parse_error.at(path, f"{line}, item {number}") from None
