"""A data set of ours as an input, and several inputs as one."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import beam_pipeline
from beam_pipeline.encoding import pixels as encoding
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.sources.joining.merging import input_names
from tests.support.containers import jpeg, pack, write_parquet
from tests.support.images import draw_folders, psnr, write
from tests.support.kinds import SETS, make
from tests.support.records import by_name, pixels, read_records, read_stats, shard_bytes

RELEASED = sorted(Path(__file__).parents[1].glob("dataset/released/1*/stats.json"))
SAME = (
    "classes",
    "splits",
    "sizes",
    "features",
    "object_ids",
    "keypoint_names",
    "layout",
    "sources",
)


@pytest.fixture
def data_set(request, tmp_path):
    """A data set whose sources are gone."""
    folder = make(tmp_path, request.param)
    shutil.rmtree(tmp_path / "in")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("data_set", SETS, indirect=True)
def test_a_data_set_is_resharded_with_the_same_records_and_nothing_decoded(
    data_set, tmp_path, monkeypatch, cli
):
    monkeypatch.setattr(encoding, "decode", None)
    stats = beam_pipeline.convert(data_set, tmp_path / "new", num_shards=2)
    assert len(stats.shards) > len(read_stats(data_set)["shards"])
    assert read_records(tmp_path / "new") == read_records(data_set)
    assert {key: stats[key] for key in SAME} == {key: read_stats(data_set)[key] for key in SAME}
    assert cli("verify", tmp_path / "new").returncode == 0
    assert "up to date" in cli("update", tmp_path / "new").stderr


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.parent.name)
@pytest.mark.slow
def test_what_a_release_wrote(path, tmp_path):
    if read_stats(path.parent).get("feature_map"):
        with pytest.raises(DataError, match="holds features"):
            beam_pipeline.convert(path.parent, tmp_path)
    else:
        beam_pipeline.convert(path.parent, tmp_path)
        copied, original = read_records(tmp_path), read_records(path.parent)
        # A copy shuffles appended records in among the others.
        if "appended" in path.parent.name:
            copied, original = by_name(copied), by_name(original)
        assert copied == original


@pytest.mark.parametrize("data_set", ["sizes"], indirect=True)
def test_a_subset_of_one_size_with_other_numbers(data_set, tmp_path):
    options = {"image_size": 24, "max_per_class": 2, "class_names": "dog,cat", "label_offset": 0}
    beam_pipeline.convert(data_set, tmp_path / "new", **options)
    old, new = (
        by_name(read_records(data_set, size="24x24")),
        read_records(tmp_path / "new", "train"),
    )
    assert sorted(record["image/class/label"][0] for record in new) == [0, 0, 1, 1]
    assert all(r["image/encoded"] == old[name]["image/encoded"] for name, r in by_name(new).items())


@pytest.mark.parametrize("data_set", ["polygons"], indirect=True)
def test_a_data_set_is_shrunk_from_its_largest_size(data_set, tmp_path):
    beam_pipeline.convert(data_set, tmp_path / "new", image_size=32)
    old, new = (
        by_name(r)["a.jpg"]
        for r in (read_records(data_set, size="64x64"), read_records(tmp_path / "new"))
    )
    assert psnr(pixels(new), Image.fromarray(pixels(old)).resize((32, 32), Image.LANCZOS)) > 25
    assert new["image/object/bbox/ymin"] == old["image/object/bbox/ymin"]
    masks = [pixels(record, "image/object/mask") for record in (old, new)]
    assert (masks[0][1::2, 1::2] == masks[1]).all() and masks[1].any()


@pytest.mark.parametrize("data_set", ["sprites"], indirect=True)
def test_a_missing_shard_is_an_error(data_set, tmp_path):
    next(data_set.glob("test-*")).unlink()
    with pytest.raises(DataError, match=r"test-00000-of-00001.tfrecord is damaged: it is missing"):
        beam_pipeline.convert(data_set, tmp_path / "new")


@pytest.mark.slow
@pytest.mark.parametrize("data_set", ["sprites"], indirect=True)
def test_inputs_of_four_kinds_merge_by_class_name(data_set, tmp_path, cli):
    rows = [{"image": jpeg(50), "label": "dog", "id": "1.jpg"}]
    inputs = [data_set, write_parquet(tmp_path / "test.parquet", rows)]
    inputs += [draw_folders(tmp_path / "photos", {"bird": 1, "cat": 1})]
    inputs += [pack(tmp_path / "more.tar.gz", {"ant/1.jpg": jpeg(51), "dog/1.jpg": jpeg(52)})]
    done = cli(
        "convert", *(f"--input={each}" for each in inputs), "--output", output := tmp_path / "new"
    )
    assert done.returncode == 0, done.stderr
    assert read_stats(output)["classes"] == ["cat", "dog", "ant", "bird"]
    records = by_name(read_records(output))
    assert len(records) == 17 and records.keys() > {"photos/cat/000.jpg", "test/1.jpg"}
    dogs = {
        name.partition("/")[0] for name, r in records.items() if r.get("image/class/label") == [1]
    }
    assert dogs == {"old", "test", "more"}
    write(tmp_path / "photos/cat/new.jpg", jpeg(53))
    assert beam_pipeline.update(output).changes.added == 1


@pytest.mark.slow
def test_two_data_sets_merge_with_their_images_kept(tmp_path):
    for name in "ab":
        source = draw_folders(tmp_path / "in" / name, {name: 2, "both": 1})
        beam_pipeline.convert(source, tmp_path / name, image_size=24, quality=60)
    beam_pipeline.convert([tmp_path / "a", tmp_path / "b"], tmp_path / "new")
    old, new = by_name(read_records(tmp_path / "b")), by_name(read_records(tmp_path / "new"))
    assert new["b/b/001.jpg"]["image/encoded"] == old["b/001.jpg"]["image/encoded"]
    assert (
        new["b/b/001.jpg"]["image/class/label"] == [2] and len(shard_bytes(tmp_path / "new")) == 1
    )


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        ("/d/pets.tar.gz gs://b/birds /d/x/rows.csv", "pets birds rows"),
        ("/2023/train /2024/train /d/more", "2023_train 2024_train more"),
        ("/d/a.zip /d/a.tar", "a.zip a.tar"),
        ("gs://b/x s3://b/x", "b_x_1 b_x_2"),
    ],
)
def test_each_input_gets_a_name_of_its_own(inputs, names):
    assert input_names(inputs.split()) == names.split()


def test_a_template_passes_several_inputs_in_one_string():
    config = beam_pipeline.Config(input="gs://b/x,y+s3://b/z", output="gs://b/out")
    assert config.input == ("gs://b/x,y", "s3://b/z")
    with pytest.raises(UsageError, match="for one input"):
        beam_pipeline.Config(input=["a", "b"], output="out", image_root="c")
