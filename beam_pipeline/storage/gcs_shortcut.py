"""Reads an object, or a range of it, at a third of the CPU time that Google's client takes.

It takes nothing but a perfect answer. Errors, retries, redirects, proxies and compressed objects
are all left to the client, which then makes the request again.
"""

import base64
from typing import Any
from urllib.parse import quote

import google_crc32c
import requests
import urllib3
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request

_SECONDS_TO_WAIT = 60
# Where it never works, it must not double the requests.
_MOST_MISSES_IN_A_ROW = 20


class Shortcut:
    """Shares the connections, certificates and credentials of a client's session."""

    def __init__(self, session: Any, endpoint: str) -> None:
        self._credentials, self._endpoint = session.credentials, endpoint.rstrip("/")
        self._base = urllib3.util.parse_url(self._endpoint).path or ""
        self._for_tokens = Request()
        has_proxy = requests.utils.select_proxy(endpoint, session.proxies)
        self._misses = _MOST_MISSES_IN_A_ROW if has_proxy else 0
        adapter, request = session.get_adapter(endpoint), requests.Request("GET", endpoint)
        self._pool = adapter.get_connection_with_tls_context(request.prepare(), session.verify)
        adapter.cert_verify(self._pool, endpoint, session.verify, None)

    def read(
        self, bucket: str, name: str, generation: int, part: range | None = None
    ) -> bytes | None:
        """None if the client has to do it."""
        if self._misses >= _MOST_MISSES_IN_A_ROW:
            return None
        path = f"/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}"
        try:
            data = self._get(f"{path}?alt=media&ifGenerationMatch={generation}", part)
        except (urllib3.exceptions.HTTPError, GoogleAuthError):
            data = None
        self._misses = self._misses + 1 if data is None else 0
        return data

    def _get(self, path: str, part: range | None) -> bytes | None:
        headers = {"Range": f"bytes={part.start}-{part.stop - 1}"} if part else {}
        self._credentials.before_request(self._for_tokens, "GET", self._endpoint + path, headers)
        answer = self._pool.urlopen(
            "GET",
            self._base + path,
            headers=headers,
            retries=False,
            redirect=False,
            timeout=_SECONDS_TO_WAIT,
        )
        if part:  # Only a whole object has a checksum.
            return answer.data if answer.status == 206 and len(answer.data) == len(part) else None
        crc = base64.b64encode(google_crc32c.value(answer.data).to_bytes(4)).decode()
        is_whole = f"crc32c={crc}" in answer.headers.get("x-goog-hash", "")
        return answer.data if answer.status == 200 and is_whole else None
