"""No command hangs on a named pipe that is where a file should be."""

import os
import shutil
import signal

import pytest

from beam_pipeline import convert, storage
from tests.support.images import draw_folders


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipes")
    convert(draw_folders(folder / "photos", {"cats": 2}), folder / "set")
    return folder / "set"


@pytest.fixture(autouse=True)
def _no_hang():
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(60)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize(
    ("command", "pattern", "status"),
    [
        (["inspect"], "*.tfrecord", 0),
        (["report"], "*.tfrecord", 1),
        (["extract", "--output=files"], "*.tfrecord", 1),
        (["verify"], "*.tfrecord", 1),
        (["inspect"], "stats.json", 1),
    ],
    ids=str,
)
def test_a_command_ends(cli, whole, tmp_path, monkeypatch, command, pattern, status):
    monkeypatch.chdir(tmp_path)
    (file := next(shutil.copytree(whole, tmp_path / "set").glob(pattern))).unlink()
    os.mkfifo(file)

    done = cli(command[0], "set", *command[1:])

    assert done.returncode == status
    assert file.name in done.stdout + done.stderr


def test_a_pipe_from_the_shell_is_read():
    source, sink = os.pipe()
    os.write(sink, b"seed: 1")
    os.close(sink)

    assert storage.read(f"/dev/fd/{source}") == b"seed: 1"
    os.close(source)
