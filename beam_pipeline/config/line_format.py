"""The syntax of --line_format, which names the fields of each line in a text file of boxes."""

import difflib
import re
from typing import Any, NamedTuple

LABEL = "label"
SKIPPED = "_"
DIFFICULT = "difficult"
CROWD = "crowd"
# The box format of four corners, which are the outline of a rotated box.
OUTLINE = "outline"
# The fields that make up a box, for each way to state one.
BOX_FIELDS = {
    "xywh": ("x", "y", "w", "h"),
    "cxcywh": ("cx", "cy", "w", "h"),
    "xyxy": ("x1", "y1", "x2", "y2"),
    OUTLINE: ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
}
_SYNONYMS = {
    **dict.fromkeys(("x", "xmin", "left"), "x1"),
    **dict.fromkeys(("y", "ymin", "top"), "y1"),
    **dict.fromkeys(("xmax", "right"), "x2"),
    **dict.fromkeys(("ymax", "bottom"), "y2"),
    "width": "w",
    "height": "h",
    "class": LABEL,
}
_OTHER_FIELDS = (LABEL, DIFFICULT, CROWD)
FIELD_NAMES = frozenset({*_SYNONYMS, *_OTHER_FIELDS}.union(*BOX_FIELDS.values()))
_USAGE = (
    "Name one box as 'x y w h', 'cx cy w h', 'x1 y1 x2 y2' or 'x1 y1 x2 y2 x3 y3 x4 y4', in the "
    "order of the line. The other fields are label, difficult, crowd, and _ for one to skip"
)


class LineFormat(NamedTuple):
    """The fields of a line."""

    # The name of each field, with one spelling for all synonyms.
    names: tuple[str, ...]
    # A key of `BOX_FIELDS`, and the position in the line of each of that box's fields.
    box_format: str
    box_positions: tuple[int, ...]


def compile_line_format(text: str) -> LineFormat:
    """Returns the fields that are named, with spaces between them, or raises ValueError."""
    written = text.split()
    for name in written:
        if name != SKIPPED and name not in FIELD_NAMES:
            similar = difflib.get_close_matches(name, sorted(FIELD_NAMES), n=1)
            hint = f" Did you mean {similar[0]}?" if similar else ""
            raise ValueError(f"{name!r} is not a field.{hint} {_USAGE}")

    names = _without_synonyms(written)
    for name, spelling in zip(names, written, strict=True):
        if name != SKIPPED and names.count(name) > 1:
            raise ValueError(f"{text!r} has {spelling} twice. Write _ for a field to skip")

    coordinates = set(names) - {SKIPPED, *_OTHER_FIELDS}
    for box_format, box_fields in BOX_FIELDS.items():
        wanted = _without_synonyms(list(box_fields))
        if coordinates == set(wanted):
            return LineFormat(names, box_format, tuple(map(names.index, wanted)))
    raise ValueError(f"{text!r} does not name exactly one box. {_USAGE}")


def _without_synonyms(names: list[str]) -> tuple[str, ...]:
    return tuple(_SYNONYMS.get(name, name) for name in names)


def parse_line_format(value: Any) -> str | None:
    """Returns a value of --line_format in its standard form, or None for no value.

    The value is a list of fields, or a text with spaces, commas or `+` between them. Raises
    ValueError if the fields do not describe a box.
    """
    if not value:
        return None
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    text = " ".join(re.findall(r"[^\s,;+]+", str(value).lower()))
    compile_line_format(text)
    return text
