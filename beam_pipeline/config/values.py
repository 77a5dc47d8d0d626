"""Option values: how each is typed, and what it is parsed to."""

import codecs
import difflib
import io
import math
import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer

from beam_pipeline import stops, storage
from beam_pipeline.sample.geometry import LONGEST_SIDE, Size
from beam_pipeline.sample.split_names import split_named, split_order

# Each is a module of `sources.formats`.
AnnotationFormatName = Literal[
    "coco",
    "voc",
    "yolo",
    "vertex",
    "table",
    "cvat",
    "labelme",
    "label_studio",
    "via",
    "createml",
    "lists",
    "webdataset",
    "captions",
]
ANNOTATION_KINDS = ("labels", "boxes", "captions", "masks", "keypoints")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def split_list(value: Any) -> list[Any]:
    """gcloud takes commas for itself, so `+` also separates, in a value that has no comma."""
    if value is None:
        return []
    if isinstance(value, str):
        items = value.split("," if "," in value else "+")
        return [item.strip() for item in items if item.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_location(value: Any) -> str:
    schemes = " or ".join(f"{scheme}://" for scheme in storage.SCHEMES)
    if not isinstance(value, str | os.PathLike) or not (path := os.fspath(value)) or "\0" in path:
        raise ValueError(f"give a local path or a {schemes} address")
    is_mistyped = path.partition(":/")[0] in storage.SCHEMES.keys() - {path}
    if (is_mistyped or re.match(r"\w+://", path)) and not storage.is_address(path):
        raise ValueError(f"only local paths and {schemes} addresses work")
    return storage.backend(path).normalized(path)


def split_inputs(value: Any) -> list[Any]:
    """A template passes one string, so a comma or a + parts two addresses."""
    if isinstance(value, str) and storage.is_address(value):
        value = re.split(r"[,+](?=\w+://)", value)
    return list(value) if isinstance(value, list | tuple) and value else [value]


def parse_inputs(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(parse_location, split_inputs(value))))


def _locations(value: Any) -> tuple[str, ...]:
    return parse_inputs(value) if value else ()


def _inputs(value: Any) -> str | tuple[str, ...]:
    return paths if (paths := parse_inputs(value))[1:] else paths[0]


def parse_size(value: Any) -> Size:
    match = re.fullmatch(r"(\d+)(?:x(\d+))?", str(value).strip().lower())
    if not match:
        raise ValueError("give pixels as 224, as 320x240 (width x height), or a list of those")
    size = Size(int(match[1]), int(match[2] or match[1]))
    if min(size) < 1 or max(size) > LONGEST_SIDE:
        raise ValueError(f"each side must be from 1 to {LONGEST_SIDE} pixels")
    return size


def _sizes(value: Any) -> tuple[Size, ...]:
    items = [value] if isinstance(value, Size) else split_list(value)
    return tuple(dict.fromkeys(map(parse_size, items)))


def parse_byte_count(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]i?|)b?", str(value).strip().lower())
    if not match or (count := round(float(match[1]) * _UNITS[match[2]])) < 1:
        raise ValueError("give a size such as 128MB, 1.5GB or 64MiB")
    return count


def _shares(value: Any) -> dict[str, float]:
    pairs = (
        value.items()
        if isinstance(value, dict)
        else (str(item).partition(":")[::2] for item in split_list(value))
    )
    shares: dict[str, float] = {}
    for name, text in pairs:
        split = split_named(str(name).strip())
        if split is None or split in shares:
            raise ValueError("name each of train, validation and test at most once")
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", text := str(text).strip()):
            raise ValueError("give each split a share, as in train:0.8,validation:0.2")
        shares[split] = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    total = sum(shares.values())
    if shares and not math.isclose(total, 1, abs_tol=1e-3):
        raise ValueError(f"the shares must add up to 1, not {total:g}")
    return {name: shares[name] for name in sorted(shares, key=split_order) if shares[name]}


def _count_or_share(value: Any) -> str:
    text = str(value).strip()
    if re.fullmatch(r"0?\.\d+|[01]\.0+", text):
        return f"{float(text) * 100:g}%"
    if text.isdecimal() or (re.fullmatch(r"\d+(\.\d+)?%", text) and float(text[:-1]) <= 100):
        return text
    raise ValueError("give a count, such as 10, or a share, such as 5%")


def _colour(value: Any) -> tuple[int, ...]:
    from PIL import ImageColor

    items = [str(item) for item in split_list(value)]
    if len(items) == 3 and all(item.isdecimal() and int(item) < 256 for item in items):
        return tuple(map(int, items))
    try:
        colour = ImageColor.getrgb(str(value))[:3]
    except ValueError:
        colour = None
    if colour is None or max(colour) > 255:
        raise ValueError("give a colour as a name, as #rrggbb or as R,G,B")
    return colour


def _mask_values(value: Any) -> dict[str, int]:
    """Each key is a number, a range such as 1-255, or a colour as #rrggbb."""
    pairs = (str(item).partition("=")[::2] for item in split_list(value))
    mapping = {}
    for old, new in value.items() if isinstance(value, dict) else pairs:
        old, new = str(old).strip(), str(new).strip()
        if not re.fullmatch("[0-9]{1,3}", new) or int(new) > 255:
            raise ValueError("give pairs such as 255=1, 1-255=1 or #ff0000=2, each to 0 to 255")
        if not re.fullmatch("[0-9]{1,5}(-[0-9]{1,5})?", old):
            old = f"#{bytes(_colour(old)).hex()}"
        elif "-" in old and int(old.partition("-")[0]) > int(old.partition("-")[2]):
            raise ValueError("a range goes from its lowest value to its highest")
        mapping[old] = int(new)
    return mapping


