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
from beam_pipeline.sources.layout.columns import find_column, matching
from beam_pipeline.sources.layout.columns.cells import Declared, Values, first_of, texts

# The names of a single column that holds all four numbers of a box.
_WHOLE_BOX = "(objects?)?(b?box|bboxes|boxes|boundingbox(es)?)"
_NESTED_BOX = (r"\w+/(b?box|bboxes|boxes)",)
_SIZE_FORMATS = ("xywh", "cxcywh")
# So many boxes, or so many different boxes, rarely all look like two corners by chance.
_ENOUGH_BOXES = 20
_ENOUGH_DIFFERENT_BOXES = 8
# The masks in a data set that Shardwright wrote were already checked against --max_pixels.
_NO_PIXEL_LIMIT = 2**62


class ObjectReader:
    """A reader for the objects in rows that have one set of column names.

    Attributes:
        box: The columns of a box. There are four, one, or none if the rows have no boxes.
        possible_boxes: All columns that are named as if they held whole boxes. If there are
            several, `FirstRows.check_meanings` stops to ask.
        prefix: The start that the names of the objects' columns share, such as `objects/`.
        box_format: The meaning of a box's four numbers, as a value of --box_format.
    """

    def __init__(self, names: Collection[str], declared: Declared, options: SourceOptions) -> None:
        self._declared = declared
        self._options = options
        self.possible_boxes: list[str] = []
        self.box = self._find_box(names)
        self.prefix = _prefix_of(self.box)

        # `check_format` stops at once if the format is unknown, and looks at the numbers if it is
        # only assumed.
        self._is_format_unknown = False
        self._is_format_assumed = False
        if options.box_format:
            self.box_format: str = options.box_format
            return
        if declared.is_tfds and len(self.box) == 1:
            self.box_format = "yxyx"
            return
        named = box_columns.find_columns(self.box)
        if named:
            self.box = named.columns
            self.box_format = named.box_format
            self._is_format_assumed = box_columns.may_be_centre(self.box[0])
        else:
            # A record's single key is assumed to follow Hugging Face. Tables have no such custom.
            self.box_format = "xywh"
            self._is_format_assumed = True
            self._is_format_unknown = len(self.box) > 1 or declared.is_table

    def _find_box(self, names: Collection[str]) -> tuple[str, ...]:
        """Returns the columns of a box, and fills in `possible_boxes`."""
        options = self._options
        if options.box_columns:
            return tuple(find_column(name, names) for name in options.box_columns)
        if keys.BOX_XMIN in names:
            return keys.BOX_CORNERS
        named = box_columns.find_columns(names) if self._declared.is_table else None
        if named:
            x1, y1, x2, y2 = named.columns
            if options.box_format == "yxyx":
                return y1, x1, y2, x2
            return x1, y1, x2, y2
        self.possible_boxes = matching(names, _WHOLE_BOX)
        column = next(iter(self.possible_boxes), None) or first_of(_NESTED_BOX, names)
        return (column,) if column else ()

    def owns(self, key: str) -> bool:
        """Tells whether a column lies beside the boxes, and so has a value for each of them."""
        is_beside = key.startswith(self.prefix) and "/" not in key[len(self.prefix) :]
        return bool(self.box) and is_beside

    def are_fractions(self, rows: Iterable[Values]) -> bool | None:
        """Tells whether these rows' boxes are fractions of the image, or None if there are none."""
        numbers = [number for box in self._readable_boxes(rows) for number in box]
        if not any(numbers):
            return None
        return max(numbers) <= box_columns.LARGEST_FRACTION

    def _readable_boxes(self, rows: Iterable[Values]) -> list[Sequence[float]]:
        """Returns the four numbers of each box in the rows, and skips what cannot be parsed."""
        boxes = []
        for values in rows:
            # The error is reported later, with its location, when the row itself is read.
            with contextlib.suppress(ParseError):
                boxes += [box for box in self._numbers(values) if len(box) == 4]
        return boxes

    def check_format(self, location: str, rows: Iterable[Values]) -> None:
        """Stops if the boxes of these rows may not have the format that is assumed.

        `location` is the file or the row, for the message.
        """
        if not self._is_format_assumed:
            return
        columns = ", ".join(self.box)
        if self._is_format_unknown:
            raise box_columns.ask_format(
                f"{location}: the meaning of a box's numbers cannot be told from {columns}."
            )
        boxes = self._readable_boxes(rows)
        has_fractions = any(number % 1 for box in boxes for number in box)
        if has_fractions and all(map(self._is_relative, boxes)):
            formats: Sequence[str] = _SIZE_FORMATS
            if len(self.box) == 1:
                formats = box_columns.formats_that_fit(boxes)
            example = [round(number, 4) for number in boxes[0]]
            raise box_columns.ask_format(
                f"{location}: the boxes in {columns} are fractions, such as {example}, and "
                "nothing says what the numbers mean.",
                formats,
            )
        different = set(map(tuple, boxes))
        are_enough = len(boxes) >= _ENOUGH_BOXES or len(different) >= _ENOUGH_DIFFERENT_BOXES
        if not are_enough or len(self.box) != 1:
            return
        if all(x2 > x1 and y2 > y1 for x1, y1, x2, y2 in boxes):
            raise box_columns.ask_format(
                f"{location}: the boxes in {columns} look like two corners, though such a key "
                "usually has a corner and the size.",
                ("xyxy", "yxyx", "xywh"),
            )

    def _numbers(self, values: Values) -> list[Sequence[float]]:
        """Returns the numbers of each box, in the order of its columns."""
        lists = [values.get(key, []) for key in self.box]
        if len(lists) == 1:
            return [self._parse_box(box) for box in _whole_boxes(lists[0])]
        lengths = set(map(len, lists))
        if lengths == {0, 1}:
            # One box with some empty cells. Parsing it raises an error that names the first.
            return [self._parse_box([cell[0] if cell else None for cell in lists])]
        if len(lengths) > 1:
            raise ParseError(f"the lists in {', '.join(self.box)} differ in length")
        return [self._parse_box(box) for box in zip(*lists, strict=True)]

    def _parse_box(self, box: Sequence[Any]) -> list[float]:
        with_keys = zip(box, itertools.cycle(self.box))
        return [fields.number(value, key, self._declared.decimal_comma) for value, key in with_keys]

    def read(self, values: Values, classes: list[str] | None) -> Iterator[Box]:
        """Yields the objects of a row, and raises ParseError if its columns do not fit together.

        `classes` has the class of each box. If it is None, every box gets a default class.
        """
        boxes = [fields.corners(box, self.box_format) for box in self._numbers(values)]
        if not boxes:
            return
        count = len(boxes)
        if classes is None:
            classes = [self._default_class] * count
        if len(classes) != count:
            raise _class_count_error(count, len(classes))

        options = self._options
        prefix = self.prefix
        mask_key = keys.OBJECT_MASK if "masks" in options.include else ""
        keypoint_values = values if "keypoints" in options.include else {}
        areas = _per_box(values, count, keys.OBJECT_AREA)
        crowds = _per_box(values, count, f"{prefix}is_crowd", f"{prefix}iscrowd")
        difficults = _per_box(values, count, f"{prefix}difficult", f"{prefix}is_difficult")
        pngs = _per_box(values, count, mask_key)
        keypoints = _keypoints(keypoint_values, count)
        for label, box, area, crowd, difficult, png, points in zip(
            classes, boxes, areas, crowds, difficults, pngs, keypoints, strict=True
        ):
            # This runs for every box, and positional arguments are faster than keywords.
            yield Box(
                label,
                box,
                self._is_relative(box),
                fields.number(area, "an area") if area else None,
                fields.boolean(crowd, "is_crowd"),
                fields.boolean(difficult, "difficult"),
                _mask_from_png(png, options.max_pixels) if png else "",
                fields.keypoints(fields.numbers(points, "the keypoints")) if points else (),
            )

    @property
    def _default_class(self) -> str:
        """Returns the class for boxes that have none, such as `faces` for TFDS's `faces/bbox`."""
        parent = self.prefix.strip("/").rpartition("/")[2]
        return parent if parent and not self._declared.is_table else "object"

    def _is_relative(self, box: Sequence[float]) -> bool:
        """Tells whether a box is given in fractions of the image's size, rather than in pixels.

        --box_units decides first, and then what is known of the file. The box's own numbers come
        last.
        """
        if self._options.box_units:
            return self._options.box_units == "fractions"
        if self.box == keys.BOX_CORNERS or self._declared.is_tfds:
            return True
        if self._declared.has_fractions is None:
            return max(box) <= box_columns.LARGEST_FRACTION
        return self._declared.has_fractions


