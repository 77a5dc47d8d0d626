"""Everything that a record depends on, beside its own sample."""

import dataclasses
from dataclasses import dataclass

from beam_pipeline.config.convert import Config
from beam_pipeline.core import hashing
from beam_pipeline.core.choosing.schema import Schema
from beam_pipeline.core.rendering.versions import library_versions


@dataclass(frozen=True)
class Recipe:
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
