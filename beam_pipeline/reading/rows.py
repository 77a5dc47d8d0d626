"""Turns serialized records into the rows of a batch, or into single items, with numpy."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from beam_pipeline.errors import UsageError
from beam_pipeline.reading import fields, objects, order, pixels
from beam_pipeline.reading.arrays import Arrays, Example
from beam_pipeline.reading.augmentations import Mixer, RowAugmenter
from beam_pipeline.reading.decoder import SetDecoder, draws_needed
from beam_pipeline.reading.examples import Preparation
from beam_pipeline.reading.feed import Chunk, Feed

# The shape of one row and the dtype, for each field of a batch. Text has the dtype object.
Layout = dict[str, tuple[tuple[int, ...], np.dtype]]
# A field of unpadded objects holds an array of its own for each row.
_UNPADDED: tuple[tuple[int, ...], np.dtype] = ((), np.dtype(object))

# Items are made in arrays of this many rows. It is even, so that no pair is parted.
_ROWS_AT_ONCE = 16


def takes_generator(transform: Callable[..., Any]) -> bool:
    """Returns whether a transform needs a second argument, which is then a random generator.

    An optional second parameter, or `*args`, does not count.
    """
    try:
        parameters = inspect.signature(transform, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return False
    required = [
        parameter
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and parameter.default is parameter.empty
    ]
    if required:
        return len(required) == 2
    # A decorator, or a PyTorch module, hands its arguments on.
    inner = getattr(transform, "__wrapped__", None) or getattr(transform, "forward", None)
    if inspect.ismethod(transform) and inspect.isfunction(inner):
        inner = inner.__get__(transform.__self__)
    return inner is not None and takes_generator(inner)


class RowMaker:
    """The work that turns a chunk of records into rows: decoding, augmenting and transforming.

    It holds no index and does no I/O. Threads can share it, and `cloudpickle` can send it to a
    process. A row depends only on its record, its key and its position, and on its partner's if
    rows are mixed.

    Attributes:
        has_transform: Whether a user's function is called for each row.
        unpadded: The fields that hold an array for each row, with only that image's objects.
        is_pure: False if that function takes no generator, and so may keep a state of its own.
    """

    def __init__(
        self, preparation: Preparation, transform: Callable[..., Any] | None = None
    ) -> None:
        self._names = preparation.names
        self.unpadded = preparation.unpadded
        self._column_layout: Layout = {
            name: (field.shape, field.dtype) for name, field in preparation.source.columns.items()
        }
        self._decoders = [
            SetDecoder(recipe, list(map(stored.path, stored.shards)))
            for recipe, stored in zip(preparation.recipes, preparation.source.sets, strict=True)
        ]
        # What decides the shapes is the same in every data set's recipe.
        self._recipe = preparation.recipes[0]
        chosen = preparation.augmentations
        vocabulary = preparation.source.vocabulary
        self._augment_row = RowAugmenter(chosen)
        self._mixer = None
        if chosen.mixes:
            self._mixer = Mixer(chosen, len(vocabulary.classes), vocabulary.multi_label)
        self._transform = transform
        self._passes_generator = transform is not None and takes_generator(transform)
        self.has_transform = transform is not None
        self.is_pure = transform is None or self._passes_generator
        # The result that `layout` got, by key and position, so that no row is transformed twice.
        self._made_early: dict[tuple[int, int], Mapping[str, Any]] = {}

    def check_feed(self, feed: Feed) -> None:
        """Raises a `UsageError` if rows are mixed, and their pairs would depend on the hosts."""
        if not self._mixer:
            return
        if not feed.training:
            raise UsageError(
                "mixup and cutmix are for training. An evaluation gives each record as it is.\n"
                "Leave them out, or pass training=True."
            )
        if feed.batch_size % 2:
            raise UsageError(
                f"mixup and cutmix pair the rows of a batch, and {feed.batch_size} rows on a host "
                "leave one over.\nChoose an even batch size for each host."
            )

    def layout(self, chunk: Chunk | None = None) -> Layout:
        """Returns the shape of one row and the dtype of each field.

        Only a transform needs the chunk, whose first row shows what the transform gives.
        """
        if not self.has_transform:
            return self._requested_layout(self._recipe.sides if self._recipe.size else [])
        assert chunk
        position = int(chunk.positions[0])
        item = next(self._plain_items(chunk.rows(0, 2)))
        result = self._transformed_row(item, chunk.key, position)
        self._made_early = {(chunk.key, position): result}
        layout = {}
        for name, value in result.items():
            if name in self.unpadded:
                layout[name] = _UNPADDED
                continue
            array = np.asarray(value)
            is_text = array.dtype.kind in "US"
            layout[name] = (array.shape, np.dtype(object) if is_text else array.dtype)
        return layout

    def fill(self, chunk: Chunk, out: dict[str, np.ndarray]) -> None:
        """Writes the chunk's rows into `out[name][: len(chunk)]`, for each name of the layout.

        The chunk must start at an even row of its batch, and the arrays must be C-contiguous.
        """
        if not self.has_transform:
            self._write(chunk, self._parse(chunk), out)
            return
        items = zip(self._plain_items(chunk), chunk.positions.tolist(), strict=True)
        for row, (item, position) in enumerate(items):
            result = self._made_early.pop((chunk.key, position), None)
            if result is None:
                result = self._transformed_row(item, chunk.key, position)
            _write_result(result, out, row, self.unpadded)

    def no_objects(self, name: str) -> np.ndarray:
        """Returns the value of an unpadded field for an image without objects."""
        sides = self._recipe.sides if self._recipe.size else [0, 0]
        shape, dtype = self._parsed_layout(sides)[name]
        return np.empty((0, *shape[1:]), dtype)

    def items(self, chunk: Chunk) -> list[Any]:
        """Returns each record as a dict of its own, or as what the transform makes of that.

        A transform's generator is seeded afresh for each item. An item has no epoch, so a seed
        from its number would augment it in the same way every time.
        """
        items = []
        for item in self._plain_items(chunk):
            for name, value in item.items():
                # A view would keep the other rows in memory too.
                if isinstance(value, np.ndarray) and len(chunk) > 1:
                    item[name] = value.copy()
            items.append(self._transformed(item, seed=None))
        return items

    def _parse(self, chunk: Chunk) -> list[Example]:
        """Parses all records before any is decoded, which keeps each step in the CPU's cache."""
        rows = zip(chunk.sets.tolist(), chunk.records, chunk.origins.tolist(), strict=True)
        return [self._decoders[index].parse(record, origin) for index, record, origin in rows]

    def _parsed_layout(self, sides: list[int]) -> Layout:
        """Returns the layout of every parsed field before mixing, for images of these sides."""
        recipe = self._recipe
        shapes = fields.row_shapes(recipe.stats, recipe.vocabulary, sides, recipe.channels)
        return {name: shapes[name] for name in recipe.parsed_names}

    def _write(self, chunk: Chunk, examples: list[Example], out: dict[str, np.ndarray]) -> None:
        """Writes the augmented and mixed rows into `out`, which has the requested fields."""
        count = len(chunk)
        for name, values in chunk.columns.items():
            out[name][:count] = values
        # A column may have a name, such as "area", that means something else to an augmentation.
        out = {name: out[name] for name in self._names}
        # Fields that only decoding needs, objects that are yet to lose their padding, and labels
        # that are yet to become shares, go elsewhere.
        work = {name: values[:count] for name, values in out.items() if name not in self.unpadded}
        if self._mixer:
            work.pop("label", None)
        if len(work) < len(self._recipe.parsed_names):
            sides = self._sides_of(chunk, examples)
            for name, (shape, dtype) in self._parsed_layout(sides).items():
                if name not in work:
                    work[name] = np.empty((count, *shape), dtype)

        draws = order.draws(chunk.key, chunk.positions, draws_needed(self._recipe))
        set_indices = chunk.sets.tolist()
        for set_index in set(set_indices):
            rows = [row for row in range(count) if set_indices[row] == set_index]
            self._decoders[set_index].write(
                [examples[row] for row in rows], draws[rows], work, rows
            )
        if self._augment_row:
            for row, position in enumerate(chunk.positions.tolist()):
                views = {name: values[row] for name, values in work.items()}
                self._augment_row(views, chunk.key, position)
        if self._mixer:
            if "label" in out:
                out["label"][:count] = self._mixer.shares(work["label"])
            self._mixer(out, chunk.key, chunk.positions)
        self._finish_objects(work, out)

    def _finish_objects(self, work: dict[str, np.ndarray], out: dict[str, np.ndarray]) -> None:
        """Formats the coordinates in `work`, and writes the unpadded fields into `out`."""
        box_format = self._recipe.box_format
        sides = work["image"].shape[1:3] if "image" in work else (1, 1)
        for name, values in objects.formatted(Arrays(), work, box_format, sides).items():
            work[name][...] = values
        if not self.unpadded:
            return
        for row, is_object in enumerate(objects.is_object(work["boxes"], box_format)):
            for name in self.unpadded:
                out[name][row] = work[name][row][is_object]

    def _sides_of(self, chunk: Chunk, examples: list[Example]) -> list[int]:
        """Returns the output's height and width, which without a size are the first image's."""
        if self._recipe.size:
            return self._recipe.sides
        if "image" not in examples[0]:
            return []
        recipe = self._decoders[chunk.sets[0]].recipe
        return list(pixels.stored_sides(examples[0]["image"], recipe))

    def _plain_items(self, chunk: Chunk) -> Iterator[Example]:
        """Yields each row as a dict, before any transform. Its arrays may be views."""
        has_one_shape = self._recipe.size or "image" not in self._recipe.parsed_names
        step = _ROWS_AT_ONCE if has_one_shape else 1
        for start in range(0, len(chunk), step):
            part = chunk.rows(start, start + step)
            examples = self._parse(part)
            layout = self._requested_layout(self._sides_of(part, examples))
            out = {
                name: np.empty((len(part), *shape), dtype)
                for name, (shape, dtype) in layout.items()
            }
            self._write(part, examples, out)
            text_lists = [
                name for name, (shape, dtype) in layout.items() if shape and dtype.hasobject
            ]
            for row in range(len(part)):
                item = {name: values[row] for name, values in out.items()}
                for name in text_lists:
                    # PyTorch can collate lists of strings, but not arrays of strings.
                    item[name] = item[name].tolist()
                yield item

    def _requested_layout(self, sides: list[int]) -> Layout:
        """Returns the layout of the requested fields after mixing, for images of these sides."""
        layout = self._parsed_layout(sides)
        if self._mixer:
            layout["label"] = ((self._mixer.class_count,), np.dtype(np.float32))
        layout |= dict.fromkeys(self.unpadded, _UNPADDED)
        return {name: layout[name] for name in self._names} | self._column_layout

    def _transformed(self, item: Example, seed: list[int] | None) -> Any:
        if self._transform is None:
            return item
        if self._passes_generator:
            return self._transform(item, np.random.default_rng(seed))
        return self._transform(item)

    def _transformed_row(self, item: Example, key: int, position: int) -> Mapping[str, Any]:
        result = self._transformed(item, [key, position])
        if not isinstance(result, dict):
            raise UsageError(f"For batches, the transform must give a dict, not {type(result)}.")
        return result