def _names_or_file(value: Any) -> tuple[str, ...] | str:
    if _is_a_file(value):
        return parse_location(value)
    names = tuple(map(str, split_list(value)))
    if len(set(names)) < len(names):
        raise ValueError("a name stands twice")
    return names


def _is_a_file(value: Any) -> bool:
    is_text = isinstance(value, str)
    return isinstance(value, os.PathLike) or (
        is_text
        and (storage.is_address(value) or value.endswith((".txt", ".csv")) or os.path.isfile(value))
    )


def _pairs_or_file(value: Any) -> dict[str, str] | str:
    if _is_a_file(value) and "=" not in str(value):
        return parse_location(value)
    given = (
        value.items()
        if isinstance(value, dict)
        else (str(each).partition("=")[::2] for each in split_list(value))
    )
    return as_renames(given)


def as_renames(pairs: Iterable[tuple[Any, Any]]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for old, new in ((str(old).strip(), str(new).strip()) for old, new in pairs):
        if not (old and new):
            raise ValueError("give pairs, as in kitten=cat,puppy=dog")
        if renames.setdefault(old, new) != new:
            raise ValueError(f"{old} gets two names")
    return renames


def _encoding(value: Any) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), str(value))
    except (LookupError, ValueError):
        raise ValueError("give an encoding such as utf-8, cp1252, cp932 or gbk") from None
    return codecs.lookup(str(value)).name


def _label_pattern(value: Any) -> str:
    try:
        return re.compile(
            r"^(.*?[^\d\W_])[\W_]*\(?\d+\)?$" if value == "prefix" else str(value)
        ).pattern
    except re.error as error:
        raise ValueError(f"give prefix, or a regular expression ({error})") from None


def _kinds(value: Any) -> tuple[str, ...]:
    kinds = {str(item).lower() for item in split_list(value)}
    if not kinds or kinds - set(ANNOTATION_KINDS):
        raise ValueError(f"choose from {', '.join(ANNOTATION_KINDS)}")
    return tuple(kind for kind in ANNOTATION_KINDS if kind in kinds)


def _names(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, split_list(value))))


def _stop_names(value: Any) -> tuple[str, ...]:
    """A stop adds its name to those that were given, which may be a list already."""
    names = sorted({name for item in split_list(value) for name in split_list(item)})
    for name in names:
        if name not in stops.NAMES:
            close = difflib.get_close_matches(name, stops.NAMES, n=1)
            hint = f"did you mean {close[0]}?" if close else "a stop's message shows its name"
            raise ValueError(f"no stop is called {name}; {hint}")
    return tuple(names)


def _value_range(value: Any) -> tuple[float, float] | str | None:
    if value is None or value == "auto":
        return value
    try:
        low, high = map(float, split_list(value))
    except (TypeError, ValueError):
        raise ValueError("give two numbers, as in 0,4095, or auto") from None
    if not -math.inf < low < high < math.inf:
        raise ValueError("give the lower value first, as in 0,4095")
    return low, high


def _bands(value: Any) -> tuple[int, ...]:
    items = [str(item) for item in split_list(value)]
    if not all(item.isdecimal() and int(item) > 0 for item in items):
        raise ValueError("give band numbers that count from 1, as in 4,3,2")
    return tuple(map(int, items))


def _digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


# For `Annotated[tuple[...], AsList]` and `Annotated[Literal[1, 3], AsNumber]`.
AsList = BeforeValidator(split_list)
AsNumber = BeforeValidator(_digits)

Location = Annotated[str, BeforeValidator(parse_location)]
Inputs = Annotated[str | tuple[str, ...], BeforeValidator(_inputs)]
Locations = Annotated[tuple[str, ...], BeforeValidator(_locations)]
StopNames = Annotated[tuple[str, ...], BeforeValidator(_stop_names)]
ValueRange = Annotated[tuple[float, float] | str | None, BeforeValidator(_value_range)]
Bands = Annotated[tuple[int, ...], BeforeValidator(_bands)]
Sizes = Annotated[
    tuple[Size, ...],
    BeforeValidator(_sizes),
    PlainSerializer(lambda sizes: [str(size) for size in sizes]),
]
ByteCount = Annotated[int, BeforeValidator(parse_byte_count)]
Shares = Annotated[dict[str, float], BeforeValidator(_shares)]
CountOrShare = Annotated[str, BeforeValidator(_count_or_share)]
Colour = Annotated[tuple[int, int, int], BeforeValidator(_colour)]
MaskValues = Annotated[dict[str, int], BeforeValidator(_mask_values)]
Encoding = Annotated[str, BeforeValidator(_encoding)]
LabelPattern = Annotated[str, BeforeValidator(_label_pattern)]
Kinds = Annotated[tuple[str, ...], BeforeValidator(_kinds)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
PairsOrFile = Annotated[dict[str, str] | str, BeforeValidator(_pairs_or_file)]
NamesOrFile = Annotated[tuple[str, ...] | str, BeforeValidator(_names_or_file)]
