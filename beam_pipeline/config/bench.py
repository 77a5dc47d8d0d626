"""Defines the options of `shardwright bench`, which are the arguments of the reader."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.augmentations import AugmentOption
from beam_pipeline.config.base import group
from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.config.tools import FolderOptions

_batches = group("Batches")
_machine = group("Machine")


class BenchOptions(PrintOptions, FolderOptions):
    """The options of `shardwright bench`."""

    split: values.Names = _batches("train", "The splits to read.", metavar="NAMES")
    image_size: values.Sizes = _batches(
        None, "The size of the images in a batch. By default, the stored size.", metavar="SIZE"
    )
    batch_size: int = _batches(256, "The number of images in a batch on this host.", ge=1)
    augment: AugmentOption = _batches(
        "none", "The augmentations to apply, such as resized_crop,flip.", metavar="LIST"
    )
    fields: values.Names = _batches(
        None, "The fields to read. By default, those that the reader gives.", metavar="NAMES"
    )
    channels: Annotated[Literal[1, 3, 4] | None, values.AsNumber] = _batches(
        None, "The number of channels in a batch. By default, as stored."
    )
    fit: Literal["crop", "pad", "stretch"] | None = _batches(
        None, "How to reach another aspect ratio. By default, as the reader chooses."
    )
    crop_fraction: float = _batches(
        1, "The share of each side to keep, around the centre.", metavar="SHARE", gt=0, le=1
    )
    balance: bool = _batches(False, "Draw each label equally often.")
    seed: int = _batches(0, "The seed of the order and of the augmentation.", ge=0)
    host: int = _batches(0, "The number of the host whose batches to make.", ge=0)
    hosts: int = _batches(1, "The number of hosts that would share the data.", ge=1)
    workers: int | None = _machine(
        None,
        "The number of processes that decode, or 0 for threads only. By default, it is chosen by "
        "the machine.",
        ge=0,
    )
    threads: int | None = _machine(
        None, "The number of threads that decode without workers. By default, all cores.", ge=1
    )
    cache: values.Location | None = _machine(
        None, "A local folder in which to keep what is read from a bucket.", metavar="DIR"
    )
    cache_size: values.ByteCount = _machine("10GB", "The limit of the cache.", metavar="BYTES")
    seconds: float = _machine(
        5, "How long to time each stage.", metavar="SECONDS", gt=0, allow_inf_nan=False
    )

    @model_validator(mode="after")
    def _check_one_size(self) -> Self:
        if len(self.image_size) > 1:
            raise ValueError("A batch has one size. Give --image_size only one.")
        return self
