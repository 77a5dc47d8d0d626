"""Reads and groups a generated file of COCO train2017's shape, and prints time and peak memory.

    python benchmarks/annotations.py FOLDER [--include boxes,masks]

The folder gets 118,287 empty image files and a JSON file of 860,000 polygons. Only reading is
measured, from the start of a new process to the last grouped sample; no image is opened.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

IMAGES, OBJECTS, CATEGORIES, POINTS = 118_287, 860_000, 80, 24


def generate(folder: Path) -> None:
    """As in the real file, categories come last. An image's objects are scattered all over it."""
    rng = random.Random(0)
    names = [f"{number:012d}.jpg" for number in range(IMAGES)]
    for name in ("train2017", "annotations"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / "train2017" / name).touch()
    images = [
        {"id": number, "file_name": name, "width": 640, "height": 480}
        | {"coco_url": f"http://images.cocodataset.org/train2017/{name}"}
        for number, name in enumerate(names)
    ]
    outlines = [
        json.dumps([[round(rng.uniform(100, 400), 2) for _ in range(2 * POINTS)]])
        for _ in range(1000)
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(CATEGORIES)]
    with open(folder / "annotations" / "instances_train2017.json", "w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "annotations": [')
        for number in range(OBJECTS):
            fields = {
                "area": rng.uniform(10, 40_000),
                "iscrowd": 0,
                "image_id": rng.randrange(IMAGES),
                "bbox": [round(rng.uniform(1, 230), 2) for _ in range(4)],
                "category_id": rng.randrange(CATEGORIES),
                "id": number,
            }
            outline = rng.choice(outlines)
            file.write(f'{"," * (number > 0)}{{"segmentation": {outline}, {json.dumps(fields)[1:]}')
        file.write(f'], "categories": {json.dumps(categories)}}}')


def read(folder: Path, include: str) -> None:
    import apache_beam as beam

    from beam_pipeline.config.convert import Config
    from beam_pipeline.encoding import allocator
    from beam_pipeline.pipeline import runners
    from beam_pipeline.pipeline.read import ReadSamples

    allocator.tune_process()  # As the command does.
    config = Config(input=folder, output=folder / "unused", include=include)
    pipeline = runners.new_pipeline(runners.beam_options([]))
    _ = (
        pipeline
        | ReadSamples(config)
        | beam.Map(lambda sample: complex(1, len(sample.objects)))
        | beam.CombineGlobally(sum)
        | beam.Map(lambda total: print(f"{total.real:,.0f} images, {total.imag:,.0f} objects"))
    )
    runners.run_to_end(pipeline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--include", default="labels,boxes,captions")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        read(arguments.folder, arguments.include)
        return
    path = arguments.folder / "annotations" / "instances_train2017.json"
    if not path.exists():
        generate(arguments.folder)
    started = time.monotonic()
    subprocess.run([sys.executable, *sys.argv, "--child"], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{path.stat().st_size / 1e6:.0f} MB of JSON: {time.monotonic() - started:.0f} s, "
        f"{used.ru_utime + used.ru_stime:.0f} CPU s, {peak / 1e6:.0f} MB at the peak"
    )
    started = time.monotonic()
    with open(path) as file:
        loaded = json.load(file)
    print(
        f"json.load alone: {time.monotonic() - started:.0f} s, {len(loaded['annotations']):,} rows"
    )


if __name__ == "__main__":
    main()
