"""Gives a data set's images as MediaPipe would give them to a model: whole, and stretched."""

import functools

import numpy as np
from PIL import Image

from beam_pipeline import storage
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.training import splits
from beam_pipeline.training.data.image_files import ImageFiles
from beam_pipeline.training.devices.base import Batch
from beam_pipeline.training.model_folder import ModelCard

# Rounding can cut this much off an edge, so a record that lacks no more still counts as whole.
_SLACK_PIXELS = 1


class MissingFrameError(DataError):
    """An error for a record that holds only part of its image, with no usable source file."""


class StretchedFrames:
    """A converter from a split's padded or cropped examples to whole, stretched images."""

    def __init__(self, data: str, stats: Stats, split: str, card: ModelCard) -> None:
        self._data = data
        self._stats = stats
        self._split = split
        self._card = card.model_copy(update={"fit": "stretch", "crop_fraction": 1.0})

    def stretch(self, example: Batch) -> Batch:
        """Returns the example with its whole source image, stretched to the model's size.

        Padding is cut off. A cropped image is read again from its source file, and
        `MissingFrameError` is raised if that fails.
        """
        if "scale" not in example:  # Kaggle's layout does not say where the source image lies.
            return example | {"image": self._read_source_file(example)}
        size = np.array(self._card.size)
        # The corners of the source image, in the pixels of the example's image.
        start = example["offset"]
        end = start + example["source_size"] * example["scale"]
        is_cropped = (start < -_SLACK_PIXELS).any() or (end > size + _SLACK_PIXELS).any()
        if is_cropped:
            pixels = self._read_source_file(example)
        else:
            box = tuple(np.concatenate([start.clip(0, size), end.clip(0, size)]).tolist())
            image = Image.fromarray(example["image"])
            pixels = np.asarray(image.resize(self._card.size, Image.Resampling.BILINEAR, box))
        scale = size / example["source_size"]
        return example | {"image": pixels, "scale": scale, "offset": np.zeros(2)}

    @functools.cached_property
    def _source_by_id(self) -> dict[str, str]:
        """Returns the address of each record's source file, by id.

        It is empty after a conversion with `--transform`, whose records differ from their source
        files.
        """
        if not self._stats.manifest or self._stats.options.get("transform"):
            return {}
        view = splits.open_view(self._data, [self._split], where=None)
        ids, sources = view.table(["id", "source"]).to_pydict().values()
        return dict(zip(ids, sources, strict=True))

    def _read_source_file(self, example: Batch) -> np.ndarray:
        """Returns an example's image, read from its source file at the model's size.

        Raises `MissingFrameError` if that file is unknown, gone or unreadable.
        """
        name = str(example["id"])
        source = self._source_by_id.get(name)
        try:
            if source and storage.stat(source):
                images = ImageFiles(source, self._card, batch_size=1, host=0, hosts=1)
                batch = next(iter(images))
                if batch["valid"][0]:
                    return batch["image"][0]
        except StorageError as error:
            raise MissingFrameError(error.message.splitlines()[0]) from None
        raise MissingFrameError(
            f"The record of {name} may not hold the whole image, and its source file cannot "
            "be used instead."
        )
