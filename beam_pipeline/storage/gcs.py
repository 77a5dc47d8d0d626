"""The storage backend for Google Cloud Storage, built on Google's own client.

Beam's `FileSystems` is not used, because it treats names as globs, cannot create an object only if
it is absent, and builds a new client for each call.
"""

import base64
import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import requests
from google.api_core import exceptions
from google.cloud import storage
from google.cloud.storage.retry import DEFAULT_RETRY

from beam_pipeline.errors import AlreadyExistsError, ChangedError
from beam_pipeline.storage import credentials, gzip_encoding, local
from beam_pipeline.storage.base import Children, Entry, sorted_children
from beam_pipeline.storage.gcs_errors import explained
from beam_pipeline.storage.gcs_shortcut import Shortcut, StoredBytes
from beam_pipeline.storage.range_reader import open_object

# Retries 408, 429, 5xx, connection resets and timeouts. It is passed to every call, because copies
# and uploads do not retry by default.
RETRY = DEFAULT_RETRY.with_delay(initial=0.25, maximum=16).with_timeout(180)
_CONNECTIONS = 64
_STREAM_CHUNK = 8 * 2**20
# After a failure, one chunk is sent again. The client's default of 100 MiB would waste too much.
_UPLOAD_CHUNK = 8 * 2**20
# An upload times out when no bytes have moved for this long. See `_PiecewiseAdapter`.
_SECONDS_OF_SILENCE = 60
_BODY_PIECE_BYTES = 2**17
_LIST_FIELDS = "items(name,size,generation),prefixes,nextPageToken"


def _split(path: str) -> tuple[str, str]:
    """Returns the bucket and the object name in a `gs://` URL."""
    bucket, _, name = path.removeprefix("gs://").partition("/")
    return bucket, name


def _prefix(folder: str) -> str:
    """Returns the prefix that the names of all objects in a folder share."""
    name = _split(folder)[1].rstrip("/")
    # The slash keeps `train2/` out of a listing of `train`.
    return name + "/" if name else ""


def _page_entries(page: Any, prefix_length: int) -> list[Entry]:
    """Returns the files in one page of a listing, with the folder's prefix cut from their names.

    It reads the page's raw JSON, because making a Blob of each item would take most of a listing's
    CPU time.
    """
    return [
        Entry(item["name"][prefix_length:], int(item.get("size", 0)), str(item.get("generation")))
        for item in page.raw_page.get("items", ())
    ]


class _PiecewiseAdapter(requests.adapters.HTTPAdapter):
    """An HTTP adapter that sends a large body in pieces, so that the timeout applies to each piece.

    Python applies one timeout to sending a whole body. On a slow link that many uploads share, even
    a small chunk would take longer than that on every attempt.
    """

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> Any:
        """Sends a request, with a large body cut into pieces, and returns the response."""
        if isinstance(request.body, bytes) and len(request.body) > _BODY_PIECE_BYTES:
            body = memoryview(request.body)
            starts = range(0, len(body), _BODY_PIECE_BYTES)
            pieces: Any = [body[start : start + _BODY_PIECE_BYTES] for start in starts]
            # The copy keeps the Content-Length header, so the same bytes are sent.
            request = request.copy()
            request.body = pieces
        return super().send(request, *args, **kwargs)


class _Connection(NamedTuple):
    client: Any
    shortcut: Shortcut


def _connect(emulator_host: str | None, identity: credentials.Identity) -> _Connection:
    """Returns a new client for Cloud Storage, and a `Shortcut` that shares its HTTP session."""
    if emulator_host and identity == credentials.Identity():
        client_credentials = None  # An emulator needs none.
    else:
        client_credentials = identity.credentials()
    client = storage.Client(None, client_credentials)
    # This cache only serves to label traces. To fill it, the client would fetch each bucket's
    # metadata, and fetch it again after every 404.
    client._bucket_metadata_cache = None
    session = client._http
    for scheme in ("http://", "https://"):
        session.mount(scheme, _PiecewiseAdapter(pool_maxsize=_CONNECTIONS))
    # Read the proxy settings from the environment only once. Doing so for each request would take
    # a fifth of its CPU time.
    settings = session.merge_environment_settings(client.api_endpoint, {}, None, None, None)
    session.proxies = settings["proxies"]
    session.verify = settings["verify"]
    session.trust_env = False
    return _Connection(client, Shortcut(session, client.api_endpoint))


