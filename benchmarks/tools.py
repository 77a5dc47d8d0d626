"""The tools that are compared: how each is installed and run, and how its output is checked."""

import io
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from pyarrow import parquet

from beam_pipeline.dataset import example, framing
from tests.support.commands import UV

CACHE = Path(__file__).parents[1] / ".cache"
_PEERS = Path(__file__).with_name("peers")
LOOPBACK_ALONE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_IMAGE_KEYS, _NAME_KEYS = (
    ("image/encoded", "image", "jpg", "png"),
    ("image/filename", "name", "url"),
)


def python_with(name: str, packages: tuple[str, ...]) -> Path:
    venv = CACHE / "benchmark-venvs" / name.replace(" ", "-").lower()
    if not (venv / "installed").exists():
        print(f"Installing {name}", file=sys.stderr)
        subprocess.run([*UV, "venv", "--clear", "--python", sys.executable, venv], check=True)
        install = ["pip", "install", "--compile-bytecode", "--python", venv, *packages]
        subprocess.run([*UV, *install], check=True)
        (venv / "installed").touch()
    return venv / "bin/python"


class Tool(NamedTuple):
    name: str
    # From the input, the output and the image format to the arguments of its Python.
    arguments: Callable[[Path, Path, str], list[object]]
    packages: tuple[str, ...] = ()
    # It listens on every interface, so it gets a network of its own.
    listens: bool = False

    def command(self, source: Path, target: Path, image_format: str = "jpeg") -> list[object]:
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        arguments = self.arguments(source, target, image_format)
        return [*LOOPBACK_ALONE * self.listens, self.python(), *arguments]

    def python(self) -> Path:
        """Variants of a tool, named as in "tool, variant", share it."""
        return python_with(self.name.partition(",")[0], self.packages)


def shardwright(*flags: object) -> Tool:
    def arguments(source: Path, target: Path, image_format: str) -> list[object]:
        paths = ["--input", source, "--output", target, "--image_format", image_format]
        return ["-P", "-m", "beam_pipeline", "convert", *paths, *flags]

    return Tool("Shardwright", arguments, OURS)


def earlier(revision: str, *flags: object) -> Tool:
    packages = (f"git+{CACHE.parent.as_uri()}@{revision}", *OURS[2:])
    return shardwright(*flags)._replace(name=f"Shardwright at {revision}", packages=packages)


def _peer(name: str, script: str, *packages: str) -> Tool:
    file, *flags = script.split()
    return Tool(name, lambda *arguments: [_PEERS / file, *arguments, *flags], packages)


def _model_garden(source: Path, target: Path, _: str) -> list[object]:
    return [
        *("-m", "official.vision.data.create_coco_tf_record", "--num_shards=4"),
        f"--image_dir={source}/train2017",
        f"--object_annotations_file={source}/annotations/instances_train2017.json",
        f"--output_file_prefix={target}/train",
    ]


# As a user installs it: beside TensorFlow and pandas, Beam takes longer to import.
OURS = ("-e", str(CACHE.parent), "-c", str(CACHE.parent / "requirements/constraints.txt"))
SHARDWRIGHT = shardwright("--image_size=224", "--num_shards=4")
BILINEAR = shardwright("--image_size=224", "--num_shards=4", "--interpolation=bilinear")._replace(
    name="Shardwright, bilinear"
)
BARE_POOL = _peer("Bare process pool", "bare_pool.py", *OURS)
CHECK_AND_COPY = _peer("Bare process pool, checking and copying", "check_and_copy.py", *OURS)
TF_DATA = _peer("tf.data", "tf_data.py", "tensorflow")
ANTIALIASED = _peer("tf.data, antialiased", "tf_data.py antialias", "tensorflow")
HF_DATASETS = _peer("Hugging Face datasets", "hf_datasets.py", "datasets", "pillow")
RAY_DATA = _peer("Ray Data", "ray_data.py", "ray[data]", "pillow")._replace(listens=True)
IMG2DATASET = _peer(
    "img2dataset", "img2dataset_files.py", "img2dataset", "tensorflow", "tensorflow_io"
)
TEXTBOOK_BEAM = _peer(
    "Textbook Beam", "textbook_beam.py", "apache-beam[gcp]", "tensorflow", "pillow"
)
TFDS = _peer("TFDS builder", "tfds_builder.py", "tensorflow-datasets", "tensorflow", "pillow")
MODEL_GARDEN = Tool("Model Garden", _model_garden, ("tf-models-official==2.20.0",))


def shards_in(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*.tfrecord*"))) or [*folder.glob("*.parquet")]


def images_in(folder: Path) -> Iterator[tuple[str, bytes]]:
    """The source's file name, and the stored image, for each record."""
    for shard in shards_in(folder):
        if shard.suffix == ".parquet":
            rows = parquet.read_table(shard).to_pylist()
            yield from ((Path(row["name"]).name, row["image"]) for row in rows)
            continue
        with shard.open("rb") as stream:
            for record in map(example.parse, framing.read_payloads(stream)):
                name, image = (
                    next(record[key][0] for key in keys if key in record)
                    for keys in (_NAME_KEYS, _IMAGE_KEYS)
                )
                yield name.decode().rpartition("/")[2], image


def check_complete(tool: Tool, source: Path, target: Path, copies: int = 1) -> None:
    written = sorted(name for name, image in images_in(target) if image)
    if written != sorted([path.name for path in source.glob("*/*.jpg")] * copies):
        raise SystemExit(f"{tool.name} did not write each image of {source}: see {target}.")


def imbalance(target: Path) -> float:
    sizes = [shard.stat().st_size for shard in shards_in(target)]
    return max(sizes) * len(sizes) / sum(sizes)


def mean_psnr(source: Path, target: Path) -> float:
    """Against a full decode and Pillow's Lanczos. An identical image counts as 99 dB."""
    paths, values = {path.name: path for path in source.glob("*/*.jpg")}, []
    for name, image in images_in(target):
        expected = ImageOps.fit(Image.open(paths[name]), (224, 224), Image.Resampling.LANCZOS)
        error = np.mean((np.asarray(Image.open(io.BytesIO(image)), float) - expected) ** 2)
        values.append(10 * np.log10(255**2 / error) if error else 99)
    return float(np.mean(values))
