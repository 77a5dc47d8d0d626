"""An archive reads as its unpacked folder does."""

import dataclasses
import io
import json
import random
import zipfile

import pytest

import beam_pipeline
from beam_pipeline.sources.containers.archives import index
from tests.support.annotated import BOX_SETS, IMAGE, TEXT_SETS, coco, images, lay_out, shown
from tests.support.containers import ARCHIVE_KINDS, files_of, jpeg, pack, packed
from tests.support.images import encoded, photo, write
from tests.support.records import published, read_list, read_stats, shard_bytes

LAYOUTS = {name: files | images("a.jpg", "b.jpg", "c.jpg") for name, files in BOX_SETS.items()}
LAYOUTS |= {name: files | images("a.jpg", "b.jpg") for name, (files, *_) in TEXT_SETS.items()}
LAYOUTS["folders"] = images("train/cat/1.jpg", "train/café/2.jpg", "val/cat/3.jpg", "test/4.jpg")
del LAYOUTS["hugging_face"]


def essence(samples):
    return [dataclasses.replace(each, uri="", size=0, version="") for each in samples.values()]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_in_any_archives_gives_the_same_samples(layout, tmp_path, read, monkeypatch):
    monkeypatch.setattr(index, "_FILES_PER_BUCKET", 2)
    rng = random.Random(layout)
    for turn in range(8):
        top = rng.choice(["", "My Set/", "export/v2/"])
        folder = lay_out(
            tmp_path / f"{turn}/loose", {top + n: v for n, v in LAYOUTS[layout].items()}
        )
        start, files = rng.choice(["", "./"]), list(files_of(folder).items())
        rng.shuffle(files)
        files = [(start + name, data) for name, data in files]
        inner, outer, root = *rng.choices(ARCHIVE_KINDS, k=2), tmp_path / f"{turn}/in"
        way = ("alone", "in a folder", "nested", "in parts")[turn % 4]
        if way == "nested":
            source = pack(root / f"all.{outer}", {f"set.{inner}": packed(files, inner)})
        elif way == "in parts":
            pack(root / "set-001.zip", files[::2])
            source = pack(root / "set-002.tar.gz", files[1::2]).parent
        else:
            source = pack(root / f"set.{inner}", files)
        samples, found = read(source if way == "alone" or way == "nested" else root)
        wanted, truth = read(folder)
        assert essence(samples) == essence(wanted) != [], (way, inner, outer)
        # The layouts are keyed by the input's path.
        assert [*found.metadata.layouts.values()] == [*truth.metadata.layouts.values()]
        found.metadata.layouts = truth.metadata.layouts
        assert found.metadata == truth.metadata
        assert found.diagnostics.ignored == truth.diagnostics.ignored


@pytest.mark.parametrize(
    ("archives", "ids"),
    [
        ({"n01440764.tar": "1", "n01443537.tar": "2"}, "n01440764/1 n01443537/2"),
        ({"train.zip": "cat/1 dog/2", "val.zip": "cat/3"}, "train/cat/1 train/dog/2 val/cat/3"),
        ({"train2017.zip": "train2017/1", "val2017.zip": "val2017/2"}, "train2017/1 val2017/2"),
        ({"a.zip": "cats/1", "b.zip": "dogs/2"}, "cats/1 dogs/2"),
        ({"cats.zip": "images/1", "dogs.zip": "images/2"}, "cats/images/1 dogs/images/2"),
        ({"cats1.zip": "1", "cats2.zip": "2", "dogs.zip": "3"}, "cats/1 cats/2 dogs/3"),
        ({"0.tar": "1", "1.tar": "2"}, "0/1 1/2"),
        ({"00000.tar": "1", "00001.tar": "2"}, "1 2"),
        ({"00999.tar": "1", "01000.tar": "2", "12345.tar": "3"}, "1 2 3"),
        ({"part1.zip": "cat/1 dog/2", "part2.zip": "cat/3 dog/4"}, "cat/1 cat/3 dog/2 dog/4"),
        ({"pets-train-000.tar": "1", "pets-val-000.tar": "2"}, "train/1 validation/2"),
        ({"shard-0.tar": "1 2", "shard-1.tar": "1"}, "2 shard-0_tar_1 shard-1_tar_1"),
        ({"sprites.zip": "1 2"}, "1 2"),
        ({"train.zip": "train/1 test/2"}, "test/2 train/1"),
    ],
)
def test_where_each_of_several_archives_is_unpacked(archives, ids, tmp_path, read):
    for name, held in archives.items():
        pack(tmp_path / "in" / name, {f"{each}.jpg": jpeg(0) for each in held.split()})
    assert list(read(tmp_path / "in")[0]) == [f"{each}.jpg" for each in ids.split()]


