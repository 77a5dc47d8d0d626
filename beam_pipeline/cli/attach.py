"""Implements `shardwright attach`, which adds columns to a published data set."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.attach import AttachOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

    from beam_pipeline.writing.attach import AttachResult

_ABOUT = """\
Adds columns of numbers, text or arrays to a data set, without touching its shards. They work at
once in fields= and --where, and `update` keeps the values of unchanged images."""
_EXAMPLES = """\
  shardwright attach records --table scores.csv
  shardwright attach records --remove score"""


def main(arguments: list[str]) -> None:
    """Attaches or removes columns, and prints a summary."""
    parser = FlagParser("attach", AttachOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = AttachOptions(**parser.parse_values(arguments))

    from beam_pipeline.api.attach import run
    from beam_pipeline.cli import console

    with console.reporting(options.quiet):
        result = run(options)
    columns = {name: column._asdict() for name, column in result.columns.items()}
    summary = result._asdict() | {"columns": columns}
    console.print_result(options, summary, _describe(result, options.folder))


def _describe(result: "AttachResult", folder: str) -> Iterator["RenderableType"]:
    from rich.text import Text

    from beam_pipeline.tools import tables
    from beam_pipeline.tools.text import counted, printable

    if result.removed:
        yield Text(printable(f"Removed {', '.join(result.removed)} from {folder}"))
        return
    if result.columns:
        table = tables.table("Column", "Type", "Values", "Missing", text_columns=2)
        for name, column in result.columns.items():
            type_name = f"{column.dtype}{list(column.shape) or ''}"
            tables.add_row(table, name, type_name, column.values, column.missing)
        yield from (table, "")
    if result.written:
        yield Text(printable(f"Attached values for {counted(result.written, 'image')} to {folder}"))
    else:
        yield Text(printable(f"{folder} is up to date."))
