"""Which keys of a record hold its picture, its id, its labels, its boxes and its captions."""

import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import keys
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Box, masks
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.sources import roles
from beam_pipeline.sources.findings import SourceMetadata
from beam_pipeline.sources.parsing import fields
from beam_pipeline.sources.parsing.fields import Fault
from beam_pipeline.sources.rows import AnnotationRow

# Each key has a list, as in a `tf.train.Example`.
Values = dict[str, list[Any]]

# Of several that fit, the first counts.
_IDS = (
    r"(image/)?file_?name|image_name",
    "id|image_id|img_id|__key__|key",
    r"(image|img)/path|(image_)?path",
    "image/(source_)?id",
)
_LABELS = (
    "image/class/synset",
    keys.LABEL_TEXT,
    keys.LABEL,
    "labels?|class|cls|target|category|fine_label",
    "(class|label|category)_(name|id|idx|index)",
)
_OBJECT_LABELS = (
    "class/text",
    "class/label",
    "labels?|categor(y|ies)|class(es)?",
    "category_id|name|type",
)
_CAPTIONS = ("image/caption|captions?|captions/text|sentences/raw", "text|txt|prompt")
_BOXES = ("(objects?/)?(b?box|bboxes|boxes)", r"\w+/(b?box|bboxes|boxes)")
_CORNERS = keys.BOX_XMIN, keys.BOX_YMIN, keys.BOX_XMAX, keys.BOX_YMAX
_POINTS = keys.KEYPOINT_X, keys.KEYPOINT_Y, keys.KEYPOINT_VISIBILITY
_COLUMN_FLAGS = ("label_column", "caption_column", "box_columns", "keep_columns")
_BOOKKEEPING = re.compile(
    r"(.*[/_])?(width|height|channels|depth|format|colorspace|shape|sha256|md5|path|url|id|key)"
    "|status|error_message|exif|image/source/.*|__index_level_0__"
)


class UnreadPicture(NamedTuple):
    """Stands for a picture that was passed over."""

    size: int


@dataclass
class Declared:
    """What a file, or those beside it, say of its keys."""

    # The name of each number. A key without any is still one of classes.
    classes: dict[str, dict[int, str]] = field(default_factory=dict)
    # From a list that names no key.
    listed: dict[int, str] = field(default_factory=dict)
    pictures: set[str] = field(default_factory=set)
    # Its boxes are fractions, with y first.
    is_tfds: bool = False


def flattened(row: dict[str, Any]) -> Values:
    """`objects/bbox` has an entry for each object, however the row nests them."""
    flat: Values = defaultdict(list)
    for name, value in row.items():
        _add(flat, name, value)
    return dict(flat)


def _add(flat: Values, key: str, value: Any) -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            _add(flat, key if name == "bytes" else f"{key}/{name}", inner)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for each in value:
            _add(flat, key, each)
    else:
        flat[key] += value if isinstance(value, list) else [] if value is None else [value]


def first_of(patterns: Sequence[str], names: Collection[str], prefix: str = "") -> str | None:
    found = (
        n for p in patterns for n in names if re.fullmatch(f"(?i){re.escape(prefix)}(?:{p})", n)
    )
    return next(found, None)


def texts(values: list[Any], what: str) -> list[str]:
    decoded = (v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for v in values)
    return [text for value in decoded if (text := fields.text(value, what))]


