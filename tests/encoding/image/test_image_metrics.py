import io

import numpy as np
from PIL import Image
from pyarrow import parquet
from scipy import fft

from beam_pipeline.dataset.sketches import Sketch, measure
from tests.support import golden, released
from tests.support.images import photo


def test_images_keep_the_metrics_that_an_earlier_manifest_gave_them():
    rows = parquet.read_table(released.DATA_SETS / "2/manifest").to_pylist()
    images = [Image.open(io.BytesIO(golden.picture(row["id"]))).convert("RGB") for row in rows]
    metrics = measure([Sketch.of(np.asarray(image)) for image in images])
    assert len(rows) == 4
    assert [measured[1:4] for measured in metrics] == [
        (row["colours"], row["darkest"], row["lightest"]) for row in rows
    ]


def test_the_hash_is_the_upper_half_of_the_low_frequencies():
    grey = np.random.default_rng(0).integers(0, 256, (32, 32, 1), np.uint8)
    waves = fft.dctn(grey[..., 0].astype(float))[1:17, 1:17].ravel()
    assert (
        measure([Sketch.of(grey)])[0].phash == np.packbits(waves > np.median(waves)).tobytes().hex()
    )


def test_metrics_do_not_depend_on_what_is_measured_with_them():
    rng, sketches = np.random.default_rng(0), []
    for number in range(40):
        image = photo(number, size=(int(rng.choice([50, 200])), int(rng.integers(20, 300))))
        pixels = np.atleast_3d(image.convert(str(rng.choice(["L", "RGB", "RGBA"]))))
        sketches.append(Sketch.of(pixels, int(rng.choice([1, 6]))))
    assert measure(sketches) == [measure([sketch])[0] for sketch in sketches]
