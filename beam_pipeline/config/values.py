"""Parses option values, which arrive as command-line strings or as Python values.

A parser raises ValueError with a lower-case phrase, which `Options` puts after the flag's name.
The annotated types at the end of this module attach the parsers to fields.
"""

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
from beam_pipeline.config.line_format import parse_line_format
from beam_pipeline.config.path_pattern import parse_path_patterns
from beam_pipeline.sample.geometry import LONGEST_SIDE, Size
from beam_pipeline.sample.split_names import split_named, split_order

# Each name is a module of `sources.formats`.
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
_BYTES_PER_UNIT = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
# `--label_pattern prefix`: the text before a final number, such as "cat" in "cat.12" or "cat (3)".
_PREFIX_PATTERN = r"^(.*?[^\d\W_])[\W_]*\(?\d+\)?$"


def split_list(value: Any) -> list[Any]:
    """Returns the items of a list option. None has no items, and any other non-list is one item.

    A string is split at its commas. A string without commas is split at `+`, because gcloud uses
    commas to separate its own parameters.
    """
    if value is None:
        return []
    if isinstance(value, str):
        separator = "," if "," in value else "+"
        return [item.strip() for item in value.split(separator) if item.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def _split_pairs(value: Any, separator: str) -> list[tuple[Any, Any]]:
    """Returns the key-value pairs of a dict, or of a list option such as "a=1,b=2"."""
    if isinstance(value, dict):
        return list(value.items())
    pairs = []
    for item in split_list(value):
        key, _, item_value = str(item).partition(separator)
        pairs.append((key, item_value))
    return pairs


def parse_location(value: Any) -> str:
    """Returns a local path as an absolute path, or a bucket's address in its normal form."""
    schemes = " or ".join(f"{scheme}://" for scheme in storage.SCHEMES)
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not path or "\0" in path:
        raise ValueError(f"give a local path or a {schemes} address")
    # This also catches an address that has lost one of its two slashes.
    scheme, separator, _ = path.partition(":/")
    has_known_scheme = bool(separator) and scheme in storage.SCHEMES
    looks_like_address = has_known_scheme or re.match(r"\w+://", path)
    if looks_like_address and not storage.is_address(path):
        raise ValueError(f"only local paths and {schemes} addresses work")
    return storage.backend(path).normalized(path)


def split_inputs(value: Any) -> list[Any]:
    """Returns the unparsed paths in a value of `--input` or `--add`, which are at least one.

    A template can only pass one string, so a comma or a `+` separates bucket addresses. Local paths
    are never split.
    """
    if isinstance(value, str) and storage.is_address(value):
        value = re.split(r"[,+](?=\w+://)", value)
    return list(value) if isinstance(value, list | tuple) and value else [value]


def parse_inputs(value: Any) -> tuple[str, ...]:
    """Returns the parsed paths in a value of `--input` or `--add`, without repeats."""
    return tuple(dict.fromkeys(map(parse_location, split_inputs(value))))


def _parse_optional_inputs(value: Any) -> tuple[str, ...]:
    return parse_inputs(value) if value else ()


def _parse_one_or_more_inputs(value: Any) -> str | tuple[str, ...]:
    paths = parse_inputs(value)
    return paths if len(paths) > 1 else paths[0]


def parse_size(value: Any) -> Size:
    """Returns the size for a value such as "320x240" (width x height), or 224 for a square."""
    match = re.fullmatch(r"(\d+)(?:x(\d+))?", str(value).strip().lower())
    if not match:
        raise ValueError("give pixels as 224, as 320x240 (width x height), or a list of those")
    size = Size(int(match[1]), int(match[2] or match[1]))
    if min(size) < 1 or max(size) > LONGEST_SIDE:
        raise ValueError(f"each side must be from 1 to {LONGEST_SIDE} pixels")
    return size


def _parse_sizes(value: Any) -> tuple[Size, ...]:
    items = [value] if isinstance(value, Size) else split_list(value)
    return tuple(dict.fromkeys(map(parse_size, items)))


def parse_byte_count(value: Any) -> int:
    """Returns the number of bytes, at least 1, in a value such as 4096, "128MB" or "64MiB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]i?|)b?", str(value).strip().lower())
    count = round(float(match[1]) * _BYTES_PER_UNIT[match[2]]) if match else 0
    if count < 1:
        raise ValueError("give a size such as 128MB, 1.5GB or 64MiB")
    return count


def _parse_shares(value: Any) -> dict[str, float]:
    """Returns each split's fraction, in the usual order of splits and without those that are 0."""
    shares: dict[str, float] = {}
    for name, share in _split_pairs(value, ":"):
        split = split_named(str(name).strip())
        if split is None or split in shares:
            raise ValueError("name each of train, validation and test at most once")
        text = str(share).strip()
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", text):
            raise ValueError("give each split a share, as in train:0.8,validation:0.2")
        shares[split] = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    total = sum(shares.values())
    if shares and not math.isclose(total, 1, abs_tol=1e-3):
        raise ValueError(f"the shares must add up to 1, not {total:g}")
    return {name: shares[name] for name in sorted(shares, key=split_order) if shares[name]}


def _parse_count_or_share(value: Any) -> str:
    """Returns a count such as "10" or a percentage such as "5%". The fraction 0.05 becomes "5%"."""
    text = str(value).strip()
    if re.fullmatch(r"0?\.\d+|[01]\.0+", text):
        return f"{float(text) * 100:g}%"
    is_percentage = re.fullmatch(r"\d+(\.\d+)?%", text) and float(text[:-1]) <= 100
    if text.isdecimal() or is_percentage:
        return text
    raise ValueError("give a count, such as 10, or a share, such as 5%")


def _parse_colour(value: Any) -> tuple[int, ...]:
    """Returns (red, green, blue) for a name, `#rrggbb` or `R,G,B`, or raises ValueError."""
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


def _parse_mask_values(value: Any) -> dict[str, int]:
    """Returns the class id for each key: a number, a range such as 1-255, or a #rrggbb colour."""
    class_ids = {}
    for raw_key, raw_class_id in _split_pairs(value, "="):
        key = str(raw_key).strip()
        class_id = str(raw_class_id).strip()
        if not re.fullmatch("[0-9]{1,3}", class_id) or int(class_id) > 255:
            raise ValueError(
                "give pairs such as 255=1, 1-255=1 or #ff0000=2, with class ids from 0 to 255"
            )
        if not re.fullmatch("[0-9]{1,5}(-[0-9]{1,5})?", key):
            key = f"#{bytes(_parse_colour(key)).hex()}"
        elif "-" in key:
            low, high = key.split("-")
            if int(low) > int(high):
                raise ValueError("a range goes from its lowest value to its highest")
        class_ids[key] = int(class_id)
    return class_ids


def _parse_names_or_file(value: Any) -> tuple[str, ...] | str:
    """Returns the listed names as a tuple, or the path of a file of names as a string."""
    if _names_a_file(value):
        return parse_location(value)
    names = tuple(map(str, split_list(value)))
    if len(set(names)) < len(names):
        raise ValueError("a name is listed twice")
    return names


def _names_a_file(value: Any) -> bool:
    if isinstance(value, os.PathLike):
        return True
    if not isinstance(value, str):
        return False
    return storage.is_address(value) or value.endswith((".txt", ".csv")) or os.path.isfile(value)


def _parse_pairs_or_file(value: Any) -> dict[str, str] | str:
    """Returns the listed renames as a dict, or the path of a file of renames as a string."""
    if _names_a_file(value) and "=" not in str(value):
        return parse_location(value)
    return as_renames(_split_pairs(value, "="))


def as_renames(pairs: Iterable[tuple[Any, Any]]) -> dict[str, str]:
    """Returns (old name, new name) pairs as a dict, with spaces around the names removed.

    Raises ValueError if a name is empty, or if one class is given two different new names.
    """
    renames: dict[str, str] = {}
    for raw_old, raw_new in pairs:
        old = str(raw_old).strip()
        new = str(raw_new).strip()
        if not (old and new):
            raise ValueError("give pairs, as in kitten=cat,puppy=dog")
        if renames.setdefault(old, new) != new:
            raise ValueError(f"{old} gets two names")
    return renames


def _parse_encoding(value: Any) -> str:
    """Returns Python's own name for a text encoding, or raises ValueError if it is not one."""
    try:
        # Unlike `codecs.lookup`, this refuses codecs that are not text encodings, such as base64.
        io.TextIOWrapper(io.BytesIO(), str(value))
    except (LookupError, ValueError):
        raise ValueError("give an encoding such as utf-8, cp1252, cp932 or gbk") from None
    return codecs.lookup(str(value)).name


def _parse_label_pattern(value: Any) -> str:
    pattern = _PREFIX_PATTERN if value == "prefix" else str(value)
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise ValueError(f"give prefix, or a regular expression ({error})") from None


def _parse_annotation_kinds(value: Any) -> tuple[str, ...]:
    kinds = {str(item).lower() for item in split_list(value)}
    if not kinds or kinds - set(ANNOTATION_KINDS):
        raise ValueError(f"choose from {', '.join(ANNOTATION_KINDS)}")
    return tuple(kind for kind in ANNOTATION_KINDS if kind in kinds)


def _parse_names(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, split_list(value))))


