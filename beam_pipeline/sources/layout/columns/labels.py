"""Recognises label columns whose values are not classes: multi-hot lists, and measurements."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from beam_pipeline import stops
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout.columns import plain

# The ways to write yes and no in a multi-hot list. CelebA writes -1 for a class that is absent.
_BITS = {"1": True, "true": True, "0": False, "-1": False, "false": False}
# Fewer different fractions than this are always taken for classes.
_FEWEST_MEASUREMENTS = 3
# More different fractions than this are always taken for measurements.
_MOST_FRACTIONAL_CLASSES = 20


def given_separator(options: SourceOptions) -> str:
    """Returns the character that --label_separator stands for, or an empty string."""
    given = options.label_separator or ""
    return {"none": "", "space": " ", "comma": ","}.get(given, given)


def check_separator(
    column: str, cells: list[str], options: SourceOptions, error: Callable[[str, str], Exception]
) -> None:
    """Raises an error if a cell may hold several labels and --label_separator is not given.

    `cells` are the column's first values. `error` builds the exception from a cause and a fix.
    """
    if options.label_separator:
        return
    texts = [cell for cell in cells if not cell.startswith("[")]
    is_plural = plain(column).endswith(("labels", "tags", "classes", "ies"))
    separators = "[ ,;|]" if is_plural else "[|]"
    example = next((text for text in texts if re.search(separators, text)), None)
    if example and not multi_hot_width(label_values(cell, "") for cell in cells):
        raise error(
            f"{fields.show(example)} in {column} may be one label or several",
            "Set --label_separator to the character between labels, to space, or to none.",
        )


def label_values(cell: Any, separator: str) -> list[Any]:
    """Returns the labels in a cell, which may be a list or the text of one."""
    if isinstance(cell, str) and re.fullmatch(r"\[.*\]", cell, re.DOTALL):
        cell = [item.strip(" '\"") for item in cell[1:-1].split(",")]
    elif isinstance(cell, str) and separator:
        cell = cell.split(separator)
    values = cell if isinstance(cell, list) else [cell]
    return [value for value in values if value not in (None, "")]


def _as_bits(values: list[Any]) -> list[bool] | None:
    """Returns a list of 0 and 1 as booleans, and None for any other list.

    The list may be written in one text, as pandas and numpy print it.
    """
    if len(values) == 1 and isinstance(values[0], str | bytes):
        text = values[0]
        if isinstance(text, bytes):
            text = text.decode(errors="replace")
        values = re.findall(r"[^\s,;|\[\]]+", text)
        # `1,0` is one number with a decimal comma.
        if len(values) < 3 and not text.startswith("["):
            return None
    words = [re.sub(r"\.0*$", "", str(value).strip().lower()) for value in values]
    if not all(word in _BITS for word in words):
        return None
    return [_BITS[word] for word in words]


def multi_hot_width(rows: Iterable[list[Any]], are_class_numbers: bool = False) -> int:
    """Returns the number of classes if each row has a 0 or a 1 for every class, and else 0.

    `[0, 1]` may also be a list of the classes 0 and 1. If no row repeats a value, it is read that
    way where the file declares that the values `are_class_numbers`, or where there is only one row.
    """
    lists = []
    for values in filter(None, rows):
        bits = _as_bits(values)
        if bits is None:
            return 0
        if bits:
            lists.append(bits)
    widths = {len(bits) for bits in lists}
    if len(widths) != 1 or widths == {1}:
        return 0
    has_repeats = any(len(set(bits)) < len(bits) for bits in lists)
    if has_repeats or (len(lists) > 1 and not are_class_numbers):
        return widths.pop()
    return 0


def hot_classes(values: list[Any], width: int, column: str) -> list[int]:
    """Returns the positions that a multi-hot list sets, or raises ParseError if it is not one."""
    bits = _as_bits(values)
    if bits is None or len(bits) not in (0, width):
        raise fields.ParseError(
            f"{column} is {fields.show(values)}, but the first rows have a 0 or a 1 for each of "
            f"{width} classes",
            "Write every row that way, or list the names of the classes in every row.",
        )
    return [number for number, is_set in enumerate(bits) if is_set]


class MeasurementCheck:
    """A check that stops the run if a file's labels are measurements, such as ages.

    Each measurement would otherwise become a class. Whole numbers are always classes. So are a few
    fractions that repeat, such as grades.
    """

    def __init__(self, path: str, column: str | None, options: SourceOptions) -> None:
        self._path = path
        self._column = column
        self._options = options
        self._is_accepted = "fractional_classes" in options.accept
        self._fractions: set[str] = set()
        self._count = 0

    def add(self, labels: Iterable[str]) -> None:
        """Counts the fractions among one row's labels, and stops once too many are different."""
        if self._is_accepted:
            return
        for label in filter(is_fraction, labels):
            self._fractions.add(label)
            self._count += 1
        if len(self._fractions) > _MOST_FRACTIONAL_CLASSES:
            raise self._stop()

    def finish(self) -> None:
        """Stops if the file's few fractions hardly repeat. It is called after the last row."""
        distinct = len(self._fractions)
        if distinct >= _FEWEST_MEASUREMENTS and 2 * distinct > self._count:
            raise self._stop()

    def _stop(self) -> stops.StopError:
        """Returns the stop that says that the labels look like measurements, and what to do."""
        ways = [stops.accepting("fractional_classes", "To make each number a class")]
        if self._column:
            flags = {"target_column": self._column}
            if self._options.label_column:
                # This also overrides a config file or a base, which removing the flag would not.
                flags["label_column"] = "none"
            ways.insert(0, stops.Way("To store them as the target for regression", flags))
        examples = ", ".join(sorted(self._fractions)[:3])
        return stops.stop(
            f"{self._path}: the labels in {self._column or 'it'} look like measurements, not "
            f"classes. {self._count:,} of them have {len(self._fractions)} different values, "
            f"such as {examples}.",
            *ways,
        )


def is_fraction(label: str) -> bool:
    """Tells whether a text is a number that is not whole."""
    return fields.is_number(label) and not float(label.replace(",", ".")).is_integer()
