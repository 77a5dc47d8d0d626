"""The commands that `extract` prints give the same data set back, in every format."""

import os
import random

import pyarrow.parquet as pq
import pytest

from beam_pipeline import convert
from tests.support import random_sets
from tests.support.extracting import extracted, run_printed
from tests.support.records import read_records, read_stats

FORMATS = ["folders", "coco", "yolo"]
# To try more seeds, set this variable to their count, or to `FIRST,END`.
SEEDS = range(*map(int, os.environ.get("SHARDWRIGHT_TEST_SEEDS", "1").split(",")))
VOCABULARY = ["classes", "object_ids", "keypoint_names", "keypoint_mirrors", "label_offset"]


def contents(folder, without=()):
    """Returns each image's record and manifest values by its id, and the vocabulary."""
    stats = read_stats(folder)
    images = {}
    for row in pq.read_table(folder / "manifest").to_pylist():
        if row["status"] == "written":
            names = ["split", "group", "source_id", "score", "count", "fold"]
            images[row["id"]] = {name: row.get(name) for name in names}
    for split in stats["splits"]:
        for record in read_records(folder, split):
            values = {key: value for key, value in record.items() if not key.startswith(without)}
            images[record["image/filename"][0].decode()] |= values
    return images, {name: stats[name] for name in VOCABULARY}


def random_set(root, seed, output_format):
    """Converts a seeded input to `root/old`. The seed 0 gives it everything at once."""
    rng = random.Random(seed)
    kinds = {kind for kind in random_sets.KINDS if not seed or rng.random() < 0.5}
    if output_format == "yolo" or kinds & {"masks", "keypoints"}:
        kinds.add("boxes")
    options = {"folds": 2, "splits": "train:0.7,validation:0.3", "image_size": 48, "seed": 5}
    if seed:
        options = {name: value for name, value in options.items() if rng.random() < 0.7}
        if "image_size" in options:
            options["fit"] = rng.choice(["crop", "pad", "stretch", "longer"])
        options["channels"] = rng.choice([1, 3, 3, 4])
    convert(
        random_sets.write_recipe(root / "in", seed, kinds),
        root / "old",
        reader=random_sets.READER,
        include=["labels", "captions", "boxes", *sorted(kinds & {"masks", "keypoints"})],
        **options,
    )
    return root / "old"


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("output_format", FORMATS)
def test_the_stored_images_convert_back(output_format, seed, tmp_path, cli):
    old = random_set(tmp_path, seed, output_format)

    result = extracted(cli, old, tmp_path / "my files", "--format", output_format)
    run_printed(cli, result["convert_back"], tmp_path / "new")

    about_the_source = ("image/source/", "image/key/")
    assert contents(tmp_path / "new", about_the_source) == contents(old, about_the_source)
    assert result["update"] is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("output_format", FORMATS)
def test_the_originals_convert_back_and_change_nothing(output_format, seed, tmp_path, cli):
    old = random_set(tmp_path, seed, output_format)
    before = contents(old)
    version = read_stats(old)["version"]

    flags = ["--format", output_format, "--from_sources", "--reader", random_sets.READER]
    result = extracted(cli, old, tmp_path / "my files", *flags)
    run_printed(cli, result["convert_back"], tmp_path / "new")
    run_printed(cli, result["update"])

    assert contents(tmp_path / "new") == before
    assert contents(old) == before
    assert read_stats(old)["changes"]["unchanged"] == len(before[0])
    assert read_stats(old)["version"] == read_stats(tmp_path / "new")["version"] == version
