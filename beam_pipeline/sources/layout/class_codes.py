"""Finds the file of two columns that names a table's class codes, such as `/m/01yrx,Cat`."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.rows import AnnotationRow

_MOST_FILES = 10
_MOST_CLASSES = 100_000


def find_names(
    probe: InputProbe, candidates: list[str], rows: Iterable[AnnotationRow], plan: ReadPlan
) -> dict[str, str]:
    """Returns the name of each code, from those of the `candidates` that name most codes in `rows`.

    The result is empty if the classes are not codes, if --class_names lists the codes, or if the
    files disagree. The files that are used, or a warning, are noted in `plan`.
    """
    paths = [path for path in candidates[:_MOST_FILES] if _starts_with_codes(probe.head(path))]
    if not paths:
        return {}
    codes: set[str] = set()
    for row in rows:
        codes.update(row.labels, (box.label for box in row.objects))
    if not all(map(_is_code, codes)) or codes.intersection(given_class_names(probe.options)):
        return {}

    names: dict[str, str] = {}
    used: list[str] = []
    for path in paths:
        pairs = _read_pairs(probe.text(path))
        if 2 * len(codes & pairs.keys()) <= len(codes):
            continue
        if any(names[code] != pairs[code] for code in codes & names.keys() & pairs.keys()):
            plan.skip_file(path, f"it and {used[0]} name the classes differently, so codes stay")
            return {}
        names = pairs | names
        used.append(path)
    for path in used:
        plan.use(probe.text(path))
    # Two codes with one name are still two classes.
    counts = Counter(names.values())
    return {code: name if counts[name] == 1 else f"{name} ({code})" for code, name in names.items()}


def _is_code(label: str) -> bool:
    """Tells whether a label is like `/m/0bt9lr` or `n02084071`, and not a word or a number."""
    return " " not in label and bool(re.search("[0-9]|^/", label)) and not fields.is_number(label)


def _starts_with_codes(head: str) -> bool:
    """Tells whether one of the first two lines is a code and a name. The first may be a header."""
    for line in head.strip().split("\n")[:2]:
        cells = delimited.cells_of(line, delimited.separator_of(line))
        if len(cells) == 2 and _is_code(cells[0]) and not fields.is_number(cells[1]):
            return True
    return False


def _read_pairs(file: TextFile) -> dict[str, str]:
    """Returns the name of each code in a file, or {} if it is not a list of codes and names."""
    first_line = next(filter(str.strip, file.lines()))
    dialect = delimited.Dialect(delimited.separator_of(first_line), header=(), skipped=0)
    names: dict[str, str] = {}
    for line, cells in itertools.islice(delimited.rows(file, dialect), _MOST_CLASSES):
        # A name may hold commas without being in quotation marks.
        name = f"{dialect.separator} ".join(filter(None, cells[1:]))
        if not name or delimited.names_image(name):
            continue
        try:
            name = fields.class_name(name, "the name")
        except fields.ParseError as error:
            raise error.at(file.path, line) from None
        if names.setdefault(cells[0], name) != name:
            return {}
    return names


def with_names(row: AnnotationRow, names: dict[str, str]) -> AnnotationRow:
    """Returns the row with names in place of its codes. A code without a name stays."""
    labels = tuple(names.get(label, label) for label in row.labels)
    objects = tuple(box._replace(label=names.get(box.label, box.label)) for box in row.objects)
    return row._replace(labels=labels, objects=objects)
