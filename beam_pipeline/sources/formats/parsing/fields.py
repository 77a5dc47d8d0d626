"""The values in annotation rows. Readers raise `ParseError`, whose `at` adds where it was."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Sequence
from typing import Any

from beam_pipeline.errors import DataError
from beam_pipeline.sample import DeclaredSize
from beam_pipeline.sample.split_names import split_named

# No image is this many pixels wide, and sums of such numbers stay finite.
LARGEST = 1e15
_LONGEST_NAME = 1024
_NOT_IN_NAMES = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_CHARACTER_NAMES = {"\t": "a tab", "\n": "a line break", "\r": "a line break"}
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_TRUTHS = dict.fromkeys(("1", "true", "yes", "y", "difficult"), True) | dict.fromkeys(
    ("0", "false", "no", "n", "", "none", "unspecified", "unknown", "easy"), False
)
_shown = reprlib.Repr()
_shown.maxstring = 80
show = _shown.repr


class ParseError(Exception):
    def __init__(self, cause: str, fix: str = "Correct it, or take it out.") -> None:
        super().__init__(cause, fix)

    def at(self, path: str, line: int | str) -> DataError:
        return DataError(f"{path}, line {line}: {self.args[0]}.\n{self.args[1]}")


def is_number(text: str) -> bool:
    return len(text) < 100 and _NUMBER.fullmatch(text) is not None


def number(value: Any, what: str, decimal_comma: bool = False) -> float:
    """`decimal_comma` settles 1,234, which elsewhere may be over a thousand."""
    if isinstance(value, str) and is_number(text := value.strip().replace("\u2212", "-")):
        if not decimal_comma and _THOUSANDS.fullmatch(text):
            raise ParseError(
                f"{what} is {text!r}, whose comma may mark thousands or decimals",
                "Write it with a decimal point, and no other mark.",
            )
        value = float(text.replace(",", "."))
    if type(value) not in (int, float) or not -LARGEST < value < LARGEST:
        cause = "missing" if value in (None, "") else f"{show(value)}, not a number"
        raise ParseError(f"{what} is {cause}")
    return float(value)


def numbers(values: Any, what: str) -> Sequence[float]:
    values = listed(values, what)
    # One test for the whole list is many times faster, and COCO has 40 million numbers.
    if set(map(type, values)) <= {int, float} and _are_small(values):
        return values
    return [number(value, f"a value of {what}") for value in values]


def _are_small(values: list[float]) -> bool:
    try:
        return math.hypot(*values) < LARGEST
    except OverflowError:
        return False


def listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list | None):
        raise ParseError(f"{what} is {show(value)}, not a list")
    return value or []


def mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ParseError(f"{what} is {show(value)}, not an object in braces")
    return value


def text(value: Any, what: str) -> str:
    """Stripped. A number counts as its digits, so that the ids 1, 1.0 and "1" are one."""
    if isinstance(value, dict | list):
        raise ParseError(f"{what} is {show(value)}, not text")
    if isinstance(value, float) and (value.is_integer() or math.isnan(value)):
        return "" if math.isnan(value) else str(int(value))
    return "" if value is None else str(value).strip()


def name(value: Any, what: str) -> str:
    """Of a file or a class."""
    if type(value) is int:
        return str(value)
    if not (found := text(value, what)):
        raise ParseError(f"{what} is missing")
    if len(found) > _LONGEST_NAME:
        raise ParseError(
            f"{what} is {show(found)}, which is too long: a name has at most {_LONGEST_NAME:,} "
            "characters"
        )
    if forbidden := _NOT_IN_NAMES.search(found):
        character = _CHARACTER_NAMES.get(forbidden[0], f"the control character {forbidden[0]!r}")
        raise ParseError(
            f"{what} is {show(found)}, which holds {character}",
            "A name may not hold that. Remove it, or put a space in its place. If it stands for "
            "a backslash and a letter, double the backslash.",
        )
    return found


def class_name(value: Any, what: str) -> str:
    """An accent typed on macOS and one typed elsewhere make one class. So do two kinds of space."""
    return unicodedata.normalize("NFC", name(value, what)).replace("\xa0", " ")


def whole(cell: str) -> str:
    """`1` for the `1.0` or `1E+00` that pandas and spreadsheets make of it."""
    if re.fullmatch(r"[0-9]{1,9}([.,][0-9]{1,9})?(E\+0[0-9])?", cell) and not cell.isdecimal():
        value = float(cell.replace(",", "."))
        return str(int(value)) if value.is_integer() and not _THOUSANDS.fullmatch(cell) else cell
    return cell


def path(value: Any, what: str) -> str:
    return name(value, what).replace("\\", "/").removeprefix("file://")


def declared_size(given: Sequence[Any], binding: bool = True) -> DeclaredSize | None:
    """None if a side is absent or 0, as some tools write it."""
    sides = [
        round(number(side or 0, "the image's size"))
        for side in given
        if text(side, "the image's size")
    ]
    return DeclaredSize(sides[0], sides[1], binding) if len(sides) == 2 and min(sides) > 0 else None


def truth(value: Any, what: str) -> bool:
    if value in (None, 0, 1):
        return bool(value)
    found = _TRUTHS.get(whole(text(value, what)).lower())
    if found is None:
        raise ParseError(f"{what} is {show(value)}, not 0 or 1")
    return found


def split(value: Any, what: str) -> str | None:
    spelling = text(value, what)
    found = split_named(spelling)
    if not found and spelling.lower() not in ("", "unassigned"):
        raise ParseError(f"{what} is {show(value)}, not train, validation, test or unassigned")
    return found


def corners(box: Sequence[float], box_format: str) -> tuple[float, ...]:
    if len(box) != 4:
        raise ParseError(f"a box has {len(box)} numbers, not 4")
    a, b, c, d = map(float, box)
    if box_format == "xywh":
        return a, b, a + c, b + d
    if box_format == "cxcywh":
        return a - c / 2, b - d / 2, a + c / 2, b + d / 2
    return (b, a, d, c) if box_format == "yxyx" else (a, b, c, d)


def bounds(outline: Sequence[float]) -> tuple[float, ...]:
    """The box around x, y, x, y, ..."""
    xs, ys = outline[::2], outline[1::2]
    return float(min(xs)), float(min(ys)), float(max(xs)), float(max(ys))


def keypoints(values: Sequence[float]) -> tuple[float, ...]:
    if len(values) % 3 or not set(values[2::3]) <= {0, 1, 2}:
        raise ParseError("the keypoints are not triples of x, y and a visibility of 0, 1 or 2")
    return tuple(map(float, values))


def class_by_number(index: int, names: Sequence[str] | dict[int, str]) -> str:
    """Without names, the number is the name."""
    if not names:
        return str(index)
    if index not in (names if isinstance(names, dict) else range(len(names))):
        raise ParseError(
            f"the class {index} has no name; {len(names)} are declared, counted from 0",
            "Add its name, or correct the number.",
        )
    return names[index]


def members(value: Any, *names: str) -> list[float]:
    """Some numbers of an object in braces."""
    return [number(mapping(value, "a shape").get(name), f"`{name}`") for name in names]


def points(value: Any, what: str) -> list[float]:
    """From [[x, y], ...] to x, y, ..."""
    pairs = [numbers(point, f"a point of {what}") for point in listed(value, what)]
    if any(len(pair) != 2 for pair in pairs):
        raise ParseError(f"a point of {what} is not an x and a y")
    return [float(each) for pair in pairs for each in pair]
