"""A loopback fake of GCS's JSON API, with what gcp-storage-emulator lacks: paging, name ranges,
preconditions, latency, faults and a log of requests."""

import base64
import bisect
import gzip
import html
import itertools
import json
import re
import threading
import time
from collections import Counter
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

from tests.support.loopback import LoopbackServer, QuietHandler

# Faults beside HTTP statuses: hang up before doing the work, after doing it, or mid-answer.
RESET, LOST_RESPONSE, CUT_BODY = "reset", "lost response", "cut body"


class Request(NamedTuple):
    action: str
    bucket: str
    name: str


class Stored(NamedTuple):
    data: bytes
    generation: int
    crc32c: str
    encoding: str | None = None


class _Refusal(Exception):
    pass


class FakeGcs(LoopbackServer):
    """`fault`, if set, is asked about each Request. It returns a status, a status with a reason,
    a fault or None. `upload_rate` is in bytes a second, shared by all connections."""

    def __init__(self, latency=0.0, page_size=1000, tls=None):
        self.latency = latency
        self.page_size = page_size
        self.fault = None
        self.upload_rate = None
        # The most that one request copies on the server.
        self.bytes_per_copy = 2**40
        self.bytes_received = 0
        # For each requester-pays bucket, the projects that were billed.
        self.payers = {}
        self._link = threading.Lock()
        self.requests = []
        self.bytes_read = Counter()
        self.last_headers = {}
        self.buckets = {}
        self._sorted = {}
        self._uploads = {}
        self._generations = itertools.count(1_700_000_000_000_000)
        self._lock = threading.RLock()
        super().__init__(_Handler, tls)

    def put(self, bucket, name, data, encoding=None):
        crc = base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()
        with self._lock:
            objects = self.buckets.setdefault(bucket, {})
            if name not in objects and bucket in self._sorted:
                bisect.insort(self._sorted[bucket], name)
            objects[name] = Stored(data, next(self._generations), crc, encoding)

    def remove(self, bucket, name):
        with self._lock:
            del self.buckets[bucket][name]
            if names := self._sorted.get(bucket):
                del names[bisect.bisect_left(names, name)]

    def receive(self, stream, length):
        pieces = []
        while length and (piece := stream.read(min(length, 2**18 if self.upload_rate else length))):
            with self._link:
                time.sleep(len(piece) / self.upload_rate if self.upload_rate else 0)
                self.bytes_received += len(piece)
            pieces.append(piece)
            length -= len(piece)
        if length:
            raise ConnectionResetError
        return b"".join(pieces)

    def bill(self, bucket, query):
        # An upload's later requests belong to its first.
        if bucket in self.payers and "upload_id" not in query:
            if "userProject" not in query:
                raise _Refusal(
                    400, "Bucket is a requester pays bucket but no user project provided."
                )
            self.payers[bucket].add(query["userProject"])

    def route(self, method, path, query, headers, body):
        """The Request, and a function that carries it out."""
        if match := re.fullmatch(r"/upload/storage/v1/b/([^/]+)/o", path):
            return self._route_upload(match[1], query, headers, body)
        match = re.fullmatch(
            r"(?:/download)?/storage/v1/b(?:/([^/]+)(/o(?:/([^/]+)(.*))?)?)?", path
        )
        bucket, name = match[1], unquote(match[3] or "")
        if not bucket:
            bucket = json.loads(body)["name"]
            return Request("create bucket", bucket, ""), lambda: self._create_bucket(bucket)
        if not match[2]:
            return Request("get bucket", bucket, ""), lambda: self._get_bucket(bucket)
        if not name:
            prefix = query.get("prefix", "")
            return Request("list", bucket, prefix), lambda: self._list(bucket, prefix, query)
        if match[4]:
            *_, other, _, target = map(unquote, match[4].split("/"))
            pinned = {k.replace("Source", ""): v for k, v in query.items() if "Source" in k}
            copy = self._rewrite if match[4].startswith("/rewriteTo/") else self._copy
            return Request("copy", other, target), lambda: copy(
                other, target, self._find(bucket, name, pinned).data, query
            )
        if method == "DELETE":
            return Request("delete", bucket, name), lambda: self._delete(bucket, name, query)
        if query.get("alt") == "media":
            return Request("read", bucket, name), lambda: self._read(bucket, name, query, headers)
        return Request("stat", bucket, name), lambda: (200, self._describe(bucket, name), {})

    def _route_upload(self, bucket, query, headers, body):
        if query["uploadType"] == "multipart":
            boundary = b"--" + headers["content-type"].partition("boundary=")[2].strip('"').encode()
            parts = [part.partition(b"\r\n\r\n")[2][:-2] for part in body.split(boundary)[1:3]]
            name = json.loads(parts[0])["name"]
            return Request("write", bucket, name), lambda: self._store(
                bucket, name, parts[1], query
            )
        if "upload_id" in query:
            upload = self._uploads[query["upload_id"]]
            request = Request("write", bucket, upload["name"])
            return request, lambda: self._continue_upload(bucket, upload, headers, body)
        name, number = json.loads(body)["name"], str(next(self._generations))
        self._uploads[number] = {"name": name, "query": query, "data": bytearray()}
        location = (
            f"{self.url}/upload/storage/v1/b/{bucket}/o?uploadType=resumable&upload_id={number}"
        )
        return Request("start upload", bucket, name), lambda: (200, {}, {"Location": location})

    def _continue_upload(self, bucket, upload, headers, body):
        if "answer" not in upload:
            start, total = re.match(r"bytes (\d*).*/(.+)", headers["content-range"]).groups()
            upload["data"][int(start or len(upload["data"])) :] = body
            if total != str(len(upload["data"])):
                return 308, b"", {"Range": f"bytes=0-{len(upload['data']) - 1}"}
            data = bytes(upload.pop("data"))
            upload["answer"] = self._store(bucket, upload["name"], data, upload["query"])
        return upload["answer"]

    def _create_bucket(self, bucket):
        self.buckets.setdefault(bucket, {})
        return self._get_bucket(bucket)

    def _get_bucket(self, bucket):
        self._objects(bucket)
        return 200, {"name": bucket, "projectNumber": "1", "location": "US-CENTRAL1"}, {}

    def _objects(self, bucket):
        if bucket not in self.buckets:
            raise _Refusal(404)
        return self.buckets[bucket]

    def _find(self, bucket, name, query):
        stored = self._objects(bucket).get(name)
        if stored is None:
            raise _Refusal(404)
        if int(query.get("ifGenerationMatch", stored.generation)) != stored.generation:
            raise _Refusal(412)
        return stored

    def _describe(self, bucket, name):
        data, generation, crc, encoding = self._find(bucket, name, {})
        sizes = {"size": str(len(data)), "generation": str(generation)}
        return {"bucket": bucket, "name": name, "crc32c": crc, **sizes} | (
            {"contentEncoding": encoding} if encoding else {}
        )

    def _store(self, bucket, name, data, query):
        existing = self._objects(bucket).get(name)
        generation = existing.generation if existing else 0
        if int(query.get("ifGenerationMatch", generation)) != generation:
            raise _Refusal(412)
        self.put(bucket, name, data)
        return 200, self._describe(bucket, name), {}

    def _copy(self, bucket, name, data, query):
        if len(data) > self.bytes_per_copy:
            raise _Refusal(413, "The copy could not complete in time. Use the rewrite method.")
        return self._store(bucket, name, data, query)

    def _rewrite(self, bucket, name, data, query):
        done = min(len(data), int(query.get("rewriteToken", 0)) + self.bytes_per_copy)
        answer = {"totalBytesRewritten": done, "objectSize": len(data), "done": done == len(data)}
        if answer["done"]:
            answer["resource"] = self._store(bucket, name, data, query)[1]
        else:
            answer["rewriteToken"] = str(done)
        return 200, answer, {}

    def _delete(self, bucket, name, query):
        self._find(bucket, name, query)
        self.remove(bucket, name)
        return 204, b"", {}

    def _read(self, bucket, name, query, headers):
        data, generation, crc, encoding = self._find(bucket, name, query)
        answer = {"x-goog-generation": generation, "x-goog-hash": f"crc32c={crc}"}
        answer["x-goog-stored-content-length"] = len(data)
        if encoding:
            answer["x-goog-stored-content-encoding"] = encoding
            if encoding not in headers.get("accept-encoding", ""):
                return 200, gzip.decompress(data), answer
            answer["Content-Encoding"] = encoding
        if not headers["range"]:
            self.bytes_read[name] += len(data)
            return 200, data, answer
        first, last = headers["range"].removeprefix("bytes=").split("-")
        first, last = int(first), min(int(last or len(data)), len(data) - 1)
        if first >= len(data):
            raise _Refusal(416)
        answer["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        self.bytes_read[name] += last + 1 - first
        return 206, data[first : last + 1], answer

    def _list(self, bucket, prefix, query):
        if bucket not in self._sorted:
            self._sorted[bucket] = sorted(self._objects(bucket))
        names, page = self._sorted[bucket], {"items": [], "prefixes": []}
        start = max(prefix, query.get("startOffset", ""), query.get("pageToken", ""))
        end = min(prefix + "\U0010ffff", query.get("endOffset") or "\U0010ffff")
        room = min(self.page_size, int(query.get("maxResults", self.page_size)))
        while (at := bisect.bisect_left(names, start)) < len(names) and names[at] < end:
            if len(page["items"]) + len(page["prefixes"]) == room:
                page["nextPageToken"] = start
                break
            folder, slash, _ = names[at][len(prefix) :].partition("/")
            if slash and query.get("delimiter"):
                page["prefixes"].append(f"{prefix}{folder}/")
                start = f"{prefix}{folder}0"
            else:
                page["items"].append(self._describe(bucket, names[at]))
                start = names[at] + "\0"
        return 200, page, {}


class _Handler(QuietHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        fake, url = self.server.fake, urlsplit(self.path)
        body = fake.receive(self.rfile, int(self.headers["content-length"] or 0))
        query = dict(parse_qsl(url.query))
        request, carry_out = fake.route(self.command, url.path, query, self.headers, body)
        time.sleep(fake.latency)
        try:
            with fake._lock:
                fake.requests.append(request)
                fake.last_headers = self.headers
                fault = fake.fault and fake.fault(request)
                if isinstance(fault, int):
                    raise _Refusal(fault)
                if isinstance(fault, tuple):
                    raise _Refusal(*fault)
                fake.bill(request.bucket, query)
                answer = None if fault == RESET else carry_out()
        except _Refusal as refusal:
            status, reason, *_ = *refusal.args, f"status {refusal.args[0]}"
            said = {"error": {"code": status, "message": reason}}
            answer = status, html.escape(reason).encode() if request.action == "read" else said, {}
        self.close_connection = fault in (RESET, LOST_RESPONSE, CUT_BODY)
        if fault not in (RESET, LOST_RESPONSE):
            self._answer(*answer, cut=fault == CUT_BODY)

    def _answer(self, status, body, headers, cut):
        if isinstance(body, dict):
            body, headers = (
                json.dumps(body).encode(),
                {"Content-Type": "application/json", **headers},
            )
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    do_GET = do_POST = do_PUT = do_DELETE = _serve
