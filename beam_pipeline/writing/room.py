"""Checks before encoding that the local disk has room for a run, and decides where its parts go.

For a local output, the disk must hold the parts and the shards at the same time. For a bucket, a
run on one machine keeps its parts in a local scratch folder, as far as they fit.
"""

import dataclasses
import logging
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from rich import filesize

from beam_pipeline import storage
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.encoding import trials
from beam_pipeline.encoding.parts import part_stem
from beam_pipeline.encoding.units import EncodeContext
from beam_pipeline.errors import OutputError
from beam_pipeline.selection.size_sampler import SizeSampler
from beam_pipeline.selection.units import UnitSummary, first_numbers
from beam_pipeline.storage import disk, scratch
from beam_pipeline.writing.transaction import Transaction
from beam_pipeline.writing.update import Update

_log = logging.getLogger(__name__)

# This many shards are staged at a time, so that some copy while others wait for the disk. A shard
# for a bucket lies complete in the temporary folder until it is uploaded.
SHARDS_AT_ONCE = 4
# The largest factor by which a source file can grow. The worst case is a JPEG stored as PNG.
_MAX_GROWTH = 20
# An upper bound on the bytes that an image or an object adds, apart from the encoded pixels.
_MAX_METADATA_BYTES = 2000
# The bytes of an image's rows, in its part and in the manifest.
_ROW_BYTES = 500
# No image is encoded for an estimate if the worst case fits on the disk this many times.
_AMPLE_ROOM_FACTOR = 4
# An estimate from a sample is given a margin of this many standard errors.
_STANDARD_ERRORS = 3
# Its upper bound grows by this factor too, because a small sample may miss rare large images.
_OUTLIER_FACTOR = 1.25


class ByteEstimate(NamedTuple):
    """An estimated number of bytes, with a lower and an upper bound."""

    least: float
    likely: float
    most: float

    def times(self, factor: float) -> "ByteEstimate":
        """Returns the estimate with all three numbers multiplied by the factor."""
        return ByteEstimate(factor * self.least, factor * self.likely, factor * self.most)


# How large an update's mean record may be, relative to the base's mean record.
_RELATIVE_TO_BASE = ByteEstimate(least=0.8, likely=1, most=1.25)


@dataclasses.dataclass(frozen=True)
class Workload:
    """The work that a run is about to do, as far as it decides the disk space needed."""

    options: WriteOptions
    context: EncodeContext
    units: Sequence[UnitSummary]
    sampler: SizeSampler
    update: Update | None
    cores: int

    @property
    def share_to_encode(self) -> float:
        """Returns the fraction of the images whose records cannot be copied from a base."""
        return 1 - self.context.copied / self.context.images

    def record_bytes(self, free: int) -> ByteEstimate:
        """Returns an estimate of all records' bytes, only as precise as `free` bytes require.

        If the worst case fits easily, that is the estimate. Otherwise the estimate comes from the
        base's records, or from encoding a sample of the images.
        """
        context = self.context
        worst_case = self._worst_case_bytes()
        if _AMPLE_ROOM_FACTOR * worst_case < free:
            return ByteEstimate(least=0, likely=worst_case, most=worst_case)
        if self.update and context.copied:
            old = self.update.base.stats
            bytes_per_image = sum(shard.record_bytes for shard in old.shards) / old.counts.written
            return _RELATIVE_TO_BASE.times(bytes_per_image * context.images)
        trial_results = trials.run_trials(self.sampler, context.spec, self.cores)
        likely, standard_error = trials.total_bytes(trial_results)
        margin = _STANDARD_ERRORS * standard_error
        most = _OUTLIER_FACTOR * (likely + margin) + _ROW_BYTES * context.images
        return ByteEstimate(least=likely - margin, likely=likely, most=most)

    def _worst_case_bytes(self) -> float:
        """Returns a generous estimate of the bytes of all records, without reading any image."""
        context = self.context
        encode_options = context.spec.options
        pixels_per_image = sum(size.width * size.height for size in encode_options.image_size)
        image_bytes = pixels_per_image * context.images * encode_options.channels
        if not image_bytes:
            # The images keep their own sizes.
            image_bytes = _MAX_GROWTH * context.source_bytes
        return image_bytes + _MAX_METADATA_BYTES * (context.images + context.objects)

    def part_stems(self) -> set[str]:
        """Returns the start of the file name of each part that this run needs."""
        spec_digest = self.context.spec.digest
        numbers = first_numbers(self.units)
        return {part_stem(spec_digest, unit.digest, numbers[unit.key].first) for unit in self.units}


