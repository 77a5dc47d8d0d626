"""What is read, decoded and written again, and what is not."""

import json
import os
import shutil

import apache_beam as beam
import pytest
from PIL import Image

from beam_pipeline import (
    Config,
    ReadSamples,
    ShardwrightError,
    WriteDataset,
    convert,
    diff,
    plan,
    update,
)
from beam_pipeline.pipeline import runners
from beam_pipeline.selection import lineage, units
from tests.support import released
from tests.support.annotated import lay_out
from tests.support.images import encoded, write
from tests.support.places import InBucket, OnDisk
from tests.support.records import by_name, published, read_records, read_stats, shard_bytes
from tests.support.versions import counts, jpeg, stored

OPTIONS = {"image_size": "16,8", "splits": "train:0.75,test:0.25", "num_shards": 2}


@pytest.fixture
def source(tmp_path):
    files = {f"{'ab'[n % 2]}/{n}.jpg": jpeg(n) for n in range(24)} | {"a/bad.jpg": b"bad"}
    return lay_out(tmp_path / "in", files)


@pytest.fixture
def out(source, tmp_path, work):
    convert(source, tmp_path / "out", **OPTIONS)
    work.clear()
    return tmp_path / "out"


@pytest.mark.slow
def test_with_nothing_changed_nothing_is_written(source, out, cli, work):
    before = OnDisk(out.parent, None).files("out")
    os.utime(source / "a/0.jpg", (1, 1))
    for flags in ([], ["--append"]):
        assert "Nothing has changed" in cli("update", out, *flags).stderr
    assert OnDisk(out.parent, None).files("out") == before
    assert work.names(source) == {"a/0.jpg"} and not work.decoded
    assert not work.names(out, ".tfrecord")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_shards": 3, "index": True},
        {"shard_size": "3kB", "num_shards": None},
        {"class_names": "b,a"},
        {"label_offset": 1},
        {"layout": "kaggle"},
    ],
    ids=str,
)
def test_options_that_decode_nothing_give_a_fresh_conversions_bytes(source, out, work, options):
    stats = update(out, **options)
    assert work.names(source) <= {"a/bad.jpg"} and set(work.decoded) <= {b"bad"}
    convert(source, fresh := out.parent / "fresh", **OPTIONS | options)
    assert shard_bytes(out) == shard_bytes(fresh)
    is_renumbered = bool(options.keys() & {"class_names", "label_offset"})
    assert ("other numbers than in the base" in str(stats.warnings)) == is_renumbered


def test_one_of_the_sizes_is_kept_with_its_statistics(out, work):
    before, records = read_stats(out), read_records(out, size="8x8")
    update(out, image_size=8)
    assert read_records(out) == records and set(work.decoded) <= {b"bad"}
    assert read_stats(out)["sizes"] == {"8x8": before["sizes"]["8x8"]}


def test_another_size_keeps_splits_and_numbers(source, out):
    lay_out(source, {f"0/{n}.jpg": jpeg(n) for n in range(30, 40)})
    before = stored(out)
    assert update(out, image_size=12).classes == ["a", "b", "0"]
    after = stored(out)
    assert all(after[n]._replace(picture=b"") == before[n]._replace(picture=b"") for n in before)
    assert {record["image/width"][0] for record in read_records(out)} == {12}


@pytest.mark.slow
def test_known_rejects_do_not_count_again(source, tmp_path):
    lay_out(source, {f"b/bad{n}.jpg": b"bad%d" % n for n in range(9)})
    convert(source, tmp_path / "out", max_rejected="50%")
    write(source / "a/bad.jpg", jpeg(50))
    assert counts(update(tmp_path / "out").changes) == {"added": 1, "unchanged": 24}
    lay_out(source, {f"a/bad{n}.jpg": b"worse%d" % n for n in range(3)})
    with pytest.raises(ShardwrightError, match="are rejected"):
        update(tmp_path / "out")


