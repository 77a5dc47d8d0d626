"""The limit: Shardwright's own kernel in a process pool. No Beam, statistics or balancing."""

import multiprocessing
import os
import sys
from pathlib import Path

from beam_pipeline import Config
from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset import example, framing
from beam_pipeline.encoding import allocator
from beam_pipeline.encoding.image import decode, encode, resize
from beam_pipeline.sample.geometry import fit_geometry

SOURCE, TARGET, FORMAT = sys.argv[1:]
OPTIONS = Config(input=SOURCE, output=TARGET, image_size=224, image_format=FORMAT).view(
    EncodeOptions
)
CORES = len(os.sched_getaffinity(0))
SHARDS = max(4, CORES)


def write_shard(number: int, paths: list[Path]) -> None:
    with open(f"{TARGET}/{number}.tfrecord", "wb") as shard:
        for path in paths:
            picture = decode.decode(path.read_bytes(), OPTIONS, "crop")
            where = fit_geometry(picture.upright_size, OPTIONS.image_size[0], "crop")
            pixels = resize.transform(picture.pixels, where, "lanczos", shrink=picture.shrink)
            features = {"image": encode.encode(pixels, FORMAT, 90), "name": path.name}
            shard.write(framing.frame_payload(example.serialize(features)))


if __name__ == "__main__":
    allocator.tune_process()
    photos = sorted(Path(SOURCE).glob("*/*.jpg"))
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        pool.starmap(write_shard, [(n, photos[n::SHARDS]) for n in range(SHARDS)], chunksize=1)
