"""Turns a serialized record into an example by parsing, decoding and augmenting it.

The numpy reader and the TensorFlow reader both run these steps.
"""

import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beam_pipeline.config.training import Augmentation
from beam_pipeline.config.values import split_list
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import UsageError
from beam_pipeline.reading import fields
from beam_pipeline.reading.arrays import Array, Example
from beam_pipeline.reading.augment import Augmenter, mirrored_keypoints
from beam_pipeline.reading.decoder import ImageDecoder
from beam_pipeline.reading.fields import SPATIAL_FIELDS, FieldMaker
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.reading.stored import StoredSet, fixed_size

# How many random numbers ("draws") each example gets. The first ones are for the random crop, and
# the other four are for the `Augmenter`.
DRAWS = 7
_CROP_DRAWS = 3

# A function that takes a serialized record and some record keys, and returns those keys' values.
_Parse = Callable[[Array, Sequence[str]], Mapping[str, Array]]


@dataclass(frozen=True)
class Prepare:
    """A function from a serialized record and its random numbers to an example, in two steps."""

    # Parses a record into fields, and leaves the image and the masks encoded.
    parse: Callable[[Array], Example]
    # Decodes and augments a parsed example, given its `DRAWS` random numbers.
    finish: Callable[[Example, Array], Example]

    def __call__(self, record: Array, draws: Array) -> Example:
        """Returns the decoded and augmented example of one serialized record."""
        return self.finish(self.parse(record), draws)


def default_fit(stats: Stats) -> str:
    """Returns how to resize a data set's images to another aspect ratio, if the user does not say.

    If the conversion padded or stretched, so does the reader. Otherwise it crops, unless that could
    cut off an annotated object, in which case it pads.
    """
    conversion_fit = stats.options.get("fit")
    if conversion_fit in ("pad", "stretch"):
        return conversion_fit
    if SPATIAL_FIELDS & set(fields.available(stats)):
        return "pad"
    return "crop"


@dataclass(frozen=True)
class Preparation:
    """The options that say how records become examples. Invalid options raise a `UsageError`."""

    source: RecordSource
    # The fields that each example has.
    names: tuple[str, ...]
    channels: int | None
    fit: str | None
    augment: Any = ()

    def __post_init__(self) -> None:
        known = typing.get_args(Augmentation)
        augment = split_list(self.augment)
        if not set(augment) <= set(known):
            raise UsageError(f"augment takes any of {', '.join(known)}; not {augment}.")
        if self.channels not in (None, 1, 3, 4):
            raise UsageError(f"channels must be 1, 3 or 4, not {self.channels}.")
        if self.fit not in (None, "crop", "pad", "stretch"):
            raise UsageError(f"fit must be crop, pad or stretch, not {self.fit}.")
        if augment and not self._decodes_images:
            raise UsageError("Only images can be augmented, and none are being read.")

    @property
    def _decodes_images(self) -> bool:
        """Returns whether images are decoded, either for themselves or to move annotations."""
        if "image" in self.names:
            return True
        has_images = not self.source.sets[0].stats.feature_map
        return has_images and bool(SPATIAL_FIELDS & set(self.names))

    def check_one_shape(self) -> None:
        """Raises a `UsageError` if the decoded images would differ in size."""
        if self._decodes_images and not self.source.size:
            raise UsageError(
                f"The images in {self.source.name} differ in size, so they cannot be batched.\n"
                "Pass image_size, as in image_size=224."
            )

    def for_each_set(self, parse: _Parse, decoder: type[ImageDecoder]) -> list[Prepare]:
        """Returns a list with one `Prepare` for each data set of the source, to make its examples.

        `parse` and `decoder` decide whether the work is done in numpy or in TensorFlow.
        """
        return [self._for_set(stored, parse, decoder) for stored in self.source.sets]

    def _for_set(self, stored: StoredSet, parse: _Parse, decoder: type[ImageDecoder]) -> Prepare:
        """Returns the two functions that turn one data set's records into examples.

        The first parses a record into fields. The second decodes and augments the image as
        requested, and keeps only the requested fields.
        """
        source = self.source
        stats = stored.stats
        names = self.names
        augment = split_list(self.augment)
        decodes_images = self._decodes_images
        make_fields = FieldMaker(decoder.xp, stats, source.vocabulary, self._fields_to_parse())
        decode = decoder(
            stats=stats,
            stored=fixed_size(stats, stored.size),
            size=source.size,
            channels=self.channels or source.sets[0].stats.channels,
            fit=self.fit or default_fit(stats),
            random_crop="crop" in augment,
            max_objects=source.vocabulary.max_objects,
        )
        if "keypoints" in names and any(name.startswith("flip") for name in augment):
            keypoint_mirrors = mirrored_keypoints(stats)
        else:
            keypoint_mirrors = list(range(len(stats.keypoint_names)))
        augmenter = None
        if set(augment) - {"crop"}:
            augmenter = Augmenter(decoder.xp, augment, keypoint_mirrors)

        def parse_fields(record: Array) -> Example:
            return make_fields(parse(record, make_fields.keys))

        def finish(example: Example, draws: Array) -> Example:
            if decodes_images:
                example = decode(example, draws[:_CROP_DRAWS])
            if augmenter:
                example = augmenter(example, draws[_CROP_DRAWS:])
            return {name: example[name] for name in names}

        return Prepare(parse_fields, finish)

    def _fields_to_parse(self) -> list[str]:
        """Returns the requested fields, and any others that decoding needs."""
        names = list(self.names)
        if self._decodes_images:
            names.append("image")
            if "box_labels" in names:
                # When a crop loses a box, the box's label is dropped too.
                names.append("boxes")
        return list(dict.fromkeys(names))
