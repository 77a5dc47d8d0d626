"""`shardwright audit`"""

import shlex

from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.tools import AuditOptions

_ABOUT = """\
Lists duplicates, near-duplicates, leaks between splits, junk, odd boxes and likely wrong labels,
from the manifest. Delete the rows that are fine, and give the file to `update --exclude`."""
_EXAMPLES = """\
  shardwright audit records
  shardwright audit records --against benchmark --features records-features"""


def main(arguments: list[str]) -> None:
    parser = FlagParser("audit", AuditOptions, _ABOUT, _EXAMPLES, positional="folder")
    options = AuditOptions(**parser.values(arguments))

    from rich.text import Text

    from beam_pipeline.cli import console
    from beam_pipeline.tools import tables
    from beam_pipeline.tools.audit import ISSUES, run_audit
    from beam_pipeline.tools.text import counted, printable

    found = run_audit(options.folder, options.against, options.features)
    found.write(options.output)
    grid, worst = (
        tables.table("Issue", "Meaning", "Worst", "Images", text_columns=3),
        dict[str, str](),
    )
    for suspect in found.suspects:
        worst.setdefault(suspect.issue, suspect.id)
    for issue, name in worst.items():
        tables.add_row(grid, issue, ISSUES[issue], name, found.counts[issue])
    suspects = len({each.id for each in found.suspects})
    lines = [
        f"Suspects: {suspects:,} of {counted(found.images, 'image')}, listed in {options.output}"
    ]
    if found.label_conflicts:
        lines.append(
            f"Twins with different labels: {found.label_conflicts:,}, listed as wrong_label"
        )
    if suspects:
        command = shlex.join(["shardwright", "update", options.folder, "--exclude", options.output])
        lines.append(f"Delete the rows that are fine, then run: {command}")
    summary = {"images": found.images, "suspects": suspects, "counts": found.counts}
    summary |= {"label_conflicts": found.label_conflicts, "output": options.output}
    shown = [*((grid, "") if worst else ()), *(Text(printable(line)) for line in lines)]
    console.conclude(options, summary, shown, ())
