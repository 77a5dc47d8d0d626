"""Collects the images that a model got most wrong, in bounded memory."""

import base64
import heapq
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from beam_pipeline.sample.resampling import to_image
from beam_pipeline.training.devices.base import Devices

# A function that draws a mistake's image. It returns None for a model that takes features.
_Draw = Callable[[], Image.Image | None]


class _Mistake(NamedTuple):
    badness: float
    image_id: str
    text: str
    draw: _Draw


class Mistakes:
    """A collector that keeps only the worst `limit` mistakes, for the report of `evaluate`."""

    def __init__(self, limit: int, thumbnail_side: int) -> None:
        self._limit = limit
        self._thumbnail_side = thumbnail_side
        self._worst: list[_Mistake] = []

    def add(self, badness: float, image_id: str, text: str, draw: _Draw) -> None:
        """Keeps a mistake if it is among the worst so far.

        `draw` is called later, and only if the mistake is still among the worst at the end.
        """
        candidate = _Mistake(badness=badness, image_id=image_id, text=text, draw=draw)
        self._worst = heapq.nlargest(
            self._limit,
            [*self._worst, candidate],
            key=lambda mistake: (mistake.badness, mistake.image_id),
        )

    def gather(self, devices: Devices) -> list[dict[str, Any]]:
        """Returns the worst mistakes of all hosts, worst first. Every host must call it.

        Each mistake has its image's "id", its "text", and a thumbnail as a data URI in "picture".
        """
        local = [
            [mistake.badness, mistake.image_id, mistake.text, self._thumbnail_uri(mistake.draw())]
            for mistake in self._worst
        ]
        worst = sorted(devices.gather(local), reverse=True)[: self._limit]
        return [{"id": image_id, "text": text, "picture": uri} for _, image_id, text, uri in worst]

    def _thumbnail_uri(self, image: Image.Image | None) -> str:
        """Shrinks the image in place and returns it as a WebP data URI, or returns "" for None."""
        if image is None:
            return ""
        image.thumbnail((self._thumbnail_side, self._thumbnail_side))
        buffer = io.BytesIO()
        image.save(buffer, "WEBP", quality=85)
        return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def lazy_image(pixels: np.ndarray) -> Callable[[], Image.Image]:
    """Returns a function that makes a Pillow image of the pixels.

    It keeps a copy of the pixels, because a view would keep their whole batch in memory.
    """
    copied = pixels.copy()
    return lambda: to_image(copied)
