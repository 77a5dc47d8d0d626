"""How one data set differs from another, image by image."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.console import RenderableType
from rich.text import Text

from beam_pipeline.dataset import changes, manifest_files, published
from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.dataset.stats import Changes, Stats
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
    old: ManifestRow | None
    new: ManifestRow | None

    @property
    def id(self) -> str:
        return next(row.id for row in (self.new, self.old) if row)


def compare(old_folder: str, new_folder: str) -> tuple[Diff, list[ImageChange]]:
    """The images that differ are sorted by id."""
    counts, images = Counter[str](), []
    with published.one_version(old_folder), published.one_version(new_folder):
        old, new = published.read_stats(old_folder), published.read_stats(new_folder)
        old_rows, new_rows = _rows(old_folder, old), _rows(new_folder, new)
        if _pictures_may_differ(old, new):
            old_rows = _with_checksums(old_rows, old_folder, old)
            new_rows = _with_checksums(new_rows, new_folder, new)
        for pair in changes.match(old_rows, new_rows):
            counts.update(names := changes.between(*pair))
            if names not in ([], [changes.UNCHANGED]):
                images.append(ImageChange(names, *pair))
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


def _rows(folder: str, stats: Stats) -> Iterator[ManifestRow]:
    for rows in manifest_files.read_manifest(folder, stats, _COMPARED):
        for values in zip(*map(manifest_files.as_list, rows.columns), strict=True):
            yield ManifestRow(**dict(zip(_COMPARED, values, strict=True)))


def _pictures_may_differ(old: Stats, new: Stats) -> bool:
    """Returns whether the same source file may have given the two sets different pictures."""
    is_copy = "shardwright" in f"{old.input_format} {new.input_format}"
    other_options = (old.options.get(n) != new.options.get(n) for n in changes.PICTURE_OPTIONS)
    return is_copy or any(other_options)


def _with_checksums(
    rows: Iterator[ManifestRow], folder: str, stats: Stats
) -> Iterator[ManifestRow]:
    """Fills in from the shards the checksums that an earlier release's manifest lacks."""
    derived: dict[str, str | None] = {}
    for row in rows:
        if row.is_written and not row.picture_checksums and not stats.feature_map:
            if not derived:
                of_shards = _rows(folder, stats.model_copy(update={"manifest": []}))
                derived = {each.id: each.picture_checksums for each in of_shards}
            row = row._replace(picture_checksums=derived.get(row.id))
        yield row


def write_csv(images: list[ImageChange], path: str) -> None:
    csv_file.write_csv(path, itertools.chain([_HEADER], map(_line, images)))


def _line(image: ImageChange) -> list[str]:
    names = " ".join(name for name in image.names if name != changes.UNCHANGED)
    reason = image.new.reason if image.new else None
    return [image.id, names, *_cells(image.new)[1:], *_cells(image.old), reason or ""]


def _cells(row: ManifestRow | None) -> list[str]:
    return [row.id, row.split or "", "|".join(row.labels)] if row and row.is_written else [""] * 3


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
