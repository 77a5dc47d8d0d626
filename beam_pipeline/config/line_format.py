"""The syntax of --line_format, which names the fields of each line in a text file of boxes."""

from typing import Any


def parse_line_format(value: Any) -> str | None:
    """Returns a value of --line_format in its standard form, or None for no value."""
    return str(value) if value else None
