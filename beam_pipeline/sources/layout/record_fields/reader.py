"""Which keys of a record hold its id, its labels, its boxes and its captions."""

import re
from collections.abc import Collection, Iterator

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import keys
from beam_pipeline.errors import DataError
from beam_pipeline.sources.findings import SourceMetadata
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout.columns import CAPTIONS, LABELS, matching, splits
from beam_pipeline.sources.layout.columns.labels import given_separator, hot_classes, label_values
from beam_pipeline.sources.layout.record_fields import Declared, Values, first_of, texts
from beam_pipeline.sources.layout.record_fields.objects import ObjectFields
from beam_pipeline.sources.rows import AnnotationRow

# Of several that fit, the first counts.
_IDS = (
    r"(image/)?file_?name|image_name",
    "id|image_id|img_id|__key__|key",
    r"(image|img)/path|(image_)?path",
    "image/(source_)?id",
)
# These are the keys of TensorFlow's own formats. Any others are read as a table's columns are.
_LABELS = ("image/class/synset", keys.LABEL_TEXT, keys.LABEL)
_CAPTIONS = ("image/caption|captions/text|sentences/raw",)
_COLUMN_FLAGS = ("label_column", "caption_column", "box_columns", "keep_columns")
_BOOKKEEPING = re.compile(
    r"(.*[/_])?(width|height|channels|depth|format|colorspace|shape|sha256|md5|path|url|id|key)"
    "|status|error_message|exif|image/source/.*|__index_level_0__"
)


def _possible_labels(names: list[str], with_classes: list[str]) -> list[str]:
    """Returns the keys that may hold the label. The file names the classes of `with_classes`."""
    if known := first_of(_LABELS, names):
        return [known]
    found = matching(with_classes, *LABELS) or matching(names, *LABELS)
    return found or (with_classes if len(with_classes) == 1 else [])


