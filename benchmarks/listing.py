"""How a bucket's listing fans out, by the shape of its names. The bucket is a loopback fake.

python -m benchmarks.listing [--names 1000000]
"""

import argparse
import hashlib
import os
from collections.abc import Callable

from beam_pipeline.sources.listing import FileBatch, ListFiles
from beam_pipeline.sources.tasks import Task
from tests.support.fake_gcs import FakeGcs

# The name of the nth of so many images.
_SHAPES: dict[str, Callable[[int, int], str]] = {
    "one counter": lambda n, _: f"IMG_{n:012d}",
    "hashes": lambda n, _: hashlib.sha256(b"%d" % n).hexdigest()[:32],
    "97% behind one prefix": lambda n, of: f"a{n}" if n < 0.03 * of else f"cam7_2024-{n:09d}",
    "200 folders, one with 70%": lambda n, of: (
        f"c{n % 200:03d}/{n}" if n < 0.3 * of else f"c145/x{n}"
    ),
}


def count_files(output: list[object]) -> int:
    return sum(len(item.files) for item in output if isinstance(item, FileBatch))


def list_in_rounds() -> list[list[int]]:
    """For each round, how many images each of its tasks gave."""
    tasks: list[Task] = [ListFiles("gs://bucket")]
    rounds = []
    while tasks:
        outputs = [list(task.run()) for task in tasks]
        rounds.append([count_files(output) for output in outputs])
        tasks = [item for output in outputs for item in output if isinstance(item, Task)]
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", type=int, default=1_000_000)
    count = parser.parse_args().names
    for shape, name_of in _SHAPES.items():
        with FakeGcs() as server:
            os.environ["STORAGE_EMULATOR_HOST"] = server.url
            for number in range(count):
                server.put("bucket", f"{name_of(number, count)}.jpg", b"x")
            rounds = list_in_rounds()
        if (found := sum(map(sum, rounds))) != count:
            raise SystemExit(f"{shape}: {found} images were listed, of {count}.")
        largest = "; ".join(f"{max(tasks):,}" for tasks in rounds)
        tasks = sum(map(len, rounds))
        print(f"{shape}: {tasks} tasks, largest {largest}, {len(server.requests):,} requests")


if __name__ == "__main__":
    main()
