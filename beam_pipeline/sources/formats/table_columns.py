"""What each column of a table means: by a flag, by its name, or by its first values."""

import re
from dataclasses import dataclass
from typing import Any

from beam_pipeline import stops
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.layout.columns import CAPTIONS, LABELS, boxes, matching, plain, splits
from beam_pipeline.sources.layout.columns.labels import (
    find_separator,
    label_values,
    multi_hot_width,
)

# Names as `plain` gives them. Those of an earlier pattern win.
_IMAGE = (
    "filename",
    "(image|img)?(file)?(path|name|uri|url)(?<!^name)|gcs(file)?(uri|path)|file|(image|img)file|fname",
    "images?|img|photo|picture",
    "(image|img|photo|file)id",
    "id|idcode|name",
)
_BOOKKEEPING = "(image|img)?(id|index|width|height)|k?fold|unnamed[0-9]+|commentnumber"
_WHOLE_BOX = ("(objects)?(b?box|bboxes|boxes|boundingbox(es)?)",)
_BITS = {"0", "1", "-1", "true", "false", ""}
_SHAPE_KEY = re.compile(r"""(?i)["'](c?x|x_?min|x1|left|b?box|(all_)?points(_x)?)["']\s*:""")


@dataclass(frozen=True)
class Columns:
    image: str
    label: str | None
    # One column of 0 and 1 for each class.
    hot: tuple[str, ...]
    label_separator: str
    # The number of classes, if each label is a list with a 0 or a 1 for every class.
    hot_width: int
    captions: tuple[str, ...]
    split: str | None
    box: tuple[str, ...]
    box_format: str
    relative: bool
    size: tuple[str, ...]
    group: str | None
    # A row with 0 in it says that its class is absent.
    confidence: str | None
    # Those that hold masks, which were not asked for.
    unread: tuple[str, ...]
    # The name in records, and the name in the table.
    kept: tuple[tuple[str, str], ...]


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
            captions = self._take(*CAPTIONS)
        labels = named_label if options.label_column else self._labels(box, captions)
        label = labels[0] if len(labels) == 1 else None
        if label and not options.label_column and (shapes := self._holds_shapes(label)):
            raise self._error(
                f"{label} holds {shapes}, which are no class and are not read",
                "Export the annotations as JSON or COCO. For no labels, use --label_column none.",
            )
        separator = ""
        if label and not box:
            separator = find_separator(label, self._values(label), options, self._error)
        return Columns(
            image=image,
            label=label,
            hot=() if label else labels,
            label_separator=separator,
            hot_width=self._hot_width(label, separator) if label and not box else 0,
            captions=captions,
            split=split,
            box=box,
            box_format=box_format,
            relative=bool(box) and self._is_relative(box),
            size=size if box and len(size) == 2 else (),
            group=group[0] if group else None,
            kept=tuple(kept),
            confidence=next(iter(matching(self._free, "confidence")), None),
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

    def _hot_width(self, label: str, separator: str) -> int:
        return multi_hot_width(label_values(cell, separator) for cell in self._values(label))

    def _unread(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the columns of masks, and stops if shapes that were asked for would be lost."""
        free = sorted(set(self._rest()) - set(labels))
        masks = [name for name in free if self._holds_shapes(name) == "run lengths"]
        lost = boxes.coordinate_columns(free, self._holds_numbers)
        lost += [name for name in free if any(map(_SHAPE_KEY.search, self._texts(name)[:20]))]
        if "masks" in self._options.include:
            lost += masks
        if lost:
            raise stops.stop(
                f"{self._path}: {', '.join(lost[:8])} may hold boxes or masks, and would not be "
                "read.",
                boxes.without_objects(self._options),
                advice="--box_columns and --box_format name the columns of a box. Export other "
                "shapes as COCO.",
            )
        return tuple(masks)

    def _holds_numbers(self, name: str) -> bool:
        cells = self._texts(name)[:20]
        return bool(cells) and all(map(fields.is_number, cells))

    def _values(self, name: str) -> list[Any]:
        return [row[name] for row in self._head if row.get(name) not in (None, "")]

    def _texts(self, name: str) -> list[str]:
        return [str(value) for value in self._values(name)]

    def _use(self, names: list[str]) -> tuple[str, ...]:
        used = set(names)
        self._free = [name for name in self._free if name not in used]
        return tuple(names)

    def _take(self, *patterns: str) -> tuple[str, ...]:
        return self._use(matching(self._free, *patterns))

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
        found = matching(files or self._names, *_IMAGE) or files
        if not found:
            error = self._error("no column seems to name images", "Name it with --image_column.")
            raise delimited.NotATableError(error.message)
        return self._only(self._use(found), "the image", "image_column")[0]

    def _split(self) -> str | None:
        if flag := self._options.split_column:
            found = () if flag == "none" else self._flagged("split_column", (flag,))
            self._take(splits.SURE_NAMES)
            return found[0] if found else None
        candidates = splits.find_columns(
            self._free, lambda name: any(map(split_named, self._texts(name)))
        )
        self._use(candidates)
        return splits.only_column(self._path, candidates)

    def _box(self) -> tuple[tuple[str, ...], str]:
        options = self._options
        box = self._flagged("box_columns", options.box_columns)
        if found := boxes.find_columns(box if options.box_columns else self._free):
            named = self._use(list(found[0]))
            if not options.box_format:
                return named, self._unless_centred(named, found[1])
            if options.box_format == "yxyx":
                named = _y_first(named)
            return box or named, options.box_format
        if not options.box_columns:
            box = self._only(self._take(*_WHOLE_BOX), "the box", "box_columns")
        if box and not options.box_format and options.wants_objects:
            raise boxes.ask_format(self._unknown_order(box))
        return box, options.box_format or "xyxy"

    def _unless_centred(self, box: tuple[str, ...], box_format: str) -> str:
        if boxes.may_be_centre(box[0]) and self._options.wants_objects and self._is_relative(box):
            raise boxes.ask_format(self._unknown_order(box), ("xywh", "cxcywh"))
        return box_format

    def _unknown_order(self, box: tuple[str, ...]) -> str:
        return f"{self._path}: the meaning of a box's numbers cannot be told from {', '.join(box)}."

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
        return 0 < max(sizes, default=0) <= boxes.LARGEST_FRACTION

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
        patterns = [f"(objects)?({each})" for each in LABELS] + ["(objects)?name"] * bool(box)
        if found := matching(names, *patterns):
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


def _y_first(box: tuple[str, ...]) -> tuple[str, ...]:
    return box[1], box[0], box[3], box[2]


def _may_be_label(cell: str) -> bool:
    is_measure = fields.is_number(cell) and not float(cell.replace(",", ".")).is_integer()
    return not is_measure and len(cell.split()) < 6 and not delimited.names_image(cell)
