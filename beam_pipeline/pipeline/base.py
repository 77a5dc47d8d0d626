"""Joins the rows with those of a base. `selection.lineage` has the steps."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from apache_beam.pvalue import PCollection

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import FetchOptions, WriteOptions
from beam_pipeline.dataset import manifest_files
from beam_pipeline.encoding.fetch import with_hashes
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs, Side
from beam_pipeline.sample import tables
from beam_pipeline.selection import lineage, removals, rules
from beam_pipeline.selection.base import Base
from beam_pipeline.selection.lineage import BY_CONTENT, BY_ID, SETTLED, TO_HASH
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.writing import commit


def join_base(
    rows: PCollection, stats: Side, config: Config, may_write: bool
) -> tuple[PCollection, Side, list[PCollection]]:
    """Returns the rows with their old ones, the `Base`, and findings of what that would lose."""
    pipeline, options = rows.pipeline, config.view(WriteOptions)
    keeps_held_out, sums = not config.splits, {"scan_result": ScanResult}
    opened = steps.once(
        pipeline,
        "OpenBase",
        _open,
        options,
        may_write,
        stats,
        keeps_held_out,
        tags=["base", "router", "pieces"],
    )
    base, router = steps.one(opened["base"]), steps.one(opened["router"])
    old = steps.spread(
        opened["pieces"], "ReadBase", _read, base, config.size_names, router, tags=[BY_ID]
    )
    new = steps.for_each(rows, "DealById", _partition, router, tags=[BY_ID])

    def add_join(
        name: str, step: Any, inputs: list[PCollection], *routes: str
    ) -> dict[str, PCollection]:
        return steps.for_each_key(
            inputs, name, _join_bucket, step, router, tags=[SETTLED, *routes], sums=sums
        )

    first = add_join(
        "MeetById", lineage.join_by_id, [old[BY_ID], new[BY_ID]], TO_HASH, BY_CONTENT, BY_ID
    )
    fetching, tags = config.view(FetchOptions), [SETTLED, BY_CONTENT, BY_ID]
    hashed = steps.spread(first[TO_HASH], "Hash", _hash, fetching, router, tags=tags, sums=sums)
    unmatched = [first[BY_CONTENT], hashed[BY_CONTENT]]
    second = add_join("MeetByContent", lineage.join_by_content, unmatched, BY_ID)
    unmatched = [first[BY_ID], hashed[BY_ID], second[BY_ID]]
    meetings = first, hashed, second, add_join("MeetByIdAgain", lineage.join_by_id_again, unmatched)
    settled = steps.united([each[SETTLED] for each in meetings], "Settled")
    return settled, base, [each["scan_result"] for each in meetings]


class _Router:
    """Sends rows on to the next step of the join."""

    def __init__(self, rows: int, keeps_held_out: bool) -> None:
        self._buckets, self._keeps_held_out = lineage.bucket_count(rows), keeps_held_out

    def send(self, routed: Iterable[lineage.Routed]) -> Outputs:
        for route, rows in routed:
            if not len(rows):
                continue
            if route == SETTLED:
                rows = lineage.settle(rows)
                yield SETTLED, rules.keep_held_out(rows) if self._keeps_held_out else rows
                yield "scan_result", removals.count_losses(rows)
            elif route == TO_HASH:
                yield TO_HASH, ANYWHERE, rows
            else:
                column = rows["id" if route == BY_ID else "sha256"]
                yield from (
                    (route, *share) for share in tables.by_hash(rows, column, self._buckets)
                )


def _open(
    options: WriteOptions, may_write: bool, stats: SampleStats, keeps_held_out: bool
) -> Outputs:
    assert options.base
    if may_write and options.is_in_place:
        commit.settle(options.output)
    base = Base.open(options.base)
    yield "base", base
    yield (
        "router",
        _Router(base.stats.counts.found + base.stats.remembered + stats.total, keeps_held_out),
    )
    yield from (
        ("pieces", ANYWHERE, each) for each in manifest_files.independent_pieces(base.stats)
    )


def _read(piece: list[str], base: Base, sizes: tuple[str, ...], router: _Router) -> Outputs:
    return router.send((BY_ID, lineage.as_old(rows)) for rows in base.rows(piece, sizes))


def _partition(rows: pa.Table, router: _Router) -> Outputs:
    return router.send([(BY_ID, rows)])


def _join_bucket(_: int, bucket: Iterable[pa.Table], step: Any, router: _Router) -> Outputs:
    return router.send(step(bucket))


def _hash(rows: pa.Table, options: FetchOptions, router: _Router) -> Outputs:
    return router.send(lineage.sort_out(with_hashes(rows, options)))
