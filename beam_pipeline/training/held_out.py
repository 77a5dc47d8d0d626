"""Keeps track of the images that a model trained on, so that it is scored only on others.

Training leaves a hash of each training image in the model's folder. An image is then recognised in
any data set, whatever its id, split or size there. Where the model or the data set has no hashes,
the name of the split decides.
"""

import io
import json
from typing import Any, NamedTuple

import numpy as np

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.reading import index
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample.split_names import TEST, VALIDATION, fold_name
from beam_pipeline.training import model_folder, splits
from beam_pipeline.training.data import files

# These stand in for the index of the model that held an image out, where all of the models trained
# on the image, or none of them did.
_SEEN_BY_ALL = -2
_SEEN_BY_NONE = -1


class ImageGroup(NamedTuple):
    """Images of one split that get their predictions from the same model."""

    split: str
    image_count: int
    # None stands for the whole split.
    ids: frozenset[str] | None
    model_dir: str
    # Whether the model in `model_dir` trained on these images.
    is_seen: bool


def manifest_column(data: str, stats: Stats, split: str, name: str) -> list[Any]:
    """Returns a manifest column's value for each record of a split.

    The data set must have a manifest.
    """
    paths = [
        storage.join(data, file) for file in stats.manifest if layout.is_manifest_of(file, split)
    ]
    return index.manifest_column(paths, files.files_for(data), name)


def _source_hashes(data: str, stats: Stats, split_names: list[str]) -> np.ndarray | None:
    """Returns 64 bits of the SHA-256 of each record's source file, if the manifest has them."""
    if not stats.manifest:
        return None
    digests = []
    for split in split_names:
        digests += manifest_column(data, stats, split, "sha256")
    if not all(digests):
        return None
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def training_hashes(data: str, stats: Stats, train_splits: list[str]) -> bytes | None:
    """Returns the content of `trained_on.npy`, or None if the data set has no hashes.

    The file lists the hashes of a run's training images. An image with a copy in another split is
    not listed, so that `evaluate` agrees with the scores of the training run. Such leaks are for
    `convert --duplicates` to remove.
    """
    training = _source_hashes(data, stats, train_splits)
    other_splits = [name for name in stats.splits if name not in train_splits]
    others = _source_hashes(data, stats, other_splits)
    if training is None or others is None:
        return None
    buffer = io.BytesIO()
    np.save(buffer, np.setdiff1d(training, others))
    return buffer.getvalue()


def fold_held_out(model_dir: str) -> str | None:
    """Returns the name of the fold that a model held out, or None if it had no `--fold`."""
    path = storage.join(model_dir, model_folder.METRICS)
    if not storage.stat(path):
        return None
    try:
        fold = json.loads(storage.read(path)).get("options", {}).get("fold")
    except ValueError:
        raise DataError(f"{path} is damaged.\nRun the same train command again.") from None
    return None if fold is None else fold_name(fold)


def _read_hashes(path: str) -> np.ndarray:
    try:
        return np.load(io.BytesIO(storage.read(path)))
    except (ValueError, EOFError):
        raise DataError(f"{path} is damaged.\nRun the same train command again.") from None


def _seen_by_each_model(model_dirs: list[str], data: str, stats: Stats, split: str) -> np.ndarray:
    """Returns a matrix, by model and record, of whether the model trained on the record."""
    hashes = _source_hashes(data, stats, [split])
    could_be_training = split not in (VALIDATION, TEST) and splits.is_annotated(stats.splits[split])
    seen = np.zeros((len(model_dirs), stats.splits[split].count), bool)
    for row, model_dir in enumerate(model_dirs):
        path = storage.join(model_dir, model_folder.TRAINED_ON)
        if hashes is not None and storage.stat(path):
            seen[row] = np.isin(hashes, _read_hashes(path))
        else:
            seen[row] = could_be_training and split != fold_held_out(model_dir)
    return seen


def group_by_model(
    model_dir: str, members: list[str], data: str, stats: Stats, split: str
) -> list[ImageGroup]:
    """Returns the images of a split in groups, by the model that should predict for them.

    `members` names the folds' models of a `--fold all` run, and is empty for a single model. An
    image of a fold goes to the model that held it out. Any other image goes to `model_dir` as a
    whole.
    """
    model_dirs = [storage.join(model_dir, name) for name in members] or [model_dir]
    seen = _seen_by_each_model(model_dirs, data, stats, split)
    # For each record, the index of the first model that did not train on it.
    choices = seen.argmin(axis=0)
    choices[~seen.any(axis=0)] = _SEEN_BY_NONE
    choices[seen.all(axis=0)] = _SEEN_BY_ALL
    if split in members:
        # A fold's own model is preferred, wherever it did not train on the image.
        fold_index = members.index(split)
        choices[~seen[fold_index]] = fold_index

    distinct_choices = np.unique(choices).tolist()
    all_ids = None
    if len(distinct_choices) > 1:
        all_ids = StoredSet(data, [split], None, files.files_for(data)).column("id")
    groups = []
    for choice in distinct_choices:
        rows = np.flatnonzero(choices == choice)
        groups.append(
            ImageGroup(
                split=split,
                image_count=len(rows),
                ids=frozenset(all_ids[row] for row in rows) if all_ids else None,
                model_dir=model_dirs[choice] if choice >= 0 else model_dir,
                is_seen=choice == _SEEN_BY_ALL,
            )
        )
    return groups
