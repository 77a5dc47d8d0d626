"""Files that annotate many images each: tables, Vertex JSONL and COCO."""

import functools
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION, split_named
from beam_pipeline.sources import join, pairing, paths
from beam_pipeline.sources.findings import Diagnostics, Finding, SourceMetadata
from beam_pipeline.sources.listing import ListFiles
from beam_pipeline.sources.pairing import Pairing
from beam_pipeline.sources.parsing import fields, text
from beam_pipeline.sources.path_resolver import NoImagesError, PathResolver, find_resolver
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.ranges import NameRange
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.tasks import ReadPlan, Result, Task

Reader = Callable[[str, SourceOptions], Iterator[AnnotationRow | Finding]]

_AFTER_TRAINING = 10**9
_ROWS_TO_TRY = 5000
# Rows of one image that lie within this many of each other travel as one.
_ROWS_TO_HOLD = 250_000
# A listed name costs about a hundredth of a request for one file.
_NAMES_WORTH_LISTING = 50


@dataclass(frozen=True)
class ReadFile(Task):
    read: Reader
    path: str
    # For rows that name none.
    split: str | None
    resolver: PathResolver
    # Whether to list the images itself, once it knows the folder that holds them all.
    lists_images: bool
    options: SourceOptions

    def run(self) -> Iterator[Task | Result]:
        first, last, images = "", "", 0
        for item in _gathered(self.read(self.path, self.options), self.options):
            if isinstance(item, AnnotationRow):
                item = self._placed(item)
                first, last = min(first or item.uri, item.uri), max(last, item.uri)
                images += 1
            elif isinstance(item, SourceMetadata) and self.split in (VALIDATION, TEST):
                # Such a file may declare fewer classes. The training file's order wins.
                places = item.declared_classes
                item.declared_classes = {name: _AFTER_TRAINING + places[name] for name in places}
            yield item
        folder = paths.common_folder([first, last])
        if not self.lists_images or not folder or folder.endswith(":/"):
            return
        if not self.resolver.as_written and paths.is_inside(folder, self.resolver.folder):
            yield Pairing(pairing.at_its_path, None, {self.path}).listing(folder, self.options)
        else:
            names = NameRange(first[len(folder) + 1 :], last[len(folder) + 1 :] + "~")
            most = 1000 + _NAMES_WORTH_LISTING * images
            yield ListFiles(folder, pairing.versions_only, names=names, at_most=most)

    def _placed(self, row: AnnotationRow) -> AnnotationRow:
        split = row.split or self.split
        if split is None and paths.is_absolute(row.uri):
            # The folders of an address are those of its bucket, not of a data set.
            split = ""
        return self.resolver.apply(row, split)


def read_names(path: str, options: SourceOptions) -> Iterator[AnnotationRow]:
    """A list with one image on each line."""
    for line, name in enumerate(text.lines(path), start=1):
        try:
            if name.strip():
                yield AnnotationRow(fields.path(name, "the image"), path, line, line)
        except fields.Fault as fault:
            raise fault.at(path, line) from None


def _gathered(
    items: Iterable[AnnotationRow | Finding], options: SourceOptions
) -> Iterator[AnnotationRow | Finding]:
    """Fewer, larger rows make the shuffle several times cheaper."""
    held: dict[tuple[object, ...], list[AnnotationRow]] = {}
    count = 0
    for item in items:
        if isinstance(item, Finding):
            yield item
            continue
        rows = held.setdefault((item.uri, item.split, item.group, item.columns), [])
        rows.append(item)
        size = join.size_of(item)
        # Each row but the image's own adds at least one, so this stops a flood early.
        join.check_size(item, max(size, size and len(rows) - 1), options)
        if (count := count + max(1, size)) >= _ROWS_TO_HOLD:
            yield from map(_as_one, held.values())
            held, count = {}, 0
    yield from map(_as_one, held.values())


def _as_one(rows: list[AnnotationRow]) -> AnnotationRow:
    if len(rows) == 1:
        return rows[0]
    return rows[0]._replace(
        labels=tuple(label for row in rows for label in row.labels),
        labels_differ=join.labels_differ(rows),
        objects=tuple(instance for row in rows for instance in row.objects),
        captions=tuple(caption for row in rows for caption in row.captions),
    )


