"""Builds the terminal tables and warnings that several commands print."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from beam_pipeline.dataset.stats import Split
from beam_pipeline.tools.balance import class_columns
from beam_pipeline.tools.text import printable

# A table of too many classes shows only this many.
_FIRST_CLASSES = 20
# The fields of a `Split` that count annotations.
_ANNOTATION_KINDS = ("objects", "masks", "class_masks", "captions")


def table(*headings: str, text_columns: int = 1) -> Table:
    """Returns an empty table. The first `text_columns` columns align left, and the rest right."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        justify: JustifyMethod = "left" if index < text_columns else "right"
        grid.add_column(Text(printable(heading)), justify=justify, overflow="fold")
    return grid


def add_row(grid: Table, *cells: str | int) -> None:
    """Adds a row to a table. Integers get thousands separators, and text is made printable."""
    texts = [f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in cells]
    grid.add_row(*map(Text, texts))


def class_table(
    classes: Sequence[str],
    labels: Iterable[int],
    splits: Mapping[str, Split],
    most_classes: int = _FIRST_CLASSES,
) -> Table:
    """Returns a table with each class's label and its counts in each split.

    If there are more than `most_classes` classes, only the first 20 get a row.
    """
    columns = class_columns(splits)
    grid = table("Label", "Class", *columns, text_columns=2)
    shown = classes if len(classes) <= most_classes else classes[:_FIRST_CLASSES]
    for label, name in zip(labels, shown, strict=False):
        add_row(grid, str(label), name, *(counts.get(name, 0) for counts in columns.values()))
    left_out = len(classes) - len(shown)
    if left_out:
        add_row(grid, "", f"and {left_out:,} more")
    return grid


def annotation_table(splits: Mapping[str, Split]) -> list[RenderableType]:
    """Returns a list of a table of each split's annotation counts and a blank line, or [].

    The list is empty if the data set has only images and labels.
    """
    kinds = []
    for kind in _ANNOTATION_KINDS:
        if any(getattr(split, kind) for split in splits.values()):
            kinds.append(kind)
    if not kinds:
        return []
    grid = table("Split", "Images", *(kind.replace("_", " ").capitalize() for kind in kinds))
    for name, split in splits.items():
        add_row(grid, name, split.count, *(getattr(split, kind) for kind in kinds))
    return [grid, ""]


def warning(text: str) -> Text:
    """Returns the text, made printable, after a yellow "Warning: "."""
    return Text.assemble(("Warning: ", "yellow"), printable(text))
