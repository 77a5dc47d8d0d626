"""Annotations cannot publish files that the user did not give as input."""

import pytest

from beam_pipeline.stops import StopError
from tests.support.annotated import coco, images, json_lines, lay_out, read, shown
from tests.support.records import by_name, read_records
from tests.support.stops import ways_on

NAMING = {
    "table": lambda path: {"t.csv": f"file,label\n{path},cat\n"},
    "automl": lambda path: {"t.csv": f"TRAIN,{path},cat\n"},
    "jsonl": lambda path: {"t.jsonl": json_lines({"file_name": path, "label": "cat"})},
    "vertex": lambda path: {"t.jsonl": json_lines({"imageGcsUri": path})},
    "coco": lambda path: {"t.json": coco({path: []}, [])},
    "lists": lambda path: {"train.txt": f"{path} 1\n"},
    "createml": lambda path: {"t.json": [{"image": path, "annotations": []}]},
    "cvat": lambda path: {
        "t.xml": f'<annotations><version>1.1</version><image id="0" name="{path}"/></annotations>'
    },
}


@pytest.mark.parametrize("name", NAMING)
def test_an_absolute_path_is_followed_only_inside_the_root(tmp_path, name):
    def naming(path):
        files = NAMING[name](str(path))
        return lay_out(tmp_path / "set", files) / next(iter(files))

    lay_out(tmp_path, images("far/a.jpg", "set/img/b.jpg"))
    source = naming(tmp_path / "far/a.jpg")
    with pytest.raises(StopError, match=r"far/a\.jpg' lies outside"):
        read(source)
    assert list(read(source, allow_outside_root=True)[0]) == [str(tmp_path / "far/a.jpg")]
    assert list(read(source, image_root=tmp_path / "far")[0]) == ["a.jpg"]
    with pytest.raises(StopError):
        read(naming(tmp_path / "set/../far/a.jpg"))
    assert list(read(naming(tmp_path / "set/img/b.jpg"))[0]) == ["img/b.jpg"]
    assert list(read(naming("/home/nobody/set/img/b.jpg"))[0]) == ["img/b.jpg"]


def test_yolo_folders_outside_the_root(tmp_path):
    files = {"set/d.yaml": f"names: [cat]\npath: {tmp_path}/far\ntrain: images"}
    lay_out(tmp_path, files | {"far/labels/a.txt": "0 .5 .5 .1 .1"} | images("far/images/a.jpg"))
    with pytest.raises(StopError, match="--allow_outside_root"):
        read(tmp_path / "set/d.yaml")
    assert len(read(tmp_path / "set/d.yaml", allow_outside_root=True)[0]) == 1


def test_nothing_is_published_until_the_printed_command_is_run(tmp_path, cli):
    table = {"set/t.csv": f"file,label\na.jpg,cat\n{tmp_path}/far/b.jpg,dog\n"}
    lay_out(tmp_path, images("set/a.jpg", "far/b.jpg") | table)
    stopped = cli("convert", tmp_path / "set/t.csv", tmp_path / "out")
    assert stopped.returncode == 1 and not list(tmp_path.glob("out/*.tfrecord*"))
    [way] = ways_on(stopped.stderr)
    assert cli(*way).returncode == 0
    assert by_name(read_records(tmp_path / "out")).keys() == {"a.jpg", f"{tmp_path}/far/b.jpg"}


def test_a_list_of_addresses_may_name_the_bucket_of_its_images(tmp_path, fake_bucket):
    addresses = ["gs://bucket/img/a.jpg", "gs://bucket/more/b.jpg"]
    for address in addresses:
        fake_bucket.put(address.removeprefix("gs://bucket/"), b"x")
    rows = "".join(f"{address},cat\n" for address in addresses)
    fake_bucket.put("csv/t.csv", rows)
    for source in ("gs://bucket/csv/t.csv", lay_out(tmp_path, {"t.csv": rows}) / "t.csv"):
        assert list(shown(read(source)[0], "uri").values()) == addresses


@pytest.mark.parametrize(
    "names",
    [
        ["a.jpg", "b.jpg", "gs://bucket/img/a.jpg"],
        ["gs://bucket/img/a.jpg", "gs://bucket/img/b.jpg", "gs://other/private.jpg"],
    ],
)
def test_a_row_may_not_reach_into_another_bucket(tmp_path, fake_bucket, names):
    fake_bucket.put("img/a.jpg", b"x")
    table = {"t.csv": "".join(f"{name},cat\n" for name in names)}
    with pytest.raises(StopError, match=r"line 3: .* another bucket"):
        read(lay_out(tmp_path, images("a.jpg", "b.jpg") | table) / "t.csv")
