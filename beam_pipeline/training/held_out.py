"""Keeps track of the images that a model trained on, so that it is scored only on others.

Training leaves a hash of each training image in the model's folder. An image is then recognised in
any data set, whatever its id, split or size there. Where the model or the data set has no hashes,
the name of the split decides.
"""

import io
import json
import logging
from typing import NamedTuple

import numpy as np

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.reading.source import RecordSource, as_array
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample.split_names import TEST, VALIDATION, fold_name
from beam_pipeline.training import model_folder, splits

_log = logging.getLogger(__name__)

# These stand in for the index of the model that held an image out, where all of the models trained
# on the image, or none of them did.
_SEEN_BY_ALL = -2
_SEEN_BY_NONE = -1
_MAX_DOWNLOAD_FOR_VERSION = 2 * 10**9


class ImageGroup(NamedTuple):
    """Images of one split that get their predictions from the same model."""

    split: str
    # The numbers of the images' records in that split.
    numbers: np.ndarray
    model_dir: str
    # Whether the model in `model_dir` trained on these images.
    is_seen: bool


def data_version(stored: StoredSet) -> str | None:
    """Returns the version of the records, or None if deriving it would take a large download."""
    stats = stored.stats
    if stats.version:
        return stats.version
    is_large = sum(shard.bytes for shard in stats.shards) > _MAX_DOWNLOAD_FOR_VERSION
    if stored.files is not storage or (storage.is_address(stored.folder) and is_large):
        _log.info("%s stores no version. `shardwright update --output` adds one.", stored.folder)
        return None
    _log.info("%s stores no version, so it is read once to derive that.", stored.folder)
    return stored.version


def _source_hashes(view: RecordSource) -> np.ndarray | None:
    """Returns 64 bits of the SHA-256 of each record's source file, if the data set has them."""
    # Without a manifest, the hashes cost a scan of the shards. A view has made that scan already.
    if not (view.sets[0].stats.manifest or view.is_view):
        return None
    digests = view.table(["sha256"])["sha256"].to_pylist()
    if not all(digests):
        return None
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def training_hashes(view: RecordSource) -> bytes | None:
    """Returns the content of `trained_on.npy`, or None if the data set has no hashes."""
    hashes = _source_hashes(view)
    if hashes is None:
        return None
    buffer = io.BytesIO()
    np.save(buffer, np.unique(hashes))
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


def _could_be_training(model_dir: str, view: RecordSource) -> bool:
    """Returns whether the name of a view's one split suggests that a model trained on it."""
    [split] = view.splits
    trained = model_folder.read_card(model_dir).data
    if trained and split in splits.without_slices(trained.splits):
        return True
    is_held_out = split in (VALIDATION, TEST, fold_held_out(model_dir))
    return not is_held_out and splits.is_annotated(view.sets[0].stats, split)


def _seen_by_each_model(model_dirs: list[str], view: RecordSource) -> np.ndarray:
    """Returns a matrix, by model and record, of whether the model trained on the record."""
    hashes = _source_hashes(view)
    seen = np.zeros((len(model_dirs), view.count), bool)
    for row, model_dir in enumerate(model_dirs):
        path = storage.join(model_dir, model_folder.TRAINED_ON)
        if hashes is not None and storage.stat(path):
            seen[row] = np.isin(hashes, _read_hashes(path))
        else:
            seen[row] = _could_be_training(model_dir, view)
    return seen


def group_by_model(model_dir: str, members: list[str], view: RecordSource) -> list[ImageGroup]:
    """Returns the images of a view of one split in groups, by the model that should predict.

    `members` names the folds' models of a `--fold all` run, and is empty for a single model. An
    image of a fold goes to the model that held it out. Any other image goes to `model_dir` as a
    whole.
    """
    [split] = view.splits
    model_dirs = [storage.join(model_dir, name) for name in members] or [model_dir]
    seen = _seen_by_each_model(model_dirs, view)
    # For each record, the index of the first model that did not train on it.
    choices = seen.argmin(axis=0)
    choices[~seen.any(axis=0)] = _SEEN_BY_NONE
    choices[seen.all(axis=0)] = _SEEN_BY_ALL
    if split in members:
        # A fold's own model is preferred, wherever it did not train on the image.
        fold_index = members.index(split)
        choices[~seen[fold_index]] = fold_index

    groups = []
    for choice in np.unique(choices).tolist():
        groups.append(
            ImageGroup(
                split=split,
                numbers=as_array(view.numbers)[choices == choice],
                model_dir=model_dirs[choice] if choice >= 0 else model_dir,
                is_seen=choice == _SEEN_BY_ALL,
            )
        )
    return groups
