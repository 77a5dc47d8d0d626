"""Reads shuffled, randomly cropped and flipped batches with one library, on all cores.

    python readers.py NAME FOLDER [RECORDS] [--prepare] [--seconds S]

FOLDER has `records`, and the same JPEGs in the class folders of `pictures`. `--prepare` stores
those in the library's own container. The file `rates` then gets the images per CPU second of all
processes, the images a second, and the CPU microseconds an image of the main process.
"""

import argparse
import io
import itertools
import math
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

BATCH, SIDE = 64, 224
AUGMENT = "resized_crop,flip"
CORES = len(os.sched_getaffinity(0))
WARM_UP_BATCHES = 4 * CORES


def pictures(folder):
    for label, its in enumerate(sorted(Path(folder, "pictures").iterdir())):
        yield from ((path, label) for path in sorted(its.iterdir()))


def window(height, width):
    """Returns the top, left, height and width of a usual random resized crop."""
    for _ in range(10):
        area = height * width * random.uniform(0.08, 1)
        ratio = (4 / 3) ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            return (
                random.randint(0, height - rows),
                random.randint(0, width - columns),
                rows,
                columns,
            )
    return 0, 0, height, width


def decoding(options):
    """Only decodes whole JPEGs that are in memory, with the decoder that `batches` uses."""
    import simplejpeg

    files = [path.read_bytes() for path, _ in pictures(options.folder)]
    random.shuffle(files)

    def decode(start):
        for data in files[start : start + BATCH]:
            simplejpeg.decode_jpeg(data)

    with ThreadPoolExecutor(CORES) as pool:
        while True:
            yield from pool.map(decode, range(0, len(files) - BATCH, BATCH))


def batches(options, workers=0):
    import beam_pipeline

    records = beam_pipeline.open_dataset(options.records, "train", SIDE)
    return records.batches(BATCH, augment=AUGMENT, workers=workers)


def workers(options):
    return batches(options, CORES)


def load(options):
    from beam_pipeline.training import load

    return iter(load(options.records, "train", BATCH, SIDE, augment=AUGMENT))


def _torchvision_steps():
    from torchvision.transforms import v2

    return [v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()]


def _data_loader(dataset):
    from torch.utils.data import DataLoader, RandomSampler

    endless = RandomSampler(dataset, num_samples=10**9)
    return iter(DataLoader(dataset, BATCH, sampler=endless, num_workers=CORES))


def torchvision(options):
    """`ImageFolder` as it comes, which decodes and resizes with Pillow."""
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    transform = v2.Compose([*_torchvision_steps(), v2.PILToTensor()])
    return _data_loader(ImageFolder(f"{options.folder}/pictures", transform))


def torchvision_tensors(options):
    """The faster way that torchvision recommends: its own decoder, and uint8 tensors."""
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    transform = v2.Compose(_torchvision_steps())
    return _data_loader(ImageFolder(f"{options.folder}/pictures", transform, loader=decode_image))


def tf_data(options, antialias=True):
    import tensorflow as tf

    spec = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }

    def prepare(record):
        encoded, label = map(tf.io.parse_single_example(record, spec).get, spec)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(encoded),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(encoded, tf.concat([corner[:2], size[:2]], 0), 3)
        image = tf.image.resize(image, [SIDE, SIDE], antialias=antialias)
        return tf.image.random_flip_left_right(tf.cast(image, tf.uint8)), label

    shards = sorted(map(str, Path(options.records).rglob("*.tfrecord")))
    dataset = tf.data.TFRecordDataset(shards).repeat().shuffle(1000)
    return iter(dataset.map(prepare, num_parallel_calls=CORES).batch(BATCH).prefetch(2))


def tf_data_aliased(options):
    return tf_data(options, antialias=False)


def grain(options):
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter
    from PIL import Image

    path = f"{options.folder}/set.array_record"
    if options.prepare:
        writer = ArrayRecordWriter(path, "group_size:1,uncompressed")
        for picture, label in pictures(options.folder):
            writer.write(bytes([label]) + picture.read_bytes())
        writer.close()

    def prepare(record):
        image = Image.open(io.BytesIO(record[1:]))
        top, left, height, width = window(image.height, image.width)
        box = (left, top, left + width, top + height)
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(image), record[0]

    source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(path))
    rows = source.shuffle(0).repeat().map(prepare)
    return iter(rows.to_iter_dataset(grain.ReadOptions(CORES, 2 * BATCH)).batch(BATCH))


def _litdata_item(picture):
    path, label = picture
    return path.read_bytes(), label


def litdata(options):
    import litdata
    import torch
    from torchvision.io import decode_jpeg
    from torchvision.transforms import v2

    path = f"{options.folder}/litdata"
    if options.prepare:
        # An epoch's start costs time, so the epoch is made longer than any run.
        inputs = list(pictures(options.folder)) * 4
        litdata.optimize(
            _litdata_item, inputs, path, chunk_bytes="64MB", num_workers=1, mode="overwrite"
        )
    steps = v2.Compose(_torchvision_steps())

    def prepare(item):
        data, label = item
        return steps(decode_jpeg(torch.frombuffer(data, dtype=torch.uint8))), label

    dataset = litdata.StreamingDataset(path, shuffle=True, transform=prepare)
    loader = litdata.StreamingDataLoader(
        dataset, batch_size=BATCH, num_workers=CORES, multiprocessing_context="fork"
    )
    return (batch for _ in itertools.count() for batch in loader)


def spdl(options):
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def decode(picture):
        packets = spdl.io.demux_image(str(picture[0]))
        top, left, height, width = window(packets.height, packets.width)
        filters = [f"crop={width}:{height}:{left}:{top}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
        if random.random() < 0.5:
            filters.append("hflip")
        return spdl.io.decode_packets(packets, filter_desc=",".join([*filters, "format=rgb24"]))

    files = list(pictures(options.folder))
    random.shuffle(files)
    builder = PipelineBuilder().add_source(itertools.cycle(files))
    builder = builder.pipe(decode, concurrency=2 * CORES).aggregate(BATCH)
    builder = builder.pipe(lambda frames: spdl.io.to_numpy(spdl.io.convert_frames(frames)))
    pipeline = builder.add_sink(2).build(num_threads=CORES, max_failures=0)
    with pipeline.auto_stop():
        yield from pipeline


def clocks():
    """Returns the CPU time of this process with its children, the time, and its own CPU time."""
    process = psutil.Process()
    tree = [process, *process.children(recursive=True)]
    cpu = sum(sum(member.cpu_times()[:4]) for member in tree)
    return np.array([cpu, time.perf_counter(), time.process_time()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("folder")
    parser.add_argument("records", nargs="?")
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--seconds", type=float, default=0)
    options = parser.parse_args()
    options.records = options.records or f"{options.folder}/records"
    reader = globals()[options.name](options)
    for _ in itertools.islice(reader, WARM_UP_BATCHES):
        pass
    began = clocks()
    images = 0
    for _ in reader:
        images += BATCH
        if time.perf_counter() > began[1] + options.seconds:
            break
    cpu, seconds, own = clocks() - began
    Path("rates").write_text(f"{images / max(cpu, 0.01)} {images / seconds} {own / images * 1e6}")
    if hasattr(reader, "close"):
        reader.close()


if __name__ == "__main__":
    main()
