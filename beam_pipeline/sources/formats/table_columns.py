"""What each column of a table means: by a flag, by its name, or by its first values."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.parsing import delimited, fields

# Names as `plain` gives them. Those of an earlier pattern win.
_IMAGE = (
    "filename",
    "(image|img)?(file)?(path|name|uri|url)(?<!^name)|gcs(file)?(uri|path)|file|(image|img)file|fname",
    "images?|img|photo|picture",
    "(image|img|photo|file)id",
    "id|idcode|name",
)
_LABEL = (
    "(class|label|category)name",
    "labels?|class|classes|category|categories|target|tags?",
    "(class|label|category)(id|index)|breed|species|diagnosis",
)
_CAPTION = ("captions?[0-9]*", "text|sentences?|comment|description|prompt")
_SPLIT = ("split|mluse", "set|subset|partition|usage|dataset|isvalid")
_CENTRE = "c{0}|{0}c|{0}cent(er|re)|cent(er|re){0}"
_BOOKKEEPING = "(image|img)?(id|index|width|height)|k?fold|unnamed[0-9]+|commentnumber"
# The first that fits wins, so `w` and `h` leave `width` and `height` to the image.
_BOXES = (
    (
        "xyxy",
        "xmin|x1|x0|xtl|left",
        "ymin|y1|y0|ytl|top",
        "xmax|x2|xbr|right",
        "ymax|y2|ybr|bottom",
    ),
    ("xyxy", "x0", "y0", "x1", "y1"),
    ("cxcywh", _CENTRE.format("x"), _CENTRE.format("y"), "w", "h"),
    ("cxcywh", _CENTRE.format("x"), _CENTRE.format("y"), "w|width", "h|height"),
    ("xywh", "x|xmin|left", "y|ymin|top", "w", "h"),
    ("xywh", "x|xmin|left", "y|ymin|top", "w|width", "h|height"),
)
_COORDINATE = "[a-z]{0,6}[xy](min|max|[0-9]+)?|[xy][a-z]{0,6}[0-9]*|w|h|.*(left|top|right|bottom)"
_WHOLE_BOX = ("(objects)?(b?box|bboxes|boxes|boundingbox(es)?)",)
_BITS = {"0", "1", "-1", "true", "false", ""}
_LARGEST_FRACTION = 1.5


@dataclass(frozen=True)
class Columns:
    image: str
    label: str | None
    # One column of 0 and 1 for each class.
    hot: tuple[str, ...]
    label_separator: str
    captions: tuple[str, ...]
    split: str | None
    box: tuple[str, ...]
    box_format: str
    relative: bool
    size: tuple[str, ...]
    group: str | None
    # A row with 0 in it says that its class is absent.
    confidence: str | None
    # Those that look like a part of a box or a mask, and are not read.
    unread: tuple[str, ...]
    # The name in records, and the name in the table.
    kept: tuple[tuple[str, str], ...]


@functools.lru_cache(maxsize=2**16)
def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_image_column(options: SourceOptions, name: str) -> bool:
    if options.image_column:
        return plain(name) == plain(options.image_column)
    return re.fullmatch("|".join(_IMAGE), plain(name)) is not None


class Guess:
    """`model` holds the columns of the training table, if this is the test table beside it.

    A test table may lack the labels, and then none of its other columns is taken for them.
    """

    def __init__(
        self,
        path: str,
        head: list[dict[str, Any]],
        options: SourceOptions,
        model: Columns | None = None,
    ) -> None:
        self._path, self._head, self._options, self._model = path, head, options, model
        self._names = list(dict.fromkeys(name for row in head for name in row))
        # Those that have no meaning yet.
        self._free = list(self._names)

    def columns(self) -> Columns:
        options = self._options
        image = self.image()
        no_label = options.label_column == ("none",)
        named_label = () if no_label else self._flagged("label_column", options.label_column)
        split = self._split()
        box, box_format = self._box()
        captions = self._flagged("caption_column", options.caption_column)
        size = self._take("(image|img)?width")[:1] + self._take("(image|img)?height")[:1]
        group = self._flagged("group_by", (options.group_by,) if options.group_by else ())
        kept = [
            (n, found)
            for n in options.keep_columns
            for found in self._flagged("keep_columns", (n,))
        ]
        if not options.caption_column and not self._is_hot(self._rest()):
            captions = self._take(*_CAPTION)
        labels = named_label if options.label_column else self._labels(box, captions)
        label = labels[0] if len(labels) == 1 else None
        if label and not options.label_column and (shapes := self._holds_shapes(label)):
            raise self._error(
                f"{label} holds {shapes}, which are no class and are not read",
                "Export the annotations as JSON or COCO. For no labels, use --label_column none.",
            )
        return Columns(
            image=image,
            label=label,
            hot=() if label else labels,
            label_separator=self._label_separator(label) if label and not box else "",
            captions=captions,
            split=split,
            box=box,
            box_format=box_format,
            relative=bool(box) and self._is_relative(box),
            size=size if box and len(size) == 2 else (),
            group=group[0] if group else None,
            kept=tuple(kept),
            confidence=next(iter(_matching(self._free, "confidence")), None),
            unread=self._unread(labels) if options.wants_objects and not box else (),
        )

    def _holds_shapes(self, name: str) -> str | None:
        for cell in self._texts(name)[:20]:
            if re.match(r"\[?\s*\{", cell):
                return "JSON objects"
            if re.fullmatch(r"[0-9]+( [0-9]+){3,}", cell) and re.search(
                "pixel|rle|mask", plain(name)
            ):
                return "run lengths"
        return None

    def _unread(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        free = sorted(set(self._rest()) - set(labels))
        corners = [name for name in free if re.fullmatch(_COORDINATE, plain(name))]
        return (*corners * (len(corners) >= 4), *filter(self._holds_shapes, free))

    def _values(self, name: str) -> list[Any]:
        return [row[name] for row in self._head if row.get(name) not in (None, "")]

    def _texts(self, name: str) -> list[str]:
        return [str(value) for value in self._values(name)]

    def _use(self, names: list[str]) -> tuple[str, ...]:
        used = set(names)
        self._free = [name for name in self._free if name not in used]
        return tuple(names)

    def _take(self, *patterns: str) -> tuple[str, ...]:
        return self._use(_matching(self._free, *patterns))

    def _error(self, cause: str, fix: str) -> DataError:
        names = ", ".join(self._names[:30]) + ", ..." * (len(self._names) > 30)
        return DataError(f"{self._path}: {cause}. Its columns are: {names}.\n{fix}")

    def _flagged(self, flag: str, wanted: tuple[str, ...]) -> tuple[str, ...]:
        found = []
        for name in wanted:
            same = [n for n in self._names if n == name] or [
                n for n in self._names if plain(n) == plain(name)
            ]
            if not same and (flag == "image_column" or not self._model):
                raise self._error(f"it has no column {name!r}", f"Correct --{flag}.")
            found += same[:1]
        return self._use(found)

    def _only(self, names: tuple[str, ...], meaning: str, flag: str) -> tuple[str, ...]:
        if names[1:]:
            raise self._error(
                f"{' or '.join(names)} may be {meaning}", f"Choose one with --{flag}."
            )
        return names

    def image(self) -> str:
        if self._options.image_column:
            return self._flagged("image_column", (self._options.image_column,))[0]
        files = [n for n in self._names if any(map(delimited.names_image, self._texts(n)[:20]))]
        found = _matching(files or self._names, *_IMAGE) or files
        if not found:
            error = self._error("no column seems to name images", "Name it with --image_column.")
            raise delimited.NotATableError(error.message)
        return self._only(self._use(found), "the image", "image_column")[0]

    def _split(self) -> str | None:
        if flag := self._options.split_column:
            found = () if flag == "none" else self._flagged("split_column", (flag,))
            self._take(_SPLIT[0])
            return found[0] if found else None
        found = self._take(_SPLIT[0]) + self._take("isvalid") or self._use(
            [n for n in _matching(self._free, _SPLIT[1]) if any(map(split_named, self._texts(n)))]
        )
        return next(iter(self._only(found, "the split", "split_column")), None)

    def _box(self) -> tuple[tuple[str, ...], str]:
        options = self._options
        box = self._flagged("box_columns", options.box_columns)
        for box_format, *patterns in _BOXES:
            among = list(box) if options.box_columns else self._free
            four = [_matching(among, f"(b?box)({each})", each) for each in patterns]
            if all(len(each) == 1 for each in four):
                named = self._use([each[0] for each in four])
                if not options.box_format:
                    return named, self._unless_centred(named, box_format)
                return box or (
                    _y_first(named) if options.box_format == "yxyx" else named
                ), options.box_format
        box = (
            box
            if options.box_columns
            else self._only(self._take(*_WHOLE_BOX), "the box", "box_columns")
        )
        if box and not options.box_format and options.wants_objects:
            raise self._unknown_format(box)
        return box, options.box_format or "xyxy"

    def _unless_centred(self, box: tuple[str, ...], box_format: str) -> str:
        """x, y, w, h in fractions is as often YOLO's centre as a corner."""
        if plain(box[0]) == "x" and self._options.wants_objects and self._is_relative(box):
            raise self._unknown_format(box)
        return box_format

    def _unknown_format(self, box: tuple[str, ...]) -> DataError:
        return self._error(
            f"the order of a box's numbers cannot be told from {', '.join(box)}",
            "Set --box_format: xywh (a corner and the size, as in COCO), xyxy (two corners), "
            "cxcywh (the centre and the size) or yxyx.",
        )

    def _is_relative(self, box: tuple[str, ...]) -> bool:
        if self._options.box_units:
            return self._options.box_units == "fractions"
        number = (
            r"[0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?"
            if box[1:]
            else r"[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?"
        )
        found = [x for name in box for cell in self._texts(name) for x in re.findall(number, cell)]
        sizes = [float(each.replace(",", ".")) for each in found]
        return 0 < max(sizes, default=0) <= _LARGEST_FRACTION

    def _rest(self) -> list[str]:
        return [name for name in self._free if not re.fullmatch(_BOOKKEEPING, plain(name))]

    def _is_hot(self, names: list[str]) -> bool:
        return len(names) > 1 and all(
            {fields.whole(cell).lower() for cell in self._texts(n)} <= _BITS and self._texts(n)
            for n in names
        )

    def _labels(self, box: tuple[str, ...], captions: tuple[str, ...]) -> tuple[str, ...]:
        options, rest = self._options, self._rest()
        if not (options.wants_objects if box else "labels" in options.include):
            return ()
        # A column that is kept or grouped by may be the label as well.
        candidates = {*rest, *options.keep_columns, options.group_by}
        names = [name for name in self._names if name in candidates]
        patterns = [f"(objects)?({each})" for each in _LABEL] + ["(objects)?name"] * bool(box)
        if found := _matching(names, *patterns):
            return self._only(tuple(found), "the label", "label_column")
        rest = [name for name in rest if self._values(name)]
        if self._model:
            return tuple(name for name in (self._model.label, *self._model.hot) if name in rest)
        if box or captions or not rest:
            return ()
        if self._is_hot(rest) or (len(rest) == 1 and all(map(_may_be_label, self._texts(rest[0])))):
            return tuple(rest)
        raise self._error(
            "it is not clear which column is the label",
            "Name it with --label_column, or --caption_column if it holds captions. "
            "For no labels, use --label_column none.",
        )

    def _label_separator(self, label: str) -> str:
        if given := self._options.label_separator:
            return {"none": "", "space": " ", "comma": ","}.get(given, given)
        cells = [each for each in self._values(label) if isinstance(each, str) and each[0] != "["]
        marks = "[ ,;|]" if plain(label).endswith(("labels", "tags", "classes", "ies")) else "[|]"
        if example := next((cell for cell in cells if re.search(marks, cell)), None):
            raise self._error(
                f"{fields.show(example)} in {label} may be one label or several",
                "Set --label_separator to the character between labels, to space, or to none.",
            )
        return ""


def _matching(names: list[str], *patterns: str) -> list[str]:
    """The names that match the first pattern that any matches."""
    matches = ([n for n in names if re.fullmatch(each, plain(n))] for each in patterns)
    return next(filter(None, matches), [])


def _y_first(box: tuple[str, ...]) -> tuple[str, ...]:
    return box[1], box[0], box[3], box[2]


def _may_be_label(cell: str) -> bool:
    is_measure = fields.is_number(cell) and not float(cell.replace(",", ".")).is_integer()
    return not is_measure and len(cell.split()) < 6 and not delimited.names_image(cell)
