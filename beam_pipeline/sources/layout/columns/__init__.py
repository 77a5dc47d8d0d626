"""The one interpreter of columns, for CSV, JSONL, records and WebDataset's .json members.

Each of those turns a row into `cells.Values`. `first_rows` learns from the first rows what the
names leave open, and `reader` then reads every row. This module has the rules for names.
"""

import functools
import re
from collections.abc import Collection

from beam_pipeline.dataset import keys

# These are patterns for `matching`, of the names that say what a column holds.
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
    """Returns the names that match the first pattern that any of them matches."""
    for pattern in patterns:
        found = [name for name in names if re.fullmatch(pattern, plain(name))]
        if found:
            return found
    return []


def spelled(wanted: str, names: Collection[str]) -> str:
    """Returns the column that a flag means, in any case, or `wanted` if there is none."""
    for exact in (wanted, keys.COLUMN_PREFIX + wanted):
        if exact in names:
            return exact
    return next((name for name in names if plain(name) == plain(wanted)), wanted)
