"""Reads the class names that a user gives, in a flag or in a file."""

from beam_pipeline.config.views import SelectionOptions, SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sources.formats.parsing.text import TextFile


def given_class_names(options: SourceOptions | SelectionOptions) -> tuple[str, ...]:
    """Returns the names of --class_names, and reads them if the flag gives a file's path."""
    names = options.class_names
    if isinstance(names, str):
        return read_names(TextFile(names, options.encoding))
    return names


def read_names(file: TextFile) -> tuple[str, ...]:
    """Returns the name on each line that is not blank, and raises DataError at a repeated name."""
    # A dict keeps the order, which a set would not.
    names: dict[str, None] = {}
    for number, name in enumerate(map(str.strip, file.lines()), start=1):
        if name in names:
            raise DataError(
                f"{file.path}, line {number}: {name!r} is listed twice.\nRemove one of the lines."
            )
        if name:
            names[name] = None
    return tuple(names)
