"""Words the warnings about identical files that are in several splits or have different labels."""

from collections.abc import Iterator

from beam_pipeline.dataset.stats import DuplicateGroup, Stats

_MAX_EXAMPLES = 3


def duplicate_warnings(stats: Stats) -> Iterator[str]:
    """Yields a warning for copies across splits, and one for copies with conflicting labels.

    Each warning is yielded only if there are such copies, and lists a few examples.
    """
    duplicates = stats.duplicates
    advice = "One copy was kept." if stats.drops.get("duplicate") else "See --duplicates drop."
    if duplicates.cross_split:
        examples = [group for group in duplicates.examples if group.cross_split]
        yield _warning(duplicates.cross_split, "in more than one split", advice, examples)
    if duplicates.label_conflicts:
        examples = [group for group in duplicates.examples if group.label_conflict]
        yield _warning(duplicates.label_conflicts, "under different labels", advice, examples)


def _warning(count: int, problem: str, advice: str, examples: list[DuplicateGroup]) -> str:
    """Returns a warning about `count` images, with a line for each of the first few examples."""
    noun = "image" if count == 1 else "images"
    lines = [f"the input has {count:,} {noun} {problem}. {advice}"]
    for group in examples[:_MAX_EXAMPLES]:
        lines.append(" = ".join(f"{copy.id} ({copy.split})" for copy in group.copies))
    return "\n  ".join(lines)