def _class_count_error(box_count: int, class_count: int) -> ParseError:
    """Returns the error for a row that does not have exactly one class for each box."""
    if class_count == 0 and box_count == 1:
        return ParseError("the box has no class", "Fill in its class, or remove the box.")
    if class_count == 0:
        return ParseError(
            f"the {box_count} boxes have no class", "Fill in their classes, or remove the boxes."
        )
    return ParseError(
        f"the number of boxes ({box_count}) differs from the number of classes ({class_count})",
        "Give each box exactly one class.",
    )


def _per_box(values: Values, box_count: int, *names: str) -> list[Any]:
    """Returns the values of the first of these columns that is filled, or None for each box."""
    for name in names:
        if name in values and any(value != b"" for value in values[name]):
            count = len(values[name])
            if count != box_count:
                raise ParseError(f"it has {box_count} boxes, but {count} values of {name}")
            return values[name]
    return [None] * box_count


def _prefix_of(box: tuple[str, ...]) -> str:
    """Returns `objects/` for `objects/bbox`, for `objects/xmin` and for `objects/bbox/xmin`."""
    if not box:
        return ""
    parent, slash, _ = box[0].rpartition("/")
    if len(box) > 1 and re.search("(^|/)b?box$", parent):
        parent, slash, _ = parent.rpartition("/")
    return parent + slash


