"""Seeded damage to valid files gives a right record, a listed reject or a clear error."""

import json
import random

import pytest
import tensorflow as tf
from PIL import Image

from beam_pipeline import convert
from beam_pipeline.dataset.framing import frame_payload
from beam_pipeline.encoding import parts
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.parts import filled_with
from tests.support.records import name_of, read_list, read_records

pytestmark = pytest.mark.filterwarnings("ignore")


def damaged(data, rng):
    data = bytearray(data)
    # Half of the damage goes to the headers, where decoders take their decisions.
    at = rng.randrange(min(len(data), rng.choice([300, len(data)])))
    length = rng.choice([1, 2, 8, 200])
    kind = rng.choice(["flip", "overwrite", "zero", "insert", "delete", "cut", "cut and end"])
    if kind == "flip":
        data[at] ^= 1 << rng.randrange(8)
    elif kind.startswith("cut"):
        data[at:] = data[-2:] if kind == "cut and end" else b""
    else:
        filling = {"zero": bytes(length), "delete": b""}.get(kind, rng.randbytes(length))
        data[at : at + length * (kind != "insert")] = filling
    return bytes(data)


def valid_images():
    image, exif = photo(0, (72, 56)), Image.Exif()
    exif[0x0112] = 6
    jpegs = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"exif": exif}]
    return [
        *(encoded(image, **settings) for settings in jpegs),
        *(encoded(image.convert(mode)) for mode in ("L", "CMYK")),
        *(encoded(image.convert(mode), "PNG") for mode in ("RGBA", "P")),
        *(
            encoded(image, kind)
            for kind in ("GIF", "BMP", "WEBP", "TIFF", "AVIF", "PPM", "JPEG2000")
        ),
    ]


@pytest.mark.parametrize("options", [{}, {"image_size": 6}], ids=["own size", "resized"])
def test_images(tmp_path, options):
    rng, originals = random.Random(len(options)), valid_images()
    names = {f"{number}.jpg" for number in range(1500)}
    for number in range(len(names)):
        write(tmp_path / f"in/{number}.jpg", damaged(originals[number % len(originals)], rng))
    convert(tmp_path / "in", tmp_path / "out", max_rejected="100%", max_pixels=10**6, **options)
    records, rejects = read_records(tmp_path / "out"), read_list(tmp_path / "out", "rejected")
    assert sorted([*map(name_of, records), *(row["id"] for row in rejects)]) == sorted(names)
    assert min(len(records), len(rejects)) > 200
    for record in records:
        shape = tf.io.decode_jpeg(record["image/encoded"][0]).shape
        assert shape == (*record["image/height"], *record["image/width"], 3), name_of(record)


def test_part_files(tmp_path):
    rng, path = random.Random(0), tmp_path / "a.part"
    items = filled_with(
        [[frame_payload(rng.randbytes(90)), frame_payload(rng.randbytes(40))] for _ in range(5)]
    )
    footer, _ = parts.PartsFolder(str(tmp_path), has_parts=False).ensure(str(path), 2, items)
    original, refused = path.read_bytes(), 0
    for _ in range(1000):
        data = write(path, damaged(original, rng)).read_bytes()
        if (found := parts.reusable_part(str(path))) is None:
            refused += 1
            assert not path.exists()
        else:
            assert (found, data[: sum(footer.held)]) == (footer, original[: sum(footer.held)])
    assert refused > 950


def with_a_wrong_value(fields, rng):
    fields = json.loads(json.dumps(fields))
    holder = fields
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.8):
            holder[key] = rng.choice([None, -1, 0, 10**30, 1.5, "", "../x", [], {}, [[]], True])
            return json.dumps(fields).encode()
        holder = holder[key]


@pytest.mark.slow
def test_stats_files(tmp_path, cli):
    rng, out = random.Random(0), tmp_path / "out"
    convert(draw_folders(tmp_path / "in", {"train/cat": 3, "test": 1}), out, num_shards=2)
    original, statuses = (out / "stats.json").read_bytes(), []
    for number in range(400):
        data = (
            damaged(original, rng)
            if number % 4 == 0
            else with_a_wrong_value(json.loads(original), rng)
        )
        write(out / "stats.json", data)
        for command in (["inspect"], ["verify", "--decode"]):
            result = cli(*command, out)
            statuses.append(result.returncode)
            assert result.returncode == 0 or str(out) in result.stderr
    assert set(statuses) == {0, 1}
