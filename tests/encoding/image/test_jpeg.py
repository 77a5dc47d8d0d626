"""The search for markers, which changes its method with the distance."""

import random

from beam_pipeline.encoding.image import jpeg
from tests.support.images import encoded, photo


def test_what_follows_the_picture_is_cut_off_wherever_it_ends(monkeypatch):
    rng = random.Random(0)
    files = [
        jpeg.strip(data, jpeg.read_header(data))
        for settings in ({}, {"progressive": True}, {"restart_marker_blocks": 1})
        for data in [encoded(photo(1), quality=100, **settings)]
    ]
    assert all(b"\xff\x00" in data and data.endswith(b"\xff\xd9") for data in files)
    # Among so many short reaches, each marker falls across the seam between two.
    for near in range(1, 24):
        monkeypatch.setattr(jpeg, "_NEAR", near)
        monkeypatch.setattr(jpeg, "_FAR", 23)
        for data in files:
            padded = data + rng.randbytes(rng.randrange(40)) + files[0]
            assert jpeg.strip(padded, jpeg.read_header(padded)) == data
            assert jpeg.strip(data, jpeg.read_header(data)) == data
