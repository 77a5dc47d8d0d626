"""Sharp drawings with flat colours are not blurry, whichever version measured them."""

import numpy as np
import pytest
from PIL import ImageFilter

from beam_pipeline import audit, convert
from beam_pipeline.dataset.sketches import Sketch
from tests.support import released
from tests.support.images import triangle
from tests.support.records import read_manifest


@pytest.mark.parametrize("ink", [(200, 40, 40), (20, 230, 20), (205, 205, 180)])
def test_a_drawing_is_sharp_at_any_angle_until_it_is_blurred(ink):
    for turn in range(0, 120, 10):
        sharp = triangle(turn, ink)
        assert Sketch.of(np.asarray(sharp)).sharpness >= 0.2
        assert Sketch.of(np.asarray(sharp.filter(ImageFilter.GaussianBlur(5)))).sharpness < 0.2


def test_the_sharpness_in_an_older_manifest_is_not_trusted(tmp_path):
    old = released.DATA_SETS / "1-drawings"
    assert all(row["sharpness"] < 0.2 for row in read_manifest(old).values())
    assert [each.id for each in audit(old).suspects if each.issue == "blurry"] == ["soft.jpg"]
    assert convert(old, tmp_path / "out", drop="blurry").drops == {"blurry": 1}
