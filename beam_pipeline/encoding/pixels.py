"""Does all the pixel work for one sample: from a file's bytes to the stored image of each size."""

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
from beam_pipeline.encoding.image.moments import RowSample
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Sample
from beam_pipeline.sample.geometry import Geometry, Size, fit_geometry

# The prefixes of all keys that `_source_counts` can return.
_SOURCE_COUNT_PREFIXES = (
    "source/bytes",
    "source/copied",
    "format/",
    "mode/",
    "side_bits/",
    f"{FOUND}/",
    *(f"repair/{name}" for name in REPAIRS),
)


class StoredImage(NamedTuple):
    """One image at one stored size, with its channel statistics."""

    geometry: Geometry
    encoded: bytes
    # For a JPEG, a sample at first. `with_measures` replaces it with the moments that it yields.
    moments: Moments | RowSample


class Converted(NamedTuple):
    """The encoded images and the metadata of one source file."""

    sha256: str
    # The bytes of the sample's class mask file, which are not decoded yet.
    class_mask: bytes
    # The source file's format and EXIF orientation.
    format: str
    orientation: int
    # What the source file adds to `WriteStats`.
    counts: dict[str, int]
    # One for each stored size.
    images: list[StoredImage]
    # A sketch at first. `with_measures` replaces it with the metrics that it yields.
    metrics: ImageMetrics | Sketch
    # The features for the columns that the user's transform returned.
    columns: Mapping[str, Any] = MappingProxyType({})
    # If the images are kept from an input data set: that input's record for each size.
    passthrough: Sequence[Record] = ()


def convert_file(sample: Sample, number: int, files: Fetched, spec: EncodeSpec) -> Converted:
    """Returns a sample's encoded image of each size, with the metadata of its source file.

    If `files` has existing records, their images are kept. `number` is the sample's position in
    the data set, from 1. Raises RejectedError for an image that cannot be stored.
    """
    if not files.stored:
        return _from_source(sample, number, files, spec)

    row = files.stored.row
    if files.stored.has_source_stats:
        converted = _from_row(files, row, spec)
    else:
        converted = _from_source(sample, number, files, spec)
    images = [
        image._replace(encoded=record.image)
        for image, record in zip(converted.images, files.records, strict=True)
    ]
    # Only a row of an input data set has a `fit`. Otherwise the records are the base's.
    if not row.get("fit"):
        return converted._replace(images=images)

    if row["source_width"] and row["source_height"]:
        source_size = Size(row["source_width"], row["source_height"])
        target_sizes = spec.options.image_size or (None,)
        images = [
            image._replace(geometry=fit_geometry(source_size, size, row["fit"]))
            for image, size in zip(images, target_sizes, strict=True)
        ]
    return converted._replace(images=images, passthrough=files.records)


def with_measures(files: list[Any]) -> list[Any]:
    """Returns the converted files with their image metrics and channel moments filled in.

    Their sketches and row samples are measured together, because numpy's overhead for each call
    would take longer than the arithmetic on one. Other items, such as rejects, stay as they are.
    """
    unmeasured: dict[int, Any] = {
        index: file
        for index, file in enumerate(files)
        if type(file) is Converted and type(file.metrics) is Sketch
    }
    all_metrics = sketches.measure([file.metrics for file in unmeasured.values()])
    images = [image for file in unmeasured.values() for image in file.images]
    samples = [image.moments for image in images if type(image.moments) is RowSample]
    estimates = iter(moments.estimate(samples))
    results = list(files)
    for (index, file), metrics in zip(unmeasured.items(), all_metrics, strict=True):
        measured = []
        for geometry, encoded, sums in file.images:
            if type(sums) is RowSample:
                sums = next(estimates)
            measured.append(StoredImage(geometry, encoded, sums))
        results[index] = file._replace(metrics=metrics, images=measured)
    return results