def split_of_file(probe: InputProbe, path: str) -> str | None:
    if split := paths.split_of_name(posixpath.basename(path)):
        return split
    if not probe.is_file:
        return paths.split_in(path[paths.id_start(path, probe.root) :])
    # `~/dev` is no split, unless another lies beside it.
    split = split_named(posixpath.basename(probe.root))
    beside = probe.folders(paths.parent(probe.root)) if split else []
    return split if set(map(split_named, beside)) - {None, split} else None


def plan_files(probe: InputProbe, files: list[str], read: Reader) -> ReadPlan:
    options, plan = probe.options, ReadPlan()
    splits = {path: split_of_file(probe, path) for path in files}
    resolvers = _resolvers(probe, splits, read, plan.diagnostics)
    named = {splits[path] for path in resolvers}
    divided = named if probe.is_file and options.splits else splits_to_divide(named, options)
    whole: list[str] = []
    by_name: list[str] = []
    for path, resolver in resolvers.items():
        lists = resolver.as_written or (probe.is_file and not resolver.anywhere)
        split = "" if splits[path] in divided else splits[path]
        plan.tasks.append(ReadFile(read, path, split, resolver, lists, options))
        plan.image_folders.append(resolver.folder)
        if not lists:
            (by_name if resolver.anywhere else whole).append(resolver.folder)
    describers = [(folder, pairing.at_its_path) for folder in paths.outermost(whole)]
    for folder in paths.outermost(by_name):
        describers.append((folder, functools.partial(pairing.by_its_name, folder, not whole)))
    for folder, describe in describers:
        plan.tasks.append(Pairing(describe, None, files).listing(folder, options))
    if describers and not probe.is_file:
        plan.diagnostics.warnings |= set(_unread_splits(probe, whole + by_name))
    return plan


def splits_to_divide(named: set[str | None], options: SourceOptions) -> set[str | None]:
    """Kaggle's `train.csv` is all the labelled data, and --splits is there to divide it."""
    return {TRAIN} if options.splits.keys() - {TRAIN} - named else set()


def _resolvers(
    probe: InputProbe, splits: dict[str, str | None], read: Reader, diagnostics: Diagnostics
) -> dict[str, PathResolver]:
    resolvers, lost = {}, {}
    for path, split in splits.items():
        items = itertools.islice(read(path, probe.options), _ROWS_TO_TRY)
        rows = [row for row in items if isinstance(row, AnnotationRow) and not row.problem]
        try:
            if not rows:
                raise NoImagesError(f"{path} names no image.\nCheck that it is the whole file.")
            resolvers[path] = find_resolver(probe, rows, split)
        except NoImagesError as error:
            # COCO's annotations come in one archive, and each split's images in another.
            if rows and not _is_absent(probe, path, split):
                raise
            lost[path] = error
    if not resolvers:
        raise next(iter(lost.values()))
    diagnostics.warnings |= {f"{path} was not read: none of its images is there." for path in lost}
    return resolvers


def _is_absent(probe: InputProbe, path: str, split: str | None) -> bool:
    root = probe.options.image_root or probe.root
    folders = [
        root,
        *(storage.join(root, n) for n in probe.folders(root) if paths.names_images(n)),
    ]
    present = {paths.split_of_name(name) for folder in folders for name in probe.folders(folder)}
    return split is not None and split not in present and bool(present - {None})


def _unread_splits(probe: InputProbe, scanned: list[str]) -> Iterator[str]:
    root = probe.options.image_root or probe.root
    for name in filter(split_named, probe.folders(root)):
        folder = storage.join(root, name)
        if not any(paths.is_inside(folder, s) or paths.is_inside(s, folder) for s in scanned):
            yield f"{folder} was not read: no annotation file names its images."


def read_with(read: Reader) -> Callable[[InputProbe, list[str]], ReadPlan]:
    """A format's `plan`, where that is all there is to it."""
    return functools.partial(plan_files, read=read)


def each_row(
    path: str, items: Iterable[tuple[Any, ...]], parse: Callable[..., AnnotationRow]
) -> Iterator[AnnotationRow]:
    """Each item is a line, then the arguments of `parse`. A fault gets the item's place."""
    for number, (line, *values) in enumerate(items, start=1):
        try:
            yield parse(*values)._replace(origin=path, line=line, row=number)
        except fields.Fault as fault:
            raise fault.at(path, f"{line}, item {number}") from None
