"""The rules for columns that tables, records and WebDataset's .json members share."""

import functools
import re
from collections.abc import Collection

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
