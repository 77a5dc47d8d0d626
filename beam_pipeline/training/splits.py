"""Chooses the splits that a command reads.

This module imports no heavy library, so a command can report a wrong split before it loads one.
"""

import re
from collections import Counter

from beam_pipeline import storage
from beam_pipeline.dataset import published
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.errors import DataError, StorageError, UsageError
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION, fold_name


def read_stats_without_tensorflow(data: str) -> Stats | None:
    """Reads a data set's `stats.json` without TensorFlow, or returns None if that may need it.

    TensorFlow may have credentials for a bucket that `storage` does not.
    """
    try:
        return published.read_stats(data)
    except StorageError:
        if storage.is_address(data):
            return None
        raise


def fold_numbers(stats: Stats) -> list[int]:
    """Returns the numbers of the data set's folds, in ascending order."""
    names = [name for name in stats.splits if re.fullmatch(r"fold\d+", name)]
    return sorted(int(name.removeprefix("fold")) for name in names)


def for_training(data: str, stats: Stats, fold: int | str | None) -> tuple[list[str], str | None]:
    """Returns the splits to train on, and the split to validate on or None.

    With a `fold`, that fold is held out in place of `validation`; `--fold all` is checked as fold
    0. It raises an error if the fold does not exist, or if there is nothing to train on.
    """
    folds = list(map(fold_name, fold_numbers(stats)))
    training = [name for name in stats.splits if name == TRAIN or name in folds]
    held_out = VALIDATION if VALIDATION in stats.splits else None
    if fold is not None:
        held_out = fold_name(fold if isinstance(fold, int) else 0)
        if held_out not in folds:
            fix = "Convert it with --folds K."
            if folds:
                fix = f"Its folds are {', '.join(folds)}."
            raise UsageError(f"{data} has no {held_out}.\n{fix}")
        training.remove(held_out)
    if not training:
        raise DataError(
            f"{data} has no images to train on, only {', '.join(stats.splits)}.\n"
            "Convert a set that has a train split."
        )
    return training, held_out


def for_inference(data: str, stats: Stats, split: str | None) -> str:
    """Returns the split that `predict` or `evaluate` reads, or raises an error if it is missing.

    The default is `validation`, or `test` if the data set has only that of the two.
    """
    if split:
        name = split
    elif VALIDATION not in stats.splits and TEST in stats.splits:
        name = TEST
    else:
        name = VALIDATION
    if not stored_splits(stats, name):
        choices = list(stats.splits)
        if fold_numbers(stats) and TRAIN not in choices:
            choices.append(f"{TRAIN} (all folds)")
        raise DataError(f"{data} has no split {name!r}.\nGive --split one of {', '.join(choices)}.")
    return name


def stored_splits(stats: Stats, split: str) -> list[str]:
    """Returns the stored splits that a name stands for.

    If the data set has folds in place of `train`, then `train` stands for all the folds.
    """
    if split in stats.splits:
        return [split]
    if split == TRAIN:
        return [fold_name(number) for number in fold_numbers(stats)]
    return []


def totals(stats: Stats, split: str) -> Split:
    """Returns the counts of images, labels and boxes, summed over the splits that a name covers."""
    covered = [stats.splits[name] for name in stored_splits(stats, split)]
    return Split(
        count=sum(counts.count for counts in covered),
        unlabelled=sum(counts.unlabelled for counts in covered),
        class_counts=sum((Counter(counts.class_counts) for counts in covered), Counter()),
        object_counts=sum((Counter(counts.object_counts) for counts in covered), Counter()),
    )


def is_annotated(split: Split) -> bool:
    """Returns whether any image of a split has a label or a box."""
    return split.unlabelled < split.count or split.objects > 0