def test_imagenet_is_a_tar_of_class_tars(tmp_path, read):
    tars = {
        f"n0144{n}000.tar": packed({f"{n}_{k}.JPEG": jpeg(k) for k in (0, 1)}, "tar")
        for n in range(3)
    }
    samples, _ = read(pack(tmp_path / "ILSVRC2012_img_train.tar", tars))
    assert [each.labels[0] for each in samples.values()] == sorted(2 * [name[:-4] for name in tars])


def test_a_path_may_lead_into_an_archive(tmp_path, read):
    text = json.dumps(coco({"a.jpg": []}, [])).encode()
    files = {"train/cat/a.jpg": jpeg(0), "train/dog/b.jpg": jpeg(1), "val/cat/c.jpg": jpeg(2)}
    source = pack(tmp_path / "set.zip", files | {"train/cat/few.json": text})
    assert list(read(source / "val", input_format="folders")[0]) == ["cat/c.jpg"]
    assert list(read(source / "train/cat/few.json")[0]) == ["a.jpg"]
    beside = write(tmp_path / "few.json", text)
    assert shown(read(beside, image_root=source)[0], "size") == {"train/cat/a.jpg": len(jpeg(0))}


def test_an_archive_beside_images_is_ignored_and_listed(tmp_path):
    source = lay_out(tmp_path / "in", {"cat/1.jpg": IMAGE, "dog/2.jpg": IMAGE})
    pack(source / "backup.zip", {f"bird/{n}.jpg": jpeg(n) for n in range(9)})
    for given in (source, pack(tmp_path / "all.tar", files_of(source))):
        stats = beam_pipeline.convert(given, output := tmp_path / f"out-{given.name}")
        assert stats.classes == ["cat", "dog"]
        assert read_list(output, "ignored") == [{"path": "backup.zip", "reason": ".zip"}]


def test_a_readmes_image_does_not_hide_the_archives(tmp_path, read):
    write(tmp_path / "in/logo.png", encoded(photo(0, (2, 2)), "PNG"))
    pack(tmp_path / "in/data.tar", {f"{n}.jpg": jpeg(n) for n in range(9)})
    samples, found = read(tmp_path / "in")
    assert (len(samples), found.diagnostics.ignored) == (9, {"picture beside containers": 1})


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("utf-8", ["café", "猫"]),
        ("cp437", ["café crème", "Bücher und Vögel"]),
        ("cp932", ["猫の写真", "自動車の画像"]),
        ("gbk", ["猫的照片", "狗的照片"]),
    ],
)
def test_names_in_a_zip_from_windows_or_a_mac(encoding, names, tmp_path, read):
    spelt = {
        letter * len(raw): raw
        for letter, raw in zip((b"Q", b"Z"), (n.encode(encoding) for n in names), strict=True)
    }
    files = {f"{name.decode()}/1.jpg": jpeg(0) for name in spelt}
    data = packed(files | {"__MACOSX/x/._1.jpg": b"fork", "a\\b\\Thumbs.db": b""})
    for stand_in, raw in spelt.items():
        data = data.replace(stand_in + b"/", raw + b"/")
    samples, found = read(write(tmp_path / "set.zip", data))
    assert sorted(each.labels[0] for each in samples.values()) == sorted(names)
    assert found.diagnostics.ignored == {"hidden": 2}
    assert bool(found.diagnostics.suspicious) == (encoding != "utf-8")


