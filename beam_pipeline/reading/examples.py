"""From a record to an example: parse, decode, augment. It is the same in every reader."""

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
from beam_pipeline.reading.fields import PLACED, FieldMaker
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.reading.stored import StoredSet, fixed_size

# The random numbers of one example: three for the crop, and four for the rest.
DRAWS = 7

_Parse = Callable[[Array, Sequence[str]], Mapping[str, Array]]


@dataclass(frozen=True)
class Prepare:
    """Two steps, from a record and its `DRAWS` to an example."""

    parse: Callable[[Array], Example]
    finish: Callable[[Example, Array], Example]

    def __call__(self, record: Array, draws: Array) -> Example:
        return self.finish(self.parse(record), draws)


def default_fit(stats: Stats) -> str:
    """How to reach another shape: as the converter did, and never by cutting off an object."""
    if (converted := stats.options.get("fit")) in ("pad", "stretch"):
        return converted
    return "pad" if PLACED & set(fields.available(stats)) else "crop"


@dataclass(frozen=True)
class Preparation:
    source: RecordSource
    names: tuple[str, ...]
    channels: int | None
    fit: str | None
    augment: Any = ()

    def __post_init__(self) -> None:
        known, augment = typing.get_args(Augmentation), split_list(self.augment)
        if not set(augment) <= set(known):
            raise UsageError(f"augment takes any of {', '.join(known)}; not {augment}.")
        if self.channels not in (None, 1, 3, 4):
            raise UsageError(f"channels must be 1, 3 or 4, not {self.channels}.")
        if self.fit not in (None, "crop", "pad", "stretch"):
            raise UsageError(f"fit must be crop, pad or stretch, not {self.fit}.")
        if augment and not self._decodes:
            raise UsageError("Only images can be augmented, and none are being read.")

    @property
    def _decodes(self) -> bool:
        has_pictures = not self.source.sets[0].stats.feature_map
        return "image" in self.names or bool(has_pictures and PLACED & set(self.names))

    def check_one_shape(self) -> None:
        if self._decodes and not self.source.size:
            raise UsageError(
                f"The images in {self.source.name} differ in size, and a batch has one shape.\n"
                "Pass image_size, as in image_size=224."
            )

    def for_each_set(self, parse: _Parse, decoder: type[ImageDecoder]) -> list[Prepare]:
        return [self._for_set(each, parse, decoder) for each in self.source.sets]

    def _for_set(self, stored: StoredSet, parse: _Parse, decoder: type[ImageDecoder]) -> Prepare:
        source, stats, names, augment = (
            self.source,
            stored.stats,
            self.names,
            split_list(self.augment),
        )
        # A label is dropped with its box when a crop loses that.
        needed = ["image", *(["boxes"] if "box_labels" in names else [])] if self._decodes else []
        make = FieldMaker(decoder.xp, stats, source.vocabulary, [*dict.fromkeys([*names, *needed])])
        decode = decoder(
            stats,
            fixed_size(stats, stored.size),
            source.size,
            self.channels or source.sets[0].stats.channels,
            self.fit or default_fit(stats),
            "crop" in augment,
            source.vocabulary.max_objects,
        )
        mirrors = "keypoints" in names and any(name.startswith("flip") for name in augment)
        twins = mirrored_keypoints(stats) if mirrors else list(range(len(stats.keypoint_names)))
        change = Augmenter(decoder.xp, augment, twins) if set(augment) - {"crop"} else None

        def finish(example: Example, draws: Array) -> Example:
            if needed:
                example = decode(example, draws[:3])
            if change:
                example = change(example, draws[3:])
            return {name: example[name] for name in names}

        return Prepare(lambda record: make(parse(record, make.keys)), finish)
