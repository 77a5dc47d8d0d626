"""The step that encodes work units into part files.

The pixels go straight to storage. Beam carries only rows, totals and paths.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any, NamedTuple

import pyarrow as pa

from beam_pipeline.curation import copies, duplicates
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.containers import RecordKinds
from beam_pipeline.dataset.manifest import HASH_COLUMNS
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.pool import WorkerPool, wants_processes
from beam_pipeline.encoding.units import EncodeContext, EncodedUnit
from beam_pipeline.pipeline import counters, progress_markers
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.pipeline.steps import Outputs, Stateful
from beam_pipeline.sample import tables
from beam_pipeline.selection.units import LEFT_OUT, UnitKey, UnitNumbers, WorkUnit
from beam_pipeline.writing import replaced
from beam_pipeline.writing.identity import WantedDataset
from beam_pipeline.writing.transaction import Transaction
from beam_pipeline.writing.update import Update

_UNITS_PER_REJECT_LIST = 200
_UNITS_TO_PARTITION_AT_ONCE = 20

# A value under the tag `to_list` has the key `(kind, bucket)`. The kind is one of `layout.LISTS`,
# or this one, whose values are compared but not written to a list.
# They are old and new rows, in which the images that --overwrite moves are counted.
MOVED = "moved"


class Conversion(NamedTuple):
    """The state that all steps share once the run has opened its output."""

    transaction: Transaction
    context: EncodeContext
    wanted: WantedDataset
    # None if the run has no base.
    update: Update | None
    # The stats of the data set that --overwrite replaces, if there is one.
    replaced: Stats | None
    # Whether the images that --splits divides are the input's training images.
    divides_training: bool
    # What the records hold. This is None until all units are encoded.
    kinds: RecordKinds | None = None


def rows_to_list(rows: pa.Table, conversion: Conversion) -> Outputs:
    """Yields encoded rows with their final splits under `to_list`, once for each comparison."""
    partitions = {layout.DUPLICATES: duplicates.partition(rows, conversion.context.images)}
    if conversion.replaced:
        partitions[MOVED] = replaced.partition(rows, conversion.replaced)
    for kind, buckets in partitions.items():
        for bucket, bucket_rows in buckets:
            yield "to_list", (kind, bucket), bucket_rows


class _SharedPool:
    """Lends one `WorkerPool` to all the bundles that encode at the same time in a process.

    Prism runs eight bundles at once. With a pool each, their threads would queue for the GIL.
    """

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._lock = threading.Lock()
        self._borrowers = 0

    def borrow(self, context: EncodeContext) -> WorkerPool:
        """Returns the pool, and starts one if nobody else has borrowed it."""
        with self._lock:
            if not self._borrowers:
                processes = wants_processes(context, self._cores)
                self._pool = WorkerPool(context, self._cores, processes)
            self._borrowers += 1
            return self._pool

    def give_back(self, wait: bool) -> None:
        """Closes the pool if this was its last borrower. With `wait`, running units end first."""
        with self._lock:
            self._borrowers -= 1
            if not self._borrowers:
                self._pool.close(wait)


class EncodeUnits(Stateful):
    """A step function that encodes work units, several at a time so that no core waits.

    Its outputs are:
        parts: The `Part` of each unit, keyed by split.
        totals: The `WriteStats` of each unit.
        to_list: Rejects and the rows to compare, for `lists.make_list`.

    If the run acts on copies, `curate` finishes those outputs, and only the rejects are as above:
        parts: `(part, totals)`, keyed by unit.
        hashes: Rows with perceptual hashes, keyed by bucket.
        to_curate: Each unit's rows to compare, all under one key.
    """

    def __init__(self, cores: int, progress: Relay, has_live_counters: bool) -> None:
        """Takes the number of cores to use if the step runs in the process that builds the graph.

        Any other process is one of a runner's workers, and has one core.
        """
        shared = _SharedPool(cores)
        self._shared_here = Relay(lambda: shared)
        self._pool: WorkerPool | None = None
        # Whether the caller can read Beam's counters while the job runs, as on Dataflow.
        self._has_live_counters = has_live_counters
        self._progress = progress

    def start(self) -> None:
        """Resets the state. The pool is borrowed only when a unit needs it."""
        self._shared: _SharedPool = self._shared_here.send() or _SharedPool(cores=1)
        self._pending: set[futures.Future[EncodedUnit]] = set()
        self._to_compare: list[pa.Table] = []

    def __call__(self, unit: WorkUnit, *arguments: Any) -> Outputs:
        """Submits a unit to the pool, and yields the outputs of the units that have finished.

        The arguments are the `Conversion` and the `UnitNumbers` of each unit. A unit without
        numbers is skipped, which is how an output that is up to date avoids all encoding.
        """
        numbers: dict[UnitKey, UnitNumbers]
        self._conversion, numbers = arguments
        if unit.summary.key not in numbers:
            return
        with self._closing_pool_on_failure():
            if self._pool is None:
                self._pool = self._shared.borrow(self._conversion.context)
            self._pending.add(self._pool.submit(unit, numbers[unit.summary.key]))
            # A unit waits for each worker, so that none is idle while this thread is busy.
            yield from self._collect(max_pending=2 * self._pool.units_at_once - 1)

    def finish(self) -> Outputs:
        """Waits for the remaining units, yields their outputs, and gives the pool back."""
        with self._closing_pool_on_failure():
            yield from self._collect(max_pending=0)
        self.close()
        yield from self._flush_rows_to_compare()

    def close(self, wait: bool = True) -> None:
        """Cancels this bundle's queued units, and gives the pool back."""
        if self._pool:
            self._pool = None
            for future in self._pending:
                future.cancel()
            self._shared.give_back(wait)

    def _collect(self, max_pending: int) -> Outputs:
        """Yields the outputs of finished units, until at most `max_pending` are in the pool."""
        while len(self._pending) > max_pending:
            done, self._pending = futures.wait(self._pending, return_when=futures.FIRST_COMPLETED)
            for future in done:
                with self._conversion.transaction.watching_for_conflict():
                    encoded = future.result()
                yield from self._outputs_of(encoded)

    def _outputs_of(self, encoded: EncodedUnit) -> Outputs:
        """Yields a finished unit's `parts`, `totals` and `to_list` values, and reports progress.

        The class's docstring describes them. Rows to compare are held back until enough units have
        finished.
        """
        part = encoded.part
        split, unit_number = part.key
        rows = encoded.to_compare
        if self._acts_on_copies:
            yield "parts", part.key, (part, encoded.totals)
            without_hashes = [name for name in rows.column_names if name not in HASH_COLUMNS]
            yield "to_curate", 0, rows.select(without_hashes)
        else:
            yield "parts", split, part
            yield "totals", encoded.totals
        if encoded.rejects:
            list_number = unit_number // _UNITS_PER_REJECT_LIST
            yield "to_list", (layout.REJECTED, list_number), encoded.rejects
        if split not in LEFT_OUT:
            self._report_progress(encoded)
        self._to_compare.append(rows)
        if len(self._to_compare) == _UNITS_TO_PARTITION_AT_ONCE:
            yield from self._flush_rows_to_compare()

    @property
    def _acts_on_copies(self) -> bool:
        return self._conversion.wanted.options.curation.acts_on_copies

    def _flush_rows_to_compare(self) -> Outputs:
        """Yields the collected rows in buckets, under `to_list` or under `hashes`."""
        if not self._to_compare:
            return
        rows = tables.concat(self._to_compare)
        self._to_compare = []
        if not self._acts_on_copies:
            yield from rows_to_list(rows, self._conversion)
        elif "phash" in rows.column_names:
            for key, bucket_rows in copies.partition_hashes(rows, self._conversion.context.images):
                yield "hashes", key, bucket_rows

    def _report_progress(self, encoded: EncodedUnit) -> None:
        """Adds a unit's images to Beam's counters, and tells the caller that they are done.

        It uses the relay if that is connected. Otherwise it writes a progress marker, unless the
        caller can read the counters.
        """
        images = encoded.part.rows
        counters.add(counters.IMAGES_DONE, images)
        if encoded.reused:
            counters.add(counters.IMAGES_REUSED, images)
            counters.add(counters.PARTS_REUSED)
        total = self._conversion.context.images
        if self._progress.is_connected:
            self._progress.send(images, total)
        elif not self._has_live_counters:
            progress_markers.write(self._conversion.transaction, encoded.part.path, images, total)

    @contextlib.contextmanager
    def _closing_pool_on_failure(self) -> Iterator[None]:
        """Gives the pool back if the `with` block raises an exception, and raises it again."""
        try:
            yield
        except BaseException as error:
            # An interrupt does not wait for the units that are still running.
            self.close(wait=isinstance(error, Exception))
            raise
