"""Checks and converts the values that annotation files hold.

Most functions take a raw `value` and a phrase `what`, such as "`label`" or "a polygon", that names
the value in error messages. They raise `ParseError` for a bad value. The caller knows the file and
the line, and adds them with `ParseError.at`.
"""

import itertools
import math
import re
import reprlib
import unicodedata
from collections.abc import Sequence
from typing import Any

from beam_pipeline.errors import DataError
from beam_pipeline.sample import DeclaredSize
from beam_pipeline.sample.split_names import TRAIN, split_named

# The limit on any number. No image is this many pixels wide, and sums of such numbers stay finite.
LARGEST = 1e15
_MAX_NUMBER_LENGTH = 100
_MAX_NAME_LENGTH = 1024
# Control characters, and the surrogates that cannot be encoded as UTF-8.
_NOT_IN_NAMES = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_CHARACTER_NAMES = {"\t": "a tab", "\n": "a line break", "\r": "a line break"}
# A number with a decimal point or a decimal comma, and perhaps an exponent.
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
# A number such as 1,234, whose comma may be a thousands separator.
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_TRUE_WORDS = ("1", "true", "yes", "y", "difficult")
_FALSE_WORDS = ("0", "false", "no", "n", "", "none", "unspecified", "unknown", "easy")

_short_repr = reprlib.Repr()
_short_repr.maxstring = 80
# Returns a value's `repr`, shortened to fit into an error message.
show = _short_repr.repr


class ParseError(Exception):
    """A fault in an annotation, raised by code that does not know the file or the line.

    `cause` is a clause without a final period, such as "`label` is missing". `fix` is a sentence.
    """

    def __init__(self, cause: str, fix: str = "Correct it, or take it out.") -> None:
        super().__init__(cause, fix)

    def at(self, path: str, line: int | str) -> DataError:
        """Returns the error to show to the user, with the file and the line added."""
        cause, fix = self.args
        return DataError(f"{path}, line {line}: {cause}.\n{fix}")


def is_number(text: str) -> bool:
    """Returns whether the text is a number, with either a decimal point or a decimal comma."""
    return len(text) < _MAX_NUMBER_LENGTH and _NUMBER.fullmatch(text) is not None


def number(value: Any, what: str, decimal_comma: bool = False) -> float:
    """Returns a number, or the text of a number, as a finite float.

    A comma is read as a decimal mark. A text such as "1,234" could also mean over a thousand, so it
    is refused unless `decimal_comma` is true.
    """
    if isinstance(value, str):
        # U+2212 is the typographic minus sign.
        digits = value.strip().replace("\u2212", "-")
        if is_number(digits):
            if not decimal_comma and _THOUSANDS.fullmatch(digits):
                raise ParseError(
                    f"{what} is {digits!r}, whose comma may mark thousands or decimals",
                    "Write it with a decimal point, and no other mark.",
                )
            value = float(digits.replace(",", "."))
    if type(value) not in (int, float) or not -LARGEST < value < LARGEST:
        if value in (None, ""):
            raise ParseError(f"{what} is missing")
        raise ParseError(f"{what} is {show(value)}, not a number")
    return float(value)


def numbers(values: Any, what: str) -> Sequence[float]:
    """Returns a list of finite numbers, which may be ints. None counts as an empty list."""
    values = as_list(values, what)
    # One test for the whole list is many times faster, and COCO has 40 million numbers.
    if set(map(type, values)) <= {int, float} and _are_within_limit(values):
        return values
    return [number(value, f"a value of {what}") for value in values]


def _are_within_limit(values: list[float]) -> bool:
    try:
        return math.hypot(*values) < LARGEST
    except OverflowError:
        return False


def as_list(value: Any, what: str) -> list[Any]:
    """Returns the value after checking that it is a list. None counts as an empty list."""
    if not isinstance(value, list | None):
        raise ParseError(f"{what} is {show(value)}, not a list")
    return value or []


def as_dict(value: Any, what: str) -> dict[str, Any]:
    """Returns the value after checking that it is a dict, which is an object in JSON."""
    if not isinstance(value, dict):
        raise ParseError(f"{what} is {show(value)}, not an object in braces")
    return value


def text(value: Any, what: str) -> str:
    """Returns a single value as stripped text, or "" for None and NaN.

    A whole number becomes its digits, so that the ids 1, 1.0 and "1" are equal.
    """
    if value is None:
        return ""
    if isinstance(value, dict | list):
        raise ParseError(f"{what} is {show(value)}, not text")
    if isinstance(value, float):
        if value.is_integer():
            return str(int(value))
        if math.isnan(value):
            return ""
    return str(value).strip()


def name(value: Any, what: str) -> str:
    """Returns the name of a file, a class or an id as text.

    A name must not be empty or very long, and must not hold a control character.
    """
    if type(value) is int:
        return str(value)
    stripped = text(value, what)
    if not stripped:
        raise ParseError(f"{what} is missing")
    if len(stripped) > _MAX_NAME_LENGTH:
        raise ParseError(
            f"{what} is {show(stripped)}, which is too long: a name has at most "
            f"{_MAX_NAME_LENGTH:,} characters"
        )
    forbidden = _NOT_IN_NAMES.search(stripped)
    if forbidden:
        character = _CHARACTER_NAMES.get(forbidden[0], f"the control character {forbidden[0]!r}")
        raise ParseError(
            f"{what} is {show(stripped)}, which holds {character}",
            "A name may not hold that. Remove it, or put a space in its place. If it stands for "
            "a backslash and a letter, double the backslash.",
        )
    return stripped


