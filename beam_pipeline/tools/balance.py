"""Gathers the labels and counts of the classes, and warns if the classes are unevenly filled."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.sample.split_names import TEST, VALIDATION
from beam_pipeline.tools.text import counted, first_few, shortened

# There is a warning if the largest class is at least this many times as large as the smallest.
_STRONG_IMBALANCE = 5


def class_labels(stats: Stats) -> Sequence[int]:
    """Returns the number that records store for each class, in the order of the classes."""
    return stats.object_ids or range(stats.label_offset, stats.label_offset + len(stats.classes))


def class_columns(splits: Mapping[str, Split]) -> dict[str, dict[str, int]]:
    """Returns the columns of a class table, each as a heading and a count for each class.

    Each split's image counts come first, and then each split's object counts. Empty columns are
    left out.
    """
    columns = {name: split.class_counts for name, split in splits.items()}
    columns |= {f"{name} objects": split.object_counts for name, split in splits.items()}
    return {heading: counts for heading, counts in columns.items() if counts}


def balance_warnings(splits: Mapping[str, Split]) -> Iterator[str]:
    """Yields warnings about splits that lack an object class, and about imbalance in training."""
    yield from _missing_object_warnings(splits)
    yield from _imbalance_warnings(splits)


def _missing_object_warnings(splits: Mapping[str, Split]) -> Iterator[str]:
    """Yields a warning for each split that has no object of a class that another split has."""
    totals: Counter[str] = Counter()
    for split in splits.values():
        totals.update(split.object_counts)
    for split_name, split in splits.items():
        # A class that is declared but never used is not missing from any split in particular.
        missing = [
            shortened(class_name)
            for class_name, count in split.object_counts.items()
            if totals[class_name] and not count
        ]
        if missing:
            yield f"{split_name} has no object of class {first_few(missing)}."


def _imbalance_warnings(splits: Mapping[str, Split]) -> Iterator[str]:
    """Yields a warning each for images and objects whose classes are strongly imbalanced.

    The validation and test splits are not counted.
    """
    images: Counter[str] = Counter()
    objects: Counter[str] = Counter()
    for name, split in splits.items():
        if name not in (VALIDATION, TEST):
            images.update(split.class_counts)
            objects.update(split.object_counts)
    kinds = [
        (images, "image", "Cap it with --max_per_class, or train with the class weights."),
        (objects, "object", "Expect low scores for the rare classes, or add images of them."),
    ]
    for counts, noun, fix in kinds:
        ranked = [(name, count) for name, count in counts.most_common() if count > 0]
        if not ranked:
            continue
        largest, most = ranked[0]
        smallest, fewest = ranked[-1]
        if most >= _STRONG_IMBALANCE * fewest:
            yield (
                f"Strong class imbalance in training: {shortened(largest)} has "
                f"{counted(most, noun)}, and {shortened(smallest)} only {fewest:,}. {fix}"
            )
