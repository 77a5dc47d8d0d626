"""Sets of deep or multi-band images stop, and the offered commands store them right."""

from collections import Counter

import numpy as np
import pytest
import tifffile

from beam_pipeline import Config, convert, plan, update
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.stops import StopError
from beam_pipeline.training.data.image_files import ImageFiles
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.writing.pixel_stops import DecoderNotices, stop_for_images
from tests.support.records import by_name, pixels, read_records
from tests.support.stops import way_with

RAMP = np.tile(np.arange(256, dtype=np.uint16), (8, 1))


def save(path, values, **settings):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, values, **settings)
    return path.parent


def stored(folder, name):
    return pixels(by_name(read_records(folder))[name])


@pytest.mark.parametrize(
    ("notices", "accept", "offered"),
    [
        ({"deep": 100, "narrow": 100}, "", "--value_range=0,4095"),
        ({"deep": 100, "narrow": 30}, "", "--value_range=auto"),
        ({"deep": 100, "narrow": 10}, "", None),
        ({"deep": 5, "narrow": 2}, "", None),
        ({"deep": 10, "narrow": 10}, "", None),
        ({"deep": 11, "narrow": 11}, "", "--value_range=auto"),
        ({"deep": 100, "outside": 1, "low_bits/10": 1}, "", "--value_range=-1023,4095"),
        ({"bands/13": 1}, "", "--bands=4,3,2\n"),
        ({"bands/13": 99, "deep": 99, "narrow": 99}, "", "--bands=4,3,2 --value_range=auto"),
        ({"alpha": 9, "alpha_like_data/4": 8}, "", "--bands=1,2,3\n"),
        ({"alpha": 9, "alpha_like_data/4": 8}, "transparency", None),
        ({"alpha": 9, "alpha_like_data/4": 1}, "", None),
        ({"more_pages": 11}, "", "--accept=first_page"),
        ({"more_pages": 11}, "first_page", None),
        ({"more_pages": 10}, "", None),
    ],
)
def test_which_notices_in_a_hundred_images_stop(notices, accept, offered):
    options = Config(input="in", output="out", accept=accept).view(WriteOptions)
    counts = Counter({"high_bits/12": 1, "low_bits/0": 1} | notices)
    error = stop_for_images(DecoderNotices(100, counts, {}), options)
    assert offered in error.message if offered else error is None


@pytest.mark.slow
def test_a_range_from_a_sample_is_recorded_and_kept(tmp_path, cli):
    save(tmp_path / "in/bright.tif", RAMP * 16)
    source, out = save(tmp_path / "in/dim.tif", RAMP * 4), tmp_path / "out"
    assert "convert would stop" in plan(source).warnings[-1]
    # Dropping the dark images must not hide why they are dark.
    with pytest.raises(StopError) as stop:
        convert(source, out, image_format="png", channels=1, drop="dark")
    assert not (out / "stats.json").exists()

    command = way_with("auto", stop.value.message)
    assert cli(*command).returncode == 0
    assert np.array_equal(stored(out, "bright.tif")[..., 0], RAMP)
    assert stored(out, "dim.tif").max() == 64
    again = cli(*command)
    assert "up to date" in again.stdout + again.stderr

    save(source / "brighter.tif", RAMP * 32)
    stats = update(out)
    assert stats.options["value_range"] == [0, 4080] and stats.changes.unchanged == 2
    assert np.array_equal(stored(out, "brighter.tif")[..., 0], np.minimum(255, RAMP * 2))


def test_four_bands_are_resized_without_regard_to_the_fourth(tmp_path):
    values = np.full((16, 16, 4), 200, np.uint8)
    values[..., 3] = np.maximum(0, np.arange(16) - 8)
    source = save(tmp_path / "in/a.tif", values)
    convert(source, tmp_path / "out", bands="1,2,3,4", channels=4, image_size=8)
    assert (stored(tmp_path / "out", "a.tif")[..., :3] == 200).all()


def test_an_update_does_not_keep_what_an_older_decoder_misread(tmp_path, monkeypatch):
    source = save(tmp_path / "in/a.tif", np.dstack([RAMP * 16] * 3))
    monkeypatch.setattr("beam_pipeline.dataset.migration.has_unchecked_pixels", lambda _: True)
    with monkeypatch.context() as older:
        older.setattr("beam_pipeline.encoding.image.raster.notices", lambda *_: [])
        convert(source, tmp_path / "out")
    with pytest.raises(StopError, match="--value_range 0,4095"):
        update(tmp_path / "out")


def test_loose_images_are_prepared_as_the_converter_prepared_its_own(tmp_path):
    bands = np.stack([RAMP * 0, RAMP * 16, RAMP * 0, RAMP * 0, RAMP[:, ::-1] * 16])
    source = save(tmp_path / "in/a.tif", bands, planarconfig="separate", photometric="minisblack")
    card = ModelCard(kind="classifier", classes=["a"], width=256, height=8, fit="crop")
    [batch] = ImageFiles(str(source), card, 1, 0, 1)
    assert not batch["valid"].any()

    card.pictures = {"bands": [5, 2, 1], "value_range": [0, 4080]}
    [batch] = ImageFiles(str(source), card, 1, 0, 1)
    assert np.array_equal(batch["image"][0], np.dstack([RAMP[:, ::-1], RAMP, RAMP * 0]))
