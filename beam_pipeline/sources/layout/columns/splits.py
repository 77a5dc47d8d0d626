"""Finds the column that names each image's split, and reads it."""

from collections.abc import Callable, Collection
from typing import Any

from beam_pipeline import stops
from beam_pipeline.sample.split_names import TRAIN, VALIDATION
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout.columns import matching, plain

# A column with such a name always holds the split.
_SURE_NAMES = "split|mluse"
# A column with such a name may hold anything, so its values decide.
POSSIBLE_NAMES = "set|subset|partition|usage|dataset"
# This is fast.ai's column of true and false.
_IS_VALID = "isvalid"
IGNORE_COLUMN = stops.Way("To ignore that column", {"split_column": "none"})


def find_columns(names: Collection[str], names_a_split: Callable[[str], bool]) -> list[str]:
    """Returns the columns that may hold the split.

    `names_a_split` tells whether any of a column's first values is the name of a split.
    """
    sure = matching(names, _SURE_NAMES) + matching(names, _IS_VALID)
    return sure or list(filter(names_a_split, matching(names, POSSIBLE_NAMES)))


def only_column(path: str, candidates: list[str]) -> str | None:
    """Returns the only candidate for the split column, or None, and stops if there are several."""
    if len(candidates) > 1:
        ways = [stops.Way(f"If it is {name}", {"split_column": name}) for name in candidates]
        raise stops.stop(
            f"{path}: {' or '.join(candidates)} may be the split.",
            *ways,
            stops.Way("To ignore them", {"split_column": "none"}),
        )
    return candidates[0] if candidates else None


def read_split(value: Any, column: str, location: str) -> str | None:
    """Returns the split that a cell names, and stops if it names an unknown split.

    `location` is the cell's file and row, for the message.
    """
    try:
        if plain(column) == _IS_VALID:
            return VALIDATION if fields.boolean(value, column) else TRAIN
        return fields.split(value, column)
    except fields.ParseError as error:
        raise stops.stop(
            f"{location}: {error.args[0]}.",
            IGNORE_COLUMN,
            advice="To keep these splits, call them train, validation and test.",
        ) from None
