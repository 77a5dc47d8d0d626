"""Makes samples of the fragments and listed files that share a key."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from beam_pipeline.config.convert import Config
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box, Sample, image_formats
from beam_pipeline.sample.split_names import TEST, TRAIN, split_named, split_order
from beam_pipeline.sources import listing, paths, tasks
from beam_pipeline.sources.findings import IN_TWO_SPLITS, NOT_ANNOTATED, Notes
from beam_pipeline.sources.rows import AnnotationRow, FileEntry, folded, stem

_Item = TypeVar("_Item")
_NO_NOTES = Notes()


def read_here(task: tasks.Task, config: Config) -> Iterator[Sample | Notes]:
    """What `ReadSamples` gives, without Beam and in memory."""
    groups: dict[bytes, list[AnnotationRow | FileEntry]] = defaultdict(list)
    for item in tasks.exhaust(task):
        if isinstance(item, AnnotationRow | FileEntry):
            groups[item.key].append(item)
        else:
            yield item
    for items in groups.values():
        yield from join(items, config)


def check_size(fragment: AnnotationRow, count: int, config: Config) -> None:
    if count > config.max_objects:
        raise DataError(
            f"{fragment.origin} gives {fragment.uri} more than {config.max_objects:,} objects, "
            "labels or captions.\nIf that is right, raise --max_objects."
        )


def join(items: Iterable[AnnotationRow | FileEntry], config: Config) -> Iterator[Sample | Notes]:
    named, listed = _sorted_out(items, config)
    images = sorted(each for each in listed if not each.is_mask)
    masks = sorted(each for each in listed if each.is_mask)
    notes = Notes()
    by_image: dict[str, list[AnnotationRow]] = defaultdict(list)
    found: dict[str, Blob] = {}
    for fragment in named:
        files = _files_of(fragment, images, named, notes)
        if len(files) == 1:
            found[files[0].uri] = files[0]
        elif files:
            detail = f"it may be {files[0].uri} or {files[1].uri}; write its whole path"
            fragment = fragment._replace(problem=("ambiguous", detail))
        by_image[files[0].uri if len(files) == 1 else fragment.uri].append(fragment)
    for uri, fragments in by_image.items():
        if all(each.optional for each in fragments):
            found.pop(uri, None)
            continue
        sample = _sample(found.get(uri, Blob(uri, 0, "")), fragments, config, notes)
        if config.class_masks:
            _add_class_mask(sample, masks, config)
        yield sample
    for uri in {each.file.uri for each in images if each.counted} - found.keys():
        kind = NOT_ANNOTATED if image_formats.has_image_name(uri) else "other"
        notes.merge(Notes(ignored=Counter([kind]), examples={kind: listing.image_id(uri)}))
    if notes != _NO_NOTES:
        yield notes


def _sorted_out(
    items: Iterable[AnnotationRow | FileEntry], config: Config
) -> tuple[list[AnnotationRow], set[FileEntry]]:
    named, listed = [], set()
    counts: Counter[tuple[str, str]] = Counter()
    for item in items:
        if isinstance(item, FileEntry):
            listed.add(item)
            continue
        named.append(item)
        counts[item.uri, item.origin] += size_of(item)
        check_size(item, counts[item.uri, item.origin], config)
    return sorted(named, key=lambda each: (each.origin, each.row, each.split or "")), listed


def size_of(fragment: AnnotationRow) -> int:
    return len(fragment.objects) + len(fragment.captions) + len(fragment.labels)


def _files_of(
    fragment: AnnotationRow, images: list[FileEntry], named: list[AnnotationRow], notes: Notes
) -> list[Blob]:
    """The files that a row may mean, by the closest spelling that any has."""
    close = [each for each in images if each.alias == fragment.uri]
    close = close or [each for each in images if stem(each.alias) == fragment.uri]
    if not close:
        # A file that another row spells rightly is that row's.
        taken = {each.uri for each in named}
        free = [each for each in images if taken.isdisjoint((each.alias, stem(each.alias)))]
        close = [each for each in images if folded(each.alias) == folded(fragment.uri)] or free
        notes.repairs.update({"file_name_corrected": 1} if len(close) == 1 else {})
    files = list(dict.fromkeys(each.file for each in close))
    if files[1:]:
        return [
            f for f in files if paths.split_in(f.uri[fragment.id_start :]) == fragment.split
        ] or files
    return files


def _sample(file: Blob, fragments: list[AnnotationRow], config: Config, notes: Notes) -> Sample:
    name = listing.image_id(file.uri[fragments[0].id_start :])
    sample = Sample(name, file.uri, size=file.size, version=file.version)
    splits = {each.split for each in fragments if each.split}
    # An image that is evaluated on must not be trained on.
    sample.split = max(splits, key=split_order, default=None)
    if all(each.split is None and each.id_start for each in fragments):
        sample.split = _split_of_folders(name, fragments[0], config)
    if len(splits) > 1:
        notes.merge(Notes(repairs=Counter([IN_TWO_SPLITS]), examples={IN_TWO_SPLITS: name}))
    if all(each.expects_more for each in fragments):
        notes.repairs["image_without_annotation_file"] += 1
    sample.labels = tuple(dict.fromkeys(label for each in fragments for label in each.labels))
    captions = _united(fragments, lambda each: each.captions, str)
    sample.captions = tuple(copies[0] for copies in captions)
    objects = _united(fragments, lambda each: each.objects, lambda instance: instance[:2])
    sample.objects = tuple(map(_fullest, objects))
    sample.declared = _first(each.declared for each in fragments)
    sample.source_id = _first(each.source_id for each in fragments)
    sample.problem = _first(each.problem for each in fragments) or _collision(fragments)
    groups = [(config.group_by or "", each.group) for each in fragments if each.group is not None]
    sample.group = _first(value for _, value in _agreed(groups, fragments[0]))
    sample.columns = _agreed([pair for each in fragments for pair in each.columns], fragments[0])
    check_size(fragments[0], len(sample.objects), config)
    return sample


def _split_of_folders(name: str, fragment: AnnotationRow, config: Config) -> str | None:
    split = paths.split_in(name)
    is_class = any(split_named(label) == split for label in fragment.labels)
    is_to_divide = split == TRAIN and config.splits
    return None if is_class or is_to_divide else split


def _first(values: Iterable[_Item | None]) -> _Item | None:
    return next((value for value in values if value is not None), None)


def _united(
    fragments: list[AnnotationRow],
    items_of: Callable[[AnnotationRow], tuple[_Item, ...]],
    identity: Callable[[_Item], Hashable],
) -> Iterable[list[_Item]]:
    """The copies of each item. What a second file or split repeats is a copy, and nothing else."""
    if len(fragments) == 1:
        return [[item] for item in items_of(fragments[0])]
    seen: Counter[Hashable] = Counter()
    copies: dict[Hashable, list[_Item]] = {}
    for fragment in fragments:
        for item in items_of(fragment):
            key = fragment.origin, fragment.split, identity(item)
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


def _collision(fragments: list[AnnotationRow]) -> tuple[str, str] | None:
    roots = sorted({each.old_root for each in fragments if each.old_root})
    if len(roots) < 2:
        return None
    return "ambiguous", f"files of {roots[0]} and {roots[1]} share this name; copy the folders too"


def _agreed(pairs: list[tuple[str, str]], fragment: AnnotationRow) -> tuple[tuple[str, str], ...]:
    values: dict[str, str] = {}
    for column, value in pairs:
        if values.setdefault(column, value) != value:
            raise DataError(
                f"{fragment.origin} gives {fragment.uri} both {values[column]!r} and {value!r} in "
                f"the column {column}.\n--keep_columns and --group_by need one value for an image."
            )
    return tuple(sorted(values.items()))


def _add_class_mask(sample: Sample, masks: list[FileEntry], config: Config) -> None:
    own = [each for each in masks if stem(each.alias) == stem(sample.uri)] or masks
    if own:
        sample.class_mask = own[0].file
    elif sample.version and not sample.problem and sample.split != TEST:
        sample.problem = "no_class_mask", f"{config.class_masks} has no PNG for it"
