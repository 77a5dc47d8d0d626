"""Makes manifest rows from the annotation rows and listed files that share a join key.

The key is the file name without its folder, so the items of one key may be about several images.
The join first matches each annotation row to a file, and then merges the rows of each image.
"""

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
from beam_pipeline.sources.joining import extracted_rows, table_rows
from beam_pipeline.sources.joining.table_rows import TableRow
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.rows import (
    AnnotationRow,
    ExtractedRow,
    FileEntry,
    RecordRow,
    check_size,
    count_annotations,
    folded,
    key_of,
    stem,
)
from beam_pipeline.sources.scan_result import (
    IMAGE_KEPT,
    IN_NO_TABLE,
    IN_TABLE,
    IN_TWO_SPLITS,
    LABELLED_TWICE,
    NO_IMAGE,
    NO_SIDECAR,
    NOT_LISTED,
    OUTSIDE_PATTERN,
    SHAPE_KEPT,
    SHAPE_LEFT_OUT,
    STRAY_ROW,
    UNUSED_MASK,
    Diagnostics,
)

_Item = TypeVar("_Item")


def join(
    items: list[Any], options: SourceOptions, diagnostics: Diagnostics
) -> Iterator[dict[str, Any]]:
    """Yields a manifest row for each annotated image among the items of one join key.

    Records in `diagnostics` what was kept, repaired and ignored. Raises DataError if an image's
    annotation file cannot be parsed, or if its rows disagree on a column or are too large.
    """
    if isinstance(items[0], RecordRow):
        yield from _with_unique_ids(items, diagnostics)
        return

    rows_of_tables = []
    if options.table:
        rows_of_tables = [item for item in items if isinstance(item, TableRow)]
        items = [item for item in items if not isinstance(item, TableRow)]
    all_rows, files_by_uri, extracted = _separate_rows_and_files(items, options)
    extracted_by_image = {}
    if extracted:
        extracted_by_image = extracted_rows.match(extracted, files_by_uri, diagnostics)
    rows_by_image: dict[str, list[AnnotationRow]] = defaultdict(list)
    for row, files in _match_rows_to_files(all_rows, files_by_uri, diagnostics):
        match_count = len(files)
        if match_count > 1:
            detail = f"it may be {files[0].file.uri} or {files[1].file.uri}; write its whole path"
            row = row._replace(problem=("ambiguous", detail))
        uri = files[0].file.uri if match_count == 1 else row.uri
        rows_by_image[uri].append(row)

    added_by_image: dict[str, list[TableRow]] = {}
    if rows_of_tables:
        added_by_image = _match_table_rows(rows_of_tables, rows_by_image, files_by_uri)
        for row in added_by_image.get("", ()):
            diagnostics.tally(options.input, STRAY_ROW + row.origin, example=row.uri)

    samples = []
    for uri, rows in rows_by_image.items():
        image = files_by_uri.pop(uri, None)
        if image and image.ignore_reason == OUTSIDE_PATTERN:
            diagnostics.ignore(OUTSIDE_PATTERN, uri)
            continue
        if image:
            for row in rows:
                if row.parse_error:
                    raise DataError(row.parse_error)
        if all(row.optional for row in rows):
            _record_ignored(image, rows, options, diagnostics)
            continue
        if not image:
            # Without a version, the file is looked up when the image is encoded.
            embedded = _first_set(rows, "embedded")
            image = FileEntry(embedded or Blob(uri, size=0, version=""))
        added = added_by_image.get(uri, [])
        sample = _make_sample(image, rows, added, options, diagnostics)
        if extracted:
            extracted_rows.restore(sample, extracted_by_image.get(uri, ()), options)
            samples.append(sample)
        if options.table:
            _tally_tables(sample, image, added, options, diagnostics)
        _tally_kept(sample, image, rows, options, diagnostics)
        yield to_row(sample)

    if extracted:
        extracted_rows.check_ids_differ(samples)
    # No row names the files that are left.
    for image in files_by_uri.values():
        _record_ignored(image, [], options, diagnostics)


def _match_table_rows(
    rows: list[TableRow],
    rows_by_image: dict[str, list[AnnotationRow]],
    files_by_uri: dict[str, FileEntry],
) -> dict[str, list[TableRow]]:
    """Returns the rows of --table about each image, and under "" those about none."""
    splits: dict[str, str | None] = {uri: entry.split for uri, entry in files_by_uri.items()}
    written = set()
    for uri, own_rows in rows_by_image.items():
        if not all(row.optional for row in own_rows):
            written.add(uri)
            splits[uri] = next((row.split for row in own_rows if row.split), splits.get(uri))
    return table_rows.match(rows, splits, written)


