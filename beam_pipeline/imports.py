"""Keeps libraries from importing optional packages that are slow to import and never used."""

import contextlib
import importlib.util
import sys
from collections.abc import Collection, Iterator


def is_installed(module: str) -> bool:
    """Returns whether a top-level module is installed, without importing it."""
    return importlib.util.find_spec(module) is not None


class _Hider:
    """An import hook that makes some modules look absent."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: object) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextlib.contextmanager
def hiding(*names: str) -> Iterator[None]:
    """Makes these modules look absent until the block ends, unless they are imported already.

    A library that is imported in the block remembers their absence. So use this only in a process
    that Shardwright owns, and never in that of an API user.
    """
    hider = _Hider(names)
    sys.meta_path.insert(0, hider)
    try:
        yield
    finally:
        sys.meta_path.remove(hider)


def keep_arrow_from_importing_pandas() -> None:
    """Saves the import of pandas, which Arrow seeks only once, when it makes its first array."""
    import pyarrow as pa

    with hiding("pandas"):
        pa.array([0])
