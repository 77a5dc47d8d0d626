"""Applies --rename_classes, --keep_classes and --drop_classes, before anything is counted."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline.config.values import as_renames
from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.manifest import CLASS_DROPPED, DROPPED
from beam_pipeline.dataset.samples import to_rows, to_samples
from beam_pipeline.errors import DataError
from beam_pipeline.sample import masks, tables
from beam_pipeline.sample.class_edits import ClassEdits
from beam_pipeline.sources.formats.parsing import delimited
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout.class_names import read_names
from beam_pipeline.sources.scan_result import Diagnostics, SourceMetadata

# The columns that change with an image's boxes.
_BOX_COLUMNS = [
    "annotations",
    "annotations_digest",
    "object_labels",
    "objects",
    "implausible_boxes",
    "masks",
    "keypoints",
    "has_class_mask",
]
_MAX_UNKNOWN_NAMES_PER_FLAG = 5
# A name of three letters with two of them swapped is this similar to the original.
_MIN_SIMILARITY = 0.65
# In a table of renames, the titles of the two columns start with one of these words.
_OLD_NAME_TITLES = {"old", "from", "source", "original"}
_NEW_NAME_TITLES = {"new", "to", "target"}
# The line with which Excel states a file's separator.
_EXCEL_SEPARATOR_LINE = re.compile("sep=.?")


class UnknownName(NamedTuple):
    """A name that a flag gives as a class, but that no class of the input has."""

    # The flag, without its dashes.
    flag: str
    name: str
    # The class that the name may be a misspelling of.
    nearest: str | None


def are_asked_for(options: SelectionOptions) -> bool:
    """Returns whether the user gave any of the three flags that edit classes."""
    return bool(options.rename_classes or options.keep_classes or options.drop_classes)


def read_edits(options: SelectionOptions) -> ClassEdits:
    """Returns the edits that the flags ask for, and reads any files that the flags name."""
    pairs = options.rename_classes
    if isinstance(pairs, str):
        pairs = _read_pairs(TextFile(pairs, options.encoding))
    renames = {}
    for old_name, new_name in pairs.items():
        for spelling in _spellings(old_name):
            renames[spelling] = new_name
    keep = _read_class_list(options.keep_classes, options)
    drop = _read_class_list(options.drop_classes, options)
    return ClassEdits(renames, keep, drop)


def _read_class_list(value: tuple[str, ...] | str, options: SelectionOptions) -> dict[str, None]:
    """Returns all spellings of a flag's names as an ordered set. A string is a file of names."""
    names = read_names(TextFile(value, options.encoding)) if isinstance(value, str) else value
    if value and not names:
        raise DataError(f"{value} names no class.\nWrite one class name on each line.")
    spellings = []
    for name in names:
        spellings += _spellings(name)
    return dict.fromkeys(spellings)


def _spellings(name: str) -> list[str]:
    """Returns a name with its two Unicode forms, because a folder's accents may be in either."""
    return [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]


def _read_pairs(file: TextFile) -> dict[str, str]:
    """Returns the new name for each old class name that a file lists.

    The file holds lines of `old=new`, or a table that may have a header. Raises DataError if it is
    empty, if a line is not a pair, or if a class gets several new names.
    """
    lines = _lines_with_content(file)
    if not lines:
        raise DataError(f"{file.path} is empty.\nWrite old=new on each line.")
    _, first_line = lines[0]
    separator = "=" if "=" in first_line else delimited.separator_of(first_line)
    rows = [(line_number, delimited.cells_of(text, separator)) for line_number, text in lines]
    _, first_cells = rows[0]
    columns = _find_name_columns(first_cells)
    has_header = len(columns) == 2 and separator != "="
    if has_header:
        rows = rows[1:]

    pairs = []
    for line_number, cells in rows:
        if has_header:
            cells = [cells[column] for column in columns if column < len(cells)]
        names = [cell for cell in cells if cell.strip()]
        if len(names) != 2:
            raise DataError(
                f"{file.path}, line {line_number}: this is not a pair of class names.\n"
                "Write old=new, or old,new."
            )
        pairs.append((names[0], names[1]))
    try:
        return as_renames(pairs)
    except ValueError as error:
        raise DataError(f"{file.path}: {error}.\nGive each class one new name.") from None


def _lines_with_content(file: TextFile) -> list[tuple[int, str]]:
    """Returns the number and the stripped text of each line that holds more than separators."""
    lines = []
    for line_number, line in enumerate(file.lines(), 1):
        text = line.strip()
        if text.strip("\t;,") and not _EXCEL_SEPARATOR_LINE.fullmatch(text):
            lines.append((line_number, text))
    return lines


