"""The options of `shardwright features`."""

from typing import Literal, Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import group
from beam_pipeline.config.training import BackboneOptions, DeviceOptions, OneSize

_paths = group("Paths")
_model = group("Model")
_features = group("Features")
_shards = group("Shards")


class FeaturesOptions(BackboneOptions, DeviceOptions):
    data: values.Location = _paths(..., "The data set's folder, local or gs://.", metavar="DIR")
    output: values.Location = _paths(..., "The feature set's folder.", metavar="DIR")
    overwrite: bool = _paths(False, "Replace a different data set in --output.")
    backbone: str = _model(
        "inception_v3",
        BackboneOptions.flags()["backbone"].description or "",
        metavar="NAME",
        min_length=1,
    )
    image_size: OneSize | None = _model(
        None,
        "What the backbone sees. Default: the data set's first size, if all images have it.",
        metavar="SIZE",
    )
    pooling: Literal["none", "avg"] = _features(
        "none", "none keeps the whole map; avg, its mean over positions."
    )
    dtype: Literal["float16", "float32"] = _features("float16", "How the numbers are stored.")
    num_shards: int | None = _shards(
        None, "Shards in each split; fewer if one would be empty.", ge=1, le=99_999
    )
    shard_size: values.ByteCount = _shards(
        "128MB", "The size to aim for, without --num_shards.", metavar="BYTES"
    )
    hosts: int = _shards(1, "Make each shard count a multiple of this many TPU hosts.", ge=1)

    @model_validator(mode="after")
    def _one_host_writes(self) -> Self:
        if self.multi_host:
            raise ValueError("features runs on the devices of one host. Leave out --multi_host.")
        return self
