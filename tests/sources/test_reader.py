"""--reader: the user's own generator of samples, in folders, archives and buckets."""

import io
import json
import shutil
import textwrap
from pathlib import Path

import apache_beam as beam
import pytest
from PIL import Image

import beam_pipeline
from beam_pipeline import Config, Sample, ShardwrightError, WriteDataset
from tests.support.annotated import IMAGE, boxes, images, lay_out, read, shown

EXAMPLES = Path(__file__).parents[2] / "examples" / "readers"
FILES = {"list.txt": "a.jpg fox\nsub/b.jpg owl\n", **images("pics/a.jpg", "pics/sub/b.jpg")}
PREAMBLE = "import glob, os, pathlib\nfrom beam_pipeline import Box, Sample\ndef read(root):\n"


def reader(folder, body):
    """Writes a reader whose body starts at line 4, and returns the flag's value."""
    code = PREAMBLE + textwrap.indent(textwrap.dedent(body).strip(), "    ")
    (folder / "mine.py").write_text(code)
    return f"{folder}/mine.py:read"


def png(shade, size=(8, 8)):
    file = io.BytesIO()
    Image.new("L", size, shade).save(file, "PNG", compress_level=0)
    return file.getvalue()


@pytest.fixture(params=["folder", "zip", "gztar", "bucket", "zip in a bucket"])
def source(request, tmp_path):
    folder = lay_out(tmp_path / "in", FILES)
    if request.param == "folder":
        return str(folder)
    if request.param == "bucket":
        return request.getfixturevalue("fake_bucket").upload(folder, "in")
    if request.param != "zip in a bucket":
        return shutil.make_archive(tmp_path / "in", request.param, folder)
    shutil.make_archive(tmp_path / "zips" / "in", "zip", folder)
    return request.getfixturevalue("fake_bucket").upload(tmp_path / "zips", "zips") + "/in.zip"


def test_the_path_works_like_pathlibs_and_copies_nothing(source, tmp_path, caplog):
    body = """
        assert sorted(path.name for path in root.iterdir()) == ["list.txt", "pics"]
        assert [path.stem for path in root.glob("*/*.jpg")] == ["a"]
        assert root.is_dir() and (root / "pics").exists() and not (root / "gone").exists()
        labels = dict(line.split() for line in (root / "list.txt").open())
        for path in root.rglob("*.jpg"):
            assert path.read_bytes()[:2] == b"\\xff\\xd8" and root in path.parents
            assert path.with_suffix(".txt").parent == path.parent
            name = str(path.relative_to(root / "pics"))
            yield Sample(name, path, labels=[labels[name]])
    """
    caplog.set_level("INFO")
    samples, _ = read(source, tmp_path / "out", reader=reader(tmp_path, body))
    assert shown(samples, "labels") == {"a.jpg": ("fox",), "sub/b.jpg": ("owl",)}
    assert samples["a.jpg"].uri == f"{source}/pics/a.jpg"
    assert all(sample.size and sample.version for sample in samples.values())
    assert "copied" not in caplog.text


def test_a_reader_may_take_the_path_for_a_string(source, tmp_path):
    body = """
        assert open(root / "list.txt").read().startswith("a.jpg")
        assert os.path.exists(str(root / "pics/a.jpg").replace("a.jpg", "sub/b.jpg"))
        with open(os.path.join(root, "list.txt")) as file:
            assert file.read() == open(root + "/list.txt").read()
        for path in glob.glob(f"{root}/pics/*.jpg"):
            yield Sample(path, path)
        yield Sample("b", pathlib.Path(root, "pics/sub/b.jpg"))
    """
    samples, _ = read(source, tmp_path / "out", reader=reader(tmp_path, body))
    first = f"{source}/pics/a.jpg"
    assert shown(samples, "uri") == {first: first, "b": f"{source}/pics/sub/b.jpg"}
    assert all(sample.version for sample in samples.values())


def test_a_file_as_input_has_neighbours(source, tmp_path):
    body = """
        assert root.is_file() and (root.parent / "pics").is_dir()
        yield Sample("a", "pics/" + root.read_text().split()[0])
    """
    samples, _ = read(f"{source}/list.txt", tmp_path / "out", reader=reader(tmp_path, body))
    assert shown(samples, "uri") == {"a": f"{source}/pics/a.jpg"}


