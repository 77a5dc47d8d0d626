"""AutoML's CSV, which has no header: `[SET,] URI [,LABEL]...`, or a label and a box."""

from collections.abc import Iterator

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.formats.parsing.delimited import Dialect
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import Diagnostics, ScanNote

_BOX_FIX = (
    "A box is LABEL,xmin,ymin,,,xmax,ymax,, or a label and four corners. "
    "For any other order, give the file a header."
)


def read(
    file: TextFile, dialect: Dialect, options: SourceOptions
) -> Iterator[AnnotationRow | ScanNote]:
    unassigned = False
    for line, cells in delimited.rows(file, dialect):
        unassigned |= cells[0].lower() == "unassigned"
        try:
            split, name, rest = _parts(cells)
            row = AnnotationRow(name, file.path, line, line, split)
            if not _is_box(rest):
                labels = [fields.class_name(cell, "a label") for cell in rest if cell]
                yield row._replace(labels=tuple(labels) if "labels" in options.include else ())
            elif options.wants_objects:
                yield row._replace(objects=(_instance(rest, dialect, options),))
            else:
                yield row
        except ParseError as parse_error:
            raise parse_error.at(file.path, line) from None
    if unassigned and not options.splits:
        advice = "Divide them with --splits train:0.8,validation:0.1,test:0.1."
        yield Diagnostics(warnings={f"UNASSIGNED images went to train. {advice}"})


def _parts(cells: list[str]) -> tuple[str | None, str, list[str]]:
    first, second = [*cells, ""][:2]
    is_set = first.lower() in ("", "unassigned") or split_named(first)
    is_second = delimited.names_image(second) and not delimited.names_image(first)
    if is_second and not is_set and not any(cells[2:]):
        return None, fields.path(second, "the image"), [first]
    if any(map(delimited.names_image, cells[2:])) and not any(
        map(delimited.names_image, cells[:2])
    ):
        raise ParseError(
            "its image is in neither of the first two columns", "Give the file a header."
        )
    if is_set or is_second:
        return fields.split(first, "the set"), fields.path(second, "the image"), cells[2:]
    return None, fields.path(first, "the image"), cells[1:]


def _is_box(cells: list[str]) -> bool:
    """Generous, so that a damaged box is an error and not a list of labels."""
    numbers = [cell for cell in cells[1:] if fields.is_number(cell)]
    has_gap = len(cells) > 5 and cells[3:5] == ["", ""] and any(cells[5:])
    has_class_last = len(cells) == 5 and all(map(fields.is_number, cells[:4]))
    return has_gap or has_class_last or len(numbers) >= 4 or not all(map(str.isdecimal, numbers))


def _instance(cells: list[str], dialect: Dialect, options: SourceOptions) -> Box:
    label, *values = [*cells, "", ""]
    if len(cells) < 7 or any(values[8:]):
        raise ParseError("its numbers are not a box as AutoML writes it", _BOX_FIX)
    two_corners = not any(values[2:4] + values[6:8])
    given = values[:2] + values[4:6] if two_corners else values[:8]
    points = tuple(fields.number(value, "a corner", dialect.decimal_comma) for value in given)
    box = points if two_corners else fields.bounds(points)
    return Box(fields.class_name(label, "the label"), box, options.box_units != "pixels")
