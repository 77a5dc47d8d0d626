"""Watches what a run reads and decodes."""

from beam_pipeline import storage
from beam_pipeline.encoding import pixels


class Work:
    """The paths that are read, and one item for each image that is decoded."""

    def __init__(self, monkeypatch):
        self.read, self.decoded = [], []
        for name in ("read", "open_stream", "checksum"):
            monkeypatch.setattr(storage, name, _logged(getattr(storage, name), self.read))
        monkeypatch.setattr(pixels, "decode", _logged(pixels.decode, self.decoded))

    def clear(self):
        self.read.clear()
        self.decoded.clear()

    def names(self, folder, suffixes=(".jpg", ".png", ".ppm")):
        inside = (path for path in self.read if path.startswith(f"{folder}/"))
        return {p.removeprefix(f"{folder}/") for p in inside if p.endswith(suffixes)}


def _logged(function, log):
    return lambda first, *more, **named: log.append(first) or function(first, *more, **named)