@pytest.mark.parametrize(
    ("body", "facts"),
    [
        ("yield Sample('a', 'pics/a.jpg')\n1 / 0", ["ZeroDivisionError", "mine.py, line 5"]),
        ("yield (root / 'gone.txt').read_text()", ["gone.txt", "line 4", "list.txt, pics"]),
        ("yield 'a.jpg'", ["'a.jpg'", "only Sample", "line 4"]),
        ("yield Sample('a', 'a.jpg', labels='fox')", ["labels=('fox',)", "line 4"]),
        ("yield Sample('a', 'a.jpg', labels=3)", ["labels=3", "tuple of str"]),
        ("yield Sample('a')", ["neither uri nor data"]),
        ("yield Sample('a', data=[1])", ["type list", "bytes"]),
        ("return [Sample('a', 'x.jpg'), Sample('a', 'y.jpg')]", ["id 'a'", "x.jpg", "y.jpg"]),
        ("yield from ()", ["no sample", "mine.py:read"]),
        ("pass", ["no sample"]),
        ("yield (", ["--reader cannot be loaded", "line 4"]),
    ],
)
def test_a_faulty_reader_is_explained(tmp_path, body, facts):
    with pytest.raises(ShardwrightError) as error:
        read(lay_out(tmp_path / "in", FILES), reader=reader(tmp_path, body))
    assert [fact for fact in facts if fact not in error.value.message] == []


@pytest.mark.parametrize(
    "flag",
    [
        {"path_pattern": "{label}/*"},
        {"input_format": "coco"},
        {"table": "t.csv"},
        {"class_masks": "masks"},
        {"label_column": "kind"},
    ],
)
def test_flags_that_state_a_layout_are_refused(tmp_path, flag):
    with pytest.raises(ShardwrightError, match=f"--reader and --{min(flag)}") as error:
        Config(input="in", output="out", reader=reader(tmp_path, "pass"), **flag)
    assert error.value.exit_status == 2


def test_options_choose_among_a_samples_fields(tmp_path):
    body = """
        objects = (Box("fox", (1, 2, 3, 4)) for _ in range(2))
        columns = {"camera": 7, "hour": 1.5, "unknown": None}
        yield Sample("a", "pics/a.jpg", "val", ["x"], objects=objects, group="g", columns=columns)
    """
    source = lay_out(tmp_path / "in", FILES)

    def sample(**options):
        return read(source, reader=reader(tmp_path, body), **options)[0]["a"]

    plain = sample()
    assert (plain.split, plain.group, len(plain.objects)) == ("validation", "g", 2)
    assert plain.columns == (("camera", "7"), ("hour", "1.5"))
    assert sample(folds=2, group_by="anything").group == "g"
    assert sample(folds=2, group_by="camera").group == "7"
    narrow = sample(include="labels", keep_columns="hour")
    assert (narrow.labels, narrow.objects, narrow.columns) == (("x",), (), (("hour", "1.5"),))


def test_an_archive_converts_with_all_kinds_of_annotation(tmp_path):
    def mine(root):
        for name, mask in {"a": "a.png", "b": png(1, (100, 50)), "c": "gone.png"}.items():
            box = beam_pipeline.Box("fox", (1, 2, 30, 40))
            fields = {"objects": [box], "captions": [name], "columns": {"hour": 3}}
            yield Sample(name, f"{name}.jpg", class_mask=mask, **fields)
        yield Sample("d", "gone.jpg")

    files = {**images("a.jpg", "b.jpg", "c.jpg"), "a.png": png(1, (100, 50))}
    archive = shutil.make_archive(tmp_path / "in", "zip", lay_out(tmp_path / "in", files))
    stats = beam_pipeline.convert(archive, tmp_path / "out", reader=mine, max_rejected="2")
    train = stats.splits["train"]
    assert (train.count, train.objects, train.captions, train.class_masks) == (2, 2, 2, 2)
    assert stats.rejects == {"no_class_mask": 1, "missing": 1}
    assert any(name.endswith("/hour") for name in stats.features)


@pytest.mark.slow
def test_bytes_are_planned_converted_and_updated(tmp_path, cli):
    source = lay_out(tmp_path / "in", {f"{shade}.bin": png(shade) for shade in (10, 20, 30)})
    body = """
        for path in sorted(root.iterdir()):
            yield Sample(path.stem, data=path.read_bytes())
    """
    flag = reader(tmp_path, body)
    output = tmp_path / "out"
    assert beam_pipeline.plan(source, reader=flag).images == 3
    beam_pipeline.convert(source, output, reader=flag)

    refused = cli("update", output)
    assert refused.returncode == 2 and "give --reader again" in refused.stderr
    # These bytes have the same length and position as those that they replace.
    (source / "20.bin").write_bytes(png(99))
    (tmp_path / "options.yaml").write_text(f"reader: {flag}")
    changes = beam_pipeline.update(output, config=tmp_path / "options.yaml").changes
    assert (changes.changed, changes.added, changes.removed) == (1, 0, 0)
    assert "up to date" in cli("update", output, "--reader", flag).stderr
    assert not [path for path in output.rglob("*") if "unpacked" in path.name]


