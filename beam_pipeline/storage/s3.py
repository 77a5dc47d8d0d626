"""The storage backend for Amazon S3, and for other stores that speak its protocol.

It uses two clients, obstore and boto3. `s3_clients` explains why.
"""

import contextlib
import math
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from beam_pipeline import storage
from beam_pipeline.errors import AlreadyExistsError, ChangedError, NotFoundError, StorageError
from beam_pipeline.storage import gzip_encoding, local
from beam_pipeline.storage.base import Children, Entry, sorted_children
from beam_pipeline.storage.crc import checksum_of
from beam_pipeline.storage.range_reader import open_object
from beam_pipeline.storage.s3_clients import Clients, clients_of, explained, obstore, status_of

# The buffer size of streams, and the largest file that is uploaded in a single request.
_CHUNK_BYTES = 8 * 2**20
_KEYS_PER_PAGE = 1000
# The most bytes that S3 copies in one request.
_LARGEST_COPY = 5 * 10**9
# The most parts that S3 allows for one object.
_MAX_PARTS = 10_000
_COPY_PART_BYTES = 512 * 2**20
_PARTS_AT_ONCE = 4
# The fields of an object's metadata that a copy in parts must repeat to keep its encryption.
_ENCRYPTION_FIELDS = ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled")
_LAST_CHARACTER = chr(sys.maxunicode)
# Matches a key with an empty path segment, a segment . or .., or a control character. obstore
# either refuses such a key or reads a different object.
_NEEDS_BOTO3 = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")


def _split(path: str) -> tuple[str, str]:
    """Returns the bucket and the key in an `s3://` URL, without trailing slashes."""
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return bucket, key.rstrip("/")


def _clients_and_key(path: str) -> tuple[Clients, str]:
    bucket, key = _split(path)
    return clients_of(bucket), key


def _store_and_key(path: str) -> tuple[Any, str]:
    """Returns the first two arguments of each of obstore's functions."""
    clients, key = _clients_and_key(path)
    return clients.store, key


def _just_before(name: str) -> str:
    """Returns a string that sorts shortly before `name`, because S3 lists only *after* a key."""
    stem = name[:-1]
    previous = ord(name[-1]) - 1
    is_control = previous < ord(" ") or 0x7F <= previous <= 0x9F
    is_surrogate = 0xD800 <= previous < 0xE000
    if is_control or is_surrogate:
        return stem
    return stem + chr(previous) + _LAST_CHARACTER


def _list_pages(folder: str, start: str = "", **arguments: str) -> Iterator[Children]:
    """Yields the pages of a folder's listing, from `start` or shortly before it.

    Names are relative to the folder, and the names of subfolders keep their trailing slash.
    """
    with explained("list", folder):
        clients, key = _clients_and_key(folder)
        prefix = f"{key}/" if key else ""
        if start:
            start_after = prefix + _just_before(start)
            if start_after:
                arguments["StartAfter"] = start_after
        paginator = clients.boto3.get_paginator("list_objects_v2")
        pages = paginator.paginate(
            **clients.bucket_arguments, Prefix=prefix, MaxKeys=_KEYS_PER_PAGE, **arguments
        )
        prefix_length = len(prefix)
        for page in pages:
            folders = [item["Prefix"][prefix_length:] for item in page.get("CommonPrefixes", ())]
            files = [
                Entry(item["Key"][prefix_length:], item["Size"], item.get("ETag", "").strip('"'))
                for item in page.get("Contents", ())
                if item["Key"] != prefix
            ]
            yield Children(folders, files)


def _get(path: str, start: int, end: int | None, version: str) -> tuple[bytes, str | None]:
    """Returns the stored bytes of an object or a range, and the object's content encoding."""
    clients, key = _clients_and_key(path)
    is_whole = not start and end is None
    if _NEEDS_BOTO3.search(key):
        arguments = {}
        if version:
            arguments["IfMatch"] = f'"{version}"'
        if not is_whole:
            last_byte = "" if end is None else end - 1
            arguments["Range"] = f"bytes={start}-{last_byte}"
        response = clients.boto3.get_object(**clients.bucket_arguments, Key=key, **arguments)
        return response["Body"].read(), response.get("ContentEncoding")
    options: Any = {}
    if version:
        options["if_match"] = f'"{version}"'
    if not is_whole:
        options["range"] = {"offset": start} if end is None else (start, end)
    result = obstore.get(clients.store, key, options=options)
    encoding = result.attributes.get("Content-Encoding")
    return bytes(result.bytes()), encoding


def _head(path: str) -> tuple[Entry, str | None]:
    """Returns the object's entry and its content encoding."""
    clients, key = _clients_and_key(path)
    if _NEEDS_BOTO3.search(key):
        response = clients.boto3.head_object(**clients.bucket_arguments, Key=key)
        size = response["ContentLength"]
        etag = response["ETag"]
        encoding = response.get("ContentEncoding")
    else:
        result = obstore.get(clients.store, key, options={"head": True})
        size = result.meta["size"]
        etag = result.meta["e_tag"] or ""
        encoding = result.attributes.get("Content-Encoding")
    return Entry(key.rpartition("/")[2], size, etag.strip('"')), encoding