def _with_unique_ids(records: list[RecordRow], diagnostics: Diagnostics) -> list[dict[str, Any]]:
    """Returns the rows of the records with one id. Several get their locations added to the id."""
    if len(records) == 1:
        return [records[0].row]
    diagnostics.repairs["repeated_id_extended"] += len(records)
    return [row | {"id": f"{row['id']}@{location}"} for row, location in records]


def _separate_rows_and_files(
    items: Iterable[AnnotationRow | FileEntry | ExtractedRow], options: SourceOptions
) -> tuple[list[AnnotationRow], dict[str, FileEntry], list[ExtractedRow]]:
    """Returns the sorted annotation rows, the listed files by address, and `extract`'s rows."""
    rows = []
    extracted = []
    files_by_uri: dict[str, FileEntry] = {}
    annotation_counts: dict[tuple[str, str], int] = {}
    for item in items:
        if isinstance(item, FileEntry):
            # A file may be listed twice. The entry from the user's input knows more, so it wins.
            if item.ignore_reason or item.file.uri not in files_by_uri:
                files_by_uri[item.file.uri] = item
            continue
        if isinstance(item, ExtractedRow):
            extracted.append(item)
            continue
        rows.append(item)
        count = annotation_counts.get((item.uri, item.origin), 0) + count_annotations(item)
        annotation_counts[item.uri, item.origin] = count
        check_size(item, count, options)
    rows.sort(key=lambda row: (row.origin, row.row, row.split or "", row.uri))
    return rows, files_by_uri, extracted


def _match_rows_to_files(
    rows: list[AnnotationRow], files_by_uri: dict[str, FileEntry], diagnostics: Diagnostics
) -> Iterator[tuple[AnnotationRow, list[FileEntry]]]:
    """Yields each row with the files that it may mean: none, one, or several if it is ambiguous."""
    if all(row.uri in files_by_uri and not row.anywhere for row in rows):
        for row in rows:
            yield row, [files_by_uri[row.uri]]
        return

    entries = [files_by_uri[uri] for uri in sorted(files_by_uri)]
    entries_by_path_key = defaultdict(list)
    for entry in entries:
        entries_by_path_key[key_of(entry.file.uri)].append(entry)
    annotated_uris = {row.uri for row in rows if row.origin}

    for row in rows:
        if row.anywhere:
            # Each file below the row's folder is compared as if it lay directly in that folder.
            folder = posixpath.dirname(row.uri)
            candidates = [
                (storage.join(folder, posixpath.basename(entry.file.uri)), entry)
                for entry in entries
                if paths.is_inside(entry.file.uri, folder)
            ]
        else:
            candidates = [(entry.file.uri, entry) for entry in entries_by_path_key[key_of(row.uri)]]
        yield row, _closest_files(row, candidates, annotated_uris, diagnostics)


def _closest_files(
    row: AnnotationRow,
    candidates: list[tuple[str, FileEntry]],
    annotated_uris: set[str],
    diagnostics: Diagnostics,
) -> list[FileEntry]:
    """Returns the candidate files whose paths are spelled most like the row's path.

    In order, it tries the exact path, the path without an extension, the same in another case or
    encoding, and finally any candidate that no other row names. Among several matches it prefers
    files that are not masks, and then files in the row's split.
    """
    matches = [entry for path, entry in candidates if path == row.uri]
    if not matches:
        matches = [entry for path, entry in candidates if stem(path) == row.uri]
    if not matches:
        matches = [
            entry
            for path, entry in candidates
            if folded(row.uri) in map(folded, (path, stem(path)))
        ]
        if not matches:
            # A file that another row spells correctly belongs to that row.
            matches = [
                entry for path, entry in candidates if annotated_uris.isdisjoint((path, stem(path)))
            ]
        if len(matches) == 1:
            diagnostics.repairs["file_name_corrected"] += 1
    if len(matches) <= 1:
        return matches

    unwanted = (UNUSED_MASK, OUTSIDE_PATTERN)
    matches = [entry for entry in matches if entry.ignore_reason not in unwanted] or matches
    split = row.split or row.folder_split
    return [entry for entry in matches if entry.split == split] or matches


