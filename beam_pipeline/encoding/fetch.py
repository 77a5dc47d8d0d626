"""Reads the files of one sample: its image, its class mask and any records to reuse.

A read that fails raises StorageError. It never rejects the image, which may well be sound.
"""

import base64
import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.config.views import FetchOptions
from beam_pipeline.dataset import containers, example, framing, keys, manifest
from beam_pipeline.dataset.manifest import STORED
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.encoding.parts import Span
from beam_pipeline.errors import DamagedMemberError
from beam_pipeline.sample import Blob, Reject, Sample, hashing, tables
from beam_pipeline.selection.lineage import is_from_data_set
from beam_pipeline.sources.containers.record_parts import CLASS_MASK_PART, IMAGE_PART, read_record
from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.storage import members
from beam_pipeline.storage.members import Locator, MemberReader


class StoredRecords(NamedTuple):
    """The existing records, in a base or in an input data set, that hold a sample's image."""

    # The records' manifest row. It has a `fit` only if they are in the input. They are then the
    # sample's source, and supply its annotations too.
    row: dict[str, Any]
    # Where the record of each size lies.
    spans: list[Span]

    @classmethod
    def from_rows(cls, stored: pa.Table) -> list[Self]:
        """Returns one instance for each manifest row, which must have its `spans`."""
        return [cls(row, list(map(_to_span, row["spans"]))) for row in tables.dicts(stored)]

    @property
    def has_source_stats(self) -> bool:
        """Returns whether the row has what `stats.json` needs to know about the source file.

        A row that was derived from a record, for lack of a manifest, does not.
        """
        return self.row["stat_moments"] is not None


def _to_span(location: dict[str, Any]) -> Span:
    start = location["offset"]
    end = start + location["length"]
    return Span(path=location["path"], start=start, end=end, version=location["version"])


@dataclass
class Fetched:
    """The bytes that were read for one sample."""

    # The source file. Empty if it was not read, because `stored` has all that is needed.
    image: bytes
    # The class mask file. Empty if there is none, or if it is over --max_file_bytes.
    class_mask: bytes
    _sha256: str = ""
    stored: StoredRecords | None = None
    # The records that `stored` points at, one for each size: as they were read, and parsed.
    serialized_records: Sequence[bytes] = ()
    records: Sequence[Record] = ()

    @property
    def sha256(self) -> str:
        """Returns the source file's hash, from the stored row or else computed on first use."""
        if not self._sha256:
            self._sha256 = hashlib.sha256(self.image).hexdigest()
        return self._sha256


def fetch(
    sample: Sample, options: FetchOptions, stored: StoredRecords | None = None
) -> Fetched | Reject:
    """Reads a sample's files, and the `stored` records if there are any.

    Returns a reject if the sample has a known problem, is over --max_file_bytes, or is a damaged
    member of a container. Raises DataError if a stored record is damaged.
    """
    max_bytes = options.max_file_bytes
    if sample.problem:
        return Reject(sample.id, *sample.problem)
    if sample.size > max_bytes:
        detail = f"{sample.size} bytes is over --max_file_bytes {max_bytes}; raise that"
        return Reject(sample.id, "too_many_bytes", detail)
    files = Fetched(image=b"", class_mask=b"")
    try:
        if sample.class_mask and sample.class_mask.size <= max_bytes:
            files.class_mask = _read_file(sample.class_mask, options)
        if not (stored and stored.has_source_stats):
            files.image = _read_file(Blob(sample.uri, sample.size, sample.version), options)
            if sample.uri.lower().endswith(".json"):
                files.image = _embedded_image(files.image)
    except DamagedMemberError as error:
        return Reject(sample.id, error.reason, error.detail)
    if stored:
        files.stored = stored
        pairs = map(_read_stored_record, stored.spans)
        files.serialized_records, files.records = zip(*pairs, strict=True)
        files._sha256 = stored.row["sha256"] or ""
    return files


def _read_stored_record(span: Span) -> tuple[bytes, Record]:
    """Returns the record at a span, both serialized and parsed."""
    serialized = containers.read(span.path, span.start, span.end, span.version)
    with contextlib.suppress(framing.FramingError):
        payload = containers.of(span.path).framing.payload(serialized)
        return serialized, Record(example.parse(payload))
    raise span.damaged()


def with_hashes(
    rows: pa.Table, options: FetchOptions, wanted: np.ndarray | bool = True
) -> pa.Table:
    """Returns the rows with the `sha256` of the wanted ones filled in.

    It reads the files whose hash is not yet known. The hash stays null for a file that is missing,
    or that `fetch` rejects.
    """
    is_stored = is_from_data_set(rows) & wanted
    if is_stored.any():
        rows = tables.set_where(rows, is_stored, sha256=rows[f"{STORED}sha256"])
    file_exists = tables.is_known(rows["source_version"])
    must_read = wanted & file_exists & ~tables.is_known(rows["sha256"])
    # The reason for dropping a row must not look to `fetch` like a problem of its file.
    to_read = tables.set_where(rows, ~manifest.is_pending(rows), reason=None).filter(must_read)

    def read_hash(sample: Sample) -> dict[str, Any]:
        sample.class_mask = None
        files = fetch(sample, options)
        if isinstance(files, Reject):
            return {}
        return {"sha256": files.sha256}

    hashes = storage.parallel_map(read_hash, to_samples(to_read))
    updates = [next(hashes) if is_read else {} for is_read in must_read.tolist()]
    return manifest.with_values(rows, updates)


def mask_digest(sample: Sample, mask: bytes) -> str:
    """Returns a digest of a sample's annotations, including the bytes of its class mask.

    It does not depend on the mask file's version, so rewriting the same bytes leaves it the same.
    """
    mask_hash = hashlib.sha256(mask).hexdigest()
    return hashing.digest(
        sample.objects, sample.captions, sample.columns, sample.declared, mask_hash
    )


def read_mask_digest(sample: Sample, options: FetchOptions) -> str | None:
    """Reads a sample's class mask and returns its `mask_digest`, or None if `fetch` rejects it."""
    assert sample.class_mask
    uri, size, version = sample.class_mask
    files = fetch(Sample(sample.id, uri, size=size, version=version), options)
    if isinstance(files, Reject):
        return None
    return mask_digest(sample, files.image)


def _embedded_image(data: bytes) -> bytes:
    """Returns the image inside a LabelMe JSON file, or the data as it is if there is none."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return base64.b64decode(json.loads(text.preview(data))["imageData"])
    return data


def _read_file(file: Blob, options: FetchOptions) -> bytes:
    """Returns the bytes of a plain file, a container's member, or a record's image or mask."""
    if not file.size:
        return b""
    if not members.is_member(file.version):
        return storage.read(file.uri, version=file.version)
    locator = Locator.of(*file)
    if locator.packing == IMAGE_PART:
        return read_record(locator).image
    if locator.packing == CLASS_MASK_PART:
        return read_record(locator).values(keys.CLASS_MASK)[0]
    return MemberReader(options.unpacked).read(file.uri, locator)
