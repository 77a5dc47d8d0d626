"""Gives a data set's images as MediaPipe would give them to a model: whole, and stretched."""

import functools

import numpy as np
from PIL import Image

from beam_pipeline import storage
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.training import held_out
from beam_pipeline.training.data.image_files import ImageFiles
from beam_pipeline.training.devices.base import Batch
from beam_pipeline.training.model_folder import ModelCard

# A record counts as whole if it lacks no more than this at an edge, which rounding can cost.
_SLACK_PIXELS = 1


class MissingFrameError(DataError):
    """A record holds only a part of its image, and its source file cannot stand in."""


class StretchedFrames:
    """Undoes the padding or the crop of a split's records."""

    def __init__(self, data: str, stats: Stats, split: str, card: ModelCard) -> None:
        self._data, self._stats, self._split = data, stats, split
        self._card = card.model_copy(update={"fit": "stretch"})

    def of(self, example: Batch) -> Batch:
        """Returns the example with its whole source image, stretched to the model's size."""
        if "scale" not in example:  # Kaggle's layout does not say where the source image lies.
            return example | {"image": self._from_source(example)}
        size = np.array(self._card.size)
        start = example["offset"]
        end = start + example["source_size"] * example["scale"]
        if (start < -_SLACK_PIXELS).any() or (end > size + _SLACK_PIXELS).any():
            pixels = self._from_source(example)
        else:
            box = tuple(np.concatenate([start.clip(0, size), end.clip(0, size)]).tolist())
            image = Image.fromarray(example["image"])
            pixels = np.asarray(image.resize(self._card.size, Image.Resampling.BILINEAR, box))
        scale = size / example["source_size"]
        return example | {"image": pixels, "scale": scale, "offset": np.zeros(2)}

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        """The address of each source file, by id. After a `--transform` they show other images."""
        if not self._stats.manifest or self._stats.options.get("transform"):
            return {}
        ids = held_out.manifest_column(self._data, self._stats, self._split, "id")
        sources = held_out.manifest_column(self._data, self._stats, self._split, "source")
        return dict(zip(ids, sources, strict=True))

    def _from_source(self, example: Batch) -> np.ndarray:
        name = bytes(example["id"]).decode(errors="backslashreplace")
        source = self._sources.get(name)
        try:
            if source and storage.stat(source):
                photos = ImageFiles(source, self._card, batch_size=1, host=0, hosts=1)
                batch = next(photos.as_numpy_iterator())
                if batch["valid"][0]:
                    return batch["image"][0]
        except StorageError as error:
            raise MissingFrameError(error.message.splitlines()[0]) from None
        raise MissingFrameError(f"Neither its record nor a loose file has all of {name}.")
