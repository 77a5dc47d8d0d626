"""One way to list, read and write, wherever a path leads. `base.Backend` has the contract."""

import contextvars
import functools
import pkgutil
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from beam_pipeline.storage.base import Backend
from beam_pipeline.storage.local import LocalDisk
from beam_pipeline.threads import look_ahead

_Arguments = ParamSpec("_Arguments")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Each is imported on first use, because a cloud's client takes 0.3 s. All else is a local path.
SCHEMES = {"gs": "beam_pipeline.storage.gcs:CloudStorage", "s3": "beam_pipeline.storage.s3:S3"}

# A `mount.Mount`, in the code that it serves.
MOUNTED: contextvars.ContextVar[Any] = contextvars.ContextVar("mounted", default=None)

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


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def _by_path(
    method: Callable[Concatenate[Backend, str, _Arguments], _Result],
) -> Callable[Concatenate[str, _Arguments], _Result]:
    """The method, of whichever backend its first argument leads to."""
    name = method.__name__

    def call(path: str, /, *more: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        mounted = MOUNTED.get()
        return getattr(mounted if hasattr(mounted, name) else backend(path), name)(
            path, *more, **named
        )

    return call


real_path = _by_path(Backend.real_path)
stat = _by_path(Backend.stat)
is_gzipped = _by_path(Backend.is_gzipped)
children = _by_path(Backend.children)
walk = _by_path(Backend.walk)
read = _by_path(Backend.read)
open_stream = _by_path(Backend.open)
writer = _by_path(Backend.writer)
promote = _by_path(Backend.promote)
checksum = _by_path(Backend.checksum)
delete = _by_path(Backend.delete)
prune = _by_path(Backend.prune)


def write(path: str, data: bytes, *, replace: bool = False) -> None:
    with writer(path, replace=replace) as file:
        file.write(data)


def link(source: str, target: str, version: str) -> bool:
    return backend(source) is backend(target) and backend(source).link(source, target, version)


def copy(source: str, target: str, *, durable: bool = True) -> None:
    """Through this process, from any backend to any other. It replaces what is there."""
    with open_stream(source) as stream, writer(target, replace=True, durable=durable) as file:
        shutil.copyfileobj(stream, file)


def parallel_map(
    call: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int = _REQUESTS_AT_ONCE
) -> Iterator[_Result]:
    """`map` for calls that wait on storage: many at once, in order, in bounded memory."""
    pool = ThreadPoolExecutor(at_once, "storage", MOUNTED.set, (MOUNTED.get(),))
    try:
        for future in look_ahead(
            lambda item: pool.submit(call, item), items, 8 * _REQUESTS_AT_ONCE
        ):
            yield future.result()
    except Exception:
        # No write may land after the caller has seen the failure.
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
