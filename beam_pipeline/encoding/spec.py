"""Describes everything that a record depends on, apart from its own sample."""

import dataclasses
import functools
from dataclasses import dataclass
from importlib import metadata
from typing import Self

import PIL
import simplejpeg

import beam_pipeline
from beam_pipeline.config.views import EncodeOptions, FetchOptions
from beam_pipeline.dataset import spans
from beam_pipeline.encoding.image import pillow
from beam_pipeline.sample import hashing, resampling
from beam_pipeline.sample.schema import Schema

# Enough records to put the channel statistics within about a tenth of a grey level.
_RECORDS_TO_AUDIT = 1000


@dataclass(frozen=True)
class EncodeSpec:
    """The options and the schema with which all records of a run are encoded."""

    options: EncodeOptions
    schema: Schema
    # Channel statistics are estimated from some pixel rows before encoding, which is cheap but
    # misses what JPEG changes. To correct that, one record in this many is *audited*: it is decoded
    # again and measured in full.
    audit_every: int = 1
    # The folder for the work files of input containers, such as archives. No record depends on it.
    unpacked: str = ""

    @classmethod
    def of(cls, options: EncodeOptions, schema: Schema, images: int, unpacked: str = "") -> Self:
        """Returns the spec for a run, with `audit_every` chosen to suit its number of images."""
        audit_every = max(1, images // _RECORDS_TO_AUDIT)
        return cls(options=options, schema=schema, audit_every=audit_every, unpacked=unpacked)

    @functools.cached_property
    def fetching(self) -> FetchOptions:
        """Returns the options for reading source files."""
        return FetchOptions(self.options.max_file_bytes, self.unpacked)

    @functools.cached_property
    def record_format(self) -> str | None:
        """Returns this run's `spans.record_format`, which a record must share to be copied."""
        return spans.record_format(
            self.options.container,
            self.options.layout,
            self.schema.classes,
            self.options.label_offset,
            self.schema.multi_label,
        )

    @functools.cached_property
    def digest(self) -> str:
        """Returns a hash of all settings and library versions that affect a record's bytes."""
        return hashing.digest(
            self.options,
            dataclasses.asdict(self.schema),
            self.audit_every,
            library_versions(),
        )


@functools.cache
def library_versions() -> dict[str, str]:
    """Returns the version of each installed library that can affect a record's bytes."""
    versions = {
        "shardwright": beam_pipeline.__version__,
        "pillow": PIL.__version__,
        "simplejpeg": simplejpeg.__version__,
        "cykooz.resizer": resampling.simd and metadata.version("cykooz.resizer"),
        "pillow-heif": pillow.heif_version(),
        "tifffile": metadata.version("tifffile"),
        "imagecodecs": metadata.version("imagecodecs"),
        "protobuf": metadata.version("protobuf"),
    }
    return {name: version for name, version in versions.items() if version}
