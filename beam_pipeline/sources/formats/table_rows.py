"""One row of a table, by the meanings of its columns."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import Fault
from beam_pipeline.sources.formats.table_columns import Columns
from beam_pipeline.sources.layout.columns import labels, splits
from beam_pipeline.sources.rows import AnnotationRow


@dataclass(frozen=True)
class RowParser:
    path: str
    columns: Columns
    options: SourceOptions
    decimal_comma: bool
    class_names: tuple[str, ...]

    def parse(self, row: dict[str, Any], line: int) -> AnnotationRow:
        columns, options = self.columns, self.options
        kept = ((name, self._kept(row, column)) for name, column in columns.kept)
        is_absent = fields.whole(str(row.get(columns.confidence or ""))) == "0"
        has_labels = not columns.box and "labels" in options.include and not is_absent
        sides = [row.get(name) for name in columns.size]
        return AnnotationRow(
            fields.path(row.get(columns.image), columns.image),
            self.path,
            line,
            line,
            split=self._split(row, line),
            labels=tuple(self._labels(row)) if has_labels else (),
            objects=tuple(self._objects(row)) if columns.box and options.wants_objects else (),
            captions=tuple(self._captions(row)) if "captions" in options.include else (),
            declared=fields.declared_size(sides),
            group=fields.text(row.get(columns.group), columns.group) or None
            if columns.group
            else None,
            columns=tuple((name, value) for name, value in kept if value),
        )

    def declared_classes(self) -> list[str]:
        """Returns the classes that the columns name. They count even if no row has them."""
        width = self.columns.hot_width
        if width:
            return list(self.class_names or map(str, range(width)))
        return sorted(self.columns.hot)

    def _split(self, row: dict[str, Any], line: int) -> str | None:
        if not (column := self.columns.split):
            return None
        return splits.read_split(row.get(column), column, f"{self.path}, line {line}")

    def _kept(self, row: dict[str, Any], column: str) -> str:
        value = fields.text(row.get(column), column)
        return value.replace(",", ".") if self.decimal_comma and fields.is_number(value) else value

    def _captions(self, row: dict[str, Any]) -> Iterator[str]:
        for column in self.columns.captions:
            value = row.get(column)
            each = value if isinstance(value, list) else [value]
            yield from filter(None, (fields.text(caption, column) for caption in each))

    def _labels(self, row: dict[str, Any]) -> list[str]:
        column, separator = self.columns.label, self.columns.label_separator
        if not column:
            return [name for name in sorted(self.columns.hot) if _is_set(row.get(name), name)]
        values = labels.label_values(row.get(column), separator)
        if self.columns.hot_width:
            numbers = labels.hot_classes(values, self.columns.hot_width, column)
            return [fields.class_by_number(number, self.class_names) for number in numbers]
        return [self._class(each, column) for each in values if fields.text(each, column)]

    def _class(self, value: Any, column: str) -> str:
        """Hugging Face stores classes as numbers, and their names elsewhere."""
        if type(value) is int and not any(map(str.isdecimal, self.class_names)):
            return fields.class_by_number(value, self.class_names)
        return fields.whole(fields.class_name(value, column))

    def _objects(self, row: dict[str, Any]) -> Iterator[Box]:
        columns, boxes = self.columns, self._boxes(row)
        classes = self._labels(row) if columns.label or columns.hot else ["object"] * len(boxes)
        if boxes and len(classes) != len(boxes):
            raise Fault(f"its boxes ({len(boxes)}) and classes ({len(classes)}) do not pair up")
        for label, box in zip(classes, boxes, strict=False):
            yield Box(label, fields.corners(box, columns.box_format), columns.relative)

    def _boxes(self, row: dict[str, Any]) -> list[list[float]]:
        names = self.columns.box
        values = [row.get(name) for name in names]
        if all(value in (None, "", []) for value in values):
            return []
        if names[1:]:
            lists = [value if isinstance(value, list) else [value] for value in values]
            if len(set(map(len, lists))) > 1:
                raise Fault(f"the lists in {', '.join(names)} differ in length")
            boxes = [list(box) for box in zip(*lists, strict=True)]
        elif isinstance(values[0], str):
            found = (re.findall(r"[^\s,;\[(]+", each) for each in re.split(r"[\])]", values[0]))
            boxes = list(filter(None, found))
        else:
            whole = fields.listed(values[0], names[0])
            boxes = whole if isinstance(whole[0], list) else [whole]
        return [self._numbers(fields.listed(box, names[0])) for box in boxes]

    def _numbers(self, box: list[Any]) -> list[float]:
        names = itertools.cycle(self.columns.box)
        return [fields.number(value, next(names), self.decimal_comma) for value in box]


def _is_set(value: Any, column: str) -> bool:
    """CelebA writes -1 for no."""
    return str(value) not in ("-1", "-1.0") and fields.truth(value, column)
