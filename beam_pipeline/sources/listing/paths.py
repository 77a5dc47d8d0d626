"""Functions for paths with forward slashes, which may be local paths or addresses in a bucket."""

import posixpath
import re

from beam_pipeline import storage
from beam_pipeline.sample.split_names import split_named

# The start of an absolute path: a scheme, a Windows drive or a slash.
_ANCHOR = re.compile(r"\w+://|[A-Za-z]:/|/")
# Splits any path into its scheme and bucket, which may be empty, and the rest.
_BUCKET_AND_PATH = re.compile(r"(\w+://[^/]*|)(.*)", re.DOTALL)


def is_absolute(name: str) -> bool:
    """Returns whether a path is absolute on any system, as a Windows table may be read on Linux."""
    return _ANCHOR.match(name) is not None


def parts(name: str) -> list[str]:
    """Returns the folder and file names of a normalized path, without its scheme or drive."""
    anchor = _ANCHOR.match(name)
    if anchor:
        name = name[anchor.end() :]
    return posixpath.normpath(name).split("/")


def resolve(folder: str, name: str) -> str:
    """Returns `name` joined to `folder` and normalized, without a final slash.

    `..` cannot leave a bucket, just as it cannot leave the root of a disk.
    """
    match = _BUCKET_AND_PATH.fullmatch(folder)
    assert match
    bucket, path = match.groups()
    return bucket + posixpath.normpath(storage.join(path, name)).rstrip("/")


def parent(path: str) -> str:
    """Returns the folder that holds `path`."""
    return resolve(path, "..")


def is_inside(path: str, folder: str) -> bool:
    """Returns whether `path` is `folder` or lies below it, judging by the text alone."""
    return f"{path}/".startswith(storage.join(folder, ""))


def id_start(uri: str, *roots: str) -> int:
    """Returns the index in `uri` at which the image's id starts.

    The id is the path relative to the first root that holds the image. If none does, returns 0.
    """
    for root in roots:
        prefix = root.rstrip("/") + "/"
        if f"{uri}/".startswith(prefix):
            return len(prefix)
    return 0


def common_folder(uris: list[str]) -> str:
    """Returns the deepest folder that holds all of these files.

    `posixpath.commonpath` does not work here, because it would take a slash out of `gs://`.
    """
    # What the first and the last path in sorted order share, all paths share.
    first_folders = min(uris).split("/")[:-1]
    last_folders = max(uris).split("/")[:-1]
    shared = []
    for first, last in zip(first_folders, last_folders, strict=False):
        if first != last:
            break
        shared.append(first)
    return "/".join(shared)


def outermost(folders: list[str]) -> list[str]:
    """Returns the distinct folders, sorted, without those that lie inside another of them."""
    distinct = sorted(set(folders))

    def is_nested(folder: str) -> bool:
        return any(folder != other and is_inside(folder, other) for other in distinct)

    return [folder for folder in distinct if not is_nested(folder)]


def split_of_folders(relative_path: str) -> str | None:
    """Returns the split of the first folder in a file's path that is named for one, or None."""
    folders = relative_path.split("/")[:-1]
    return next(filter(None, map(split_named, folders)), None)
