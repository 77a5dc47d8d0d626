"""Lists, reads and writes files in the same way on a local disk and in a bucket.

Each function picks the backend from the scheme of its path. `base.Backend` documents the
operations that every backend provides.
"""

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

# The backend class of each URL scheme. It is imported on first use, because importing a cloud's
# client takes 0.3 s. A path without one of these schemes is a local path.
SCHEMES = {"gs": "beam_pipeline.storage.gcs:CloudStorage", "s3": "beam_pipeline.storage.s3:S3"}

# The active `mount.Mount`, or None. It is set only in code that runs under `Mount.serving`.
MOUNTED: contextvars.ContextVar[Any] = contextvars.ContextVar("mounted", default=None)

_LOCAL = LocalDisk()
_REQUESTS_AT_ONCE = 32
# How far `parallel_map` may run ahead of its consumer.
_MAX_PENDING_CALLS = 8 * _REQUESTS_AT_ONCE


@functools.cache
def _load_backend(class_path: str) -> Backend:
    return pkgutil.resolve_name(class_path)()


def is_address(name: str) -> bool:
    """Returns whether a name is a URL with one of the `SCHEMES`, such as `gs://bucket/folder`."""
    scheme, separator, _ = name.partition("://")
    return bool(separator) and scheme in SCHEMES


def backend(path: str) -> Backend:
    """Returns the backend for a path's scheme, or the local disk if it has no known scheme."""
    if not is_address(path):
        return _LOCAL
    scheme = path.partition(":")[0]
    return _load_backend(SCHEMES[scheme])


def is_remote(path: str) -> bool:
    """Returns whether a path is on remote storage, such as a bucket."""
    return backend(path).is_remote


def join(folder: str, *names: str) -> str:
    """Returns the folder and the names joined with slashes, for local paths and URLs alike."""
    return "/".join((folder.rstrip("/"), *names))


def _dispatch_by_path(
    method: Callable[Concatenate[Backend, str, _Arguments], _Result],
) -> Callable[Concatenate[str, _Arguments], _Result]:
    """Returns a function that calls a `Backend` method on the backend of its first argument.

    An active mount takes the call in place of the backend, if it has a method of that name.
    """
    name = method.__name__

    def call(path: str, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        mounted = MOUNTED.get()
        handler = mounted if hasattr(mounted, name) else backend(path)
        return getattr(handler, name)(path, *args, **kwargs)

    return call


real_path = _dispatch_by_path(Backend.real_path)
stat = _dispatch_by_path(Backend.stat)
is_gzipped = _dispatch_by_path(Backend.is_gzipped)
children = _dispatch_by_path(Backend.children)
walk = _dispatch_by_path(Backend.walk)
read = _dispatch_by_path(Backend.read)
open_stream = _dispatch_by_path(Backend.open)
writer = _dispatch_by_path(Backend.writer)
promote = _dispatch_by_path(Backend.promote)
replace = _dispatch_by_path(Backend.replace)
checksum = _dispatch_by_path(Backend.checksum)
delete = _dispatch_by_path(Backend.delete)
prune = _dispatch_by_path(Backend.prune)


def write(path: str, data: bytes, *, replace: bool = False) -> None:
    """Writes a whole file atomically.

    Raises AlreadyExistsError if the file exists, unless `replace` is set.
    """
    with writer(path, replace=replace) as file:
        file.write(data)


def link(source: str, target: str, version: str) -> bool:
    """Makes `source` also available as `target` without reading it, as `Backend.link` does.

    Returns False if that is not possible, for example between two different backends.
    """
    return backend(source) is backend(target) and backend(source).link(source, target, version)


def copy(source: str, target: str, *, durable: bool = True) -> None:
    """Copies a file between any two backends, and replaces the target if it exists.

    The bytes pass through this process.
    """
    with open_stream(source) as stream, writer(target, replace=True, durable=durable) as file:
        shutil.copyfileobj(stream, file)


def parallel_map(
    call: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int = _REQUESTS_AT_ONCE
) -> Iterator[_Result]:
    """Yields `call(item)` for each item in order, with up to `at_once` calls running in threads.

    It is meant for calls that wait on storage. Only a bounded number of results is held in memory.
    The threads see the caller's mount.
    """
    pool = ThreadPoolExecutor(
        at_once, thread_name_prefix="storage", initializer=MOUNTED.set, initargs=(MOUNTED.get(),)
    )
    try:
        for future in look_ahead(lambda item: pool.submit(call, item), items, _MAX_PENDING_CALLS):
            yield future.result()
    except Exception:
        # Wait for the running calls, so that no write lands after the caller has seen the failure.
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