class CloudStorage:
    """The `Backend` for `gs://` URLs. An object's version is its generation number."""

    is_remote = True
    lists_ranges = True
    versions_follow_bytes = False
    takes_google_accounts = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connections: dict[tuple[int, str | None, credentials.Identity], _Connection] = {}

    def _connection(self) -> _Connection:
        """Returns the connection for this process, identity and emulator, creating it once."""
        emulator_host = os.environ.get("STORAGE_EMULATOR_HOST")
        identity = credentials.current()
        # Each process gets its own, because a forked child must not share its parent's sockets.
        key = os.getpid(), emulator_host, identity
        with self._lock:
            if key not in self._connections:
                self._connections[key] = _connect(emulator_host, identity)
            return self._connections[key]

    def _bucket(self, path: str) -> Any:
        """Returns the client's `Bucket` for a `gs://` path, with the billing project set."""
        return self._connection().client.bucket(_split(path)[0], credentials.billing_project())

    def _blob(self, path: str, chunk_size: int | None = None) -> Any:
        """Returns the client's `Blob` for a `gs://` path, which need not exist."""
        return self._bucket(path).blob(_split(path)[1], chunk_size)

    def _list(self, folder: str, **arguments: Any) -> Any:
        """Returns the client's iterator over the objects under a folder."""
        return self._bucket(folder).list_blobs(
            prefix=_prefix(folder), fields=_LIST_FIELDS, retry=RETRY, **arguments
        )

    def normalized(self, path: str) -> str:
        """Returns the URL without trailing slashes. Raises ValueError if it names no bucket."""
        if not re.match(r"gs://[a-z0-9]([-\w.]*[a-z0-9])?(/|$)", path):
            raise ValueError("a bucket address looks like gs://bucket/folder")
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
        _, name = _split(path)
        if name and not path.endswith("/"):
            with explained("read", path), contextlib.suppress(exceptions.NotFound):
                blob = self._blob(path)
                blob.reload(retry=RETRY)
                entry = Entry(path.rpartition("/")[2], blob.size or 0, str(blob.generation))
                return entry, blob.content_encoding
        return None, None

    def children(self, folder: str, limit: int | None = None) -> Children:
        """Returns the first `limit` subfolders and objects directly in a folder, sorted by name."""
        prefix_length = len(_prefix(folder))
        entries: dict[str, Entry | None] = {}
        with explained("list", folder):
            for page in self._list(folder, delimiter="/").pages:
                entries |= {entry.name: entry for entry in _page_entries(page, prefix_length)}
                entries |= {subfolder[prefix_length:]: None for subfolder in page.prefixes}
                entries.pop("", None)  # The marker object of the folder itself.
                if limit is not None and len(entries) >= limit:
                    break
        return sorted_children(entries, limit)

    def walk(self, folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
        """Yields the objects below a folder in order of name, from `start` up to before `end`."""
        prefix = _prefix(folder)
        offsets = {}
        if start:
            offsets["start_offset"] = prefix + start
        if end:
            offsets["end_offset"] = prefix + end
        with explained("list", folder):
            for page in self._list(folder, **offsets).pages:
                # Emulators neither sort their pages nor honour the offsets.
                for entry in sorted(_page_entries(page, len(prefix))):
                    if start <= entry.name and (not end or entry.name < end):
                        yield entry

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
        """Returns the bytes of an object or of a range of it, as `Backend.read` describes.

        `gzip_encoding` explains how an object with `Content-Encoding: gzip` is read.
        """
        if end is not None and end <= start:
            return b""
        with explained("read", path):
            data, encoding = self._download(path, start, end, version)
        if gzip_encoding.is_gzip(encoding):
            return gzip_encoding.read(path, data, (start, end), version, self.open)
        return data

    def _download(self, path: str, start: int, end: int | None, version: str) -> StoredBytes:
        """Returns an object's bytes, or a range of them, as stored and with its content encoding.

        A range past the end gives no bytes. Raises `ChangedError` if a version is given and the
        object has another version or is gone.
        """
        is_whole = not start and end is None
        # Every image is read at a known version, so this case is worth a faster way.
        if version and (is_whole or end is not None):
            byte_range = None if end is None else range(start, end)
            stored = self._connection().shortcut.read(*_split(path), int(version), byte_range)
            if stored:
                return stored
        blob = self._blob(path)
        try:
            data = blob.download_as_bytes(
                start=None if is_whole else start,
                end=None if end is None else end - 1,
                if_generation_match=int(version) if version else None,
                checksum="crc32c" if is_whole else None,
                raw_download=True,
                single_shot_download=True,
                retry=RETRY,
            )
        except exceptions.RequestRangeNotSatisfiable:
            _, encoding = self._entry_and_encoding(path)
            return StoredBytes(b"", encoding)
        except (exceptions.PreconditionFailed, exceptions.NotFound):
            if version:
                raise ChangedError.at(path) from None
            raise
        return StoredBytes(data, blob.content_encoding)

    def open(self, path: str) -> IO[bytes]:
        """Opens a seekable stream of the object's current version, and undoes a gzip encoding."""
        entry, encoding = self._entry_and_encoding(path)
        stream = open_object(path, entry, self.read, _STREAM_CHUNK)
        if gzip_encoding.is_gzip(encoding):
            return gzip_encoding.open_decompressed(path, stream)
        return stream

    @contextlib.contextmanager
    def writer(
        self, path: str, *, replace: bool = False, durable: bool = True
    ) -> Iterator[IO[bytes]]:
        """Yields a temporary file, and uploads its contents as the object when the block ends.

        Nothing is sent earlier, so a failed writer leaves no partial object. Raises
        AlreadyExistsError if the object exists, unless `replace` is set.
        """
        with (
            local.explained("buffer, in the temporary folder,", path),
            tempfile.SpooledTemporaryFile(_STREAM_CHUNK) as spill_file,
        ):
            yield spill_file
            size = spill_file.tell()
            with explained("write", path):
                try:
                    self._blob(path, _UPLOAD_CHUNK).upload_from_file(
                        spill_file,
                        rewind=True,
                        size=size,
                        content_type="text/html" if path.endswith(".html") else None,
                        if_generation_match=None if replace else 0,
                        checksum="crc32c",
                        timeout=_SECONDS_OF_SILENCE,
                        retry=RETRY,
                    )
                except exceptions.PreconditionFailed:
                    # The object may be from this call's own first attempt, if its response was
                    # lost.
                    raise AlreadyExistsError(f"{path} already exists.") from None

    def promote(self, source: str, target: str) -> None:
        """Copies an object on the server. Raises AlreadyExistsError if the target exists."""
        with explained("write", target):
            try:
                self._copy(source, target, if_generation_match=0)
            except exceptions.PreconditionFailed:
                raise AlreadyExistsError(f"{target} already exists.") from None

    def replace(self, source: str, target: str) -> None:
        """Copies an object on the server, whether or not the target exists."""
        with explained("write", target):
            self._copy(source, target)

    def link(self, source: str, target: str, version: str) -> bool:
        """Copies one version of an object on the server, and returns True.

        Raises ChangedError if the source has another version or is gone.
        """
        with explained("write", target):
            try:
                self._copy(source, target, if_source_generation_match=int(version))
            except (exceptions.PreconditionFailed, exceptions.NotFound):
                raise ChangedError.at(source) from None
        return True

    def _copy(self, source: str, target: str, **conditions: int) -> None:
        """Copies an object on the server, in as many requests as the server asks for.

        A copy in a single request would time out if a large object changed its location, storage
        class or encryption key.
        """
        source_blob = self._blob(source)
        target_blob = self._blob(target)
        token = None
        while True:
            token, _, _ = target_blob.rewrite(source_blob, token, retry=RETRY, **conditions)
            if token is None:
                return

    def checksum(self, path: str) -> str:
        """Returns the CRC-32C from the object's metadata, as eight hex digits."""
        with explained("read", path):
            blob = self._blob(path)
            blob.reload(retry=RETRY)
            return base64.b64decode(blob.crc32c).hex()

    def delete(self, path: str, version: str = "") -> None:
        """Deletes an object, unless it is gone already or does not have the given version."""
        with (
            explained("delete", path),
            contextlib.suppress(exceptions.NotFound, exceptions.PreconditionFailed),
        ):
            generation = int(version) if version.isdigit() else None
            self._blob(path).delete(if_generation_match=generation, retry=RETRY)

    def prune(self, folder: str) -> None:
        """Does nothing, because a bucket's folders exist only in the names of its objects."""
