"""A row as lists of values by column, and what is known about the columns of its file."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from beam_pipeline.dataset import keys
from beam_pipeline.sources.formats.parsing import fields

# Each key has a list, as in a `tf.train.Example`.
Values = dict[str, list[Any]]


class UnreadImage(NamedTuple):
    """Stands for a picture that was passed over."""

    size: int


@dataclass
class Declared:
    """What a file, the files beside it and its first rows say about its columns."""

    # The name of each number. A key without any is still one of classes.
    classes: dict[str, dict[int, str]] = field(default_factory=dict)
    # From a list that names no key.
    listed: dict[int, str] = field(default_factory=dict)
    image_columns: set[str] = field(default_factory=set)
    # Its boxes are fractions, with y first.
    is_tfds: bool = False
    # A table exists to annotate, so its columns are read where their meaning is likely. A record
    # may hold any other facts about its image, so there the same evidence is a reason to ask.
    is_table: bool = False
    decimal_comma: bool = False
    # The number that stands for no label. Hugging Face and TFDS hide a test set's answers so.
    no_label: int | None = -1

    # The first rows show the rest. These are the columns with a value that names a split.
    split_keys: frozenset[str] = frozenset()
    # The number of classes, if each label is a list with a 0 or a 1 for every class.
    hot_width: int = 0
    # The label columns of a table, if they have no usual name.
    unnamed_labels: tuple[str, ...] = ()
    # Whether boxes are fractions of the image. It is None if the first rows have no box.
    has_fractions: bool | None = None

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
        """Returns the name of the class that a cell gives by its number or its name."""
        what = key or "a class"
        if type(value) is int and not (self.is_table and self._lists_numbers):
            name = fields.class_by_number(value, self.names(key))
            return fields.class_name(name, what)
        name = fields.class_name("".join(texts([value], what)), what)
        # A table has no types, so its `1.0` is the number that pandas wrote.
        return fields.whole(name) if self.is_table else name

    @functools.cached_property
    def _lists_numbers(self) -> bool:
        """Whether some listed classes are called by numbers, which are then not their places."""
        return any(map(str.isdecimal, self.listed.values()))


def flattened(row: dict[str, Any]) -> Values:
    """`objects/bbox` has an entry for each object, however the row nests them."""
    flat: Values = defaultdict(list)
    for name, value in row.items():
        _add(flat, name, value)
    return dict(flat)


def _add(flat: Values, key: str, value: Any, is_in_list: bool = False) -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            _add(flat, key if name == "bytes" else f"{key}/{name}", inner, is_in_list)
    elif not isinstance(value, list):
        flat[key] += [] if value is None or value == "" else [value]
    elif value and isinstance(value[0], dict):
        for each in value:
            _add(flat, key, each, True)
    elif is_in_list and value and not isinstance(value[0], str | bytes):
        # The numbers of one object's box stay together.
        flat[key].append(value)
    else:
        flat[key] += value


def first_of(patterns: Sequence[str], names: Collection[str], prefix: str = "") -> str | None:
    found = (
        n for p in patterns for n in names if re.fullmatch(f"(?i){re.escape(prefix)}(?:{p})", n)
    )
    return next(found, None)


def texts(values: list[Any], what: str) -> list[str]:
    decoded = (v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for v in values)
    return [text for value in decoded if (text := fields.text(value, what))]
