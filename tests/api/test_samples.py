"""A user's own transforms between `ReadSamples` and `WriteDataset`."""

import dataclasses

import apache_beam as beam
import numpy as np
import pytest

from beam_pipeline import Box, Config, ReadSamples, Sample, ShardwrightError, WriteDataset
from tests.support.annotated import box_set
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.records import by_name, published, read_records


@pytest.fixture
def run(tmp_path):
    def through(*transforms, source=None):
        config = Config(input=source or tmp_path / "in", output=tmp_path / "out")
        with beam.Pipeline("FnApiRunner") as pipeline:
            samples = pipeline | ReadSamples(config) if source else pipeline
            for transform in transforms:
                samples |= transform
            _ = samples | WriteDataset(config)
        return by_name(read_records(tmp_path / "out"))

    return through


@pytest.fixture
def uri(tmp_path):
    return str(write(tmp_path / "a.jpg", encoded(photo(0, (100, 50)))))


def test_a_sample_can_be_pointed_at_another_file(run, tmp_path, uri):
    moved = beam.Map(lambda sample: dataclasses.replace(sample, uri=uri))
    records = run(moved, beam.Reshuffle(), source=draw_folders(tmp_path / "in", {"cat": 1}))
    assert records["cat/000.jpg"]["image/width"] == [100]


def test_other_changes_keep_the_listed_version():
    sample = Sample("a", "a.jpg", size=3, version="7")
    assert dataclasses.replace(sample, split="test").version == "7"


def test_boxes_can_be_read_and_filtered(run, tmp_path):
    def wide_only(sample):
        wide = tuple(box for box in sample.objects if box.width > 60 and box.height == 35)
        return dataclasses.replace(sample, objects=wide)

    records = run(beam.Map(wide_only), source=box_set(tmp_path / "in", "voc")[0])
    assert records["a.jpg"]["image/object/class/text"] == ["café".encode()]
    assert "image/object/class/text" not in records["b.jpg"]


def test_boxes_can_be_built(run, uri):
    boxes = [
        Box("cat", np.array([10, 5, 60, 30], np.float32)),
        Box("dog", (0.5, 0.5, 1, 1), relative=True, crowd=True),
    ]
    [record] = run(beam.Create([Sample("a", uri, labels=["pets"], objects=boxes)])).values()
    assert record["image/object/bbox/xmin"] == pytest.approx([0.1, 0.5])
    assert record["image/object/bbox/ymax"] == pytest.approx([0.6, 1])
    assert record["image/object/class/text"] == [b"cat", b"dog"]
    assert (record["image/object/is_crowd"], record["image/class/text"]) == ([0, 1], [b"pets"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": "cat"}, r"(?s)'a' has labels='cat'.*Write labels=\('cat',\)"),
        ({"captions": "A cat."}, r"Write captions=\('A cat.',\)"),
        ({"labels": (3,)}, "a tuple of str"),
        ({"objects": Box("cat", (0, 0, 1, 1))}, "for one"),
        ({"objects": [("cat", (0, 0, 1, 1))]}, "a tuple of Box"),
        ({"objects": [Box("cat", (0, 0, 1))]}, "four finite numbers"),
        ({"objects": [Box("cat", (0, 0, 1, np.nan))]}, "four finite numbers"),
    ],
)
def test_a_malformed_sample_is_refused(run, tmp_path, uri, fields, message):
    with pytest.raises(ShardwrightError, match=message):
        run(beam.Create([Sample("a", uri, **fields)]))
    assert published(tmp_path / "out") == {}


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_repeated_id_is_refused_before_any_image_is_read(run, tmp_path, uri, split):
    samples = [Sample("a", uri, "train"), Sample("b", uri), Sample("a", "/b.jpg", split)]
    with pytest.raises(ShardwrightError, match=r"2 samples have the id 'a'.*/b\.jpg"):
        run(beam.Create(samples))
    assert not (tmp_path / "out").exists()