def _parse_stop_names(value: Any) -> tuple[str, ...]:
    """Returns the names of the accepted stops, sorted and without repeats."""
    # An item can itself be a list such as "a,b", because a stop appends to the user's own value.
    unique_names = set()
    for item in split_list(value):
        unique_names.update(split_list(item))
    names = sorted(unique_names)
    for name in names:
        if name not in stops.NAMES:
            matches = difflib.get_close_matches(name, stops.NAMES, n=1)
            hint = f"did you mean {matches[0]}?" if matches else "a stop's message shows its name"
            raise ValueError(f"no stop is called {name}; {hint}")
    return tuple(names)


def _parse_value_range(value: Any) -> tuple[float, float] | str | None:
    """Returns (low, high) for two rising numbers, and None or "auto" unchanged.

    Raises ValueError for anything else.
    """
    if value is None or value == "auto":
        return value
    try:
        low, high = map(float, split_list(value))
    except (TypeError, ValueError):
        raise ValueError("give two numbers, as in 0,4095, or auto") from None
    if not -math.inf < low < high < math.inf:
        raise ValueError("give the lower value first, as in 0,4095")
    return low, high


def _parse_bands(value: Any) -> tuple[int, ...]:
    items = [str(item) for item in split_list(value)]
    if not all(item.isdecimal() and int(item) > 0 for item in items):
        raise ValueError("give band numbers that count from 1, as in 4,3,2")
    return tuple(map(int, items))


