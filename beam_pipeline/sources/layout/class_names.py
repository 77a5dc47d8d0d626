"""Class names that a user gives, in a flag or in a file."""

from beam_pipeline.config.views import SelectionOptions, SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sources.formats.parsing.text import TextFile


def given_class_names(options: SourceOptions | SelectionOptions) -> tuple[str, ...]:
    names = options.class_names
    return read_names(TextFile(names, options.encoding)) if isinstance(names, str) else names


def read_names(file: TextFile) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for number, name in enumerate(map(str.strip, file.lines()), start=1):
        if name in names:
            raise DataError(f"{file.path}, line {number}: {name!r} stands twice.\nRemove one.")
        if name:
            names[name] = None
    return tuple(names)
