"""A loopback mock of Dataflow's REST API. A job follows a script: one Moment for each poll."""

import json
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from tests.support.loopback import LoopbackServer, QuietHandler

JOB_ID = "2026-01-01_00_00_00-42"
WARNING, ERROR = 3, 4


class Moment(NamedTuple):
    state: str
    # Pairs of a counter's name and its tentative value.
    counters: tuple = ()
    # Pairs of an importance and a text, added to those before.
    messages: tuple = ()


class FakeDataflow(LoopbackServer):
    """`on_create`, if set, is called with each job. `refusals` maps a resource to a status."""

    def __init__(self):
        self.script = [Moment("DONE")]
        self.on_create = None
        self.refusals = {}
        self.posts = []
        self.polls = 0
        super().__init__(_Handler)
        # Beam speaks REST only to an endpoint that is called localhost.
        self.url = self.url.replace("127.0.0.1", "localhost")

    def answer(self, path, query, body):
        resource = path.rpartition("/")[2]
        if status := self.refusals.get(resource):
            return status, {"error": {"code": status, "message": f"the service says {status}"}}
        if body is not None:
            self.posts.append((path, body))
            if self.on_create:
                self.on_create(body)
            job = {"id": JOB_ID, "clientRequestId": body.get("clientRequestId", "")}
            return 200, job if resource == "jobs" else {"job": job}
        self.polls += resource == JOB_ID
        so_far = self.script[: self.polls]
        if resource == "metrics":
            return 200, {"metrics": [_metric(*pair) for pair in so_far[-1].counters]}
        if resource == "messages":
            return 200, _page_of_messages(so_far, query)
        return 200, {"id": JOB_ID, "currentState": f"JOB_STATE_{so_far[-1].state}"}


def _metric(name, value):
    context = {"namespace": "shardwright", "step": "s1", "tentative": "true"}
    return {"name": {"origin": "user", "name": name, "context": context}, "scalar": value}


def _page_of_messages(moments, query, size=20):
    least, start = int(query["minimumImportance"]), int(query.get("pageToken", 0))
    messages = [
        {"messageImportance": importance, "messageText": text}
        for moment in moments
        for importance, text in moment.messages
        if importance >= least
    ]
    token = str(start + size) if messages[start + size :] else ""
    return {"jobMessages": messages[start : start + size], "nextPageToken": token}


class _Handler(QuietHandler):
    def _serve(self):
        url, length = urlsplit(self.path), int(self.headers["content-length"] or 0)
        body = json.loads(self.rfile.read(length)) if length else None
        status, answer = self.server.fake.answer(url.path, dict(parse_qsl(url.query)), body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = _serve
