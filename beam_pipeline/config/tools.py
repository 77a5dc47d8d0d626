"""Defines the options of the commands that examine a data set, such as `inspect` and `diff`."""

from typing import Any, Literal, Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import Options, group
from beam_pipeline.config.printing import PrintOptions

_arguments = group("Arguments")


def _where(verb: str) -> Any:
    """Returns the field for the `--where` of a command that does `verb` to images."""
    return _arguments(
        None,
        f"{verb} only the images that match this SQL condition on the manifest's columns.",
        metavar="CONDITION",
    )


class FolderOptions(Options):
    """The argument of a command that reads one data set."""

    folder: values.Location = _arguments(
        ..., "The data set's folder, local or in a bucket.", metavar="DIR"
    )


class InspectOptions(PrintOptions, FolderOptions):
    """The options of `shardwright inspect`."""

    as_json: bool = _arguments(
        False,
        "Print the data set's stats.json instead of the tables. With --id or --where, print the "
        "matching rows of the manifest as JSON.",
        alias="json",
    )
    id: str | None = _arguments(
        None,
        "Show all that is known about the image with this id: its manifest row and its record, or "
        "why it was left out.",
        metavar="NAME",
    )
    where: str | None = _where("Count and list")
    records: int = _arguments(5, "How many records or matches to print.", ge=0, le=1000)

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.id is not None and self.where is not None:
            raise ValueError("--id and --where both choose images. Give only one of them.")
        return self


class VerifyOptions(PrintOptions, FolderOptions):
    """The options of `shardwright verify`."""

    decode: bool = _arguments(False, "Also decode every stored image, which takes longer.")


class TwoFolders(Options):
    """The arguments of a command that compares two data sets."""

    old: values.Location = _arguments(..., "The earlier data set's folder.", metavar="OLD")
    new: values.Location = _arguments(..., "The later data set's folder.", metavar="NEW")


class DiffOptions(PrintOptions, TwoFolders):
    """The options of `shardwright diff`."""

    output: values.Location | None = _arguments(
        None, "A .csv file to write, with a row for each image that differs.", metavar="FILE"
    )

    @model_validator(mode="after")
    def _check_output_is_csv(self) -> Self:
        if self.output and not self.output.lower().endswith(".csv"):
            raise ValueError("--output must name a .csv file, as in changes.csv.")
        return self


class ReportOptions(PrintOptions, FolderOptions):
    """The options of `shardwright report`."""

    output: values.Location | None = _arguments(
        None,
        "The HTML file to write, local or in a bucket. By default, it is report.html in the data "
        "set's folder.",
        metavar="FILE",
    )
    image_size: values.Sizes = _arguments(
        None,
        "Which stored size to show, if the data set has several. By default, it is the smallest "
        "that looks sharp on the page.",
        metavar="SIZE",
    )
    max_read: values.ByteCount = _arguments(
        "200MB",
        "Read at most this many bytes of the shards. Raise the limit if the page has no images of "
        "a rare class.",
        metavar="BYTES",
    )
    features: values.Location | None = _arguments(
        None,
        "A feature set made from this data set. With it, the page also shows likely wrong labels.",
        metavar="DIR",
    )
    where: str | None = _where("Draw")
    page: int = _arguments(
        1, "The page to draw, if --where matches more images than fit on one page.", ge=1
    )

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        # The page overwrites any file at this path, which must not be a shard or stats.json.
        if self.output and not self.output.lower().endswith((".html", ".htm")):
            raise ValueError(f"--output must name an .html file, as in {self.output}/report.html.")
        if len(self.image_size) > 1:
            raise ValueError("A report draws one size. Give --image_size only one.")
        if self.where is None and self.page > 1:
            raise ValueError("--page needs --where. To page through all images, add --where true.")
        if self.where is not None and self.features:
            raise ValueError(
                "With --where, the page shows no suspects, so --features has no use. "
                "Leave it out, or give both to `shardwright audit`."
            )
        return self


class ExtractOptions(PrintOptions, FolderOptions):
    """The options of `shardwright extract`."""

    output: values.Location = _arguments(
        ..., "The folder to write, which must be new or empty.", metavar="DIR"
    )
    format: Literal["folders", "coco", "yolo"] | None = _arguments(
        None,
        "The layout to write. The default is folders. It is coco if the data set has boxes, "
        "captions, several labels for one image, or class names that cannot be folder names. "
        "yolo is what Ultralytics trains on.",
    )
    shapes: Literal["boxes", "polygons", "keypoints"] | None = _arguments(
        None,
        "What the label files of --format yolo hold. The default is keypoints if the data set has "
        "any, else polygons if it has masks, and else boxes.",
    )
    from_sources: bool = _arguments(
        False,
        "Write the original files in place of the stored images, with the annotations in the "
        "coordinates of those files. The data set's input must still be there.",
    )
    reader: str | None = _arguments(
        None,
        "For --from_sources, the --reader that the data set was made with. Code is never run just "
        "because a data set names it.",
        metavar="FILE.py:NAME",
    )
    split: values.Names = _arguments(None, "Extract only these splits.", metavar="NAMES")
    ids: values.NamesOrFile = _arguments(
        None,
        "Extract only these images. Give a list of ids, a file with one id on each line, or a "
        "table with an id column.",
        metavar="LIST|FILE",
    )
    where: str | None = _where("Extract")
    image_size: values.Sizes = _arguments(
        None,
        "Which stored size to extract, if there are several. By default, the largest.",
        metavar="SIZE",
    )
    draw: bool = _arguments(False, "Draw the labels, boxes, masks and keypoints on the images.")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        """Raises ValueError if options contradict each other."""
        if self.shapes and self.format != "yolo":
            raise ValueError("--shapes is for --format yolo. Add that, or drop --shapes.")
        if self.reader and not self.from_sources:
            raise ValueError("--reader is for --from_sources. Add that, or drop --reader.")
        if self.from_sources and (self.draw or self.image_size):
            flag = "--draw" if self.draw else "--image_size"
            raise ValueError(f"--from_sources writes the original files as they are. Drop {flag}.")
        return self


class AuditOptions(PrintOptions, FolderOptions):
    """The options of `shardwright audit`."""

    against: values.Location | None = _arguments(
        None,
        "Another data set, such as a public test set. Copies of its images count as leaks.",
        metavar="DIR",
    )
    features: values.Location | None = _arguments(
        None,
        "A feature set made from this data set, which is used to find likely wrong labels. By "
        "default, the attached embedding column is used, if there is one.",
        metavar="DIR",
    )
    where: str | None = _where("Audit")
    output: values.Location = _arguments(
        "suspects.csv", "The .csv file of suspects to write.", metavar="FILE"
    )

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        """Raises ValueError if `--output` is not a CSV file, or `--against` is this data set."""
        if not self.output.lower().endswith(".csv"):
            raise ValueError("--output must name a .csv file, as in suspects.csv.")
        if self.against == self.folder:
            raise ValueError(
                "--against is the data set itself. Leave it out: copies within a data set are "
                "always found."
            )
        return self
