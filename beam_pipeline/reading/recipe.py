"""Describes how one data set's records become examples, for the numpy and TensorFlow readers."""

from dataclasses import dataclass

from beam_pipeline.config.augmentations import Augmentations
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.reading.fields import Vocabulary
from beam_pipeline.reading.objects import BoxFormat
from beam_pipeline.sample.geometry import Size

# The columns of an example's random numbers ("draws") that the five augmentations of both readers
# take, and their count. They must never move, or a resumed job would see other batches.
CROP_DRAWS = slice(0, 3)
TURN_DRAWS = slice(3, 6)
BRIGHTNESS_DRAW = 6
DRAWS = 7


@dataclass(frozen=True)
class Recipe:
    """A reader's options for one data set, with every default decided."""

    stats: Stats
    vocabulary: Vocabulary
    # The requested fields, followed by any others that decoding needs.
    parsed_names: tuple[str, ...]
    # The size of all stored images, or None if they differ.
    stored: Size | None
    # The output size. None leaves each image at its stored size.
    size: Size | None
    channels: int
    fit: str
    crop_fraction: float
    augmentations: Augmentations
    # The index that each keypoint has in a mirrored image.
    keypoint_mirrors: list[int]
    box_format: BoxFormat

    @property
    def sides(self) -> list[int]:
        """Returns the output size as [height, width]."""
        assert self.size
        return [self.size.height, self.size.width]

    @property
    def keeps_whole_image(self) -> bool:
        """Returns whether each image is used as it is stored, with no window and no resizing."""
        if self.augmentations.crop or self.augmentations.resized_crop or self.crop_fraction != 1:
            return False
        return self.size in (None, self.stored)
