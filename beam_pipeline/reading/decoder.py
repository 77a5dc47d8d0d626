"""Decodes some records of one data set into rows, with the geometry of all of them at once."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_pipeline.dataset import containers, example
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.reading import augment, fields, pixels, placement
from beam_pipeline.reading.arrays import Arrays, Example
from beam_pipeline.reading.augment import Turns
from beam_pipeline.reading.fields import FILLERS, PIXEL_FIELDS, FieldMaker
from beam_pipeline.reading.pixels import RowGeometry
from beam_pipeline.reading.placement import RESIZED_CROP_DRAWS, Placement
from beam_pipeline.reading.recipe import BRIGHTNESS_DRAW, CROP_DRAWS, DRAWS, TURN_DRAWS, Recipe

_XP = Arrays()


def draws_needed(recipe: Recipe) -> int:
    """Returns how many random numbers `SetDecoder.write` needs for each row."""
    if recipe.augmentations.resized_crop:
        return DRAWS + RESIZED_CROP_DRAWS
    return DRAWS


class SetDecoder:
    """The numpy steps for one data set: parsing, decoding, cropping, turning and brightening."""

    def __init__(self, recipe: Recipe, shard_paths: list[str]) -> None:
        self.recipe = recipe
        self._shard_paths = shard_paths
        self._make_fields = FieldMaker(_XP, recipe.stats, recipe.vocabulary, recipe.parsed_names)

    def parse(self, record: bytes | memoryview, origin: Sequence[int]) -> Example:
        """Checks a serialized record, and returns its fields with the pixels still encoded.

        `origin` is the index of its shard and its offset there, for the error if it is damaged.
        """
        try:
            payload = containers.named(self.recipe.stats.container).framing.payload(record)
        except FramingError as error:
            shard_index, offset = origin
            cause = f"the record at byte {offset:,} {error}"
            raise containers.damaged_shard(self._shard_paths[shard_index], cause) from None
        maker = self._make_fields
        values: dict[str, Any] = example.parse_keys(payload, maker.keys, maker.stored_keys)
        for key, items in values.items():
            if key in fields.TEXT_KEYS:
                items = [item.decode(errors="replace") for item in items]
            if key in fields.SINGLE_KEYS:
                values[key] = items[0]
            else:
                values[key] = np.array(items, fields.key_dtype(key) or object)
        return maker(values)

    def write(
        self,
        examples: list[Example],
        draws: np.ndarray,
        out: Mapping[str, np.ndarray],
        rows: list[int],
    ) -> None:
        """Writes parsed examples into these rows of `out`, which has every parsed field."""
        recipe = self.recipe
        stacked = {
            name: np.array([parsed[name] for parsed in examples], out[name].dtype)
            for name in recipe.parsed_names
            if name not in PIXEL_FIELDS
        }
        if "image" in recipe.parsed_names:
            sides = list(out["image"].shape[1:3])
            stored = [pixels.stored_sides(parsed["image"], recipe) for parsed in examples]
            placed = self._place(np.array(stored, np.int32), draws)
            if not recipe.keeps_whole_image:
                stacked |= placement.moved_annotations(_XP, stacked, placed, sides)
            is_square = sides[0] == sides[1]
            turns = augment.choose_turns(recipe.augmentations, is_square, draws[:, TURN_DRAWS])
            stacked |= augment.turned_annotations(_XP, stacked, turns, recipe.keypoint_mirrors)
            self._write_pixels(examples, _geometries(placed, turns), draws, out, rows)
        for name, values in stacked.items():
            out[name][rows] = values

    def _place(self, stored: np.ndarray, draws: np.ndarray) -> Placement:
        recipe = self.recipe
        resized_crop = recipe.augmentations.resized_crop
        if resized_crop:
            own_draws = draws[:, DRAWS:]
            return placement.place_resized_crop(resized_crop, recipe.sides, stored, own_draws)
        if not recipe.keeps_whole_image:
            return placement.place(_XP, recipe, stored, draws[:, CROP_DRAWS])
        zeros = np.zeros_like(stored)
        return Placement(
            stored, corner=zeros, window=stored, scaled=stored, margin=zeros, scale=1, shift=0
        )

    def _write_pixels(
        self,
        examples: list[Example],
        geometries: list[RowGeometry],
        draws: np.ndarray,
        out: Mapping[str, np.ndarray],
        rows: list[int],
    ) -> None:
        recipe = self.recipe
        changes = [0] * len(rows)
        if recipe.augmentations.brightness:
            changes = augment.brightness_change(_XP, draws[:, BRIGHTNESS_DRAW]).astype(int).tolist()
        for parsed, geometry, change, row in zip(examples, geometries, changes, rows, strict=True):
            image = out["image"][row]
            pixels.write_image(parsed["image"], recipe, geometry, image)
            if change:
                pixels.brighten(image, change)
            if "masks" in parsed:
                pixels.write_masks(parsed["masks"], geometry, 0, out["masks"][row])
            if "class_mask" in parsed:
                # An image without a class mask gets one in which no pixel has a class.
                plane = out["class_mask"][row : row + 1]
                pixels.write_masks(parsed["class_mask"], geometry, FILLERS["class_mask"], plane)


def _geometries(placed: Placement, turns: Turns) -> list[RowGeometry]:
    """Returns each row's geometry as Python values, which are far cheaper to use one by one."""
    columns = []
    for pairs in (placed.stored, placed.corner, placed.window, placed.scaled, placed.margin):
        is_for_all_rows = pairs.ndim == 1
        columns.append(itertools.repeat(pairs.tolist()) if is_for_all_rows else pairs.tolist())
    for is_taken in turns:
        columns.append(itertools.repeat(False) if is_taken is None else is_taken.tolist())
    return list(map(RowGeometry, *columns))
