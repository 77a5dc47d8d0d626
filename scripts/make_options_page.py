"""Writes docs/options.md from the option models."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic.fields import FieldInfo

from beam_pipeline.cli import flags
from beam_pipeline.cli.convert import Flags
from beam_pipeline.config import attach, bench, detector, export, features, tools, training
from beam_pipeline.config.base import Options

PAGE = Path(__file__).parents[1] / "docs/options.md"
INTRO = """\
# Options

This page lists every flag of every command. `shardwright COMMAND --help` prints the same text. The
page is generated from the code by `scripts/regenerate.sh`, so do not edit it by hand.

{contents}

## How to write a flag

- You can write a name with underscores or with hyphens: `--image_size` or `--image-size`.
- A flag that is shown without a value is a switch, and is off unless its row says otherwise. Turn
  it on with `--overwrite` or `--overwrite=true`, and off with `--overwrite=false`.
- Separate the items of a list with commas. Where commas are awkward, as in gcloud parameters, use
  `+`.
- A path can be local or in a [bucket](buckets.md).
"""
TABLE_HEADER = ["| Flag | Meaning |", "|---|---|"]
# A longer list of choices would squeeze the table's second column, so it moves to that column.
LONGEST_PLACEHOLDER = 40
# Nearly every command has these flags, so they follow its own.
LAST_GROUP = "Printing"
# These are written without a flag, as each section's first sentence shows.
POSITIONAL = {*tools.FolderOptions.flags(), *tools.TwoFolders.flags()}


class Section(NamedTuple):
    """The flags of one command, or those that several commands share."""

    heading: str
    about: str
    model: type[Options]
    # The model whose options are left out, because `about` says where to find them.
    listed: type[Options] = Options


DEVICE_FLAGS = "It also takes the [flags for devices](#devices)."
TRAIN_FLAGS = "It also takes the [flags of every kind](#train) and [those for devices](#devices)."
SECTIONS = [
    Section(
        "convert, update and plan",
        "`convert` [turns images into a data set](inputs.md), `update` [brings a data set up to "
        "date](updating.md), and `plan` [previews](inspecting.md#preview-a-conversion) either.\n\n"
        "All three take the flags below, and Beam's own flags too. They also take `--config FILE`, "
        "which is a YAML file with a `name: value` line for each option. A flag on the command "
        "line overrides the file.",
        Flags,
    ),
    Section(
        "inspect",
        "`shardwright inspect DIR` [shows what a data set holds]"
        "(inspecting.md#see-what-a-data-set-holds).",
        tools.InspectOptions,
    ),
    Section(
        "report",
        "`shardwright report DIR` [draws a data set](inspecting.md#look-at-the-images) as a web "
        "page.",
        tools.ReportOptions,
    ),
    Section(
        "verify",
        "`shardwright verify DIR` [checks a data set for damage]"
        "(inspecting.md#check-a-data-set-for-damage).",
        tools.VerifyOptions,
    ),
    Section(
        "audit",
        "`shardwright audit DIR` [lists suspect images](cleaning.md), such as copies, leaks and "
        "wrong labels.",
        tools.AuditOptions,
    ),
    Section(
        "diff",
        "`shardwright diff OLD NEW` [compares two data sets](updating.md#diff).",
        tools.DiffOptions,
    ),
    Section(
        "extract",
        "`shardwright extract DIR` [writes a data set's images and annotations](extract.md) as "
        "ordinary files.",
        tools.ExtractOptions,
    ),
    Section(
        "bench",
        "`shardwright bench DIR` [measures how fast](feeding.md#check-a-machine) this machine "
        "reads a data set.",
        bench.BenchOptions,
    ),
    Section(
        "Devices",
        "`train`, `evaluate`, `predict` and `features` all take these flags, which choose [where "
        "a model runs](accelerators.md).",
        training.DeviceOptions,
    ),
    Section(
        "train",
        "`shardwright train KIND` [trains a model](training.md). Every kind of model takes these "
        "flags, and [those for devices](#devices).",
        training.TrainOptions,
        training.DeviceOptions,
    ),
    Section(
        "train classifier",
        f"This trains [a classifier or a regression](training.md). {TRAIN_FLAGS}",
        training.ClassifierOptions,
        training.TrainOptions,
    ),
    Section(
        "train vae",
        f"This trains [an autoencoder](training.md#train-an-autoencoder). {TRAIN_FLAGS}",
        training.VaeOptions,
        training.TrainOptions,
    ),
    Section(
        "train detector",
        f"This trains [a detector](detector.md). {TRAIN_FLAGS}",
        detector.DetectorOptions,
        training.TrainOptions,
    ),
    Section(
        "evaluate",
        f"`evaluate` [scores a model](training.md#evaluate-a-model). {DEVICE_FLAGS}",
        training.EvaluateOptions,
        training.DeviceOptions,
    ),
    Section(
        "predict",
        f"`predict` [runs a model on images](training.md#predict). {DEVICE_FLAGS}",
        training.PredictOptions,
        training.DeviceOptions,
    ),
    Section(
        "attach",
        "`shardwright attach DIR` [adds columns](attach.md) to a data set. With `--function` or "
        "`--backbone`, it takes Beam's own flags, and `--batch_size` and `--workers` of the "
        "[flags for devices](#devices). The rest of those apply to `--backbone`.",
        attach.AttachOptions,
        training.DeviceOptions,
    ),
    Section(
        "features",
        "`features` writes a backbone's output for each image as a new data set. "
        f"{DEVICE_FLAGS} Beam's own flags are passed on.",
        features.FeaturesOptions,
        training.DeviceOptions,
    ),
    Section(
        "export",
        "`export` [writes a model](export.md) for a phone or a server.",
        export.ExportOptions,
    ),
]


def as_markdown(help_text: str) -> str:
    """Returns a help text with the flags that it names as code, and its asterisks as they are."""
    # The odd pieces are code already.
    pieces = help_text.split("`")
    for index in range(0, len(pieces), 2):
        escaped = pieces[index].replace("*", r"\*")
        pieces[index] = re.sub(r"--\w+", r"`\g<0>`", escaped)
    return "`".join(pieces)


def row(name: str, field: FieldInfo) -> str:
    """Returns the table row of one option."""
    meaning = as_markdown(flags.meaning(field))
    if field.is_required():
        meaning = f"Required. {meaning}"
    placeholder = flags.metavar(field)
    if field.annotation is bool:
        usage = f"--{name}"
    elif len(placeholder) > LONGEST_PLACEHOLDER:
        usage = f"--{name} CHOICE"
        choices = ", ".join(f"`{choice}`" for choice in placeholder.split("|"))
        meaning += f" The choices are {choices}."
    else:
        usage = f"--{name} {placeholder}"
    cells = [cell.replace("|", r"\|") for cell in (f"`{usage}`", meaning)]
    return f"| {' | '.join(cells)} |"


def section_lines(section: Section) -> Iterator[str]:
    """Yields a section's lines. Only `convert` has so many flags that they need subheadings."""
    listed = section.listed.flags()
    rows_by_group: dict[str, list[str]] = {}
    for name, field in section.model.flags().items():
        is_listed = name in listed and listed[name].default == field.default
        if not is_listed and name not in POSITIONAL:
            rows_by_group.setdefault(flags.group(field), []).append(row(name, field))

    yield from [f"## {section.heading}", "", section.about, ""]
    if section.model is Flags:
        for group, rows in rows_by_group.items():
            yield from [f"### {group}", "", *TABLE_HEADER, *rows, ""]
        return
    yield from TABLE_HEADER
    for group in sorted(rows_by_group, key=lambda group: group == LAST_GROUP):
        yield from rows_by_group[group]
    yield ""


def link_to(section: Section) -> str:
    """Returns a link to a section of the page."""
    anchor = section.heading.lower().replace(",", "").replace(" ", "-")
    return f"[{section.heading}](#{anchor})"


def page() -> str:
    """Returns the whole page."""
    lines = [INTRO.format(contents=" ·\n".join(map(link_to, SECTIONS)))]
    for section in SECTIONS:
        lines += section_lines(section)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
