"""Defines `Config`, which holds the options of `convert`, `update` and `plan`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, PlainSerializer, model_validator

from beam_pipeline import storage
from beam_pipeline.config import relative_paths, values
from beam_pipeline.config.base import ACCEPT_HELP, HOSTS_HELP, Options, group
from beam_pipeline.config.transform import parse_user_code
from beam_pipeline.config.views import CurationOptions, ImageOptions, SourceOptions
from beam_pipeline.dataset.layout import ORIGINAL, UNPACKED
from beam_pipeline.dataset.output_layouts import LAYOUTS, LayoutName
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
_Function = Annotated[
    Any,
    BeforeValidator(parse_user_code),
    PlainSerializer(lambda code: code.spelling if code else None),
]

# These options change no byte of the data set, so they are not among its recorded options.
_RUN_OPTIONS = {"output", "overwrite", "workers", "max_rejected", "max_objects", "strict", "accept"}
# `stats.json` records these options under `base`, and the next update does not inherit them.
_BASE_OPTIONS = {"base", "append"}
# These options say how to read the input, which is all up to a --reader if there is one.
_REPLACED_BY_READER = (
    "path_pattern",
    "line_format",
    "label_pattern",
    "table",
    "class_masks",
    "image_root",
    "image_column",
    "label_column",
    "label_separator",
    "caption_column",
    "split_column",
    "box_columns",
    "box_format",
    "box_units",
)
# These options are about classes, which a data set with a --target_column does not have.
_NEEDING_CLASSES = (
    "label_pattern",
    "class_names",
    "rename_classes",
    "keep_classes",
    "drop_classes",
    "max_per_class",
    "class_masks",
    "box_columns",
    "line_format",
)


class Config(Options):
    """The options of a conversion, validated and frozen.

    Pass a `Config` to `ReadSamples` and `WriteDataset` to convert inside your own Beam pipeline.
    `convert` builds one for you. Each keyword argument has the name of a flag of `shardwright
    convert`, and takes a string or a Python value. The attributes hold the parsed values.

    The most used options are below. For all of them, see `shardwright convert --help` or
    docs/options.md. `config`, `wait`, `preflight`, `json` and `quiet` are not part of a `Config`.

    Attributes:
        input: The absolute path or bucket address of the images, or a tuple of several. Required.
        output: The absolute path or bucket address of the data set's folder. Required.
        image_size: The sizes to store, as a tuple of (width, height). Give it as 224, "320x240" or
            a list of sizes. If it is empty, images keep their size.
        fit: "crop", "pad", "stretch", "shorter" or "longer". None means "crop", or "pad" if there
            are boxes or masks.
        image_format: "jpeg" or "png". None means "jpeg", or "png" with four channels.
        splits: The share of each split, by its name. Give it as a dict or as a string such as
            "train:0.8,validation:0.2". If it is empty, images without a split go to train.
        include: The annotations to write, out of "labels", "boxes", "captions", "masks" and
            "keypoints".
        target_column: A numeric column to store for regression, in place of classes.
        where: A SQL condition that selects images, if the input is a data set.
        duplicates: "report", "drop", "drop_near" or "drop_leaks".
        container: The shard format: "tfrecord", "array_record", "webdataset" or "parquet".
        num_shards: The number of shards in each split. With None, `shard_size` decides it.
        seed: The seed for the order of the images, the splits and the caps.
        overwrite: Whether a different data set in `output` may be replaced.

    Raises:
        ShardwrightError: If an option is unknown, missing or invalid, or contradicts another. This
            error is also a ValueError.

    Example:
        >>> from beam_pipeline import Config
        >>> splits = "train:75%,val:25%"
        >>> config = Config(input="photos", output="pets", image_size=224, splits=splits)
        >>> config.image_size
        (Size(width=224, height=224),)
        >>> config.splits
        {'train': 0.75, 'validation': 0.25}
    """

    # Without this signature, a type checker would demand the parsed type of each field.
    if TYPE_CHECKING:

        def __init__(self, **options: Any) -> None: ...

    input: values.Inputs = _input(
        ...,
        "The images to convert: a folder, an archive, a file of annotations or of records, or a "
        "data set. It may be local or in a bucket. Repeat the flag to merge several inputs.",
        metavar="PATH",
    )
    output: values.Location = _input(
        ..., "The folder to write the data set to, local or in a bucket.", metavar="PATH"
    )
    input_format: Literal["auto", "folders", "flat", values.AnnotationFormatName] = _input(
        "auto",
        "The layout or annotation format of the input. auto detects it. folders means a folder "
        "for each class, and flat means images without labels. For an AutoML CSV file, give "
        "table.",
    )
    path_pattern: values.PathPatterns = _input(
        None,
        "A pattern that says what each part of an image's path inside the input means, as in "
        "'data/{split}/{label}/*'. {split} and {label} set those values, and any other name in "
        "braces becomes a column. * matches within one name, and ** matches any number of "
        "folders. Images that do not match are ignored. Repeat the flag to give several patterns, "
        "and the first that matches applies.",
        metavar="PATTERN",
    )
    table: values.Locations = _input(
        None,
        "Another table to join to the images, for any input format. It can supply splits, labels, "
        "groups or columns. Repeat the flag to join several.",
        metavar="FILE",
    )
    line_format: values.LineFormat = _input(
        None,
        "If every image has a text file with one box on each line, this names the fields of a "
        "line, as in 'x y w h _ label'. Write _ for a field to skip.",
        metavar="FIELDS",
    )
    reader: _Function = _input(
        None,
        "Your own Python function that reads the input. It is given the input's path, and yields "
        "a Sample for each image. Use it for a layout that no other flag can describe.",
        metavar="FILE.py:NAME",
    )
    image_root: values.Location | None = _input(
        None,
        "The folder that holds an annotation file's images, if they are not next to that file. "
        "Also use it if the annotations have gs:// addresses or absolute paths, and the images "
        "were since copied to this folder.",
        metavar="PATH",
    )
    allow_outside_root: bool = _input(
        False,
        "Read an image even if its path in an annotation file leads out of the folder of the "
        "images, or out of --image_root.",
    )
    include: values.Kinds = _input(
        "labels,boxes,captions",
        "The annotations to write: any of labels, boxes, captions, masks and keypoints. Masks and "
        "keypoints are written together with their boxes.",
        metavar="KINDS",
    )
    class_masks: values.Location | None = _input(
        None,
        "A folder of masks for semantic segmentation, in which each pixel holds a class. It may "
        "be the folder that holds the images.",
        metavar="PATH",
    )
    mask_values: values.MaskValues = _input(
        None,
        "Which class id each value or colour in the class masks stands for, as in 255=1, 1-255=1 "
        "or #ff0000=2. Values that you do not list stay as they are. By default, a mask that is "
        "only black and white gets the ids 0 and 1.",
        metavar="PAIRS",
    )
    encoding: values.Encoding | None = _input(
        None,
        "The text encoding of annotation files, such as gbk or cp1251. It applies to all text "
        "files.",
        metavar="NAME",
    )
    strict: bool = _input(
        False, "Fail without publishing anything if there is any warning about the input."
    )
    accept: values.StopNames = _input(None, ACCEPT_HELP, metavar="NAMES")

    image_size: values.Sizes = _images(
        None,
        "The size of the stored images: 224, 320x240 (width x height), or a list of sizes. By "
        "default, images keep their size.",
        metavar="SIZES",
    )
    fit: Literal["crop", "pad", "stretch", "shorter", "longer"] | None = _images(
        None,
        "How an image is fitted to --image_size. crop keeps the centre, pad centres the whole "
        "image on black, and stretch distorts it. shorter and longer keep the aspect ratio, and "
        "resize the shorter or the longer side to the size. The default is crop, or pad if there "
        "are boxes or masks.",
    )
    interpolation: Literal["lanczos", "bilinear", "nearest"] = _images(
        "lanczos", "The resize filter. nearest keeps pixel art sharp."
    )
    image_format: Literal["jpeg", "png"] | None = _images(
        None, "The format of the stored images. The default is jpeg, or png with four channels."
    )
    quality: int = _images(90, "The JPEG quality, from 1 to 100.", ge=1, le=100)
    channels: Annotated[Literal[1, 3, 4], values.AsNumber] = _images(
        3, "The number of channels: 1 for grey, 3 for RGB or 4 for RGBA."
    )
    background: values.Colour = _images(
        "white",
        "The colour to put under transparent pixels when the alpha channel is dropped. Give a "
        "name, #rrggbb or R,G,B.",
        metavar="COLOUR",
    )
    color: Literal["ignore", "srgb"] = _images(
        "ignore",
        "What to do if an image has an ICC colour profile: ignore the profile, as TensorFlow "
        "does, or convert the image to sRGB.",
    )
    value_range: values.ValueRange = _images(
        None,
        "For 16-bit, signed and floating-point images, the source values that are stored as 0 and "
        "as 255. auto chooses one range for the whole data set from a sample of the images, and "
        "records it.",
        metavar="LOW,HIGH|auto",
    )
    bands: values.Bands = _images(
        None,
        "Which bands of a multi-band TIFF become the channels, as in 4,3,2. Bands are counted "
        "from 1.",
        metavar="BANDS",
    )

    class_names: values.NamesOrFile = _labels(
        None,
        "The class names in label order, as a list or as a .txt file with one name on each line. "
        "By default, classes have the order that the input declares, or else are sorted.",
        metavar="NAMES",
    )
    label_pattern: values.LabelPattern | None = _labels(
        None,
        "Take each label from the file's name. Give the word prefix to use the text before the "
        "file's number, such as cat in cat.12.jpg. Or give a regular expression whose first group "
        "is the label.",
        metavar="PATTERN",
    )
    label_offset: int = _labels(
        0,
        "The label number of the first class, such as 1 for a trainer that keeps 0 for the "
        "background. It applies to the labels of images, not of boxes.",
        ge=0,
        le=LARGEST_LABEL_OFFSET,
    )
    keep_category_ids: bool = _labels(
        False, "Label boxes with COCO's own category ids, instead of numbering the classes from 1."
    )

    image_column: str | None = _tables(
        None,
        "The column of a table, or the key of a record, that holds the image or its path.",
        metavar="COLUMN",
    )
    label_column: values.Names = _tables(
        None,
        "The column that holds the class, or several columns of 0 and 1, one for each class.",
        metavar="COLUMNS",
    )
    target_column: str | None = _tables(
        None,
        "A numeric column, or a name in --path_pattern, to store as the target for regression. The "
        "data set then has no classes and no boxes.",
        metavar="NAME",
    )
    label_separator: str | None = _tables(
        None,
        "The character that separates several labels in one cell. Give the word space for a "
        "space, or none if every cell is one label.",
        metavar="TEXT",
    )
    caption_column: values.Names = _tables(
        None, "The columns that hold captions.", metavar="COLUMNS"
    )
    split_column: str | None = _tables(
        None,
        "The column that names each image's split. Give none to ignore such a column.",
        metavar="COLUMN",
    )
    box_columns: values.Names = _tables(
        None,
        "The four columns of a box, or one column that holds all four numbers.",
        metavar="COLUMNS",
    )
    box_format: Literal["xyxy", "xywh", "cxcywh", "yxyx"] | None = _tables(
        None,
        "The meaning of a box's four numbers, if the column names do not show it. xyxy is two "
        "corners, xywh is a corner and the size, cxcywh is the centre and the size, and yxyx is "
        "two corners with y first.",
    )
    box_units: Literal["pixels", "fractions"] | None = _tables(
        None,
        "The units of box coordinates. By default, a table's boxes are read as fractions if no "
        "number is over 1.5.",
    )
    keep_columns: values.Names = _tables(
        None,
        "The columns to copy into the records as image/column/NAME. The type of each is inferred "
        "from its values.",
        metavar="COLUMNS",
    )

    splits: values.Shares = _splits(
        None,
        "The share of the images that each split gets, such as train:0.8,validation:0.2. It "
        "applies only to images that the input does not put in a split. Each class is divided in "
        "these shares, and copies of an image stay together. By default, all such images go to "
        "train.",
        metavar="SHARES",
    )
    folds: int | None = _splits(
        None,
        "Divide the training images into this many folds for cross-validation, with the same mix "
        "of classes in each. The folds are named fold0, fold1 and so on, and replace train.",
        ge=2,
        le=100,
    )
    group_by: str | None = _splits(
        None,
        "Keep images that have the same value of this, such as a patient, in the same split or "
        "fold. Give a table's column, or a name in --path_pattern.",
        metavar="NAME",
    )
    where: str | None = _splits(
        None,
        "Read only the images that meet this SQL condition on the manifest's columns, such as "
        '"score > 5". The input must be a data set that Shardwright wrote.',
        metavar="CONDITION",
    )
    max_per_class: int | None = _splits(
        None,
        "Keep at most this many images of each class in each split. --seed decides which.",
        ge=1,
    )
    limit: int | None = _splits(
        None, "Keep at most this many images in each split. --seed decides which.", ge=1
    )
    seed: int = _splits(
        0, "The seed for the order of the images, the splits, --limit and --max_per_class."
    )

    duplicates: Literal["report", "drop", "drop_near", "drop_leaks"] = _cleaning(
        "report",
        "What to do with copies of an image. report keeps them all. drop keeps one of each set of "
        "byte-identical files, preferring a copy in test. drop_near does the same for re-saved, "
        "resized, mirrored and turned copies too. drop_leaks drops training copies of validation "
        "and test images. In an update, those two also drop the cropped, tilted and recoloured "
        "copies that an attached embedding column shows.",
    )
    exclude: values.Location | None = _cleaning(
        None,
        "A file of image ids to leave out: one id on each line, or a table with an id column.",
        metavar="FILE",
    )
    min_side: int | None = _cleaning(
        None, "Leave out source images whose shorter side has fewer pixels than this.", ge=1
    )
    drop: Annotated[
        tuple[Literal["blank", "blurry", "dark", "bright", "odd_shape"], ...], values.AsList
    ] = _cleaning(
        None,
        "Leave out images that have these flaws: any of blank, blurry, dark, bright and odd_shape.",
        metavar="ISSUES",
    )
    rename_classes: values.PairsOrFile = _cleaning(
        None,
        "Rename or merge classes. Give pairs such as kitten=cat, or a file of such pairs.",
        metavar="PAIRS",
    )
    keep_classes: values.NamesOrFile = _cleaning(
        None,
        "Keep only these classes. Use the names that they have after --rename_classes.",
        metavar="NAMES",
    )
    drop_classes: values.NamesOrFile = _cleaning(
        None,
        "Leave out these classes. An image that loses all of its labels is left out too, but an "
        "image that only loses its boxes stays.",
        metavar="NAMES",
    )
    transform: _Function = _cleaning(
        None,
        "Your own function to run on each image. It receives the upright source image and its "
        "sample. It returns the image, or the image and a dict of columns, or None to drop the "
        "image.",
        metavar="FILE.py:NAME",
    )

    container: ContainerName = _shards(
        "tfrecord",
        "The file format of the shards. array_record is for Grain and TFDS, webdataset for "
        "PyTorch, and parquet for Hugging Face.",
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
    layout: LayoutName = _shards(
        "standard",
        "The record keys and file names of the output. tfds has the keys of TensorFlow Datasets, "
        "which finds the data set by name if the output ends in NAME/1.0.0. kaggle has the keys "
        "and files of Kaggle's flower competition.",
    )
    index: bool = _shards(
        False,
        "Write an index file for each shard, with the position of every record. NVIDIA DALI and "
        "the Python package `tfrecord` use it.",
    )

    base: values.Location | None = _updating(
        None,
        "An earlier version of the data set to build on. Its records are reused, and its images "
        "keep their splits, label numbers and source ids. It may be the same folder as the "
        "output. Without --input, the input and options that the base recorded are the defaults.",
        metavar="DIR",
    )
    add: values.Locations = _updating(
        None,
        "Another input to add. The ids of its images start with the input's name, and all other "
        "images keep their ids. Later updates read it too. Repeat the flag to add several.",
        metavar="PATH",
    )
    append: bool = _updating(
        False,
        "In an update, leave every shard as it is if none of its records has changed, and put the "
        "new images in new shards.",
    )

    max_rejected: values.CountOrShare = _limits(
        "5%",
        "Fail if more than this number or share of the images is rejected, for example as damaged.",
        metavar="N|N%",
    )
    # The default leaves room for phone cameras, which reach 200 megapixels.
    max_pixels: int = _limits(250_000_000, "Reject an image that has more pixels than this.", ge=1)
    max_file_bytes: values.ByteCount = _limits(
        "256MB", "Reject a file that is larger than this.", metavar="BYTES"
    )
    max_objects: int = _limits(
        10_000, "Fail if any image of the input has more objects than this.", ge=1
    )

    overwrite: bool = _run(
        False,
        "If the output folder holds a different data set, replace it. Without this, the run "
        "refuses to.",
    )
    workers: int | None = _run(
        None, "The number of local cores to use. By default, all are used.", ge=1
    )

    # `for_plan` sets these two, because `plan` must write nothing to the output.
    _unpacked: str = ""
    _is_preview: bool = False
    # The absolute form of each local path that the user gave as a relative path.
    _given_relative: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _record_relative_paths(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        config = validate(given)
        if isinstance(given, dict):
            config._given_relative = relative_paths.find_relative(given, config)
        return config

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        """Raises ValueError if options contradict each other, or a needed one is missing."""
        if self.output in self.inputs:
            raise ValueError("--output is the same as --input. Choose a folder of its own.")
        if self.base in self.inputs:
            raise ValueError("--base is the same as --input. Give it a data set's folder.")
        if self.reader:
            self._check_reader()
        if self.target_column:
            self._check_target()
        if len(self.inputs) > 1 and (self.image_root or self.class_masks):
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
        if self.group_by and not self.assigns_splits:
            raise ValueError("--group_by does nothing without --splits or --folds. Add one.")
        if len(self.box_columns) not in (0, 1, 4):
            raise ValueError("--box_columns takes four columns, or one that holds four numbers.")
        if self.image_root and self.input_format in ("folders", "flat"):
            raise ValueError("--image_root is for annotation files. Give the images as --input.")
        if self.label_pattern and self.input_format not in ("auto", "folders", "flat"):
            raise ValueError("--label_pattern is for images without annotations. Drop it.")
        if self.label_pattern and self.path_pattern:
            raise ValueError(
                "--label_pattern and --path_pattern both say where the label is. Drop the first, "
                "and write the file's name in the second, as in '**/{label}.*.jpg'."
            )
        if self.index and self.container != "tfrecord":
            raise ValueError(
                "--index is for TFRecords. For other containers, the manifest has each "
                "record's position."
            )
        self._check_layout()
        return self

    def _check_reader(self) -> None:
        """Raises ValueError if an option says how to read the input, which `--reader` does."""
        stated = [name for name in _REPLACED_BY_READER if getattr(self, name)]
        if self.input_format != "auto":
            stated.append("input_format")
        if stated:
            raise ValueError(
                f"--reader and --{stated[0]} both say how to read the input. Drop --{stated[0]}, "
                "and let the reader give each Sample its labels, split and annotations. In an "
                f"update, --{stated[0]}= with no value drops the recorded one."
            )

    def _check_target(self) -> None:
        """Raises ValueError if an option is about classes, which `--target_column` replaces."""
        stated = [name for name in _NEEDING_CLASSES if getattr(self, name)]
        if set(self.label_column) - {"none"}:
            stated.append("label_column")
        if {"masks", "keypoints"} & set(self.include):
            stated.append("include")
        if stated:
            raise ValueError(
                f"--target_column makes a data set without classes or objects, which --{stated[0]} "
                f"asks for. Drop --{stated[0]}, or store the number beside them with "
                f"--keep_columns. In an update, --{stated[0]}= with no value drops the recorded "
                "one."
            )

    def _check_layout(self) -> None:
        """Raises a ValueError that lists every unmet requirement of `--layout`, if any."""
        layout = LAYOUTS[self.layout]
        needs: dict[str, object] = {}
        if layout.containers:
            containers = " or ".join(layout.containers)
            needs[f"--container {containers}"] = self.container in layout.containers
        if not layout.is_complete:
            # Such a record does not describe its image, so its readers assume all of this.
            has_shapes = {"masks", "keypoints"} & set(self.include)
            needs |= {
                "an --image_size": self.image_size,
                "--fit crop, pad or stretch": self.fit not in ("shorter", "longer"),
                "JPEG with --channels 3": self.stored_format == "jpeg" and self.channels == 3,
                "--label_offset 0": self.label_offset == 0,
                "no --class_masks": not self.class_masks,
                "no --keep_columns": not self.keep_columns,
                "no --target_column": not self.target_column,
                "no masks or keypoints in --include": not has_shapes,
            }
        unmet = [need for need, is_met in needs.items() if not is_met]
        if unmet:
            raise ValueError(
                f"--layout {self.layout} needs {' and '.join(unmet)}, as its readers do. "
                "Otherwise, use --layout standard."
            )

    @property
    def inputs(self) -> tuple[str, ...]:
        """Returns all inputs without repeats: those of `input`, and then those of `add`."""
        return tuple(dict.fromkeys([*self.first_inputs, *self.add]))

    @property
    def first_inputs(self) -> tuple[str, ...]:
        """Returns `input` as a tuple, without the inputs of `add`."""
        return (self.input,) if isinstance(self.input, str) else self.input

    @property
    def unpacked(self) -> str:
        """Returns the folder for the work files that are unpacked from containers."""
        return self._unpacked or storage.join(self.output, UNPACKED)

    @property
    def is_preview(self) -> bool:
        """Returns whether only a few images of each container are unpacked, which `plan` allows."""
        return self._is_preview

    def for_plan(self, unpack_folder: str, is_preview: bool) -> Self:
        """Returns a copy that unpacks containers into `unpack_folder`, and not into the output."""
        copy = self.model_copy()
        copy._unpacked = unpack_folder
        copy._is_preview = is_preview
        return copy

    @property
    def images(self) -> ImageOptions:
        """Returns the view of the options that describe the stored images."""
        return self.view(ImageOptions)

    @property
    def curation(self) -> CurationOptions:
        """Returns the view of the options that drop duplicates and flawed images."""
        return self.view(CurationOptions)

    @property
    def wants_objects(self) -> bool:
        """Returns whether `include` asks for boxes, masks or keypoints."""
        return "boxes" in self.include or "masks" in self.include or "keypoints" in self.include

    @property
    def keeps_every_column(self) -> bool:
        """Returns whether all columns of a data set or of a reader's samples are stored."""
        return not self.keep_columns

    @property
    def data_sets(self) -> tuple[str, ...]:
        """Returns the output and any base, which are never input, even inside an input folder."""
        return (self.output, self.base) if self.base else (self.output,)

    @property
    def stored_format(self) -> str:
        """Returns `image_format`, or else its default for the number of channels."""
        if self.image_format:
            return self.image_format
        return "png" if self.channels == 4 else "jpeg"

    @property
    def size_names(self) -> tuple[str, ...]:
        """Returns the names of the stored sizes, such as ("224x224",), or else ("original",)."""
        return tuple(map(str, self.image_size)) or (ORIGINAL,)

    @property
    def assigns_splits(self) -> bool:
        """Returns whether the run divides images among splits or folds."""
        return bool(self.splits or self.folds)

    @property
    def requested_splits(self) -> list[str]:
        """Returns the split names that `folds` and `splits` ask for. Folds replace train."""
        if not self.folds:
            return list(self.splits)
        folds = [fold_name(number) for number in range(self.folds)]
        return folds + [name for name in self.splits if name != TRAIN]

    @property
    def recorded(self) -> dict[str, Any]:
        """Returns the options that shape the data set, in the form that `stats.json` records."""
        options = self.model_dump(mode="json", exclude=_RUN_OPTIONS | _BASE_OPTIONS)
        transform_digest = self.transform.digest if self.transform else None
        return options | {"transform_digest": transform_digest}

    @property
    def relative_paths(self) -> dict[str, str]:
        """Maps each path that the user gave as relative to the same path relative to the output."""
        return relative_paths.relative_to_data_set(self.output, self._given_relative)

    @property
    def defaults(self) -> dict[str, Any]:
        """Returns what `recorded` would be if only `input` and `output` had been given."""
        return type(self)(input=self.input, output=self.output).recorded

    def view(self, kind: type[_View]) -> _View:
        """Returns the options that one stage needs, as the named tuple `kind` of `config.views`.

        Each field is filled from the attribute of the same name, with these exceptions. `input`
        names all inputs in one string, for messages, and `is_merged` says whether there are
        several. For the sources, a target is one more kept column, and turns off labels and boxes.
        """
        derived: dict[str, Any] = {
            "input": " and ".join(self.inputs),
            "is_merged": len(self.inputs) > 1,
        }
        if self.target_column and kind is SourceOptions:
            derived["keep_columns"] = tuple(dict.fromkeys([*self.keep_columns, self.target_column]))
            derived["include"] = ("captions",) if "captions" in self.include else ()
            derived["wants_objects"] = False
        names = kind._fields  # type: ignore[attr-defined]
        return kind(*(derived[name] if name in derived else getattr(self, name) for name in names))
