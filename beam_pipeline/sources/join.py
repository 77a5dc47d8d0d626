"""Makes samples of the annotation rows and listed files that share a key."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box, Sample, image_formats
from beam_pipeline.sample.split_names import TEST, TRAIN, split_named, split_order
from beam_pipeline.sources import listing, paths
from beam_pipeline.sources.findings import (
    IN_TWO_SPLITS,
    LABELLED_TWICE,
    NOT_ANNOTATED,
    OUTSIDE_ROOT,
    Diagnostics,
)
from beam_pipeline.sources.rows import AnnotationRow, FileEntry, folded, stem

_Item = TypeVar("_Item")
_NOTHING_TO_SAY = Diagnostics()


def check_size(row: AnnotationRow, count: int, options: SourceOptions) -> None:
    if count > options.max_objects:
        raise DataError(
            f"{row.origin} gives {row.uri} more than {options.max_objects:,} objects, "
            "labels or captions.\nIf that is right, raise --max_objects."
        )


def join(
    items: Iterable[AnnotationRow | FileEntry], options: SourceOptions
) -> Iterator[Sample | Diagnostics]:
    named, listed = _sorted_out(items, options)
    images = sorted(each for each in listed if not each.is_mask)
    masks = sorted(each for each in listed if each.is_mask)
    diagnostics = Diagnostics()
    by_image: dict[str, list[AnnotationRow]] = defaultdict(list)
    found: dict[str, Blob] = {}
    for row in named:
        files = _files_of(row, images, named, diagnostics)
        if len(files) == 1:
            found[files[0].uri] = files[0]
        elif files:
            detail = f"it may be {files[0].uri} or {files[1].uri}; write its whole path"
            row = row._replace(problem=("ambiguous", detail))
        by_image[files[0].uri if len(files) == 1 else row.uri].append(row)
    for uri, rows in by_image.items():
        if all(each.optional for each in rows):
            found.pop(uri, None)
            continue
        sample = _sample(found.get(uri, Blob(uri, 0, "")), rows, options, diagnostics)
        if options.class_masks:
            _add_class_mask(sample, masks, options)
        yield sample
    for uri in {each.file.uri for each in images if each.counted} - found.keys():
        kind = NOT_ANNOTATED if image_formats.has_image_name(uri) else "other"
        diagnostics.count(diagnostics.ignored, kind, listing.image_id(uri))
    if diagnostics != _NOTHING_TO_SAY:
        yield diagnostics


def _sorted_out(
    items: Iterable[AnnotationRow | FileEntry], options: SourceOptions
) -> tuple[list[AnnotationRow], set[FileEntry]]:
    named, listed = [], set()
    counts: Counter[tuple[str, str]] = Counter()
    for item in items:
        if isinstance(item, FileEntry):
            listed.add(item)
            continue
        named.append(item)
        counts[item.uri, item.origin] += size_of(item)
        check_size(item, counts[item.uri, item.origin], options)
    return sorted(named, key=lambda each: (each.origin, each.row, each.split or "")), listed


def size_of(row: AnnotationRow) -> int:
    return len(row.objects) + len(row.captions) + len(row.labels)


def labels_differ(rows: list[AnnotationRow]) -> bool:
    """Whether several rows of one image each label it, and not alike."""
    kinds = {frozenset(row.labels) for row in rows if row.labels}
    return len(kinds) > 1 or any(row.labels_differ for row in rows)


def _files_of(
    row: AnnotationRow,
    images: list[FileEntry],
    named: list[AnnotationRow],
    diagnostics: Diagnostics,
) -> list[Blob]:
    """The files that a row may mean, by the closest spelling that any has."""
    close = [each for each in images if each.alias == row.uri]
    close = close or [each for each in images if stem(each.alias) == row.uri]
    if not close:
        # A file that another row spells rightly is that row's.
        taken = {each.uri for each in named}
        free = [each for each in images if taken.isdisjoint((each.alias, stem(each.alias)))]
        close = [each for each in images if folded(each.alias) == folded(row.uri)] or free
        diagnostics.repairs.update({"file_name_corrected": 1} if len(close) == 1 else {})
    files = list(dict.fromkeys(each.file for each in close))
    if files[1:]:
        return [f for f in files if paths.split_in(f.uri[row.id_start :]) == row.split] or files
    return files


def _sample(
    file: Blob, rows: list[AnnotationRow], options: SourceOptions, diagnostics: Diagnostics
) -> Sample:
    name = listing.image_id(file.uri[rows[0].id_start :])
    sample = Sample(name, file.uri, size=file.size, version=file.version)
    splits = {each.split for each in rows if each.split}
    # An image that is evaluated on must not be trained on.
    sample.split = max(splits, key=split_order, default=None)
    if all(each.split is None and each.id_start for each in rows):
        sample.split = _split_of_folders(name, rows[0], options)
    if len(splits) > 1:
        diagnostics.count(diagnostics.repairs, IN_TWO_SPLITS, name)
    if labels_differ(rows):
        diagnostics.count(diagnostics.suspicious, LABELLED_TWICE, name)
    if not rows[0].id_start and not storage.is_address(name) and not options.allow_outside_root:
        diagnostics.count(diagnostics.suspicious, OUTSIDE_ROOT, name)
    if all(each.expects_more for each in rows):
        diagnostics.repairs["image_without_annotation_file"] += 1
    sample.labels = tuple(dict.fromkeys(label for each in rows for label in each.labels))
    captions = _united(rows, lambda each: each.captions, str)
    sample.captions = tuple(copies[0] for copies in captions)
    objects = _united(rows, lambda each: each.objects, lambda instance: instance[:2])
    sample.objects = tuple(map(_fullest, objects))
    sample.declared = _first(each.declared for each in rows)
    sample.source_id = _first(each.source_id for each in rows)
    sample.problem = _first(each.problem for each in rows) or _collision(rows)
    groups = [(options.group_by or "", each.group) for each in rows if each.group is not None]
    sample.group = _first(value for _, value in _agreed(groups, rows[0]))
    sample.columns = _agreed([pair for each in rows for pair in each.columns], rows[0])
    check_size(rows[0], len(sample.objects), options)
    return sample


def _split_of_folders(name: str, row: AnnotationRow, options: SourceOptions) -> str | None:
    split = paths.split_in(name)
    is_class = any(split_named(label) == split for label in row.labels)
    is_to_divide = split == TRAIN and options.splits
    return None if is_class or is_to_divide else split


def _first(values: Iterable[_Item | None]) -> _Item | None:
    return next((value for value in values if value is not None), None)


def _united(
    rows: list[AnnotationRow],
    items_of: Callable[[AnnotationRow], tuple[_Item, ...]],
    identity: Callable[[_Item], Hashable],
) -> Iterable[list[_Item]]:
    """The copies of each item. What a second file or split repeats is a copy, and nothing else."""
    if len(rows) == 1:
        return [[item] for item in items_of(rows[0])]
    seen: Counter[Hashable] = Counter()
    copies: dict[Hashable, list[_Item]] = {}
    for row in rows:
        for item in items_of(row):
            key = row.origin, row.split, identity(item)
            seen[key] += 1
            copies.setdefault((key[2], seen[key]), []).append(item)
    return copies.values()


def _fullest(copies: list[Box]) -> Box:
    """COCO has a person once among the instances, and again with keypoints."""
    if len(copies) == 1:
        return copies[0]
    return copies[0]._replace(
        mask=_first(each.mask or None for each in copies) or "",
        keypoints=_first(each.keypoints or None for each in copies) or (),
    )


def _collision(rows: list[AnnotationRow]) -> tuple[str, str] | None:
    roots = sorted({each.old_root for each in rows if each.old_root})
    if len(roots) < 2:
        return None
    return "ambiguous", f"files of {roots[0]} and {roots[1]} share this name; copy the folders too"


def _agreed(pairs: list[tuple[str, str]], row: AnnotationRow) -> tuple[tuple[str, str], ...]:
    values: dict[str, str] = {}
    for column, value in pairs:
        if values.setdefault(column, value) != value:
            raise DataError(
                f"{row.origin} gives {row.uri} both {values[column]!r} and {value!r} in "
                f"the column {column}.\n--keep_columns and --group_by need one value for an image."
            )
    return tuple(sorted(values.items()))


def _add_class_mask(sample: Sample, masks: list[FileEntry], options: SourceOptions) -> None:
    own = [each for each in masks if stem(each.alias) == stem(sample.uri)] or masks
    if own:
        sample.class_mask = own[0].file
    elif sample.version and not sample.problem and sample.split != TEST:
        sample.problem = "no_class_mask", f"{options.class_masks} has no PNG for it"
