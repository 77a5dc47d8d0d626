"""What `stats.json` has to say about identical files in two splits or classes."""

from collections.abc import Iterator

from beam_pipeline.dataset.stats import Stats

_MOST_DUPLICATES = 3


def duplicate_warnings(stats: Stats) -> Iterator[str]:
    found = stats.duplicates
    advice = "One copy was kept." if stats.drops.get("duplicate") else "See --duplicates drop."
    kinds = [
        (found.cross_split, "in more than one split", [g for g in found.examples if g.cross_split]),
        (
            found.label_conflicts,
            "under different labels",
            [g for g in found.examples if g.label_conflict],
        ),
    ]
    for count, kind, groups in kinds:
        if count:
            lines = (
                " = ".join(f"{copy.id} ({copy.split})" for copy in group.copies)
                for group in groups[:_MOST_DUPLICATES]
            )
            heading = f"the input has {count:,} image{'s' * (count != 1)} {kind}. {advice}"
            yield "\n  ".join([heading, *lines])
