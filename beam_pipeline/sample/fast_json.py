"""Writes and reads JSON with orjson, for data whose size grows with the number of images.

orjson is faster than `json`, which is used only for the values that orjson refuses.
"""

import json
from typing import Any

import orjson


def dumps(values: Any) -> bytes:
    """Returns JSON with sorted keys, so that equal values give equal bytes."""
    try:
        # orjson calls `_as_tuple` for types that it does not know, such as named tuples.
        return orjson.dumps(values, _as_tuple, orjson.OPT_SORT_KEYS)
    except TypeError:  # A file name that is not UTF-8, or an integer past 64 bits.
        return json.dumps(values, sort_keys=True).encode()


def loads(data: bytes | str) -> Any:
    """Returns the value of JSON that `dumps` wrote, which must hold no integer over 64 bits."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # A file name that is not UTF-8.
        return json.loads(data)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        raise TypeError
    return tuple(value)
