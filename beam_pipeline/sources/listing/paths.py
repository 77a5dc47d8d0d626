"""Paths as annotation files spell them."""

import itertools
import posixpath
import re

from beam_pipeline import storage
from beam_pipeline.sample.split_names import split_named

_ANCHOR = re.compile(r"\w+://|[A-Za-z]:/|/")


def is_absolute(name: str) -> bool:
    """On any system: a table from Windows is read on Linux."""
    return _ANCHOR.match(name) is not None


def parts(name: str) -> list[str]:
    anchor = _ANCHOR.match(name)
    return posixpath.normpath(name[anchor.end() :] if anchor else name).split("/")


def resolve(folder: str, name: str) -> str:
    """`..` cannot leave a bucket, as it cannot leave the root of a disk."""
    bucket, path = re.fullmatch(r"(\w+://[^/]*|)(.*)", folder, re.DOTALL).groups()  # type: ignore[union-attr]
    return bucket + posixpath.normpath(storage.join(path, name)).rstrip("/")


def parent(path: str) -> str:
    return resolve(path, "..")


def is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(storage.join(folder, ""))


def id_start(uri: str, *roots: str) -> int:
    """An id is relative to the first of the roots that holds the image."""
    for root in roots:
        if f"{uri}/".startswith(prefix := root.rstrip("/") + "/"):
            return len(prefix)
    return 0


def common_folder(uris: list[str]) -> str:
    """`commonpath` would take a slash out of `gs://`."""
    first, last = min(uris).split("/")[:-1], max(uris).split("/")[:-1]
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return "/".join(name for name, _ in shared)


def outermost(folders: list[str]) -> list[str]:
    distinct = sorted(set(folders))
    return [a for a in distinct if not any(a != b and is_inside(a, b) for b in distinct)]


def split_in(relative_path: str) -> str | None:
    """The split that a file's folders name."""
    return next(filter(None, map(split_named, relative_path.split("/")[:-1])), None)
