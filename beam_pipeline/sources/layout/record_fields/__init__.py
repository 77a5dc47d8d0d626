"""Records as keys and values, whatever their container. `reader` makes sense of them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from beam_pipeline.dataset import keys
from beam_pipeline.sources.formats.parsing import fields

# Each key has a list, as in a `tf.train.Example`.
Values = dict[str, list[Any]]


class UnreadPicture(NamedTuple):
    """Stands for a picture that was passed over."""

    size: int


@dataclass
class Declared:
    """What a file, or those beside it, say of its keys."""

    # The name of each number. A key without any is still one of classes.
    classes: dict[str, dict[int, str]] = field(default_factory=dict)
    # From a list that names no key.
    listed: dict[int, str] = field(default_factory=dict)
    pictures: set[str] = field(default_factory=set)
    # Its boxes are fractions, with y first.
    is_tfds: bool = False
    # The first records show these two. The first has the keys with a value that names a split.
    split_keys: frozenset[str] = frozenset()
    # The number of classes, if each label is a list with a 0 or a 1 for every class.
    hot_width: int = 0

    def names(self, key: str) -> dict[int, str]:
        own, listed = self.classes.get(key, {}), self.listed
        if key == keys.OBJECT_LABEL:
            listed = {number + 1: name for number, name in listed.items()}
        return listed if listed and all(map(str.isdecimal, own.values())) else own

    def hot_names(self, key: str) -> dict[int, str]:
        """Returns the class of each place in a multi-hot list."""
        names = self.names(key)
        # A key's own names may be those of its values, such as `absent` and `present`.
        if len(names) == self.hot_width:
            return names
        return self.listed or {number: str(number) for number in range(self.hot_width)}

    def class_of(self, value: Any, key: str = "") -> str:
        """From its number or its name."""
        if type(value) is int:
            value = fields.class_by_number(value, self.names(key))
        return fields.class_name("".join(texts([value], "a class")), "a class")


def flattened(row: dict[str, Any]) -> Values:
    """`objects/bbox` has an entry for each object, however the row nests them."""
    flat: Values = defaultdict(list)
    for name, value in row.items():
        _add(flat, name, value)
    return dict(flat)


def _add(flat: Values, key: str, value: Any) -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            _add(flat, key if name == "bytes" else f"{key}/{name}", inner)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for each in value:
            _add(flat, key, each)
    else:
        flat[key] += value if isinstance(value, list) else [] if value is None else [value]


def first_of(patterns: Sequence[str], names: Collection[str], prefix: str = "") -> str | None:
    found = (
        n for p in patterns for n in names if re.fullmatch(f"(?i){re.escape(prefix)}(?:{p})", n)
    )
    return next(found, None)


def texts(values: list[Any], what: str) -> list[str]:
    decoded = (v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for v in values)
    return [text for value in decoded if (text := fields.text(value, what))]
