"""Reads the files of one sample. A failed read raises StorageError, and is never a reject."""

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
from beam_pipeline.sources.containers.data_set import CLASS_MASK, PICTURE, read_record
from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.storage import members
from beam_pipeline.storage.members import Locator, MemberReader


class StoredRecords(NamedTuple):
    """Those of a base, or of an input, that hold a sample's picture, one for each size."""

    # This is their row. It has a `fit` if they are the sample's source, and so annotate it too.
    row: dict[str, Any]
    spans: list[Span]

    @classmethod
    def of(cls, stored: pa.Table) -> list[Self]:
        return [cls(row, list(map(_span, row["spans"]))) for row in tables.dicts(stored)]

    @property
    def knows_its_source(self) -> bool:
        """A row that was derived from a record lacks what `stats.json` says of the source."""
        return self.row["stat_moments"] is not None


def _span(place: dict[str, Any]) -> Span:
    start = place["offset"]
    return Span(place["path"], start, start + place["length"], version=place["version"])


@dataclass
class Fetched:
    # Empty if `stored` tells all that it would.
    image: bytes
    # Empty if there is none, or if it is too large to read.
    class_mask: bytes
    _sha256: str = ""
    stored: StoredRecords | None = None
    frames: Sequence[bytes] = ()
    records: Sequence[Record] = ()

    @property
    def sha256(self) -> str:
        self._sha256 = self._sha256 or hashlib.sha256(self.image).hexdigest()
        return self._sha256


def fetch(
    sample: Sample, options: FetchOptions, stored: StoredRecords | None = None
) -> Fetched | Reject:
    """A reject for what the listing already shows, or the container that it lies in."""
    most, mask = options.max_file_bytes, sample.class_mask
    if sample.problem:
        return Reject(sample.id, *sample.problem)
    if sample.size > most:
        detail = f"{sample.size} bytes is over --max_file_bytes {most}; raise that"
        return Reject(sample.id, "too_many_bytes", detail)
    try:
        files = Fetched(b"", _read(mask, options) if mask and mask.size <= most else b"")
        if not (stored and stored.knows_its_source):
            files.image = _read(Blob(sample.uri, sample.size, sample.version), options)
            if sample.uri.lower().endswith(".json"):
                files.image = _embedded(files.image)
    except DamagedMemberError as error:
        return Reject(sample.id, error.reason, error.detail)
    if stored:
        files.stored = stored
        files.frames, files.records = zip(*map(_read_record, stored.spans), strict=True)
        files._sha256 = stored.row["sha256"] or ""
    return files


def _read_record(span: Span) -> tuple[bytes, Record]:
    frame = containers.read(span.path, span.start, span.end, span.version)
    with contextlib.suppress(framing.FramingError):
        return frame, Record(example.parse(containers.of(span.path).framing.payload(frame)))
    raise span.damaged()


def with_hashes(
    rows: pa.Table, options: FetchOptions, wanted: np.ndarray | bool = True
) -> pa.Table:
    """Fills in the `sha256` of the wanted rows. It stays null for a file that cannot be read."""
    if (is_stored := is_from_data_set(rows) & wanted).any():
        rows = tables.set_where(rows, is_stored, sha256=rows[f"{STORED}sha256"])
    # A file without a version is not there.
    is_unread = wanted & tables.is_known(rows["source_version"]) & ~tables.is_known(rows["sha256"])
    # The reason for dropping a row is no problem of its file.
    unread = tables.set_where(rows, ~manifest.is_pending(rows), reason=None).filter(is_unread)

    def sha256(sample: Sample) -> dict[str, Any]:
        sample.class_mask = None
        files = fetch(sample, options)
        return {} if isinstance(files, Reject) else {"sha256": files.sha256}

    hashes = storage.parallel_map(sha256, to_samples(unread))
    return manifest.filled(rows, [next(hashes) if each else {} for each in is_unread.tolist()])


def mask_digest(sample: Sample, mask: bytes) -> str:
    """Returns a digest of a sample's annotations that its mask file's version does not change."""
    others = sample.objects, sample.captions, sample.columns, sample.declared
    return hashing.digest(*others, hashlib.sha256(mask).hexdigest())


def read_mask_digest(sample: Sample, options: FetchOptions) -> str | None:
    assert sample.class_mask
    uri, size, version = sample.class_mask
    files = fetch(Sample(sample.id, uri, size=size, version=version), options)
    return None if isinstance(files, Reject) else mask_digest(sample, files.image)


def _embedded(data: bytes) -> bytes:
    """A LabelMe file stands for the image that it holds."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return base64.b64decode(json.loads(text.preview(data))["imageData"])
    return data


def _read(file: Blob, options: FetchOptions) -> bytes:
    if not file.size or not members.is_member(file.version):
        return storage.read(file.uri, version=file.version) if file.size else b""
    at = Locator.of(*file)
    if at.packing not in (PICTURE, CLASS_MASK):
        return MemberReader(options.unpacked).read(file.uri, at)
    record = read_record(at)
    return record.image if at.packing == PICTURE else record.values(keys.CLASS_MASK)[0]
