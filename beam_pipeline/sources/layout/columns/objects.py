"""Reads the boxes of a row, with their masks and keypoints."""

import contextlib
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import keys
from beam_pipeline.sample import Box, masks
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.layout.columns import boxes as box_columns
from beam_pipeline.sources.layout.columns import matching, spelled
from beam_pipeline.sources.layout.columns.cells import Declared, Values, first_of, texts

_WHOLE_BOX = "(objects?)?(b?box|bboxes|boxes|boundingbox(es)?)"
_NESTED_BOX = (r"\w+/(b?box|bboxes|boxes)",)
_SIZE_FORMATS = ("xywh", "cxcywh")
# So many boxes, or so many different ones, rarely all look like two corners by chance.
_ENOUGH_BOXES, _ENOUGH_DIFFERENT_BOXES = 20, 8


class ObjectReader:
    """Finds the columns of the boxes among these names, and reads the objects of a row."""

    def __init__(self, names: Collection[str], declared: Declared, options: SourceOptions) -> None:
        self._declared = declared
        self._options = options
        # More than one column of whole boxes is a reason to ask.
        self.possible_boxes: list[str] = []
        # The box has four columns, one, or none.
        self.box = self._find_box(names)
        # The objects' other columns start with this.
        self.prefix = _prefix_of(self.box)
        stated = options.box_format
        if not stated and declared.is_tfds and len(self.box) == 1:
            stated = "yxyx"
        named = None if stated else box_columns.find_columns(self.box)
        if named:
            self.box = named[0]
        self.box_format = stated or (named[1] if named else "xywh")
        # One key of a record is assumed to follow Hugging Face. Tables have no such convention.
        self._is_unknown = not (stated or named) and (len(self.box) > 1 or declared.is_table)
        self._is_assumed = not stated and (not named or box_columns.may_be_centre(self.box[0]))

    def _find_box(self, names: Collection[str]) -> tuple[str, ...]:
        options = self._options
        if options.box_columns:
            return tuple(spelled(name, names) for name in options.box_columns)
        if keys.BOX_XMIN in names:
            return keys.BOX_CORNERS
        named = box_columns.find_columns(names) if self._declared.is_table else None
        if named:
            x1, y1, x2, y2 = named[0]
            return (y1, x1, y2, x2) if options.box_format == "yxyx" else (x1, y1, x2, y2)
        self.possible_boxes = matching(names, _WHOLE_BOX)
        found = next(iter(self.possible_boxes), None) or first_of(_NESTED_BOX, names)
        return (found,) if found else ()

    def owns(self, key: str) -> bool:
        """Tells whether a column lies beside the boxes, and so has a value for each of them."""
        is_beside = key.startswith(self.prefix) and "/" not in key[len(self.prefix) :]
        return bool(self.box) and is_beside

    def are_fractions(self, rows: Iterable[Values]) -> bool | None:
        """Tells whether these rows' boxes are fractions of the image. None means no boxes."""
        numbers = [number for box in self._readable_boxes(rows) for number in box]
        if not any(numbers):
            return None
        return max(numbers) <= box_columns.LARGEST_FRACTION

    def _readable_boxes(self, rows: Iterable[Values]) -> list[Sequence[float]]:
        boxes = []
        for values in rows:
            # Reading the row reports this, with its place.
            with contextlib.suppress(ParseError):
                boxes += [box for box in self._numbers(values) if len(box) == 4]
        return boxes

    def check_format(self, path: str, rows: Iterable[Values]) -> None:
        """Stops if the boxes of these rows may not have the format that is assumed."""
        if not self._is_assumed:
            return
        start = f"{path}: the boxes in {', '.join(self.box)}"
        if self._is_unknown:
            raise box_columns.ask_format(
                f"{path}: the meaning of a box's numbers cannot be told from {', '.join(self.box)}."
            )
        boxes = self._readable_boxes(rows)
        has_fractions = any(number % 1 for box in boxes for number in box)
        if has_fractions and all(map(self._is_relative, boxes)):
            formats = box_columns.formats_that_fit(boxes) if len(self.box) == 1 else _SIZE_FORMATS
            raise box_columns.ask_format(
                f"{start} are fractions, such as {[round(number, 4) for number in boxes[0]]}, and "
                "nothing says what the numbers mean.",
                formats,
            )
        different = set(map(tuple, boxes))
        are_enough = len(boxes) >= _ENOUGH_BOXES or len(different) >= _ENOUGH_DIFFERENT_BOXES
        if are_enough and len(self.box) == 1 and all(c > a and d > b for a, b, c, d in boxes):
            raise box_columns.ask_format(
                f"{start} look like two corners, though such a key usually has a corner and "
                "the size.",
                ("xyxy", "yxyx", "xywh"),
            )

    def _numbers(self, values: Values) -> list[Sequence[float]]:
        """Returns the numbers of each box, in the order of its columns."""
        lists = [values.get(key, []) for key in self.box]
        if len(lists) == 1:
            return [self._parsed(box) for box in _whole_boxes(lists[0])]
        lengths = set(map(len, lists))
        if lengths == {0, 1}:
            return [self._parsed([each[0] if each else None for each in lists])]
        if len(lengths) > 1:
            raise ParseError(f"the lists in {', '.join(self.box)} differ in length")
        return [self._parsed(box) for box in zip(*lists, strict=True)]

    def _parsed(self, box: Sequence[Any]) -> list[float]:
        named = zip(box, itertools.cycle(self.box))
        return [fields.number(value, key, self._declared.decimal_comma) for value, key in named]

    def read(self, values: Values, classes: list[str] | None) -> Iterator[Box]:
        """Yields the objects of a row. `classes` is None if no column holds their classes."""
        boxes = [fields.corners(box, self.box_format) for box in self._numbers(values)]
        if not boxes:
            return
        if classes is None:
            classes = [self._default_class] * len(boxes)
        if len(classes) != len(boxes):
            raise ParseError(
                f"its boxes ({len(boxes)}) and classes ({len(classes)}) do not pair up"
            )

        def for_each_box(*names: str) -> list[Any]:
            for name in names:
                if name in values and any(value != b"" for value in values[name]):
                    if len(values[name]) != len(boxes):
                        count = len(values[name])
                        raise ParseError(f"it has {len(boxes)} boxes, and {count} values of {name}")
                    return values[name]
            return [None] * len(boxes)

        options, prefix = self._options, self.prefix
        columns = (
            for_each_box(keys.OBJECT_AREA),
            for_each_box(f"{prefix}is_crowd", f"{prefix}iscrowd"),
            for_each_box(f"{prefix}difficult", f"{prefix}is_difficult"),
            for_each_box(keys.OBJECT_MASK if "masks" in options.include else ""),
            _keypoints(values if "keypoints" in options.include else {}, len(boxes)),
        )
        for label, box, area, crowd, difficult, png, points in zip(
            classes, boxes, *columns, strict=True
        ):
            yield Box(
                label,
                box,
                self._is_relative(box),
                fields.number(area, "an area") if area else None,
                fields.truth(crowd, "is_crowd"),
                fields.truth(difficult, "difficult"),
                _mask(png, options.max_pixels) if png else "",
                fields.keypoints(fields.numbers(points, "the keypoints")) if points else (),
            )

    @property
    def _default_class(self) -> str:
        """The class of boxes that have none. That of TFDS's `faces/bbox` is `faces`."""
        parent = self.prefix.strip("/").rpartition("/")[2]
        return parent if parent and not self._declared.is_table else "object"

    def _is_relative(self, box: Sequence[float]) -> bool:
        if self._options.box_units:
            return self._options.box_units == "fractions"
        if self.box == keys.BOX_CORNERS or self._declared.is_tfds:
            return True
        if self._declared.has_fractions is None:
            return max(box) <= box_columns.LARGEST_FRACTION
        return self._declared.has_fractions


