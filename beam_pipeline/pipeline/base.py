"""Adds the steps of an update that match each input row with its old row in the base.

The rows pass through three joins: by id, by content hash, and by id again. `selection.lineage`
implements the joins, and gives each table of rows a *route*, which says where it goes next. The
routes are the tags of these steps.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import pyarrow as pa
from apache_beam.pvalue import PCollection

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import FetchOptions, WriteOptions
from beam_pipeline.dataset import manifest_files
from beam_pipeline.encoding.fetch import with_hashes
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs, SideInput
from beam_pipeline.sample import tables
from beam_pipeline.selection import lineage, removals, rules
from beam_pipeline.selection.base import Base
from beam_pipeline.selection.lineage import BY_CONTENT, BY_ID, SETTLED, TO_HASH
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.writing import commit

_SCAN_RESULT_SUM = {"scan_result": ScanResult}

# One of the three joins in `selection.lineage`. It takes the tables of one bucket.
_Join = Callable[[Iterable[pa.Table]], Iterable[lineage.Routed]]


class JoinedWithBase(NamedTuple):
    """The outputs of `join_base`."""

    # The input's rows with the columns of their old rows, and a row for each removed image.
    rows: PCollection
    # The opened `Base`.
    base: SideInput
    # Partial `ScanResult`s that count what the update would lose from the base.
    losses: list[PCollection]


def join_base(
    rows: PCollection, stats: SideInput, config: Config, may_write: bool
) -> JoinedWithBase:
    """Adds the steps that read the base and join its rows with the input's rows.

    `stats` is the input's `SampleStats`. With `may_write`, an update in place first finishes a
    commit that a killed run left in the base.
    """
    keeps_held_out = not config.splits
    opened = steps.once(
        rows.pipeline,
        "OpenBase",
        _open_base,
        config.view(WriteOptions),
        may_write,
        stats,
        keeps_held_out,
        tags=["base", "router", "pieces"],
    )
    base = steps.only_value(opened["base"])
    router = steps.only_value(opened["router"])

    def add_join(
        name: str, join: _Join, inputs: list[PCollection], routes: list[str]
    ) -> steps.Results:
        return steps.for_each_key(
            inputs, name, _join_bucket, join, router, tags=[SETTLED, *routes], sums=_SCAN_RESULT_SUM
        )

    old = steps.for_each_shuffled(
        opened["pieces"], "ReadBase", _read_base, base, config.size_names, router, tags=[BY_ID]
    )
    new = steps.for_each(rows, "PartitionById", _partition_by_id, router, tags=[BY_ID])
    by_id = add_join(
        "JoinById",
        lineage.join_by_id,
        inputs=[old[BY_ID], new[BY_ID]],
        routes=[TO_HASH, BY_CONTENT, BY_ID],
    )
    hashed = steps.for_each_shuffled(
        by_id[TO_HASH],
        "Hash",
        _hash_files,
        config.view(FetchOptions),
        router,
        tags=[SETTLED, BY_CONTENT, BY_ID],
        sums=_SCAN_RESULT_SUM,
    )
    by_content = add_join(
        "JoinByContent",
        lineage.join_by_content,
        inputs=[by_id[BY_CONTENT], hashed[BY_CONTENT]],
        routes=[BY_ID],
    )
    by_id_again = add_join(
        "JoinByIdAgain",
        lineage.join_by_id_again,
        inputs=[by_id[BY_ID], hashed[BY_ID], by_content[BY_ID]],
        routes=[],
    )

    # Any of these steps can be the last one for a row.
    all_results = [by_id, hashed, by_content, by_id_again]
    return JoinedWithBase(
        rows=steps.flatten([results[SETTLED] for results in all_results], "Settled"),
        base=base,
        losses=[results["scan_result"] for results in all_results],
    )


class _Router:
    """Turns the routed tables of a join into the outputs of a step."""

    def __init__(self, row_count: int, keeps_held_out: bool) -> None:
        self._bucket_count = lineage.bucket_count(row_count)
        self._keeps_held_out = keeps_held_out

    def send(self, routed: Iterable[lineage.Routed]) -> Outputs:
        """Yields each table under the tag of its route, with the key that the next step needs.

        For `SETTLED` rows, it also yields the counts of their losses under `scan_result`.
        """
        for route, rows in routed:
            if len(rows) == 0:
                continue
            if route == SETTLED:
                rows = lineage.settle(rows)
                if self._keeps_held_out:
                    yield SETTLED, rules.keep_held_out(rows)
                else:
                    yield SETTLED, rows
                yield "scan_result", removals.count_losses(rows)
            elif route == TO_HASH:
                yield TO_HASH, ANYWHERE, rows
            else:
                join_column = rows["id"] if route == BY_ID else rows["sha256"]
                for bucket, bucket_rows in tables.partition_by_hash(
                    rows, join_column, self._bucket_count
                ):
                    yield route, bucket, bucket_rows


def _open_base(
    options: WriteOptions, may_write: bool, stats: SampleStats, keeps_held_out: bool
) -> Outputs:
    """Opens the base, and yields it under `base` and a `_Router` under `router`.

    Under `pieces`, it yields the pieces in which the base's manifest is read. With `may_write`, an
    update in place first finishes a commit that a killed run left.
    """
    assert options.base
    if may_write and options.is_in_place:
        commit.finish_interrupted(options.output)
    base = Base.open(options.base)
    yield "base", base
    row_count = base.stats.counts.found + base.stats.remembered + stats.total
    yield "router", _Router(row_count, keeps_held_out)
    for piece in manifest_files.independent_pieces(base.stats):
        yield "pieces", ANYWHERE, piece


def _read_base(piece: list[str], base: Base, sizes: tuple[str, ...], router: _Router) -> Outputs:
    """Yields the old rows of one piece of the base under `BY_ID`, keyed by bucket."""
    return router.send((BY_ID, lineage.mark_as_old(rows)) for rows in base.rows(piece, sizes))


def _partition_by_id(rows: pa.Table, router: _Router) -> Outputs:
    """Yields the input's rows under `BY_ID`, keyed by bucket."""
    return router.send([(BY_ID, rows)])


def _join_bucket(_: int, bucket: Iterable[pa.Table], join: _Join, router: _Router) -> Outputs:
    """Runs `join` on one bucket, and yields each table of rows under the tag of its route.

    The tags are `SETTLED` and, depending on the join, `TO_HASH`, `BY_CONTENT` and `BY_ID`. For the
    settled rows, it also yields the counts of their losses under `scan_result`.
    """
    return router.send(join(bucket))


def _hash_files(rows: pa.Table, options: FetchOptions, router: _Router) -> Outputs:
    """Hashes the rows' files, confirms or undoes their matches by id, and yields the rows.

    The tags are `SETTLED`, `BY_CONTENT` and `BY_ID`. For the settled rows, it also yields the
    counts of their losses under `scan_result`.
    """
    return router.send(lineage.confirm_id_matches(with_hashes(rows, options)))
