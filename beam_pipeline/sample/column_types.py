"""Kept table columns. A column has the narrowest type that holds all of its values."""

import re

# In order of width.
_TYPES = ("missing", "int", "float", "text")
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none"}

# A leading zero marks a code, such as a postcode, and so do more digits than an int64 has.
_INT = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"-?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def type_of(value: str) -> str:
    if value.lower() in _MISSING:
        return "missing"
    return "int" if _INT.fullmatch(value) else "float" if _FLOAT.fullmatch(value) else "text"


def wider(first: str, second: str) -> str:
    return max(first, second, key=_TYPES.index)


def typed(value: str, type_name: str) -> int | float | str | None:
    """`NA` is no value among numbers, and Namibia among words."""
    if type_name in ("text", "missing"):
        return value
    return None if value.lower() in _MISSING else int(value) if type_name == "int" else float(value)
