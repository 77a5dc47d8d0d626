"""One way to list, read and write, wherever a path leads. `base.Backend` has the contract."""

import functools
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO, TypeVar

from beam_pipeline.storage.base import Backend, Children, Entry
from beam_pipeline.storage.local import LocalDisk

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Each is imported on first use, because a cloud's client takes 0.3 s. All else is a local path.
SCHEMES = {"gs": "beam_pipeline.storage.gcs:CloudStorage"}

_LOCAL = LocalDisk()
_REQUESTS_AT_ONCE = 32


@functools.cache
def _loaded(name: str) -> Backend:
    return pkgutil.resolve_name(name)()


def is_address(name: str) -> bool:
    """Whether it starts with one of the schemes."""
    scheme, mark, _ = name.partition("://")
    return bool(mark) and scheme in SCHEMES


def backend(path: str) -> Backend:
    return _loaded(SCHEMES[path.partition(":")[0]]) if is_address(path) else _LOCAL


def is_remote(path: str) -> bool:
    return backend(path).is_remote


def real_path(path: str) -> str:
    return backend(path).real_path(path)


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def stat(path: str) -> Entry | None:
    return backend(path).stat(path)


def children(folder: str, limit: int | None = None) -> Children:
    return backend(folder).children(folder, limit)


def walk(folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
    return backend(folder).walk(folder, start, end)


def read(path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
    return backend(path).read(path, start, end, version)


def open_stream(path: str) -> IO[bytes]:
    return backend(path).open(path)


def writer(
    path: str, *, replace: bool = False, durable: bool = True
) -> AbstractContextManager[IO[bytes]]:
    return backend(path).writer(path, replace=replace, durable=durable)


def write(path: str, data: bytes, *, replace: bool = False) -> None:
    with writer(path, replace=replace) as file:
        file.write(data)


def promote(source: str, target: str) -> None:
    backend(target).promote(source, target)


def checksum(path: str) -> str:
    return backend(path).checksum(path)


def delete(path: str, version: str = "") -> None:
    backend(path).delete(path, version)


def prune(folder: str) -> None:
    backend(folder).prune(folder)


def overlapped(call: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map` for calls that wait on storage: many at once, in order, in bounded memory."""
    remaining = iter(items)
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        while batch := list(itertools.islice(remaining, 8 * _REQUESTS_AT_ONCE)):
            yield from pool.map(call, batch)
    except Exception:
        # No write may land after the caller has seen the failure.
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
