"""How one data set differs from another, image by image."""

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

_COMPARED = ["id", "status", "reason", "split", "labels", "sha256"]
_COMPARED += ["annotations_digest", "stored_annotations_digest", "picture_checksums"]
_HEADER = ["id", "change", "split", "labels", "old_id", "old_split", "old_labels", "reason"]


class Diff(Changes):
    """Beside the counts: what else would upset a model or a comparison."""

    removed_classes: list[str] = []  # noqa: RUF012
    renumbered_classes: list[str] = []  # noqa: RUF012
    # The old and the new value of each that differs.
    options: dict[str, tuple[Any, Any]] = {}  # noqa: RUF012


class ImageChange(NamedTuple):
    names: list[str]
    # These are its rows. Where it has none, each value is None.
    old: dict[str, Any]
    new: dict[str, Any]

    @property
    def id(self) -> str:
        return self.new["id"] or self.old["id"]


def compare(old_folder: str, new_folder: str) -> tuple[Diff, list[ImageChange]]:
    """The images that differ are sorted by id."""
    with published.one_version(old_folder), published.one_version(new_folder):
        old, new = published.read_stats(old_folder), published.read_stats(new_folder)
        complete = ["picture_checksums"] if _pictures_may_differ(old, new) else []
        before, after = _side_by_side(
            _rows(old_folder, old, complete), _rows(new_folder, new, complete)
        )
    changed = changes.between(before, after)
    counts, differs = changes.count(changed), ~tables.is_in(changed, [None, changes.UNCHANGED])
    names = map(str.split, tables.values(changed.filter(differs)))
    images = map(
        ImageChange, names, *(tables.dicts(rows.filter(differs)) for rows in (before, after))
    )
    shared = sorted(old.options.keys() & new.options.keys())
    found = Diff(
        **changes.summed(counts, new.counts.written, new.classes, old).model_dump(),
        removed_classes=sorted(set(old.classes) - set(new.classes)),
        renumbered_classes=changes.renumbered(old, new.classes, new.label_offset, new.object_ids),
        options={
            n: (old.options[n], new.options[n]) for n in shared if old.options[n] != new.options[n]
        },
    )
    return found, sorted(images, key=lambda image: image.id)


def _rows(folder: str, stats: Stats, complete: list[str]) -> pa.Table:
    rows = tables.concat(manifest_files.read_manifest(folder, stats, _COMPARED, complete=complete))
    return rows.filter(~manifest.has_status(rows, manifest.REMOVED))


def _side_by_side(old: pa.Table, new: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Returns the old and the new row of each image that either version has."""
    matches = changes.match(old, new)
    gone = np.flatnonzero(changes.unmatched(len(old), matches))
    own = np.append(np.arange(len(new)), np.full(len(gone), -1))
    return tables.take(old, np.append(matches, gone)), tables.take(new, own)


def _pictures_may_differ(old: Stats, new: Stats) -> bool:
    """Returns whether the same source file may have given the two sets different pictures."""
    is_copy = "shardwright" in f"{old.input_format} {new.input_format}"
    other_options = (old.options.get(n) != new.options.get(n) for n in changes.IMAGE_OPTIONS)
    return is_copy or any(other_options)


def write_csv(images: list[ImageChange], path: str) -> None:
    csv_file.write_csv(path, itertools.chain([_HEADER], map(_line, images)))


def _line(image: ImageChange) -> list[str]:
    names = " ".join(name for name in image.names if name != changes.UNCHANGED)
    return [image.id, names, *_cells(image.new)[1:], *_cells(image.old), image.new["reason"] or ""]


def _cells(row: dict[str, Any]) -> list[str]:
    if row["status"] != manifest.WRITTEN:
        return [""] * 3
    return [row["id"], row["split"], "|".join(row["labels"])]


def describe(found: Diff, images: list[ImageChange]) -> Iterator[RenderableType]:
    grid = table("Change", "Images", "Such as", text_columns=1)
    grid.columns[2].justify = "left"
    for name, count in found.model_dump(
        include=set(Changes.model_fields) - {"new_classes"}
    ).items():
        examples = (each for each in images if name in each.names and name != changes.UNCHANGED)
        add_row(grid, name, count, next((_example(name, each) for each in examples), ""))
    yield grid
    lists = {
        "New classes": found.new_classes,
        "Classes that are gone": found.removed_classes,
        "Classes with another number": found.renumbered_classes,
    }
    lines = [
        f"{title}: {shortened(', '.join(names), 200)}" for title, names in lists.items() if names
    ]
    lines += [f"--{name} was {a!r}, and is {b!r}" for name, (a, b) in found.options.items()]
    if lines:
        yield Text(printable("\n".join(["", *lines])))


def _example(name: str, image: ImageChange) -> str:
    old, new = _cells(image.old), _cells(image.new)
    place = {changes.RENAMED: 0, changes.MOVED: 1, changes.RELABELLED: 2}.get(name)
    is_shown = place is not None and old[place] != new[place]
    return shortened(image.id, 40) + (
        f" (was {shortened(old[place or 0], 30)})" if is_shown else ""
    )