@pytest.mark.slow
def test_a_damaged_base_is_named_and_repaired_from_the_sources(source, out):
    before, shard = stored(out), out / "16x16/train-00001-of-00002.tfrecord"
    write(source / "a/new.jpg", jpeg(99))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(ShardwrightError, match=f"{shard} is damaged"):
        update(out)
    shard.unlink()
    assert "missing or damaged: 1" in str(update(out).warnings)
    assert stored(out).items() > before.items()


@pytest.mark.slow
def test_plan_foresees_the_change(source, out, cli):
    lay_out(source, {"c/new.jpg": jpeg(90), "a/0.jpg": jpeg(91)})
    (source / "a/2.jpg").rename(source / "b/2.jpg")
    (source / "b/1.jpg").unlink()
    before, planned = published(out), plan(base=out)
    assert "1 added, 1 removed, 1 changed, 1 relabelled" in cli("plan", "--base", out).stdout
    assert published(out) == before and not planned.would_fail
    assert planned.changes == update(out).changes and planned.decoded == 2


@pytest.mark.slow
def test_an_output_is_a_version_of_its_own(source, out, cli):
    before, new = OnDisk(out.parent, None).files("out"), out.parent / "new"
    write(source / "a/new.jpg", jpeg(99))
    stats = json.loads(cli("update", out, "--output", new, "--json").stdout)
    assert (stats["base"]["folder"], stats["changes"]["added"]) == (str(out), 1)
    assert OnDisk(out.parent, None).files("out") == before
    assert "is up to date" in cli("update", out, new).stderr
    write(source / "a/newer.jpg", jpeg(98))
    assert "Pass --overwrite" in cli("update", out, new).stderr


def test_an_output_with_a_renamed_image_is_up_to_date_in_many_units(source, out, monkeypatch):
    monkeypatch.setattr(units, "_MOST_ROWS", 2)
    (source / "a/2.jpg").rename(source / "a/renamed.jpg")
    update(out, new := out.parent / "new")
    before = published(new)
    update(out, new)
    assert published(new) == before and "a/renamed.jpg" in stored(new)


@pytest.mark.slow
def test_versions_inside_the_input_are_no_input(source):
    convert(source, source / "v1")
    assert update(source / "v1", source / "v2").counts.ignored == 0


def coco(boxes, ids):
    images = [{"id": n, "file_name": name} for name, n in ids.items()]
    rows = [{"image_id": ids[n], "category_id": c, "bbox": box} for n, c, box in boxes]
    classes = [{"id": c, "name": f"class{c}"} for c in sorted({c for _, c, _ in boxes})]
    return json.dumps({"images": images, "annotations": rows, "categories": classes})


@pytest.mark.slow
def test_new_boxes_keep_the_image_and_new_ids_do_not_collide(tmp_path, work):
    ids, boxes = {"a.jpg": 7, "b.jpg": 8}, [("a.jpg", 5, [1, 1, 6, 6]), ("b.jpg", 5, [2, 2, 6, 6])]
    files = {f"{name}.jpg": jpeg(n) for n, name in enumerate("abcd")}
    source = lay_out(tmp_path / "in", files | {"set.json": coco(boxes, ids)})
    convert(source / "set.json", out := tmp_path / "out", image_size=16)
    work.clear()
    boxes[1] = "b.jpg", 2, [0, 0, 25, 24]
    lay_out(source, {"set.json": coco(boxes, ids | {"c.jpg": 20})})
    assert counts(update(out).changes) == {
        "added": 1,
        "relabelled": 1,
        "unchanged": 1,
        "new_classes": ["class2"],
    }
    assert work.names(source) == {"c.jpg"}
    records = by_name(read_records(out))
    assert [records[name]["image/object/class/label"] for name in ids] == [[1], [2]]
    assert records["b.jpg"]["image/object/bbox/xmax"] == [1]
    # An export that gives its images new numbers.
    lay_out(source, {"set.json": coco(boxes, {"d.jpg": 7, "a.jpg": 8, "b.jpg": 9, "c.jpg": 10})})
    update(out)
    assert {name[0]: each.source_id for name, each in stored(out).items()} == {
        "a": 7,
        "b": 8,
        "c": 20,
        "d": 21,
    }


