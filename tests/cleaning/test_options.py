import json

import pytest
from PIL import ImageFilter

from beam_pipeline import audit, convert, update
from beam_pipeline.curation import copies
from beam_pipeline.selection.class_edits import _read_pairs
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.stops import StopError
from tests.support.annotated import coco, lay_out
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.planted import draw_planted, scene
from tests.support.records import by_name, read_manifest, read_records, shard_bytes

COPIES = {"copy.jpg": "duplicate", "leak.jpg": "near_duplicate", "small.png": "near_duplicate"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return draw_planted(tmp_path_factory.mktemp("planted"))


def left_out(folder):
    rows = read_manifest(folder)
    assert set(by_name(read_records(folder))) == {n for n in rows if not rows[n]["reason"]}
    return {name.rpartition("/")[2]: row["reason"] for name, row in rows.items() if row["reason"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"duplicates": "drop_near"}, COPIES),
        ({"duplicates": "drop_leaks"}, {"leak.jpg": "leak"}),
        (
            {"drop": "blank,dark,odd_shape", "min_side": 100},
            {"blank.jpg": "blank", "dark.jpg": "dark", "long.jpg": "odd_shape"}
            | {"tiny.jpg": "min_side"},
        ),
    ],
)
def test_an_update_drops_what_a_conversion_does(source, tmp_path, work, options, expected):
    convert(source, tmp_path / "fresh", image_size=32, **options)
    assert left_out(tmp_path / "fresh") == expected
    convert(source, tmp_path / "updated", image_size=32)
    work.clear()
    update(tmp_path / "updated", **options)
    assert shard_bytes(tmp_path / "updated") == shard_bytes(tmp_path / "fresh")
    assert not work.decoded


def test_near_duplicates_are_dropped_by_many_workers(source, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_HASHES_PER_BUCKET", 4)
    convert(source, tmp_path, image_size=32, duplicates="drop_near")
    assert left_out(tmp_path) == COPIES


def test_classes_are_merged_and_dropped_and_mistakes_named(tmp_path):
    source = draw_folders(tmp_path / "in", {"cat": 2, "kitten": 1, "dog": 3, "other": 1})
    with pytest.raises(StopError, match=r"If you meant 'dog':\n.* --drop_classes other,dog\n"):
        convert(source, tmp_path / "out", drop_classes="other,dgo")
    stats = convert(
        source,
        tmp_path / "out",
        rename_classes=write(tmp_path / "names.csv", "\ufeffold,new\r\nkitten,cat\r\n".encode()),
        drop_classes="other,dgo",
        accept="unknown_classes",
        exclude=write(tmp_path / "ids.txt", b"dog/001.jpg\ndog/002.jpeg\n"),
    )
    assert stats.splits["train"].class_counts == {"cat": 3, "dog": 2}
    assert stats.drops == {"class_dropped": 1, "excluded": 1}
    warnings = " ".join(stats.warnings)
    assert "'dgo', and there is no such class. The nearest is 'dog'" in warnings
    assert "such as dog/002.jpeg. The nearest is dog/002.jpg" in warnings


def test_boxes_and_masks_follow_their_classes(tmp_path, work):
    objects = [
        {"category_id": n, "bbox": [10 * n, 0, 10, 10]}
        | {"segmentation": [[10 * n, 0, 10 * n + 10, 0, 10 * n, 10]]}
        for n in (1, 2, 3)
    ]
    document = json.dumps(coco(["a.jpg"], objects, ["cat", "car", "kitten"])).encode()
    lay_out(tmp_path / "in", {"a.jpg": encoded(photo(size=(100, 50))), "a.json": document})
    convert(tmp_path / "in/a.json", tmp_path / "all", include="boxes,masks")
    work.clear()
    edits = {"rename_classes": "kitten=cat", "keep_classes": "cat"}
    update(tmp_path / "all", tmp_path / "updated", **edits)
    assert not work.decoded
    convert(tmp_path / "all", tmp_path / "copied", **edits)
    (before,) = read_records(tmp_path / "all")
    for name in ("updated", "copied"):
        (record,) = read_records(tmp_path / name)
        assert record["image/object/class/text"] == [b"cat", b"cat"]
        assert record["image/object/bbox/xmin"] == pytest.approx([0.1, 0.3])
        assert record["image/object/mask"] == before["image/object/mask"][::2]


def test_the_sharp_copy_is_kept_though_a_blurred_one_is_larger(tmp_path):
    blurred = scene(1).resize((300, 225)).filter(ImageFilter.GaussianBlur(3))
    lay_out(tmp_path / "in", {"blurred.jpg": encoded(blurred), "sharp.jpg": encoded(scene(1))})
    convert(tmp_path / "in", out := tmp_path / "out")
    assert [each.id for each in audit(out).suspects] == ["blurred.jpg"] * 2
    update(out, duplicates="drop_near")
    assert left_out(out) == {"blurred.jpg": "near_duplicate"}


def test_an_empty_exclude_brings_all_back(source, tmp_path):
    listed = write(tmp_path / "a.csv", b"id;issue\r\ntrain/dogs/dark.jpg;dark\r\n")
    assert convert(source, out := tmp_path / "out", exclude=listed).drops == {"excluded": 1}
    assert update(out, exclude="").drops == {}


@pytest.mark.parametrize(
    "text",
    [
        "kitten = cat\n\nold hat=hat\n",
        "kitten\tcat\t\r\nold hat\that\r\n",
        "sep=;\nNew name;Count;Old name\ncat;3;kitten\n;;\nhat;1;old hat\n",
    ],
)
def test_files_of_renames(tmp_path, text):
    path = write(tmp_path / "names.csv", text.encode())
    assert _read_pairs(TextFile(str(path), None)) == {"kitten": "cat", "old hat": "hat"}
