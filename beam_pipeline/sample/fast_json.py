"""JSON for what grows with the images. orjson writes it faster than `json`."""

import json
from typing import Any

import orjson


def dumps(values: Any) -> bytes:
    """With sorted keys, so that equal values give equal bytes."""
    try:
        # The default is for named tuples.
        return orjson.dumps(values, _as_tuple, orjson.OPT_SORT_KEYS)
    except TypeError:  # A file name that is not UTF-8, or an integer past 64 bits.
        return json.dumps(values, sort_keys=True).encode()


def loads(data: bytes | str) -> Any:
    """For what `dumps` wrote, with no integer past 64 bits."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # A file name that is not UTF-8.
        return json.loads(data)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        raise TypeError
    return tuple(value)