def _find_name_columns(header: list[str]) -> list[int]:
    """Returns the indices of the titles that mean the old name, and then of those for the new."""
    first_words = [re.split("[ _]", title.strip().lower())[0] for title in header]
    old_columns = [index for index, word in enumerate(first_words) if word in _OLD_NAME_TITLES]
    new_columns = [index for index, word in enumerate(first_words) if word in _NEW_NAME_TITLES]
    return old_columns + new_columns


def edit(rows: pa.Table, edits: ClassEdits) -> tuple[pa.Table, Diagnostics]:
    """Returns the rows with edited labels and boxes, and a count of the boxes that were dropped.

    A row that loses all of its labels is marked as dropped, and otherwise stays as it was.
    """
    # Each distinct list of labels is edited only once.
    codes, _ = tables.codes(tables.as_key(rows["labels"]))
    _, first_rows = np.unique(codes, return_index=True)
    label_lists = tables.values(rows["labels"].take(first_rows))
    edited_lists = tables.array(list(map(edits.apply_to_names, label_lists)), rows["labels"].type)
    labels = edited_lists.take(codes)
    had_labels = manifest.list_lengths(rows["labels"]) > 0
    is_dropped = had_labels & (manifest.list_lengths(labels) == 0)

    edited_columns = {"labels": labels}
    diagnostics = Diagnostics()
    if tables.mask(rows["had_boxes"]).any():
        edited_rows = _edit_boxes(rows, edits)
        edited_columns |= {name: edited_rows[name] for name in _BOX_COLUMNS}
        lost_boxes = tables.numbers(rows["objects"]) - tables.numbers(edited_rows["objects"])
        diagnostics.repairs += Counter(object_of_dropped_class=int(lost_boxes[~is_dropped].sum()))
    if_dropped = tables.set_where(
        rows, is_dropped, status=DROPPED, reason=CLASS_DROPPED, detail=None
    )
    if_kept = tables.with_columns(rows, edited_columns)
    return tables.choose(is_dropped, if_dropped, if_kept), diagnostics


def _edit_boxes(rows: pa.Table, edits: ClassEdits) -> pa.Table:
    """Returns the rows with the class edits applied to their objects.

    A row that loses all its panoptic objects also loses its class mask.
    """
    samples = to_samples(rows)
    for sample in samples:
        objects = edits.apply_to_objects(sample.objects)
        # A panoptic mask means nothing without the objects that label its segments.
        if masks.is_panoptic(sample.objects) and not objects:
            sample.class_mask = None
        sample.objects = objects
    return to_rows(samples)


def edit_metadata(metadata: SourceMetadata, edits: ClassEdits) -> None:
    """Applies the edits to the metadata's declared classes and category ids, in place.

    Merged classes take the earliest of their positions. A class that others merge into keeps its
    own category id.
    """
    declared_classes = {}
    last_first = sorted(metadata.declared_classes.items(), key=lambda item: -item[1])
    for name, position in last_first:
        new_name = edits.apply_to_name(name)
        if new_name:
            declared_classes[new_name] = position
    metadata.declared_classes = declared_classes

    unchanged = {name for name, _ in metadata.category_ids if edits.apply_to_name(name) == name}
    category_ids = set()
    for name, category_id in metadata.category_ids:
        new_name = edits.apply_to_name(name)
        if new_name and (new_name == name or new_name not in unchanged):
            category_ids.add((new_name, category_id))
    metadata.category_ids = category_ids


def unknown_names(input_classes: Collection[str], edits: ClassEdits) -> Iterator[UnknownName]:
    """Yields the names in the edits that match no class, up to five for each flag.

    `input_classes` are the classes before any edit. --keep_classes and --drop_classes are checked
    against the names that those have after renaming.
    """
    renamed_classes = {edits.renames.get(name, name) for name in input_classes}
    checks: list[tuple[str, Collection[str], Collection[str]]] = [
        ("rename_classes", edits.renames, input_classes),
        ("keep_classes", edits.keep, renamed_classes),
        ("drop_classes", edits.drop, renamed_classes),
    ]
    for flag, names, classes in checks:
        unknown = set()
        for name in names:
            if not any(spelling in classes for spelling in _spellings(name)):
                unknown.add(unicodedata.normalize("NFC", name))
        # A misspelt name can only mean a class that the flag does not name already.
        candidates = {name.casefold(): name for name in sorted(classes) if name not in names}
        for name in sorted(unknown)[:_MAX_UNKNOWN_NAMES_PER_FLAG]:
            closest = difflib.get_close_matches(name.casefold(), candidates, 1, _MIN_SIMILARITY)
            nearest = candidates[closest[0]] if closest else None
            yield UnknownName(flag, name, nearest)


def warnings(input_classes: Collection[str], edits: ClassEdits) -> Iterator[str]:
    """Yields a warning for each of the `unknown_names`."""
    for flag, name, nearest in unknown_names(input_classes, edits):
        hint = f" The nearest is {nearest!r}." if nearest else ""
        yield f"--{flag} names {name!r}, and there is no such class.{hint}"
