"""Read-ahead: that it happens where reads are slow, and that it is bounded in bytes."""

import threading
import time

import pytest

from beam_pipeline import convert, storage
from beam_pipeline.core.rendering import render
from tests.support.images import draw_folders, encoded, photo, write


def test_a_slow_mount_gets_read_ahead(tmp_path, monkeypatch):
    read, readers = storage.read, set()

    def slow_read(path, *arguments, **keywords):
        if path.endswith(".jpg"):
            readers.add(threading.current_thread().name)
            time.sleep(0.01)
        return read(path, *arguments, **keywords)

    monkeypatch.setattr(storage, "read", slow_read)
    convert(draw_folders(tmp_path / "in", {"": 200}), tmp_path / "out", workers=1)
    assert len(readers) > 4


@pytest.mark.parametrize("workers", [1, 2])
def test_read_ahead_is_bounded_in_bytes(tmp_path, fake_bucket, fake_gcs, monkeypatch, workers):
    for number in range(40):
        write(tmp_path / f"in/{number}.jpg", encoded(photo(number)) + bytes(1_100_000))
    source, make, made, ahead = (
        fake_bucket.upload(tmp_path / "in", "in"),
        render.convert_file,
        [],
        [],
    )

    def slow_make(*arguments):
        time.sleep(0.02)
        ahead.append(sum(request.action == "read" for request in fake_gcs.requests) - len(made))
        made.append(arguments[1])
        return make(*arguments)

    monkeypatch.setattr(render, "_READ_AHEAD_BYTES", 2_500_000)
    monkeypatch.setattr(render, "convert_file", slow_make)
    convert(source, tmp_path / "out", workers=workers)
    # Two files fit the bound, in each of the two units in flight.
    assert len(made) == 40 and max(ahead) <= 4
