"""Implements `shardwright extract`, which writes a data set's images as files."""

from typing import Any

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import ExtractOptions

_ABOUT = """\
Writes a data set's images as files: in class folders, or with COCO or YOLO annotations. They are
the stored images byte for byte, or the original files with --from_sources.
It prints the command that converts them back, with their ids, splits, folds, groups and columns."""
_EXAMPLES = """\
  shardwright extract records --output photos
  shardwright extract records --output yolo --format yolo
  shardwright extract records --output to_relabel --from_sources
  shardwright extract records --output check --split validation --draw
  shardwright extract records --output small --where "source_width < 200"
  shardwright extract records --output two --format coco --ids cats/1.jpg,cats/2.jpg"""


def _read_input(config: Any) -> Any:
    """Reads a data set's input again. Beam is imported only if that is needed."""
    from beam_pipeline.pipeline.reread import read_input

    return read_input(config)


def main(arguments: list[str]) -> None:
    """Extracts a data set's images, and prints the command that converts them back."""
    parser = FlagParser("extract", ExtractOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = ExtractOptions(**parser.parse_values(arguments))

    from rich.text import Text

    from beam_pipeline.cli import console
    from beam_pipeline.tools.extract import extract
    from beam_pipeline.tools.text import counted, printable

    with console.reporting(options.quiet) as progress:
        result = extract(options, progress, _read_input)
    lines = [f"Wrote {counted(result.images, 'image')} to {options.output} ({result.format})."]
    if not options.draw:
        lines.append(f"To convert them back: {result.convert_back}")
    if result.update:
        lines.append(f"To update the data set after you have edited them: {result.update}")
    console.print_result(options, result._asdict(), [Text(printable(line)) for line in lines])
