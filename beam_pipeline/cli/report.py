"""Implements `shardwright report`, which summarizes a data set as an HTML page."""

from beam_pipeline import stops, storage
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import ReportOptions
from beam_pipeline.dataset import layout
from beam_pipeline.tools.text import byte_size, printable

_ABOUT = """\
Summarizes a data set as one self-contained HTML page. The page shows annotated images of each split
and class, the class balance, sizes, rejects, duplicates, and Python code that loads the data."""
_EXAMPLES = """\
  shardwright report records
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
    page = draw_page(options)
    storage.write(path, page, replace=True)
    message = Text(f"Wrote {printable(path)} ({byte_size(len(page))}).")
    console.print_result(options, {"output": path, "bytes": len(page)}, [message])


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