class Fields:
    """Reads records that have these keys. Its methods raise Fault."""

    def __init__(
        self, names: Collection[str], declared: Declared, options: SourceOptions, picture: str = ""
    ) -> None:
        self._declared, self._options = declared, options
        names = [name for name in names if name != picture and name not in declared.pictures]
        self.id = first_of((*_IDS[:2], re.escape(f"{picture}/path"), *_IDS[2:]), names)
        self.objects = ObjectFields(names, declared, options)
        if options.split_column:
            self._splits = [] if options.split_column == "none" else [options.split_column]
        else:
            self._splits = splits.find_columns(names, declared.split_keys.__contains__)
        self.split = self._splits[0] if self._splits else None
        classes = [
            name
            for name in declared.classes
            if name in names and "/" not in name and name not in self._splits
        ]
        # More than one of these is a reason to ask.
        self.possible_labels = _possible_labels(names, classes)
        self.labels = options.label_column or tuple(self.possible_labels[:1])
        if options.label_column == ("none",):
            self.labels = ()
        if self.labels and self.objects.owns(self.labels[0]):
            self.objects.label, self.labels = self.labels[0], ()
        caption = first_of(_CAPTIONS, names)
        self.captions = options.caption_column or tuple(
            [caption] if caption else matching(names, *CAPTIONS)
        )
        self._cells = list(filter(None, (*options.keep_columns, options.group_by)))
        used = (self.id, *self._cells, *self._splits)
        rest = [name for name in names if name not in used and not _BOOKKEEPING.fullmatch(name)]
        # Keys that may annotate a record of which nothing was understood.
        is_understood = self.objects.box or self.labels or self.captions or options.label_column
        self.unknown = [] if is_understood else rest

    def check_flags(self, path: str, names: list[str]) -> None:
        given: dict[str, tuple[str | None, ...]] = {
            "split_column": (self.split,),
            "group_by": (self._options.group_by,),
        }
        given |= {flag: getattr(self._options, flag) for flag in _COLUMN_FLAGS}
        given["label_column"] = tuple(n for n in self._options.label_column if n != "none")
        for flag, wanted in given.items():
            for name in (n for n in wanted if n and {n, keys.COLUMN_PREFIX + n}.isdisjoint(names)):
                raise DataError(
                    f"{path} has no key {name}. Its keys are: {', '.join(names[:60])}.\n"
                    f"Give --{flag} one of those."
                )

    def name(self, values: Values) -> str:
        return "".join(texts(values.get(self.id or "", [])[:1], "the id"))

    def annotations(self, values: Values, place: str) -> AnnotationRow:
        """Returns what a record says. `place` names the record in the message of a stop."""
        self.objects.check_format(place, [values])
        options, cells = self._options, dict[str, str]()
        labels = self._labels(values) if "labels" in options.include else []
        captions = [each for key in self.captions for each in texts(values.get(key, []), key)]
        for name in self._cells:
            held = values.get(name) or values.get(keys.COLUMN_PREFIX + name, [])
            cells[name] = ",".join(texts(held, name))
        return AnnotationRow(
            "",
            split=self._read_split(values, place),
            labels=tuple(dict.fromkeys(labels)),
            objects=tuple(self.objects.read(values)) if options.wants_objects else (),
            captions=tuple(captions) if "captions" in options.include else (),
            group=cells.get(options.group_by or "") or None,
            columns=tuple(sorted((n, cells[n]) for n in options.keep_columns if cells[n])),
        )

    def _read_split(self, values: Values, place: str) -> str | None:
        key = splits.only_column(place, self._splits)
        if not key:
            return None
        held = values.get(key) or values.get(keys.COLUMN_PREFIX + key, [])
        names = self._declared.classes.get(key, {})
        named = [names.get(value, value) if type(value) is int else value for value in held]
        return splits.read_split(",".join(texts(named, key)), key, place)

    def _labels(self, values: Values) -> list[str]:
        if self.labels[1:]:
            return [k for k in self.labels if any(fields.truth(v, k) for v in values.get(k, ()))]
        key = "".join(self.labels)
        if key == keys.LABEL_TEXT and not any(values[key]):
            key = keys.LABEL
        if key and self._declared.hot_width:
            numbers = hot_classes(values.get(key, []), self._declared.hot_width, key)
            names = self._declared.hot_names(key)
            return [fields.class_name(fields.class_by_number(n, names), key) for n in numbers]
        # The answers of a test split are often kept back in this way.
        given = [value for value in values.get(key, ()) if value not in (-1, "", b"")]
        separator = given_separator(self._options)
        is_one_cell = len(given) == 1 and not key.startswith("image/")
        if (separator or is_one_cell) and all(isinstance(value, str | bytes) for value in given):
            parts = [part for text in texts(given, key) for part in label_values(text, separator)]
            given = [part for part in parts if part.strip()]
        # pandas turns whole numbers into floats where some are missing.
        given = [int(each) if type(each) is float and each.is_integer() else each for each in given]
        return [self._declared.class_of(value, key) for value in given]

    def _class_keys(self) -> dict[str, str]:
        """Those that are read, each with the key that has the classes' numbers."""
        label = self.labels[0] if self.labels and "labels" in self._options.include else None
        of_objects = self.objects.label if self._options.wants_objects else None
        pairs = (of_objects, keys.OBJECT_LABEL), (label, keys.LABEL)
        return {key: numbers if key.startswith("image/") else key for key, numbers in pairs if key}

    def numbered_classes(self, values: Values) -> Iterator[tuple[str, int]]:
        """Where a record has both the names and the numbers."""
        for names, numbers in self._class_keys().items():
            pairs = zip(values.get(names, ()), values.get(numbers, ()), strict=False)
            for name, number in pairs if names != numbers else ():
                if name and isinstance(number, int):
                    yield self._declared.class_of(name), number

    def declared_classes(self) -> SourceMetadata:
        declared, numbered = self._declared, self._class_keys().values()
        pairs = [(declared.class_of(n, key), n) for key in numbered for n in declared.names(key)]
        if declared.hot_width and self.labels:
            names = declared.hot_names(self.labels[0])
            pairs = [(fields.class_name(names[number], "a class"), number) for number in names]
        ids = {(name, str(number)) for name, number in pairs}
        return SourceMetadata(declared_classes=dict(reversed(pairs)), category_ids=ids)
