import json
import shutil
import tracemalloc

import numpy as np
import pytest

from beam_pipeline import attach
from tests.support.attached import attach_values, stored_values
from tests.support.backbones import save_backbone
from tests.support.images import draw_folders, write
from tests.support.records import (
    by_name,
    pixels,
    published,
    read_list,
    read_manifest,
    read_records,
    read_stats,
)

RESNET = "hf://timm/resnet18.a1_in1k"


def convert(source, output, flags):
    """Tests of the numbers ask for PNG, since JPEG decoders differ by a level or two."""
    from beam_pipeline.cli import main

    assert main(["convert", "--input", str(source), "--output", str(output), *flags.split()]) == 0
    return output


def stored(record, shape, dtype):
    return np.frombuffer(record["image/features"][0], dtype).reshape(shape).astype("float32")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("features")
    photos = draw_folders(root / "photos", {"train/a": 20, "train/b": 17, "val/a": 2, "val/b": 1})
    write(photos / "train/a/broken.jpg", b"not an image")
    return convert(photos, root / "data", "--image_size 32x24 --num_shards 3 --image_format png")


@pytest.fixture
def kernel(tmp_path):
    return save_backbone(tmp_path / "backbone.keras")


@pytest.fixture
def features(cli, data, kernel, tmp_path):
    """Runs the command on eight devices, with a batch of 16."""

    def run(*flags, data=data, output=tmp_path / "out"):
        backbone = ["--backbone", tmp_path / "backbone.keras", "--pixel_range", "0..1"]
        paths = ["--data", data, "--output", output]
        return cli("features", *paths, *backbone, "--batch_size", 2, *flags)

    return run


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("beam_pipeline.training.features._PART_RECORDS", 16)


def test_each_record_keeps_its_keys_and_gets_its_own_map(
    features, data, kernel, tmp_path, small_parts
):
    result = features("--num_shards", 4)
    assert result.returncode == 0, result.stderr
    assert "Features of 40 images, each 6x8x6 float16, will take 23 kB" in result.stderr
    for split in ("train", "validation"):
        before, after = read_records(data, split), read_records(tmp_path / "out", split)
        for source, record in zip(before, after, strict=True):
            expected = pixels(source)[::4, ::4] / 255 @ kernel
            np.testing.assert_allclose(stored(record, (6, 8, 6), "<f2"), expected, atol=2e-3)
            del source["image/encoded"], record["image/features"]
            assert record == source


def test_a_view_gives_a_data_set_of_only_its_records(features, cli, data, kernel, tmp_path):
    out = tmp_path / "out"
    assert features("--where", "id LIKE 'train/b/01%'").returncode == 0
    records = by_name(read_records(out))
    assert sorted(records) == [f"train/b/01{number}.jpg" for number in range(7)]
    sources = by_name(read_records(data))
    for name, record in records.items():
        expected = pixels(sources[name])[::4, ::4] / 255 @ kernel
        np.testing.assert_allclose(stored(record, (6, 8, 6), "<f2"), expected, atol=2e-3)
    assert list(read_stats(out)["splits"]) == ["train"]
    assert read_stats(out)["splits"]["train"]["class_counts"] == {"b": 7}
    assert read_manifest(out).keys() == {*records, "train/a/broken.jpg"}
    assert cli("verify", out).returncode == 0
    assert "--overwrite" in features("--split", "train[:7]").stderr


def test_attached_columns_come_along_unless_they_were_made_from_other_features(
    features, data, tmp_path
):
    copy = shutil.copytree(data, tmp_path / "copy")
    out = tmp_path / "out"
    scores = {name: len(name) for name in by_name(read_records(data))}
    attach_values(copy, {"score": scores})
    assert features("--split", "validation", data=copy).returncode == 0
    expected = {name: score for name, score in scores.items() if name.startswith("val/")}
    assert stored_values(out, "score") == expected

    attach(out, function=lambda batch: {"largest": batch["features"].max(axis=(1, 2, 3))})
    assert features("--pooling", "avg", "--overwrite", data=copy).returncode == 0
    assert stored_values(out, "score") == scores
    assert json.loads((out / "attached.json").read_text())["columns"]["largest"]["files"] == []


