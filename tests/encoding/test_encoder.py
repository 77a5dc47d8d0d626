"""Read-ahead: that it happens where reads are slow, and that it is bounded in bytes."""

import threading
import time

import psutil
import pytest

from beam_pipeline import convert, storage
from beam_pipeline.encoding import encoder, pool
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
    source = fake_bucket.upload(tmp_path / "in", "in")
    convert_file = encoder.convert_file
    converted = []
    ahead = []

    def slow_convert(*arguments, **named):
        time.sleep(0.02)
        reads = sum(request.action == "read" for request in fake_gcs.requests)
        ahead.append(reads - len(converted))
        converted.append(arguments[1])
        return convert_file(*arguments, **named)

    monkeypatch.setattr(encoder, "_READ_AHEAD_BYTES", 2_500_000)
    monkeypatch.setattr(encoder, "convert_file", slow_convert)
    convert(source, tmp_path / "out", workers=workers)
    # Two files fit the bound, in each of the two units in flight.
    assert len(converted) == 40 and max(ahead) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("padding", "boxes", "workers", "expected"),
    [
        (50_000, 1, 2, False),
        (0, 1, 2, True),
        (50_000, 9, 2, True),
        (50_000, 1, 8, True),
        (0, 9, 1, False),
    ],
    ids=["photos", "thumbnails", "many boxes", "many cores", "one core"],
)
def test_processes_are_for_work_that_holds_the_gil(
    tmp_path, monkeypatch, padding, boxes, workers, expected
):
    rows = ["filename,class,xmin,ymin,xmax,ymax"]
    for number in range(4):
        write(tmp_path / f"in/{number}.jpg", encoded(photo(number)) + bytes(padding))
        rows += [f"{number}.jpg,cat,{left},1,20,20" for left in range(boxes)]
    table = write(tmp_path / "in/boxes.csv", "\n".join(rows).encode())
    children = []
    monkeypatch.setattr(pool, "_FEWEST_IMAGES", 4)
    monkeypatch.setattr(pool, "_FEWEST_SMALL_IMAGES", 4)

    before = set(psutil.Process().children())

    def look(*_):
        children.extend(set(psutil.Process().children()) - before)

    assert convert(table, tmp_path / "out", workers=workers, progress=look).counts.written == 4
    assert bool(children) == expected
