"""Reads an object, or a byte range of it, in a third of the CPU time that Google's client takes.

This shortcut accepts only a flawless response. It leaves errors, retries, redirects and proxies to
the client, which then makes the request again.
"""

import base64
import itertools
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import google_crc32c
import requests
import urllib3
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request

from beam_pipeline.storage import credentials

_TIMEOUT_SECONDS = 60
# A shortcut that keeps failing would double the number of requests. So after this many failures in
# a row, it tries only one read in this many, until a read succeeds.
_MAX_FAILURES_IN_A_ROW = 20


class StoredBytes(NamedTuple):
    """Bytes exactly as the bucket stores them, with the object's content encoding."""

    data: bytes
    encoding: str | None


class Shortcut:
    """A fast downloader that shares the connections, certificates and credentials of a session."""

    def __init__(self, session: Any, endpoint: str) -> None:
        self._credentials = session.credentials
        self._endpoint = endpoint.rstrip("/")
        self._base_path = urllib3.util.parse_url(self._endpoint).path or ""
        # The transport through which the credentials refresh their token.
        self._token_transport = Request()
        self._has_proxy = bool(requests.utils.select_proxy(endpoint, session.proxies))
        self._failures_in_a_row = 0
        self._reads_while_paused = itertools.count(1)
        adapter = session.get_adapter(endpoint)
        request = requests.Request("GET", endpoint).prepare()
        self._pool = adapter.get_connection_with_tls_context(request, session.verify)
        adapter.cert_verify(self._pool, endpoint, session.verify, None)

    def read(
        self, bucket: str, name: str, generation: int, byte_range: range | None = None
    ) -> StoredBytes | None:
        """Returns the bytes of one generation of an object, or None if the client must read it."""
        if self._has_proxy:
            return None
        is_paused = self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW
        if is_paused and next(self._reads_while_paused) % _MAX_FAILURES_IN_A_ROW != 0:
            return None
        path = f"/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}"
        path += f"?alt=media&ifGenerationMatch={generation}"
        billing_project = credentials.billing_project()
        if billing_project:
            path += "&" + urlencode({"userProject": billing_project})
        try:
            stored = self._get(path, byte_range)
        except (urllib3.exceptions.HTTPError, GoogleAuthError):
            stored = None
        if stored:
            self._failures_in_a_row = 0
        else:
            self._failures_in_a_row += 1
        return stored

    def _get(self, path: str, byte_range: range | None) -> StoredBytes | None:
        """Makes one request, and returns None unless the response is complete and correct."""
        # Without this header, the service would decompress a gzipped object and ignore the range.
        headers = {"Accept-Encoding": "gzip"}
        if byte_range:
            headers["Range"] = f"bytes={byte_range.start}-{byte_range.stop - 1}"
        url = self._endpoint + path
        self._credentials.before_request(self._token_transport, "GET", url, headers)
        response = self._pool.urlopen(
            "GET",
            self._base_path + path,
            headers=headers,
            retries=False,
            redirect=False,
            decode_content=False,
            timeout=_TIMEOUT_SECONDS,
        )
        stored = StoredBytes(response.data, response.headers.get("content-encoding"))
        if byte_range:
            # Only a whole object has a checksum, so a range is checked by its length alone.
            is_correct = response.status == 206 and len(response.data) == len(byte_range)
        else:
            crc = base64.b64encode(google_crc32c.value(response.data).to_bytes(4)).decode()
            matches_checksum = f"crc32c={crc}" in response.headers.get("x-goog-hash", "")
            is_correct = response.status == 200 and matches_checksum
        return stored if is_correct else None