def _write_result(
    result: Mapping[str, Any], out: dict[str, np.ndarray], row: int, unpadded: tuple[str, ...]
) -> None:
    """Writes what a transform gave into a row, or raises a `UsageError` if that does not fit."""
    if result.keys() != out.keys():
        raise UsageError(
            f"The transform gave {list(out)} for one image and {list(result)} for another, so "
            "they cannot be batched.\nMake it give the same keys for every image."
        )
    for name, values in out.items():
        value = np.asarray(result[name])
        if name in unpadded:
            values[row] = value
            continue
        if value.shape != values.shape[1:]:
            fix = "Pass image_size, or make the transform give one shape."
            if unpadded:
                fix += f" Only {', '.join(unpadded)} may differ in length."
            raise UsageError(
                f"The values of {name!r} differ in shape, so they cannot be batched.\n{fix}"
            )
        if not _can_hold(values.dtype, value):
            raise UsageError(
                f"The transform gave {name!r} as {values.dtype} for one image and as {value.dtype} "
                "for another, so they cannot be batched.\nMake it give one type, as with "
                "np.float32(value)."
            )
        values[row, ...] = value


def _can_hold(dtype: np.dtype, value: np.ndarray) -> bool:
    """Returns whether a cast to `dtype` keeps the value, apart from a float's precision."""
    if np.can_cast(value.dtype, dtype) or dtype.kind == value.dtype.kind == "f":
        return True
    return value.dtype.kind in "iu" and np.array_equal(value.astype(dtype), value)
