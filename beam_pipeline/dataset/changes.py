"""Finds which rows of two versions of a data set are the same image, and how each has changed.

A new row is matched to an old row in three steps:

1. The same id and the same bytes.
2. The same bytes under another id, which is a rename.
3. The same id with other bytes, which is an edit.

Because content counts for more than the id, renumbering files moves no image between splits.

Each step returns *matches*: for each new row, the index of its old row, or -1. `match` runs all the
steps in memory, and `selection.lineage` runs each as a step of the Beam graph.
"""

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.stats import Changes, Stats
from beam_pipeline.sample import tables

# The words in the manifest's `change` column.
ADDED = "added"
REMOVED = "removed"
UNCHANGED = "unchanged"
RENAMED = "renamed"
CHANGED = "changed"
RELABELLED = "relabelled"
MOVED = "moved"

# The options that decide which image is stored for a file, at a given size and format.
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

# Files with the same content are paired in three passes, each by one of these functions of the id:
# the whole id, then the file name, and then a constant, which pairs whatever is left.
_PAIRING_KEYS = (str, posixpath.basename, lambda image_id: "")


def by_id(old: pa.Table, new: pa.Table) -> np.ndarray:
    """Returns for each new row the index of the old row with the same id, or -1."""
    return tables.find(new["id"], old["id"])


def by_content(old: pa.Table, new: pa.Table) -> np.ndarray:
    """Returns for each new row the index of an old row with the same content hash, or -1.

    No old row is matched twice. Among several identical files, a match with the same id is
    preferred, and then a match with the same file name.
    """
    matches = np.full(len(new), -1)
    old_by_hash = _ids_by_hash(old, among=new)
    new_by_hash = _ids_by_hash(new, among=old)
    for sha256, new_ids in new_by_hash.items():
        unmatched_old_ids = old_by_hash[sha256]
        for key_of in _PAIRING_KEYS:
            # Each list is in reverse order, so that `pop` takes the best candidate.
            candidates = defaultdict(list)
            for old_index, image_id in reversed(unmatched_old_ids.items()):
                candidates[key_of(image_id)].append(old_index)
            for new_index, image_id in new_ids.items():
                if matches[new_index] < 0 and candidates[key_of(image_id)]:
                    matches[new_index] = candidates[key_of(image_id)].pop()
                    del unmatched_old_ids[matches[new_index]]
    return matches


def _ids_by_hash(rows: pa.Table, among: pa.Table) -> dict[str, dict[int, str]]:
    """Returns `{sha256: {row index: id}}` for the rows whose hash also occurs in `among`.

    For each hash, the written rows come first, and rows are otherwise sorted by id.
    """
    indexes = np.flatnonzero(tables.find(rows["sha256"], among["sha256"]) >= 0)
    shared = rows.select(["status", "id", "sha256"]).take(indexes)
    sortable = zip(
        ~manifest.is_written(shared),
        tables.values(shared["id"]),
        indexes.tolist(),
        tables.values(shared["sha256"]),
        strict=True,
    )
    ids_by_hash: dict[str, dict[int, str]] = defaultdict(dict)
    for _, image_id, index, sha256 in sorted(sortable):
        ids_by_hash[sha256][index] = image_id
    return ids_by_hash


def has_other_bytes(old: pa.Table, new: pa.Table) -> np.ndarray:
    """Returns which pairs of aligned rows are known to have files with different content.

    A pair in which either hash is unknown does not count as different.
    """
    are_known = tables.is_known(old["sha256"]) & tables.is_known(new["sha256"])
    return are_known & ~tables.are_equal(old["sha256"], new["sha256"])


def unmatched(old_count: int, matches: np.ndarray) -> np.ndarray:
    """Returns a mask over the `old_count` old rows that is true where no new row was matched."""
    is_unmatched = np.ones(old_count, bool)
    is_unmatched[matches[matches >= 0]] = False
    return is_unmatched


def match(old: pa.Table, new: pa.Table) -> np.ndarray:
    """Returns for each new row the index of its old row, or -1, after all three matching steps."""
    matches = by_id(old, new)
    matches[has_other_bytes(tables.take(old, matches), new)] = -1
    for step in (by_content, by_id):
        old_left = np.flatnonzero(unmatched(len(old), matches))
        new_left = np.flatnonzero(matches < 0)
        step_matches = step(old.take(old_left), new.take(new_left))
        is_matched = step_matches >= 0
        matches[new_left[is_matched]] = old_left[step_matches[is_matched]]
    return matches


def is_same_file(old: pa.Table, new: pa.Table) -> np.ndarray:
    """Returns which pairs of aligned rows are known to have files with the same content."""
    return tables.is_known(old["sha256"]) & tables.are_equal(old["sha256"], new["sha256"])