def _from_row(files: Fetched, row: dict[str, Any], spec: EncodeSpec) -> Converted:
    """Returns a `Converted` that is rebuilt from a manifest row, without decoding.

    Its images have their metadata, but no bytes.
    """
    source_size = Size(row["source_width"], row["source_height"])
    target_sizes = spec.options.image_size or (None,)
    moments_by_size = np.reshape(row["stat_moments"], (len(target_sizes), -1)).tolist()
    source_counts = {
        key: count for key, count in row["stat_counts"] if key.startswith(_SOURCE_COUNT_PREFIXES)
    }
    return Converted(
        sha256=files.sha256,
        class_mask=files.class_mask,
        format=row["source_format"],
        orientation=row["source_orientation"],
        counts=source_counts,
        images=[
            StoredImage(fit_geometry(source_size, size, spec.schema.fit), b"", size_moments)
            for size, size_moments in zip(target_sizes, moments_by_size, strict=True)
        ],
        metrics=ImageMetrics(*(row[name] for name in ImageMetrics._fields)),
    )


def _from_source(sample: Sample, number: int, files: Fetched, spec: EncodeSpec) -> Converted:
    # The work is a function of its own, so that its pixels are freed before the reservation ends.
    with budget.MemoryReservation(spec.options.max_pixels) as reservation:
        return _decode_and_encode(sample, number, files, spec, reservation)


def _decode_and_encode(
    sample: Sample,
    number: int,
    files: Fetched,
    spec: EncodeSpec,
    reservation: budget.MemoryReservation,
) -> Converted:
    """Decodes a file, applies --transform, and returns the encoded images with their metadata.

    There is one image for each size. The result's `metrics` is still a `Sketch`.
    """
    options = spec.options
    fit = spec.schema.fit
    decoded = decode(files.image, options, fit, reservation.set)
    # A transform returns upright pixels, but annotations may still need the file's orientation.
    source_orientation = decoded.orientation
    columns: dict[str, Any] = {}
    if options.transform:
        decoded, columns = user_transform.apply(options.transform, decoded, sample, options)
    target_sizes = options.image_size or (None,)
    geometries = [fit_geometry(decoded.upright_size, size, fit) for size in target_sizes]
    for geometry in geometries:
        encode.check_storable(geometry.stored, options.channels)
    sketch = Sketch.of(decoded.pixels, decoded.orientation)
    return Converted(
        sha256=files.sha256,
        class_mask=files.class_mask,
        format=decoded.format,
        orientation=source_orientation,
        counts=_source_counts(decoded, len(files.image)),
        images=[_resize_and_encode(decoded, geometry, number, spec) for geometry in geometries],
        metrics=sketch,
        columns=columns,
    )


def _source_counts(decoded: DecodedImage, file_size: int) -> dict[str, int]:
    """Returns what the source file adds to `WriteStats`."""
    counts = {
        "source/bytes": file_size,
        "source/copied": int(decoded.copy is not None),
        f"format/{decoded.format}": 1,
        f"mode/{decoded.mode}": 1,
        f"side_bits/{min(decoded.upright_size).bit_length()}": 1,
    }
    for name in decoded.repairs:
        counts[f"repair/{name}"] = 1
    for name in decoded.notices:
        counts[f"{FOUND}/{name}"] = 1
    return counts


def _resize_and_encode(
    decoded: DecodedImage, geometry: Geometry, number: int, spec: EncodeSpec
) -> StoredImage:
    """Returns the image encoded at one size, with the moments of its pixels.

    A JPEG that can be copied is neither resized nor encoded again.
    """
    options = spec.options
    pixels = decoded.pixels
    encoded = decoded.copy
    if encoded is None:
        pixels = resize.transform(
            pixels,
            geometry,
            options.interpolation,
            orientation=decoded.orientation,
            shrink=decoded.shrink,
            has_alpha=options.has_alpha,
        )
        encoded = encode.encode(pixels, options.stored_format, options.quality)
    if options.stored_format == "png":
        return StoredImage(geometry, encoded, moments.measure(pixels))

    # JPEG changes the pixels, so its statistics are estimated. See `EncodeSpec.audit_every`.
    pixel_count = geometry.stored.width * geometry.stored.height
    rows = RowSample.of(pixels, pixel_count, number, spec.audit_every)
    if number % spec.audit_every == 0:
        exact = moments.measure(encode.decode_stored(encoded, "jpeg", options.channels))
        rows = rows._replace(exact=exact, weight=spec.audit_every)
    return StoredImage(geometry, encoded, rows)
