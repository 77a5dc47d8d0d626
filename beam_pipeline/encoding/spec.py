"""Everything that a record depends on, beside its own sample."""

import dataclasses
import functools
from dataclasses import dataclass
from importlib import metadata

import PIL
import simplejpeg

import beam_pipeline
from beam_pipeline.config.convert import Config
from beam_pipeline.encoding.image import decode, resize
from beam_pipeline.sample import hashing
from beam_pipeline.sample.schema import Schema


@dataclass(frozen=True)
class EncodeSpec:
    config: Config
    schema: Schema
    # Channel statistics are taken from some rows before encoding, which is cheap but misses what
    # JPEG changes. One record in this many is decoded again, and measured whole, to correct that.
    audit_every: int = 1

    def digest(self) -> str:
        return hashing.digest(
            self.config.record_options(),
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
        "cykooz.resizer": resize.simd and metadata.version("cykooz.resizer"),
        "pillow-heif": decode.heif_version(),
        "protobuf": metadata.version("protobuf"),
    }
    return {name: version for name, version in versions.items() if version}