def test_write_dataset_takes_bytes(tmp_path):
    samples = [Sample(str(shade), data=png(shade)) for shade in (10, 20)]
    config = Config(input="memory", output=tmp_path / "out")
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = pipeline | beam.Create(samples) | WriteDataset(config)
    assert json.loads((tmp_path / "out/stats.json").read_text())["counts"]["written"] == 2


def test_archives_that_hide_each_others_images_are_refused(tmp_path):
    folder = lay_out(tmp_path / "files", FILES)
    for name in ("part-001", "part-002"):
        shutil.make_archive(tmp_path / "in" / name, "zip", folder)
    with pytest.raises(ShardwrightError, match="only one of each"):
        beam_pipeline.plan(tmp_path / "in", reader=reader(tmp_path, "pass"))


def example(name, files, tmp_path):
    archive = shutil.make_archive(tmp_path / "in", "gztar", lay_out(tmp_path / "in", files))
    options = {"reader": f"{EXAMPLES}/{name}.py:read", "folds": 2, "group_by": "sequence"}
    return read(archive, tmp_path / "out", **options)[0]


def test_the_example_for_cub200(tmp_path):
    files = {
        "images.txt": "1 001.Tern/a.jpg\n2 002.Wren/b.jpg\n",
        "classes.txt": "1 001.Tern\n2 002.Wren\n",
        "image_class_labels.txt": "1 1\n2 2\n",
        "train_test_split.txt": "1 0\n2 1\n",
        "bounding_boxes.txt": "1 10.0 5.0 20.0 30.0\n2 1.0 2.0 3.0 4.0\n",
        **images("images/001.Tern/a.jpg", "images/002.Wren/b.jpg"),
    }
    samples = example("cub200", {f"CUB/{name}": data for name, data in files.items()}, tmp_path)
    assert shown(samples, "split") == {"001.Tern/a.jpg": "test", "002.Wren/b.jpg": None}
    assert boxes(samples)["001.Tern/a.jpg"] == [("001.Tern", 10, 5, 30, 35)]
    assert all(sample.version for sample in samples.values())


def test_the_example_for_mot(tmp_path):
    files = {"MOT/test/S-01-DPM/img1/000001.jpg": IMAGE}
    for folder in ("MOT/train/S-02-DPM", "MOT/train/S-02-SDP"):
        files[f"{folder}/gt/gt.txt"] = "2,1,11,6,20,30,1,1,0.9\n1,2,1,1,5,5,0,7,1\n"
        files |= images(f"{folder}/img1/000001.jpg", f"{folder}/img1/000002.jpg")
    samples = example("mot", files, tmp_path)
    assert boxes(samples) == {
        "S-01/000001.jpg": [],
        "S-02/000001.jpg": [],
        "S-02/000002.jpg": [("pedestrian", 10, 5, 30, 35)],
    }
    found = [(sample.group, sample.split) for sample in samples.values()]
    assert found == [("S-01", "test"), ("S-02", None), ("S-02", None)]


def test_the_example_for_pixels_in_a_csv(tmp_path):
    table = "emotion, Usage, pixels\n3,Training,0 50 100 150\n6,PrivateTest,9 9 9 9\n"
    source = lay_out(tmp_path / "in", {"faces.csv": table}) / "faces.csv"
    options = {"reader": f"{EXAMPLES}/pixels_csv.py:read", "channels": 1, "image_format": "png"}
    stats = beam_pipeline.convert(source, tmp_path / "out", **options)
    assert stats.splits["test"].class_counts.get("neutral") == 1
    [record] = beam_pipeline.open_dataset(tmp_path / "out", "train")
    assert record["image"].ravel().tolist() == [0, 50, 100, 150]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("cub200", "split-by-image-number"),
        ("mot", "mot-gt-txt"),
        ("pixels_csv", "pixels-in-csv"),
    ],
)
def test_the_examples_read_the_reported_layouts(real_data, tmp_path, name, layout):
    case = real_data / "layouts" / layout
    expected = json.loads((case / "case.json").read_text())["expect"]
    flag = f"{EXAMPLES}/{name}.py:read"
    stats = beam_pipeline.convert(case / "input", tmp_path / "out", reader=flag)
    found = {
        "images": stats.counts.written,
        "boxes": sum(split.objects or 0 for split in stats.splits.values()),
        "splits": {name: split.count for name, split in stats.splits.items()},
    }
    assert {key: found[key] for key in expected} == expected