def test_zip64_a_streamed_zip_and_long_headers(tmp_path, monkeypatch):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    files = {f"{'long' * 200}/{n}.jpg": jpeg(n) for n in range(2)} | {"cat/1.jpg": jpeg(3)}
    with zipfile.ZipFile(pipe := Pipe(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = b"made by a pipe"
        for name, data in files.items():
            archive.writestr(name, data)
    assert b"PK\6\6" in pipe.getvalue()
    beam_pipeline.convert(write(tmp_path / "a.zip", pipe.getvalue()), tmp_path / "zip")
    joined = b"".join(packed([pair], "tar") for pair in files.items())
    assert (
        beam_pipeline.convert(write(tmp_path / "b.tar", joined), tmp_path / "tar").counts.written
        == 3
    )
    assert shard_bytes(tmp_path / "zip") == shard_bytes(tmp_path / "tar")


def test_webdataset_and_img2dataset(tmp_path, read):
    import webdataset

    for shard in range(2):
        with webdataset.TarWriter(str(write(tmp_path / f"in/{shard:05d}.tar", b""))) as writer:
            about = {"url": "http://x", "caption": f"Photo {shard}", "label": 7, "score": shard}
            row = {"jpg": jpeg(shard), "cls": 1 - shard, "txt": f"Photo {shard}", "json": about}
            writer.write({"__key__": "0"} | row)
    write(tmp_path / "in/classes.txt", b"cat\ndog\n")
    samples, found = read(tmp_path / "in", keep_columns="score")
    assert [(s.labels, s.captions, s.columns) for s in samples.values()] == [
        (("dog",), ("Photo 0",), (("score", "0"),)),
        (("cat",), ("Photo 1",), (("score", "1"),)),
    ]
    assert found.metadata.declared_classes == {"cat": 0, "dog": 1}
    assert not found.diagnostics.warnings


@pytest.mark.slow
def test_a_run_resumes_and_is_then_up_to_date(tmp_path, cli):
    files = {f"{n % 2}/{n}.jpg": jpeg(n) for n in range(40)} | {"0/bad.jpg": b"bad"}
    source, output = pack(tmp_path / "set.tar.gz", files), tmp_path / "out"
    assert cli("convert", source, output, "--max_rejected", 0).returncode == 1
    assert "(41 images) of an earlier run" in cli("convert", source, output).stderr
    before = published(output)
    assert "up to date" in cli("convert", source, output).stderr
    assert cli("convert", source, output, "--image_size", 8).returncode == 1
    assert published(output) == before and not (output / "_work").exists()


@pytest.mark.slow
def test_bundles_that_run_twice_on_several_workers(tmp_path, fake_bucket):
    files = {f"{n % 2}/{n}.jpg": jpeg(n) for n in range(40)}
    fake_bucket.put("set.tgz", packed({"a.zip": packed(files)}, "tar.gz"))
    flags = ["--direct_runner_bundle_repeat=1", "--direct_num_workers=2"]
    flags += ["--direct_running_mode=multi_threading"]
    beam_pipeline.convert(f"{fake_bucket.url}/set.tgz", f"{fake_bucket.url}/out", beam_args=flags)
    beam_pipeline.convert(lay_out(tmp_path / "in", files), tmp_path / "plain")
    assert shard_bytes(fake_bucket.download("out", tmp_path / "out")) == shard_bytes(
        tmp_path / "plain"
    )
    assert fake_bucket.names("out/_work") == []


@pytest.mark.parametrize(
    ("name", "flags", "images", "objects", "classes"),
    [
        ("zips/coco8.zip", (), 8, 30, 80),
        ("zips/coco8-seg.zip", ("--include", "masks"), 8, 30, 80),
        ("zips/imagenet10.zip", (), 22, 0, 10),
        ("webdataset_classes", (), 90, 0, 10),
        ("webdataset_plain", (), 11, 0, 0),
        ("parquet_plain", (), 160, 0, 0),
        ("parquet_classes", (), 11, 0, 10),
        ("parquet_seven_images", ("--image_column", "image_1"), 35, 0, 0),
        ("tfds_array_record", (), 11, 0, 10),
        ("tfds_mnist", ("--limit", 50), 50, 0, 10),
        ("../voc_raccoon_expected/test.record", (), 40, 44, 1),
    ],
)
@pytest.mark.slow
def test_real_files(real_data, tmp_path, cli, name, flags, images, objects, classes):
    done = cli("convert", real_data / "containers" / name, tmp_path, "--image_size", 32, *flags)
    assert done.returncode == 0, done.stderr
    stats = read_stats(tmp_path)
    assert (stats["counts"]["written"], len(stats["classes"])) == (images, classes)
    assert sum(split["objects"] for split in stats["splits"].values()) == objects


def test_coco_as_its_three_zips(real_data, tmp_path):
    files = files_of(real_data / "coco")
    for name in ("train2017", "val2017", "annotations_trainval2017"):
        pack(tmp_path / f"in/{name}.zip", {n: d for n, d in files.items() if n[:5] == name[:5]})
    for source, output in ((tmp_path / "in", "zips"), (real_data / "coco", "loose")):
        beam_pipeline.convert(source, tmp_path / output, image_size=32, include="masks,captions")
    assert shard_bytes(tmp_path / "zips") == shard_bytes(tmp_path / "loose")


@pytest.mark.parametrize(("kind", "times"), [("zip", 1.1), ("tar", 1.01)])
def test_an_archive_in_a_bucket_is_downloaded_once(kind, times, fake_gcs, fake_bucket, tmp_path):
    data = packed({f"{n % 2}/{n}.jpg": jpeg(n, (400, 300)) * 10 for n in range(70)}, kind)
    fake_bucket.put(f"set.{kind}", data)
    stats = beam_pipeline.convert(f"{fake_bucket.url}/set.{kind}", tmp_path, image_size=8)
    assert stats.counts.written == 70 and len(data) > 5_000_000 * (kind == "tar")
    assert fake_gcs.bytes_read.total() < times * len(data) + 200_000
