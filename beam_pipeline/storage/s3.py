"""Amazon S3 and the stores that speak its protocol. `s3_clients` says why it takes two clients."""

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
from beam_pipeline.storage.base import Children, Entry
from beam_pipeline.storage.crc import checksum_of
from beam_pipeline.storage.range_reader import open_object
from beam_pipeline.storage.s3_clients import Clients, clients_of, explained, obstore, status_of

_CHUNK = 8 * 2**20
_PAGE = 1000
# S3 copies no more than this in one request, and an object has no more parts than that.
_LARGEST_COPY, _MOST_PARTS = 5 * 10**9, 10_000
_COPY_PART, _PARTS_AT_ONCE = 512 * 2**20, 4
_ENCRYPTION = ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled")
_LAST_CHARACTER = chr(sys.maxunicode)
# obstore refuses these keys, or reads another: an empty step, . or .., or a control character.
_BEYOND_OBSTORE = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")


def _split(path: str) -> tuple[str, str]:
    bucket, _, name = path.removeprefix("s3://").partition("/")
    return bucket, name.rstrip("/")


def _locate(path: str) -> tuple[Clients, str]:
    bucket, name = _split(path)
    return clients_of(bucket), name


def _at(path: str) -> tuple[Any, str]:
    """Returns the store and the name, which is how each of obstore's functions starts."""
    clients, name = _locate(path)
    return clients.store, name


def _just_before(name: str) -> str:
    """A listing starts after its offset."""
    last = ord(name[-1]) - 1
    is_valid = last >= ord(" ") and not 0x7F <= last <= 0x9F and not 0xD800 <= last < 0xE000
    return name[:-1] + chr(last) + _LAST_CHARACTER if is_valid else name[:-1]


def _pages(folder: str, start: str = "", **more: str) -> Iterator[Children]:
    """Lists a folder from about `start`. Names are relative to it, and folders keep their slash."""
    with explained("list", folder):
        clients, name = _locate(folder)
        prefix = name and f"{name}/"
        if start and (offset := prefix + _just_before(start)):
            more["StartAfter"] = offset
        paginator = clients.boto3.get_paginator("list_objects_v2")
        for page in paginator.paginate(**clients.bucket, Prefix=prefix, MaxKeys=_PAGE, **more):
            folders = [each["Prefix"][len(prefix) :] for each in page.get("CommonPrefixes", ())]
            files = [
                Entry(each["Key"][len(prefix) :], each["Size"], each.get("ETag", "").strip('"'))
                for each in page.get("Contents", ())
                if each["Key"] != prefix
            ]
            yield Children(folders, files)


