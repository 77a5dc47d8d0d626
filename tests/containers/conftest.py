import pytest

from tests.support import annotated


@pytest.fixture
def read(tmp_path):
    """`annotated.read`, with a folder for work files."""
    return lambda source, **options: annotated.read(source, tmp_path / "work", **options)
