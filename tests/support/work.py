import pytest

from beam_pipeline import storage
from beam_pipeline.encoding import pixels


@pytest.fixture
def work(monkeypatch):
    """The paths that are read, and one item for each image that is decoded."""

    class Work:
        def __init__(self):
            self.read, self.decoded = [], []

        def clear(self):
            self.read.clear()
            self.decoded.clear()

        def names(self, folder, suffixes=(".jpg", ".png", ".ppm")):
            inside = (path for path in self.read if path.startswith(f"{folder}/"))
            return {p.removeprefix(f"{folder}/") for p in inside if p.endswith(suffixes)}

    def logged(function, log):
        return lambda first, *more, **named: log.append(first) or function(first, *more, **named)

    seen = Work()
    for name in ("read", "open_stream", "checksum"):
        monkeypatch.setattr(storage, name, logged(getattr(storage, name), seen.read))
    monkeypatch.setattr(pixels, "decode", logged(pixels.decode, seen.decoded))
    return seen
