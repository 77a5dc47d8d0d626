"""`shardwright report`"""

from beam_pipeline import storage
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

    from beam_pipeline.tools.report.page import draw_page

    page = draw_page(options)
    path = options.output or storage.join(options.folder, layout.REPORT)
    storage.write(path, page, replace=True)
    print(f"Wrote {printable(path)} ({byte_size(len(page))}).")
