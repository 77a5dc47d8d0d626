"""Carries attached columns into a new version of a data set, for the images that are unchanged."""

import logging
from collections.abc import Sequence

import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import attached, columns, image_keys, layout, manifest_files, published
from beam_pipeline.dataset.attached_list import AttachedColumn, AttachedList
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables
from beam_pipeline.writing import attach, value_files
from beam_pipeline.writing.transaction import Transaction
from beam_pipeline.writing.value_files import Offer

_log = logging.getLogger(__name__)


def carry_columns(
    transaction: Transaction, stats: Stats, base: str | None, inputs: Sequence[str]
) -> list[StagedFile]:
    """Stages the attached columns of the data sets that a new one follows, and lists them in it.

    Those are the `base` of an update, the data sets among the `inputs`, and the one that is being
    replaced. Where several have a value for an image, the first counts. `stats` describes the new
    data set, and lists the work files of its manifest. Raises DataError if the new data set has a
    column of its own with the name of an attached one.
    """
    offers_by_name: dict[str, list[Offer]] = {}
    for folder in dict.fromkeys([*filter(None, [base]), *inputs, transaction.output]):
        offers = _input_offers(folder, transaction, stats) if folder in inputs else _offers(folder)
        for name, offer in offers.items():
            is_computed = offer.column.source.kind != "table"
            if is_computed and stats.feature_map and folder == transaction.output:
                # The values may come from the features that are replaced, which no key covers.
                offer.column.files = []
            offers_by_name.setdefault(name, []).append(offer)

    carried: dict[str, AttachedColumn] = {}
    staged = []
    images_by_rule: dict[tuple[str, ...], pa.Table] = {}
    for name, all_offers in offers_by_name.items():
        _check_name(name, all_offers[0].folder, stats, list(carried))
        wanted, agreeing = _agreeing(name, all_offers)
        wanted = wanted.model_copy(update={"shards": stats.shards_digest})
        source = wanted.source
        # A function may have been given a kept column that the new data set lacks.
        if not set(source.inputs) <= {"annotations", *columns.schema_of(stats).names}:
            agreeing = []
            source = source.model_copy(update={"inputs": []})
        rule = (source.kind, *source.inputs)
        if rule not in images_by_rule:
            rows = image_keys.read_rows(transaction.output, stats, source)
            images_by_rule[rule] = pa.concat_tables(rows)
        settled = value_files.settle(transaction, name, wanted, agreeing, images_by_rule[rule])
        carried[name] = settled.column
        staged += settled.staged
    stats.attached = carried
    _warn_of_missing_values(transaction.output, stats)
    if carried:
        listing = AttachedList(columns=carried).to_json()
        staged.append(transaction.stage(layout.ATTACHED_LIST, listing))
    return staged


def _offers(folder: str) -> dict[str, Offer]:
    return {name: Offer(folder, column) for name, column in published.read_attached(folder).items()}


def _input_offers(folder: str, transaction: Transaction, stats: Stats) -> dict[str, Offer]:
    """Returns the columns of an input, apart from those that the flags put into the records.

    A table's values stay with their images even if those are encoded again, and get other hashes.
    """
    in_records = [*(stats.options.get("keep_columns") or ()), stats.target_column]
    offers = {name: offer for name, offer in _offers(folder).items() if name not in in_records}
    if not storage.stat(storage.join(folder, layout.STATS)):
        # `extract` wrote these, with the keys that the images have here.
        return offers
    successors = None
    for name, offer in offers.items():
        source = offer.column.source
        if source.kind != "table":
            continue
        if successors is None:
            rows = image_keys.read_rows(transaction.output, stats, source, ["source"])
            successors = _with_old_ids(pa.concat_tables(rows), folder)
        offers[name] = offer._replace(successors=successors)
    return offers


def _with_old_ids(images: pa.Table, folder: str) -> pa.Table:
    """Adds the `old_id` of each image that was read from the data set in a folder."""
    # `features` imports this module too, and may run where the converter's libraries are absent.
    from beam_pipeline.sources.containers import data_set

    stats = published.read_stats(folder)
    ids = []
    addresses = []
    for rows in manifest_files.read_manifest(folder, stats, ["id", "records"]):
        records = rows["records"].combine_chunks()
        ids.append(rows.select(["id"]).take(compute.list_parent_indices(records)))
        for record in records.flatten().to_pylist():
            addresses.append(tables.as_text(data_set.address_of(folder, record)))
    indexes = tables.find(images["source"], pa.array(addresses, pa.string()))
    return images.append_column("old_id", tables.take(pa.concat_tables(ids), indexes)["id"])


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


def _warn_of_missing_values(folder: str, stats: Stats) -> None:
    """Logs one warning for all the columns that one command fills, and that lack as many values."""
    groups: dict[tuple[str, int], list[str]] = {}
    for name, column in stats.attached.items():
        missing = stats.missing_count(column)
        if missing:
            groups.setdefault((attached.fill_command(folder, column), missing), []).append(name)
    for (command, missing), names in groups.items():
        _log.warning(
            "Images without a value for %s: %s. To fill them in, %s:\n  %s",
            ", ".join(names[:5]) + (" and more" if names[5:] else ""),
            f"{missing:,} of {stats.counts.written:,}",
            "add their rows and run" if stats.attached[names[0]].source.kind == "table" else "run",
            command,
        )
