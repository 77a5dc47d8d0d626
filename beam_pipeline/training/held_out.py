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

# In place of one fold's number: all of the models trained on an image, or none of them did.
_SEEN_BY_ALL, _SEEN_BY_NONE = -2, -1


class Group(NamedTuple):
    """Images of one split that get their answers from the same model."""

    split: str
    image_count: int
    # None stands for the whole split.
    ids: frozenset[str] | None
    model_dir: str
    # Whether that model trained on them.
    is_seen: bool


def manifest_column(data: str, stats: Stats, split: str, name: str) -> list[Any]:
    """Returns one value for each record of a split. The data set must have a manifest."""
    paths = [storage.join(data, n) for n in stats.manifest if layout.is_manifest_of(n, split)]
    return index.manifest_column(paths, files.files_for(data), name)


def _hashes(data: str, stats: Stats, names: list[str]) -> np.ndarray | None:
    """Returns 64 bits of the SHA-256 of each record's source file, if the manifest has them."""
    if not stats.manifest:
        return None
    texts = [text for name in names for text in manifest_column(data, stats, name, "sha256")]
    if not all(texts):
        return None
    return np.array([int(text[:16], 16) for text in texts], np.uint64)


def training_hashes(data: str, stats: Stats, train_splits: list[str]) -> bytes | None:
    """Returns the file that lists a run's training images, if the data set has their hashes.

    A file with a copy in another split is not listed, so that `evaluate` agrees with the scores
    of the training run. Such leaks are for `convert --duplicates` to remove.
    """
    training = _hashes(data, stats, train_splits)
    others = _hashes(data, stats, [name for name in stats.splits if name not in train_splits])
    if training is None or others is None:
        return None
    buffer = io.BytesIO()
    np.save(buffer, np.setdiff1d(training, others))
    return buffer.getvalue()


def fold_held_out(model_dir: str) -> str | None:
    """Returns the name of the fold that one model did not train on, if it had a `--fold`."""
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


def _seen_by_each(model_dirs: list[str], data: str, stats: Stats, split: str) -> np.ndarray:
    """Returns a row for each model, which says for each record whether it trained on it."""
    hashes = _hashes(data, stats, [split])
    could_be_training = split not in (VALIDATION, TEST) and splits.is_annotated(stats.splits[split])
    seen = np.zeros((len(model_dirs), stats.splits[split].count), bool)
    for place, model_dir in enumerate(model_dirs):
        path = storage.join(model_dir, model_folder.TRAINED_ON)
        if hashes is not None and storage.stat(path):
            seen[place] = np.isin(hashes, _read_hashes(path))
        else:
            seen[place] = could_be_training and split != fold_held_out(model_dir)
    return seen


def groups_of(
    model_dir: str, members: list[str], data: str, stats: Stats, split: str
) -> list[Group]:
    """Divides a split by the model that answers. `members` are the folds of `--fold all`.

    An image of a fold goes to the model that held it out. Any other goes to `model_dir` as a whole.
    """
    model_dirs = [storage.join(model_dir, name) for name in members] or [model_dir]
    seen = _seen_by_each(model_dirs, data, stats, split)
    choices = seen.argmin(axis=0)
    choices[~seen.any(axis=0)] = _SEEN_BY_NONE
    choices[seen.all(axis=0)] = _SEEN_BY_ALL
    if split in members:
        own = members.index(split)
        choices[~seen[own]] = own

    chosen = np.unique(choices).tolist()
    all_ids = None
    if len(chosen) > 1:
        all_ids = StoredSet(data, [split], None, files.files_for(data)).column("id")
    groups = []
    for choice in chosen:
        rows = np.flatnonzero(choices == choice)
        groups.append(
            Group(
                split=split,
                image_count=len(rows),
                ids=frozenset(all_ids[row] for row in rows) if all_ids else None,
                model_dir=model_dirs[choice] if choice >= 0 else model_dir,
                is_seen=choice == _SEEN_BY_ALL,
            )
        )
    return groups
