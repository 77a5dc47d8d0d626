import shutil

import pytest

from beam_pipeline import convert
from tests.support.images import draw_folders


@pytest.fixture(scope="session")
def converted_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attach")
    draw_folders(folder / "photos", {"cats": 6, "dogs": 4})
    convert(folder / "photos", folder / "records", image_size=16, workers=1)
    return folder


@pytest.fixture
def records(converted_once, tmp_path):
    """A data set of cats/000.jpg to cats/005.jpg, and dogs/000.jpg to dogs/003.jpg."""
    return shutil.copytree(converted_once / "records", tmp_path / "records")
