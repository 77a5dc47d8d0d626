"""A way from a step back to the caller. Beam pickles every step, even one that runs right here."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

_alive: "weakref.WeakValueDictionary[str, Relay]" = weakref.WeakValueDictionary()


class Relay:
    """Unpickled in this process it calls the function; in any other, it does nothing."""

    def __init__(self, function: Callable[..., object] | None) -> None:
        self._function, self._key = function, uuid.uuid4().hex
        _alive[self._key] = self

    @property
    def is_connected(self) -> bool:
        return self._function is not None

    def send(self, *arguments: Any) -> Any:
        return self._function(*arguments) if self._function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._key,)


def _find(key: str) -> Relay:
    return _alive.get(key) or Relay(None)
