"""Everything that a record depends on, beside its own sample."""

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
    options: EncodeOptions
    schema: Schema
    # Channel statistics are taken from some rows before encoding, which is cheap but misses what
    # JPEG changes. One record in this many is decoded again, and measured whole, to correct that.
    audit_every: int = 1
    # The folder of the containers' work files. No record depends on it.
    unpacked: str = ""

    @classmethod
    def of(cls, options: EncodeOptions, schema: Schema, images: int, unpacked: str = "") -> Self:
        return cls(options, schema, max(1, images // _RECORDS_TO_AUDIT), unpacked)

    @functools.cached_property
    def fetching(self) -> FetchOptions:
        return FetchOptions(self.options.max_file_bytes, self.unpacked)

    @functools.cached_property
    def record_format(self) -> str | None:
        options, schema = self.options, self.schema
        labelling = schema.classes, options.label_offset, schema.multi_label
        return spans.record_format(options.container, options.layout, *labelling)

    @functools.cached_property
    def digest(self) -> str:
        return hashing.digest(
            self.options,
            dataclasses.asdict(self.schema),
            self.audit_every,
            library_versions(),
        )


@functools.cache
def library_versions() -> dict[str, str]:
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
