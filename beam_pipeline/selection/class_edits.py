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

# These columns change with an image's boxes.
_OF_BOXES = ["annotations", "annotations_digest", "object_labels", "objects", "implausible_boxes"]
_OF_BOXES += ["masks", "keypoints", "has_class_mask"]
_MOST_WARNINGS = 5
# Two swapped letters in a name of three are this alike.
_LEAST_LIKENESS = 0.65
_OLD, _NEW = {"old", "from", "source", "original"}, {"new", "to", "target"}
# Excel's.
_SEP_LINE = re.compile("sep=.?")


class UnknownName(NamedTuple):
    flag: str
    name: str
    # The class that it may be a misspelling of.
    nearest: str | None


def are_asked_for(options: SelectionOptions) -> bool:
    return bool(options.rename_classes or options.keep_classes or options.drop_classes)


def read_edits(options: SelectionOptions) -> ClassEdits:
    def names(given: tuple[str, ...] | str) -> dict[str, None]:
        listed = read_names(TextFile(given, options.encoding)) if isinstance(given, str) else given
        if given and not listed:
            raise DataError(f"{given} names no class.\nWrite one on each line.")
        return dict.fromkeys(spelling for name in listed for spelling in _spellings(name))

    given = options.rename_classes
    pairs = _read_pairs(TextFile(given, options.encoding)) if isinstance(given, str) else given
    renames = {spelling: new for old, new in pairs.items() for spelling in _spellings(old)}
    return ClassEdits(renames, names(options.keep_classes), names(options.drop_classes))


def _spellings(name: str) -> list[str]:
    """A folder's name may have its accents either way."""
    return [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]


def _read_pairs(file: TextFile) -> dict[str, str]:
    lines = [(n, text) for n, line in enumerate(file.lines(), 1) if (text := line.strip())]
    lines = [(n, text) for n, text in lines if text.strip("\t;,") and not _SEP_LINE.fullmatch(text)]
    if not lines:
        raise DataError(f"{file.path} is empty.\nWrite old=new on each line.")
    mark = "=" if "=" in lines[0][1] else delimited.separator_of(lines[0][1])
    rows = [(number, delimited.cells_of(text, mark)) for number, text in lines]
    titles = [re.split("[ _]", cell.strip().lower())[0] for cell in rows[0][1]]
    places = [n for names in (_OLD, _NEW) for n, title in enumerate(titles) if title in names]
    has_header, pairs = len(places) == 2 and mark != "=", []
    for number, cells in rows[has_header:]:
        chosen = [cells[n] for n in places if cells[n:]] if has_header else cells
        if len(pair := [cell for cell in chosen if cell.strip()]) != 2:
            raise DataError(
                f"{file.path}, line {number}: it is no pair.\nWrite old=new, or old,new."
            )
        pairs.append((pair[0], pair[1]))
    try:
        return as_renames(pairs)
    except ValueError as error:
        raise DataError(f"{file.path}: {error}.\nGive each class one new name.") from None


def edit(rows: pa.Table, edits: ClassEdits) -> tuple[pa.Table, Diagnostics]:
    """Returns the rows with their new classes. One that loses all of its labels is dropped."""
    codes, _ = tables.codes(tables.as_key(rows["labels"]))
    distinct = tables.values(rows["labels"].take(np.unique(codes, return_index=True)[1]))
    labels = tables.array(list(map(edits.of_names, distinct)), rows["labels"].type).take(codes)
    is_lost = (manifest.list_lengths(rows["labels"]) > 0) & (manifest.list_lengths(labels) == 0)
    edited, diagnostics = {"labels": labels}, Diagnostics()
    if tables.mask(rows["had_boxes"]).any():
        samples = to_samples(rows)
        for sample in samples:
            objects = edits.of_objects(sample.objects)
            if masks.is_panoptic(sample.objects) and not objects:
                sample.class_mask = None
            sample.objects = objects
        made = to_rows(samples)
        edited |= {name: made[name] for name in _OF_BOXES}
        dropped = (tables.numbers(rows["objects"]) - tables.numbers(made["objects"]))[~is_lost]
        diagnostics.repairs += Counter(object_of_dropped_class=int(dropped.sum()))
    lost = tables.set_where(rows, is_lost, status=DROPPED, reason=CLASS_DROPPED, detail=None)
    return tables.choose(is_lost, lost, tables.with_columns(rows, edited)), diagnostics


def edit_metadata(metadata: SourceMetadata, edits: ClassEdits) -> None:
    """A class that others merge into keeps its own category id."""
    places = sorted(metadata.declared_classes.items(), key=lambda pair: -pair[1])
    metadata.declared_classes = {new: at for name, at in places if (new := edits.of(name))}
    staying = {name for name, _ in metadata.category_ids if edits.of(name) == name}
    metadata.category_ids = {
        (new, number)
        for name, number in metadata.category_ids
        if (new := edits.of(name)) and (new == name or new not in staying)
    }


def unknown_names(seen: Collection[str], edits: ClassEdits) -> Iterator[UnknownName]:
    """Yields each name in the edits that is no class of the input."""
    renamed = {edits.renames.get(name, name) for name in seen}
    checks: dict[str, tuple[Collection[str], Collection[str]]] = {
        "rename_classes": (edits.renames, seen),
        "keep_classes": (edits.keep, renamed),
        "drop_classes": (edits.drop, renamed),
    }
    for flag, (given, classes) in checks.items():
        absent = {
            _spellings(name)[1]
            for name in given
            if not any(each in classes for each in _spellings(name))
        }
        unnamed = {each.casefold(): each for each in sorted(classes) if each not in given}
        for name in sorted(absent)[:_MOST_WARNINGS]:
            nearest = difflib.get_close_matches(name.casefold(), unnamed, 1, _LEAST_LIKENESS)
            yield UnknownName(flag, name, unnamed[nearest[0]] if nearest else None)


def warnings(seen: Collection[str], edits: ClassEdits) -> Iterator[str]:
    for flag, name, nearest in unknown_names(seen, edits):
        hint = f" The nearest is {nearest!r}." if nearest else ""
        yield f"--{flag} names {name!r}, and there is no such class.{hint}"
