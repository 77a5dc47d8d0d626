"""Infers the types of the table columns that `--keep_columns` copies into the records.

A column gets the narrowest type that can hold all of its values.
"""

import re
from collections.abc import Iterable

# The types, from the narrowest to the widest.
_TYPES = ("missing", "int", "float", "text")
# The lower-case spellings of a missing value.
MISSING = {"na", "n/a", "#n/a", "nan", "null", "none"}

# A value with a leading zero, or with more digits than an int64 safely holds, is not a number. It
# is a code such as a postcode, and stays text.
_INT = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"-?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_LARGEST_FLOAT32 = 3.4028234663852886e38


def type_of(value: str) -> str:
    """Returns the narrowest type for a cell's text: "missing", "int", "float" or "text"."""
    if value.lower() in MISSING:
        return "missing"
    if _INT.fullmatch(value):
        return "int"
    if _FLOAT.fullmatch(value):
        return "float"
    return "text"


def first_non_number(values: Iterable[str]) -> str | None:
    """Returns the first value that is neither missing nor a finite float32, or None.

    Unlike `type_of`, it takes a spelling such as 007 for a number.
    """
    for value in values:
        try:
            fits = abs(float(value)) <= _LARGEST_FLOAT32
        except ValueError:
            fits = False
        if not fits and value.lower() not in MISSING:
            return value
    return None


def wider(first: str, second: str) -> str:
    """Returns the wider of two types, which can hold the values of both."""
    return max(first, second, key=_TYPES.index)


def typed(value: str, type_name: str) -> int | float | str | None:
    """Returns a cell's text converted to its column's type, or None for a missing number.

    Only numeric columns have missing values. In a text column, "NA" may well mean Namibia.
    """
    if type_name in ("text", "missing"):
        return value
    if value.lower() in MISSING:
        return None
    return int(value) if type_name == "int" else float(value)
