"""Google Cloud Storage, through its own client.

Beam's `FileSystems` is no use here: it takes names as globs, has no conditional create, and
builds a client for each call.
"""

import base64
import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from google.api_core import exceptions
from google.cloud import storage
from google.cloud.storage.retry import DEFAULT_RETRY

from beam_pipeline.errors import AlreadyExistsError, ChangedError
from beam_pipeline.storage import credentials, gzip_encoding
from beam_pipeline.storage.base import Children, Entry
from beam_pipeline.storage.gcs_adapter import PiecewiseAdapter
from beam_pipeline.storage.gcs_errors import explained as _explained
from beam_pipeline.storage.gcs_shortcut import Shortcut, Stored
from beam_pipeline.storage.local import explained
from beam_pipeline.storage.range_reader import open_object

# Covers 408, 429, 5xx, resets and timeouts. It is passed to every call, because copies and
# uploads do not retry unless told to.
RETRY = DEFAULT_RETRY.with_delay(initial=0.25, maximum=16).with_timeout(180)
_CONNECTIONS = 64
_STREAM_CHUNK = 8 * 2**20
# A failure costs one chunk. The client's own are 100 MiB.
_UPLOAD_CHUNK = 8 * 2**20
_SECONDS_OF_SILENCE = 60
_LIST_FIELDS = "items(name,size,generation),prefixes,nextPageToken"


def _split(path: str) -> tuple[str, str]:
    bucket, _, name = path.removeprefix("gs://").partition("/")
    return bucket, name


def _prefix(folder: str) -> str:
    # The slash keeps `train2/` out of a listing of `train`.
    name = _split(folder)[1].rstrip("/")
    return name and name + "/"


def _entries(page: Any, skip: int) -> list[Entry]:
    """From the page's JSON: making a Blob of each item is most of a listing's CPU time."""
    return [
        Entry(item["name"][skip:], int(item.get("size", 0)), str(item.get("generation")))
        for item in page.raw_page.get("items", ())
    ]


class _Connection(NamedTuple):
    client: Any
    shortcut: Shortcut


def _connect(emulator: str | None, identity: credentials.Identity) -> _Connection:
    is_needless = emulator and identity == credentials.Identity()
    client = storage.Client(None, None if is_needless else identity.credentials())
    # It labels traces, and for that fetches each bucket's metadata, and again after every 404.
    client._bucket_metadata_cache = None
    session = client._http
    for scheme in ("http://", "https://"):
        session.mount(scheme, PiecewiseAdapter(pool_maxsize=_CONNECTIONS))
    # Looking for proxies in the environment would take a fifth of each request's CPU time.
    found = session.merge_environment_settings(client.api_endpoint, {}, None, None, None)
    session.proxies, session.verify, session.trust_env = found["proxies"], found["verify"], False
    return _Connection(client, Shortcut(session, client.api_endpoint))