def _copy_in_parts(source: str, target: str) -> None:
    """Copies an object on the server. The target appears whole, and only if its name is free."""
    clients, source_key = _clients_and_key(source)
    client = clients.boto3
    source_bucket, _ = _split(source)
    _, target_key = _split(target)
    metadata = client.head_object(**clients.bucket_arguments, Key=source_key)
    size = metadata["ContentLength"]
    part_size = max(_COPY_PART_BYTES, math.ceil(size / _MAX_PARTS))
    encryption = {name: metadata[name] for name in _ENCRYPTION_FIELDS if name in metadata}
    target_arguments = {**clients.bucket_arguments, "Key": target_key}
    upload_id = client.create_multipart_upload(**target_arguments, **encryption)["UploadId"]
    upload_arguments = {**target_arguments, "UploadId": upload_id}

    def copy_part(start: int) -> dict[str, Any]:
        """Copies the part that begins at byte `start`, and returns its number and ETag."""
        number = start // part_size + 1
        response = client.upload_part_copy(
            **upload_arguments,
            PartNumber=number,
            CopySource={"Bucket": source_bucket, "Key": source_key},
            CopySourceIfMatch=metadata["ETag"],
            CopySourceRange=f"bytes={start}-{min(size, start + part_size) - 1}",
        )
        return {"PartNumber": number, "ETag": response["CopyPartResult"]["ETag"]}

    try:
        parts = list(storage.parallel_map(copy_part, range(0, size, part_size), _PARTS_AT_ONCE))
        client.complete_multipart_upload(
            **upload_arguments, MultipartUpload={"Parts": parts}, IfNoneMatch="*"
        )
    except BaseException:
        # The parts of an unfinished upload are billed, and no listing shows them.
        with contextlib.suppress(StorageError), explained("delete", target):
            client.abort_multipart_upload(**upload_arguments)
        raise


def _is_failed_precondition(error: Exception) -> bool:
    obstore_errors = obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError
    return isinstance(error, obstore_errors) or status_of(error) == 412


@contextlib.contextmanager
def _creating(path: str) -> Iterator[None]:
    """Explains the errors of a write, and turns a failed precondition into AlreadyExistsError."""
    with explained("write", path):
        try:
            yield
        except Exception as error:
            if _is_failed_precondition(error):
                raise AlreadyExistsError(f"{path} already exists.") from None
            raise


def _put(path: str, data: bytes, replace: bool) -> None:
    """Uploads an object in one request. Without `replace`, the object must not exist yet."""
    with _creating(path):
        mode: Any = "overwrite" if replace else "create"
        obstore.put(*_store_and_key(path), data, mode=mode, use_multipart=False)


