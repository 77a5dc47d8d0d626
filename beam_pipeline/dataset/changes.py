"""Finds which rows of two versions of a data set are the same image, and how each has changed.

A file is matched to an old row in three steps: the same id and the same bytes; then the same bytes
under another id, which is a rename; then the same id with other bytes, which is an edit. So
renumbering files moves no image between splits.

Each step returns the number of the old row for each new one, or -1. `match` takes all of them in
memory, and `selection.lineage` takes each in a step of the graph.
"""

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.stats import Changes, Stats
from beam_pipeline.sample import tables

ADDED, REMOVED, UNCHANGED, RENAMED = "added", "removed", "unchanged", "renamed"
CHANGED, RELABELLED, MOVED = "changed", "relabelled", "moved"
# These options decide the stored picture of a file, at a given size and format.
IMAGE_OPTIONS = (
    "fit",
    "interpolation",
    "quality",
    "channels",
    "background",
    "color",
    "value_range",
    "bands",
    "transform_digest",
)


def by_id(old: pa.Table, new: pa.Table) -> np.ndarray:
    return tables.find(new["id"], old["id"])


def by_content(old: pa.Table, new: pa.Table) -> np.ndarray:
    """Pairs identical files. Each keeps its own id if it can, or else its own name."""
    matches = np.full(len(new), -1)
    vacant, arrived = _by_hash(old, among=new), _by_hash(new, among=old)
    for sha256, files in arrived.items():
        free = vacant[sha256]
        for key_of in (str, posixpath.basename, lambda name: ""):
            alike = defaultdict(list)
            for row, name in reversed(free.items()):
                alike[key_of(name)].append(row)
            for row, name in files.items():
                if matches[row] < 0 and alike[key_of(name)]:
                    matches[row] = alike[key_of(name)].pop()
                    del free[matches[row]]
    return matches


def _by_hash(rows: pa.Table, among: pa.Table) -> dict[str, dict[int, str]]:
    """Returns the id of each row whose hash is among others': the written first, and then by id."""
    numbers = np.flatnonzero(tables.find(rows["sha256"], among["sha256"]) >= 0)
    found = rows.select(["status", "id", "sha256"]).take(numbers)
    columns = ~manifest.is_written(found), tables.values(found["id"]), numbers.tolist()
    by_hash: dict[str, dict[int, str]] = defaultdict(dict)
    for _, name, row, sha256 in sorted(zip(*columns, tables.values(found["sha256"]), strict=True)):
        by_hash[sha256][row] = name
    return by_hash


def has_other_bytes(old: pa.Table, new: pa.Table) -> np.ndarray:
    """Compares rows side by side. A hash that is not known differs from no other."""
    are_known = tables.is_known(old["sha256"]) & tables.is_known(new["sha256"])
    return are_known & ~tables.are_equal(old["sha256"], new["sha256"])


def unmatched(count: int, matches: np.ndarray) -> np.ndarray:
    """Returns which of `count` old rows no new row has."""
    is_free = np.ones(count, bool)
    is_free[matches[matches >= 0]] = False
    return is_free


def match(old: pa.Table, new: pa.Table) -> np.ndarray:
    matches = by_id(old, new)
    matches[has_other_bytes(tables.take(old, matches), new)] = -1
    for step in (by_content, by_id):
        free, seeking = np.flatnonzero(unmatched(len(old), matches)), np.flatnonzero(matches < 0)
        found = step(old.take(free), new.take(seeking))
        matches[seeking[found >= 0]] = free[found[found >= 0]]
    return matches


def is_same_file(old: pa.Table, new: pa.Table) -> np.ndarray:
    """Returns which pairs of rows are known to have files with the same content."""
    return tables.is_known(old["sha256"]) & tables.are_equal(old["sha256"], new["sha256"])


def between(old: pa.Table, new: pa.Table) -> pa.Array:
    """Returns each change that applies to rows side by side, joined by spaces.

    Only written images count. A row of nulls stands for an image that is not there.
    """
    was_written, is_written = manifest.is_written(old), manifest.is_written(new)
    stayed = was_written & is_written

    def differs(column: str) -> np.ndarray:
        return stayed & ~tables.are_equal(old[column], new[column])

    # Either digest alone would also change with the image's size, or with a mask file's version.
    may_be_reannotated = differs("annotations_digest") | ~tables.is_known(old["annotations_digest"])
    has_other_labels, has_other_images = differs("labels"), differs("picture_checksums")
    for row, before, after in _pairs(old, new, "labels", has_other_labels):
        has_other_labels[row] = set(before) != set(after)
    for row, before, after in _pairs(old, new, "picture_checksums", has_other_images):
        before, after = manifest.checksums_by_size(before), manifest.checksums_by_size(after)
        has_other_images[row] = any(before[s] != after[s] for s in before.keys() & after.keys())
    applies = {
        CHANGED: (stayed & has_other_bytes(old, new)) | has_other_images,
        RELABELLED: (differs("stored_annotations_digest") & may_be_reannotated) | has_other_labels,
        MOVED: differs("split"),
    }
    applies[UNCHANGED] = stayed & ~np.any(list(applies.values()), axis=0)
    applies[RENAMED] = differs("id")
    applies[ADDED], applies[REMOVED] = is_written & ~was_written, was_written & ~is_written
    as_bits = np.packbits(list(applies.values()), axis=0, bitorder="little")[0]
    kinds, places = np.unique(as_bits, return_inverse=True)
    texts = [" ".join(n for bit, n in enumerate(applies) if kind >> bit & 1) for kind in kinds]
    return pa.array([text or None for text in texts], pa.string()).take(places)


def _pairs(old: pa.Table, new: pa.Table, column: str, wanted: np.ndarray) -> zip:
    before, after = (tables.values(tables.escaped(t[column].filter(wanted))) for t in (old, new))
    return zip(np.flatnonzero(wanted), before, after, strict=True)


def count(column: tables.Column) -> dict[str, int]:
    """Returns how often each change occurs in a result of `between`."""
    counts: dict[str, int] = defaultdict(int)
    for text, times in tables.counts(column).items():
        for name in (text or "").split():
            counts[name] += times
    return counts


def summed(counts: Mapping[str, int], written: int, classes: Sequence[str], old: Stats) -> Changes:
    """Returns the summary, from the counts of `between` over the new version's written images."""
    known, stayed = set(old.classes), written - counts.get(ADDED, 0)
    new_classes = [name for name in classes if name not in known]
    removed = {REMOVED: old.counts.written - stayed, "new_classes": new_classes}
    return Changes.model_validate({**counts, **removed})


def renumbered(old: Stats, classes: Sequence[str], offset: int, ids: Sequence[int]) -> list[str]:
    """Returns the classes that images or boxes now call by another number."""
    pairs = (
        (_numbers(old.classes, old.label_offset), _numbers(classes, offset)),
        (
            dict(zip(old.classes, old.object_ids, strict=False)),
            dict(zip(classes, ids, strict=False)),
        ),
    )
    return [n for n in classes if any(n in a and n in b and a[n] != b[n] for a, b in pairs)]


def _numbers(classes: Sequence[str], offset: int) -> dict[str, int]:
    return {name: number for number, name in enumerate(classes, offset)}
