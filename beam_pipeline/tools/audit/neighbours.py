"""Finds likely wrong labels, by letting each image's nearest neighbours in a feature set vote."""

import numpy as np

from beam_pipeline.dataset import example, keys, published
from beam_pipeline.errors import DataError
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.tools.audit.checks import WRONG_LABEL, FlaggedRows
from beam_pipeline.tools.audit.rows import AuditRows

_MOST_NEIGHBOURS = 15
# In a larger data set only a sample of the images votes, so that the work grows linearly.
_MOST_VOTERS = 50_000
_IMAGES_AT_ONCE = 512
# An image is listed if another class gets at least about as many votes as its own class.
_LOWEST_LISTED_SCORE = 0.45
# A neighbour's vote weighs as much as its similarity, but never less than this.
_LOWEST_VOTE_WEIGHT = 1e-3


def find_wrong_labels(rows: AuditRows, folder: str) -> FlaggedRows:
    """Returns the images whose neighbours in the feature set at `folder` suggest another class.

    Only images with exactly one label take part. A `DataError` is raised if the feature set does
    not cover at least two of their classes.
    """
    audited = np.flatnonzero(rows.is_audited)
    images = zip(rows.values("id", audited), audited, rows.values("labels", audited), strict=True)
    row_by_id = {}
    class_by_id = {}
    for image_id, row, class_names in images:
        if len(class_names) == 1:
            row_by_id[image_id] = row
            class_by_id[image_id] = class_names[0]
    ids, vectors = _read_vectors(folder, set(row_by_id))
    classes, labels = np.unique([class_by_id[image_id] for image_id in ids], return_inverse=True)
    if len(classes) < 2:
        raise DataError(
            f"The features in {folder} cover fewer than two classes of this data set.\n"
            "Make them with `shardwright features`, from a data set with one label per image."
        )
    scores, likelier_labels = _disagreement(vectors, labels)
    listed = np.flatnonzero(scores >= _LOWEST_LISTED_SCORE)
    return FlaggedRows(
        issue=WRONG_LABEL,
        rows=np.array([row_by_id[ids[index]] for index in listed], np.int64),
        scores=scores[listed],
        likelier_classes=classes[likelier_labels[listed]].tolist(),
    )


def _read_vectors(folder: str, wanted_ids: set[str]) -> tuple[list[str], np.ndarray]:
    """Returns the wanted ids that a feature set has, and each one's mean feature vector."""
    stats = published.read_stats(folder)
    feature_map = stats.feature_map
    if not feature_map:
        raise DataError(f"{folder} holds no features.\nMake them with `shardwright features`.")
    stored = StoredSet(folder, list(stats.splits), None)
    channels = feature_map.shape[-1]
    ids: list[str] = []
    vectors = np.zeros((min(len(wanted_ids), stored.count), channels), np.float32)
    for byte_range in stored.ranges(np.arange(stored.count)):
        for payload in stored.payloads(byte_range, stored.read(byte_range)).values():
            record = example.parse_keys(payload, (keys.FILENAME, keys.FEATURES))
            image_id = record[keys.FILENAME][0].decode()
            if image_id in wanted_ids:
                values = np.frombuffer(record[keys.FEATURES][0], feature_map.dtype)
                vectors[len(ids)] = values.reshape(-1, channels).mean(axis=0, dtype=np.float32)
                ids.append(image_id)
    return ids, np.nan_to_num(vectors[: len(ids)], copy=False)


def _disagreement(vectors: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each image's disagreement score, and the other label that got the most votes.

    The score is 0 if all neighbours have the image's label, and 1 if all have one other label.
    `vectors` is centred and normalized in place.
    """
    vectors -= vectors.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9
    voters = np.random.default_rng(0).permutation(len(labels))[:_MOST_VOTERS]
    voter_vectors = vectors[voters].T
    # If classes are small, fewer neighbours vote, or most of them would be from other classes.
    median_class_size = int(np.median(np.bincount(labels[voters])))
    neighbour_count = max(1, min(_MOST_NEIGHBOURS, median_class_size // 2, len(voters) - 1))

    scores = np.zeros(len(labels))
    likelier_labels = np.zeros(len(labels), np.int64)
    for start in range(0, len(labels), _IMAGES_AT_ONCE):
        batch = np.arange(start, min(len(labels), start + _IMAGES_AT_ONCE))
        batch_rows = np.arange(len(batch))
        similarities = vectors[batch] @ voter_vectors
        # An image does not vote for itself.
        similarities[batch[:, None] == voters] = -np.inf
        nearest = np.argpartition(similarities, -neighbour_count)[:, -neighbour_count:]
        weights = np.take_along_axis(similarities, nearest, 1).clip(_LOWEST_VOTE_WEIGHT)
        shares = weights / weights.sum(1)[:, None]
        votes = np.zeros((len(batch), labels.max() + 1))
        np.add.at(votes, (batch_rows[:, None], labels[voters[nearest]]), shares)

        agreeing_votes = votes[batch_rows, labels[batch]]
        # From here on, only the other labels compete.
        votes[batch_rows, labels[batch]] = -1
        scores[batch] = (1 + votes.max(axis=1) - agreeing_votes) / 2
        likelier_labels[batch] = votes.argmax(axis=1)
    return scores, likelier_labels
