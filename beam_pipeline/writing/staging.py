"""Writes a planned shard as a staged file, by copying byte ranges and verifying them."""

import itertools
from typing import Any

from beam_pipeline import storage
from beam_pipeline.dataset import containers, layout, side_files
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.containers import RecordKinds
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.writing.shards import ShardPlan
from beam_pipeline.writing.span_reader import stretches
from beam_pipeline.writing.transaction import Transaction


def stage_shard(
    transaction: Transaction, plan: ShardPlan, kinds: RecordKinds | None = None
) -> list[Shard | StagedFile]:
    """Stages one shard, and returns its `Shard`, its `StagedFile`, and that of its index, if any.

    `kinds` is needed for a container that declares the types of its records, such as Parquet.
    Raises DataError if a part or a shard that it copies from is damaged.
    """
    staged, index = _adopt(transaction, plan) or _copy(transaction, plan, kinds)
    container = containers.of(plan.path)
    index_name = layout.index_path(plan.path) if plan.indexed else None
    # The records' bytes are recorded separately only if the file is not just those records.
    has_other_bytes = container.write or container.trailer
    shard = Shard(
        path=plan.path,
        split=plan.split,
        size=plan.size,
        count=plan.records,
        bytes=staged.size,
        crc32c=staged.crc32c,
        index=index_name,
        frames=plan.bytes if has_other_bytes else None,
    )
    results: list[Shard | StagedFile] = [shard, staged]
    if index_name:
        results.append(transaction.stage(index_name, index))
    return results


def _adopt(transaction: Transaction, plan: ShardPlan) -> tuple[StagedFile, bytes] | None:
    """Stages an unchanged shard of the base without reading it.

    Returns the staged file and the bytes of its index, or None if the shard must be copied.
    """
    old = plan.same_as
    if not old:
        return None
    source = plan.spans[0]
    index = b""
    if plan.indexed:
        old_index_path = source.path.removesuffix(old.path) + layout.index_path(old.path)
        if not storage.stat(old_index_path):
            return None
        index = storage.read(old_index_path)
    path = transaction.adopt(plan.path, source.path, source.version)
    if not path:
        return None
    return StagedFile(name=plan.path, path=path, size=old.bytes, crc32c=old.crc32c), index


def _copy(
    transaction: Transaction, plan: ShardPlan, kinds: RecordKinds | None
) -> tuple[StagedFile, bytes]:
    """Writes a shard from its spans, and returns the staged file and the bytes of its index.

    Every byte is verified on its way through, so a published shard is intact.
    """
    container = containers.of(plan.path)
    parse_payloads = container.framing.payloads
    payload_lengths: list[int] = []

    def write(file: Any) -> None:
        """Writes the shard's records to `file`, and verifies them on the way."""
        # The transaction may call this function twice.
        payload_lengths.clear()
        if container.write and kinds:
            # This container has a file format of its own, so each record is written again.
            payloads = itertools.chain.from_iterable(
                stretch.parse(parse_payloads) for stretch in stretches(plan.spans)
            )
            container.write(file, payloads, kinds)
            return
        for stretch in stretches(plan.spans):
            if stretch.crc and not plan.indexed:
                stretch.copying_to(file).verify_crc()
            elif container.add_checksums:
                for record in stretch.parse(container.add_checksums):
                    file.write(record)
            else:
                payload_lengths.extend(stretch.copying_to(file).verify_frames())
        file.write(container.trailer)

    staged = transaction.stage_written(plan.path, write)
    index = side_files.record_index(payload_lengths) if plan.indexed else b""
    return staged, index
