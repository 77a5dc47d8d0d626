"""Each check gives the suspects of some issues, as rows of `AuditRows`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pyarrow import compute

from beam_pipeline.curation import near
from beam_pipeline.curation.duplicates import TRAINING, keeping_order
from beam_pipeline.dataset import image_metrics
from beam_pipeline.dataset.manifest import DUPLICATE, LEAK, NEAR_DUPLICATE
from beam_pipeline.sample.geometry import Size
from beam_pipeline.tools.audit.rows import AGAINST, AuditRows

TINY, ODD_BOX, WRONG_LABEL = "tiny", "odd_box", "wrong_label"
# Of the set's median.
_SMALLEST_SIDE = 0.25


class Found(NamedTuple):
    issue: str
    rows: np.ndarray
    scores: np.ndarray
    # The rows of their twins; or the names of likelier classes.
    twins: np.ndarray | None = None
    classes: list[str] | None = None


def flaws(rows: AuditRows) -> Iterator[Found]:
    values, is_own = rows.numbers, rows.numbers["split_rank"] != AGAINST
    size = Size(values["source_width"], values["source_height"])  # type: ignore[arg-type]
    found = image_metrics.flaws(values["darkest"], values["lightest"], values["sharpness"], size)
    sides = np.minimum(*size)
    usual = np.median(sides[is_own])
    found[TINY] = sides < _SMALLEST_SIDE * usual, 1 - sides / usual
    found[ODD_BOX] = (
        values["odd_boxes"] > 0,
        values["odd_boxes"] / np.maximum(values["odd_boxes"], values["objects"]).clip(1),
    )
    for issue, (applies, scores) in found.items():
        yield Found(issue, its := np.flatnonzero(applies & is_own), scores[its])


def copies(rows: AuditRows) -> Iterator[Found]:
    """In each group one picture is kept, and is the twin of all others."""
    values = rows.numbers
    has_content = ~np.isnan(values["lightest"]) & ~image_metrics.is_blank(
        values["darkest"], values["lightest"]
    )
    groups, order = (
        near.find_groups(rows.perceptual_hashes, has_content),
        np.argsort(rows.files, kind="stable"),
    )
    pairs = np.stack([order[:-1], order[1:]])
    near.join(
        groups,
        pairs[:, (rows.files[pairs[0]] == rows.files[pairs[1]]) & (rows.files[pairs[0]] != 0)],
    )
    members = np.flatnonzero(np.bincount(groups)[groups] > 1)
    names = compute.rank(rows.names["id"].take(members), tiebreaker="first").to_numpy()
    counts = compute.list_value_length(rows.names["labels"].take(members)).to_numpy()
    pixels = image_metrics.useful_pixels(
        *(values[name][members] for name in ("source_width", "source_height", "sharpness"))
    )
    is_added = np.zeros(len(members), bool)
    best_first = keeping_order(values["split_rank"][members], is_added, counts, pixels, names)
    members = members[np.lexsort((*best_first[::-1], groups[members]))]
    _, firsts, places = np.unique(groups[members], return_index=True, return_inverse=True)
    twins = members[firsts[places]]
    is_extra = (members != twins) & (values["split_rank"][members] != AGAINST)
    members, twins = members[is_extra], twins[is_extra]
    own, other = values["split_rank"][members], values["split_rank"][twins]
    is_leak = (other == AGAINST) | ((own == TRAINING) & (other != TRAINING))
    is_same = (rows.files[members] == rows.files[twins]) & (rows.files[members] != 0)
    scores = 1 - rows.perceptual_hashes.distances(members, twins) / near.BITS
    labels = zip(rows.values("labels", members), rows.values("labels", twins), strict=True)
    differ = np.array([bool(a and b) and set(a) != set(b) for a, b in labels], bool) & (
        other != AGAINST
    )
    kinds = {
        LEAK: is_leak,
        DUPLICATE: is_same & ~is_leak,
        NEAR_DUPLICATE: ~is_same & ~is_leak,
        WRONG_LABEL: differ,
    }
    for issue, applies in kinds.items():
        yield Found(issue, members[applies], scores[applies], twins[applies])
