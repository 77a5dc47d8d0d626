"""The limit for JPEGs that are not resized: a process pool that only checks and copies each."""

import multiprocessing
import os
import sys
from pathlib import Path

import simplejpeg

from beam_pipeline.dataset import example, framing

SOURCE, TARGET, _ = sys.argv[1:]
CORES = len(os.sched_getaffinity(0))
SHARDS = max(4, CORES)


def write_shard(number: int, paths: list[Path]) -> None:
    with open(f"{TARGET}/{number}.tfrecord", "wb") as shard:
        for path in paths:
            data = path.read_bytes()
            # The smallest scale reads all of the compressed data, and fails on any damage.
            simplejpeg.decode_jpeg(data, min_height=1, min_width=1, strict=True)
            features = {"image": data, "name": path.name}
            shard.write(framing.frame_payload(example.serialize(features)))


if __name__ == "__main__":
    photos = sorted(Path(SOURCE).glob("*/*.jpg"))
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        pool.starmap(write_shard, [(n, photos[n::SHARDS]) for n in range(SHARDS)], chunksize=1)