def _prefix_of(box: tuple[str, ...]) -> str:
    """Returns `objects/` for `objects/bbox`, for `objects/xmin` and for `objects/bbox/xmin`."""
    if not box:
        return ""
    parent, slash, _ = box[0].rpartition("/")
    if len(box) > 1 and re.search("(^|/)b?box$", parent):
        parent, slash, _ = parent.rpartition("/")
    return parent + slash


def _whole_boxes(cells: list[Any]) -> list[list[Any]]:
    """Returns the boxes in one column: the text of lists, lists, or a run of numbers."""
    if len(cells) == 1 and isinstance(cells[0], str | bytes):
        text = "".join(texts(cells, "a box"))
        found = (re.findall(r"[^\s,;\[(]+", each) for each in re.split(r"[\])]", text))
        return list(filter(None, found))
    if cells and isinstance(cells[0], list):
        return [fields.listed(each, "a box") for each in cells]
    if len(cells) % 4:
        return [cells]
    return [cells[start : start + 4] for start in range(0, len(cells), 4)]


def _keypoints(values: Values, objects: int) -> list[list[Any]]:
    """x, y, visibility, x, ... for each object."""
    lists = [values.get(key, ()) for key in keys.KEYPOINTS]
    if len(set(map(len, lists))) > 1 or len(lists[0]) % objects:
        raise ParseError(f"the lists of its keypoints do not fit its {objects} boxes")
    flat = list(itertools.chain.from_iterable(zip(*lists, strict=True)))
    step = len(flat) // objects
    return [flat[number * step : (number + 1) * step] for number in range(objects)]


def _mask(png: Any, max_pixels: int) -> str:
    try:
        image = Image.open(io.BytesIO(png), formats=["PNG"])
        if image.width * image.height > max_pixels:
            raise ParseError("a mask has more pixels than --max_pixels", "Raise that.")
        inside = np.asarray(image.convert("L")).T.ravel() != 0
    except (OSError, SyntaxError, ValueError, TypeError, Image.DecompressionBombError):
        raise ParseError("a mask is no readable PNG") from None
    runs = np.diff(np.diff(inside, prepend=False).nonzero()[0], prepend=0, append=inside.size)
    return masks.from_runs(Size(*image.size), runs.tolist()) if inside.any() else ""


def stored_objects(values: Values, include: Collection[str]) -> tuple[Box, ...]:
    """Of one of our own records, in fractions of its picture. Its names are kept to the letter."""
    if not (names := values.get(keys.OBJECT_TEXT, ())):
        return ()
    columns = (
        zip(*(values[key] for key in keys.BOX_CORNERS), strict=True),
        *(values[key] for key in (keys.OBJECT_AREA, keys.OBJECT_IS_CROWD, keys.OBJECT_DIFFICULT)),
        values.get(keys.OBJECT_MASK if "masks" in include else "", [b""] * len(names)),
        _keypoints(values if "keypoints" in include else {}, len(names)),
    )
    return tuple(
        Box(
            name.decode(),
            box,
            True,
            area,
            bool(crowd),
            bool(hard),
            _mask(png, 2**62) if png else "",
            tuple(map(float, points)),
        )
        for name, box, area, crowd, hard, png, points in zip(names, *columns, strict=True)
    )
