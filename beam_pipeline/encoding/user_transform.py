"""Runs the user's --transform function on a decoded image."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from beam_pipeline.config.transform import UserCode
from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset import keys
from beam_pipeline.encoding.image import colour, raster, resize
from beam_pipeline.encoding.image.decode import DecodedImage
from beam_pipeline.errors import DataError
from beam_pipeline.sample import RejectedError, Sample
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.resampling import to_image

# The manifest's reason for an image for which the function returned None.
DROPPED_BY_TRANSFORM = "transform"
# A record stores whole numbers as int64.
_INT64_LIMIT = 2**63


def apply(
    transform: UserCode, decoded: DecodedImage, sample: Sample, options: EncodeOptions
) -> tuple[DecodedImage, dict[str, Any]]:
    """Calls the user's function with the upright image and a copy of the sample.

    Returns the resulting image, and the record features for any columns that the function
    returned. Raises RejectedError if the function drops the image by returning None, and DataError
    if it fails or returns something unusable.
    """
    function = transform.load("--transform")
    if decoded.full_depth:
        upright = resize.turn_upright(decoded.full_depth.values, decoded.orientation)
        argument = raster.to_transform_input(decoded.full_depth._replace(values=upright))
    else:
        upright = resize.turn_upright(decoded.pixels, decoded.orientation)
        argument = to_image(np.ascontiguousarray(upright))
        if argument.readonly:
            argument = argument.copy()

    try:
        result = function(argument, copy.copy(sample))
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        fix = "Correct the function, or let it return None to drop such an image."
        if isinstance(argument, np.ndarray):
            fix += f" This image came as a numpy array of {argument.dtype}, to keep all its values."
        raise _failure(sample, f"{transform.describe(error)}\n{fix}") from None
    if result is None:
        raise RejectedError(DROPPED_BY_TRANSFORM, "the function gave None")

    if isinstance(result, tuple) and len(result) == 2:
        image, columns = result
    else:
        image = result
        columns = {}
    size = _size_of(image)
    if not (size and all(size) and isinstance(columns, Mapping)):
        raise _failure(
            sample, f"it gave {result!r:.80}.\nReturn an image, an image and a dict, or None."
        )
    if size != decoded.upright_size and (sample.objects or sample.class_mask):
        raise _failure(
            sample,
            f"it changed the size from {decoded.upright_size} to {size}, so the image's boxes and "
            "masks would not fit.\nKeep the size, and resize with --image_size.",
        )

    features = {}
    for name, value in columns.items():
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in (str, float, bool) or (type(value) is int and abs(value) < _INT64_LIMIT):
            features[f"{keys.COLUMN_PREFIX}{name}"] = value
        elif value is not None:
            raise _failure(
                sample, f"its column {name} is {value!r:.80}.\nReturn a number or a string."
            )
    transformed = dataclasses.replace(decoded, upright_size=size, orientation=1)
    return _replace_pixels(transformed, image, options), features


def _failure(sample: Sample, cause: str) -> DataError:
    """Returns the error that says that --transform failed on this sample."""
    return DataError(f"--transform failed on {sample.id} ({sample.uri}): {cause}")


def _size_of(image: object) -> Size | None:
    """Returns the size of a Pillow image or of an array that could be an image, or else None."""
    if isinstance(image, Image.Image):
        return Size(*image.size)
    if not isinstance(image, np.ndarray) or image.dtype.kind not in "buif":
        return None
    if image.ndim not in (2, 3) or not image.size:
        return None
    return Size(image.shape[1], image.shape[0])


def _replace_pixels(
    decoded: DecodedImage, image: Image.Image | np.ndarray, options: EncodeOptions
) -> DecodedImage:
    """Returns `decoded` with the pixels of the function's result, converted to 8 bits.

    Notices about the source's values are replaced by notices about the result's.
    """
    source_raster = decoded.full_depth
    result_raster = None
    notices = decoded.notices
    if source_raster:
        notices = [name for name in notices if name == raster.MORE_PAGES]
    if isinstance(image, np.ndarray) or raster.is_deep_image(image):
        result_raster = raster.from_transform_result(image, source_raster)
        notices = notices + raster.notices(result_raster, options.fixed_range)
        if decoded.format == "TIFF" and source_raster:
            notices += raster.alpha_notices(result_raster)
        image = raster.to_eight_bits(result_raster, options.fixed_range)
    pixels = colour.convert_in_strips(
        image, lambda strip: colour.to_channels(strip, options.channels, options.background)
    )
    return dataclasses.replace(decoded, pixels=pixels, notices=notices, full_depth=result_raster)
