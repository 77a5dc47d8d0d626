"""Defines the options of `shardwright features`, and those that it shares with `attach`."""

from typing import Literal, Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import HOSTS_HELP, POOLING_HELP, group
from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.config.submit import SubmitOptions
from beam_pipeline.config.training import (
    BackboneOptions,
    DeviceOptions,
    OneSize,
    SplitNames,
    where_option,
)

_paths = group("Paths")
_model = group("Model")
_features = group("Features")
_shards = group("Shards")


class ExtractorOptions(BackboneOptions, DeviceOptions):
    """The options that say which features a backbone gives. Each command declares its defaults."""

    image_size: OneSize | None
    pooling: Literal["none", "avg"]
    dtype: Literal["float16", "float32"]

    @model_validator(mode="after")
    def _refuse_multi_host(self) -> Self:
        if self.multi_host:
            raise ValueError(
                "Each worker runs the model on the devices of one host. Leave out --multi_host."
            )
        return self


class FeaturesOptions(PrintOptions, SubmitOptions, ExtractorOptions):
    """The options of `shardwright features`."""

    data: values.Location = _paths(
        ..., "The data set's folder, local or in a bucket.", metavar="DIR"
    )
    output: values.Location = _paths(..., "The folder to write the feature set to.", metavar="DIR")
    split: SplitNames = _paths(
        None,
        "The splits to take. Add a slice to use part of a split, as in train[:10%],validation. By "
        "default, all splits are taken.",
        metavar="LIST",
    )
    where: str | None = where_option("Take")
    overwrite: bool = _paths(False, "Replace a different data set in --output.")
    backbone: str = _model(
        "inception_v3",
        BackboneOptions.flags()["backbone"].description or "",
        metavar="NAME",
        min_length=1,
    )
    image_size: OneSize | None = _model(
        None,
        "The size of the images that the backbone is given. By default, it is the data set's "
        "first stored size, if all images have that size.",
        metavar="SIZE",
    )
    pooling: Literal["none", "avg"] = _features("none", POOLING_HELP)
    dtype: Literal["float16", "float32"] = _features(
        "float16", "The type in which the features are stored."
    )
    num_shards: int | None = _shards(
        None,
        "The number of shards in each split. There are fewer if a shard would be empty.",
        ge=1,
        le=99_999,
    )
    shard_size: values.ByteCount = _shards(
        "128MB", "The shard size to aim for, unless --num_shards is given.", metavar="BYTES"
    )
    hosts: int = _shards(1, HOSTS_HELP, ge=1)
