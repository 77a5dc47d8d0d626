"""A file's bytes to the stored image of each size: all of a record's work on its pixels."""

import hashlib
from typing import NamedTuple

from beam_pipeline.encoding.image import encode, moments, resize
from beam_pipeline.encoding.image.decode import DecodedImage, decode
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample.geometry import Geometry, fit_geometry


class StoredImage(NamedTuple):
    where: Geometry
    encoded: bytes
    moments: moments.Moments


class Converted(NamedTuple):
    """What is left of a file once its pixels are gone."""

    sha256: str
    orientation: int
    # For the tally.
    counts: dict[str, int]
    images: list[StoredImage]


def convert_file(data: bytes, number: int, recipe: EncodeSpec) -> Converted:
    """`number` is the sample's place in the data set, from 1. Raises RejectedError."""
    config, fit = recipe.config, recipe.schema.fit
    picture = decode(data, config, fit)
    sizes = [fit_geometry(picture.upright_size, size, fit) for size in config.image_size or (None,)]
    for where in sizes:
        encode.check_storable(where.stored, config.channels)
    return Converted(
        hashlib.sha256(data).hexdigest(),
        picture.orientation,
        _source_counts(picture, len(data)),
        [_stored_image(picture, where, number, recipe) for where in sizes],
    )


def _source_counts(picture: DecodedImage, size: int) -> dict[str, int]:
    counts = {
        "source/bytes": size,
        "source/copied": int(picture.copy is not None),
        f"format/{picture.format}": 1,
        f"mode/{picture.mode}": 1,
        f"side_bits/{min(picture.upright_size).bit_length()}": 1,
    }
    for name in picture.repairs:
        counts[f"repair/{name}"] = 1
    return counts


def _stored_image(
    picture: DecodedImage, where: Geometry, number: int, recipe: EncodeSpec
) -> StoredImage:
    config = recipe.config
    pixels, encoded = picture.pixels, picture.copy
    if encoded is None:
        pixels = resize.transform(
            pixels,
            where,
            config.interpolation,
            orientation=picture.orientation,
            shrink=picture.shrink,
        )
        encoded = encode.encode(pixels, config.stored_format, config.quality)
    if config.stored_format == "png":
        return StoredImage(where, encoded, moments.measure(pixels))
    count = where.stored.width * where.stored.height
    sums = moments.estimate(pixels, count, number, recipe.audit_every)
    if number % recipe.audit_every == 0:
        exact = moments.measure(encode.decode_stored(encoded, "jpeg", config.channels))
        sums = moments.corrected(sums, exact, recipe.audit_every)
    return StoredImage(where, encoded, sums)
