"""Writes docs/options.md from the option models."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from beam_pipeline.cli import flags
from beam_pipeline.cli.convert import Flags
from beam_pipeline.config import bench, detector, export, features, tools, training
from beam_pipeline.config.base import Options

PAGE = Path(__file__).parents[1] / "docs/options.md"
INTRO = """\
# Options

Generated from the option models by `scripts/regenerate.sh`.

Flags take underscores or hyphens. A switch is `--overwrite`, `--overwrite=true` or
`--overwrite=false`. Separate list items with commas. Where commas are awkward, as in gcloud
parameters, use `+`.
Paths are local or in a [bucket](buckets.md).

`convert`, `update` and `plan` also take Beam's own flags, and `--config FILE`: a YAML
file with a `name: value` line for each option, which flags override.
"""
# A heading, its model, and the model whose options an earlier section has listed.
SECTIONS: list[tuple[str, type[Options], type[Options]]] = [
    ("convert, update and plan", Flags, Options),
    ("inspect DIR", tools.InspectOptions, tools.FolderOptions),
    ("verify DIR", tools.VerifyOptions, tools.FolderOptions),
    ("audit DIR", tools.AuditOptions, tools.FolderOptions),
    ("extract DIR", tools.ExtractOptions, tools.FolderOptions),
    ("diff OLD NEW", tools.DiffOptions, tools.TwoFolders),
    ("report DIR", tools.ReportOptions, tools.FolderOptions),
    ("bench DIR", bench.BenchOptions, tools.FolderOptions),
    ("Devices, for train, evaluate, predict and features", training.DeviceOptions, Options),
    ("train, every kind", training.TrainOptions, training.DeviceOptions),
    ("train classifier", training.ClassifierOptions, training.TrainOptions),
    ("train vae", training.VaeOptions, training.TrainOptions),
    ("train detector", detector.DetectorOptions, training.TrainOptions),
    ("evaluate", training.EvaluateOptions, training.DeviceOptions),
    ("predict", training.PredictOptions, training.DeviceOptions),
    ("features", features.FeaturesOptions, training.DeviceOptions),
    ("export", export.ExportOptions, Options),
]


def rows(model: type[Options], listed: type[Options]) -> Iterator[tuple[str, str, str]]:
    """The group, the name and the table row of each option."""
    for name, field in model.flags().items():
        if (earlier := listed.flags().get(name)) and earlier.default == field.default:
            continue
        usage = f"--{name}" if field.annotation is bool else f"--{name} {flags.metavar(field)}"
        meaning = "Required. " * field.is_required() + flags.meaning(field)
        row = " | ".join(cell.replace("|", r"\|") for cell in (f"`{usage}`", meaning))
        yield flags.group(field), name, f"| {row} |"


def page() -> str:
    lines, header, seen = [INTRO], ["| Flag | Meaning |", "|---|---|"], set[str]()
    for heading, model, listed in SECTIONS:
        lines += [f"## {heading}", ""]
        groups: dict[str, list[str]] = {}
        repeated = []
        for group, name, row in rows(model, listed):
            if row in seen:
                repeated.append(f"`--{name}`")
            else:
                groups.setdefault(group, []).append(row)
                seen.add(row)
        if model is Flags:
            for group, members in groups.items():
                lines += [f"### {group}", "", *header, *members, ""]
        elif groups:
            lines += [*header, *itertools.chain(*groups.values()), ""]
        if repeated:
            lines += [f"As above: {', '.join(repeated)}.", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
