"""Plans and runs the reading of files that each annotate many images, such as tables and COCO."""

import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box
from beam_pipeline.sample.split_names import TEST, VALIDATION, split_named
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.layout.path_resolver import NoImagesError, PathResolver, find_resolver
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import ListFiles, ListVersions, paths
from beam_pipeline.sources.listing.ranges import NameRange
from beam_pipeline.sources.rows import AnnotationRow, check_size, count_annotations, folded
from beam_pipeline.sources.scan_result import SPLIT_WITHOUT_IMAGES, ScanNote, SourceMetadata
from beam_pipeline.sources.tasks import Result, Task

# A format's parser for one annotation file.
Reader = Callable[[TextFile, SourceOptions], Iterator[AnnotationRow | ScanNote]]

# Added to the positions of a file's classes, this sorts them after those of the training file.
_AFTER_TRAINING = 10**9
_ROWS_TO_TRY = 5000
# Up to this many rows wait in memory to be merged by image. A box takes 300 bytes.
_ROWS_TO_HOLD = 1_000_000
# A listed name costs about a hundredth of a request for one file. So it is worth listing this many
# names for each image, in addition to a fixed number.
_NAMES_WORTH_LISTING = 50
_NAMES_ALWAYS_LISTED = 1000
# For a file with no more images than this, only the subfolders that it names are listed.
_FEW_IMAGES = 10_000


@dataclass(frozen=True)
class ReadFile(Task):
    """A task that reads one annotation file, and lists its images if no other task does."""

    read: Reader
    file: TextFile
    # The split of the rows that do not name their own.
    split: str | None
    resolver: PathResolver
    options: SourceOptions
    # The folders that are already listed. The task lists any of its images that lie outside them.
    # With None, it lists nothing.
    listed: tuple[str, ...] | None = None

    def run(self) -> Iterator[Task | Result]:
        """Yields the file's notes and its rows, merged by image, and then any listing of images."""
        lowest_uri = ""
        highest_uri = ""
        image_count = 0
        first_uris = []
        for item in _merge_by_image(self.read(self.file, self.options), self.options):
            if isinstance(item, AnnotationRow):
                item = self._resolve(item)
                lowest_uri = min(lowest_uri or item.uri, item.uri)
                highest_uri = max(highest_uri, item.uri)
                image_count += 1
                if image_count <= _FEW_IMAGES:
                    first_uris += [item.uri]
            elif isinstance(item, SourceMetadata) and self.split in (VALIDATION, TEST):
                # Such a file may declare fewer classes. The training file's order wins.
                item.declared_classes = {
                    name: _AFTER_TRAINING + position
                    for name, position in item.declared_classes.items()
                }
            yield item
        yield self.file.notice()
        yield from self._list_images(lowest_uri, highest_uri, image_count, first_uris)

    def _resolve(self, row: AnnotationRow) -> AnnotationRow:
        """Returns the row with its image's address, and with the file's split if it has none."""
        split = row.split or self.split
        if split is None and paths.is_absolute(row.uri):
            # The folders in an absolute name were not laid out as a data set, and name no split.
            split = ""
        return self.resolver.apply(row, split)

    def _list_images(
        self, lowest_uri: str, highest_uri: str, image_count: int, first_uris: list[str]
    ) -> Iterator[Task | Result]:
        """Yields the cheapest listing that covers the file's images, if they need one."""
        folder = paths.common_folder([lowest_uri, highest_uri])
        if self.listed is None or not folder or folder.endswith(":/"):
            return
        if any(paths.is_inside(folder, listed_folder) for listed_folder in self.listed):
            return
        if self.resolver.as_written or not paths.is_inside(folder, self.resolver.folder):
            start = len(folder) + 1
            names = NameRange(lowest_uri[start:], highest_uri[start:] + "~")
            most_names = _NAMES_ALWAYS_LISTED + _NAMES_WORTH_LISTING * image_count
            yield ListVersions(folder, names, most_names)
            return
        whole_folder = ListFiles(folder, (*self.options.data_sets, *self.listed))
        if image_count > _FEW_IMAGES:
            yield whole_folder
        else:
            yield from _list_named_subfolders(whole_folder, first_uris)


