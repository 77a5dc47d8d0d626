"""From work units to part files. Beam carries rows, totals and paths, never pixels."""

import contextlib
from collections.abc import Iterator
from concurrent import futures
from typing import Any, NamedTuple

import pyarrow as pa

from beam_pipeline.curation import duplicates
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.containers import RecordKinds
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.pool import WorkerPool, wants_processes
from beam_pipeline.encoding.units import EncodeContext, EncodedUnit
from beam_pipeline.pipeline import counters, progress_markers
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.pipeline.steps import Outputs, Stateful
from beam_pipeline.sample import tables
from beam_pipeline.selection.units import UnitKey, UnitNumbers, WorkUnit
from beam_pipeline.writing import replaced
from beam_pipeline.writing.identity import WantedDataset
from beam_pipeline.writing.transaction import Transaction
from beam_pipeline.writing.update import Update

_UNITS_PER_REJECT_LIST = 200
_UNITS_TO_PARTITION_AT_ONCE = 20
# Beside the names of `layout.LISTS`, these start the keys of values that are compared.
HASHES, MOVED = "hashes", "moved"


class Conversion(NamedTuple):
    """What every step shares, once a run has begun."""

    transaction: Transaction
    context: EncodeContext
    wanted: WantedDataset
    update: Update | None
    # This is the data set that --overwrite replaces.
    replaced: Stats | None
    # Known once all is encoded.
    kinds: RecordKinds | None = None


class EncodeUnits(Stateful):
    """Encodes each unit that has numbers. It keeps several in flight, so that no core waits.

    It yields `parts` with their `totals`, and what is `to_list`.
    """

    def __init__(self, cores: int, progress: Relay, has_live_counters: bool) -> None:
        self._cores = cores
        self._has_live_counters = has_live_counters
        self._progress = progress

    def start(self) -> None:
        self._pool: WorkerPool | None = None
        self._pending: set[futures.Future[EncodedUnit]] = set()
        self._to_compare: list[pa.Table] = []

    def __call__(self, unit: WorkUnit, *arguments: Any) -> Outputs:
        numbers: dict[UnitKey, UnitNumbers]
        self._conversion, numbers = arguments
        if unit.summary.key not in numbers:
            return
        with self._closing_on_failure():
            if self._pool is None:
                context = self._conversion.context
                self._pool = WorkerPool(context, self._cores, wants_processes(context, self._cores))
            self._pending.add(self._pool.submit(unit, numbers[unit.summary.key]))
            yield from self._collect(leave=self._pool.units_at_once)

    def finish(self) -> Outputs:
        with self._closing_on_failure():
            yield from self._collect(leave=0)
        if self._pool:
            self._pool.close()
        yield from self._partition()

    def _collect(self, leave: int) -> Outputs:
        while len(self._pending) > leave:
            done, self._pending = futures.wait(self._pending, return_when=futures.FIRST_COMPLETED)
            for future in done:
                with self._conversion.transaction.watching_for_conflict():
                    encoded = future.result()
                yield from self._outputs(encoded)

    def _outputs(self, encoded: EncodedUnit) -> Outputs:
        part = encoded.part
        if self._conversion.wanted.options.curation.duplicates == "report":
            yield from (("parts", part.key[0], part), ("totals", encoded.totals))
        else:
            yield "parts", part.key, (part, encoded.totals)
        if encoded.rejects:
            yield (
                "to_list",
                (layout.REJECTED, part.key[1] // _UNITS_PER_REJECT_LIST),
                encoded.rejects,
            )
        if encoded.to_compare is not None:
            self._count(encoded)
            self._to_compare.append(encoded.to_compare)
        if len(self._to_compare) == _UNITS_TO_PARTITION_AT_ONCE:
            yield from self._partition()

    def _partition(self) -> Outputs:
        if not self._to_compare:
            return
        rows, self._to_compare = tables.concat(self._to_compare), []
        images, old = self._conversion.context.images, self._conversion.replaced
        dealt: dict[str, Any] = {layout.DUPLICATES: duplicates.partition(rows, images)}
        if "phash" in rows.column_names:
            dealt[HASHES] = duplicates.partition_hashes(rows, images)
        if old:
            dealt[MOVED] = replaced.partition(rows, old)
        for kind, shares in dealt.items():
            yield from (("to_list", (kind, key), share) for key, share in shares)

    def _count(self, encoded: EncodedUnit) -> None:
        images = encoded.part.rows
        counters.add(counters.IMAGES_DONE, images)
        if encoded.reused:
            counters.add(counters.IMAGES_REUSED, images)
            counters.add(counters.PARTS_REUSED)
        total = self._conversion.context.images
        if self._progress.is_connected:
            self._progress.send(images, total)
        elif not self._has_live_counters:
            progress_markers.leave(self._conversion.transaction, encoded.part.path, images, total)

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._pool:
                self._pool.close(wait=isinstance(error, Exception))
            raise
