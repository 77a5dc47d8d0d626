"""The audit's checks that need only the manifest: flawed images, and copies."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from beam_pipeline.curation import near
from beam_pipeline.curation.copies import TRAINING, best_of_each, keep_priority_keys, order_pairs
from beam_pipeline.dataset import image_metrics
from beam_pipeline.dataset.manifest import DUPLICATE, LEAK, NEAR_DUPLICATE
from beam_pipeline.sample.geometry import Size
from beam_pipeline.selection import components
from beam_pipeline.tools.audit.rows import AGAINST, AuditRows

TINY = "tiny"
ODD_BOX = "odd_box"
WRONG_LABEL = "wrong_label"
# An image is tiny if its shorter side is less than this share of the data set's median.
_TINY_SHARE = 0.25


class FlaggedRows(NamedTuple):
    """The images in which a check found one issue."""

    issue: str
    # The images' indices in `AuditRows`. Each field below has one value for each of them.
    rows: np.ndarray
    scores: np.ndarray
    # For copies: the index of the image that is kept.
    originals: np.ndarray | None = None
    # For labels that the nearest neighbours contradict: the class that they suggest.
    likelier_classes: list[str] | None = None


class AlteredCopies(NamedTuple):
    """The pairs of rows that the embeddings show to be copies, and a score for each pair."""

    pairs: np.ndarray
    scores: np.ndarray


def find_flaws(rows: AuditRows) -> Iterator[FlaggedRows]:
    """Yields the audited images that have each flaw, such as being blurry or tiny."""
    numbers = rows.numbers
    is_audited = rows.is_audited
    size = Size(numbers["source_width"], numbers["source_height"])  # type: ignore[arg-type]
    # For each flaw: whether each image has it, and each image's score.
    flaws = image_metrics.flaws(numbers["darkest"], numbers["lightest"], numbers["sharpness"], size)

    shorter_sides = np.minimum(*size)
    median_side = np.median(shorter_sides[is_audited])
    is_tiny = shorter_sides < _TINY_SHARE * median_side
    flaws[TINY] = (is_tiny, 1 - shorter_sides / median_side)

    odd_boxes = numbers["odd_boxes"]
    all_boxes = np.maximum(odd_boxes, numbers["objects"]).clip(1)
    flaws[ODD_BOX] = (odd_boxes > 0, odd_boxes / all_boxes)

    for issue, (has_flaw, scores) in flaws.items():
        indices = np.flatnonzero(has_flaw & is_audited)
        yield FlaggedRows(issue, indices, scores[indices])


def find_copies(
    rows: AuditRows, groups: np.ndarray, altered: AlteredCopies | None
) -> Iterator[FlaggedRows]:
    """Yields the leaks, duplicates, near-duplicates and label conflicts among the audited images.

    In each of the `groups` of alike images, the best one is the original, and the others are its
    copies. Of two groups that are altered copies, the one with the better image is the original.
    """
    copies, originals = _pair_with_originals(rows, groups)
    scores = 1 - rows.perceptual_hashes.distances(copies, originals).min(axis=1) / near.BITS
    yield from _classify(rows, copies, originals, scores)
    if altered:
        yield from _classify(rows, *_pair_altered_copies(rows, groups, altered))


def _classify(
    rows: AuditRows, copies: np.ndarray, originals: np.ndarray, scores: np.ndarray
) -> Iterator[FlaggedRows]:
    """Yields for each issue those of the copies that have it."""
    copy_ranks = rows.numbers["split_rank"][copies]
    original_ranks = rows.numbers["split_rank"][originals]
    is_from_other_set = original_ranks == AGAINST
    is_leak = is_from_other_set | ((copy_ranks == TRAINING) & (original_ranks != TRAINING))
    is_same_file = _are_same_file(rows, copies, originals)

    label_pairs = zip(rows.values("labels", copies), rows.values("labels", originals), strict=True)
    label_conflicts = [
        bool(copy_labels and original_labels) and set(copy_labels) != set(original_labels)
        for copy_labels, original_labels in label_pairs
    ]
    has_issue = {
        LEAK: is_leak,
        DUPLICATE: is_same_file & ~is_leak,
        NEAR_DUPLICATE: ~is_same_file & ~is_leak,
        WRONG_LABEL: np.array(label_conflicts, bool) & ~is_from_other_set,
    }
    for issue, applies in has_issue.items():
        yield FlaggedRows(
            issue=issue, rows=copies[applies], scores=scores[applies], originals=originals[applies]
        )


def _are_same_file(rows: AuditRows, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns which pairs of rows have the same, known file hash."""
    hashes = rows.file_hashes
    return (hashes[first] == hashes[second]) & (hashes[first] != 0)


def group_alike_images(rows: AuditRows) -> np.ndarray:
    """Returns a group number for each row. Alike images and identical files share a group."""
    hashes = rows.perceptual_hashes
    # Another data set may have other names for the same classes, so those say nothing.
    is_comparable = np.isin(hashes.classes, hashes.classes[rows.is_audited])
    groups = near.find_copies(hashes._replace(classes=np.where(is_comparable, hashes.classes, 0)))
    # Sorting by hash makes identical files neighbours.
    by_hash = np.argsort(rows.file_hashes, kind="stable")
    pairs = np.stack([by_hash[:-1], by_hash[1:]])
    components.join(groups, pairs[:, _are_same_file(rows, pairs[0], pairs[1])])
    return groups


def _pair_with_originals(rows: AuditRows, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns two arrays of indices: the audited images that are copies, and their originals."""
    members = np.flatnonzero(components.sizes(groups) > 1)
    originals = members[best_of_each(groups[members], _priority_keys(rows, members))]
    is_copy = (members != originals) & rows.is_audited[members]
    return members[is_copy], originals[is_copy]


def _pair_altered_copies(
    rows: AuditRows, groups: np.ndarray, altered: AlteredCopies
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the audited images that are altered copies, the best original of each, and scores.

    Matches are not transitive here, so that a chain of look-alikes never becomes one group.
    """
    members = np.flatnonzero(np.isin(groups, groups[altered.pairs]))
    keys = _priority_keys(rows, members)
    worse, better, indices = order_pairs(groups, altered.pairs, members, keys)
    _, firsts = np.unique(worse, return_index=True)
    pair_by_group = np.full(len(groups), -1)
    pair_by_group[groups[worse[firsts]]] = firsts
    copies = np.flatnonzero((pair_by_group[groups] >= 0) & rows.is_audited)
    chosen = pair_by_group[groups[copies]]
    return copies, better[chosen], altered.scores[indices[chosen]]


def _priority_keys(rows: AuditRows, members: np.ndarray) -> list[np.ndarray]:
    numbers = rows.numbers
    pixels = image_metrics.useful_pixels(
        numbers["source_width"][members],
        numbers["source_height"][members],
        numbers["sharpness"][members],
    )
    is_new = np.zeros(len(members), bool)
    split_ranks = numbers["split_rank"][members]
    return keep_priority_keys(split_ranks, is_new, pixels, rows.names.take(members))