def make_room(transaction: Transaction, work: Workload, on_one_machine: bool) -> Transaction:
    """Prepares the local disk for a run, and returns the transaction to continue with.

    If room is short, it deletes the work files that other commands left for the same output. It
    raises OutputError if a local output's disk is still too small. For a bucket, the returned
    transaction may keep its parts in a local folder.
    """
    if not storage.is_remote(transaction.output):
        _make_room_in_output(transaction, work)
        return transaction
    if on_one_machine:
        folder = transaction.local_folder()
        if folder:
            return _with_local_parts(transaction, work, folder)
    return transaction


def _make_room_in_output(transaction: Transaction, work: Workload) -> None:
    """Raises OutputError if the output's disk is too small, and warns if it may fill.

    If room may run short, it first deletes the work files of other commands, unless the run would
    be refused even then.
    """
    reusable_bytes, other_files = _find_earlier_work(transaction.folder, work, transaction)
    room = disk.free_bytes(transaction.output) + reusable_bytes
    # The three shares are fractions of the bytes of all records.
    encoded_share = work.share_to_encode
    # A shard that --append keeps is only a link, which takes no room.
    shards_share = encoded_share if work.options.append else 1
    records = work.record_bytes(room)
    # If the input is a data set, the parts may only point at its records.
    parts_share = 0 if work.sampler.has_stored_images else encoded_share
    needed = records.times(parts_share + shards_share)

    may_run_short = room < records.most * (encoded_share + shards_share)
    if may_run_short and other_files:
        room += sum(other_files.values())
        # If the run is refused even with that room, the other commands keep their files.
        if room >= needed.least:
            _log.info("Removing %d work files of other commands, to make room.", len(other_files))
            transaction.discard(other_files)
            room = disk.free_bytes(transaction.output) + reusable_bytes

    shortage = (
        f"{transaction.output} needs room for about {_format_bytes(needed.likely)} of work files "
        f"and shards, and its disk has {_format_bytes(room)}."
    )
    if room < needed.least:
        raise OutputError(
            f"{shortage}\nFree {_format_bytes(needed.likely - room)}, or choose another --output "
            "or a smaller --image_size. With a bucket as --output, a small disk will do."
        )
    if room < needed.likely:
        _log.warning("%s If it fills, free some and run the same command again.", shortage)


def _with_local_parts(transaction: Transaction, work: Workload, folder: str) -> Transaction:
    """Returns a transaction that writes parts to a local folder, while its disk has room."""
    disk.remove_dead_drafts(folder)
    options = work.options
    half_of_room = scratch.bytes_to_keep_free(folder)
    record_bytes = work.record_bytes(2 * half_of_room).most
    part_bytes = record_bytes * work.share_to_encode
    shard_bytes = record_bytes / options.num_shards if options.num_shards else options.shard_size
    # Shards wait for their upload in the temporary folder, which is most likely on the same disk.
    waiting_shard_bytes = min(record_bytes, SHARDS_AT_ONCE * shard_bytes)
    least_free = max(half_of_room, waiting_shard_bytes)
    reusable_bytes, other_files = _find_earlier_work(folder, work, transaction)

    def parts_fit() -> bool:
        return disk.free_bytes(folder) + reusable_bytes - part_bytes >= least_free

    if not parts_fit():
        # No commit names a part, so the worst effect is that a run which is still alive fails.
        for path in other_files:
            storage.delete(path)
    if not parts_fit():
        # Leave room for the parts that are being written when the limit is reached.
        most_images = max(unit.images for unit in work.units if not unit.is_left_out)
        largest_part_bytes = part_bytes * most_images / work.context.images
        least_free += min(part_bytes, largest_part_bytes * (work.cores + 1))
        _log.info(
            "%s may lack room for all parts. The rest will go by way of the bucket, which is "
            "slower. Set %s to a folder on a larger disk.",
            posixpath.dirname(posixpath.dirname(folder)),
            scratch.VARIABLE,
        )
    return dataclasses.replace(transaction, local_parts=folder, least_free=round(least_free))


def _find_earlier_work(
    folder: str, work: Workload, transaction: Transaction
) -> tuple[int, dict[str, int]]:
    """Looks at the work files that earlier runs left in the folder.

    Returns the total bytes of the files that this run can reuse, and the size of every other file
    by its path.
    """
    entries = [entry for entry in storage.walk(folder) if not entry.name.endswith(".tmp")]
    needed_stems = work.part_stems() if entries else set()
    reusable_paths = transaction.reusable_paths()
    reusable_bytes = 0
    other_files = {}
    for entry in entries:
        path = storage.join(folder, entry.name)
        stem = posixpath.basename(entry.name).removesuffix(".part").partition("-")[0]
        if path in reusable_paths or stem in needed_stems:
            reusable_bytes += entry.size
        elif entry.name.startswith(("parts/", "staged/")):
            other_files[path] = entry.size
    return reusable_bytes, other_files


def _format_bytes(size: float) -> str:
    return filesize.decimal(round(size))
