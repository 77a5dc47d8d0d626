"""Class names that a user gives, in a flag or in a file."""

from beam_pipeline.errors import DataError
from beam_pipeline.sources.parsing import text


def given_class_names(names: tuple[str, ...] | str) -> tuple[str, ...]:
    return read_names(names) if isinstance(names, str) else names


def read_names(path: str) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for number, name in enumerate(map(str.strip, text.lines(path)), start=1):
        if name in names:
            raise DataError(f"{path}, line {number}: {name!r} stands twice.\nRemove one.")
        if name:
            names[name] = None
    return tuple(names)
