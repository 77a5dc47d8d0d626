"""The one form in which metadata crosses from stage to stage: a batch of columns, as bytes.

Beam spends more on an element than we do, and passes bytes on without a look inside. An item is
a named tuple. One that nests others brings a `plain` and a `from_plain`, to pickle faster.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NewType, TypeVar

Batch = NewType("Batch", bytes)
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


def pack(items: Sequence[Any]) -> Batch:
    """The items are of one class."""
    kind = type(items[0]) if items else tuple
    columns = zip(*map(getattr(kind, "plain", tuple), items), strict=True)
    return Batch(pickle.dumps((kind, *columns)))


def unpack(*batches: Batch) -> list[Any]:
    items: list[Any] = []
    for kind, *columns in map(pickle.loads, batches):
        items += map(getattr(kind, "from_plain", kind), *columns) if columns else ()
    return items


def deal(items: Iterable[_Item], key_of: Callable[[_Item], _Key]) -> list[tuple[_Key, Batch]]:
    """A batch for each key, to be grouped by it."""
    shares = defaultdict(list)
    for item in items:
        shares[key_of(item)].append(item)
    return [(key, pack(share)) for key, share in shares.items()]
