"""Other tools' records, with their labels, names, boxes, captions, ids and splits."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import beam_pipeline
from beam_pipeline.errors import DataError
from beam_pipeline.sources.containers.records import parquet
from tests.support.annotated import TRUE_BOXES, boxes, shown
from tests.support.containers import files_of, jpeg, pack, write_parquet, write_tfrecord
from tests.support.images import encoded, write
from tests.support.records import by_name, pixels, read_list, read_records

IMAGE = jpeg(0, (100, 50))
NUMBERS = {"cat": 1, "café": 0}


@pytest.fixture(scope="module")
def kaggle(tmp_path_factory):
    root = tmp_path_factory.mktemp("kaggle")
    for side in (16, 24, 48):
        for split, numbers in {"train": range(4), "val": range(4, 6), "test": [6]}.items():
            rows = [{"image": jpeg(n, (side, side)), "id": f"0e{n}"} for n in numbers]
            rows = [
                row | ({} if split == "test" else {"class": 10 * (n % 2) + 2})
                for n, row in enumerate(rows)
            ]
            write_tfrecord(
                root / f"tfrecords-jpeg-{side}x{side}/{split}/00-{side}x{side}-2.tfrec", rows
            )
    write(root / "sample_submission.csv", b"id,label\n0e6,0\n")
    return root


@pytest.mark.parametrize(
    ("size", "side"), [(None, 48), (16, 16), (20, 24), ("16,40", 48), (99, 48)]
)
def test_kaggle_is_read_at_the_smallest_sufficient_size(kaggle, read, size, side):
    samples, found = read(kaggle, image_size=size)
    assert shown(samples, "size") == {f"0e{n}": len(jpeg(n, (side, side))) for n in range(7)}
    assert found.diagnostics.ignored == {"records of another size": 6, ".csv": 1}


def test_kaggle_as_it_is_downloaded(kaggle, tmp_path):
    source = pack(tmp_path / "tpu-getting-started.zip", files_of(kaggle))
    stats = beam_pipeline.convert(source, tmp_path / "out", strict=True)
    assert stats.classes == ["2", "12"]
    assert {name: split.count for name, split in stats.splits.items()} == {
        "train": 4,
        "validation": 2,
        "test": 1,
    }
    records = by_name(read_records(tmp_path / "out"))
    assert (
        records["0e1"]["image/class/text"] == [b"12"] and "image/class/text" not in records["0e6"]
    )
    assert records["0e1"]["image/encoded"] == [jpeg(1, (48, 48))]


def detection_rows(with_text):
    for name, objects in TRUE_BOXES.items():
        row = {"image/encoded": IMAGE, "image/filename": name, "image/format": "jpeg"}
        for index, (key, side) in enumerate(
            {"xmin": 100, "ymin": 50, "xmax": 100, "ymax": 50}.items()
        ):
            row[f"image/object/bbox/{key}"] = [box[1 + index] / side for box in objects]
        row["image/object/class/label"] = [5 + NUMBERS[each[0]] for each in objects]
        yield row | (
            {"image/object/class/text": [each[0] for each in objects]} if with_text else {}
        )


@pytest.mark.parametrize("with_text", [True, False])
def test_the_object_detection_api(tmp_path, read, with_text):
    write_tfrecord(
        tmp_path / "in/pets_val.record-00000-of-00001", detection_rows(with_text), "GZIP"
    )
    items = "item { name: '/m/1' id: 5 display_name: 'caf\\303\\251' }\n# id: 9\n"
    items += 'item {\n  id: 6\n  name: "cat"\n  keypoints { id: 0 label: "nose" }\n}\n'
    write(tmp_path / "in/label_map.pbtxt", (items + "item { id: 7, name: 'unused' }").encode())
    samples, found = read(tmp_path / "in")
    assert boxes(samples) == TRUE_BOXES and set(shown(samples, "split").values()) == {"validation"}
    assert found.metadata.declared_classes == {"café": 5, "cat": 6, "unused": 7}


def test_masks_keypoints_and_captions_of_the_object_detection_api(tmp_path):
    mask = np.zeros((50, 100), np.uint8)
    mask[5:25, :50] = 1
    png = encoded(Image.fromarray(mask), "PNG")
    row = list(detection_rows(True))[1] | {"image/object/mask": [png], "image/caption": ["A", "B"]}
    row |= {"image/object/keypoint/x": [0.25], "image/object/keypoint/y": [0.5]}
    row |= {"image/object/keypoint/visibility": [2], "image/segmentation/class/encoded": png}
    source = write_tfrecord(tmp_path / "a.tfrecord", [row | {"image/object/is_crowd": [1]}])
    beam_pipeline.convert(source, tmp_path / "out", include="masks,keypoints,captions")
    (record,) = read_records(tmp_path / "out")
    for key in ("image/object/mask", "image/segmentation/class/encoded"):
        assert (pixels(record, key)[..., 0] == mask).all()
    wanted = {"object/keypoint/x": [0.25], "object/is_crowd": [1], "caption": [b"A", b"B"]}
    assert {key: record[f"image/{key}"] for key in wanted} == wanted


def test_tfds(tmp_path, read):
    import tensorflow as tf
    import tensorflow_datasets as tfds

    kinds = tfds.features
    of_objects = {"bbox": kinds.BBoxFeature(), "label": kinds.ClassLabel(names=list(NUMBERS)[::-1])}
    features = kinds.FeaturesDict(
        {
            "image": kinds.Image(),
            "image/filename": kinds.Text(),
            "objects": kinds.Sequence(of_objects),
        }
    )
    rows = [
        features.serialize_example(
            {
                "image": io.BytesIO(IMAGE),
                "image/filename": name,
                "objects": [
                    {"bbox": kinds.BBox(b / 50, a / 100, d / 50, c / 100), "label": label}
                    for label, a, b, c, d in objects
                ],
            }
        )
        for name, objects in TRUE_BOXES.items()
    ]
    path = write(tmp_path / "pets/1.0.0/pets-train.tfrecord-00001-of-00002", b"")
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows:
            writer.write(row)
    features.save_config(str(path.parent))
    assert boxes(read(tmp_path / "pets", accept="missing_shards")[0]) == TRUE_BOXES


def test_hugging_face(tmp_path, read, monkeypatch):
    import datasets

    monkeypatch.setattr(parquet, "_BYTES_PER_PIECE", 1)
    names = datasets.ClassLabel(names=list(NUMBERS)[::-1])
    of_objects = {"bbox": datasets.List(datasets.Value("float32"), 4), "category": names}
    kinds = {"photo": datasets.Image(), "animal": names, "text": datasets.Value("string")}
    kinds = datasets.Features(kinds | {"objects": datasets.Sequence(of_objects)})
    rows = [
        {
            "photo": {"bytes": IMAGE, "path": name},
            "animal": [0, 1, -1][number],
            "text": f"Photo {number}",
            "objects": {
                "bbox": [[a, b, c - a, d - b] for _, a, b, c, d in objects],
                "category": [NUMBERS[each[0]] for each in objects],
            },
        }
        for number, (name, objects) in enumerate(TRUE_BOXES.items())
    ]
    path = write(tmp_path / "repo/data/test-00000-of-00001-3f2a.parquet", b"")
    datasets.Dataset.from_list(rows, kinds).to_parquet(path, batch_size=2)
    samples, found = read(tmp_path / "repo")
    assert boxes(samples) == TRUE_BOXES and not found.diagnostics.warnings
    assert [(s.split, s.labels, s.captions) for s in samples.values()] == [
        ("test", ("café",), ("Photo 0",)),
        ("test", ("cat",), ("Photo 1",)),
        ("test", (), ("Photo 2",)),
    ]


def test_ids_that_are_absent_or_repeated(tmp_path, read):
    for split in ("train", "test"):
        rows = [{"image": {"bytes": IMAGE, "path": path}} for path in ("0.jpg", None)]
        write_parquet(tmp_path / f"in/{split}.parquet", rows)
    assert list(read(tmp_path / "in")[0]) == [
        *("0.jpg@test.parquet#0", "0.jpg@train.parquet#0", "test.parquet#1", "train.parquet#1")
    ]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (
            {"px": IMAGE, "y": 1},
            {},
            "Its keys are: px, y.\nChoose with --image_column, --label_column",
        ),
        ({"image_raw": [1.5, 2.0]}, {}, "no encoded images.*image_raw.\n.*--image_column"),
        ({"left": IMAGE, "right": IMAGE}, {}, "images in left, right.\n.*--image_column"),
        ({"url": "http://x/1.jpg", "text": "a"}, {}, "\n.*img2dataset fetches them"),
        ({"image": IMAGE}, {"image_column": "foto"}, "no key foto. Its keys are: image"),
        (
            {"image": IMAGE},
            {"label_column": "y"},
            "no column 'y'. Its columns are: image.\n.*--label_column",
        ),
        ({"image": IMAGE, "bbox": [1.0, 2.0, 3.0]}, {}, "record 0: a box has 3 numbers"),
    ],
)
@pytest.mark.parametrize("writer", [write_tfrecord, write_parquet])
def test_what_is_unclear_is_refused_with_its_keys(writer, row, options, message, tmp_path, read):
    with pytest.raises(DataError, match=f"data.*{message}"):
        read(writer(tmp_path / "data", [row]), **options)


def test_flags_choose_keys_and_unknown_ones_draw_a_warning(tmp_path, read):
    source = write_tfrecord(
        tmp_path / "a.tfrec", [{"image": IMAGE, "y": 1, "age": 4.5, "to": "val"}]
    )
    assert "were not read: age, to, y. Name them with" in min(read(source)[1].diagnostics.warnings)
    flags = {
        "label_column": "y",
        "keep_columns": "age",
        "split_column": "to",
        "class_names": "a,b",
    }
    (sample,) = read(source, **flags)[0].values()
    assert (sample.labels, sample.columns, sample.split) == (
        ("b",),
        (("age", "4.5"),),
        "validation",
    )


def test_a_damaged_or_empty_record_is_a_reject(tmp_path):
    rows = [
        {"image/encoded": data, "image/filename": f"{n}"}
        for n, data in enumerate([IMAGE, b"", IMAGE])
    ]
    data = bytearray(write_tfrecord(source := tmp_path / "a.tfrecord", rows).read_bytes())
    data[200] ^= 1
    beam_pipeline.convert(write(source, data), tmp_path / "out", max_rejected=2)
    found = {row["id"]: row["reason"] for row in read_list(tmp_path / "out", "rejected")}
    assert found == {"a.tfrecord#0": "damaged", "1": "empty"}


@pytest.mark.parametrize("name", ["urls.csv", "urls.txt"])
def test_a_list_of_urls_is_sent_to_img2dataset(name, tmp_path, read):
    lines = [f"http://127.0.0.1:9/{n}.jpg" + ",A cat" * name.endswith("csv") for n in range(3)]
    text = "url,caption\n" * name.endswith("csv") + "\n".join(lines)
    with pytest.raises(DataError, match="img2dataset fetches them"):
        read(write(tmp_path / name, text.encode()))


@pytest.mark.slow
def test_plan_reads_few_of_the_images(tmp_path, fake_gcs, fake_bucket, cli):
    rows = [
        {"image": {"bytes": jpeg(n % 50) + b"%d" % n, "path": None}, "label": n % 3}
        for n in range(3000)
    ]
    data = write_parquet(tmp_path / "a", rows, row_group_size=100, compression="none").read_bytes()
    for number in range(4):
        fake_bucket.put(f"in/train-{number}.parquet", data)
    planned = json.loads(cli("plan", f"{fake_bucket.url}/in", "--json").stdout)
    assert (planned["found"], planned["classes"]) == (12_000, ["0", "1", "2"])
    assert planned["bytes_in"] == pytest.approx(4 * len(data), rel=0.05)
    assert fake_gcs.bytes_read.total() < 0.15 * 4 * len(data)
    assert len(fake_bucket.names()) == 4


@pytest.mark.parametrize("flags", [(), ("--limit", 1)])
def test_plan_of_a_stream_keeps_few_and_writes_nothing(tmp_path, cli, monkeypatch, flags):
    monkeypatch.setattr(
        "beam_pipeline.sources.containers.archives.unpack.Unpack.__init__.__defaults__", (1, 2)
    )
    source = pack(tmp_path / "set.tar.gz", {f"{n % 2}/{n}.jpg": jpeg(n) for n in range(40)})
    planned = json.loads(cli("plan", source, tmp_path / "out", "--json", *flags).stdout)
    assert planned["found"] == 40 and not planned["would_fail"] and not (tmp_path / "out").exists()
    assert planned["bytes_out"] == pytest.approx((1 if flags else 40) * 1450, rel=0.2)
