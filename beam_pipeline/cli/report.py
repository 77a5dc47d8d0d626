"""Implements `shardwright report`, which summarizes a data set as an HTML page."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from beam_pipeline import stops, storage
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import ReportOptions
from beam_pipeline.dataset import layout
from beam_pipeline.tools.text import byte_size, counted, printable

if TYPE_CHECKING:
    from beam_pipeline.tools.report.view import ViewPage

_ABOUT = """\
Summarizes a data set as one self-contained HTML page. The page shows annotated images of each split
and class, the class balance, sizes, rejects, duplicates, and Python code that loads the data.
With --where, it shows the images that match a condition instead, a page at a time."""
_EXAMPLES = """\
  shardwright report records
  shardwright report records --where "list_contains(object_labels, 'dog')"
  shardwright report gs://bucket/records --output report.html"""
# How much of an existing file is searched for the mark of a Shardwright report.
_MARK_SEARCH_BYTES = 2**14


def main(arguments: list[str]) -> None:
    """Writes a data set's report, and prints the report's path and size."""
    parser = FlagParser("report", ReportOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = ReportOptions(**parser.parse_values(arguments))

    from rich.text import Text

    from beam_pipeline.cli import console
    from beam_pipeline.tools.report.page import draw_page

    path = options.output or _default_path(options.folder)
    html, view = draw_page(options)
    storage.write(path, html, replace=True)
    result = {"output": path, "bytes": len(html)}
    lines = [f"Wrote {path} ({byte_size(len(html))})."]
    if view:
        result |= {"count": view.match_count, "page": view.number, "pages": view.page_count}
        lines += _page_lines(view)
    console.print_result(options, result, [Text(printable(line)) for line in lines])


def _page_lines(view: "ViewPage") -> Iterator[str]:
    """Yields lines that count the matches, and give the command for the next page if any."""
    matching = counted(view.match_count, "matching image")
    if view.page_count == 1:
        yield f"It shows {matching}."
        return
    yield (
        f"Page {view.number:,} of {view.page_count:,} shows "
        f"{view.span.start + 1:,} to {view.span.stop:,} of {matching}."
    )
    command = stops.current_command()
    if command and view.number < view.page_count:
        yield f"For the next page: {command.with_flags({'page': str(view.number + 1)})}"


def _default_path(folder: str) -> str:
    """Returns the report's path inside the data set, or stops if the user's own file is there."""
    path = storage.join(folder, layout.REPORT)
    mark = layout.REPORT_MARK.encode()
    if storage.stat(path) and mark not in storage.read(path, 0, _MARK_SEARCH_BYTES):
        raise stops.stop(
            f"{path} is not a report that Shardwright wrote.",
            stops.Way("To keep it", {"output": storage.join(folder, "shardwright-report.html")}),
            stops.Way("To replace it", {"output": path}),
        )
    return path
