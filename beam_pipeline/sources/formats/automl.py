"""Reads AutoML's CSV, which has no header. `table` uses this module for any table without one.

A row may start with the name of a split, and then has an image with either labels or one box:

    TRAIN,gs://bucket/a.jpg,cat,indoors
    TRAIN,gs://bucket/b.jpg,dog,0.1,0.2,,,0.7,0.8,,
"""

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
    """Yields a row for each line, then a warning if UNASSIGNED images will end up in train."""
    has_unassigned = False
    for line, cells in delimited.rows(file, dialect):
        if cells[0].lower() == "unassigned":
            has_unassigned = True
        try:
            split, image_path, annotation = _divide_row(cells)
            row = AnnotationRow(uri=image_path, origin=file.path, line=line, row=line, split=split)
            if not _looks_like_box(annotation):
                labels = [fields.class_name(cell, "a label") for cell in annotation if cell]
                if "labels" in options.include:
                    row = row._replace(labels=tuple(labels))
            elif options.wants_objects:
                row = row._replace(objects=(_parse_box(annotation, dialect, options),))
        except ParseError as error:
            raise error.at(file.path, line) from None
        yield row
    if has_unassigned and not options.splits:
        advice = "Divide them with --splits train:0.8,validation:0.1,test:0.1."
        yield Diagnostics(warnings={f"UNASSIGNED images went to train. {advice}"})


def _divide_row(cells: list[str]) -> tuple[str | None, str, list[str]]:
    """Returns a row's split, its image's path, and the cells that annotate the image."""
    first, second = [*cells, ""][:2]
    rest = cells[2:]
    starts_with_split = first.lower() in ("", "unassigned") or split_named(first)
    is_image_second = delimited.names_image(second) and not delimited.names_image(first)
    if is_image_second and not starts_with_split and not any(rest):
        # The row is a label followed by an image.
        return None, fields.path(second, "the image"), [first]

    is_image_later = any(map(delimited.names_image, rest))
    if is_image_later and not any(map(delimited.names_image, cells[:2])):
        raise ParseError(
            "its image is in neither of the first two columns", "Give the file a header."
        )
    if starts_with_split or is_image_second:
        return fields.split(first, "the set"), fields.path(second, "the image"), rest
    return None, fields.path(first, "the image"), cells[1:]


def _looks_like_box(cells: list[str]) -> bool:
    """Returns whether the cells after the image are meant as a box, rather than as labels.

    The test is generous, so that a damaged box causes an error and is not read as a list of labels.
    """
    has_gap_between_corners = len(cells) > 5 and cells[3:5] == ["", ""] and any(cells[5:])
    has_label_last = len(cells) == 5 and all(map(fields.is_number, cells[:4]))
    if has_gap_between_corners or has_label_last:
        return True
    # A few whole numbers may be labels, but four numbers or any fraction are coordinates.
    numbers = [cell for cell in cells[1:] if fields.is_number(cell)]
    return len(numbers) >= 4 or not all(map(str.isdecimal, numbers))


def _parse_box(cells: list[str], dialect: Dialect, options: SourceOptions) -> Box:
    """Returns the box for a label and four corners, of which the second and fourth may be empty."""
    # The two empty cells of the fourth corner may be missing.
    label, *values = [*cells, "", ""]
    if len(cells) < 7 or any(values[8:]):
        raise ParseError("its numbers are not a box as AutoML writes it", _BOX_FIX)
    has_two_corners = not any(values[2:4] + values[6:8])
    coordinates = values[:2] + values[4:6] if has_two_corners else values[:8]
    points = tuple(fields.number(value, "a corner", dialect.decimal_comma) for value in coordinates)
    corners = points if has_two_corners else fields.bounds(points)
    relative = options.box_units != "pixels"
    return Box(fields.class_name(label, "the label"), corners, relative)
