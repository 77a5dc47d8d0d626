"""What `plan`, `inspect` and `convert` print alike."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from beam_pipeline.dataset.stats import Split
from beam_pipeline.tools.balance import class_columns
from beam_pipeline.tools.text import printable

_FIRST_CLASSES = 20


def table(*headings: str, text_columns: int = 1) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, heading in enumerate(headings):
        justify = "left" if place < text_columns else "right"
        grid.add_column(Text(printable(heading)), justify=justify, overflow="fold")  # type: ignore[arg-type]
    return grid


def add_row(grid: Table, *cells: str | int) -> None:
    grid.add_row(*(Text(f"{c:,}" if isinstance(c, int) else printable(c)) for c in cells))


def class_table(
    classes: Sequence[str],
    labels: Iterable[int],
    splits: Mapping[str, Split],
    most: int = _FIRST_CLASSES,
) -> Table:
    """Of more than `most` classes, only the first few."""
    columns = class_columns(splits)
    grid = table("Label", "Class", *columns, text_columns=2)
    shown = classes if len(classes) <= most else classes[:_FIRST_CLASSES]
    for label, name in zip(labels, shown, strict=False):
        add_row(grid, str(label), name, *(counts.get(name, 0) for counts in columns.values()))
    if rest := len(classes) - len(shown):
        add_row(grid, "", f"and {rest:,} more")
    return grid


def annotation_table(splits: Mapping[str, Split]) -> list[RenderableType]:
    """With a blank line below it. Nothing, for a set of images and labels alone."""
    kinds = ("objects", "masks", "class_masks", "captions")
    if not (held := [k for k in kinds if any(getattr(split, k) for split in splits.values())]):
        return []
    grid = table("Split", "Images", *(kind.replace("_", " ").capitalize() for kind in held))
    for name, split in splits.items():
        add_row(grid, name, split.count, *(getattr(split, kind) for kind in held))
    return [grid, ""]


def warning(text: str) -> Text:
    return Text.assemble(("Warning: ", "yellow"), printable(text))
