"""Lets a step call a function in the process that built the graph.

Beam pickles every step, even one that runs in the same process. A step that held a callback
directly would therefore call a copy of it.
"""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

# The relays that exist in this process, by their keys.
_relays: "weakref.WeakValueDictionary[str, Relay]" = weakref.WeakValueDictionary()


class Relay:
    """A reference to a function that keeps its identity through pickling.

    In the process that created it, an unpickled relay calls the original function, as long as the
    original relay is still referenced. In any other process it does nothing.
    """

    def __init__(self, function: Callable[..., object] | None) -> None:
        self._function = function
        self._key = uuid.uuid4().hex
        _relays[self._key] = self

    @property
    def is_connected(self) -> bool:
        """Returns whether `send` reaches a function in this process."""
        return self._function is not None

    def send(self, *arguments: Any) -> Any:
        """Calls the function and returns its result, or returns None if it is out of reach."""
        if not self._function:
            return None
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_relay, (self._key,)


def _find_relay(key: str) -> Relay:
    return _relays.get(key) or Relay(None)
