"""Represents a row as a list of values for each column, and holds facts about those columns."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from beam_pipeline.dataset import keys
from beam_pipeline.sources.formats.parsing import fields

# One row. Each column's name, or key, has a list of values, as in a `tf.train.Example`.
Values = dict[str, list[Any]]


class UnreadImage(NamedTuple):
    """A placeholder for an image whose bytes were skipped."""

    size: int


@dataclass
class Declared:
    """What a file, the files beside it and its first rows say about its columns."""

    # For each column of class numbers, the name of each number. A column with an empty dict is
    # still known to hold classes.
    classes: dict[str, dict[int, str]] = field(default_factory=dict)
    # The name of each number, from a list such as `classes.txt` that belongs to no single column.
    listed: dict[int, str] = field(default_factory=dict)
    image_columns: set[str] = field(default_factory=set)
    # Whether TFDS wrote the file. Its boxes are then fractions, with y first.
    is_tfds: bool = False
    # Whether the file is a table such as a CSV. A table exists to annotate images, so a column is
    # read if its meaning is likely. A record may hold any other facts about its image, so for
    # records the same evidence only makes the run stop and ask.
    is_table: bool = False
    decimal_comma: bool = False
    # The number that stands for no label. Hugging Face and TFDS use -1 in their test sets.
    no_label: int | None = -1

    # `FirstRows.learn` fills in the fields below.
    # The columns in which a value is the name of a split.
    split_keys: frozenset[str] = frozenset()
    # The number of classes, if each label is a list with a 0 or a 1 for every class.
    hot_width: int = 0
    # The label columns of a table, if they have no usual name.
    unnamed_labels: tuple[str, ...] = ()
    # Whether boxes are fractions of the image. It is None if the first rows have no box.
    has_fractions: bool | None = None

    def names(self, key: str) -> dict[int, str]:
        """Returns the class name for each number in a column.

        The `listed` names are used unless the column declares names that are not just numbers.
        """
        column_names = self.classes.get(key, {})
        listed = self.listed
        if key == keys.OBJECT_LABEL:
            # The Object Detection API counts classes from 1.
            listed = {number + 1: name for number, name in listed.items()}
        if listed and all(map(str.isdecimal, column_names.values())):
            return listed
        return column_names

    def hot_names(self, key: str) -> dict[int, str]:
        """Returns the class of each position in a multi-hot list."""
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
        return fields.normalize_integer(name) if self.is_table else name

    @functools.cached_property
    def _lists_numbers(self) -> bool:
        """Tells whether a listed class is named by a number, so that a number is no position."""
        return any(map(str.isdecimal, self.listed.values()))


def flattened(row: dict[str, Any]) -> Values:
    """Returns a nested row as a list of values for each key, such as `objects/bbox`.

    Such a key gets an entry for each object, whether the row has a list of dicts or a dict of
    lists. Empty cells get an empty list.
    """
    flat: Values = defaultdict(list)
    for name, value in row.items():
        _add(flat, name, value)
    return dict(flat)


def _add(flat: Values, key: str, value: Any, is_in_list: bool = False) -> None:
    """Adds a value to `flat` under `key`, and the values in a dict under keys like `key/name`.

    `is_in_list` says whether the value belongs to one item in a list of dicts.
    """
    if isinstance(value, dict):
        for name, inner in value.items():
            # Hugging Face stores an image as a dict with `bytes` and `path`.
            inner_key = key if name == "bytes" else f"{key}/{name}"
            _add(flat, inner_key, inner, is_in_list)
    elif not isinstance(value, list):
        is_empty = value is None or value == ""
        flat[key] += [] if is_empty else [value]
    elif value and isinstance(value[0], dict):
        for item in value:
            _add(flat, key, item, is_in_list=True)
    elif is_in_list and value and not isinstance(value[0], str | bytes):
        # The numbers of one object's box stay together.
        flat[key].append(value)
    else:
        flat[key] += value


def first_of(patterns: Sequence[str], names: Collection[str], prefix: str = "") -> str | None:
    """Returns the first name that matches the earliest possible pattern, or None.

    The whole name must be `prefix` followed by the pattern. Case is ignored, but unlike in
    `matching`, punctuation is not.
    """
    for pattern in patterns:
        whole_pattern = f"(?i){re.escape(prefix)}(?:{pattern})"
        for name in names:
            if re.fullmatch(whole_pattern, name):
                return name
    return None


def texts(values: list[Any], what: str) -> list[str]:
    """Returns the values as text, without the empty ones. `what` names them in a ParseError."""
    result = []
    for value in values:
        if isinstance(value, bytes):
            value = value.decode(errors="backslashreplace")
        text = fields.text(value, what)
        if text:
            result.append(text)
    return result
