"""Photos as they are, prepared as the converter would, in the batches of an evaluation."""

import logging
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.encoding.image import budget, decode, raster, resize
from beam_pipeline.errors import DataError
from beam_pipeline.reading import batches
from beam_pipeline.reading.arrays import Example
from beam_pipeline.sample import RejectedError, image_formats
from beam_pipeline.sample.geometry import Geometry, fit_geometry
from beam_pipeline.sources.listing import image_id
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)

_USUAL: dict[str, Any] = {"interpolation": "lanczos", "background": (255, 255, 255)}
_USUAL |= {"color": "ignore", "max_pixels": 250_000_000, "bands": ()}
_NAMES_SHOWN = 3


class ImageFiles:
    """A photo that cannot be read draws a warning, and its row is not `valid`."""

    def __init__(self, path: str, card: ModelCard, batch_size: int, host: int, hosts: int) -> None:
        self._card, self._batch_size, self._host, self._hosts = card, batch_size, host, hosts
        self._folder, self._names = _listed(path)
        self.count = len(self._names)
        chosen: dict[str, Any] = (
            _USUAL | card.pictures | {"image_size": (card.size,), "channels": card.channels}
        )
        chosen["background"] = tuple(chosen["background"])
        chosen["bands"] = tuple(chosen["bands"])
        # The others describe records.
        self._options = EncodeOptions._make(map(chosen.get, EncodeOptions._fields))

    def as_numpy_iterator(self) -> Iterator[dict[str, np.ndarray]]:
        rows = self.count + -self.count % (self._batch_size * self._hosts)
        examples = storage.parallel_map(self._example, range(self._host, rows, self._hosts))
        return batches.batched(examples, self._batch_size)

    def _fitted(self, data: bytes) -> tuple[Geometry, np.ndarray]:
        size, fit, interpolation = self._card.size, self._card.fit, self._options.interpolation
        with budget.MemoryReservation(self._options.max_pixels) as reservation:
            picture = decode.decode(data, self._options, fit, reservation.set)
            _check_is_shown_right(picture.notices)
            where = fit_geometry(picture.upright_size, size, fit)
            pixels = resize.transform(
                picture.pixels,
                where,
                interpolation,
                orientation=picture.orientation,
                shrink=picture.shrink,
                has_alpha=self._options.has_alpha,
            )
            return where, pixels

    def _example(self, number: int) -> Example:
        card = self._card
        where = fit_geometry(card.size, card.size, card.fit)
        name, pixels = "", np.zeros((card.height, card.width, card.channels), np.uint8)
        if number < self.count:
            path = storage.join(self._folder, self._names[number])
            try:
                where, pixels = self._fitted(storage.read(path))
                name = image_id(self._names[number])
            except RejectedError as error:
                _log.warning("%s has no answer: %s.", path, error.detail)
        return {
            "image": pixels,
            "id": name.encode(),
            "valid": bool(name),
            "source_id": number + 1,
            "source_size": where.source,
            "scale": where.scale,
            "offset": where.offset,
        }


def _check_is_shown_right(notices: list[str]) -> None:
    """Rejects an image that the converter would not have stored without a flag."""
    if raster.OUTSIDE in notices:
        cause, flag = "its values lie outside its type's usual range", "--value_range"
    elif any(name.startswith(raster.BANDS) for name in notices):
        cause, flag = "its bands are not grey or RGB", "--bands"
    else:
        return
    raise RejectedError(
        "unsupported",
        f"{cause}, and the model's data had no {flag}. Convert it with that flag, and pass the "
        "result as --data",
    )


def _listed(path: str) -> tuple[str, list[str]]:
    if storage.stat(path):
        return posixpath.dirname(path) or ".", [posixpath.basename(path)]
    names = [e.name for e in storage.walk(path) if e.name[-1:].strip("/") and not is_hidden(e.name)]
    if "stats.json" in names:
        raise DataError(f"{path} is a data set.\nPass it as --data, not as --input.")
    photos, others = list[str](), list[str]()
    for name in names:
        head = None if image_formats.has_image_name(name) else _head(storage.join(path, name))
        (photos if head is None or image_formats.format_of(head) else others).append(name)
    if not photos:
        raise DataError(
            f"There are no photos at {path}.\n"
            "Give --input an image or a folder of them. Convert archives and records first."
        )
    if others:
        shown = ", ".join(others[:_NAMES_SHOWN])
        _log.info(
            "Files that are no images, and get no answer: %d, such as %s.", len(others), shown
        )
    return path, photos


def _head(path: str) -> bytes:
    return storage.read(path, 0, image_formats.HEAD_BYTES)