def class_name(value: Any, what: str) -> str:
    """Returns a checked class name, with composed accents and without no-break spaces.

    That way, a name typed on macOS and the same name typed elsewhere are one class.
    """
    return unicodedata.normalize("NFC", name(value, what)).replace("\xa0", " ")


def normalize_integer(cell: str) -> str:
    """Returns "1" for the "1.0" or "1E+00" that pandas and spreadsheets make of a whole number.

    Any other cell is returned unchanged.
    """
    if re.fullmatch(r"[0-9]{1,9}([.,][0-9]{1,9})?(E\+0[0-9])?", cell) and not cell.isdecimal():
        value = float(cell.replace(",", "."))
        if value.is_integer() and not _THOUSANDS.fullmatch(cell):
            return str(int(value))
    return cell


def path(value: Any, what: str) -> str:
    """Returns a checked path, with forward slashes and without a leading `file://`."""
    return name(value, what).replace("\\", "/").removeprefix("file://")


def declared_size(given: Sequence[Any], binding: bool = True) -> DeclaredSize | None:
    """Returns an image's size from its raw width and height.

    Returns None if a side is missing or not positive, since some tools write 0 for an unknown size.
    `binding` says whether boxes are rescaled if the image turns out to have another size.
    """
    what = "the image's size"
    sides = []
    for side in given:
        if type(side) is int and 0 < side < LARGEST:
            sides.append(side)
        elif text(side, what):
            sides.append(round(number(side or 0, what)))
    if len(sides) != 2 or min(sides) <= 0:
        return None
    width, height = sides
    return DeclaredSize(width, height, binding)


def boolean(value: Any, what: str) -> bool:
    """Returns the meaning of a flag such as 1, "0", "yes" or "false". A missing flag is false."""
    if value in (None, 0, 1):
        return bool(value)
    word = normalize_integer(text(value, what)).lower()
    if word in _TRUE_WORDS:
        return True
    if word in _FALSE_WORDS:
        return False
    raise ParseError(f"{what} is {show(value)}, not 0 or 1")


def split(value: Any, what: str) -> str | None:
    """Returns the standard name of a split, or None if the value is empty or "unassigned"."""
    spelling = text(value, what)
    # Karpathy's splits of COCO train on the rest of its validation images.
    split_name = TRAIN if spelling == "restval" else split_named(spelling)
    if not split_name and spelling.lower() not in ("", "unassigned"):
        raise ParseError(f"{what} is {show(value)}, not train, validation, test or unassigned")
    return split_name


def corners(box: Sequence[float], box_format: str) -> tuple[float, ...]:
    """Returns left, top, right and bottom for a box in the format xywh, cxcywh, yxyx or xyxy."""
    if len(box) != 4:
        raise ParseError(f"a box has {len(box)} numbers, not 4")
    values = map(float, box)
    if box_format == "xywh":
        left, top, width, height = values
        return left, top, left + width, top + height
    if box_format == "cxcywh":
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if box_format == "yxyx":
        top, left, bottom, right = values
        return left, top, right, bottom
    return tuple(values)


def bounds(outline: Sequence[float]) -> tuple[float, ...]:
    """Returns left, top, right and bottom of the box around the points x, y, x, y, and so on."""
    xs = outline[::2]
    ys = outline[1::2]
    return float(min(xs)), float(min(ys)), float(max(xs)), float(max(ys))


def keypoints(values: Sequence[float]) -> tuple[float, ...]:
    """Returns the values as floats, after checking that they are triples of x, y and visibility."""
    visibilities = values[2::3]
    if len(values) % 3 or not set(visibilities) <= {0, 1, 2}:
        raise ParseError("the keypoints are not triples of x, y and a visibility of 0, 1 or 2")
    return tuple(map(float, values))


def class_by_number(index: int, names: Sequence[str] | dict[int, str]) -> str:
    """Returns the name of the class with this number, or the number as text if `names` is empty."""
    if not names:
        return str(index)
    known_numbers = names if isinstance(names, dict) else range(len(names))
    if index not in known_numbers:
        raise ParseError(
            f"the class {index} has no name; {len(names)} are declared, counted from 0",
            "Add its name, or correct the number.",
        )
    return names[index]


def named_numbers(value: Any, *names: str) -> list[float]:
    """Returns the numbers that a dict has under these keys, in the order of the keys."""
    shape = as_dict(value, "a shape")
    return [number(shape.get(key), f"`{key}`") for key in names]


def points(value: Any, what: str) -> list[float]:
    """Returns a list of points [[x, y], [x, y]] as the flat list [x, y, x, y]."""
    pairs = [numbers(point, f"a point of {what}") for point in as_list(value, what)]
    if any(len(pair) != 2 for pair in pairs):
        raise ParseError(f"a point of {what} is not an x and a y")
    return list(map(float, itertools.chain.from_iterable(pairs)))