def test_the_result_is_a_data_set_for_every_reader(features, cli, kernel, data, tmp_path):
    import tensorflow_datasets as tfds

    from beam_pipeline.training import load

    out = tmp_path / "out"
    assert features("--pooling", "avg", "--dtype", "float32", "--num_shards", 4).returncode == 0
    stats = read_stats(out)
    assert stats["feature_map"]["shape"] == [6]
    assert set(stats["features"]) == set(read_records(out)[0])
    assert stats["bytes_out"] == sum(path.stat().st_size for path in out.glob("*.tfrecord"))
    assert sorted(s["count"] for s in stats["shards"] if s["split"] == "train") == [9, 9, 9, 10]
    assert [row["id"] for row in read_list(out, "rejected")] == ["train/a/broken.jpg"]
    rows = read_manifest(out)
    assert rows.keys() == read_manifest(data).keys()
    assert {record["shard"] for row in rows.values() for record in row["records"]} == {
        shard["path"] for shard in stats["shards"]
    }
    assert cli("verify", out, "--decode").returncode == 0
    assert "Features: 6 float32" in cli("inspect", out).stdout
    means = [pixels(r)[::4, ::4].mean((0, 1)) / 255 for r in read_records(data, "validation")]
    (batch,) = load(out, "validation", batch_size=3)
    np.testing.assert_allclose(batch["features"], means @ kernel, atol=1e-5)
    assert len(list(tfds.builder_from_directory(out).as_dataset(split="validation"))) == 3


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_inception_from_a_weights_file_equals_a_direct_call(cli, tmp_path, monkeypatch):
    import keras

    # JAX would compile a generator for each shape. This scale also keeps the signal alive.
    def drawn(self, shape, dtype=None):
        return rng.standard_normal(shape, "float32") * (2 / np.prod(shape[:-1])).item() ** 0.5

    rng = np.random.default_rng(0)
    monkeypatch.setattr(keras.initializers.GlorotUniform, "__call__", drawn)
    model = keras.applications.InceptionV3(include_top=False, weights=None)
    model.save_weights(weights := tmp_path / "inception.weights.h5")
    photos = draw_folders(tmp_path / "photos", {"": 3})
    data = convert(photos, tmp_path / "data", "--image_size 299 --fit stretch --image_format png")
    flags = ["--backbone", "inception_v3", "--weights", weights, "--cpu_devices", 2]
    result = cli(
        "features", "--data", data, "--output", tmp_path / "out", *flags, "--batch_size", 1
    )
    assert result.returncode == 0, result.stderr
    after = by_name(read_records(tmp_path / "out"))
    maps = []
    for name, record in by_name(read_records(data)).items():
        image = keras.applications.inception_v3.preprocess_input(pixels(record).astype("float32"))
        maps.append(model.predict_on_batch(image[None])[0])
        actual = stored(after[name], (8, 8, 2048), "<f2")
        np.testing.assert_allclose(actual, maps[-1], atol=1e-3 * maps[-1].max())
    assert np.abs(maps[0] - maps[1]).max() > 0.02 * maps[0].max()


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_pretrained_features_of_coco_keep_every_caption(cli, real_data, tmp_path):
    import keras_hub

    flags = "--include captions --fit stretch --image_size 32 --image_format png"
    data, out = convert(real_data / "coco", tmp_path / "data", flags), tmp_path / "out"
    flags = ["--backbone", RESNET, "--pooling", "avg", "--cpu_devices", 2, "--batch_size", 4]
    assert cli("features", "--data", data, "--output", out, *flags).returncode == 0
    records = read_records(out)
    kept = [(int(r["image/source_id"][0]), c.decode()) for r in records for c in r["image/caption"]]
    written = [
        (each["image_id"], each["caption"])
        for path in (real_data / "coco/annotations").glob("captions_*.json")
        for each in json.loads(path.read_text())["annotations"]
    ]
    assert len(kept) == 500
    assert sorted((n, text.strip()) for n, text in kept) == sorted(
        (n, text.strip()) for n, text in written
    )
    model = keras_hub.models.Backbone.from_preset(RESNET)
    for source, record in zip(read_records(data), records, strict=True):
        image = (pixels(source) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        expected = model.predict_on_batch(image[None].astype("float32")).mean((0, 1, 2))
        np.testing.assert_allclose(stored(record, 512, "<f2"), expected, rtol=2e-3, atol=1e-3)


def test_kaggle_shards_of_several_sizes_give_standard_keys(features, data, cli, tmp_path):
    flags = "--image_size 16,32 --layout kaggle"
    kaggle = convert(data.parent / "photos", tmp_path / "kaggle", flags)
    assert features("--image_size", 32, data=kaggle).returncode == 0
    stats, records = read_stats(tmp_path / "out"), by_name(read_records(tmp_path / "out"))
    assert (stats["layout"], list(stats["sizes"])) == ("standard", ["32x32"])
    assert stats["feature_map"]["shape"] == [8, 8, 6]
    assert {name: record["image/class/label"] for name, record in records.items()} == {
        record["id"][0].decode(): record["class"] for record in read_records(kaggle, size="32x32")
    }
    assert cli("verify", tmp_path / "out", "--decode").returncode == 0


def test_an_interrupted_run_is_finished_without_its_work_repeated(
    features, tmp_path, small_parts, monkeypatch
):
    from beam_pipeline.training import feature_set

    assert features(output=tmp_path / "whole").returncode == 0
    made, spans_in_part = [], feature_set.spans_in_part

    def interrupted_once(*arguments):
        made.append(arguments)
        if len(made) == 20:
            raise KeyboardInterrupt
        return spans_in_part(*arguments)

    monkeypatch.setattr(feature_set, "spans_in_part", interrupted_once)
    assert features().returncode == 130
    assert not published(tmp_path / "out")
    assert features().returncode == 0
    assert len(made) == 20 + 40 - 16
    assert published(tmp_path / "out") == published(tmp_path / "whole")


def test_other_weights_under_the_same_name_need_overwrite(features, tmp_path):
    assert features().returncode == 0
    first = published(tmp_path / "out")
    assert "up to date" in features().stderr
    save_backbone(tmp_path / "backbone.keras", gain=2)
    refused = features()
    assert (refused.returncode, published(tmp_path / "out")) == (1, first)
    assert "--overwrite" in refused.stderr
    assert features("--overwrite").returncode == 0
    assert published(tmp_path / "out") != first


def test_from_a_bucket_to_a_bucket(features, data, emulator_bucket, tmp_path):
    url = emulator_bucket.upload(data, "data")
    assert features(data=url, output=f"{emulator_bucket.url}/out").returncode == 0
    assert features().returncode == 0
    copy = emulator_bucket.download("out", tmp_path / "copy")
    assert published(copy) == published(tmp_path / "out")


@pytest.mark.slow
def test_memory_holds_batches_and_never_the_set(features, tmp_path):
    save_backbone(tmp_path / "backbone.keras", width=4096)
    photos = draw_folders(tmp_path / "photos", {"": 160})
    data = convert(photos, tmp_path / "data", "--image_size 32")
    # The first run imports all that the second needs.
    assert features("--split", "train[:1]", data=data, output=tmp_path / "first").returncode == 0

    tracemalloc.start()
    try:
        assert features("--cpu_devices", 1, data=data).returncode == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < read_stats(tmp_path / "out")["bytes_out"] / 4


def test_numbers_beyond_float16_are_refused(features, tmp_path):
    save_backbone(tmp_path / "backbone.keras", gain=1e6)
    result = features()
    assert (result.returncode, published(tmp_path / "out")) == (1, {})
    assert "--dtype float32" in result.stderr


def test_the_images_cannot_be_overwritten_by_their_features(features, data):
    before = published(data)
    assert features("--overwrite", output=data).returncode == 2
    assert published(data) == before


def test_a_feature_set_is_no_input(features, tmp_path):
    assert features().returncode == 0
    result = features(data=tmp_path / "out", output=tmp_path / "again")
    assert result.returncode == 1
    assert "already holds features" in result.stderr


def test_a_damaged_shard_publishes_nothing(features, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    shard = copy / "train-00002-of-00003.tfrecord"
    content = bytearray(shard.read_bytes())
    content[-50] ^= 1
    shard.write_bytes(content)
    result = features(data=copy)
    assert (result.returncode, published(tmp_path / "out")) == (1, {})
    assert "damaged" in result.stderr