def _list_named_subfolders(whole_folder: ListFiles, uris: list[str]) -> Iterator[Any]:
    """Yields the listing of a folder's own files, and of the subfolders that hold any of `uris`.

    A small table may lie among vast folders that it has nothing to do with.
    """
    root = whole_folder.root
    named = {folded(uri[len(root) + 1 :].partition("/")[0]) for uri in uris}
    subfolders, files = storage.children(root)
    yield from whole_folder.emit(files)
    for name in subfolders:
        if folded(name) in named:
            yield from replace(whole_folder, root=storage.join(root, name)).run()


def _merge_by_image(
    items: Iterable[AnnotationRow | ScanNote], options: SourceOptions
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields one merged row for the nearby rows about each image, and passes notes through.

    Rows are merged only if their split, group and columns agree. Fewer, larger rows make the
    shuffle several times cheaper.
    """
    waiting: dict[tuple[object, ...], _RowsOfImage] = {}
    waiting_size = 0
    for item in items:
        if not isinstance(item, AnnotationRow):
            yield item
            continue
        key = (item.uri, item.split, item.group, item.columns)
        rows = waiting.get(key)
        if rows is None:
            rows = _RowsOfImage(item)
            waiting[key] = rows
        size = rows.add(item, options)
        if item.is_gathered:
            yield waiting.pop(key).merged()
            continue
        # A row without annotations takes memory too.
        waiting_size += size or 1
        if waiting_size >= _ROWS_TO_HOLD:
            yield from _pop_merged_rows(waiting)
            waiting_size = 0
    yield from _pop_merged_rows(waiting)


class _RowsOfImage:
    """The annotations of several rows about one image."""

    __slots__ = ("_annotated_rows", "_captions", "_first", "_labels", "_objects")

    def __init__(self, first: AnnotationRow) -> None:
        self._first = first
        self._annotated_rows = 0
        self._labels: list[tuple[str, ...]] = []
        self._objects: list[Box] = []
        self._captions: list[str] = []

    def add(self, row: AnnotationRow, options: SourceOptions) -> int:
        """Adds a row's objects, captions and labels, and returns how many those are."""
        self._objects += row.objects
        self._captions += row.captions
        if row.labels:
            self._labels.append(row.labels)
        size = count_annotations(row)
        if size:
            self._annotated_rows += 1
        # This rough check stops a flood of rows early. The join counts exactly.
        if self._annotated_rows > options.max_objects or size > options.max_objects:
            check_size(row, max(size, self._annotated_rows), options)
        return size

    def merged(self) -> AnnotationRow:
        """Returns the first row with the annotations of all rows."""
        return self._first._replace(
            labels=tuple(itertools.chain.from_iterable(self._labels)),
            labels_differ=len(set(map(frozenset, self._labels))) > 1,
            objects=tuple(self._objects),
            captions=tuple(self._captions),
        )


def _pop_merged_rows(waiting: dict[Any, _RowsOfImage]) -> Iterator[AnnotationRow]:
    return (waiting.pop(key).merged() for key in list(waiting))


def split_of_file(probe: InputProbe, path: str) -> str | None:
    """Returns the split that an annotation file's name or folders stand for, or None."""
    split = roles.read_name(posixpath.basename(path)).split
    if split:
        return split
    if not probe.is_file:
        return probe.roles.parse_path(paths.parent(path)).split
    # The input is the file itself. Its folder, such as `~/dev`, is a split only if the folder of
    # another split lies beside it.
    split = split_named(posixpath.basename(probe.root))
    if not split:
        return None
    siblings = probe.folders(paths.parent(probe.root))
    other_splits = set(map(split_named, siblings)) - {None, split}
    return split if other_splits else None


def plan_files(probe: InputProbe, files: list[str], read: Reader) -> ReadPlan:
    """Returns a plan that parses each annotation file with `read`.

    An empty file is skipped with a warning, and so is the file of a split whose images are absent.
    Raises NoImagesError if that leaves no file, or if another file's images are not found.
    """
    options = probe.options
    plan = ReadPlan()
    splits = {path: split_of_file(probe, path) for path in files}
    named_files = [path for path, split in splits.items() if split]
    if all(map(_is_about_evaluation, named_files)):
        splits = dict.fromkeys(files)
    resolvers = _find_resolvers(probe, splits, read, plan)
    named_splits = {splits[path] for path in resolvers}
    if probe.is_file and options.splits:
        divided = named_splits
    else:
        divided = probe.splits_to_divide(named_splits)
    for path, resolver in resolvers.items():
        # An empty split leaves the choice to --splits.
        split = "" if splits[path] in divided else splits[path]
        add_file(plan, probe, path, read, split, resolver)
    return plan


def _is_about_evaluation(path: str) -> bool:
    """Tells whether a name such as `list_eval_partition.txt` has "eval" among other words."""
    name = posixpath.splitext(posixpath.basename(path))[0].lower()
    parsed = roles.read_name(name)
    return "eval" in name and parsed.split == VALIDATION and not parsed.is_plain


def add_file(
    plan: ReadPlan,
    probe: InputProbe,
    path: str,
    read: Reader,
    split: str | None,
    resolver: PathResolver,
) -> None:
    """Adds to the plan the task that reads one annotation file, and the listing of its images."""
    task_lists_images = resolver.as_written or (probe.is_file and not resolver.anywhere)
    task = ReadFile(
        read=read,
        file=probe.text(path),
        split=split,
        resolver=resolver,
        options=probe.options,
        listed=tuple(probe.listed_roots) if task_lists_images else None,
    )
    plan.tasks.append(task)
    plan.used.add(path)
    plan.image_folders.append(resolver.folder)
    if not task_lists_images:
        plan.to_list.append(resolver.folder)

    name, image = resolver.example
    relative = probe.roles.relative
    for_split = f", for {split}," if split else ""
    plan.metadata.readings.append(f"{relative(path)}{for_split} names {name}: {relative(image)}")


def _find_resolvers(
    probe: InputProbe, splits: dict[str, str | None], read: Reader, plan: ReadPlan
) -> dict[str, PathResolver]:
    """Returns the resolver of each file that has images, and notes the others in the plan."""
    resolvers = {}
    errors = {}
    for path, split in splits.items():
        items = itertools.islice(read(probe.text(path), probe.options), _ROWS_TO_TRY)
        rows = [row for row in items if isinstance(row, AnnotationRow) and not row.problem]
        if not rows:
            errors[path] = NoImagesError(
                f"{path} names no image.\nCheck that it is the whole file."
            )
            continue
        try:
            resolvers[path] = find_resolver(probe, rows, split)
        except NoImagesError as error:
            # A whole split may be absent, because COCO's annotations come in one archive and each
            # split's images in another.
            if not _is_split_absent(probe, split):
                raise
            plan.diagnostics.tally(probe.options.input, SPLIT_WITHOUT_IMAGES, split, example=path)
            errors[path] = error
    if not resolvers:
        raise next(iter(errors.values()))
    for path in errors:
        plan.skip_file(path, "none of its images is there")
    return resolvers


def _is_split_absent(probe: InputProbe, split: str | None) -> bool:
    """Tells whether the images lie in split folders, and none of those is for this split."""
    present = probe.splits
    return split is not None and split not in present and bool(present - {None})


def parse_rows(
    path: str, items: Iterable[tuple[Any, ...]], parse: Callable[..., AnnotationRow]
) -> Iterator[AnnotationRow]:
    """Yields a row for each item of the file at `path`, with the item's position in the file.

    An item is a line number, followed by the arguments for `parse`. A ParseError becomes a
    DataError that names the line and the item.
    """
    for number, (line, *values) in enumerate(items, start=1):
        try:
            yield parse(*values)._replace(origin=path, line=line, row=number)
        except fields.ParseError as error:
            raise error.at(path, f"{line}, item {number}") from None
