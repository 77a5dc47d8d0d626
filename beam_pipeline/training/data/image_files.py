"""Reads loose image files for `predict`, and prepares them as the converter would."""

import itertools
import logging
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.encoding.image import budget, decode, raster, resize
from beam_pipeline.errors import DataError
from beam_pipeline.reading.arrays import Example
from beam_pipeline.sample import RejectedError, image_formats
from beam_pipeline.sample.geometry import Geometry, Size, fit_geometry
from beam_pipeline.sources.listing import image_id
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)

# The converter's options, for those that a model's card does not give.
_DEFAULT_OPTIONS: dict[str, Any] = {
    "interpolation": "lanczos",
    "background": (255, 255, 255),
    "color": "ignore",
    "max_pixels": 250_000_000,
    "bands": (),
}
_MAX_NAMES_SHOWN = 3


class ImageFiles:
    """An image file or a folder of images, read as the padded batches of an evaluation.

    An image that cannot be decoded causes a warning, and its row is not `valid`.
    """

    def __init__(self, path: str, card: ModelCard, batch_size: int, host: int, hosts: int) -> None:
        self._card = card
        self._batch_size = batch_size
        self._host = host
        self._hosts = hosts
        self._folder, self._names = _list_images(path)
        self.count = len(self._names)
        options = _DEFAULT_OPTIONS | card.pictures
        # The size to which an image is fitted, and whose centre the model then sees.
        self._uncropped_size = Size(*(round(side / card.crop_fraction) for side in card.size))
        options["image_size"] = (self._uncropped_size,)
        options["channels"] = card.channels
        options["background"] = tuple(options["background"])
        options["bands"] = tuple(options["bands"])
        # The remaining options are left as None, because they only describe how records are stored.
        self._options = EncodeOptions._make(map(options.get, EncodeOptions._fields))

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        """Yields this host's batches, padded so that all hosts have the same number."""
        padding = -self.count % (self._batch_size * self._hosts)
        indices = range(self._host, self.count + padding, self._hosts)
        examples = storage.parallel_map(self._read_example, indices)
        for _ in indices[:: self._batch_size]:
            rows = list(itertools.islice(examples, self._batch_size))
            yield {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def _decode_and_resize(self, data: bytes) -> tuple[Geometry, np.ndarray]:
        """Decodes an image with the model's fit, and returns the geometry and the pixels."""
        size = self._uncropped_size
        fit = self._card.fit
        with budget.MemoryReservation(self._options.max_pixels) as reservation:
            decoded = decode.decode(data, self._options, fit, reservation.set)
            _check_needs_no_flag(decoded.notices)
            geometry = fit_geometry(decoded.upright_size, size, fit)
            pixels = resize.transform(
                decoded.pixels,
                geometry,
                self._options.interpolation,
                orientation=decoded.orientation,
                shrink=decoded.shrink,
                has_alpha=self._options.has_alpha,
            )
            return geometry, pixels

    def _read_example(self, index: int) -> Example:
        """Returns the example of one file, or a blank one for padding or a rejected image."""
        card = self._card
        size = self._uncropped_size
        geometry = fit_geometry(size, size, card.fit)
        name = ""
        pixels = np.zeros((size.height, size.width, card.channels), np.uint8)
        if index < self.count:
            path = storage.join(self._folder, self._names[index])
            try:
                geometry, pixels = self._decode_and_resize(storage.read(path))
                name = image_id(self._names[index])
            except RejectedError as error:
                _log.warning("%s has no answer: %s.", path, error.detail)
        left = (size.width - card.width) // 2
        top = (size.height - card.height) // 2
        return {
            "image": pixels[top : top + card.height, left : left + card.width],
            "id": name,
            "valid": bool(name),
            "source_id": index + 1,
            "source_size": geometry.source,
            "scale": geometry.scale,
            "offset": np.subtract(geometry.offset, (left, top)),
        }


def _check_needs_no_flag(notices: list[str]) -> None:
    """Rejects an image that the converter would not have stored without a flag."""
    if raster.OUTSIDE in notices:
        cause = "its values lie outside its type's usual range"
        flag = "--value_range"
    elif any(name.startswith(raster.BANDS) for name in notices):
        cause = "its bands are not grey or RGB"
        flag = "--bands"
    else:
        return
    raise RejectedError(
        "unsupported",
        f"{cause}, and the model's data had no {flag}. Convert it with that flag, and pass the "
        "result as --data",
    )


def _list_images(path: str) -> tuple[str, list[str]]:
    """Returns the folder of the images at `path`, and their names within that folder.

    Raises a `DataError` if `path` is a data set, or holds no images.
    """
    if storage.stat(path):
        return posixpath.dirname(path) or ".", [posixpath.basename(path)]
    names = []
    for entry in storage.walk(path):
        is_file = entry.name and not entry.name.endswith("/")
        if is_file and not is_hidden(entry.name):
            names.append(entry.name)
    if "stats.json" in names:
        raise DataError(f"{path} is a data set.\nPass it as --data, not as --input.")

    images = []
    other_files = []
    for name in names:
        if image_formats.has_image_name(name) or _has_image_content(storage.join(path, name)):
            images.append(name)
        else:
            other_files.append(name)
    if not images:
        raise DataError(
            f"There are no images at {path}.\n"
            "Give --input an image or a folder of them. Convert archives and records first."
        )
    if other_files:
        _log.info(
            "Files that are not images get no prediction. There are %d, such as %s.",
            len(other_files),
            ", ".join(other_files[:_MAX_NAMES_SHOWN]),
        )
    return path, images


def _has_image_content(path: str) -> bool:
    head = storage.read(path, 0, image_formats.HEAD_BYTES)
    return bool(image_formats.format_of(head))
