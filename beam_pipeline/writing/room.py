"""Before a run encodes: whether the local disk has room for it, and where its parts go."""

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

# Some copy while others wait for the disk. To a bucket, each waits whole in the temporary folder.
SHARDS_AT_ONCE = 4
# A JPEG that is stored as PNG grows the most.
_MOST_GROWTH = 20
# What a record has beside its picture, and its rows in a part and in the manifest.
_MOST_BYTES_BESIDE, _BYTES_PER_ROW = 2000, 500


class ByteEstimate(NamedTuple):
    """An estimate, and its bounds."""

    least: float
    likely: float
    most: float

    def times(self, factor: float) -> "ByteEstimate":
        return ByteEstimate(*(factor * each for each in self))


@dataclasses.dataclass(frozen=True)
class Workload:
    options: WriteOptions
    context: EncodeContext
    units: Sequence[UnitSummary]
    sampler: SizeSampler
    update: Update | None
    cores: int

    @property
    def share_to_encode(self) -> float:
        return 1 - self.context.copied / self.context.images

    def record_bytes(self, free: int) -> ByteEstimate:
        """Of the whole data set. No image is tried where any outcome would fit four times."""
        context, stored = self.context, self.context.spec.options
        pixels = sum(size.width * size.height for size in stored.image_size) * context.images
        most: float = pixels * stored.channels or _MOST_GROWTH * context.source_bytes
        most += _MOST_BYTES_BESIDE * (context.images + context.objects)
        if 4 * most < free:
            return ByteEstimate(0, most, most)
        if self.update and context.copied:
            old = self.update.base.stats
            each = sum(shard.record_bytes for shard in old.shards) / old.counts.written
            return ByteEstimate(0.8, 1, 1.25).times(each * context.images)
        likely, error = trials.total_bytes(
            trials.run_trials(self.sampler, context.spec, self.cores)
        )
        # A draw of few may have missed the rare large ones.
        most = 1.25 * (likely + 3 * error) + _BYTES_PER_ROW * context.images
        return ByteEstimate(likely - 3 * error, likely, most)

    def part_stems(self) -> set[str]:
        digest, numbers = self.context.spec.digest, first_numbers(self.units)
        return {part_stem(digest, u.digest, numbers[u.key].first) for u in self.units}


def _spelt(size: float) -> str:
    return filesize.decimal(round(size))


def make_room(transaction: Transaction, work: Workload, on_one_machine: bool) -> Transaction:
    """Raises OutputError if the output's disk is too small."""
    if not storage.is_remote(transaction.output):
        _check_output(transaction, work)
    elif on_one_machine and (folder := transaction.local_folder()):
        return _with_local_parts(transaction, work, folder)
    return transaction


def _check_output(transaction: Transaction, work: Workload) -> None:
    reusable, others = _left_in(transaction.folder, work, transaction)
    free = disk.free_bytes(transaction.output)
    built = work.share_to_encode
    # A shard that --append keeps is a link.
    shards = built if work.options.append else 1
    records = work.record_bytes(free + reusable)
    # Parts may only point at the records of an input that is a data set.
    parts = 0 if work.sampler.has_stored_images else built
    needed, room = records.times(parts + shards), free + reusable
    if room < records.most * (built + shards) and others:
        room += sum(others.values())
        # A run that is refused anyway costs the others nothing.
        if room >= needed.least:
            _log.info("Removing %d work files of other commands, to make room.", len(others))
            transaction.discard(others)
            room = disk.free_bytes(transaction.output) + reusable
    said = (
        f"{transaction.output} needs room for about {_spelt(needed.likely)} of work files "
        f"and shards, and its disk has {_spelt(room)}."
    )
    if room < needed.least:
        raise OutputError(
            f"{said}\nFree {_spelt(needed.likely - room)}, or choose another --output or a "
            "smaller --image_size. With a bucket as --output, a small disk will do."
        )
    if room < needed.likely:
        _log.warning("%s If it fills, free some and run the same command again.", said)


def _with_local_parts(transaction: Transaction, work: Workload, folder: str) -> Transaction:
    disk.remove_dead_drafts(folder)
    half, options = scratch.least_free(folder), work.options
    records = work.record_bytes(2 * half).most
    parts = records * work.share_to_encode
    shard = records / options.num_shards if options.num_shards else options.shard_size
    # Shards wait for their upload in the temporary folder, most likely on the same disk.
    floor = max(half, min(records, SHARDS_AT_ONCE * shard))
    reusable, others = _left_in(folder, work, transaction)
    if disk.free_bytes(folder) + reusable - parts < floor:
        # No commit names a part, so at worst a run that is still alive fails.
        for path in others:
            storage.delete(path)
    if disk.free_bytes(folder) + reusable - parts < floor:
        largest = (
            parts
            * max(unit.images for unit in work.units if not unit.is_left_out)
            / work.context.images
        )
        floor += min(parts, largest * (work.cores + 1))
        _log.info(
            "%s may lack room for all parts. The rest will go by way of the bucket, which is "
            "slower. Set %s to a folder on a larger disk.",
            posixpath.dirname(posixpath.dirname(folder)),
            scratch.VARIABLE,
        )
    return dataclasses.replace(transaction, local_parts=folder, least_free=round(floor))


def _left_in(folder: str, work: Workload, transaction: Transaction) -> tuple[int, dict[str, int]]:
    """The bytes of earlier work that this run can use, and the size of each other file."""
    found = [each for each in storage.walk(folder) if not each.name.endswith(".tmp")]
    stems, staged = work.part_stems() if found else set(), transaction.reusable_paths()
    reusable, others = 0, {}
    for entry in found:
        path, name = storage.join(folder, entry.name), posixpath.basename(entry.name)
        if path in staged or name.removesuffix(".part").partition("-")[0] in stems:
            reusable += entry.size
        elif entry.name.startswith(("parts/", "staged/")):
            others[path] = entry.size
    return reusable, others
