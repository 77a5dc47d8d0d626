"""Defines the options of `shardwright attach`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import group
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
        "A function that takes a batch, as `batches` gives it, and returns a dict with an array "
        "for each new column. It may be a class, which each worker creates once and then calls.",
        metavar="FILE.py:NAME",
    )
    backbone: str | None = _columns(
        None,
        "A pretrained network whose features become the column embedding: a Keras application, a "
        "keras-hub preset (hf://timm/resnet18.a1_in1k), or the path of a preset, a model or "
        "weights.",
        metavar="NAME",
        min_length=1,
    )
    remove: values.Names = _columns(None, "The attached columns to remove.", metavar="COLUMNS")
    where: str | None = _columns(
        None,
        "Attach values only to the images that match this SQL condition on the manifest's columns.",
        metavar="CONDITION",
    )
    accept: values.StopNames = _columns(
        None,
        "The names of the stops to overrule. When a run stops to ask, its message gives the name.",
        metavar="NAMES",
    )

    image_column: str | None = _tables(
        None,
        "The table's column of ids. By default, it is found by its name and its cells.",
        metavar="COLUMN",
    )
    keep_columns: values.Names = _tables(
        None, "The table's columns to attach. By default, all are attached.", metavar="COLUMNS"
    )
    encoding: values.Encoding | None = _tables(
        None, "The table's text encoding, such as gbk or cp1251.", metavar="NAME"
    )

    image_size: OneSize | None = _batches(
        None,
        "The size of the images in a batch. Default: the data set's first size, if all images have "
        "it.",
        metavar="SIZE",
    )
    fit: Literal["crop", "pad", "stretch"] | None = _batches(
        None, "How images reach another aspect ratio. Default: as for open_dataset."
    )
    fields: values.Names = _batches(
        None,
        "The fields that the function is given. A value is computed again when one of them "
        "changes. Default: those of open_dataset, which include image, label and id.",
        metavar="LIST",
    )
    channels: Annotated[Literal[1, 3, 4] | None, values.AsNumber] = _batches(
        None, "The number of channels that the function is given. Default: the stored number."
    )
    column: str = _model("embedding", "The name of the backbone's column.", metavar="NAME")
    pooling: Literal["none", "avg"] = _model(
        "avg", "none keeps the whole feature map, and avg keeps its mean over all positions."
    )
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
