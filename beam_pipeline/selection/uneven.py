"""Stops or warns where keeping clusters together leaves the splits far from their shares."""

from collections.abc import Sequence

import numpy as np

from beam_pipeline import stops
from beam_pipeline.selection.clusters import Assignment

STOP_NAME = "uneven_splits"
# With this name in --accept, images that only look alike may be in different splits.
SIMILAR_IMAGES = "similar_images"

# A split is far from its share if it has this many times more images, or fewer.
_MOST_RATIO = 1.5
# Rounding alone can put a small split this many images off its share.
_ROUNDING = 1
_MOST_SPLITS_SHOWN = 10


def is_uneven(result: Assignment) -> bool:
    """Returns whether any split is far from its share."""
    is_over = result.sizes > result.target_sizes * _MOST_RATIO + _ROUNDING
    is_under = result.sizes < result.target_sizes / _MOST_RATIO - _ROUNDING
    return bool((is_over | is_under).any())


def is_too_large(result: Assignment) -> bool:
    """Returns whether a cluster fits into no split, and leaves one empty or far off its share."""
    if len(result.largest) <= max(1, result.target_sizes.max()):
        return False
    return is_uneven(result) or bool((result.sizes == 0).any())


def describe_sizes(result: Assignment, names: Sequence[str]) -> str:
    """Returns a text such as "train 90 (wanted: 80), validation 10 (wanted: 20)"."""
    targets = np.round(result.target_sizes).astype(int)
    parts = [
        f"{name} {size:,} (wanted: {target:,})"
        for name, size, target in zip(names, result.sizes, targets, strict=False)
    ]
    if len(parts) > _MOST_SPLITS_SHOWN:
        parts[_MOST_SPLITS_SHOWN:] = ["and so on"]
    return ", ".join(parts)


def _seen(result: Assignment, names: Sequence[str], source: str, what: str) -> str:
    """Returns the start of a stop. `what` says what holds the largest cluster together."""
    return (
        f"{len(result.largest):,} of the {result.sizes.sum():,} images to divide in {source} "
        f"{what}. They must share a split, and they are too many for any. The splits would be: "
        f"{describe_sizes(result, names)}."
    )


def _accepting_sizes(result: Assignment) -> list[stops.Way]:
    """Returns the way that takes the splits as they are, unless one of them would be empty."""
    if (result.sizes == 0).any():
        return []
    return [stops.accepting(STOP_NAME, "To take these sizes")]


def group_stop(result: Assignment, names: Sequence[str], group: str, source: str) -> Exception:
    """Returns the stop for a group that is too large for the shares."""
    return stops.stop(
        _seen(result, names, source, f"are in the group {group}"),
        *_accepting_sizes(result),
        advice="For the wanted sizes, use smaller groups, other --splits or fewer --folds.",
    )


def copies_stop(
    result: Assignment, names: Sequence[str], what: str, source: str, ways: Sequence[stops.Way]
) -> Exception:
    """Returns the stop for a cluster with copies that is too large for the shares."""
    return stops.stop(
        _seen(result, names, source, what),
        *ways,
        *_accepting_sizes(result),
        advice="Each of these commands reuses the images that are encoded already.",
    )
