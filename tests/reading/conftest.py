import pytest

from beam_pipeline import convert
from tests.support.annotated import lay_out
from tests.support.versions import jpeg

SIZES = {"train/a": 40, "train/b": 9, "train/c": 4, "val/a": 6, "val/b": 5}


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """53 images to train on, and 11 to evaluate."""
    root = tmp_path_factory.mktemp("reading")
    names = [f"{where}/{number}.jpg" for where, count in SIZES.items() for number in range(count)]
    source = lay_out(root / "in", {name: jpeg(seed) for seed, name in enumerate(names)})
    convert(source, root / "out", image_size="16,24", num_shards=3)
    return root / "out"


@pytest.fixture
def small_windows(monkeypatch):
    """So that a small set has several windows, of several blocks."""
    monkeypatch.setattr("beam_pipeline.reading.order._MOST_IN_A_WINDOW", 16)
    monkeypatch.setattr("beam_pipeline.reading.order._BLOCKS_IN_A_WINDOW", 4)


@pytest.fixture(scope="package")
def real_coco(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("coco")
    convert(real_data / "coco", out, image_size=48, include="boxes,captions,masks,keypoints")
    return out


@pytest.fixture
def here(folder, tmp_path, monkeypatch):
    """Makes `records` in the current folder the data set, as the manual's examples expect."""
    (tmp_path / "records").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
