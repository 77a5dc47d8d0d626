"""Compares two data sets image by image, for the `diff` command."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from rich.console import RenderableType
from rich.text import Text

from beam_pipeline.dataset import changes, manifest, manifest_files, published
from beam_pipeline.dataset.stats import Changes, Stats
from beam_pipeline.sample import tables
from beam_pipeline.storage import csv_file
from beam_pipeline.tools.tables import add_row, table
from beam_pipeline.tools.text import printable, shortened

_COMPARED_COLUMNS = [
    "id",
    "status",
    "reason",
    "split",
    "labels",
    "sha256",
    "annotations_digest",
    "stored_annotations_digest",
    "picture_checksums",
]
_CSV_HEADER = ["id", "change", "split", "labels", "old_id", "old_split", "old_labels", "reason"]
# For each of these changes, the index of the affected value in the result of `_cells`.
_CHANGED_CELL = {changes.RENAMED: 0, changes.MOVED: 1, changes.RELABELLED: 2}


class Diff(Changes):
    """The differences between an old and a new data set.

    The inherited fields count the images with each kind of change, and list the new classes. The
    fields here are other differences that could break a model or a comparison of scores.

    Attributes:
        removed_classes: The classes that only the old data set has.
        renumbered_classes: The classes whose label number differs.
        options: The old and the new value of each conversion option that differs.
        attached: "added", "removed" or "changed", for each attached column that differs.
    """

    removed_classes: list[str] = []  # noqa: RUF012
    renumbered_classes: list[str] = []  # noqa: RUF012
    options: dict[str, tuple[Any, Any]] = {}  # noqa: RUF012
    attached: dict[str, str] = {}  # noqa: RUF012


class ImageChange(NamedTuple):
    """One image that differs between the two data sets."""

    # The kinds of change, such as "moved" and "renamed".
    kinds: list[str]
    # The image's manifest row in each data set. If it has no row there, every value is None.
    old: dict[str, Any]
    new: dict[str, Any]

    @property
    def id(self) -> str:
        """Returns the image's new id, or its old id if the new data set lacks the image."""
        return self.new["id"] or self.old["id"]


def compare(old_folder: str, new_folder: str) -> tuple[Diff, list[ImageChange]]:
    """Returns a summary of the differences, and the images that differ, sorted by id."""
    with published.one_version(old_folder), published.one_version(new_folder):
        old = published.read_stats(old_folder)
        new = published.read_stats(new_folder)
        complete = ["picture_checksums"] if _images_may_differ(old, new) else []
        old_rows = _read_rows(old_folder, old, complete)
        new_rows = _read_rows(new_folder, new, complete)
        before, after = _side_by_side(old_rows, new_rows)
    row_changes = changes.between(before, after)
    counts = changes.count(row_changes)

    differs = ~tables.is_in(row_changes, [None, changes.UNCHANGED])
    kinds = map(str.split, tables.values(row_changes.filter(differs)))
    rows_before = tables.dicts(before.filter(differs))
    rows_after = tables.dicts(after.filter(differs))
    images = map(ImageChange, kinds, rows_before, rows_after)

    summary = Diff(
        **changes.summarize(counts, new.counts.written, new.classes, old).model_dump(),
        removed_classes=sorted(set(old.classes) - set(new.classes)),
        renumbered_classes=changes.renumbered_classes(
            old, new.classes, new.label_offset, new.object_ids
        ),
        options=_changed_options(old, new),
        attached=_changed_columns(old, new),
    )
    return summary, sorted(images, key=lambda image: image.id)


def _changed_options(old: Stats, new: Stats) -> dict[str, tuple[Any, Any]]:
    changed = {}
    for name in sorted(old.options.keys() & new.options.keys()):
        if old.options[name] != new.options[name]:
            changed[name] = (old.options[name], new.options[name])
    return changed


