"""Decides which columns hold the id, labels, boxes, captions and split, and reads a row by them."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import keys
from beam_pipeline.sample import Box
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout.columns import CAPTIONS, LABELS, matching, plain, spelled, splits
from beam_pipeline.sources.layout.columns.cells import Declared, Values, first_of, texts
from beam_pipeline.sources.layout.columns.labels import given_separator, hot_classes, label_values
from beam_pipeline.sources.layout.columns.objects import ObjectReader
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import SourceMetadata

# Of several names that fit, the first counts.
_IDS = (
    r"(image/)?file_?name|image_name",
    "id|image_id|img_id|__key__|key",
    r"(image|img)/path|(image_)?path",
    "image/(source_)?id",
)
# These are the keys of TensorFlow's own formats, which win over any other name.
_TENSORFLOW_LABELS = ("image/class/synset", keys.LABEL_TEXT, keys.LABEL)
_TENSORFLOW_BOX_LABELS = ("class/text", "class/label")
_TENSORFLOW_CAPTIONS = ("image/caption|captions/text|sentences/raw",)
# Such a column is never taken for a label. The first pattern is for names as `plain` gives them.
_BOOKKEEPING = re.compile("(image|img)?(id|index|width|height)|k?fold|unnamed[0-9]+|commentnumber")
_RECORD_BOOKKEEPING = re.compile(
    r"(.*[/_])?(width|height|channels|depth|format|colorspace|shape|sha256|md5|path|url|id|key)"
    "|status|error_message|exif|image/source/.*|__index_level_0__"
)


class RowReader:
    """Reads the rows of a table, or the records of a file, that have these column names.

    `image` is the column with the image or its path. A bad value raises `ParseError`.
    """

    def __init__(
        self, names: Collection[str], declared: Declared, options: SourceOptions, image: str = ""
    ) -> None:
        self._declared = declared
        self._options = options
        self._separator = given_separator(options)
        names = [name for name in names if name not in declared.image_columns]
        # These are the columns of --keep_columns and --group_by, by their names in the flags.
        wanted = filter(None, (*options.keep_columns, options.group_by))
        self._kept = {name: spelled(name, names) for name in wanted}
        self.id = None
        if not declared.is_table:
            self.id = first_of((*_IDS[:2], re.escape(f"{image}/path"), *_IDS[2:]), names)
        names = [name for name in names if name != image]
        self.objects = ObjectReader(names, declared, options)
        self.possible_splits = self._find_splits(names)
        self.split = next(iter(self.possible_splits), None)
        self.captions = self._find_captions(names)
        self._confidence = next(iter(matching(names, "confidence")), None)

        taken = {*self.objects.box, *self.possible_splits, *self.captions}
        free = [name for name in names if name not in taken]
        # More than one possible column is a reason to ask.
        self.possible_labels = self._find_labels(free)
        self.possible_box_labels = self._find_box_labels(free)
        self.labels, self.box_labels = self._choose_labels(names)

        used = {self.id, *self._kept.values(), *self.labels, *self.box_labels}
        used.update(splits.find_columns(names, lambda name: False))
        # These columns have no meaning.
        self.unused = [name for name in free if name not in used and not self._is_bookkeeping(name)]

    @property
    def unknown(self) -> list[str]:
        """The columns that may annotate the image, if no column is known to do so."""
        if self.objects.box or self.labels or self.captions or self._options.label_column:
            return []
        return self.unused

    def _is_bookkeeping(self, name: str) -> bool:
        if _BOOKKEEPING.fullmatch(plain(name)):
            return True
        return not self._declared.is_table and _RECORD_BOOKKEEPING.fullmatch(name) is not None

    def _find_splits(self, names: list[str]) -> list[str]:
        flag = self._options.split_column
        if not flag:
            return splits.find_columns(names, self._declared.split_keys.__contains__)
        return [] if flag == "none" else [spelled(flag, names)]

    def _find_captions(self, names: list[str]) -> tuple[str, ...]:
        if self._options.caption_column:
            return tuple(spelled(name, names) for name in self._options.caption_column)
        known = first_of(_TENSORFLOW_CAPTIONS, names)
        if known:
            return (known,)
        labels = {*self._declared.unnamed_labels, *self._flagged_labels(names)}
        return tuple(matching([name for name in names if name not in labels], *CAPTIONS))

    def _flagged_labels(self, names: list[str]) -> tuple[str, ...]:
        return tuple(spelled(name, names) for name in self._options.label_column if name != "none")

    def _find_labels(self, names: list[str]) -> list[str]:
        """Returns the columns that may hold the label of the whole image."""
        known = first_of(_TENSORFLOW_LABELS, names)
        if known:
            return [known]
        with_classes = [name for name in names if name in self._declared.classes]
        with_classes = [name for name in with_classes if "/" not in name]
        found = matching(with_classes, *LABELS) or matching(names, *LABELS)
        return found or (with_classes if len(with_classes) == 1 else [])

    def _find_box_labels(self, names: list[str]) -> list[str]:
        """Returns the columns beside the boxes that may hold their classes."""
        if not self.objects.box:
            return []
        prefix = self.objects.prefix
        known = first_of(_TENSORFLOW_BOX_LABELS, names, prefix)
        if known:
            return [known]
        own = [name.removeprefix(prefix) for name in names if self.objects.owns(name)]
        with_classes = [name for name in own if prefix + name in self._declared.classes]
        # TFDS's KITTI has `type`. In a table, that is as often the kind of shape.
        others = ("name",) if self._declared.is_table else ("name", "type")
        found = matching(with_classes, *LABELS) or matching(own, *LABELS, *others)
        return [prefix + name for name in found]

    def _choose_labels(self, names: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the columns with the image's labels, and those with the classes of its boxes."""
        is_flagged = bool(self._options.label_column)
        labels = tuple(self.possible_labels[:1]) or self._declared.unnamed_labels
        if is_flagged:
            labels = self._flagged_labels(names)
        box_labels = tuple(self.possible_box_labels[:1])
        if self._declared.is_table and self.objects.box:
            # A table of boxes may have a row for each, so no column is about the whole image.
            return (), labels if is_flagged else box_labels or labels
        if labels and self.objects.owns(labels[0]):
            return (), labels
        return labels, box_labels

    def name(self, values: Values) -> str:
        """Returns the id that a record states, or an empty string."""
        return "".join(texts(values.get(self.id or "", [])[:1], "the id"))

    def annotations(self, values: Values, place: str) -> AnnotationRow:
        """Returns what a row says about its image. `place` names the row in a stop's message."""
        options = self._options
        kept = {name: self._kept_cell(values, key) for name, key in self._kept.items()}
        return AnnotationRow(
            "",
            split=self._read_split(values, place),
            labels=self._read_labels(values) if "labels" in options.include else (),
            objects=self._read_objects(values, place) if options.wants_objects else (),
            captions=self._read_captions(values) if "captions" in options.include else (),
            group=kept.get(options.group_by or "") or None,
            columns=tuple((name, kept[name]) for name in options.keep_columns if kept[name]),
        )

    def _kept_cell(self, values: Values, key: str) -> str:
        cell = ",".join(texts(values.get(key, []), key))
        if self._declared.decimal_comma and fields.is_number(cell):
            return cell.replace(",", ".")
        return cell

    def _read_split(self, values: Values, place: str) -> str | None:
        key = splits.only_column(place, self.possible_splits)
        if not key:
            return None
        names = self._declared.classes.get(key, {})
        named = [
            names.get(each, each) if type(each) is int else each for each in values.get(key, [])
        ]
        return splits.read_split(",".join(texts(named, key)), key, place)

    def _read_captions(self, values: Values) -> tuple[str, ...]:
        return tuple(each for key in self.captions for each in texts(values.get(key, []), key))

    def _read_labels(self, values: Values) -> tuple[str, ...]:
        # Open Images lists the classes that are absent too, with a confidence of 0.
        confidence = values.get(self._confidence or "")
        if not self.labels or (confidence and fields.whole(str(confidence[0])) == "0"):
            return ()
        declared, key = self._declared, self.labels[0]
        if declared.hot_width:
            numbers = hot_classes(self._cell_values(values, key), declared.hot_width, key)
            names = declared.hot_names(key)
            return tuple(fields.class_name(fields.class_by_number(n, names), key) for n in numbers)
        return tuple(dict.fromkeys(self._classes(values, self.labels, declared.no_label)))

    def _read_objects(self, values: Values, place: str) -> tuple[Box, ...]:
        if not self.objects.box:
            return ()
        self.objects.check_format(place, [values])
        classes = self._classes(values, self.box_labels) if self.box_labels else None
        if not classes and self.objects.box == keys.BOX_CORNERS:
            classes = None
        return tuple(self.objects.read(values, classes))

    def _classes(
        self, values: Values, columns: Sequence[str], no_label: int | None = None
    ) -> list[str]:
        """Returns the classes that one column names, or those of several columns that are set."""
        if len(columns) > 1:
            return [key for key in sorted(columns) if _is_set(values.get(key, ()), key)]
        key = columns[0]
        if key in (keys.LABEL_TEXT, keys.OBJECT_TEXT) and not any(values.get(key, ())):
            key = key.removesuffix("text") + "label"
        given = self._cell_values(values, key)
        return [self._declared.class_of(value, key) for value in given if value != no_label]

    def _cell_values(self, values: Values, key: str) -> list[Any]:
        """Returns the values under a key. A text that lists several of them is taken apart."""
        given = [value for value in values.get(key, ()) if value not in (None, "", b"")]
        is_one_cell = len(given) == 1 and not key.startswith("image/")
        separator = "" if key in self.box_labels else self._separator
        if (separator or is_one_cell) and all(isinstance(value, str | bytes) for value in given):
            parts = [part for text in texts(given, key) for part in label_values(text, separator)]
            return [part for part in parts if part.strip()]
        # pandas turns whole numbers into floats where some are missing, and writes NaN for those.
        given = [each for each in given if each == each]
        return [int(each) if type(each) is float and each.is_integer() else each for each in given]

    def _class_keys(self) -> dict[str, str]:
        """Maps each column of classes that is read to the column with the classes' numbers."""
        found = {}
        if len(self.box_labels) == 1 and self._options.wants_objects:
            found[self.box_labels[0]] = keys.OBJECT_LABEL
        if len(self.labels) == 1 and "labels" in self._options.include:
            found[self.labels[0]] = keys.LABEL
        return {key: numbers if key.startswith("image/") else key for key, numbers in found.items()}

    def numbered_classes(self, values: Values) -> Iterator[tuple[str, int]]:
        """Yields each class of a record with its number, where the record states both."""
        for names, numbers in self._class_keys().items():
            if names == numbers:
                continue
            for name, number in zip(values.get(names, ()), values.get(numbers, ()), strict=False):
                if name and isinstance(number, int):
                    yield self._declared.class_of(name), number

    def declared_classes(self) -> SourceMetadata:
        """Returns the classes that the file names. They count even if no row has them."""
        declared = self._declared
        several = self.labels or self.box_labels
        if len(several) > 1:
            return SourceMetadata.declaring(sorted(several))
        pairs = []
        if declared.hot_width and self.labels:
            names = declared.hot_names(self.labels[0])
            pairs = [(fields.class_name(names[number], "a class"), number) for number in names]
        elif not declared.is_table:
            numbered = self._class_keys().values()
            pairs = [
                (declared.class_of(n, key), n) for key in numbered for n in declared.names(key)
            ]
        # A table's classes have no ids of their own.
        ids = {(name, str(number)) for name, number in pairs if not declared.is_table}
        return SourceMetadata(declared_classes=dict(reversed(pairs)), category_ids=ids)


def _is_set(values: Sequence[Any], column: str) -> bool:
    """Tells whether a column of 0 and 1 says yes. CelebA writes -1 for no."""
    return any(str(value) not in ("-1", "-1.0") and fields.truth(value, column) for value in values)
