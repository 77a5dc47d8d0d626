"""Keeps a bucket's work files in a local scratch folder when one machine does the whole run."""

import contextlib
import hashlib
import os
import tempfile

from beam_pipeline.storage import disk

# The environment variable that says where scratch folders go.
VARIABLE = "SHARDWRIGHT_SCRATCH"
# The value of that variable that turns scratch folders off.
_DISABLED = "none"
# Unlike /tmp, this folder survives a restart and is not held in memory. The system still clears
# old files from it eventually.
_PERSISTENT_TEMP = "/var/tmp"
# These variables make the same URL lead to a different bucket, so they are part of a folder's key.
_ENDPOINT_VARIABLES = ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL")


def local_folder_for(folder: str, *, create: bool = False) -> str | None:
    """Returns the path of the local scratch folder that stands in for a bucket's folder.

    All of a user's scratch folders share one private parent folder, which `create` creates. Returns
    None if scratch folders are turned off, or if that parent is missing, is not writable or belongs
    to another user.
    """
    base = os.environ.get(VARIABLE) or os.environ.get("TMPDIR") or _default_base()
    if base == _DISABLED:
        return None
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    root = os.path.abspath(os.path.join(os.path.expanduser(base), f"shardwright-{user_id}"))
    with contextlib.suppress(OSError):
        if create:
            os.makedirs(root, 0o700, exist_ok=True)
        if os.lstat(root).st_uid == user_id and os.access(root, os.W_OK):
            key = repr((folder, *map(os.environ.get, _ENDPOINT_VARIABLES)))
            return os.path.join(root, hashlib.sha256(key.encode()).hexdigest()[:16])
    return None


def _default_base() -> str:
    if os.access(_PERSISTENT_TEMP, os.W_OK):
        return _PERSISTENT_TEMP
    return tempfile.gettempdir()


def bytes_to_keep_free(folder: str) -> int:
    """Returns how many bytes must stay free on the disk of a scratch folder.

    That is half of the space that would be free without the folder's files, so work files never
    take more than the other half.
    """
    available = disk.free_bytes(folder)
    for path, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                available += os.path.getsize(os.path.join(path, name))
    return available // 2


class ForOneMachine(str):
    """The path of a bucket's work folder that no other machine reads.

    The type tells `path_for_new_file` that the folder's files may be kept on this machine.
    """


def path_for_new_file(folder: str, name: str, size: int) -> str:
    """Returns the path at which to write a work file of up to about `size` bytes.

    The path is in the scratch folder if `folder` is a `ForOneMachine` and the disk has room.
    Otherwise it is in `folder`, and any scratch file of that name is deleted.
    """
    may_be_local = isinstance(folder, ForOneMachine)
    scratch_folder = local_folder_for(folder, create=may_be_local)
    if scratch_folder:
        scratch_path = f"{scratch_folder}/{name}"
        disk.remove_dead_drafts(scratch_folder)
        if may_be_local and disk.free_bytes(scratch_folder) - size > bytes_to_keep_free(
            scratch_folder
        ):
            return scratch_path
        # `find` would prefer an earlier run's scratch file to the new file in the bucket.
        with contextlib.suppress(OSError):
            os.unlink(scratch_path)
    return f"{folder}/{name}"


def find(folder: str, name: str) -> str:
    """Returns a work file's path: in the scratch folder if it is there, or else in `folder`."""
    scratch_folder = local_folder_for(folder)
    if scratch_folder and os.path.exists(f"{scratch_folder}/{name}"):
        return f"{scratch_folder}/{name}"
    return f"{folder}/{name}"