@pytest.mark.slow
def test_a_mask_counts_by_what_it_shows(tmp_path, work):
    def mask(value):
        return encoded(Image.new("L", (24, 24), value), "PNG")

    files = {f"images/{n}.jpg": jpeg(17 * n) for n in range(3)}
    source = lay_out(tmp_path / "in", files | {f"masks/{n}.png": mask(1) for n in range(3)})
    convert(source, out := tmp_path / "out", class_masks=source / "masks")
    lay_out(source, {"masks/0.png": mask(2), "masks/1.png": mask(1)})
    work.clear()
    stats = update(out)
    assert counts(stats.changes) == {"relabelled": 1, "unchanged": 2} and not work.decoded
    assert stats.splits["train"].mask_pixels == {"1": 2 * 24 * 24, "2": 24 * 24}
    assert work.names(source) == {"masks/0.png", "masks/1.png"}


@pytest.mark.slow
@pytest.mark.parametrize("name", released.IN_TFRECORDS)
def test_a_base_that_the_release_wrote(name, fake_gcs, cli, tmp_path):
    released.conversion(name, bucket := InBucket(fake_gcs))
    bucket.restore("out", files := OnDisk(released.DATA_SETS, None).files(name))
    assert "Nothing has changed" in cli("update", "gs://bucket/out").stderr
    assert bucket.files("out") == files
    stats = update("gs://bucket/out", tmp_path / "new", num_shards=2)
    assert counts(stats.changes) == counts(
        diff("gs://bucket/out", tmp_path / "new").model_copy(update={"options": {}})
    )
    assert counts(stats.changes) == {"unchanged": stats.counts.written}
    assert read_records(tmp_path / "new") == read_records(released.DATA_SETS / name)
    assert cli("verify", tmp_path / "new").returncode == 0


def test_a_feature_set_is_no_base(tmp_path, cli):
    folder = shutil.copytree(released.DATA_SETS / "1-features", tmp_path / "features")
    assert "holds features" in cli("update", folder).stderr
    assert "not a data set" in cli("update", tmp_path).stderr
    assert cli("update").returncode == cli("convert", "a", "b", "--append").returncode == 2


@pytest.mark.slow
def test_overwrite_warns_of_what_update_would_keep(source, out, cli):
    before, flags = stored(out), [f"--{name}={value}" for name, value in OPTIONS.items()]
    assert "update" not in cli("convert", source, out, *flags, "--quality=50", "--overwrite").stderr
    write(source / "0/new.jpg", jpeg(99))
    said = cli("convert", source, out, *flags, "--seed=1", "--overwrite").stderr
    moved = sum(
        each.split != before[name].split for name, each in stored(out).items() if name in before
    )
    assert (
        f"renumbered 2 of its classes and moved {moved} of" in said and "shardwright update" in said
    )


@pytest.mark.slow
@pytest.mark.parametrize("append", [False, True])
def test_the_bytes_do_not_depend_on_how_the_work_is_divided(source, out, monkeypatch, append):
    lay_out(source, {f"c/{n}.jpg": jpeg(n) for n in range(20, 30)})
    (source / "a/2.jpg").rename(source / "b/2.jpg")
    update(out, out.parent / "one", append=append)
    monkeypatch.setattr(lineage, "_ROWS_PER_BUCKET", 5)
    monkeypatch.setattr(lineage, "_FILES_TO_HASH_AT_ONCE", 2)
    monkeypatch.setattr("beam_pipeline.pipeline.encode.wants_processes", lambda *_: True)
    pipeline = runners.new_pipeline(runners.beam_options(["--direct_runner_bundle_repeat=1"]))
    config = Config(input=source, output=out.parent / "many", base=out, append=append, **OPTIONS)
    _ = pipeline | ReadSamples(config) | beam.Filter(lambda sample: True) | WriteDataset(config)
    runners.run_to_end(pipeline)
    assert published(out.parent / "many") == published(out.parent / "one")
