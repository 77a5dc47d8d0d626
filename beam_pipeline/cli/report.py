"""`shardwright report`"""

from beam_pipeline import stops, storage
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import ReportOptions
from beam_pipeline.dataset import layout
from beam_pipeline.tools.text import byte_size, printable

_ABOUT = """\
Draws a data set as one self-contained HTML page: pictures of each split and class with their
annotations, class balance, sizes, rejects, duplicates, and the Python that loads it."""
_EXAMPLES = """\
  shardwright report records
  shardwright report gs://bucket/records --output report.html"""


def main(arguments: list[str]) -> None:
    parser = FlagParser("report", ReportOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = ReportOptions(**parser.values(arguments))

    from rich.text import Text

    from beam_pipeline.cli import console
    from beam_pipeline.tools.report.page import draw_page

    path = options.output or _default_path(options.folder)
    page = draw_page(options)
    storage.write(path, page, replace=True)
    said = Text(f"Wrote {printable(path)} ({byte_size(len(page))}).")
    console.conclude(options, {"output": path, "bytes": len(page)}, [said], ())


def _default_path(folder: str) -> str:
    """Returns the page's place in the data set, unless a file of the user's is there."""
    path = storage.join(folder, layout.REPORT)
    if storage.stat(path) and layout.REPORT_MARK.encode() not in storage.read(path, 0, 2**14):
        raise stops.stop(
            f"{path} is not a report that Shardwright wrote.",
            stops.Way("To keep it", {"output": storage.join(folder, "shardwright-report.html")}),
            stops.Way("To replace it", {"output": path}),
        )
    return path
