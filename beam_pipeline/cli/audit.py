"""Implements `shardwright audit`, which lists the suspect images of a data set."""

import shlex
from typing import TYPE_CHECKING

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import AuditOptions

if TYPE_CHECKING:
    from rich.table import Table

    from beam_pipeline.tools.audit import Audit

_ABOUT = """\
Reads a data set's manifest, and writes a CSV file of suspect images: duplicates, near-duplicates,
leaks between splits, flawed images, odd boxes and likely wrong labels.
After `attach --backbone`, it also finds cropped, tilted and recoloured copies.
To remove the suspects, delete the rows that are fine and give the file to `update --exclude`."""
_EXAMPLES = """\
  shardwright audit records
  shardwright audit records --where "split = 'train'"
  shardwright audit records --against benchmark"""
_BACKBONE = "hf://timm/resnet18.a1_in1k"


def main(arguments: list[str]) -> None:
    """Audits a data set, writes the suspects to a CSV file, and prints a summary."""
    parser = FlagParser("audit", AuditOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = AuditOptions(**parser.parse_values(arguments))

    from rich.console import RenderableType
    from rich.text import Text

    from beam_pipeline.cli import console
    from beam_pipeline.tools.audit import run_audit
    from beam_pipeline.tools.text import printable

    audit = run_audit(options)
    audit.write(options.output)

    suspect_count = len({suspect.id for suspect in audit.suspects})
    items: list[RenderableType] = []
    if audit.suspects:
        items += [_issue_table(audit), ""]
    for line in _summary_lines(audit, suspect_count, options):
        items.append(Text(printable(line)))
    summary = {
        "images": audit.images,
        "suspects": suspect_count,
        "counts": audit.counts,
        "label_conflicts": audit.label_conflicts,
        "embedded": audit.embedded,
        "notes": audit.notes,
        "output": options.output,
    }
    console.print_result(options, summary, items)


def _issue_table(audit: "Audit") -> "Table":
    """Returns a table with a row for each issue that was found, which names its worst image."""
    from beam_pipeline.tools import tables
    from beam_pipeline.tools.audit import ISSUES

    # Within an issue, the worst suspect comes first.
    worst_id_by_issue: dict[str, str] = {}
    for suspect in audit.suspects:
        worst_id_by_issue.setdefault(suspect.issue, suspect.id)
    table = tables.table("Issue", "Meaning", "Worst", "Images", text_columns=3)
    for issue, worst_id in worst_id_by_issue.items():
        tables.add_row(table, issue, ISSUES[issue], worst_id, audit.counts[issue])
    return table


def _summary_lines(audit: "Audit", suspect_count: int, options: AuditOptions) -> list[str]:
    """Returns lines that count the suspects and label conflicts, and say what to run next."""
    from beam_pipeline.tools.text import counted

    images = counted(audit.images, "image")
    lines = [f"Suspects: {suspect_count:,} of {images}, listed in {options.output}"]
    if audit.label_conflicts:
        lines.append(
            f"Copies with different labels: {audit.label_conflicts:,}, listed as wrong_label"
        )
    if audit.embedded:
        lines.append(f"Compared by embedding too: {counted(audit.embedded, 'image')}")
    elif not audit.notes:
        command = shlex.join(["shardwright", "attach", options.folder, "--backbone", _BACKBONE])
        lines.append(f"To find cropped copies and wrong labels too, first run: {command}")
    lines += audit.notes
    if suspect_count:
        command = shlex.join(["shardwright", "update", options.folder, "--exclude", options.output])
        lines.append(f"Delete the rows that are fine, then run: {command}")
    return lines
