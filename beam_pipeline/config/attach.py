"""Defines the options of `shardwright attach`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import ACCEPT_HELP, POOLING_HELP, group
from beam_pipeline.config.features import ExtractorOptions
from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.config.submit import SubmitOptions
from beam_pipeline.config.tools import FolderOptions
from beam_pipeline.config.training import BackboneOptions, DeviceOptions, OneSize
from beam_pipeline.config.transform import parse_user_code

_columns = group("Columns")
_tables = group("Tables")
_batches = group("Batches, for a function or a backbone")
_model = group("Model")

# The flags that say what to do. A run takes exactly one.
_ACTIONS = ("table", "function", "backbone", "remove")
# For each flag that only some of them read, those that do.
_READ_BY = {
    **dict.fromkeys(["image_column", "keep_columns", "encoding"], ("table",)),
    **dict.fromkeys(["fields", "channels"], ("function",)),
    **dict.fromkeys([*DeviceOptions.flags(), "column", "pooling", "dtype"], ("backbone",)),
    **dict.fromkeys(
        ["image_size", "fit", "batch_size", "workers", *SubmitOptions.flags()],
        ("function", "backbone"),
    ),
}
# The flags of the command that fills a column: those that decide its values, or let its model run.
_FLAGS_TO_FILL = (
    *("function", "fields", "channels", "image_size", "fit", "batch_size"),
    *BackboneOptions.flags(),
    *("column", "pooling", "dtype", "precision", "backend"),
)


class AttachOptions(PrintOptions, SubmitOptions, ExtractorOptions, FolderOptions):
    """The options of `shardwright attach`."""

    table: values.Location | None = _columns(
        None,
        "A CSV, JSONL or Parquet table with a row for each image. Its columns are joined to the "
        "images by id.",
        metavar="FILE",
    )
    function: Annotated[Any, BeforeValidator(parse_user_code)] = _columns(
        None,
        "Your own Python function to run over the images. It takes a batch, which is a dict of "
        "arrays, and returns a dict with an array for each new column. You can also name a class, "
        "which each worker creates once and then calls.",
        metavar="FILE.py:NAME",
    )
    backbone: str | None = _columns(
        None,
        "A pretrained network to run over the images. Its features become a column named "
        "embedding. Give a Keras application, a keras-hub preset such as "
        "hf://timm/resnet18.a1_in1k, or the path of a preset, a model or weights.",
        metavar="NAME",
        min_length=1,
    )
    remove: values.Names = _columns(None, "The attached columns to remove.", metavar="COLUMNS")
    where: str | None = _columns(
        None,
        "Attach values only to the images that match this SQL condition on the manifest's columns.",
        metavar="CONDITION",
    )
    accept: values.StopNames = _columns(None, ACCEPT_HELP, metavar="NAMES")

    image_column: str | None = _tables(
        None,
        "The column of --table that holds the images' ids. By default, it is found by its name "
        "and its contents.",
        metavar="COLUMN",
    )
    keep_columns: values.Names = _tables(
        None, "The columns of --table to attach. By default, all are attached.", metavar="COLUMNS"
    )
    encoding: values.Encoding | None = _tables(
        None, "The text encoding of --table, such as gbk or cp1251.", metavar="NAME"
    )

    image_size: OneSize | None = _batches(
        None,
        "The size of the images that the function or the backbone is given. By default, it is the "
        "data set's first stored size, if all images have that size.",
        metavar="SIZE",
    )
    fit: Literal["crop", "pad", "stretch"] | None = _batches(
        None,
        "How to bring images to another aspect ratio. By default, they are padded or stretched if "
        "the conversion did that, padded if they have boxes or masks, and cropped otherwise.",
    )
    fields: values.Names = _batches(
        None,
        "The fields that the function is given, such as image,label. An image's value is computed "
        "again when one of these changes. By default, they are the image, its id and its "
        "annotations.",
        metavar="LIST",
    )
    channels: Annotated[Literal[1, 3, 4] | None, values.AsNumber] = _batches(
        None,
        "The number of channels in the images that the function is given. By default, it is the "
        "stored number.",
    )
    column: str = _model("embedding", "The name of the backbone's column.", metavar="NAME")
    pooling: Literal["none", "avg"] = _model("avg", POOLING_HELP)
    dtype: Literal["float16", "float32"] = _model(
        "float32", "The type in which the backbone's features are stored."
    )

    def arguments_to_fill(self) -> list[str]:
        """Returns the flags with which a later run computes more values of the same columns."""
        arguments = []
        for name in _FLAGS_TO_FILL:
            value = getattr(self, name)
            if not value or value == self.flags()[name].default:
                continue
            if name == "function":
                value = value.spelling
            elif name == "fields":
                value = ",".join(value)
            if str(value).startswith("-"):
                arguments.append(f"--{name}={value}")
            else:
                arguments += [f"--{name}", str(value)]
        return arguments

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if sum(bool(getattr(self, name)) for name in _ACTIONS) != 1:
            flags = [f"--{name}" for name in _ACTIONS]
            raise ValueError(f"Give exactly one of {', '.join(flags[:-1])} and {flags[-1]}.")
        for name, actions in _READ_BY.items():
            value = getattr(self, name)
            is_given = value not in (None, (), self.flags()[name].default)
            if is_given and not any(getattr(self, action) for action in actions):
                flags = [f"--{action}" for action in actions]
                raise ValueError(f"--{name} applies only to a {' or a '.join(flags)}.")
        if self.remove and self.where is not None:
            raise ValueError("--remove removes whole columns, so it takes no --where.")
        return self