def _make_sample(
    image: FileEntry,
    rows: list[AnnotationRow],
    added: list[TableRow],
    options: SourceOptions,
    diagnostics: Diagnostics,
) -> Sample:
    """Returns the sample that merges all rows about one image, and those `added` by --table.

    If the rows disagree about the split or the labels, that is counted in `diagnostics`.
    """
    class_mask = _first_set(rows, "class_mask")
    rows = [row for row in rows if not row.class_mask and not row.parse_error]
    file = image.file
    image_id = listing.image_id(file.uri[rows[0].id_start :])
    sample = Sample(image_id, file.uri, size=file.size, version=file.version, class_mask=class_mask)

    splits = {row.split for row in rows if row.split}
    if len(splits) > 1:
        # An image that is evaluated on must not be trained on, so the last split in the order wins.
        sample.split = max(splits, key=split_order)
        diagnostics.count(diagnostics.repairs, IN_TWO_SPLITS, image_id)
    elif splits:
        sample.split = splits.pop()
    elif all(row.split is None and row.id_start for row in rows):
        sample.split = _split_from_folders(image, image_id, rows, options)

    own_rows = rows
    if added:
        table_rows.add_split(sample, added)
        if any(row.labels for row in added):
            table_rows.check_labels_agree(image_id, [*rows, *added])
            rows = [row._replace(labels=()) for row in rows]
        rows = [*rows, *added]

    row = rows[0] if len(rows) == 1 else _merge_rows(rows, options)
    if row.labels_differ:
        diagnostics.count(diagnostics.suspicious, LABELLED_TWICE, image_id)
    sample.labels = tuple(dict.fromkeys(row.labels))
    sample.captions = row.captions
    sample.objects = row.objects
    sample.declared = row.declared
    sample.source_id = row.source_id
    sample.problem = row.problem or _name_collision_problem(own_rows)
    sample.group = row.group
    if row.columns:
        sample.columns = _one_value_per_column(row.columns, rows)
    check_size(rows[0], len(sample.objects), options)

    if class_mask and not options.class_masks and not sample.objects:
        # A panoptic PNG without segments has no class to show.
        sample.class_mask = None
    is_excused = image.may_lack_mask and sample.labels
    if not class_mask and sample.version and not (sample.problem or is_excused):
        sample.problem = _missing_mask_problem(sample, options)
    return sample


def _split_from_folders(
    image: FileEntry, image_id: str, rows: list[AnnotationRow], options: SourceOptions
) -> str | None:
    """Returns the split that the image's folders name, or else its annotation file's folders.

    Returns None if that name is really the image's class, or if --splits must divide `train`.
    """
    split = image.split if image.ignore_reason else paths.split_of_folders(image_id)
    if not split:
        split = _first_set(rows, "folder_split")
    if any(split_named(label) == split for label in rows[0].labels):
        return None
    if split == TRAIN and options.splits:
        return None
    return split


def _merge_rows(rows: list[AnnotationRow], options: SourceOptions) -> AnnotationRow:
    """Returns one row with the annotations of all rows. Raises DataError if their groups differ."""
    label_sets = {frozenset(row.labels) for row in rows if row.labels}
    caption_copies = _group_copies(rows, lambda row: row.captions, identity=str)
    object_copies = _group_copies(
        rows, lambda row: row.objects, identity=lambda box: (box.label, box.box)
    )
    groups = [(options.group_by or "", row.group) for row in rows if row.group is not None]
    _one_value_per_column(groups, rows)
    return AnnotationRow(
        rows[0].uri,
        labels=tuple(label for row in rows for label in row.labels),
        labels_differ=len(label_sets) > 1 or any(row.labels_differ for row in rows),
        captions=tuple(copies[0] for copies in caption_copies),
        objects=tuple(map(_merge_copies, object_copies)),
        declared=_first_set(rows, "declared"),
        source_id=_first_set(rows, "source_id"),
        problem=_first_set(rows, "problem"),
        group=_first_set(rows, "group"),
        columns=tuple(pair for row in rows for pair in row.columns),
    )


def _first_set(items: Iterable[Any], field: str) -> Any:
    """Returns the first value of this field that is not None, or None if there is no such value."""
    for item in items:
        value = getattr(item, field)
        if value is not None:
            return value
    return None


def _group_copies(
    rows: list[AnnotationRow],
    items_of: Callable[[AnnotationRow], tuple[_Item, ...]],
    identity: Callable[[_Item], Hashable],
) -> Iterable[list[_Item]]:
    """Returns a list of copies for each distinct object or caption in the rows.

    Equal items are copies only if they come from different files or splits. If one file has the
    same box twice in one split, the image keeps both boxes.
    """
    occurrences: Counter[Hashable] = Counter()
    copies: dict[Hashable, list[_Item]] = {}
    for row in rows:
        for item in items_of(row):
            item_identity = identity(item)
            key = row.origin, row.split, item_identity
            occurrences[key] += 1
            copies.setdefault((item_identity, occurrences[key]), []).append(item)
    return copies.values()


