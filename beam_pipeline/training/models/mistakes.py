"""The images that a model got most wrong, in bounded memory."""

import base64
import heapq
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from beam_pipeline.sample.resampling import to_image
from beam_pipeline.training.devices.base import Devices


class Mistakes:
    def __init__(self, most: int, side: int) -> None:
        self._most, self._side = most, side
        self._worst: list[tuple[float, str, str, Callable[[], Image.Image | None]]] = []

    def add(
        self, badness: float, name: str, text: str, picture: Callable[[], Image.Image | None]
    ) -> None:
        self._worst = heapq.nlargest(
            self._most, [*self._worst, (badness, name, text, picture)], key=lambda each: each[:2]
        )

    def of_all_hosts(self, devices: Devices) -> list[dict[str, Any]]:
        """The worst first."""
        own = [[*facts, self._uri(picture())] for *facts, picture in self._worst]
        worst = sorted(devices.gather(own), reverse=True)[: self._most]
        return [{"id": name, "text": text, "picture": uri} for _, name, text, uri in worst]

    def _uri(self, image: Image.Image | None) -> str:
        if image is None:
            return ""
        image.thumbnail((self._side, self._side))
        buffer = io.BytesIO()
        image.save(buffer, "WEBP", quality=85)
        return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def lazy_image(pixels: np.ndarray) -> Callable[[], Image.Image]:
    """It holds a copy, or the whole batch would stay in memory."""
    kept = pixels.copy()
    return lambda: to_image(kept)