class Fields:
    """Reads records that have these keys."""

    def __init__(
        self, names: Collection[str], declared: Declared, options: SourceOptions, picture: str = ""
    ) -> None:
        self._declared, self._options = declared, options
        names = [name for name in names if name != picture and name not in declared.pictures]
        self.id = first_of((*_IDS[:2], re.escape(f"{picture}/path"), *_IDS[2:]), names)
        box = keys.BOX_XMIN if keys.BOX_XMIN in names else first_of(_BOXES, names)
        self.box = options.box_columns or (_CORNERS if box == keys.BOX_XMIN else (box,) * bool(box))
        # How the other keys of the objects start.
        self._of = (
            "".join(str(self.box[0]).removesuffix("/xmin").rpartition("/")[:2]) if self.box else ""
        )
        self.object_label = first_of(_OBJECT_LABELS, names, self._of) if self.box else None
        sole = [name for name in declared.classes if name in names and "/" not in name]
        label = first_of(_LABELS, names) or (sole[0] if len(sole) == 1 else None)
        self.labels = options.label_column or ((label,) if label else ())
        if (
            self.box
            and self.labels
            and self.labels[0].startswith(self._of)
            and "/" not in self.labels[0][len(self._of) :]
        ):
            self.object_label, self.labels = self.labels[0], ()
        caption = first_of(_CAPTIONS, names)
        self.captions = options.caption_column or ((caption,) if caption else ())
        self._split = None if options.split_column == "none" else options.split_column
        is_bare = not (self.box or self.labels or self.captions)
        told = (self.id, self._split, options.group_by, *options.keep_columns)
        # Keys that may annotate a record of which nothing was understood.
        self.unknown = [
            n for n in names if is_bare and n not in told and not _BOOKKEEPING.fullmatch(n)
        ]

    def check_flags(self, path: str, names: list[str]) -> None:
        options = self._options
        given = {"split_column": (self._split,), "group_by": (options.group_by,)}
        given |= {flag: getattr(options, flag) for flag in _COLUMN_FLAGS}
        for flag, wanted in given.items():
            for name in (n for n in wanted if n and {n, keys.COLUMN_PREFIX + n}.isdisjoint(names)):
                is_kept_back = (
                    roles.read_name(path.rpartition("/")[2]).split == TEST or "/test/" in path
                )
                if not (options.is_merged or is_kept_back):
                    raise DataError(
                        f"{path} has no key {name}. Its keys are: {', '.join(names[:60])}.\n"
                        f"Give --{flag} one of those."
                    )

    def name(self, values: Values) -> str:
        return "".join(texts(values.get(self.id or "", [])[:1], "the id"))

    def annotations(self, values: Values) -> AnnotationRow:
        """Raises Fault."""
        options = self._options
        labels = self._labels(values) if "labels" in options.include else []
        captions = [c for key in self.captions for c in texts(values.get(key, []), key)]
        cells = {
            name: ",".join(
                texts(values.get(name) or values.get(keys.COLUMN_PREFIX + name, []), name)
            )
            for name in (*options.keep_columns, options.group_by, self._split)
            if name
        }
        return AnnotationRow(
            "",
            split=fields.split(cells[self._split], self._split) if self._split else None,
            labels=tuple(dict.fromkeys(labels)),
            objects=tuple(self.objects(values)) if options.wants_objects else (),
            captions=tuple(captions) if "captions" in options.include else (),
            group=cells.get(options.group_by or "") or None,
            columns=tuple(sorted((n, cells[n]) for n in options.keep_columns if cells[n])),
        )

    def numbered_classes(self, values: Values) -> Iterator[tuple[str, int]]:
        """Where a record has both the names and the numbers."""
        for names, numbers in (
            (self.labels[:1], keys.LABEL),
            ((self.object_label,), keys.OBJECT_LABEL),
        ):
            if names and names[0] != numbers and numbers in values:
                pairs = zip(values.get(names[0] or "", ()), values[numbers], strict=False)
                yield from (
                    (self._class(n, ""), at) for n, at in pairs if n and isinstance(at, int)
                )

    def _labels(self, values: Values) -> list[str]:
        if self.labels[1:]:
            return [
                key for key in self.labels if any(fields.truth(v, key) for v in values.get(key, ()))
            ]
        key = self.labels[0] if self.labels else ""
        if key == keys.LABEL_TEXT and not any(values[key]):
            key = keys.LABEL
        # The answers of a test split are often kept back in this way.
        return [
            self._class(value, key) for value in values.get(key, ()) if value not in (-1, "", b"")
        ]

    def declared_classes(self) -> SourceMetadata:
        wanted = [self.object_label] * self._options.wants_objects
        wanted += self.labels[:1] if "labels" in self._options.include else ()
        spelt = (keys.OBJECT_LABEL if key == keys.OBJECT_TEXT else key for key in wanted if key)
        pairs = [(self._class(n, key), n) for key in spelt for n in self._names(key)]
        ids = {(name, str(number)) for name, number in pairs}
        return SourceMetadata(declared_classes=dict(reversed(pairs)), category_ids=ids)

    def _names(self, key: str) -> dict[int, str]:
        own, listed = self._declared.classes.get(key, {}), self._declared.listed
        if key == keys.OBJECT_LABEL:
            listed = {number + 1: name for number, name in listed.items()}
        return listed if listed and all(map(str.isdecimal, own.values())) else own

    def _class(self, value: Any, key: str) -> str:
        if type(value) is int:
            value = fields.class_by_number(value, self._names(key))
        return fields.class_name("".join(texts([value], "a class")), "a class")

    def objects(self, values: Values) -> Iterator[Box]:
        options, boxes = self._options, self._boxes(values)

        def each(*names: str, step: int = 1) -> list[Any]:
            key = next((key for key in names if any(v != b"" for v in values.get(key, ()))), None)
            if key and len(values[key]) != step * len(boxes):
                raise Fault(f"it has {len(boxes)} boxes, and {len(values[key])} values of {key}")
            return values[key] if key else [None] * len(boxes)

        if not boxes:
            return
        of, key = self._of, self.object_label or ""
        key = keys.OBJECT_LABEL if key == keys.OBJECT_TEXT and not any(values[key]) else key
        areas = each(keys.OBJECT_AREA)
        crowds, hard = (
            each(f"{of}is_crowd", f"{of}iscrowd"),
            each(f"{of}difficult", f"{of}is_difficult"),
        )
        pngs = each(keys.OBJECT_MASK if "masks" in options.include else "")
        has_points = "keypoints" in options.include and values.get(_POINTS[0])
        count = len(values[_POINTS[0]]) // len(boxes) if has_points else 0
        points = (
            list(zip(*(each(name, step=count) for name in _POINTS), strict=False)) if count else []
        )
        for n, (label, box) in enumerate(zip(each(key), boxes, strict=True)):
            units = options.box_units or ("fractions" if self._is_relative(box) else "pixels")
            own = [value or 0 for point in points[n * count : (n + 1) * count] for value in point]
            yield Box(
                of.strip("/").rpartition("/")[2] or "object"
                if label is None
                else self._class(label, key),
                box,
                units == "fractions",
                fields.number(areas[n], "an area") if areas[n] else None,
                fields.truth(crowds[n], "is_crowd"),
                fields.truth(hard[n], "difficult"),
                _mask(pngs[n], options.max_pixels) if pngs[n] else "",
                fields.keypoints(fields.numbers(own, "the keypoints")),
            )

    def numbers_of_boxes(self, values: Values) -> list[Sequence[float]]:
        lists = [values.get(str(key), []) for key in self.box]
        if len(set(map(len, lists))) > 1:
            raise Fault(f"the lists of {', '.join(map(str, self.box))} differ in length")
        flat = [v for row in zip(*lists, strict=True) for each in row for v in _listed(each)]
        numbers = fields.numbers(flat, "a box")
        return [numbers[start : start + 4] for start in range(0, len(numbers), 4)]

    def _boxes(self, values: Values) -> list[tuple[float, ...]]:
        return [fields.corners(box, self.box_format) for box in self.numbers_of_boxes(values)]

    @property
    def box_format(self) -> str:
        usual = "xyxy" if self.box[1:] else "yxyx" if self._declared.is_tfds else "xywh"
        return self._options.box_format or usual

    def _is_relative(self, box: Sequence[float]) -> bool:
        return self.box == _CORNERS or self._declared.is_tfds or max(box) <= 1.5


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
    names, count = values.get(keys.OBJECT_TEXT, ()), len(values.get(keys.OBJECT_TEXT, ()))
    pngs = values.get(keys.OBJECT_MASK if "masks" in include else "", [b""] * count)
    triples = zip(*(values.get(key, ()) for key in _POINTS), strict=True)
    points = [float(value) for each in triples for value in each] * ("keypoints" in include)
    step = len(points) // (count or 1)
    return tuple(
        Box(
            name.decode(),
            tuple(values[key][n] for key in _CORNERS),
            True,
            values[keys.OBJECT_AREA][n],
            bool(values[keys.OBJECT_IS_CROWD][n]),
            bool(values[keys.OBJECT_DIFFICULT][n]),
            _mask(pngs[n], 2**62) if pngs[n] else "",
            tuple(points[n * step : (n + 1) * step]),
        )
        for n, name in enumerate(names)
    )