class CloudStorage:
    is_remote = lists_ranges = takes_google_accounts = True
    versions_follow_bytes = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connections: dict[tuple[int, str | None, credentials.Identity], _Connection] = {}

    def _connection(self) -> _Connection:
        # One for each process: a forked child must not share its parent's sockets.
        key = os.getpid(), os.environ.get("STORAGE_EMULATOR_HOST"), credentials.current()
        with self._lock:
            if key not in self._connections:
                self._connections[key] = _connect(*key[1:])
            return self._connections[key]

    def _bucket(self, path: str) -> Any:
        return self._connection().client.bucket(_split(path)[0], credentials.billing_project())

    def _blob(self, path: str, chunk_size: int | None = None) -> Any:
        return self._bucket(path).blob(_split(path)[1], chunk_size)

    def _list(self, folder: str, **arguments: Any) -> Any:
        return self._bucket(folder).list_blobs(
            prefix=_prefix(folder), fields=_LIST_FIELDS, retry=RETRY, **arguments
        )

    def normalized(self, path: str) -> str:
        if not re.match(r"gs://[a-z0-9]([-\w.]*[a-z0-9])?(/|$)", path):
            raise ValueError("a bucket address looks like gs://bucket/folder")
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
            with _explained("read", path), contextlib.suppress(exceptions.NotFound):
                blob = self._blob(path)
                blob.reload(retry=RETRY)
                entry = Entry(path.rpartition("/")[2], blob.size or 0, str(blob.generation))
                return entry, blob.content_encoding
        return None, None

    def children(self, folder: str, limit: int | None = None) -> Children:
        skip = len(_prefix(folder))
        found: dict[str, Entry | None] = {}
        with _explained("list", folder):
            for page in self._list(folder, delimiter="/").pages:
                found |= {entry.name: entry for entry in _entries(page, skip)}
                found |= {prefix[skip:]: None for prefix in page.prefixes}
                found.pop("", None)
                if limit is not None and len(found) >= limit:
                    break
        names = sorted(found)[:limit]
        return Children(
            [name[:-1] for name in names if name.endswith("/")],
            [entry for name in names if (entry := found[name]) and not name.endswith("/")],
        )

    def walk(self, folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
        prefix = _prefix(folder)
        bounds = {"start_offset": start, "end_offset": end}
        offsets = {key: prefix + name for key, name in bounds.items() if name}
        with _explained("list", folder):
            for page in self._list(folder, **offsets).pages:
                # Emulators neither sort nor honour the offsets.
                for entry in sorted(_entries(page, len(prefix))):
                    if start <= entry.name and (not end or entry.name < end):
                        yield entry

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
        if end is not None and end <= start:
            return b""
        with _explained("read", path):
            data, encoding = self._download(path, start, end, version)
        if gzip_encoding.is_gzip(encoding):
            return gzip_encoding.read(path, data, (start, end), version, self.open)
        return data

    def _download(self, path: str, start: int, end: int | None, version: str) -> Stored:
        whole = not start and end is None
        # That is how each image is read.
        if version and (whole or end is not None):
            part = None if end is None else range(start, end)
            if stored := self._connection().shortcut.read(*_split(path), int(version), part):
                return stored
        blob = self._blob(path)
        try:
            data = blob.download_as_bytes(
                start=None if whole else start,
                end=None if end is None else end - 1,
                if_generation_match=int(version) if version else None,
                checksum="crc32c" if whole else None,
                raw_download=True,
                single_shot_download=True,
                retry=RETRY,
            )
        except exceptions.RequestRangeNotSatisfiable:
            return Stored(b"", self._describe(path)[1])
        except (exceptions.PreconditionFailed, exceptions.NotFound):
            if version:
                raise ChangedError.at(path) from None
            raise
        return Stored(data, blob.content_encoding)

    def open(self, path: str) -> IO[bytes]:
        entry, encoding = self._describe(path)
        stream = open_object(path, entry, self.read, _STREAM_CHUNK)
        return gzip_encoding.opened(path, stream) if gzip_encoding.is_gzip(encoding) else stream

    @contextlib.contextmanager
    def writer(
        self, path: str, *, replace: bool = False, durable: bool = True
    ) -> Iterator[IO[bytes]]:
        # Nothing is sent before the block ends, so a failed writer leaves no partial object.
        with (
            explained("buffer, in the temporary folder,", path),
            tempfile.SpooledTemporaryFile(_STREAM_CHUNK) as spill_file,
        ):
            yield spill_file
            size = spill_file.tell()
            with _explained("write", path):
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
                    # Possibly this call's own first try, whose answer was lost.
                    raise AlreadyExistsError(f"{path} already exists.") from None

    def promote(self, source: str, target: str) -> None:
        with _explained("write", target):
            try:
                self._copy(source, target, if_generation_match=0)
            except exceptions.PreconditionFailed:
                raise AlreadyExistsError(f"{target} already exists.") from None

    def link(self, source: str, target: str, version: str) -> bool:
        with _explained("write", target):
            try:
                self._copy(source, target, if_source_generation_match=int(version))
            except (exceptions.PreconditionFailed, exceptions.NotFound):
                raise ChangedError.at(source) from None
        return True

    def _copy(self, source: str, target: str, **conditions: int) -> None:
        """Copies an object on the server, in as many requests as the server asks for.

        A copy in one request times out if a large object changes its location, class or key.
        """
        old, new, token = self._blob(source), self._blob(target), None
        while True:
            token, _, _ = new.rewrite(old, token, retry=RETRY, **conditions)
            if token is None:
                return

    def checksum(self, path: str) -> str:
        with _explained("read", path):
            blob = self._blob(path)
            blob.reload(retry=RETRY)
            return base64.b64decode(blob.crc32c).hex()

    def delete(self, path: str, version: str = "") -> None:
        gone = contextlib.suppress(exceptions.NotFound, exceptions.PreconditionFailed)
        with _explained("delete", path), gone:
            generation = int(version) if version.isdigit() else None
            self._blob(path).delete(if_generation_match=generation, retry=RETRY)

    def prune(self, folder: str) -> None:
        """A bucket has no folders apart from the names of its objects."""
