"""Reads the files of one sample. A failed read raises StorageError, and is never a reject."""

import base64
import contextlib
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.sample import Blob, Reject, Sample, hashing
from beam_pipeline.sources.parsing import text


@dataclass
class Fetched:
    image: bytes
    # Empty if there is none, or if it is too large to read.
    class_mask: bytes
    _sha256: str = ""

    @property
    def sha256(self) -> str:
        self._sha256 = self._sha256 or hashlib.sha256(self.image).hexdigest()
        return self._sha256

    @property
    def contents(self) -> str:
        """A hash of all that was read."""
        return self.sha256 + hashlib.sha256(self.class_mask).hexdigest()


def fetch(sample: Sample, max_file_bytes: int) -> Fetched | Reject:
    """A reject for what the listing already shows."""
    if sample.problem:
        return Reject(sample.id, *sample.problem)
    if sample.size > max_file_bytes:
        detail = f"{sample.size} bytes is over --max_file_bytes {max_file_bytes}; raise that"
        return Reject(sample.id, "too_many_bytes", detail)
    image, mask = _read(Blob(sample.uri, sample.size, sample.version)), sample.class_mask
    if sample.uri.lower().endswith(".json"):
        image = _embedded(image)
    return Fetched(image, _read(mask) if mask and mask.size <= max_file_bytes else b"")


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
