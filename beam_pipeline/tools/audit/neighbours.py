"""Finds likely wrong labels, by letting each image's nearest neighbours vote."""

from typing import NamedTuple, Self

import numpy as np
from pyarrow import compute

from beam_pipeline.curation import nearest
from beam_pipeline.curation.embeddings import Embeddings
from beam_pipeline.dataset import example, keys, manifest, published
from beam_pipeline.errors import DataError
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample import tables
from beam_pipeline.tools.audit.checks import WRONG_LABEL, FlaggedRows
from beam_pipeline.tools.audit.rows import AuditRows

_MOST_VOTES = 15
# Without the index, only a sample of a large feature set votes, so that the work grows linearly.
_MOST_VOTERS = 50_000
_IMAGES_AT_ONCE = 8192
# An image is listed if another class gets at least about as many votes as its own class.
_LOWEST_LISTED_SCORE = 0.45
# A neighbour's vote weighs as much as its similarity, but never less than this.
_LOWEST_VOTE_WEIGHT = 1e-3


class Classes(NamedTuple):
    """The class of each audited image that has exactly one label."""

    # An index in `names` for each row, or -1 for a row that takes no part.
    codes: np.ndarray
    names: list[str]

    @classmethod
    def of(cls, rows: AuditRows) -> Self:
        """Returns the classes of these rows."""
        labels = rows.names["labels"]
        takes_part = rows.is_audited & (manifest.list_lengths(labels) == 1)
        codes = np.full(len(labels), -1)
        codes[takes_part], names = tables.codes(compute.list_flatten(labels.filter(takes_part)))
        return cls(codes, names)


def find_wrong_labels(rows: AuditRows, folder: str) -> FlaggedRows:
    """Returns the images whose neighbours in the feature set at `folder` suggest another class.

    A `DataError` is raised if the feature set does not cover at least two classes.
    """
    classes = Classes.of(rows)
    labelled = np.flatnonzero(classes.codes >= 0)
    row_by_id = dict(zip(rows.values("id", labelled), labelled.tolist(), strict=True))
    vectors = _read_features(folder, row_by_id, len(classes.codes))
    voters = np.flatnonzero(vectors.is_known)
    if len(np.unique(classes.codes[voters])) < 2:
        raise DataError(
            f"The features in {folder} cover fewer than two classes of this data set.\n"
            "Make them with `shardwright features`, from a data set with one label per image."
        )
    if nearest.can_search(len(voters)):
        return vote(nearest.search(vectors, voters), classes)
    sample = np.random.default_rng(0).permutation(len(voters))[:_MOST_VOTERS]
    return vote(nearest.search_in_full(vectors, voters, sample), classes)


def _read_features(folder: str, row_by_id: dict[str, int], row_count: int) -> Embeddings:
    """Returns the mean feature vector of each of these images that a feature set has."""
    stats = published.read_stats(folder)
    feature_map = stats.feature_map
    if not feature_map:
        raise DataError(f"{folder} holds no features.\nMake them with `shardwright features`.")
    stored = StoredSet(folder, list(stats.splits), None)
    vectors = Embeddings(row_count, feature_map.shape[-1])
    for byte_range in stored.ranges(np.arange(stored.count)):
        rows = []
        maps = []
        for payload in stored.payloads(byte_range, stored.read(byte_range)).values():
            record = example.parse_keys(payload, (keys.FILENAME, keys.FEATURES))
            image_id = record[keys.FILENAME][0].decode()
            if image_id in row_by_id:
                rows.append(row_by_id[image_id])
                maps.append(np.frombuffer(record[keys.FEATURES][0], feature_map.dtype))
        if rows:
            vectors.put(np.array(rows), np.stack(maps))
    return vectors


def vote(found: nearest.Neighbours, classes: Classes) -> FlaggedRows:
    """Returns the images whose neighbours give another class about as many votes as their own.

    The score is 0 if all neighbours have the image's class, and 1 if all have one other class.
    """
    labels = classes.codes[found.rows]
    judged = np.flatnonzero(labels >= 0)
    _, class_sizes = np.unique(labels[judged], return_counts=True)
    if len(class_sizes) < 2:
        return FlaggedRows(WRONG_LABEL, rows=judged[:0], scores=np.zeros(0))
    # If classes are small, fewer neighbours vote, or most of them would be from other classes.
    vote_count = max(1, min(_MOST_VOTES, int(np.median(class_sizes)) // 2))

    scores = np.zeros(len(labels))
    likelier_labels = np.zeros(len(labels), np.int64)
    for start in range(0, len(judged), _IMAGES_AT_ONCE):
        batch = judged[start : start + _IMAGES_AT_ONCE]
        indices = found.indices[batch]
        choices = np.where(indices >= 0, labels[indices], -1)
        may_vote = (choices >= 0) & (np.cumsum(choices >= 0, axis=1) <= vote_count)
        weights = may_vote * found.cosines[batch].clip(_LOWEST_VOTE_WEIGHT)
        shares = weights / weights.sum(axis=1, keepdims=True).clip(_LOWEST_VOTE_WEIGHT)
        agrees = choices == labels[batch, None]
        # For each neighbour of another class: the share of all neighbours that are of its class.
        same_choice = choices[:, :, None] == choices[:, None]
        rivals = ~agrees * np.einsum("ijk,ik->ij", same_choice, shares)
        margins = rivals.max(axis=1) - (agrees * shares).sum(axis=1)
        scores[batch] = may_vote.any(axis=1) * (1 + margins) / 2
        likelier_labels[batch] = choices[np.arange(len(batch)), rivals.argmax(axis=1)]
    listed = np.flatnonzero(scores >= _LOWEST_LISTED_SCORE)
    return FlaggedRows(
        issue=WRONG_LABEL,
        rows=found.rows[listed],
        scores=scores[listed],
        likelier_classes=[classes.names[code] for code in likelier_labels[listed]],
    )