def _get(path: str, start: int, end: int | None, version: str) -> tuple[bytes, str | None]:
    """Returns the stored bytes and their content encoding."""
    clients, name = _locate(path)
    is_whole = not start and end is None
    if _BEYOND_OBSTORE.search(name):
        arguments = {"IfMatch": f'"{version}"'} if version else {}
        if not is_whole:
            arguments["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        answer = clients.boto3.get_object(**clients.bucket, Key=name, **arguments)
        return answer["Body"].read(), answer.get("ContentEncoding")
    options: Any = {"if_match": f'"{version}"'} if version else {}
    if not is_whole:
        options["range"] = {"offset": start} if end is None else (start, end)
    found = obstore.get(clients.store, name, options=options)
    encoding = found.attributes.get("Content-Encoding")
    return bytes(found.bytes()), encoding


def _head(path: str) -> tuple[Entry, str | None]:
    """Returns the object's entry and its content encoding."""
    clients, name = _locate(path)
    if _BEYOND_OBSTORE.search(name):
        answer = clients.boto3.head_object(**clients.bucket, Key=name)
        size, tag, encoding = answer["ContentLength"], answer["ETag"], answer.get("ContentEncoding")
    else:
        found = obstore.get(clients.store, name, options={"head": True})
        size, tag = found.meta["size"], found.meta["e_tag"] or ""
        encoding = found.attributes.get("Content-Encoding")
    return Entry(name.rpartition("/")[2], size, tag.strip('"')), encoding


def _copy_in_parts(source: str, target: str) -> None:
    """Copies an object on the server. The target appears whole, and only if its name is free."""
    clients, old_name = _locate(source)
    client, new = clients.boto3, {**clients.bucket, "Key": _split(target)[1]}
    old = client.head_object(**clients.bucket, Key=old_name)
    size = old["ContentLength"]
    part_size = max(_COPY_PART, math.ceil(size / _MOST_PARTS))
    encryption = {name: old[name] for name in _ENCRYPTION if name in old}
    upload = new | {"UploadId": client.create_multipart_upload(**new, **encryption)["UploadId"]}

    def copy_part(start: int) -> dict[str, Any]:
        number = start // part_size + 1
        answer = client.upload_part_copy(
            **upload,
            PartNumber=number,
            CopySource={"Bucket": _split(source)[0], "Key": old_name},
            CopySourceIfMatch=old["ETag"],
            CopySourceRange=f"bytes={start}-{min(size, start + part_size) - 1}",
        )
        return {"PartNumber": number, "ETag": answer["CopyPartResult"]["ETag"]}

    try:
        parts = list(storage.parallel_map(copy_part, range(0, size, part_size), _PARTS_AT_ONCE))
        client.complete_multipart_upload(
            **upload, MultipartUpload={"Parts": parts}, IfNoneMatch="*"
        )
    except BaseException:
        # The parts of an unfinished upload are billed, and no listing shows them.
        with contextlib.suppress(StorageError), explained("delete", target):
            client.abort_multipart_upload(**upload)
        raise


def _is_failed_condition(error: Exception) -> bool:
    failed = obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError
    return isinstance(error, failed) or status_of(error) == 412


@contextlib.contextmanager
def _creating(path: str) -> Iterator[None]:
    with explained("write", path):
        try:
            yield
        except Exception as error:
            if _is_failed_condition(error):
                raise AlreadyExistsError(f"{path} already exists.") from None
            raise


def _put(path: str, data: bytes, replace: bool) -> None:
    with _creating(path):
        mode: Any = "overwrite" if replace else "create"
        obstore.put(*_at(path), data, mode=mode, use_multipart=False)


class S3:
    is_remote = lists_ranges = versions_follow_bytes = True
    takes_google_accounts = False

    def normalized(self, path: str) -> str:
        if not re.match(r"s3://[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?(/|$)", path):
            raise ValueError("a bucket address looks like s3://bucket/folder")
        return path.rstrip("/")

    def real_path(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Entry | None:
        return self._describe(path)[0]

    def is_gzipped(self, path: str) -> bool:
        return gzip_encoding.is_gzip(self._describe(path)[1])

    def _describe(self, path: str) -> tuple[Entry | None, str | None]:
        """With its content encoding."""
        if _split(path)[1] and not path.endswith("/"):
            with contextlib.suppress(NotFoundError), explained("read", path):
                return _head(path)
        return None, None

    def children(self, folder: str, limit: int | None = None) -> Children:
        found: dict[str, Entry | None] = {}
        for page in _pages(folder, Delimiter="/"):
            found |= {entry.name: entry for entry in page.files}
            found |= dict.fromkeys(page.folders)
            if limit is not None and len(found) >= limit:
                break
        names = sorted(found)[:limit]
        return Children(
            [name[:-1] for name in names if name.endswith("/")],
            [entry for name in names if (entry := found[name]) and not name.endswith("/")],
        )

    def walk(self, folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
        for page in _pages(folder, start):
            for entry in page.files:
                if end and entry.name >= end:
                    return
                if entry.name >= start:
                    yield entry

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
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
        try:
            return _get(path, start, end, version)
        except Exception as error:
            if _is_failed_condition(error):
                raise ChangedError.at(path) from None
            if status_of(error) == 416 or "416 Range Not Satisfiable" in str(error):
                return b"", self._describe(path)[1]
            raise

    def open(self, path: str) -> IO[bytes]:
        entry, encoding = self._describe(path)
        stream = open_object(path, entry, self.read, _CHUNK)
        return gzip_encoding.opened(path, stream) if gzip_encoding.is_gzip(encoding) else stream

    @contextlib.contextmanager
    def writer(
        self, path: str, *, replace: bool = False, durable: bool = True
    ) -> Iterator[IO[bytes]]:
        with (
            local.explained("buffer, in the temporary folder,", path),
            tempfile.SpooledTemporaryFile(_CHUNK) as spill_file,
        ):
            yield spill_file
            size = spill_file.tell()
            spill_file.seek(0)
            if size <= _CHUNK:
                _put(path, spill_file.read(), replace)
                return
            # obstore cannot make an upload in parts conditional. Such files have unique names.
            if not replace and self.stat(path):
                raise AlreadyExistsError(f"{path} already exists.")
            part_size = max(_CHUNK, math.ceil(size / _MOST_PARTS))
            with explained("write", path):
                obstore.put(*_at(path), spill_file, chunk_size=part_size, max_concurrency=2)

    def promote(self, source: str, target: str) -> None:
        entry = self.stat(source)
        # More stores honour the condition on a plain upload than on a copy.
        if not entry or entry.size <= _CHUNK:
            _put(target, self.read(source), replace=False)
            return
        with _creating(target):
            if entry.size > _LARGEST_COPY:
                _copy_in_parts(source, target)
            else:
                obstore.copy(*_at(source), _split(target)[1], overwrite=False)

    def link(self, source: str, target: str, version: str) -> bool:
        if _split(source)[0] != _split(target)[0]:
            return False
        entry = self.stat(source)
        # The name is new, so only this call's own first try can have taken it.
        with contextlib.suppress(NotFoundError, AlreadyExistsError), _creating(target):
            if entry and entry.size > _LARGEST_COPY:
                _copy_in_parts(source, target)
            else:
                obstore.copy(*_at(source), _split(target)[1])
        if not ((now := self.stat(source)) and now.is_at(version)):
            raise ChangedError.at(source)
        return True

    def checksum(self, path: str) -> str:
        """S3 keeps none of this kind unless asked to, so the object is read."""
        with self.open(path) as stream:
            return checksum_of(stream)

    def delete(self, path: str, version: str = "") -> None:
        if not version or ((entry := self.stat(path)) and entry.is_at(version)):
            with contextlib.suppress(NotFoundError), explained("delete", path):
                obstore.delete(*_at(path))

    def prune(self, folder: str) -> None:
        """A bucket has no folders apart from the names of its objects."""