def _changed_columns(old: Stats, new: Stats) -> dict[str, str]:
    changed = {name: "removed" for name in old.attached if name not in new.attached}
    for name, column in new.attached.items():
        if name not in old.attached:
            changed[name] = "added"
        elif column.version != old.attached[name].version:
            changed[name] = "changed"
    return changed


def _read_rows(folder: str, stats: Stats, complete: list[str]) -> pa.Table:
    """Returns the compared columns of a manifest, without the rows of removed images."""
    parts = manifest_files.read_manifest(folder, stats, _COMPARED_COLUMNS, complete=complete)
    rows = tables.concat(parts)
    return rows.filter(~manifest.has_status(rows, manifest.REMOVED))


def _side_by_side(old: pa.Table, new: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Returns the old and the new row of each image that either version has."""
    matches = changes.match(old, new)
    only_in_old = np.flatnonzero(changes.unmatched(len(old), matches))
    # The index -1 gives a row of nulls.
    old_indices = np.append(matches, only_in_old)
    new_indices = np.append(np.arange(len(new)), np.full(len(only_in_old), -1))
    return tables.take(old, old_indices), tables.take(new, new_indices)


def _images_may_differ(old: Stats, new: Stats) -> bool:
    """Returns whether the same source file may have been stored differently in the two sets."""
    # A data set that was converted from another data set has "shardwright" as an input format.
    if "shardwright" in old.input_format or "shardwright" in new.input_format:
        return True
    return any(old.options.get(name) != new.options.get(name) for name in changes.IMAGE_OPTIONS)


def write_csv(images: list[ImageChange], path: str) -> None:
    """Writes a CSV file with a header and one line for each changed image."""
    csv_file.write_csv(path, itertools.chain([_CSV_HEADER], map(_csv_line, images)))


def _csv_line(image: ImageChange) -> list[str]:
    kinds = " ".join(kind for kind in image.kinds if kind != changes.UNCHANGED)
    _, split, labels = _cells(image.new)
    return [image.id, kinds, split, labels, *_cells(image.old), image.new["reason"] or ""]


def _cells(row: dict[str, Any]) -> list[str]:
    """Returns a row's id, split and labels as text. All are empty if the image has no record."""
    if row["status"] != manifest.WRITTEN:
        return ["", "", ""]
    return [row["id"], row["split"], "|".join(row["labels"])]


def describe(summary: Diff, images: list[ImageChange]) -> Iterator[RenderableType]:
    """Yields a table of the changes with an example of each, and then the other differences."""
    grid = table("Change", "Images", "Such as", text_columns=1)
    grid.columns[2].justify = "left"
    counts = summary.model_dump(include=set(Changes.model_fields) - {"new_classes"})
    for kind, count in counts.items():
        add_row(grid, kind, count, _first_example(kind, images))
    yield grid

    class_lists = {
        "New classes": summary.new_classes,
        "Classes that are gone": summary.removed_classes,
        "Classes with another number": summary.renumbered_classes,
    }
    lines = []
    for title, names in class_lists.items():
        if names:
            lines.append(f"{title}: {shortened(', '.join(names), 200)}")
    for name, (old_value, new_value) in summary.options.items():
        lines.append(f"--{name} was {old_value!r}, and is {new_value!r}")
    for name, change in summary.attached.items():
        lines.append(f"The attached column {name} was {change}")
    if lines:
        yield Text(printable("\n".join(["", *lines])))


def _first_example(kind: str, images: list[ImageChange]) -> str:
    """Names the first image with this kind of change and its old value, or returns ""."""
    if kind == changes.UNCHANGED:
        return ""
    image = next((image for image in images if kind in image.kinds), None)
    if image is None:
        return ""
    text = shortened(image.id, 40)
    if kind in _CHANGED_CELL:
        old_value = _cells(image.old)[_CHANGED_CELL[kind]]
        new_value = _cells(image.new)[_CHANGED_CELL[kind]]
        if old_value != new_value:
            text += f" (was {shortened(old_value, 30)})"
    return text
