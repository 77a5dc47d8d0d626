"""How an image differs between two versions of a data set, and which rows are the same image.

A file is the image that had its id and its bytes; failing that, one whose bytes have left their
id; failing that, the one that had its id. So a file that is renamed or renumbered stays itself.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.dataset.stats import Changes, Stats

ADDED, REMOVED, UNCHANGED, RENAMED = "added", "removed", "unchanged", "renamed"
CHANGED, RELABELLED, MOVED = "changed", "relabelled", "moved"
# These options decide the stored picture of a file, at a given size and format.
PICTURE_OPTIONS = (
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


def between(old: ManifestRow | None, new: ManifestRow | None) -> list[str]:
    """Each that applies. Only written images count."""
    old, new = (row if row and row.is_written else None for row in (old, new))
    if not (old and new):
        return [ADDED] if new else [REMOVED] if old else []
    # Either digest alone would also change with the image's size, or with a mask file's version.
    is_reannotated = old.stored_annotations_digest != new.stored_annotations_digest and (
        not old.annotations_digest or old.annotations_digest != new.annotations_digest
    )
    applies = {
        CHANGED: not (same_bytes(old.sha256, new.sha256) and _same_pictures(old, new)),
        RELABELLED: is_reannotated or set(old.labels) != set(new.labels),
        MOVED: old.split != new.split,
    }
    found = [name for name in applies if applies[name]] or [UNCHANGED]
    return found + [RENAMED] * (old.id != new.id)


def _same_pictures(old: ManifestRow, new: ManifestRow) -> bool:
    """Compares the stored pictures at the sizes that both rows have a checksum for."""
    if old.picture_checksums == new.picture_checksums:
        return True
    before, after = old.checksums_by_size(), new.checksums_by_size()
    return all(before[size] == after[size] for size in before.keys() & after.keys())


def same_bytes(old: str | None, new: str | None) -> bool:
    """Of two hashes, either of which may be unknown."""
    return old == new or not old or not new


def pair_moves(arrived: Iterable[str], left: Iterable[ManifestRow]) -> dict[str, str]:
    """Of identical files: the old id of each new one. A file keeps its own name if it can."""
    by_name = defaultdict(list)
    for row in sorted(left, key=lambda row: (row.is_written, row.id)):
        by_name[posixpath.basename(row.id)].append(row)
    pairs, others = {}, []
    for name in sorted(arrived):
        if alike := by_name.get(posixpath.basename(name)):
            pairs[name] = alike.pop().id
        else:
            others.append(name)
    rest = sorted((not row.is_written, row.id) for rows in by_name.values() for row in rows)
    return pairs | {name: old for name, (_, old) in zip(others, rest, strict=False)}


def match(
    old: Iterable[ManifestRow], new: Iterable[ManifestRow]
) -> Iterator[tuple[ManifestRow | None, ManifestRow | None]]:
    """Every row of both, in memory. `selection.lineage` takes the same steps in a graph."""
    free, left = {row.id: row for row in old}, defaultdict(list)
    arrived: defaultdict[str | None, dict[str, ManifestRow]] = defaultdict(dict)
    for row in new:
        if row.id in free and same_bytes(free[row.id].sha256, row.sha256):
            yield free.pop(row.id), row
        else:
            arrived[row.sha256][row.id] = row
    for row in free.values():
        left[row.sha256].append(row)
    for sha256, rows in arrived.items():
        for name, old_name in pair_moves(rows, left[sha256] if sha256 else ()).items():
            yield free.pop(old_name), rows.pop(name)
    for rows in arrived.values():
        yield from ((free.pop(name, None), row) for name, row in rows.items())
    yield from ((row, None) for row in free.values())


def summed(counts: Mapping[str, int], written: int, classes: Sequence[str], old: Stats) -> Changes:
    """From the counts of `between` over the new version's written images."""
    known, stayed = set(old.classes), written - counts.get(ADDED, 0)
    new_classes = [name for name in classes if name not in known]
    removed = {REMOVED: old.counts.written - stayed, "new_classes": new_classes}
    return Changes.model_validate({**counts, **removed})


def renumbered(old: Stats, classes: Sequence[str], offset: int, ids: Sequence[int]) -> list[str]:
    """The classes that images or boxes now call by another number."""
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
