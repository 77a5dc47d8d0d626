"""The boxes of a record, with their masks and keypoints."""

import io
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import keys
from beam_pipeline.sample import Box, masks
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import Fault
from beam_pipeline.sources.layout.columns import boxes as box_columns
from beam_pipeline.sources.layout.record_fields import Declared, Values, first_of

_BOXES = ("(objects?/)?(b?box|bboxes|boxes)", r"\w+/(b?box|bboxes|boxes)")
_LABELS = (
    "class/text",
    "class/label",
    "labels?|categor(y|ies)|class(es)?",
    "category_id|name|type",
)
# So many boxes, or so many different ones, rarely all look like two corners by chance.
_ENOUGH_BOXES, _ENOUGH_DIFFERENT_BOXES = 20, 8


def find_box_keys(names: Collection[str]) -> tuple[tuple[str, ...], str] | None:
    """Returns four keys whose last parts name a box, as `objects/xmin` does, and their format."""
    by_last_part = {name.rpartition("/")[2]: name for name in names}
    found = box_columns.find_columns(by_last_part)
    if not found:
        return None
    return tuple(by_last_part[part] for part in found[0]), found[1]


class ObjectFields:
    """For records that have these keys."""

    def __init__(self, names: Collection[str], declared: Declared, options: SourceOptions) -> None:
        self._declared, self._options = declared, options
        usual = (
            keys.BOX_CORNERS if keys.BOX_XMIN in names else filter(None, [first_of(_BOXES, names)])
        )
        # Four keys, one, or none.
        self.box = options.box_columns or tuple(usual)
        # How the objects' other keys start.
        self._of = "".join("".join(self.box[:1]).removesuffix("/xmin").rpartition("/")[:2])
        self.label = first_of(_LABELS, names, self._of) if self.box else None
        known = options.box_format or ("yxyx" if declared.is_tfds and len(self.box) == 1 else None)
        if not known and (named := find_box_keys(self.box)):
            self.box, known = named
        self.box_format = known or "xywh"
        # Whether the format is Hugging Face's convention, or a name that may mean a centre.
        self._is_assumed = not known or (
            not options.box_format and box_columns.may_be_centre(self.box[0].rpartition("/")[2])
        )
        self._is_unknown = not known and len(self.box) > 1

    def check_format(self, path: str, records: Iterable[Values]) -> None:
        """Stops if the boxes of these records may not have the format that is assumed."""
        if not (self.box and self._is_assumed and self._options.wants_objects):
            return
        start = f"{path}: the boxes in {', '.join(self.box)}"
        if self._is_unknown:
            raise box_columns.ask_format(f"{start} have names that do not tell their format.")
        try:
            boxes = [box for values in records for box in self.numbers(values) if len(box) == 4]
        except Fault:
            # Reading the record reports this, with its number.
            return
        has_fractions = any(number % 1 for box in boxes for number in box)
        if has_fractions and all(map(self._is_relative, boxes)):
            raise box_columns.ask_format(
                f"{start} are fractions, such as {[round(number, 4) for number in boxes[0]]}, and "
                "nothing says what the numbers mean.",
                box_columns.formats_that_fit(boxes),
            )
        different = set(map(tuple, boxes))
        are_enough = len(boxes) >= _ENOUGH_BOXES or len(different) >= _ENOUGH_DIFFERENT_BOXES
        if are_enough and len(self.box) == 1 and all(c > a and d > b for a, b, c, d in boxes):
            raise box_columns.ask_format(
                f"{start} look like two corners, though such a key usually has a corner and "
                "the size.",
                ("xyxy", "yxyx", "xywh"),
            )

    def owns(self, key: str) -> bool:
        return bool(self.box) and key.startswith(self._of) and "/" not in key[len(self._of) :]

    def numbers(self, values: Values) -> list[Sequence[float]]:
        """The four of each box, as they stand."""
        lists = [values.get(key, []) for key in self.box]
        if len(set(map(len, lists))) > 1:
            raise Fault(f"the lists of {', '.join(self.box)} differ in length")
        cells = itertools.chain.from_iterable(zip(*lists, strict=True))
        flat = [v for cell in cells for v in (cell if isinstance(cell, list) else [cell])]
        numbers = fields.numbers(flat, "a box")
        return [numbers[start : start + 4] for start in range(0, len(numbers), 4)]

    def read(self, values: Values) -> Iterator[Box]:
        options, of, key = self._options, self._of, self.label or ""
        if not (boxes := [fields.corners(box, self.box_format) for box in self.numbers(values)]):
            return

        def each(*names: str) -> list[Any]:
            held = next((n for n in names if any(v != b"" for v in values.get(n, ()))), None)
            if held and len(values[held]) != len(boxes):
                raise Fault(f"it has {len(boxes)} boxes, and {len(values[held])} values of {held}")
            return values[held] if held else [None] * len(boxes)

        if key == keys.OBJECT_TEXT and not any(values[key]):
            key = keys.OBJECT_LABEL
        # TFDS's `faces/bbox` has no classes.
        nameless = of.strip("/").rpartition("/")[2] or "object"
        columns = (
            each(key),
            each(keys.OBJECT_AREA),
            each(f"{of}is_crowd", f"{of}iscrowd"),
            each(f"{of}difficult", f"{of}is_difficult"),
            each(keys.OBJECT_MASK if "masks" in options.include else ""),
            _keypoints(values if "keypoints" in options.include else {}, len(boxes)),
        )
        for box, label, area, crowd, difficult, png, points in zip(boxes, *columns, strict=True):
            yield Box(
                nameless if label is None else self._declared.class_of(label, key),
                box,
                self._is_relative(box),
                fields.number(area, "an area") if area else None,
                fields.truth(crowd, "is_crowd"),
                fields.truth(difficult, "difficult"),
                _mask(png, options.max_pixels) if png else "",
                fields.keypoints(fields.numbers(points, "the keypoints")),
            )

    def _is_relative(self, box: Sequence[float]) -> bool:
        if self._options.box_units:
            return self._options.box_units == "fractions"
        return (
            self.box == keys.BOX_CORNERS
            or self._declared.is_tfds
            or max(box) <= box_columns.LARGEST_FRACTION
        )


def _keypoints(values: Values, objects: int) -> list[list[Any]]:
    """x, y, visibility, x, ... for each object."""
    lists = [values.get(key, ()) for key in keys.KEYPOINTS]
    if len(set(map(len, lists))) > 1 or len(lists[0]) % objects:
        raise Fault(f"the lists of its keypoints do not fit its {objects} boxes")
    flat = list(itertools.chain.from_iterable(zip(*lists, strict=True)))
    step = len(flat) // objects
    return [flat[number * step : (number + 1) * step] for number in range(objects)]


def _mask(png: Any, max_pixels: int) -> str:
    try:
        image = Image.open(io.BytesIO(png), formats=["PNG"])
        if image.width * image.height > max_pixels:
            raise Fault("a mask has more pixels than --max_pixels", "Raise that.")
        inside = np.asarray(image.convert("L")).T.ravel() != 0
    except (OSError, SyntaxError, ValueError, TypeError, Image.DecompressionBombError):
        raise Fault("a mask is no readable PNG") from None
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
