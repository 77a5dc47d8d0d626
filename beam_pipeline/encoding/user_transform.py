"""Runs the user's function on a decoded image."""

import base64
import copy
import dataclasses
import functools
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from beam_pipeline.config.transform import UserTransform
from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset import keys
from beam_pipeline.encoding.image import colour, raster, resize
from beam_pipeline.encoding.image.decode import DecodedImage
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.sample import RejectedError, Sample
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.resampling import to_image

DROPPED_BY_IT = "transform"
_loading = threading.Lock()


def function_of(transform: UserTransform) -> Callable[..., Any]:
    """Its file is run once in each process."""
    with _loading:
        return _loaded(transform)


@functools.lru_cache(maxsize=4)
def _loaded(transform: UserTransform) -> Callable[..., Any]:
    module = types.ModuleType(f"shardwright_transform_{transform.digest}")
    module.__file__, sys.modules[module.__name__] = transform.file, module
    try:
        if transform.pickled:
            return pickle.loads(base64.b64decode(transform.pickled))
        exec(compile(transform.source, transform.file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"--transform cannot be loaded. {_explained(error, transform)}") from None
    if not callable(function := getattr(module, transform.name, None)):
        raise UsageError(f"{transform.file} has no function {transform.name}.\nCheck --transform.")
    return function


def _explained(error: BaseException, transform: UserTransform) -> str:
    steps = traceback.extract_tb(error.__traceback__)
    numbers = [each.lineno for each in steps if each.filename == transform.file]
    number = error.lineno if isinstance(error, SyntaxError) else numbers[-1] if numbers else None
    cause = f"{type(error).__name__}: {error}"
    if not number:
        return cause
    line = "".join(transform.source.split("\n")[number - 1 : number]).strip()
    return f"{cause}\n  {transform.file}, line {number}: {line}"


def apply(
    transform: UserTransform, picture: DecodedImage, sample: Sample, options: EncodeOptions
) -> tuple[DecodedImage, dict[str, Any]]:
    """Also gives the features of its columns. Raises RejectedError if it drops the image."""
    function, source = function_of(transform), picture.full_depth
    if source:
        source = source._replace(values=resize.turned_upright(source.values, picture.orientation))
        given = raster.for_transform(source)
    else:
        upright = resize.turned_upright(picture.pixels, picture.orientation)
        given = to_image(np.ascontiguousarray(upright))
        given = given.copy() if given.readonly else given

    def failure(cause: str) -> DataError:
        return DataError(f"--transform failed on {sample.id} ({sample.uri}): {cause}")

    try:
        result = function(given, copy.copy(sample))
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        fix = "Correct it, or let it return None to drop such an image."
        if isinstance(given, np.ndarray):
            fix += f" This one came as a numpy array of {given.dtype}, to keep all its values."
        raise failure(f"{_explained(error, transform)}\n{fix}") from None
    if result is None:
        raise RejectedError(DROPPED_BY_IT, "the function gave None")
    image, columns = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    size = _size_of(image)
    if not (size and all(size) and isinstance(columns, Mapping)):
        raise failure(f"it gave {result!r:.80}.\nGive an image, an image and a dict, or None.")
    if size != picture.upright_size and (sample.objects or sample.class_mask):
        raise failure(
            f"it made {size} of {picture.upright_size}, where its boxes and masks would not fit.\n"
            "Keep the size, and resize with --image_size."
        )
    features = {}
    for name, value in columns.items():
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) in (str, float, bool) or (type(value) is int and abs(value) < 2**63):
            features[f"{keys.COLUMN_PREFIX}{name}"] = value
        elif value is not None:
            raise failure(f"its column {name} is {value!r:.80}.\nGive a number or a text.")
    made = dataclasses.replace(picture, upright_size=size, orientation=1)
    return _with_pixels_of(image, made, options), features


def _size_of(image: object) -> Size | None:
    """Returns None for what is neither a Pillow image nor an array that could be an image."""
    if isinstance(image, Image.Image):
        return Size(*image.size)
    if not isinstance(image, np.ndarray) or image.dtype.kind not in "buif":
        return None
    if image.ndim not in (2, 3) or not image.size:
        return None
    return Size(image.shape[1], image.shape[0])


def _with_pixels_of(
    image: Image.Image | np.ndarray, picture: DecodedImage, options: EncodeOptions
) -> DecodedImage:
    """The findings about the source's values give way to those about the result's."""
    source, made = picture.full_depth, None
    notices = picture.notices
    if source:
        notices = [name for name in notices if name == raster.MORE_PAGES]
    if isinstance(image, np.ndarray) or raster.is_deep_image(image):
        made = raster.from_transform(image, source)
        notices = notices + raster.notices(made, options.fixed_range)
        if picture.format == "TIFF" and source:
            notices += raster.alpha_notices(made)
        image = raster.to_eight_bits(made, options.fixed_range)
    pixels = colour.in_bands(
        image, lambda band: colour.to_channels(band, options.channels, options.background)
    )
    return dataclasses.replace(picture, pixels=pixels, notices=notices, full_depth=made)