class S3:
    """The `Backend` for `s3://` URLs. An object's version is its ETag."""

    is_remote = True
    lists_ranges = True
    versions_follow_bytes = True
    takes_google_accounts = False

    def normalized(self, path: str) -> str:
        """Returns the URL without trailing slashes. Raises ValueError if it names no bucket."""
        if not re.match(r"s3://[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?(/|$)", path):
            raise ValueError("a bucket address looks like s3://bucket/folder")
        return path.rstrip("/")

    def real_path(self, path: str) -> str:
        """Returns the path unchanged, because a bucket has no symbolic links."""
        return path

    def stat(self, path: str) -> Entry | None:
        """Returns the object's entry, or None if there is no such object."""
        entry, _ = self._entry_and_encoding(path)
        return entry

    def is_gzipped(self, path: str) -> bool:
        """Returns whether the object exists and is stored with `Content-Encoding: gzip`."""
        _, encoding = self._entry_and_encoding(path)
        return gzip_encoding.is_gzip(encoding)

    def _entry_and_encoding(self, path: str) -> tuple[Entry | None, str | None]:
        """Returns an object's entry and content encoding. Both are None if it does not exist."""
        _, key = _split(path)
        if key and not path.endswith("/"):
            with contextlib.suppress(NotFoundError), explained("read", path):
                return _head(path)
        return None, None

    def children(self, folder: str, limit: int | None = None) -> Children:
        """Returns the first `limit` subfolders and objects directly in a folder, sorted by name."""
        entries: dict[str, Entry | None] = {}
        for page in _list_pages(folder, Delimiter="/"):
            entries |= {entry.name: entry for entry in page.files}
            entries |= dict.fromkeys(page.folders)
            if limit is not None and len(entries) >= limit:
                break
        return sorted_children(entries, limit)

    def walk(self, folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
        """Yields the objects below a folder in order of name, from `start` up to before `end`."""
        for page in _list_pages(folder, start):
            for entry in page.files:
                if end and entry.name >= end:
                    return
                if entry.name >= start:
                    yield entry

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
        """Returns the bytes of an object or of a range of it, as `Backend.read` describes.

        `gzip_encoding` explains how an object with `Content-Encoding: gzip` is read.
        """
        if end is not None and end <= start:
            return b""
        try:
            with explained("read", path):
                data, encoding = self._download(path, start, end, version)
        except NotFoundError:
            if version:
                raise ChangedError.at(path) from None
            raise
        if gzip_encoding.is_gzip(encoding):
            return gzip_encoding.read(path, data, (start, end), version, self.open)
        return data

    def _download(
        self, path: str, start: int, end: int | None, version: str
    ) -> tuple[bytes, str | None]:
        """Returns the stored bytes and the content encoding. A range past the end has no bytes."""
        try:
            return _get(path, start, end, version)
        except Exception as error:
            if _is_failed_precondition(error):
                raise ChangedError.at(path) from None
            if status_of(error) == 416 or "416 Range Not Satisfiable" in str(error):
                _, encoding = self._entry_and_encoding(path)
                return b"", encoding
            raise

    def open(self, path: str) -> IO[bytes]:
        """Opens a seekable stream of the object's current version, and undoes a gzip encoding."""
        entry, encoding = self._entry_and_encoding(path)
        stream = open_object(path, entry, self.read, _CHUNK_BYTES)
        if gzip_encoding.is_gzip(encoding):
            return gzip_encoding.open_decompressed(path, stream)
        return stream

    @contextlib.contextmanager
    def writer(
        self, path: str, *, replace: bool = False, durable: bool = True
    ) -> Iterator[IO[bytes]]:
        """Yields a temporary file, and uploads its contents as the object when the block ends.

        Raises AlreadyExistsError if the object exists, unless `replace` is set.
        """
        with (
            local.explained("buffer, in the temporary folder,", path),
            tempfile.SpooledTemporaryFile(_CHUNK_BYTES) as spill_file,
        ):
            yield spill_file
            size = spill_file.tell()
            spill_file.seek(0)
            if size <= _CHUNK_BYTES:
                _put(path, spill_file.read(), replace)
                return
            # obstore cannot make an upload in parts conditional, so this check is not atomic. That
            # is safe, because files this large are written under unique names.
            if not replace and self.stat(path):
                raise AlreadyExistsError(f"{path} already exists.")
            part_size = max(_CHUNK_BYTES, math.ceil(size / _MAX_PARTS))
            with explained("write", path):
                store, key = _store_and_key(path)
                obstore.put(store, key, spill_file, chunk_size=part_size, max_concurrency=2)

    def promote(self, source: str, target: str) -> None:
        """Copies an object within its bucket. Raises AlreadyExistsError if the target exists."""
        entry = self.stat(source)
        # A small object is downloaded and uploaded again, because more stores honour "only if
        # absent" on a plain upload than on a copy.
        if not entry or entry.size <= _CHUNK_BYTES:
            _put(target, self.read(source), replace=False)
            return
        _, target_key = _split(target)
        with _creating(target):
            if entry.size > _LARGEST_COPY:
                _copy_in_parts(source, target)
            else:
                obstore.copy(*_store_and_key(source), target_key, overwrite=False)

    def replace(self, source: str, target: str) -> None:
        """Copies an object within its bucket, whether or not the target exists."""
        _, target_key = _split(target)
        with explained("write", target):
            obstore.copy(*_store_and_key(source), target_key)

    def link(self, source: str, target: str, version: str) -> bool:
        """Copies an object on the server, and returns False if the target is in another bucket.

        Raises ChangedError if, after the copy, the source has another version or is gone.
        """
        source_bucket, _ = _split(source)
        target_bucket, target_key = _split(target)
        if source_bucket != target_bucket:
            return False
        entry = self.stat(source)
        # The target's name is new, so it can exist only through this call's own first attempt. A
        # missing source is reported below.
        with contextlib.suppress(NotFoundError, AlreadyExistsError), _creating(target):
            if entry and entry.size > _LARGEST_COPY:
                _copy_in_parts(source, target)
            else:
                obstore.copy(*_store_and_key(source), target_key)
        entry_after_copy = self.stat(source)
        if not (entry_after_copy and entry_after_copy.is_at(version)):
            raise ChangedError.at(source)
        return True

    def checksum(self, path: str) -> str:
        """Downloads the object, and returns its CRC-32C as eight hex digits.

        S3 stores no checksum of this kind unless the upload asked for one.
        """
        with self.open(path) as stream:
            return checksum_of(stream)

    def delete(self, path: str, version: str = "") -> None:
        """Deletes an object, unless it is gone already or does not have the given version."""
        if version:
            entry = self.stat(path)
            if not (entry and entry.is_at(version)):
                return
        with contextlib.suppress(NotFoundError), explained("delete", path):
            obstore.delete(*_store_and_key(path))

    def prune(self, folder: str) -> None:
        """Does nothing, because a bucket's folders exist only in the names of its objects."""
