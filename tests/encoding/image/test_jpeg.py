"""The search for markers, which changes its method with the distance."""

import random

from beam_pipeline.encoding.image import jpeg
from tests.support.images import encoded, photo


def test_what_follows_the_image_is_cut_off_wherever_it_ends(monkeypatch):
    rng = random.Random(0)
    files = [
        jpeg.strip(data, jpeg.read_header(data))
        for settings in ({}, {"progressive": True}, {"restart_marker_blocks": 1})
        for data in [encoded(photo(1), quality=100, **settings)]
    ]
    assert all(b"\xff\x00" in data and data.endswith(b"\xff\xd9") for data in files)
    # With so many short search windows, each marker falls across the boundary between two.
    for regex_bytes in range(1, 24):
        monkeypatch.setattr(jpeg, "_REGEX_SEARCH_BYTES", regex_bytes)
        monkeypatch.setattr(jpeg, "_SEARCH_CHUNK_BYTES", 23)
        for data in files:
            padded = data + rng.randbytes(rng.randrange(40)) + files[0]
            assert jpeg.strip(padded, jpeg.read_header(padded)) == data
            assert jpeg.strip(data, jpeg.read_header(data)) == data
