import sys

import keras
import numpy as np
import pytest

from beam_pipeline.config.training import BackboneOptions
from beam_pipeline.errors import ShardwrightError
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.models.backbones import load_backbone
from tests.support.handmade import tinted, write_set

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)


def backbone(name, **more):
    return load_backbone(BackboneOptions(backbone=str(name), **more), Size(32, 32))


def tiny():
    images = keras.Input((None, None, 3))
    maps = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 3)(images))
    return keras.Model(images, maps, name="tiny")


@pytest.mark.parametrize("name", [name for name in dir(keras.applications) if name[0].isupper()])
def test_every_application_gets_the_pixels_that_keras_gives_it(name, monkeypatch):
    module = sys.modules[getattr(keras.applications, name).__module__]
    expected = module.preprocess_input(IMAGES.astype(np.float32))
    monkeypatch.setattr(keras.applications, name, lambda **_: None)
    np.testing.assert_allclose(backbone(name).preprocess(IMAGES), expected, atol=1e-4)


def test_weights_are_found_by_flag_by_file_name_and_in_a_bucket(fake_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(keras.applications, "InceptionV3", lambda **_: tiny())
    source, path = tiny(), tmp_path / "inception_v3_notop.weights.h5"
    source.save_weights(path)
    fake_bucket.put("w.weights.h5", path.read_bytes())
    remote = f"{fake_bucket.url}/w.weights.h5"
    for loaded in (backbone(path), backbone("inception_v3", weights=remote)):
        np.testing.assert_allclose(loaded(IMAGES), source(IMAGES / 127.5 - 1), atol=1e-5)


def test_a_model_file_of_unknown_range_needs_the_flag(tmp_path):
    source = tiny()
    source.save(tmp_path / "own.keras")
    with pytest.raises(ShardwrightError, match="Pass --pixel_range"):
        backbone(tmp_path / "own.keras")
    loaded = backbone(tmp_path / "own.keras", pixel_range="0..1")
    np.testing.assert_allclose(loaded(IMAGES), source(IMAGES / 255), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("EficientNetB0", "Did you mean EfficientNetB0"),
        ("{}/absent.h5", "There are no weights at"),
        ("{}/some.h5", "does not say for which network"),
        ("{}/some.keras", "Cannot load the backbone"),
    ],
)
def test_a_wrong_backbone_is_explained(tmp_path, name, message):
    for suffix in ("h5", "keras"):
        (tmp_path / f"some.{suffix}").write_text("not weights")
    with pytest.raises(ShardwrightError, match=message):
        backbone(name.format(tmp_path))


@pytest.mark.parametrize("fine_tune", [False, True])
def test_only_fine_tuning_moves_the_backbone(cli, tmp_path, fine_tune):
    source = tiny()
    source.save(tmp_path / "own.keras")
    data = write_set(tmp_path / "set", {"train": tinted("t", [0, 1, 2] * 8)})
    paths = ["--data", data, "--model_dir", tmp_path / "model"]
    flags = ["--backbone", tmp_path / "own.keras", "--pixel_range=-1..1", "--batch_size", 1]
    cli("train", "classifier", *paths, *flags, "--epochs", 1, "--fine_tune", fine_tune)
    trained = keras.saving.load_model(tmp_path / "model/model.keras").get_layer("tiny")
    pairs = zip(source.get_weights(), trained.get_weights(), strict=True)
    assert [(before != after).any() for before, after in pairs] == [fine_tune] * 2 + [False] * 4


@pytest.mark.slow
def test_efficientnet_from_a_file_is_the_one_that_keras_downloads(tmp_path, monkeypatch):
    """Keras's own builder, with one small block, and this file in place of its download."""
    from keras.src.applications import efficientnet

    block = efficientnet.DEFAULT_BLOCKS_ARGS[:1]
    monkeypatch.setattr(efficientnet, "DEFAULT_BLOCKS_ARGS", block)
    source = keras.applications.EfficientNetB0(False, None, input_shape=(32, 32, 3))
    path = tmp_path / "efficientnetb0_notop.h5"
    source.save(path)
    monkeypatch.setattr(efficientnet.file_utils, "get_file", lambda *_, **__: str(path))
    downloaded = backbone("EfficientNetB0")(IMAGES)
    assert not np.allclose(downloaded, source(IMAGES), rtol=0.1, atol=0)
    for loaded in (backbone(path), backbone("EfficientNetB0", weights=str(path))):
        np.testing.assert_allclose(loaded(IMAGES), downloaded, rtol=1e-4, atol=1e-9)
    begun_earlier = load_backbone(BackboneOptions(backbone=str(path)), Size(32, 32), 1)
    np.testing.assert_allclose(begun_earlier(IMAGES), source(IMAGES), rtol=1e-4, atol=1e-9)
