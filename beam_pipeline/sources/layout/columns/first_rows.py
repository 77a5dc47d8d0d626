"""Learns from a file's first rows what its column names do not tell, and stops where in doubt."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from beam_pipeline import stops
from beam_pipeline.config.path_pattern import names_in
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.layout.columns import boxes, find_column, labels, matching, plain, splits
from beam_pipeline.sources.layout.columns.cells import Declared, Values
from beam_pipeline.sources.layout.columns.reader import RowReader

# In a record with more unknown keys than this, repeated values are no sign of a label.
_FEW_KEYS = 5
_LONGEST_CLASS = 60
_MOST_WORDS_IN_A_CLASS = 5
_CELLS_TO_LOOK_AT = 20
_MOST_NAMES_SHOWN = 60
_MOST_SHAPE_COLUMNS_SHOWN = 8
# The values of a column that says yes or no to one class.
_BITS = {"0", "1", "-1", "true", "false", ""}
# A key such as `"xmin":` in a cell that holds JSON.
_SHAPE_KEY = re.compile(r"""(?i)["'](c?x|x_?min|x1|left|b?box|(all_)?points(_x)?)["']\s*:""")


class FirstRows:
    """The first rows of a table or of a file of records, and the checks that are made on them."""

    def __init__(self, path: str, rows: list[Values], options: SourceOptions) -> None:
        self.path = path
        # The names of all columns, in the order in which they first appear.
        self.names = list(dict.fromkeys(name for values in rows for name in values))
        self._rows = rows
        self._options = options

    def error(self, cause: str, fix: str) -> DataError:
        """Returns an error with the file, the cause, the names of the columns and the fix."""
        return DataError(f"{self.path}: {cause}. {self._listed_columns()}\n{fix}")

    def _listed_columns(self) -> str:
        more = ", ..." if len(self.names) > _MOST_NAMES_SHOWN else ""
        return f"Its columns are: {', '.join(self.names[:_MOST_NAMES_SHOWN])}{more}."

    def _values(self, name: str) -> Iterator[Any]:
        """Returns an iterator over all values of one column in the first rows."""
        return (value for values in self._rows for value in values.get(name, ()))

    def _is_filled(self, name: str) -> bool:
        return any(values.get(name) for values in self._rows)

    def texts(self, name: str, most: int | None = None) -> list[str]:
        """Returns the values of a column as text: all of them, or the first `most`."""
        return [
            value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            for value in itertools.islice(self._values(name), most)
        ]

    def learn(
        self, declared: Declared, image: str = "", known_labels: Collection[str] | None = None
    ) -> Declared:
        """Returns `declared` with what the values show: splits, units, and the form of labels.

        `image` is the column with the image or its path. For a test table, `known_labels` are the
        label columns of the training table. A test table may lack its labels, and none of its other
        columns must then be taken for them.
        """
        options = self._options
        split_keys = {name for name in self.names if self._names_a_split(name, declared)}
        declared = replace(declared, split_keys=declared.split_keys | split_keys)
        reader = RowReader(self.names, declared, options, image)
        if reader.objects.box:
            declared = replace(declared, has_fractions=reader.objects.are_fractions(self._rows))
        if declared.is_table:
            declared = replace(declared, unnamed_labels=self._unnamed_labels(reader, known_labels))
            reader = RowReader(self.names, declared, options, image)
        # Beside boxes, a list has a class for each box.
        if len(reader.labels) != 1 or reader.objects.box or "labels" not in options.include:
            return declared
        [key] = reader.labels
        # If the only labels are -1 and 1, then -1 is a class and does not stand for no label.
        if set(self.texts(key)) == {"-1", "1"} and not declared.names(key):
            declared = replace(declared, no_label=None)
        width = labels.multi_hot_width(self._label_lists(key), key in declared.classes)
        return replace(declared, hot_width=width)

    def _names_a_split(self, name: str, declared: Declared) -> bool:
        if not matching([name], splits.POSSIBLE_NAMES):
            return False
        declared_names = declared.classes.get(name, {}).values()
        return any(map(split_named, [*self.texts(name), *declared_names]))

    def _label_lists(self, name: str) -> list[list[Any]]:
        """Returns the list of labels that a column holds in each of the first rows."""
        separator = labels.given_separator(self._options)
        lists = []
        for values in self._rows:
            row_labels = []
            for cell in values.get(name, ()):
                row_labels += labels.label_values(cell, separator)
            lists.append(row_labels)
        return lists

    def _unnamed_labels(
        self, reader: RowReader, known_labels: Collection[str] | None
    ) -> tuple[str, ...]:
        """Returns a table's label columns if they have no usual name.

        That is either the only column that is left, or a column of 0 and 1 for each class.
        """
        options = self._options
        if options.label_column or reader.possible_labels or reader.possible_box_labels:
            return ()
        unused = [name for name in reader.unused if self._is_filled(name)]
        # One of the classes may be called `text`, and so have been taken for a caption column.
        with_captions = [*unused, *reader.captions]
        if known_labels is not None:
            return tuple(name for name in known_labels if name in with_captions)
        if reader.objects.box or options.caption_column:
            return ()
        if len(with_captions) > 1 and all(map(self._holds_bits, with_captions)):
            return tuple(with_captions)
        is_only_column = len(unused) == 1 and not reader.captions
        if is_only_column and all(map(_may_be_label, self.texts(unused[0]))):
            return tuple(unused)
        return ()

    def _holds_bits(self, name: str) -> bool:
        cells = {fields.normalize_integer(cell).lower() for cell in self.texts(name)}
        return bool(cells) and cells <= _BITS

    def _holds_numbers(self, name: str) -> bool:
        cells = self.texts(name, _CELLS_TO_LOOK_AT)
        return bool(cells) and all(map(fields.is_number, cells))

    def _shapes_in(self, name: str) -> str | None:
        """Returns the kind of shape that a column holds as text, if it holds any."""
        may_be_mask = re.search("pixel|rle|mask", plain(name))
        for cell in self.texts(name, _CELLS_TO_LOOK_AT):
            if re.match(r"\[?\s*\{", cell):
                return "JSON objects"
            if may_be_mask and re.fullmatch(r"[0-9]+( [0-9]+){3,}", cell):
                return "run lengths"
        return None

    def check_flags(self) -> None:
        """Raises DataError if a flag names a column that is not there."""
        options = self._options
        columns_by_flag: dict[str, Sequence[str | None]] = {
            "label_column": [name for name in options.label_column if name != "none"],
            "split_column": [options.split_column] if options.split_column != "none" else [],
            "box_columns": options.box_columns,
            "caption_column": options.caption_column,
            "group_by": [options.group_by],
            "keep_columns": options.keep_columns,
        }
        for flag, wanted in columns_by_flag.items():
            for name in filter(None, wanted):
                is_in_path = flag == "keep_columns" and name in names_in(options.path_pattern)
                if find_column(name, self.names) not in self.names and not is_in_path:
                    fix = f"Correct --{options.flag_naming(flag, name)}."
                    raise self.error(f"it has no column {name!r}", fix)

    def check_meanings(self, reader: RowReader) -> None:
        """Stops if the split, the boxes or the labels can be read in more than one way."""
        options = self._options
        splits.only_column(self.path, reader.possible_splits)
        if reader.objects.box and options.wants_objects:
            self._check_only_one(reader.objects.possible_boxes, "the box", "box_columns")
            reader.objects.check_format(self.path, self._rows)
            if not options.label_column:
                self._check_only_one(reader.possible_box_labels, "the label", "label_column")
        if len(reader.labels) != 1 or "labels" not in options.include:
            return
        [key] = reader.labels
        # TensorFlow's own keys have a fixed meaning.
        if key.startswith("image/"):
            return
        if not options.label_column:
            self._check_only_one(reader.possible_labels, "the label", "label_column")
            shapes = self._shapes_in(key)
            if shapes:
                raise self.error(
                    f"{key} holds {shapes}, which are not class names and cannot be read",
                    "Export the annotations as JSON or COCO. For no labels, use "
                    "--label_column none.",
                )
        # If any row has a list of labels, no separator is needed.
        if all(len(values.get(key, ())) <= 1 for values in self._rows):
            labels.check_separator(key, self.texts(key), options, self.error)

    def _check_only_one(self, candidates: list[str], meaning: str, flag: str) -> None:
        if len(candidates) > 1:
            raise stops.stop(
                f"{self.path}: {' or '.join(candidates)} may be {meaning}.",
                *(stops.Way(f"If it is {name}", {flag: name}) for name in candidates),
            )

    def check_nothing_is_lost(
        self, reader: RowReader, declared: Declared, may_lack_labels: bool = False
    ) -> list[str]:
        """Stops if unread columns look like labels or shapes, and returns warnings about masks.

        With `may_lack_labels`, as for a test table, unread columns are not suspected to be labels.
        """
        options = self._options
        lacks_wanted_objects = options.wants_objects and not reader.objects.box
        if lacks_wanted_objects:
            self._check_no_box_is_lost()
        if "labels" in options.include and reader.unknown and not may_lack_labels:
            self._check_no_label_is_lost(reader.unknown, declared)
        if not lacks_wanted_objects:
            return []
        masks = self._unread_masks(reader.unused)
        if not masks:
            return []
        shown = ", ".join(masks[:_MOST_SHAPE_COLUMNS_SHOWN])
        return [f"{self.path}: the masks in {shown} were not read."]

    def _check_no_box_is_lost(self) -> None:
        """Stops if columns that are named like a box, and are not kept, hold only numbers."""
        kept = self._options.keep_columns
        candidate = boxes.find_columns([name for name in self.names if name not in kept])
        if not candidate:
            return
        filled_columns = filter(self._is_filled, candidate.columns)
        if all(map(self._holds_numbers, filled_columns)):
            box = ",".join(candidate.columns)
            raise stops.stop(
                f"{self.path}: {box} may hold boxes, and would not be read.",
                stops.Way("To read them", {"box_columns": box}),
                boxes.without_objects(self._options),
            )

    def _unread_masks(self, unused: list[str]) -> list[str]:
        """Returns the columns of masks, and stops if shapes that were asked for would be lost."""
        names = sorted(unused)
        masks = [name for name in names if self._shapes_in(name) == "run lengths"]
        lost = boxes.coordinate_columns(names, self._holds_numbers)
        for name in names:
            if any(map(_SHAPE_KEY.search, self.texts(name, _CELLS_TO_LOOK_AT))):
                lost.append(name)
        if "masks" in self._options.include:
            lost += masks
        if lost:
            shown = ", ".join(lost[:_MOST_SHAPE_COLUMNS_SHOWN])
            raise stops.stop(
                f"{self.path}: {shown} may hold boxes or masks, and would not be read.",
                boxes.without_objects(self._options),
                advice="--box_columns and --box_format name the columns of a box. Export other "
                "shapes as COCO.",
            )
        return masks

    def _check_no_label_is_lost(self, unknown: list[str], declared: Declared) -> None:
        """Raises an error if one of the `unknown` columns may hold the label.

        In a table, any such column with a value counts. In records, a key counts if it has declared
        classes, or if it is one of few unknown keys and its values look like classes.
        """
        if declared.is_table:
            if any(map(self._is_filled, unknown)):
                raise self.error(
                    "it is not clear which column is the label",
                    "Name it with --label_column, or --caption_column if it holds captions, or "
                    "--target_column if it holds numbers to predict. For no labels, use "
                    "--label_column none.",
                )
            return
        candidates = [key for key in unknown if key in declared.classes]
        if not candidates and len(unknown) <= _FEW_KEYS:
            candidates = list(filter(self._may_hold_classes, unknown))
        if not candidates:
            return
        ways = [stops.Way(f"If it is {key}", {"label_column": key}) for key in candidates]
        if len(candidates) > 1 and all(map(self._holds_bits, candidates)):
            ways.insert(0, stops.Way("If each is a class", {"label_column": ",".join(candidates)}))
        raise stops.stop(
            f"{self.path} has no key with a usual name for the label, but "
            f"{' or '.join(candidates)} may hold it.",
            *ways,
            stops.Way("For no labels", {"label_column": "none"}),
        )

    def _may_hold_classes(self, key: str) -> bool:
        """Tells whether a key holds multi-hot lists, or repeated whole numbers or short texts."""
        lists = [values[key] for values in self._rows if values.get(key)]
        if labels.multi_hot_width(lists):
            return True
        if not all(len(cell) == 1 and _may_be_class(cell[0]) for cell in lists):
            return False
        distinct = {cell[0] for cell in lists}
        return len(distinct) < len(lists)


def _may_be_class(value: object) -> bool:
    if isinstance(value, str | bytes):
        return 0 < len(value) <= _LONGEST_CLASS
    return isinstance(value, int)


def _may_be_label(cell: str) -> bool:
    is_short = len(cell.split()) <= _MOST_WORDS_IN_A_CLASS
    return is_short and not labels.is_fraction(cell) and not delimited.names_image(cell)
