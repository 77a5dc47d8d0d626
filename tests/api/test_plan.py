import re
import shutil

import pytest
from PIL import Image

import beam_pipeline
from beam_pipeline import plan
from tests.support import pages
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.records import read_stats


def written_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.tfrec*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flowers", {}),
        ("flowers", {"image_size": 224}),
        ("coco", {}),
        ("coco", {"image_size": 299, "include": "boxes,captions,masks"}),
    ],
)
def test_size_is_within_15_percent_on_real_photos(real_data, tmp_path, name, options):
    planned = plan(real_data / name, **options)
    beam_pipeline.convert(real_data / name, tmp_path / "out", **options)
    assert planned.bytes_out == pytest.approx(written_bytes(tmp_path / "out"), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_few_huge_files_among_many_small_ones_are_counted(tmp_path, seed):
    images = draw_folders(tmp_path / "in", {"": 600}, size=(16, 16))
    for number in range(3):
        write(images / f"huge{number}.jpg", encoded(photo(number, (900, 900)), quality=100))
    planned = plan(images, seed=seed)
    beam_pipeline.convert(images, tmp_path / "out")
    assert len(planned.tried) < 250
    assert planned.bytes_out == pytest.approx(written_bytes(tmp_path / "out"), rel=0.05)


def test_counts_and_shards_are_those_of_convert(tmp_path):
    images = draw_folders(tmp_path / "in", {"a": 40, "b": 25, "c": 9})
    options = {"splits": "train:0.7,test:0.3", "max_per_class": 20, "seed": 4, "hosts": 2}
    options |= {"image_size": "16,48", "shard_size": "10kB"}
    planned = plan(images, **options)
    beam_pipeline.convert(images, tmp_path / "out", **options)
    stats = read_stats(tmp_path / "out")
    assert {name: split.model_dump() for name, split in planned.splits.items()} == stats["splits"]
    assert planned.diagnostics.dropped == stats["drops"]
    for split, size, count, total in planned.shards:
        real = [s["bytes"] for s in stats["shards"] if (s["split"], s["size"]) == (split, size)]
        assert count == len(real) and total == pytest.approx(sum(real), rel=0.05)


def test_command_prints_the_plan_and_writes_nothing(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_folders("in", {"train/cats": 6, "train/dogs": 4, "val/cats": 2, "val/dogs": 1})
    before = set(tmp_path.rglob("*"))
    result = cli("plan", "--input", "in", "--output", "out", "--label_offset", 1, "--num_shards", 2)
    printed = " ".join(result.stdout.split())
    assert result.returncode == 0 and set(tmp_path.rglob("*")) == before
    for expected in ("Format: folders", "1 cats 6 2 2 dogs 4 1", "train original 10 2", "4 shards"):
        assert expected in printed
    assert re.search(r"Estimated time: \d+ s", printed) and "Warning" not in printed


def test_boxes_have_their_own_label_map(tmp_path, cli):
    result = cli("plan", "--input", pages.draw_coco(tmp_path), "--keep_category_ids")
    printed = " ".join(result.stdout.split())
    for expected in ("Format: coco", "Annotations: 1 box, captions", "7 <script> 1"):
        assert expected in printed


def test_a_dataflow_command_only_reads_its_buckets(tmp_path, fake_gcs, fake_bucket, cli):
    images = fake_bucket.upload(draw_folders(tmp_path, {"a": 3, "b": 2}), "in")
    fake_gcs.requests.clear()
    cloud = ["--runner=DataflowRunner", "--project=p", "--region=r", "--wait=false"]
    cloud += [f"--temp_location={fake_bucket.url}/temp", f"--dataflow_endpoint={fake_gcs.url}"]
    result = cli("plan", "--input", images, "--output", f"{fake_bucket.url}/out", *cloud)
    assert result.returncode == 0 and "5 images in 2 classes" in result.stdout
    assert {request.action for request in fake_gcs.requests} <= {
        "list",
        "read",
        "stat",
        "get bucket",
    }


def test_flags_are_those_of_convert(tmp_path, cli):
    flags = [
        set(re.findall(r"^  --\w+", cli(c, "--help").stdout, re.M)) for c in ("plan", "convert")
    ]
    assert flags[0] == flags[1] and len(flags[0]) > 20
    result = cli("plan", "--input", tmp_path, "--image_sise", 8)
    assert result.returncode == 2 and "Did you mean --image_size?" in result.stderr
    config = write(tmp_path / "job.yaml", f"input: {tmp_path}\n".encode())
    result = cli("plan", "--config", config)
    assert result.returncode == 1 and f"No image found in {tmp_path}" in result.stderr


@pytest.mark.parametrize(
    ("counts", "options", "expected"),
    [
        ({"train/a": 2, "train/b": 2, "val/a": 1}, {}, "validation has no image of class b"),
        ({"a": 20, "b": 2}, {}, "a has 20 images, and b only 2"),
        ({"": 3}, {"image_size": 60, "quality": 50}, "upscaled to 60x60, by up to 1.2 times"),
        ({"": 3}, {"image_format": "png"}, "times larger than the input"),
        ({"": 1}, {"splits": "train:0.9,test:0.1"}, "The split test would be empty"),
        ({"": 3}, {"num_shards": 8}, "only 3 images, so it has 3 shards, not 8"),
    ],
)
def test_each_likely_mistake_gets_one_warning(tmp_path, counts, options, expected):
    (warning,) = plan(draw_folders(tmp_path, counts), **options).warnings
    assert expected in warning


@pytest.mark.parametrize("mode", ["RGBA", "P", "RGB"])
def test_jpeg_for_sprites(tmp_path, mode):
    write(tmp_path / "a.png", encoded(Image.new("RGBA", (32, 32), "red").convert(mode), "PNG"))
    assert any("sprites" in warning for warning in plan(tmp_path).warnings)
    assert not any("sprites" in warning for warning in plan(tmp_path, channels=4).warnings)


def test_rejects_in_the_sample(tmp_path):
    write(draw_folders(tmp_path, {"": 9}) / "bad.jpg", b"not an image")
    (warning,) = plan(tmp_path).warnings
    assert "1 of 10 images" in warning and "bad.jpg" in warning and "would fail" in warning
    assert "would fail" not in plan(tmp_path, max_rejected=1).warnings[0]
    assert "would fail" in plan(tmp_path, max_file_bytes=10, max_rejected="100%").warnings[0]


def test_an_output_that_already_holds_a_data_set(tmp_path):
    images, output = draw_folders(tmp_path / "in", {"": 2}), tmp_path / "out"
    beam_pipeline.convert(images, output, image_size=16)
    assert not plan(images, output, image_size=16).warnings
    assert "would refuse" in plan(images, output, image_size=8).warnings[0]
    assert "would replace" in plan(images, output, image_size=8, overwrite=True).warnings[0]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    beam_pipeline.convert(draw_folders(root / "in", {"": 2}), root / "out")
    return root, shutil.copytree(root, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)


@pytest.fixture
def converted(original, monkeypatch):
    """Restores `in` and `out` to their state after the conversion, and changes to their parent."""
    root, copy = original
    shutil.rmtree(root)
    monkeypatch.chdir(shutil.copytree(copy, root))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("in/new.jpg", []),
        ("out/theirs.tfrecord", ["--overwrite"]),
        ("out/train-00000-of-00001.tfrecord", []),
        ("fresh/features.json", ["--output=fresh"]),
        ("fresh/stats.json", ["--output=fresh", "--overwrite"]),
        ("fresh", ["--output=fresh"]),
        ("in/new.jpg", ["--overwrite", "--splits=train:0.99,test:0.01"]),
    ],
)
def test_plan_never_recommends_what_convert_refuses(converted, cli, name, flags):
    write(name, encoded(photo(9)))
    planned, refused = (cli(c, "--input=in", "--output=out", *flags) for c in ("plan", "convert"))
    assert (planned.returncode, refused.returncode) == (0, 1)
    assert refused.stderr.partition("Error: ")[2] in planned.stdout
    assert "Run convert" not in planned.stdout


