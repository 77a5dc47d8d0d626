"""Formats numbers and user-supplied text for a terminal."""

from beam_pipeline.dataset.stats import Changes, Clusters

# With three significant digits, a number from here on would be rounded to 1,000.
_ROUNDS_TO_THOUSAND = 999.5
_MOST_NAMES_LISTED = 5


def printable(text: str) -> str:
    """Returns the text with every unprintable character escaped, except the newline.

    File and class names may hold escape codes, which a terminal would obey.
    """
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def byte_size(count: float) -> str:
    """Returns a number of bytes as text with three significant digits, such as "12.3 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < _ROUNDS_TO_THOUSAND:
            return f"{count:.3g} {unit}"
        count /= 1000
    if count < _ROUNDS_TO_THOUSAND:
        return f"{count:.3g} TB"
    return f"{count:,.0f} TB"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Returns a count with its noun, such as "1,200 images". The default plural adds an "s"."""
    if count == 1:
        return f"{count:,} {noun}"
    plural = plural or f"{noun}s"
    return f"{count:,} {plural}"


def by_reason(counts: dict[str, int]) -> str:
    """Returns named counts as text with the largest first, such as "3 damaged, 1 empty"."""
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{count:,} {reason}" for reason, count in ordered)


def shortened(text: str, max_length: int = 60) -> str:
    """Returns printable text on one line, with its middle cut out if it is too long.

    Both ends stay, because file names tend to differ at their ends.
    """
    text = printable(text).replace("\n", "\\n")
    if len(text) <= max_length:
        return text
    head_length = max_length // 2
    tail_length = max_length - head_length - 1
    return f"{text[:head_length]}…{text[-tail_length:]}"


def first_few(names: list[str]) -> str:
    """Returns the first five names and a count of the rest, such as "a, b, c, d, e and 2 more"."""
    text = ", ".join(names[:_MOST_NAMES_LISTED])
    if len(names) > _MOST_NAMES_LISTED:
        text += f" and {len(names) - _MOST_NAMES_LISTED:,} more"
    return text


def describe_changes(changes: Changes) -> str:
    """Returns a one-line summary of an update, such as "2 added, 9 unchanged; new class: owl"."""
    counts = changes.model_dump(exclude={"new_classes", "renamed"})
    text = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    if changes.renamed:
        text += f"; {changes.renamed:,} under a new id"
    if changes.new_classes:
        noun = "class" if len(changes.new_classes) == 1 else "classes"
        text += f"; new {noun}: {first_few(changes.new_classes)}"
    return text


def describe_clusters(clusters: Clusters) -> str:
    """Returns sentences that say how many clusters lie in one split each, and how many do not."""
    text = f"{counted(clusters.count, 'cluster')} of copies or groups"
    if clusters.count:
        text += f", with {clusters.images:,} images; the largest has {clusters.largest:,}"
    text += "."
    if clusters.divided:
        text += (
            f" The input or the base spreads {counted(clusters.divided, 'other cluster')} over "
            "several splits; `audit` lists the copies that leak."
        )
    return text
