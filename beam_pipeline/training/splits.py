"""Chooses the splits that a command reads, and opens its view of them.

This module imports no heavy library, so a command can report a wrong split before it loads one.
"""

import re
from collections import Counter
from collections.abc import Sequence

from beam_pipeline import storage
from beam_pipeline.dataset import published
from beam_pipeline.dataset.slices import SplitSlice, parse_slice
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.errors import DataError, StorageError, UsageError
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION, fold_name
from beam_pipeline.training.data import files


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


def for_training(
    data: str, stats: Stats, fold: int | str | None, wanted: Sequence[str] = ()
) -> tuple[list[str], str | None]:
    """Returns the splits to train on, with any slices, and the split to validate on or None.

    `wanted` is the value of `--split`. With a `fold`, that fold is held out in place of
    `validation`; `--fold all` is checked as fold 0. It raises an error if a split or the fold does
    not exist, or if there is nothing to train on.
    """
    folds = list(map(fold_name, fold_numbers(stats)))
    training = [name for name in stats.splits if name == TRAIN or name in folds]
    if wanted:
        training = stored_splits(data, stats, wanted)
    held_out = None
    if fold is not None:
        held_out = fold_name(fold if isinstance(fold, int) else 0)
        if held_out not in folds:
            fix = "Convert it with --folds K."
            if folds:
                fix = f"Its folds are {', '.join(folds)}."
            raise UsageError(f"{data} has no {held_out}.\n{fix}")
        training = [name for name in training if parse_slice(name).split != held_out]
        if not training:
            raise UsageError(f"--fold holds out {held_out}.\nGive --split another split too.")
    elif VALIDATION in stats.splits and VALIDATION not in without_slices(training):
        held_out = VALIDATION
    if not training:
        raise DataError(
            f"{data} has no images to train on, only {', '.join(stats.splits)}.\n"
            "Convert a set that has a train split, or name one of those with --split."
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
    stored_splits(data, stats, [name])
    return name


def stored_splits(data: str, stats: Stats, names: Sequence[str]) -> list[str]:
    """Returns the stored splits that these names stand for, each with its name's slice.

    If the data set has folds in place of `train`, then `train` stands for all the folds. It raises
    an error for a name that stands for nothing.
    """
    folds = list(map(fold_name, fold_numbers(stats)))
    choices = list(stats.splits)
    if folds and TRAIN not in choices:
        choices.append(f"{TRAIN} (all folds)")
    parts: list[SplitSlice] = []
    for part in map(parse_slice, names):
        if part.split in stats.splits:
            parts.append(part)
        elif part.split == TRAIN and folds:
            if any(bound and not bound.endswith("%") for bound in (part.start, part.stop)):
                raise UsageError(
                    f"In {data}, {TRAIN} stands for all folds, so {part} would count in each.\n"
                    f"Give shares, as in {TRAIN}[:10%], or name a fold."
                )
            parts += [part._replace(split=fold) for fold in folds]
        else:
            raise DataError(
                f"{data} has no split {part.split!r}.\nGive --split one of {', '.join(choices)}."
            )
    return list(dict.fromkeys(map(str, parts)))


def without_slices(names: Sequence[str]) -> set[str]:
    """Returns the splits that these names take some or all of."""
    return {parse_slice(name).split for name in names}


def open_view(
    data: str, names: Sequence[str], where: str | None, size: Size | None = None
) -> RecordSource:
    """Returns the records of these stored splits that are in their slices and meet `where`."""
    return RecordSource(data, names, size, files.files_for, where)


def describe(names: Sequence[str], where: str | None) -> str:
    """Returns a view in words, such as "train[:10%] where score > 5"."""
    text = "+".join(names)
    return f"{text} where {where}" if where else text


def empty_view_error(data: str, names: Sequence[str], where: str | None) -> DataError:
    """Returns the error for a view that has no images."""
    return DataError(
        f"{data} has no image in {describe(names, where)}.\nWiden --where, or the slice of --split."
    )


def totals(view: RecordSource) -> Split:
    """Returns the counts of a view's images, labels and boxes."""
    if view.is_view:
        # These load pyarrow.
        from pyarrow import compute

        from beam_pipeline.dataset import manifest
        from beam_pipeline.sample import tables

        labels, object_labels = view.table(["labels", "object_labels"]).columns
        return Split(
            count=view.count,
            unlabelled=int((manifest.list_lengths(labels) == 0).sum()),
            class_counts=tables.counts(compute.list_flatten(labels)),
            object_counts=tables.counts(compute.list_flatten(object_labels)),
        )
    covered = [view.sets[0].stats.splits[name] for name in view.splits]
    return Split(
        count=view.count,
        unlabelled=sum(counts.unlabelled for counts in covered),
        class_counts=sum((Counter(counts.class_counts) for counts in covered), Counter()),
        object_counts=sum((Counter(counts.object_counts) for counts in covered), Counter()),
    )


def is_annotated(stats: Stats, split: str) -> bool:
    """Returns whether any image of a split has a label or a box, or may have a target."""
    counts = stats.splits[split]
    return counts.unlabelled < counts.count or counts.objects > 0 or bool(stats.target_column)
