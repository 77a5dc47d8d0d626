"""Implements `shardwright attach`, which adds columns to a published data set."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from beam_pipeline.cli import model_run
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.attach import AttachOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

    from beam_pipeline.writing.attach import AttachResult

_ABOUT = """\
Adds columns of numbers, text or arrays to a data set, without touching its shards. They work at
once in fields= and --where, and `update` keeps the values of unchanged images. A function or a
backbone gets only the images that have no value yet.
Beam's own flags (--runner, --project, --region, ...) are passed on."""
_EXAMPLES = """\
  shardwright attach records --table scores.csv
  shardwright attach records --function score.py:sharpness
  shardwright attach records --backbone hf://timm/resnet18.a1_in1k
  shardwright attach records --remove score"""


def main(arguments: list[str]) -> None:
    """Attaches or removes columns, and prints a summary."""
    parser = FlagParser("attach", AttachOptions, _ABOUT, _EXAMPLES)
    parser.usage = "shardwright attach DIR [options]"
    values, beam_options = model_run.parse(parser, AttachOptions, arguments, bare="folder")
    options = AttachOptions(**values)

    from beam_pipeline.cli import console

    with contextlib.ExitStack() as stack:
        if options.function or options.backbone:
            runs_user_code = bool(options.function)
            stack.enter_context(model_run.running(beam_options, runs_user_code))
        from beam_pipeline.api.attach import run
        from beam_pipeline.writing.attach import AttachResult

        progress = stack.enter_context(console.reporting(options.quiet))
        if options.as_json:
            # What the user's function prints must not spoil the JSON.
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        result = run(options, beam_options, progress)
    if not isinstance(result, AttachResult):
        console.print_job(options, result)
        return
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