def test_plan_gives_the_same_warnings_as_convert(tmp_path):
    images = draw_folders(tmp_path / "in", {"train/a": 2, "train/b": 2, "train": 1, "val/a": 1})
    write(images / "test/bad.jpg", b"bad")
    options = {"hosts": 2, "num_shards": 3, "max_rejected": 1, "include": "labels,captions"}
    warnings = beam_pipeline.convert(images, tmp_path / "out", **options).warnings
    assert len(warnings) > 4 and set(warnings) <= set(plan(images, **options).warnings)


def test_a_class_of_boxes_that_a_split_lacks(tmp_path):
    rows = [("TRAIN", 0, "car"), ("TRAIN", 0, "bus"), ("TEST", 1, "car")]
    text = "".join(f"{split},00{n}.jpg,{name},0.1,0.1,,,0.5,0.5,,\n" for split, n, name in rows)
    table = write(draw_folders(tmp_path, {"": 2}) / "boxes.csv", text.encode())
    assert plan(table).warnings == ["test has no object of class bus."]


def test_a_table_gives_no_file_sizes_and_names_a_missing_file(tmp_path):
    rows = "".join(f"{number:03d}.jpg,{'ab'[number % 2]}\n" for number in range(301))
    table = write(draw_folders(tmp_path / "in", {"": 300}) / "labels.csv", rows.encode())
    planned = plan(table)
    stats = beam_pipeline.convert(table, tmp_path / "out")
    assert planned.bytes_out == pytest.approx(written_bytes(tmp_path / "out"), rel=0.05)
    assert planned.bytes_in == pytest.approx(stats.bytes_in, rel=0.05)
