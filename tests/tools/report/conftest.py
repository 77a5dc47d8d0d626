import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import beam_pipeline
from tests.support import pages
from tests.support.images import draw_folders, encoded, write
from tests.support.records import read_stats


@pytest.fixture
def report(cli):
    """Runs the command, and gives the page as a tree."""

    def run(folder, *flags):
        result = cli("report", folder, *flags)
        assert result.returncode == 0, result.stderr
        return pages.parse((folder / "report.html").read_bytes())

    return run


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """Hostile names, two rejects, a leak, and one file under two labels."""
    root = tmp_path_factory.mktemp("faulty")
    counts = {"train/cats": 30, "train/dogs": 3, "val/cats": 4}
    images = draw_folders(root / "in", counts | {f"train/{name}": 2 for name in pages.HOSTILE})
    shutil.copy(images / "train/cats/007.jpg", images / "val/cats/leak.jpg")
    shutil.copy(images / "train/cats/011.jpg", images / "train/dogs/<script>.jpg")
    write(images / "train/cats/<script>alert(1).jpg", b"<script>alert(1)</script>")
    write(images / "train/cats/empty.jpg", b"")
    output = root / 'it\'s "<script>" [1]'
    beam_pipeline.convert(images, output, num_shards=3, label_offset=1, image_size=32)
    return output


@pytest.fixture(scope="session")
def annotated(tmp_path_factory):
    root = tmp_path_factory.mktemp("annotated")
    include = "boxes,captions,masks,keypoints"
    beam_pipeline.convert(
        pages.draw_coco(root / "in"), root / "out", image_size=200, include=include
    )
    return root / "out"


@pytest.fixture(scope="session")
def huge(tmp_path_factory):
    """1,000 classes of noise, in one shard that is linked 2,000 times: two million records."""
    root, rng, copies = tmp_path_factory.mktemp("huge"), np.random.default_rng(0), 2000
    for number in range(1000):
        noise = Image.fromarray(rng.integers(0, 256, (160, 160, 3), np.uint8))
        write(root / f"in/class {number:04d} of a thousand/a.jpg", encoded(noise))
    stats = beam_pipeline.convert(root / "in", root / "out", num_shards=1).model_dump(mode="json")
    shard, train = stats["shards"][0], stats["splits"]["train"]
    stats["shards"] = [shard | {"path": f"train-{number}.tfrecord"} for number in range(copies)]
    for each in stats["shards"]:
        os.link(root / "out" / shard["path"], root / "out" / each["path"])
    train |= {"count": 1000 * copies, "class_counts": dict.fromkeys(stats["classes"], copies)}
    stats["counts"] |= {"found": train["count"], "written": train["count"]}
    (root / "out/stats.json").write_text(json.dumps(stats))
    return root / "out"


@pytest.fixture(scope="session")
def features(faulty, tmp_path_factory):
    """`faulty` with 2x3 ones in place of each image, written with TensorFlow."""
    import tensorflow as tf

    folder, stats = tmp_path_factory.mktemp("features"), read_stats(faulty)
    for shard in stats["shards"]:
        payloads = tf.data.TFRecordDataset(str(faulty / shard["path"])).as_numpy_iterator()
        with tf.io.TFRecordWriter(str(folder / shard["path"])) as writer:
            for example in map(tf.train.Example.FromString, payloads):
                del example.features.feature["image/encoded"]
                values = example.features.feature["image/features"].bytes_list.value
                values.append(np.ones(6, "<f2").tobytes())
                writer.write(example.SerializeToString())
        shard["bytes"] = (folder / shard["path"]).stat().st_size
    stats["features"]["image/features"] = stats["features"].pop("image/encoded")
    stats["manifest"] = []
    stats["feature_map"] = {"backbone": "ones", "shape": [2, 3], "dtype": "float16"}
    (folder / "stats.json").write_text(json.dumps(stats))
    return folder