def between(old: pa.Table, new: pa.Table) -> pa.Array:
    """Returns the changes of each pair of aligned rows as text, such as "relabelled renamed".

    Only written images count, so the text is null where neither row was written. A row of nulls
    stands for an image that one of the versions does not have.
    """
    was_written = manifest.is_written(old)
    is_written = manifest.is_written(new)
    is_in_both = was_written & is_written

    def differs(column: str) -> np.ndarray:
        return is_in_both & ~tables.are_equal(old[column], new[column])

    # Both digests must differ. Alone, the digest of the stored annotations also changes with the
    # image's size, and the digest of the input's annotations also with a mask file's version.
    input_may_differ = differs("annotations_digest") | ~tables.is_known(old["annotations_digest"])
    has_other_annotations = differs("stored_annotations_digest") & input_may_differ

    # The order of the labels does not count.
    has_other_labels = differs("labels")
    for index, before, after in _value_pairs(old, new, "labels", has_other_labels):
        has_other_labels[index] = set(before) != set(after)

    # Only the sizes that both versions have are compared.
    has_other_images = differs("picture_checksums")
    for index, before, after in _value_pairs(old, new, "picture_checksums", has_other_images):
        old_sums = manifest.checksums_by_size(before)
        new_sums = manifest.checksums_by_size(after)
        shared_sizes = old_sums.keys() & new_sums.keys()
        has_other_images[index] = any(old_sums[size] != new_sums[size] for size in shared_sizes)

    is_changed = (is_in_both & has_other_bytes(old, new)) | has_other_images
    is_relabelled = has_other_annotations | has_other_labels
    is_moved = differs("split")
    # The order of these keys is the order of the words in the stored text.
    masks = {
        CHANGED: is_changed,
        RELABELLED: is_relabelled,
        MOVED: is_moved,
        UNCHANGED: is_in_both & ~(is_changed | is_relabelled | is_moved),
        RENAMED: differs("id"),
        ADDED: is_written & ~was_written,
        REMOVED: was_written & ~is_written,
    }
    return _join_true_names(masks)


def _value_pairs(old: pa.Table, new: pa.Table, column: str, wanted: np.ndarray) -> zip:
    """Returns the index, the old value and the new value of each row where `wanted` is true."""
    old_values = tables.values(tables.escaped(old[column].filter(wanted)))
    new_values = tables.values(tables.escaped(new[column].filter(wanted)))
    return zip(np.flatnonzero(wanted), old_values, new_values, strict=True)


def _join_true_names(masks: dict[str, np.ndarray]) -> pa.Array:
    """Returns for each row the names of the true masks joined by spaces, or null if none is true.

    Each row's masks, of which there may be eight, are packed into one byte. The text is then built
    only once for each distinct byte.
    """
    row_bits = np.packbits(list(masks.values()), axis=0, bitorder="little")[0]
    distinct_bits, text_indexes = np.unique(row_bits, return_inverse=True)
    texts = []
    for bits in distinct_bits:
        names = [name for position, name in enumerate(masks) if (bits >> position) & 1]
        texts.append(" ".join(names) or None)
    return pa.array(texts, pa.string()).take(text_indexes)


def count(column: tables.Column) -> dict[str, int]:
    """Returns how often each change occurs in a result of `between`."""
    counts: dict[str, int] = defaultdict(int)
    for text, times in tables.counts(column).items():
        for name in (text or "").split():
            counts[name] += times
    return counts


def summarize(
    counts: Mapping[str, int], written: int, classes: Sequence[str], old: Stats
) -> Changes:
    """Returns the `changes` section of `stats.json`.

    Args:
        counts: How often each change occurs among the new version's written images.
        written: The number of those images.
        classes: The new version's classes.
        old: The stats of the old version.
    """
    old_classes = set(old.classes)
    new_classes = [name for name in classes if name not in old_classes]
    written_in_both = written - counts.get(ADDED, 0)
    removed = old.counts.written - written_in_both
    return Changes.model_validate({**counts, REMOVED: removed, "new_classes": new_classes})


def renumbered_classes(
    old: Stats, classes: Sequence[str], offset: int, ids: Sequence[int]
) -> list[str]:
    """Returns the classes whose image label or object id differs from that in the old version.

    `classes`, `offset` and `ids` are the new version's classes, label offset and object ids.
    """
    old_labels = _label_numbers(old.classes, old.label_offset)
    new_labels = _label_numbers(classes, offset)
    # A data set without boxes has no object ids.
    old_ids = dict(zip(old.classes, old.object_ids, strict=False))
    new_ids = dict(zip(classes, ids, strict=False))
    changed = _with_other_number(old_labels, new_labels) | _with_other_number(old_ids, new_ids)
    return [name for name in classes if name in changed]


def _label_numbers(classes: Sequence[str], offset: int) -> dict[str, int]:
    return {name: number for number, name in enumerate(classes, offset)}


def _with_other_number(old: Mapping[str, int], new: Mapping[str, int]) -> set[str]:
    return {name for name in old.keys() & new.keys() if old[name] != new[name]}
