"""Makes rows of the manifest from the annotation rows and listed files that share a key."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset.samples import to_row
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box, Sample, masks
from beam_pipeline.sample.split_names import TEST, TRAIN, split_named, split_order
from beam_pipeline.sources import listing
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.rows import (
    AnnotationRow,
    FileEntry,
    RecordRow,
    check_size,
    folded,
    key_of,
    size_of,
    stem,
)
from beam_pipeline.sources.scan_result import (
    IMAGE_KEPT,
    IN_TWO_SPLITS,
    LABELLED_TWICE,
    NO_IMAGE,
    NO_SIDECAR,
    NOT_LISTED,
    SHAPE_KEPT,
    SHAPE_LEFT_OUT,
    UNUSED_MASK,
    Diagnostics,
)

_Item = TypeVar("_Item")


def join(
    items: list[Any], options: SourceOptions, diagnostics: Diagnostics
) -> Iterator[dict[str, Any]]:
    """Yields a row for each image among items that share a file name, in whichever folders."""
    if isinstance(items[0], RecordRow):
        yield from _of_records(items, diagnostics)
        return
    named, listed = _sorted_out(items, options)
    by_image: dict[str, list[AnnotationRow]] = defaultdict(list)
    for row, files in _matches(named, listed, diagnostics):
        if files[1:]:
            detail = f"it may be {files[0].file.uri} or {files[1].file.uri}; write its whole path"
            row = row._replace(problem=("ambiguous", detail))
        by_image[files[0].file.uri if len(files) == 1 else row.uri].append(row)
    for uri, rows in by_image.items():
        entry = listed.pop(uri, None)
        if entry and (parse_error := _first(row.parse_error or None for row in rows)):
            raise DataError(parse_error)
        if all(row.optional for row in rows):
            _ignore(entry, rows, options, diagnostics)
            continue
        embedded = _first(row.embedded for row in rows)
        entry = entry or FileEntry(embedded or Blob(uri, 0, ""))
        sample = _sample(entry, rows, options, diagnostics)
        _tally_kept(sample, entry, rows, options, diagnostics)
        yield to_row(sample)
    for entry in listed.values():
        _ignore(entry, [], options, diagnostics)


def _of_records(records: list[RecordRow], diagnostics: Diagnostics) -> list[dict[str, Any]]:
    if len(records) == 1:
        return [records[0].row]
    diagnostics.repairs["repeated_id_extended"] += len(records)
    return [row | {"id": f"{row['id']}@{place}"} for row, place in records]


def _tally_kept(
    sample: Sample,
    image: FileEntry,
    rows: list[AnnotationRow],
    options: SourceOptions,
    diagnostics: Diagnostics,
) -> None:
    split = sample.split or image.split or TRAIN
    diagnostics.tally(options.input, IMAGE_KEPT, split)
    if image.needs_sidecar and not any(row.is_sidecar for row in rows):
        diagnostics.repairs["image_without_annotation_file"] += 1
        diagnostics.tally(options.input, NO_SIDECAR, split, example=sample.uri)
    if sample.objects:
        # A box without area is left out when its image is encoded.
        flat = sum(not (each.width and each.height) for each in sample.objects)
        diagnostics.tally(options.input, SHAPE_KEPT, count=len(sample.objects) - flat)
        diagnostics.tally(options.input, SHAPE_LEFT_OUT, count=flat)


def _ignore(
    image: FileEntry | None,
    rows: list[AnnotationRow],
    options: SourceOptions,
    diagnostics: Diagnostics,
) -> None:
    """Records why an image is not written, and why its annotation files are not used."""
    for row in rows:
        if row.left_out:
            diagnostics.ignore(row.left_out, image.file.uri if image else row.uri)
            return
    if image and image.if_unnamed:
        is_annotated = any(not row.class_mask for row in rows)
        reason = NOT_LISTED if is_annotated else image.if_unnamed
        diagnostics.ignore(reason, image.file.uri)
        # Sets such as Pascal VOC have class masks for only a few of their images.
        is_usable = not options.class_masks or any(row.class_mask for row in rows)
        if image.is_wanted and is_usable:
            diagnostics.tally(options.input, reason, image.split, example=image.file.uri)
    for row in (row for row in rows if row.origin):
        # A text that no image is named like, such as a README, is no annotation.
        is_lost = not image and not row.parse_error and not row.captions
        reason = NO_IMAGE if is_lost else inventory.kind_of(row.origin)
        diagnostics.ignore(UNUSED_MASK if row.class_mask else reason, row.origin)
        if is_lost and not row.class_mask:
            diagnostics.tally(options.input, NO_IMAGE, example=row.origin)


def _sorted_out(
    items: Iterable[AnnotationRow | FileEntry], options: SourceOptions
) -> tuple[list[AnnotationRow], dict[str, FileEntry]]:
    named, listed = [], dict[str, FileEntry]()
    counts: Counter[tuple[str, str]] = Counter()
    for item in items:
        if isinstance(item, FileEntry):
            if item.if_unnamed or item.file.uri not in listed:
                listed[item.file.uri] = item
            continue
        named.append(item)
        counts[item.uri, item.origin] += size_of(item)
        check_size(item, counts[item.uri, item.origin], options)
    return sorted(named, key=lambda row: (row.origin, row.row, row.split or "", row.uri)), listed


def _labels_differ(rows: list[AnnotationRow]) -> bool:
    """Whether several rows of one image each label it, and not alike."""
    kinds = {frozenset(row.labels) for row in rows if row.labels}
    return len(kinds) > 1 or any(row.labels_differ for row in rows)


def _matches(
    rows: list[AnnotationRow], listed: dict[str, FileEntry], diagnostics: Diagnostics
) -> Iterator[tuple[AnnotationRow, list[FileEntry]]]:
    entries, alike = [listed[uri] for uri in sorted(listed)], defaultdict(list)
    for entry in entries:
        alike[key_of(entry.file.uri)].append(entry)
    taken = {row.uri for row in rows if row.origin}
    for row in rows:
        if row.anywhere:
            folder = posixpath.dirname(row.uri)
            below = (each for each in entries if paths.is_inside(each.file.uri, folder))
            spelled = [(storage.join(folder, posixpath.basename(e.file.uri)), e) for e in below]
        else:
            spelled = [(each.file.uri, each) for each in alike[key_of(row.uri)]]
        yield row, _closest(row, spelled, taken, diagnostics)


def _closest(
    row: AnnotationRow,
    files: list[tuple[str, FileEntry]],
    taken: set[str],
    diagnostics: Diagnostics,
) -> list[FileEntry]:
    """The files that a row may mean, by the closest spelling that any has."""
    close = [each for name, each in files if name == row.uri]
    close = close or [each for name, each in files if stem(name) == row.uri]
    if not close:
        # A file that another row spells rightly is that row's.
        free = [each for name, each in files if taken.isdisjoint((name, stem(name)))]
        close = [each for name, each in files if folded(row.uri) in map(folded, (name, stem(name)))]
        close = close or free
        diagnostics.repairs.update({"file_name_corrected": 1} if len(close) == 1 else {})
    if close[1:]:
        close = [each for each in close if each.if_unnamed != UNUSED_MASK] or close
        return [each for each in close if each.split == (row.split or row.folder_split)] or close
    return close


def _sample(
    image: FileEntry, rows: list[AnnotationRow], options: SourceOptions, diagnostics: Diagnostics
) -> Sample:
    mask = _first(row.class_mask for row in rows)
    rows, file = [row for row in rows if not row.class_mask and not row.parse_error], image.file
    name = listing.image_id(file.uri[rows[0].id_start :])
    sample = Sample(name, file.uri, size=file.size, version=file.version, class_mask=mask)
    splits = {each.split for each in rows if each.split}
    # An image that is evaluated on must not be trained on.
    sample.split = max(splits, key=split_order, default=None)
    if all(each.split is None and each.id_start for each in rows):
        sample.split = _split_of_folders(image, name, rows, options)
    if len(splits) > 1:
        diagnostics.count(diagnostics.repairs, IN_TWO_SPLITS, name)
    if _labels_differ(rows):
        diagnostics.count(diagnostics.suspicious, LABELLED_TWICE, name)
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
    if mask and not options.class_masks and not sample.objects:
        # A panoptic PNG of no segments has no class to show.
        sample.class_mask = None
    if not mask and sample.version and not sample.problem:
        sample.problem = _missing_mask(sample, options)
    return sample


def _split_of_folders(
    image: FileEntry, name: str, rows: list[AnnotationRow], options: SourceOptions
) -> str | None:
    split = image.split if image.if_unnamed else paths.split_in(name)
    split = split or _first(row.folder_split for row in rows)
    is_class = any(split_named(label) == split for label in rows[0].labels)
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


def _missing_mask(sample: Sample, options: SourceOptions) -> tuple[str, str] | None:
    if masks.is_panoptic(sample.objects):
        return "no_class_mask", "its panoptic PNG is not there"
    if options.class_masks and sample.split != TEST:
        return "no_class_mask", f"{options.class_masks} has no mask for it"
    return None
