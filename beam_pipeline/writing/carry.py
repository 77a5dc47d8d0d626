"""Carries attached columns into a new version of a data set, for the images that are unchanged."""

import logging
from collections.abc import Sequence

import pyarrow as pa

from beam_pipeline.dataset import attached, columns, image_keys, layout, published
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.stats import AttachedColumn, AttachedList, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.writing import attach, value_files
from beam_pipeline.writing.transaction import Transaction
from beam_pipeline.writing.value_files import Offer

_log = logging.getLogger(__name__)


def carry_columns(
    transaction: Transaction, stats: Stats, folders: Sequence[str]
) -> list[StagedFile]:
    """Stages the columns that are attached in these folders, and sets `stats.attached`.

    `stats` describes the new data set, and lists the work files of its manifest. Where several
    folders have a value for an image, the first one counts. Raises DataError if the new data set
    has a column of its own with the name of an attached one.
    """
    offers_by_name: dict[str, list[Offer]] = {}
    for folder in dict.fromkeys(folders):
        for name, column in published.read_attached(folder).items():
            offers_by_name.setdefault(name, []).append(Offer(folder, column))
    carried: dict[str, AttachedColumn] = {}
    staged = []
    images_by_rule: dict[tuple[str, ...], pa.Table] = {}
    for name, offers in offers_by_name.items():
        _check_name(name, offers[0].folder, stats, list(carried))
        wanted, offers = _agreeing(name, offers)
        wanted = wanted.model_copy(update={"shards": stats.shards_digest})
        source = wanted.source
        # A function may have been given a kept column that the new data set lacks.
        if not set(source.inputs) <= {"annotations", *columns.schema_of(stats).names}:
            offers = []
            source = source.model_copy(update={"inputs": []})
        rule = (source.kind, *source.inputs)
        if rule not in images_by_rule:
            rows = image_keys.read_rows(transaction.output, stats, source)
            images_by_rule[rule] = pa.concat_tables(rows)
        settled = value_files.settle(transaction, name, wanted, offers, images_by_rule[rule])
        carried[name] = settled.column
        staged += settled.staged
        _warn_of_missing_values(transaction.output, name, settled.column, stats)
    stats.attached = carried
    if carried:
        staged.append(
            transaction.stage(layout.ATTACHED_LIST, AttachedList(columns=carried).to_json())
        )
    return staged


def _check_name(name: str, folder: str, stats: Stats, others: list[str]) -> None:
    problem = columns.name_problem(name, stats, others)
    if problem:
        raise DataError(
            f"The attached column {name!r} of {folder} cannot be kept, because {problem}.\n"
            "Leave the new column out, or first remove the attached one:\n"
            f"  {attach.remove_command(folder, name)}"
        )


def _agreeing(name: str, offers: list[Offer]) -> tuple[AttachedColumn, list[Offer]]:
    """Returns the offers whose values can share a column with the first one's, and that column."""
    wanted = offers[0].column
    agreeing = []
    for offer in offers:
        common = wanted.holding(offer.column)
        if common and offer.column.source.agrees(wanted.source):
            wanted = common
            agreeing.append(offer)
        else:
            _log.warning(
                "The column %r of %s is left out, because that of %s was made in another way.",
                name,
                offer.folder,
                offers[0].folder,
            )
    return wanted, agreeing


def _warn_of_missing_values(folder: str, name: str, column: AttachedColumn, stats: Stats) -> None:
    missing = stats.counts.written - column.count
    if missing:
        _log.warning(
            "The attached column %r has no value for %s of the %s images. To fill it, run:\n  %s",
            name,
            f"{missing:,}",
            f"{stats.counts.written:,}",
            attached.fill_command(folder, column),
        )
