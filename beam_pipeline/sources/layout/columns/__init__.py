"""Interprets the columns of CSV, JSONL, files of records and WebDataset's .json members.

Each of those formats turns a row into `cells.Values`. The module `first_rows` learns from the first
rows whatever the column names leave open, and `reader` then reads every row. This module has the
rules for matching column names.
"""

import functools
import re
from collections.abc import Collection

from beam_pipeline.dataset import keys

# Patterns for `matching`, best first: the usual names of label columns and of caption columns.
LABELS = (
    "(class|label|category)name",
    "labels?|class|classes|cls|category|categories|target|tags?|finelabel",
    "(class|label|category)(id|idx|index)|breed|species|diagnosis",
)
CAPTIONS = ("captions?[0-9]*", "text|txt|sentences?|comment|description|prompt")


@functools.lru_cache(maxsize=2**16)
def plain(name: str) -> str:
    """Returns a column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def matching(names: Collection[str], *patterns: str) -> list[str]:
    """Tries each pattern in turn, and returns the matches of the first that has any.

    A pattern must match the whole `plain` form of a name.
    """
    for pattern in patterns:
        matches = [name for name in names if re.fullmatch(pattern, plain(name))]
        if matches:
            return matches
    return []


def find_column(wanted: str, names: Collection[str]) -> str:
    """Returns the file's spelling of a column that a flag names, or `wanted` if it is absent.

    An exact match comes first. After that, case, spaces and punctuation are ignored.
    """
    for exact in (wanted, keys.COLUMN_PREFIX + wanted):
        if exact in names:
            return exact
    return next((name for name in names if plain(name) == plain(wanted)), wanted)
