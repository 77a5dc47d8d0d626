"""Reads and groups a generated file of COCO train2017's shape, and prints time and peak memory.

    python benchmarks/annotations.py FOLDER [--include boxes,masks]

The folder gets 118,287 empty image files and a JSON file of 860,000 polygons. Each step runs in a
new process, and no image is opened:

    read       starts Python and Beam, lists the images, parses, joins, and makes the samples
    parse      turns the file into checked rows of boxes, which is the part that json.load is like
    json.load  decodes the file, and checks nothing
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
FILE = "annotations/instances_train2017.json"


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
    with open(folder / FILE, "w") as file:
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


def parse(path: Path, include: str) -> None:
    from beam_pipeline.config.convert import Config
    from beam_pipeline.config.views import SourceOptions
    from beam_pipeline.encoding import allocator
    from beam_pipeline.sources.formats import coco
    from beam_pipeline.sources.formats.parsing.text import TextFile

    allocator.tune_process()
    config = Config(input=path, output=path.parent / "unused", include=include)
    for _ in coco.read(TextFile(str(path)), config.view(SourceOptions)):
        pass


def run_step(step: str, folder: Path, include: str, started: float) -> None:
    """Runs one step, and prints the time and the memory that this process has taken."""
    if step == "read":
        read(folder, include)
    elif step == "parse":
        parse(folder / FILE, include)
    else:
        with open(folder / FILE) as file:
            # The name keeps the result alive, so that freeing it is not timed.
            _loaded = json.load(file)
    used = resource.getrusage(resource.RUSAGE_SELF)
    peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{step}: {time.time() - started:.1f} s, {used.ru_utime + used.ru_stime:.1f} CPU s, "
        f"{peak / 1e6:.0f} MB at the peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--include", default="labels,boxes,captions")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        run_step(arguments.step, arguments.folder, arguments.include, arguments.started)
        return
    path = arguments.folder / FILE
    if not path.exists():
        generate(arguments.folder)
    print(f"{path.stat().st_size / 1e6:.0f} MB of JSON", flush=True)
    for step in ("read", "parse", "json.load"):
        flags = [f"--step={step}", f"--started={time.time()}"]
        subprocess.run([sys.executable, *sys.argv, *flags], check=True)


if __name__ == "__main__":
    main()
