"""Reads the files of one sample. A failed read raises StorageError, and is never a reject."""

import base64
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.dataset import framing
from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.encoding.parts import Span
from beam_pipeline.sample import Blob, Reject, Sample, hashing
from beam_pipeline.sources.parsing import text

# How `Fetched.contents` ends for an image without a class mask.
NO_MASK = hashlib.sha256().hexdigest()


class StoredRecords(NamedTuple):
    """Those of a base that hold a sample's picture, one for each size."""

    row: ManifestRow
    spans: list[Span]


@dataclass
class Fetched:
    # Empty if `stored` tells all that it would.
    image: bytes
    # Empty if there is none, or if it is too large to read.
    class_mask: bytes
    _sha256: str = ""
    stored: StoredRecords | None = None
    frames: Sequence[bytes] = ()

    @property
    def sha256(self) -> str:
        self._sha256 = self._sha256 or hashlib.sha256(self.image).hexdigest()
        return self._sha256

    @property
    def contents(self) -> str:
        """A hash of all that was read."""
        return self.sha256 + hashlib.sha256(self.class_mask).hexdigest()


def fetch(
    sample: Sample, max_file_bytes: int, stored: StoredRecords | None = None
) -> Fetched | Reject:
    """A reject for what the listing already shows."""
    if sample.problem:
        return Reject(sample.id, *sample.problem)
    if sample.size > max_file_bytes:
        detail = f"{sample.size} bytes is over --max_file_bytes {max_file_bytes}; raise that"
        return Reject(sample.id, "too_many_bytes", detail)
    mask = sample.class_mask
    files = Fetched(b"", _read(mask) if mask and mask.size <= max_file_bytes else b"")
    if stored:
        files.stored, files.frames = stored, list(map(_read_frame, stored.spans))
        files._sha256 = stored.row.sha256 or ""
    if not (stored and stored.row.summands):
        files.image = _read(Blob(sample.uri, sample.size, sample.version))
        if sample.uri.lower().endswith(".json"):
            files.image = _embedded(files.image)
    return files


def _read_frame(span: Span) -> bytes:
    frame = storage.read(span.path, span.start, span.end, span.version)
    with contextlib.suppress(framing.FramingError):
        framing.checked_payload(frame)
        return frame
    raise span.damaged()


def image_hashes(samples: Iterable[Sample], max_file_bytes: int) -> list[str | None]:
    """None for one that is rejected unread."""

    def sha256(sample: Sample) -> str | None:
        files = fetch(dataclasses.replace(sample, class_mask=None), max_file_bytes)
        return None if isinstance(files, Reject) else files.sha256

    return list(storage.overlapped(sha256, samples))


def _embedded(data: bytes) -> bytes:
    """A LabelMe file stands for the image that it holds."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return base64.b64decode(json.loads(text.preview(data))["imageData"])
    return data


def _read(file: Blob) -> bytes:
    return storage.read(file.uri, version=file.version) if file.size else b""


def contents_digest(samples: Iterable[Sample], max_file_bytes: int) -> str:
    """What a part of these samples would have as its `contents`, with nothing decoded."""

    def contents(sample: Sample) -> str:
        return "" if isinstance(files := fetch(sample, max_file_bytes), Reject) else files.contents

    return hashing.digest(list(storage.overlapped(contents, samples)))
