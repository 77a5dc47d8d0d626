"""Reads the files of one sample. A failed read raises StorageError, and is never a reject."""

import base64
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.views import FetchOptions
from beam_pipeline.dataset import containers, example, framing, keys
from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.dataset.record import Record
from beam_pipeline.encoding.parts import Span
from beam_pipeline.errors import DamagedMemberError
from beam_pipeline.sample import Blob, Reject, Sample, hashing
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sources.containers.data_set import (
    CARRIED,
    CLASS_MASK,
    PICTURE,
    Carried,
    read_record,
)
from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.storage import members
from beam_pipeline.storage.members import Locator, MemberReader

# How `Fetched.contents` ends for an image without a class mask.
NO_MASK = hashlib.sha256().hexdigest()


class StoredRecords(NamedTuple):
    """Those of a base, or of an input, that hold a sample's picture, one for each size."""

    row: ManifestRow
    spans: list[Span]
    # Set if they are the sample's source, and so have its annotations too.
    carried: Carried | None = None

    @property
    def carried_pictures(self) -> str:
        """Returns the checksums of an input's pictures, which their source's hash does not show."""
        return (self.carried and self.row.picture_checksums) or ""

    @classmethod
    def carried_by(cls, samples: Batch) -> dict[str, "StoredRecords"]:
        """By id, those of an input that is a data set."""
        packed = zip(samples["id"], samples[CARRIED], strict=True) if CARRIED in samples else ()
        carried = ((name, Carried.unpack(each)) for name, each in packed if each)
        return {
            name: cls(each.row, [Span(p, at, at + n, "", v) for p, v, at, n in each.places], each)
            for name, each in carried
        }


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

    @property
    def contents(self) -> str:
        """A hash of all that was read."""
        hashes = self.sha256 + hashlib.sha256(self.class_mask).hexdigest()
        return hashes + (self.stored.carried_pictures if self.stored else "")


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
        if not (stored and stored.row.summands):
            files.image = _read(Blob(sample.uri, sample.size, sample.version), options)
            if sample.uri.lower().endswith(".json"):
                files.image = _embedded(files.image)
    except DamagedMemberError as error:
        return Reject(sample.id, error.reason, error.detail)
    if stored:
        files.stored = stored
        files.frames, files.records = zip(*map(_read_record, stored.spans), strict=True)
        files._sha256 = stored.row.sha256 or ""
    return files


def _read_record(span: Span) -> tuple[bytes, Record]:
    frame = containers.read(span.path, span.start, span.end, span.version)
    with contextlib.suppress(framing.FramingError):
        return frame, Record(example.parse(containers.of(span.path).framing.payload(frame)))
    raise span.damaged()


def image_hashes(samples: Batch, options: FetchOptions) -> list[str | None]:
    """None for one that is rejected unread."""
    known = {name: each.row.sha256 for name, each in StoredRecords.carried_by(samples).items()}

    def sha256(sample: Sample) -> str | None:
        if known.get(sample.id):
            return known[sample.id]
        files = fetch(dataclasses.replace(sample, class_mask=None), options)
        return None if isinstance(files, Reject) else files.sha256

    return list(storage.overlapped(sha256, samples.items()))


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


def contents_digest(samples: Batch, options: FetchOptions) -> str:
    """What a part of these samples would have as its `contents`, with nothing decoded."""
    carried = StoredRecords.carried_by(samples)

    def contents(sample: Sample) -> str:
        files = fetch(sample, options, carried.get(sample.id))
        return "" if isinstance(files, Reject) else files.contents

    return hashing.digest(list(storage.overlapped(contents, samples.items())))
