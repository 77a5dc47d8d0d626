"""A file's bytes to the stored image of each size: all of a record's work on its pixels."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from beam_pipeline.dataset import sketches
from beam_pipeline.dataset.image_metrics import ImageMetrics
from beam_pipeline.dataset.manifest import Moments
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.sketches import Sketch
from beam_pipeline.dataset.write_stats import FOUND
from beam_pipeline.encoding import user_transform
from beam_pipeline.encoding.fetch import Fetched
from beam_pipeline.encoding.image import budget, encode, moments, resize
from beam_pipeline.encoding.image.decode import REPAIRS, DecodedImage, decode
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Sample
from beam_pipeline.sample.geometry import Geometry, Size, fit_geometry

# How the keys of `_source_counts` start.
_OF_THE_FILE: tuple[str, ...] = (
    "source/bytes",
    "source/copied",
    "format/",
    "mode/",
    "side_bits/",
    f"{FOUND}/",
)
_OF_THE_FILE += tuple(f"repair/{name}" for name in REPAIRS)


class StoredImage(NamedTuple):
    where: Geometry
    encoded: bytes
    moments: Moments


class Converted(NamedTuple):
    """What is left of a file once its pixels are gone."""

    sha256: str
    class_mask: bytes
    format: str
    orientation: int
    # For `WriteStats`.
    counts: dict[str, int]
    images: list[StoredImage]
    # A sketch, until `with_metrics`.
    metrics: ImageMetrics | Sketch
    # From the user's transform.
    columns: Mapping[str, Any] = MappingProxyType({})
    # For each size, the record that was the source, if the pictures are kept from an input.
    passthrough: Sequence[Record] = ()


def convert_file(sample: Sample, number: int, files: Fetched, spec: EncodeSpec) -> Converted:
    """`number` is the sample's place in the data set, from 1. Raises RejectedError."""
    if not files.stored:
        return _from_source(sample, number, files, spec)
    row = files.stored.row
    if files.stored.knows_its_source:
        known = _from_row(files, row, spec)
    else:
        known = _from_source(sample, number, files, spec)
    records = files.records
    images = [i._replace(encoded=r.image) for i, r in zip(known.images, records, strict=True)]
    if not row.get("fit"):
        return known._replace(images=images)
    if row["source_width"] and row["source_height"]:
        source = Size(row["source_width"], row["source_height"])
        images = [
            image._replace(where=fit_geometry(source, size, row["fit"]))
            for image, size in zip(images, spec.options.image_size or (None,), strict=True)
        ]
    return known._replace(images=images, passthrough=records)


def with_metrics(files: list[Any]) -> list[Any]:
    """Measures the sketches of those that are `Converted`. Others pass."""
    sketched = {
        place: file.metrics
        for place, file in enumerate(files)
        if isinstance(file, Converted) and isinstance(file.metrics, Sketch)
    }
    found = dict(zip(sketched, sketches.measure(list(sketched.values())), strict=True))
    return [file._replace(metrics=found[n]) if n in found else file for n, file in enumerate(files)]


def _from_row(files: Fetched, row: dict[str, Any], spec: EncodeSpec) -> Converted:
    source, sizes = (
        Size(row["source_width"], row["source_height"]),
        spec.options.image_size or (None,),
    )
    by_size = np.reshape(row["stat_moments"], (len(sizes), -1)).tolist()
    return Converted(
        sha256=files.sha256,
        class_mask=files.class_mask,
        format=row["source_format"],
        orientation=row["source_orientation"],
        counts={key: count for key, count in row["stat_counts"] if key.startswith(_OF_THE_FILE)},
        images=[
            StoredImage(fit_geometry(source, size, spec.schema.fit), b"", its_moments)
            for size, its_moments in zip(sizes, by_size, strict=True)
        ],
        metrics=ImageMetrics(*(row[name] for name in ImageMetrics._fields)),
    )


def _from_source(sample: Sample, number: int, files: Fetched, spec: EncodeSpec) -> Converted:
    with budget.MemoryReservation(spec.options.max_pixels) as reservation:
        return _decoded(sample, number, files, spec, reservation)


def _decoded(
    sample: Sample,
    number: int,
    files: Fetched,
    spec: EncodeSpec,
    reservation: budget.MemoryReservation,
) -> Converted:
    """Its pixels are gone when it returns, which is before the loan ends."""
    options, fit, columns = spec.options, spec.schema.fit, dict[str, Any]()
    picture = decode(files.image, options, fit, reservation.set)
    orientation = picture.orientation
    if options.transform:
        picture, columns = user_transform.apply(options.transform, picture, sample, options)
    sizes = [
        fit_geometry(picture.upright_size, size, fit) for size in options.image_size or (None,)
    ]
    for where in sizes:
        encode.check_storable(where.stored, options.channels)
    sketch = Sketch.of(picture.pixels, picture.orientation)
    return Converted(
        files.sha256,
        files.class_mask,
        picture.format,
        orientation,
        _source_counts(picture, len(files.image)),
        [_stored_image(picture, where, number, spec) for where in sizes],
        sketch,
        columns,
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
    for name in picture.notices:
        counts[f"{FOUND}/{name}"] = 1
    return counts


def _stored_image(
    picture: DecodedImage, where: Geometry, number: int, spec: EncodeSpec
) -> StoredImage:
    options = spec.options
    pixels, encoded = picture.pixels, picture.copy
    if encoded is None:
        pixels = resize.transform(
            pixels,
            where,
            options.interpolation,
            orientation=picture.orientation,
            shrink=picture.shrink,
            has_alpha=options.has_alpha,
        )
        encoded = encode.encode(pixels, options.stored_format, options.quality)
    if options.stored_format == "png":
        return StoredImage(where, encoded, moments.measure(pixels))
    count = where.stored.width * where.stored.height
    sums = moments.estimate(pixels, count, number, spec.audit_every)
    if number % spec.audit_every == 0:
        exact = moments.measure(encode.decode_stored(encoded, "jpeg", options.channels))
        sums = moments.corrected(sums, exact, spec.audit_every)
    return StoredImage(where, encoded, sums)
