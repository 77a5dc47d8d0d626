"""Headless Chromium, driven over the DevTools protocol on a pair of pipes."""

import base64
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --remote-debugging-pipe"
)


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


class Browser:
    """One tab. `events` holds what the page has done since it was opened."""

    def __init__(self, profile):
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # Chromium does not start as root without it.
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null', "sh", find_chromium(), *flags]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self._numbers, self._unread, self._session, self.events = itertools.count(1), b"", {}, []
        tab = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self._call(f"{domain}.enable")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # It ends, with its children, when its command pipe closes.
        with self._process:
            self._process.stdin.close()

    def open(self, path, width=1200, height=900, scheme="light", scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._call("Emulation.setEmulatedMedia", features=features)
        self.events.clear()
        self._call("Page.navigate", url=Path(path).as_uri())
        while not self.happened("Page.loadEventFired"):
            self.events.append(self._receive())

    def happened(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def type_into(self, selector, text):
        """Replaces the text of an input, with the events that typing causes."""
        self.evaluate(f"document.querySelector({selector!r}).focus()")
        self.evaluate("document.activeElement.select()")
        self._call("Input.insertText", text=text)

    def screenshot(self, x, y, width, height):
        clip = {"x": x, "y": y, "width": width, "height": height, "scale": 1}
        answer = self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(answer["data"])

    def _call(self, method, **parameters):
        message = {"id": next(self._numbers), "method": method, "params": parameters}
        self._process.stdin.write(json.dumps(message | self._session).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != message["id"]:
            self.events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1(2**20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