def _int_if_digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


# These are used as in `Annotated[tuple[...], AsList]` and `Annotated[Literal[1, 3], AsNumber]`.
AsList = BeforeValidator(split_list)
AsNumber = BeforeValidator(_int_if_digits)

Location = Annotated[str, BeforeValidator(parse_location)]
Inputs = Annotated[str | tuple[str, ...], BeforeValidator(_parse_one_or_more_inputs)]
Locations = Annotated[tuple[str, ...], BeforeValidator(_parse_optional_inputs)]
StopNames = Annotated[tuple[str, ...], BeforeValidator(_parse_stop_names)]
ValueRange = Annotated[tuple[float, float] | str | None, BeforeValidator(_parse_value_range)]
Bands = Annotated[tuple[int, ...], BeforeValidator(_parse_bands)]
Sizes = Annotated[
    tuple[Size, ...],
    BeforeValidator(_parse_sizes),
    PlainSerializer(lambda sizes: [str(size) for size in sizes]),
]
ByteCount = Annotated[int, BeforeValidator(parse_byte_count)]
Shares = Annotated[dict[str, float], BeforeValidator(_parse_shares)]
CountOrShare = Annotated[str, BeforeValidator(_parse_count_or_share)]
Colour = Annotated[tuple[int, int, int], BeforeValidator(_parse_colour)]
MaskValues = Annotated[dict[str, int], BeforeValidator(_parse_mask_values)]
Encoding = Annotated[str, BeforeValidator(_parse_encoding)]
PathPatterns = Annotated[tuple[str, ...], BeforeValidator(parse_path_patterns)]
LineFormat = Annotated[str | None, BeforeValidator(parse_line_format)]
LabelPattern = Annotated[str, BeforeValidator(_parse_label_pattern)]
Kinds = Annotated[tuple[str, ...], BeforeValidator(_parse_annotation_kinds)]
Names = Annotated[tuple[str, ...], BeforeValidator(_parse_names)]
PairsOrFile = Annotated[dict[str, str] | str, BeforeValidator(_parse_pairs_or_file)]
NamesOrFile = Annotated[tuple[str, ...] | str, BeforeValidator(_parse_names_or_file)]
