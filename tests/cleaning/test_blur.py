"""Sharp drawings with flat colours are not blurry, whichever version measured them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from beam_pipeline import audit, convert, update
from beam_pipeline.encoding.image.looks import Sketch
from tests.support.images import encoded, write


def triangle(turn, ink=(200, 40, 40)):
    image = Image.new("RGB", (400, 400), (230, 230, 200))
    ImageDraw.Draw(image).regular_polygon((200, 200, 110), 3, turn, ink)
    return image


@pytest.mark.parametrize("ink", [(200, 40, 40), (20, 230, 20), (205, 205, 180)])
def test_a_drawing_is_sharp_at_any_angle_until_it_is_blurred(ink):
    for turn in range(0, 120, 10):
        sharp = triangle(turn, ink)
        assert Sketch.of(np.asarray(sharp)).sharpness >= 0.2
        assert Sketch.of(np.asarray(sharp.filter(ImageFilter.GaussianBlur(5)))).sharpness < 0.2


def test_an_older_manifest_is_not_taken_at_its_word(tmp_path, monkeypatch):
    write(tmp_path / "in/sharp.jpg", encoded(triangle(0)))
    write(tmp_path / "in/soft.jpg", encoded(triangle(60).filter(ImageFilter.GaussianBlur(6))))
    with monkeypatch.context() as older:
        older.setattr("beam_pipeline.encoding.image.looks.second_look", lambda *_: 0.1)
        older.setattr("beam_pipeline.encoding.pixels.is_blurry", lambda _: False)
        convert(tmp_path / "in", tmp_path / "out", image_size=128)
    suspects = audit(tmp_path / "out").suspects
    assert [(each.id, each.issue) for each in suspects] == [("soft.jpg", "blurry")]
    assert update(tmp_path / "out", drop="blurry").drops == {"blurry": 1}
