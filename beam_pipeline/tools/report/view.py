"""Reads one page of the images that match `report --where`."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.config.tools import ReportOptions
from beam_pipeline.dataset import derived_rows
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.sample import tables
from beam_pipeline.tools import matches
from beam_pipeline.tools.report.sheets import Sheet, SplitSheets, grid_for
from beam_pipeline.tools.text import counted

# The page shows these columns of each image anyway.
_ALWAYS_SHOWN = {"id", "split", "labels", "object_labels"}


class ViewPage(NamedTuple):
    """One page of the images that match a condition."""

    where: str
    # The number of matching images in each split, on all pages together.
    counts: dict[str, int]
    # The page's number, counted from 1, and the number of pages.
    number: int
    page_count: int
    # The places of the page's images among all matches, counted from 0.
    span: range
    # One sheet for each split that has images on the page.
    splits: list[SplitSheets]
    # For each id on the page, the values of the columns that the condition uses, as text.
    values: dict[str, dict[str, str]]
    # A class that the condition names. Its boxes are the first to get a tag.
    focus: str | None

    @property
    def match_count(self) -> int:
        """Returns the number of matching images on all pages together."""
        return sum(self.counts.values())


def read_page(options: ReportOptions, stats: Stats, where: str, size: str) -> ViewPage:
    """Returns the page that `--page` asks for, and reads only the records on it.

    Raises an error if no image matches, or if there is no such page.
    """
    if stats.feature_map:
        raise DataError(
            f"{options.folder} holds features, and no images to draw.\n"
            "Use `shardwright inspect --where`, or the data set that they were computed from."
        )
    found = matches.find_some(options.folder, stats, where, ["id", "split", "records"])
    lengths = _record_lengths(found.rows, size)
    pages = cut_pages(lengths, grid_for(stats).most_images, options.max_read)
    if options.page > len(pages):
        raise UsageError(
            f"There is no page {options.page}: the matches fill {counted(len(pages), 'page')}.\n"
            "Give a lower --page."
        )
    span = pages[options.page - 1]
    rows = found.rows[span.start : span.stop]

    counts = matches.count_by_split(found.rows)
    splits = []
    for name, count in matches.count_by_split(rows).items():
        in_split = rows.filter(tables.is_in(rows["split"], [name]))
        records = list(derived_rows.records_of(in_split, options.folder, stats, size))
        sheet = Sheet(name=None, count=counts[name], noun="image", capacity=count, records=records)
        splits.append(SplitSheets(name, [sheet], classes_left_out=0))

    names = [name for name in found.condition_columns if name not in _ALWAYS_SHOWN]
    values = {}
    for row in matches.rows_to_show(rows, stats):
        values[row["id"]] = {name: _short_text(row[name]) for name in names}
    return ViewPage(
        where=where,
        counts=counts,
        number=options.page,
        page_count=len(pages),
        span=span,
        splits=splits,
        values=values,
        focus=next((name for name in stats.classes if f"'{name}'" in where), None),
    )


def cut_pages(lengths: np.ndarray, most_images: int, most_bytes: int) -> list[range]:
    """Divides records of these lengths into consecutive pages that stay within both limits.

    A record that is longer than `most_bytes` gets a page of its own.
    """
    offsets = np.append(0, np.cumsum(lengths))
    pages = []
    start = 0
    while start < len(lengths):
        bytes_so_far = offsets[start + 1 : start + 1 + most_images] - offsets[start]
        count = max(1, int(np.count_nonzero(bytes_so_far <= most_bytes)))
        pages.append(range(start, start + count))
        start += count
    return pages


def _short_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return matches.value_text(value)


def _record_lengths(rows: pa.Table, size: str) -> np.ndarray:
    locations = compute.list_flatten(rows["records"])
    is_at_size = compute.equal(compute.struct_field(locations, "size"), size)
    return tables.numbers(compute.struct_field(locations, "length").filter(is_at_size))
