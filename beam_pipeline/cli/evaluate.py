"""Implements `shardwright evaluate`, which scores a trained model."""

import sys
from typing import Any

from rich.table import Table

from beam_pipeline import storage
from beam_pipeline.cli import console, predict, train
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.training import EvaluateOptions
from beam_pipeline.errors import UsageError
from beam_pipeline.tools import tables
from beam_pipeline.tools.text import printable
from beam_pipeline.training import model_folder

_ABOUT = "Scores a classifier or a detector on a labelled split. --report shows its mistakes."
_EXAMPLES = """\
  shardwright evaluate --model_dir model --data records
  shardwright evaluate --model_dir detector --data records --split test --report scores.html"""
_CLASSES_PRINTED = 20


def main(arguments: list[str]) -> None:
    """Scores a model on a split, prints the scores, and writes the `--report` page if asked."""
    parser = FlagParser("evaluate", EvaluateOptions, _ABOUT, _EXAMPLES)
    options = EvaluateOptions(**parser.parse_values(arguments))
    card = model_folder.read_card(options.model_dir)
    if card.kind == "vae":
        raise UsageError(
            f"{options.model_dir} holds a VAE, which knows no labels.\n"
            "`shardwright predict` gives each image's error."
        )
    scores = predict.run_model("evaluate", options, card)
    # When several hosts run this command, only the chief prints and writes.
    if not scores.pop("is_chief"):
        return
    scores["where"] = options.where
    if options.report:
        from beam_pipeline.tools.report.evaluation import draw_evaluation

        page = draw_evaluation(scores, options.model_dir, options.data)
        storage.write(options.report, page, replace=True)
        print(printable(f"Wrote {options.report}."), file=sys.stderr)
    del scores["mistakes"]
    if options.as_json:
        console.print_json(scores)
    elif card.target:
        print(train.format_scores(scores))
    else:
        print(train.format_scores(scores), end="\n\n")
        console.show([_weakest_classes_table(scores["by_class"])])


def _weakest_classes_table(by_class: dict[str, dict[str, Any]]) -> Table:
    """Returns a table of the classes with the lowest scores, the worst first.

    The figures of a class are a count and then its scores. Classes are ranked by their first score,
    and a class whose first score is None is left out.
    """
    rows = []
    for name, figures in by_class.items():
        count, *scores = figures.values()
        if scores[0] is not None:
            rows.append((name, count, scores))
    rows.sort(key=lambda row: row[2][0])

    figure_names = next(iter(by_class.values()))
    table = tables.table("class", *figure_names)
    for name, count, scores in rows[:_CLASSES_PRINTED]:
        tables.add_row(table, name, count, *(f"{score:.3f}" for score in scores))
    if len(rows) > _CLASSES_PRINTED:
        tables.add_row(table, f"and {len(rows) - _CLASSES_PRINTED:,} better ones")
    return table
