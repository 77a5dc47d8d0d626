"""The options of the commands that look at a data set."""

from typing import Literal, Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import Options, group
from beam_pipeline.config.printing import PrintOptions

_arguments = group("Arguments")


class FolderOptions(Options):
    folder: values.Location = _arguments(
        ..., "The data set's folder, local or gs://.", metavar="DIR"
    )


class InspectOptions(PrintOptions, FolderOptions):
    as_json: bool = _arguments(
        False, "Print stats.json instead, or with --id its row.", alias="json"
    )
    id: str | None = _arguments(
        None, "Show this image's row and record, or why it was left out.", metavar="NAME"
    )
    records: int = _arguments(5, "How many records to print.", ge=0, le=1000)


class VerifyOptions(PrintOptions, FolderOptions):
    decode: bool = _arguments(False, "Also decode every image.")


class TwoFolders(Options):
    old: values.Location = _arguments(..., "The earlier data set's folder.", metavar="OLD")
    new: values.Location = _arguments(..., "The later one.", metavar="NEW")


class DiffOptions(PrintOptions, TwoFolders):
    output: values.Location | None = _arguments(
        None, "A .csv file to write, with a row for each image that differs.", metavar="FILE"
    )

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if self.output and not self.output.lower().endswith(".csv"):
            raise ValueError("--output must name a .csv file, as in changes.csv.")
        return self


class ReportOptions(PrintOptions, FolderOptions):
    output: values.Location | None = _arguments(
        None, "The page to write, local or gs://. Without it, DIR/report.html.", metavar="FILE"
    )
    image_size: values.Sizes = _arguments(
        None,
        "Which of several stored sizes to draw. Without it, the smallest that looks sharp.",
        metavar="SIZE",
    )
    max_read: values.ByteCount = _arguments(
        "200MB",
        "Read at most this much of the shards. More finds pictures of rarer classes.",
        metavar="BYTES",
    )
    features: values.Location | None = _arguments(
        None, "A feature set of this one, to show likely wrong labels too.", metavar="DIR"
    )

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        # The page replaces whatever has its name, so that must not be a shard or stats.json.
        if self.output and not self.output.lower().endswith((".html", ".htm")):
            raise ValueError(f"--output must name an .html file, as in {self.output}/report.html.")
        if len(self.image_size) > 1:
            raise ValueError("A report draws one size. Give --image_size only one.")
        return self


class ExtractOptions(PrintOptions, FolderOptions):
    output: values.Location = _arguments(..., "A new or empty folder to write.", metavar="DIR")
    format: Literal["folders", "coco"] | None = _arguments(
        None,
        "Without it, folders, unless the set has boxes, captions, several labels an image, or "
        "classes that cannot be folder names.",
    )
    split: values.Names = _arguments(None, "Only these splits.", metavar="NAMES")
    ids: values.NamesOrFile = _arguments(
        None,
        "Only these images: a list, or a file with one on each line or with an id column.",
        metavar="LIST|FILE",
    )
    image_size: values.Sizes = _arguments(
        None, "Which of several stored sizes. Without it, the largest.", metavar="SIZE"
    )
    draw: bool = _arguments(False, "Paint the labels, boxes, masks and keypoints on the pictures.")


class AuditOptions(PrintOptions, FolderOptions):
    against: values.Location | None = _arguments(
        None,
        "Another data set, such as a public test set. Copies of its images are leaks.",
        metavar="DIR",
    )
    features: values.Location | None = _arguments(
        None, "A feature set of this one, in which to look for wrong labels.", metavar="DIR"
    )
    output: values.Location = _arguments("suspects.csv", "The .csv file to write.", metavar="FILE")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if not self.output.lower().endswith(".csv"):
            raise ValueError("--output must name a .csv file, as in suspects.csv.")
        if self.against == self.folder:
            raise ValueError("--against is the data set itself. Its own copies are found without.")
        return self