def _whole_boxes(cells: list[Any]) -> list[list[Any]]:
    """Returns the boxes in one column, which holds lists as text, real lists, or just numbers."""
    if len(cells) == 1 and isinstance(cells[0], str | bytes):
        text = "".join(texts(cells, "a box"))
        boxes = (re.findall(r"[^\s,;\[(]+", part) for part in re.split(r"[\])]", text))
        return list(filter(None, boxes))
    if cells and isinstance(cells[0], list):
        return [fields.as_list(cell, "a box") for cell in cells]
    if len(cells) % 4:
        # The caller reports this as one box with the wrong count of numbers.
        return [cells]
    return [cells[start : start + 4] for start in range(0, len(cells), 4)]


def _keypoints(values: Values, box_count: int) -> list[list[Any]]:
    """Returns a list of x, y, visibility, x, y, ... for each box."""
    lists = [values.get(key, ()) for key in keys.KEYPOINTS]
    if len(set(map(len, lists))) > 1 or len(lists[0]) % box_count:
        raise ParseError(f"the lists of its keypoints do not fit its {box_count} boxes")
    interleaved = list(itertools.chain.from_iterable(zip(*lists, strict=True)))
    step = len(interleaved) // box_count
    return [interleaved[index * step : (index + 1) * step] for index in range(box_count)]


def _mask_from_png(png: Any, max_pixels: int) -> str:
    """Returns a PNG's nonzero pixels as a run-length mask, or an empty string if it has none."""
    try:
        image = Image.open(io.BytesIO(png), formats=["PNG"])
        if image.width * image.height > max_pixels:
            raise ParseError("a mask has more pixels than --max_pixels", "Raise --max_pixels.")
        # Runs go down the columns, as in COCO.
        inside = np.asarray(image.convert("L")).T.ravel() != 0
    except (OSError, SyntaxError, ValueError, TypeError, Image.DecompressionBombError):
        raise ParseError("a mask is not a readable PNG") from None
    if not inside.any():
        return ""
    changes = np.diff(inside, prepend=False).nonzero()[0]
    runs = np.diff(changes, prepend=0, append=inside.size)
    return masks.from_runs(Size(*image.size), runs.tolist())


def stored_objects(values: Values, include: Collection[str]) -> tuple[Box, ...]:
    """Returns the objects of a record that Shardwright wrote, in fractions of the stored image.

    Class names are kept exactly as they are. Masks and keypoints are read only if in `include`.
    """
    names = values.get(keys.OBJECT_TEXT, ())
    if not names:
        return ()
    count = len(names)
    mask_key = keys.OBJECT_MASK if "masks" in include else ""
    keypoint_values = values if "keypoints" in include else {}
    boxes = zip(*(values[key] for key in keys.BOX_CORNERS), strict=True)
    areas = values[keys.OBJECT_AREA]
    crowds = values[keys.OBJECT_IS_CROWD]
    difficults = values[keys.OBJECT_DIFFICULT]
    pngs = values.get(mask_key, [b""] * count)
    keypoints = _keypoints(keypoint_values, count)
    objects = zip(names, boxes, areas, crowds, difficults, pngs, keypoints, strict=True)
    is_relative = True
    # This runs for every box, and positional arguments are faster than keywords.
    return tuple(
        Box(
            name.decode(),
            box,
            is_relative,
            area,
            bool(crowd),
            bool(difficult),
            _mask_from_png(png, _NO_PIXEL_LIMIT) if png else "",
            tuple(map(float, points)),
        )
        for name, box, area, crowd, difficult, png, points in objects
    )
