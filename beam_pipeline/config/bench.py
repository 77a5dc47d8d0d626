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
        None,
        "The size of the images in a batch. By default, it is the first stored size.",
        metavar="SIZE",
    )
    batch_size: int = _batches(256, "The number of images in a batch on this host.", ge=1)
    augment: AugmentOption = _batches(
        "none", "The augmentations to apply, such as resized_crop,flip.", metavar="LIST"
    )
    fields: values.Names = _batches(
        None,
        "The fields to read, such as image,label. By default, they are the image, its id and its "
        "annotations.",
        metavar="NAMES",
    )
    channels: Annotated[Literal[1, 3, 4] | None, values.AsNumber] = _batches(
        None, "The number of channels in a batch. By default, it is the stored number."
    )
    fit: Literal["crop", "pad", "stretch"] | None = _batches(
        None,
        "How to bring images to another aspect ratio. By default, they are padded or stretched if "
        "the conversion did that, padded if they have boxes or masks, and cropped otherwise.",
    )
    crop_fraction: float = _batches(
        1,
        "Keep only this share of each side of an image, around the centre.",
        metavar="SHARE",
        gt=0,
        le=1,
    )
    balance: bool = _batches(False, "Draw the images of each class equally often.")
    seed: int = _batches(0, "The seed of the order and of the augmentation.", ge=0)
    host: int = _batches(0, "Make the batches of the host with this number, counted from 0.", ge=0)
    hosts: int = _batches(1, "The number of hosts that would share the data.", ge=1)
    workers: int | None = _machine(
        None,
        "The number of processes that decode images. 0 uses threads only. By default, the number "
        "is chosen to suit the machine.",
        ge=0,
    )
    threads: int | None = _machine(
        None,
        "The number of threads that decode images if there are no workers. By default, there is "
        "one for each core.",
        ge=1,
    )
    cache: values.Location | None = _machine(
        None, "A local folder in which to keep what is read from a bucket.", metavar="DIR"
    )
    cache_size: values.ByteCount = _machine(
        "10GB", "The most that --cache may hold.", metavar="BYTES"
    )
    seconds: float = _machine(
        5,
        "The number of seconds for which each stage is timed.",
        metavar="SECONDS",
        gt=0,
        allow_inf_nan=False,
    )

    @model_validator(mode="after")
    def _check_one_size(self) -> Self:
        if len(self.image_size) > 1:
            raise ValueError("A batch has one size. Give --image_size only one.")
        return self
