"""Which splits a command reads. This module imports no heavy library, so it can be asked first."""

import re
from collections import Counter

from beam_pipeline import storage
from beam_pipeline.dataset import published
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.errors import DataError, StorageError, UsageError
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION, fold_name


def early_stats(data: str) -> Stats | None:
    """None where only TensorFlow may know the scheme, or have the credentials."""
    if "://" in data and not storage.is_address(data):
        return None
    try:
        return published.read_stats(data)
    except StorageError:
        if storage.is_address(data):
            return None
        raise


def folds_of(stats: Stats) -> list[int]:
    return sorted(int(name[4:]) for name in stats.splits if re.fullmatch(r"fold\d+", name))


def for_training(data: str, stats: Stats, fold: int | str | None) -> tuple[list[str], str | None]:
    """The splits to learn from, and the one that is held out."""
    folds = list(map(fold_name, folds_of(stats)))
    training = [name for name in stats.splits if name == TRAIN or name in folds]
    held_out = VALIDATION if VALIDATION in stats.splits else None
    if fold is not None:
        held_out = fold_name(fold if isinstance(fold, int) else 0)
        if held_out not in folds:
            fix = f"Its folds are {', '.join(folds)}." if folds else "Convert it with --folds K."
            raise UsageError(f"{data} has no {held_out}.\n{fix}")
        training.remove(held_out)
    if not training:
        raise DataError(
            f"{data} has no images to train on, only {', '.join(stats.splits)}.\n"
            "Convert a set that has a train split."
        )
    return training, held_out


def for_answers(data: str, stats: Stats, split: str | None) -> str:
    name = split or (
        TEST if VALIDATION not in stats.splits and TEST in stats.splits else VALIDATION
    )
    if not covered_by(stats, name):
        choices = list(stats.splits)
        if folds_of(stats) and TRAIN not in choices:
            choices.append(f"{TRAIN} (all folds)")
        raise DataError(f"{data} has no split {name!r}.\nGive --split one of {', '.join(choices)}.")
    return name


def covered_by(stats: Stats, split: str) -> list[str]:
    """Returns the stored splits that a name stands for. Where folds replaced `train`, it is all."""
    if split in stats.splits:
        return [split]
    if split == TRAIN:
        return [fold_name(number) for number in folds_of(stats)]
    return []


def totals(stats: Stats, split: str) -> Split:
    """Returns the counts of images, labels and boxes in all that a name stands for."""
    covered = [stats.splits[name] for name in covered_by(stats, split)]
    return Split(
        count=sum(each.count for each in covered),
        unlabelled=sum(each.unlabelled for each in covered),
        class_counts=sum((Counter(each.class_counts) for each in covered), Counter()),
        object_counts=sum((Counter(each.object_counts) for each in covered), Counter()),
    )


def is_annotated(split: Split) -> bool:
    """Whether any image of a split has a label or a box."""
    return split.unlabelled < split.count or split.objects > 0
