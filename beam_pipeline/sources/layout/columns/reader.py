"""Decides which columns hold the id, labels, boxes, captions and split, and reads each row."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import keys
from beam_pipeline.sample import Box
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout.columns import (
    CAPTIONS,
    LABELS,
    find_column,
    matching,
    plain,
    splits,
)
from beam_pipeline.sources.layout.columns.cells import Declared, Values, first_of, texts
from beam_pipeline.sources.layout.columns.labels import given_separator, hot_classes, label_values
from beam_pipeline.sources.layout.columns.objects import ObjectReader
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import SourceMetadata

# The names of a record's id, best first. The image's own `path` ranks between these two groups.
_BEST_IDS = (r"(image/)?file_?name|image_name", "id|image_id|img_id|__key__|key")
_OTHER_IDS = (r"(image|img)/path|(image_)?path", "image/(source_)?id")
# These are the keys of TensorFlow's own formats, which win over any other name.
_TENSORFLOW_LABELS = ("image/class/synset", keys.LABEL_TEXT, keys.LABEL)
_TENSORFLOW_BOX_LABELS = ("class/text", "class/label")
_TENSORFLOW_CAPTIONS = ("image/caption|captions/text|sentences/raw",)
# Such a column is never taken for a label. This pattern is for the `plain` form of a name.
_BOOKKEEPING = re.compile("(image|img)?(id|index|width|height)|k?fold|unnamed[0-9]+|commentnumber")
# In records, these keys are not taken for labels either.
_RECORD_BOOKKEEPING = re.compile(
    r"(.*[/_])?(width|height|channels|depth|format|colorspace|shape|sha256|md5|path|url|id|key)"
    "|status|error_message|exif|image/source/.*|__index_level_0__"
)


class RowReader:
    """A reader for the rows of a table, or the records of a file, with one set of column names.

    `image` is the column with the image or its path. A bad value raises `ParseError`.

    Attributes:
        id: The column with a record's id, or None.
        objects: The reader of the boxes.
        split: The column with the split, or None.
        captions: The columns with captions.
        labels: The column with the whole image's labels, or a column of 0 and 1 for each class.
        box_labels: The same for the classes of the boxes.
        possible_splits, possible_labels, possible_box_labels: All candidates for those roles. If
            there are several, `FirstRows.check_meanings` stops to ask.
        unused: The columns that have no role and are not known bookkeeping.
    """

    def __init__(
        self, names: Collection[str], declared: Declared, options: SourceOptions, image: str = ""
    ) -> None:
        self._declared = declared
        self._options = options
        self._separator = given_separator(options)
        names = [name for name in names if name not in declared.image_columns]
        # This maps each name in --keep_columns and --group_by to the file's spelling of it.
        wanted = filter(None, (*options.keep_columns, options.group_by))
        self._kept = {name: find_column(name, names) for name in wanted}
        self.id = None
        if not declared.is_table:
            image_path = re.escape(f"{image}/path")
            self.id = first_of((*_BEST_IDS, image_path, *_OTHER_IDS), names)
        names = [name for name in names if name != image]
        self.objects = ObjectReader(names, declared, options)
        self.possible_splits = self._find_splits(names)
        self.split = next(iter(self.possible_splits), None)
        self.captions = self._find_captions(names)
        self._confidence = next(iter(matching(names, "confidence")), None)

        taken = {*self.objects.box, *self.possible_splits, *self.captions}
        free = [name for name in names if name not in taken]
        self.possible_labels = self._find_labels(free)
        self.possible_box_labels = self._find_box_labels(free)
        self.labels, self.box_labels = self._choose_labels(names)

        used = {self.id, *self._kept.values(), *self.labels, *self.box_labels}
        # A column that is named as the split is no label, even if --split_column ignores it.
        used.update(splits.find_columns(names, lambda name: False))
        self.unused = [name for name in free if name not in used and not self._is_bookkeeping(name)]

    @property
    def unknown(self) -> list[str]:
        """Returns the `unused` columns if no column is known to annotate the image, or else []."""
        is_stated = self._options.label_column or self._options.target_column
        if self.objects.box or self.labels or self.captions or is_stated:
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
        return [] if flag == "none" else [find_column(flag, names)]

    def _find_captions(self, names: list[str]) -> tuple[str, ...]:
        """Returns the columns of --caption_column, or else those with a usual name for captions."""
        if self._options.caption_column:
            return tuple(find_column(name, names) for name in self._options.caption_column)
        tensorflow_key = first_of(_TENSORFLOW_CAPTIONS, names)
        if tensorflow_key:
            return (tensorflow_key,)
        labels = {*self._declared.unnamed_labels, *self._labels_from_flag(names)}
        return tuple(matching([name for name in names if name not in labels], *CAPTIONS))

    def _labels_from_flag(self, names: list[str]) -> tuple[str, ...]:
        return tuple(
            find_column(name, names) for name in self._options.label_column if name != "none"
        )

    def _find_labels(self, names: list[str]) -> list[str]:
        """Returns the columns that may hold the label of the whole image."""
        tensorflow_key = first_of(_TENSORFLOW_LABELS, names)
        if tensorflow_key:
            return [tensorflow_key]
        with_classes = [name for name in names if name in self._declared.classes]
        with_classes = [name for name in with_classes if "/" not in name]
        with_usual_name = matching(with_classes, *LABELS) or matching(names, *LABELS)
        if with_usual_name:
            return with_usual_name
        return with_classes if len(with_classes) == 1 else []

    def _find_box_labels(self, names: list[str]) -> list[str]:
        """Returns the columns beside the boxes that may hold their classes."""
        if not self.objects.box:
            return []
        prefix = self.objects.prefix
        tensorflow_key = first_of(_TENSORFLOW_BOX_LABELS, names, prefix)
        if tensorflow_key:
            return [tensorflow_key]
        short_names = [name.removeprefix(prefix) for name in names if self.objects.owns(name)]
        with_classes = [name for name in short_names if prefix + name in self._declared.classes]
        # TFDS's KITTI has `type`. In a table, that is as often the kind of shape.
        fallbacks = ("name",) if self._declared.is_table else ("name", "type")
        matches = matching(with_classes, *LABELS) or matching(short_names, *LABELS, *fallbacks)
        return [prefix + name for name in matches]

    def _choose_labels(self, names: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the columns with the image's labels, and those with the classes of its boxes."""
        if self._options.target_column:
            return (), ()
        has_flag = bool(self._options.label_column)
        labels = tuple(self.possible_labels[:1]) or self._declared.unnamed_labels
        if has_flag:
            labels = self._labels_from_flag(names)
        box_labels = tuple(self.possible_box_labels[:1])
        if self._declared.is_table and self.objects.box:
            # A table of boxes may have a row for each, so no column is about the whole image.
            if box_labels and not has_flag:
                return (), box_labels
            return (), labels
        if labels and self.objects.owns(labels[0]):
            return (), labels
        return labels, box_labels

    def name(self, values: Values) -> str:
        """Returns the id that a record states, or an empty string."""
        return "".join(texts(values.get(self.id or "", [])[:1], "the id"))

    def annotations(self, values: Values, location: str) -> AnnotationRow:
        """Returns what a row says about its image, as far as --include asks for it.

        The result has an empty `uri`. `location` is the file and the row, for a stop's message.
        """
        options = self._options
        kept = {name: self._kept_cell(values, key) for name, key in self._kept.items()}
        return AnnotationRow(
            "",
            split=self._read_split(values, location),
            labels=self._read_labels(values) if "labels" in options.include else (),
            objects=self._read_objects(values, location) if options.wants_objects else (),
            captions=self._read_captions(values) if "captions" in options.include else (),
            group=kept.get(options.group_by or "") or None,
            columns=tuple((name, kept[name]) for name in options.keep_columns if kept[name]),
        )

    def _kept_cell(self, values: Values, key: str) -> str:
        cell = ",".join(texts(values.get(key, []), key))
        if self._declared.decimal_comma and fields.is_number(cell):
            return cell.replace(",", ".")
        return cell

    def _read_split(self, values: Values, location: str) -> str | None:
        """Returns the split that a row names, or None.

        Stops if several columns may hold the split, or if the split is not known.
        """
        key = splits.only_column(location, self.possible_splits)
        if not key:
            return None
        # Hugging Face may store a split as the number of a class.
        names = self._declared.classes.get(key, {})
        cell = values.get(key, [])
        cell = [names.get(value, value) if type(value) is int else value for value in cell]
        return splits.read_split(",".join(texts(cell, key)), key, location)

    def _read_captions(self, values: Values) -> tuple[str, ...]:
        captions = []
        for key in self.captions:
            captions += texts(values.get(key, []), key)
        return tuple(captions)

    def _read_labels(self, values: Values) -> tuple[str, ...]:
        """Returns the names of a row's classes, or () if it has none or its confidence is 0."""
        # Open Images lists the classes that are absent too, with a confidence of 0.
        confidence = values.get(self._confidence or "")
        if not self.labels or (confidence and fields.normalize_integer(str(confidence[0])) == "0"):
            return ()
        declared = self._declared
        if declared.hot_width:
            key = self.labels[0]
            numbers = hot_classes(self._cell_values(values, key), declared.hot_width, key)
            names = declared.hot_names(key)
            return tuple(fields.class_name(fields.class_by_number(n, names), key) for n in numbers)
        return tuple(dict.fromkeys(self._classes(values, self.labels, declared.no_label)))

    def _read_objects(self, values: Values, location: str) -> tuple[Box, ...]:
        """Returns a row's boxes with their classes, or () if there are no box columns."""
        if not self.objects.box:
            return ()
        self.objects.check_format(location, [values])
        classes = None
        if self.box_labels:
            classes = self._classes(values, self.box_labels)
        # TensorFlow's records may have boxes without classes. Those get a default class.
        if not classes and self.objects.box == keys.BOX_CORNERS:
            classes = None
        return tuple(self.objects.read(values, classes))

    def _classes(
        self, values: Values, columns: Sequence[str], no_label: int | None = None
    ) -> list[str]:
        """Returns the classes in a single column, or else the names of the columns that say yes."""
        if len(columns) > 1:
            return [key for key in sorted(columns) if _is_set(values.get(key, ()), key)]
        key = columns[0]
        # A TensorFlow record without the names of its classes may still have their numbers.
        if key in (keys.LABEL_TEXT, keys.OBJECT_TEXT) and not any(values.get(key, ())):
            key = key.removesuffix("text") + "label"
        cell = self._cell_values(values, key)
        return [self._declared.class_of(value, key) for value in cell if value != no_label]

    def _cell_values(self, values: Values, key: str) -> list[Any]:
        """Returns a key's values that are not empty, and splits a text that lists several."""
        cell = [value for value in values.get(key, ()) if value not in (None, "", b"")]
        may_be_list_as_text = len(cell) == 1 and not key.startswith("image/")
        separator = "" if key in self.box_labels else self._separator
        may_need_splitting = separator or may_be_list_as_text
        if may_need_splitting and all(isinstance(value, str | bytes) for value in cell):
            parts = []
            for text in texts(cell, key):
                parts += label_values(text, separator)
            return [part for part in parts if part.strip()]
        # If a column of whole numbers has gaps, pandas writes floats, and NaN in the gaps. Only NaN
        # is unequal to itself.
        cell = [value for value in cell if value == value]
        return [int(v) if type(v) is float and v.is_integer() else v for v in cell]

    def _class_keys(self) -> dict[str, str]:
        """Maps each column of classes that is read to the column with those classes' numbers.

        Only TensorFlow's `image/` keys have such a second column. Any other maps to itself.
        """
        number_keys = {}
        if len(self.box_labels) == 1 and self._options.wants_objects:
            key = self.box_labels[0]
            number_keys[key] = keys.OBJECT_LABEL if key.startswith("image/") else key
        if len(self.labels) == 1 and "labels" in self._options.include:
            key = self.labels[0]
            number_keys[key] = keys.LABEL if key.startswith("image/") else key
        return number_keys

    def numbered_classes(self, values: Values) -> Iterator[tuple[str, int]]:
        """Yields each class of a record with its number, where the record states both."""
        for name_key, number_key in self._class_keys().items():
            if name_key == number_key:
                continue
            names = values.get(name_key, ())
            numbers = values.get(number_key, ())
            for name, number in zip(names, numbers, strict=False):
                if name and isinstance(number, int):
                    yield self._declared.class_of(name), number

    def declared_classes(self) -> SourceMetadata:
        """Returns the classes that the file declares, which count even if no row has them."""
        declared = self._declared
        columns = self.labels or self.box_labels
        if len(columns) > 1:
            return SourceMetadata.declaring(sorted(columns))
        # Pairs of a class's name and its number.
        pairs = []
        if declared.hot_width and self.labels:
            names = declared.hot_names(self.labels[0])
            pairs = [(fields.class_name(names[number], "a class"), number) for number in names]
        elif not declared.is_table:
            for key in self._class_keys().values():
                for number in declared.names(key):
                    pairs.append((declared.class_of(number, key), number))
        ids = set()
        # A table's classes have no ids of their own.
        if not declared.is_table:
            ids = {(name, str(number)) for name, number in pairs}
        # The pairs are reversed so that a repeated name keeps its first number.
        return SourceMetadata(declared_classes=dict(reversed(pairs)), category_ids=ids)


def _is_set(values: Sequence[Any], column: str) -> bool:
    """Tells whether a column of 0 and 1 says yes, where CelebA's -1 also means no."""
    return any(
        str(value) not in ("-1", "-1.0") and fields.boolean(value, column) for value in values
    )