def _merge_copies(copies: list[Box]) -> Box:
    """Returns the first copy of an object, with the first mask and keypoints that any copy has.

    COCO has each person once among the instances, and again in the file of keypoints.
    """
    if len(copies) == 1:
        return copies[0]
    return copies[0]._replace(
        mask=next((copy.mask for copy in copies if copy.mask), ""),
        keypoints=next((copy.keypoints for copy in copies if copy.keypoints), ()),
    )


def _one_value_per_column(
    pairs: Iterable[tuple[str, str]], rows: list[AnnotationRow]
) -> tuple[tuple[str, str], ...]:
    """Returns the distinct (column, value) pairs, sorted. Raises DataError if two values differ."""
    values: dict[str, str] = {}
    for column, value in pairs:
        if values.setdefault(column, value) != value:
            origins = [row.origin or "its path" for row in rows if row.columns or row.group]
            files = " with ".join(dict.fromkeys(origins))
            raise DataError(
                f"{files} gives {rows[0].uri} both {values[column]!r} and {value!r} in "
                f"the column {column}.\n--keep_columns and --group_by need one value for an image."
            )
    return tuple(sorted(values.items()))


def _name_collision_problem(rows: list[AnnotationRow]) -> tuple[str, str] | None:
    """Returns a reject reason and detail if paths from two old roots lead to the same file."""
    roots = {row.old_root for row in rows if row.old_root}
    if len(roots) < 2:
        return None
    first, second, *_ = sorted(roots)
    return "ambiguous", f"files of {first} and {second} share this name; copy the folders too"


def _missing_mask_problem(sample: Sample, options: SourceOptions) -> tuple[str, str] | None:
    """Returns a reject reason and detail if the sample, which has no class mask, needs one."""
    if masks.is_panoptic(sample.objects):
        return "no_class_mask", "its panoptic PNG is not there"
    if options.class_masks and sample.split != TEST:
        return "no_class_mask", f"{options.class_masks} has no mask for it"
    return None


def _tally_kept(
    sample: Sample,
    image: FileEntry,
    rows: list[AnnotationRow],
    options: SourceOptions,
    diagnostics: Diagnostics,
) -> None:
    """Counts a written image and its shapes, which `losses` compares with what was left out."""
    split = sample.split or image.split or TRAIN
    diagnostics.tally(options.input, IMAGE_KEPT, split)
    if image.needs_sidecar and not any(row.is_sidecar for row in rows):
        diagnostics.repairs["image_without_annotation_file"] += 1
        diagnostics.tally(options.input, NO_SIDECAR, split, example=sample.uri)
    if sample.objects:
        # A box without area is left out when its image is encoded.
        without_area = 0
        for instance in sample.objects:
            left, top, right, bottom = instance.box
            if left == right or top == bottom:
                without_area += 1
        diagnostics.tally(options.input, SHAPE_KEPT, count=len(sample.objects) - without_area)
        diagnostics.tally(options.input, SHAPE_LEFT_OUT, count=without_area)


def _tally_tables(
    sample: Sample,
    image: FileEntry,
    added: list[TableRow],
    options: SourceOptions,
    diagnostics: Diagnostics,
) -> None:
    """Counts a written image for each --table that names it, or as one that none names."""
    split = sample.split or image.split or TRAIN
    for path in {row.origin for row in added}:
        diagnostics.tally(options.input, IN_TABLE + path, split)
    if not added:
        diagnostics.tally(options.input, IN_NO_TABLE, split, example=sample.uri)


def _record_ignored(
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

    if image and image.ignore_reason:
        is_annotated = any(not row.class_mask for row in rows)
        reason = NOT_LISTED if is_annotated else image.ignore_reason
        diagnostics.ignore(reason, image.file.uri)
        # Sets such as Pascal VOC have class masks for only a few of their images.
        is_usable = not options.class_masks or any(row.class_mask for row in rows)
        if image.is_wanted and is_usable:
            diagnostics.tally(options.input, reason, image.split, example=image.file.uri)

    for row in rows:
        if not row.origin:
            continue
        if row.class_mask:
            diagnostics.ignore(UNUSED_MASK, row.origin)
        elif image or row.parse_error or row.captions:
            # No image is missing here. A text file that is named for no image, such as a README,
            # is not an annotation.
            diagnostics.ignore(inventory.kind_of(row.origin), row.origin)
        else:
            diagnostics.ignore(NO_IMAGE, row.origin)
            diagnostics.tally(options.input, NO_IMAGE, example=row.origin)
