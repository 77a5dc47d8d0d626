"""The classes' numbers, and how evenly they are filled."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.sample.split_names import TEST, VALIDATION
from beam_pipeline.tools.text import counted, shortened

# The largest class over the smallest.
_STRONG_IMBALANCE = 5


def class_labels(stats: Stats) -> Sequence[int]:
    """The number that records hold for each class."""
    return stats.object_ids or range(stats.label_offset, stats.label_offset + len(stats.classes))


def class_columns(splits: Mapping[str, Split]) -> dict[str, dict[str, int]]:
    """The counts of images, and then of objects, of each split that has any."""
    columns = {name: split.class_counts for name, split in splits.items()}
    columns |= {f"{name} objects": split.object_counts for name, split in splits.items()}
    return {heading: counts for heading, counts in columns.items() if counts}


def balance_warnings(splits: Mapping[str, Split]) -> Iterator[str]:
    yield from _missing_objects(splits)
    yield from _imbalance(splits)


def _missing_objects(splits: Mapping[str, Split]) -> Iterator[str]:
    """A class that is declared and never used is missing from no split in particular."""
    used = sum((Counter(split.object_counts) for split in splits.values()), Counter[str]())
    for name, split in splits.items():
        missing = [each for each, count in split.object_counts.items() if used[each] and not count]
        if missing:
            more = f" and {len(missing) - 5:,} more" if missing[5:] else ""
            yield f"{name} has no object of class {', '.join(map(shortened, missing[:5]))}{more}."


def _imbalance(splits: Mapping[str, Split]) -> Iterator[str]:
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
        if ranked := (+counts).most_common():
            (largest, most), (smallest, fewest) = ranked[0], ranked[-1]
            if most >= _STRONG_IMBALANCE * fewest:
                yield (
                    f"Strong class imbalance in training: {shortened(largest)} has "
                    f"{counted(most, noun)}, and {shortened(smallest)} only {fewest:,}. {fix}"
                )
