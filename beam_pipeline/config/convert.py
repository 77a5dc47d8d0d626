"""The options of `convert` and `plan`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, PlainSerializer, model_validator

from beam_pipeline import storage
from beam_pipeline.config import relative_paths, values
from beam_pipeline.config.base import Options, group
from beam_pipeline.config.transform import parse_transform
from beam_pipeline.config.views import CurationOptions, ImageOptions
from beam_pipeline.dataset.layout import ORIGINAL, UNPACKED
from beam_pipeline.dataset.stats import LARGEST_LABEL_OFFSET, ContainerName
from beam_pipeline.sample.split_names import TRAIN, fold_name

_input = group("Input and output")
_images = group("Images")
_labels = group("Labels")
_tables = group("Tables and records")
_splits = group("Splits and selection")
_cleaning = group("Cleaning")
_shards = group("Shards")
_updating = group("Updating")
_limits = group("Limits")
_run = group("Run")

_View = TypeVar("_View")


# Options that change no byte of the data set.
_ABOUT_THE_RUN = {"output", "overwrite", "workers", "max_rejected", "max_objects", "strict"}
_ABOUT_THE_RUN |= {"accept"}
# `stats.json` has these under `base`. The next update does not inherit them.
_ABOUT_THE_BASE = {"base", "append"}


class Config(Options):
    """What to convert, and how. The fields have the names of the flags."""

    if TYPE_CHECKING:  # An editor would ask for the parsed type of each field.

        def __init__(self, **options: Any) -> None: ...

    input: values.Inputs = _input(
        ...,
        "A folder, an archive, a file of annotations or of records, or a data set; local or in a "
        "bucket. Repeat it to merge several.",
        metavar="PATH",
    )
    output: values.Location = _input(
        ..., "The data set's folder, local or in a bucket.", metavar="PATH"
    )
    input_format: Literal["auto", "folders", "flat", values.AnnotationFormatName] = _input(
        "auto", "How the input is laid out. table also reads AutoML CSV."
    )
    image_root: values.Location | None = _input(
        None,
        "Where an annotation file's images are, if not beside it. It also re-roots gs:// "
        "addresses and absolute paths whose files were copied elsewhere.",
        metavar="PATH",
    )
    allow_outside_root: bool = _input(
        False, "Follow paths in annotations that lead out of the image root."
    )
    include: values.Kinds = _input(
        "labels,boxes,captions",
        "The annotations to write, of labels, boxes, captions, masks and keypoints. Masks and "
        "keypoints bring their boxes.",
        metavar="KINDS",
    )
    class_masks: values.Location | None = _input(
        None,
        "A folder of per-pixel class masks, or one that holds images and masks.",
        metavar="PATH",
    )
    mask_values: values.MaskValues = _input(
        None,
        "Maps values or colours of class masks to class ids, as in 255=1, 1-255=1 or #ff0000=2. "
        "Other values stay as they are. Without it, black and white masks become 0 and 1.",
        metavar="PAIRS",
    )
    encoding: values.Encoding | None = _input(
        None,
        "The encoding of annotation text, such as gbk or cp1251. It holds for all text files.",
        metavar="NAME",
    )
    strict: bool = _input(False, "Fail, and publish nothing, on any warning about the input.")
    accept: values.StopNames = _input(
        None, "Go on despite these stops. Each stop's message gives its name.", metavar="NAMES"
    )

    image_size: values.Sizes = _images(
        None,
        "224, 320x240 (width x height), or a list of sizes. Without it, images keep their size.",
        metavar="SIZES",
    )
    fit: Literal["crop", "pad", "stretch", "shorter", "longer"] | None = _images(
        None,
        "How an image meets the size. The default is crop, or pad (centred, on black) with boxes "
        "or masks. shorter and longer keep the aspect ratio and set that side.",
    )
    interpolation: Literal["lanczos", "bilinear", "nearest"] = _images(
        "lanczos", "The resize filter. nearest keeps pixel art sharp."
    )
    image_format: Literal["jpeg", "png"] | None = _images(
        None, "How images are stored. The default is jpeg, or png with four channels."
    )
    quality: int = _images(90, "JPEG quality.", ge=1, le=100)
    channels: Annotated[Literal[1, 3, 4], values.AsNumber] = _images(3, "Grey, RGB or RGBA.")
    background: values.Colour = _images(
        "white", "The colour under transparent pixels: a name, #rrggbb or R,G,B.", metavar="COLOUR"
    )
    color: Literal["ignore", "srgb"] = _images(
        "ignore", "Ignore an ICC profile, as TensorFlow does, or convert to sRGB."
    )
    value_range: values.ValueRange = _images(
        None,
        "The source values that become 0 and 255, for 16-bit, signed and floating-point images. "
        "auto takes one range for the whole set from a sample, and records it.",
        metavar="LOW,HIGH|auto",
    )
    bands: values.Bands = _images(
        None, "The bands of a TIFF that become the channels, counted from 1.", metavar="BANDS"
    )

    class_names: values.NamesOrFile = _labels(
        None,
        "A list, or a .txt file with a name on each line, that fixes the label order. Without it, "
        "the order is the one that the input declares, or sorted.",
        metavar="NAMES",
    )
    label_pattern: values.LabelPattern | None = _labels(
        None,
        "Takes each label from the file's name: prefix for all before its number, as in "
        "cat.12.jpg, or a regular expression whose first group is the label.",
        metavar="PATTERN",
    )
    label_offset: int = _labels(0, "The first image label.", ge=0, le=LARGEST_LABEL_OFFSET)
    keep_category_ids: bool = _labels(
        False, "Label boxes with COCO's own category ids, not with numbers from 1."
    )

    image_column: str | None = _tables(
        None, "The column or key that names or holds the image.", metavar="COLUMN"
    )
    label_column: values.Names = _tables(
        None, "The column of classes, or several columns of 0 and 1.", metavar="COLUMNS"
    )
    label_separator: str | None = _tables(
        None, "What parts several labels in one cell: a character, space or none.", metavar="TEXT"
    )
    caption_column: values.Names = _tables(None, "The columns of captions.", metavar="COLUMNS")
    split_column: str | None = _tables(
        None, "The column that names the split, or none.", metavar="COLUMN"
    )
    box_columns: values.Names = _tables(
        None, "A box's four columns, or one that holds all four numbers.", metavar="COLUMNS"
    )
    box_format: Literal["xyxy", "xywh", "cxcywh", "yxyx"] | None = _tables(
        None,
        "A box's four numbers, where column names do not tell: two corners, a corner and the "
        "size, the centre and the size, or two corners with y first.",
    )
    box_units: Literal["pixels", "fractions"] | None = _tables(
        None, "The units of boxes. Without it, a table's are fractions if none is over 1.5."
    )
    keep_columns: values.Names = _tables(
        None, "Columns to write as image/column/NAME, typed by their values.", metavar="COLUMNS"
    )

    splits: values.Shares = _splits(
        None,
        "Stratified shares, such as train:0.8,validation:0.2, for images that have no split. "
        "Without it, they all go to train.",
        metavar="SHARES",
    )
    folds: int | None = _splits(
        None, "Write this many stratified splits, fold0 and up, in place of train.", ge=2, le=100
    )
    group_by: str | None = _splits(
        None, "A table column whose rows stay in one split or fold.", metavar="COLUMN"
    )
    max_per_class: int | None = _splits(
        None, "Keep a seeded choice of at most this many images of a class in each split.", ge=1
    )
    limit: int | None = _splits(
        None, "Keep a seeded choice of at most this many images in each split.", ge=1
    )
    seed: int = _splits(0, "Decides the order, the splits and the caps.")

    duplicates: Literal["report", "drop", "drop_near", "drop_leaks"] = _cleaning(
        "report",
        "drop keeps one of byte-identical sources, from test if it can. drop_near does so for "
        "re-saved and resized copies too. drop_leaks drops training copies of held-out images.",
    )
    exclude: values.Location | None = _cleaning(
        None, "Ids to leave out: one on each line, or a table with an id column.", metavar="FILE"
    )
    min_side: int | None = _cleaning(None, "Leave out sources with a shorter side.", ge=1)
    drop: Annotated[
        tuple[Literal["blank", "blurry", "dark", "bright", "odd_shape"], ...], values.AsList
    ] = _cleaning(
        None,
        "Leave out images that are blank, blurry, dark, bright or of an odd_shape.",
        metavar="ISSUES",
    )
    rename_classes: values.PairsOrFile = _cleaning(
        None,
        "Pairs such as kitten=cat, which may merge classes, or a file of them.",
        metavar="PAIRS",
    )
    keep_classes: values.NamesOrFile = _cleaning(
        None, "Keep only these classes, by their new names.", metavar="NAMES"
    )
    drop_classes: values.NamesOrFile = _cleaning(
        None,
        "Leave out these classes. An image goes with its last label, and stays without its boxes.",
        metavar="NAMES",
    )
    transform: Annotated[
        Any,
        BeforeValidator(parse_transform),
        PlainSerializer(lambda given: given and given.spelling),
    ] = _cleaning(
        None,
        "A function of yours that is given each upright source and its sample. It returns the "
        "image, the image and a dict of columns, or None to drop it.",
        metavar="FILE.py:NAME",
    )

    container: ContainerName = _shards(
        "tfrecord",
        "The kind of shard. array_record is for Grain and TFDS, webdataset for PyTorch, and "
        "parquet for Hugging Face.",
    )
    num_shards: int | None = _shards(
        None, "Shards in each split; fewer if one would be empty.", ge=1, le=99_999
    )
    shard_size: values.ByteCount = _shards(
        "128MB", "The size to aim for, without --num_shards.", metavar="BYTES"
    )
    hosts: int = _shards(1, "Make each shard count a multiple of this many TPU hosts.", ge=1)
    layout: Literal["standard", "kaggle"] = _shards(
        "standard", "kaggle has the folders, keys and names of Kaggle's flower competition."
    )
    index: bool = _shards(False, "Write a record index for each shard, for DALI and `tfrecord`.")

    base: values.Location | None = _updating(
        None,
        "An earlier version, whose records, splits, label numbers and source ids are kept. It may "
        "be the output. Without --input, the input and options that it recorded are the defaults.",
        metavar="DIR",
    )
    add: values.Locations = _updating(
        None,
        "Another input, whose ids start with its name. All other images keep their ids, and later "
        "updates read it too. Repeat it to add several.",
        metavar="PATH",
    )
    append: bool = _updating(
        False,
        "With a base: leave each shard that loses or changes no record as it is, and put new "
        "images in new shards.",
    )

    max_rejected: values.CountOrShare = _limits(
        "5%", "With more rejected images than this count or share, the run fails.", metavar="N|N%"
    )
    # Phones take photos of 200 megapixels.
    max_pixels: int = _limits(250_000_000, "Reject an image with more pixels.", ge=1)
    max_file_bytes: values.ByteCount = _limits("256MB", "Reject a larger file.", metavar="BYTES")
    max_objects: int = _limits(10_000, "Refuse an input with more objects in one image.", ge=1)

    overwrite: bool = _run(False, "Replace a different data set in the output folder.")
    workers: int | None = _run(None, "Local cores to use. Without it, all.", ge=1)

    # Set by `plan`, which writes nothing to the output.
    _unpacked: str = ""
    _is_preview: bool = False
    # The local paths that were given as relative ones.
    _given_relative: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _note_relative_paths(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        config = validate(given)
        if isinstance(given, dict):
            config._given_relative = relative_paths.given_relative(given, config)
        return config

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.output in self.inputs:
            raise ValueError("--output is the same as --input. Choose a folder of its own.")
        if self.base in self.inputs:
            raise ValueError("--base is the same as --input. Give it a data set's folder.")
        if self.inputs[1:] and (self.image_root or self.class_masks):
            raise ValueError(
                "--image_root and --class_masks are for one input. Convert each input alone, and "
                "give the data sets as --input or --add."
            )
        if self.append and not self.base:
            raise ValueError("--append needs a --base to add to. Use `shardwright update DIR`.")
        if self.channels == 4 and self.image_format == "jpeg":
            raise ValueError("JPEG has no alpha channel. Drop --image_format, or --channels 4.")
        if self.fit and not self.image_size:
            raise ValueError(f"--fit {self.fit} needs an --image_size to fit into.")
        if len(self.bands) not in (0, 1, 3, 4):
            raise ValueError("--bands takes one band for grey, or three for red, green and blue.")
        if len(self.bands) == 4 and self.channels != 4:
            raise ValueError("--bands names four bands. Add --channels 4, or name three.")
        if self.group_by and not (self.splits or self.folds):
            raise ValueError("--group_by does nothing without --splits or --folds. Add one.")
        if len(self.box_columns) not in (0, 1, 4):
            raise ValueError("--box_columns takes four columns, or one that holds four numbers.")
        if self.image_root and self.input_format in ("folders", "flat"):
            raise ValueError("--image_root is for annotation files. Give the images as --input.")
        if self.label_pattern and self.input_format not in ("auto", "folders", "flat"):
            raise ValueError("--label_pattern is for images without annotations. Drop it.")
        if self.index and self.container != "tfrecord":
            raise ValueError("--index is for TFRecords. The manifest has each record's place.")
        if self.layout == "kaggle":
            self._check_kaggle()
        return self

    def _check_kaggle(self) -> None:
        needs = {
            "an --image_size": self.image_size,
            "--fit crop, pad or stretch": self.fit not in ("shorter", "longer"),
            "JPEG with --channels 3": self.stored_format == "jpeg" and self.channels == 3,
            "--container tfrecord": self.container == "tfrecord",
            "--label_offset 0": self.label_offset == 0,
            "no --class_masks": not self.class_masks,
            "no --keep_columns": not self.keep_columns,
            "no masks or keypoints in --include": not {"masks", "keypoints"} & set(self.include),
        }
        if unmet := [need for need, met in needs.items() if not met]:
            raise ValueError(f"--layout kaggle needs {' and '.join(unmet)}, as its notebooks do.")

    @property
    def inputs(self) -> tuple[str, ...]:
        """All of them: those of `input`, and then those that were added."""
        return tuple(dict.fromkeys([*self.first_inputs, *self.add]))

    @property
    def first_inputs(self) -> tuple[str, ...]:
        return (self.input,) if isinstance(self.input, str) else self.input

    @property
    def unpacked(self) -> str:
        return self._unpacked or storage.join(self.output, UNPACKED)

    @property
    def is_preview(self) -> bool:
        return self._is_preview

    def unpacking_to(self, folder: str, is_preview: bool) -> Self:
        other = self.model_copy()
        other._unpacked, other._is_preview = folder, is_preview
        return other

    @property
    def images(self) -> ImageOptions:
        return self.view(ImageOptions)

    @property
    def curation(self) -> CurationOptions:
        return self.view(CurationOptions)

    @property
    def wants_objects(self) -> bool:
        return "boxes" in self.include or "masks" in self.include or "keypoints" in self.include

    @property
    def data_sets(self) -> tuple[str, ...]:
        """They are never input, wherever they lie."""
        return (self.output, self.base) if self.base else (self.output,)

    @property
    def stored_format(self) -> str:
        return self.image_format or ("png" if self.channels == 4 else "jpeg")

    @property
    def size_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.image_size)) or (ORIGINAL,)

    @property
    def requested_splits(self) -> list[str]:
        folds = [fold_name(number) for number in range(self.folds or 0)]
        return folds + [name for name in self.splits if not (folds and name == TRAIN)]

    @property
    def recorded(self) -> dict[str, Any]:
        given = self.model_dump(mode="json", exclude=_ABOUT_THE_RUN | _ABOUT_THE_BASE)
        return given | {"transform_digest": self.transform and self.transform.digest}

    @property
    def relative_paths(self) -> dict[str, str]:
        """Each path that was given as a relative one, and the way to it from the output."""
        return relative_paths.seen_from(self.output, self._given_relative)

    @property
    def defaults(self) -> dict[str, Any]:
        return type(self)(input=self.input, output=self.output).recorded

    def view(self, kind: type[_View]) -> _View:
        """Its `input` names all of them, for messages."""
        own = {"input": " and ".join(self.inputs), "is_merged": len(self.inputs) > 1}
        names = kind._fields  # type: ignore[attr-defined]
        return kind(*(own[name] if name in own else getattr(self, name) for name in names))
