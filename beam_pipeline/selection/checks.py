"""What can be refused before any image is read."""

from collections import Counter
from collections.abc import Iterable, Iterator

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TRAIN, is_split, split_order
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.sources.joining import losses
from beam_pipeline.sources.joining.losses import Doubt
from beam_pipeline.sources.scan_result import IN_TWO_SPLITS, LABELLED_TWICE, Diagnostics, ScanResult

# A set that is meant to be multi-label has several labels on more than this share of its images.
_FEW_IMAGES = 0.05


def check_input(stats: SampleStats, options: SelectionOptions) -> None:
    if options.group_by and not stats.grouped:
        raise DataError(
            f"No image of {options.input} has a value for --group_by {options.group_by}.\n"
            "Give --input a table with that column."
        )
    check_boxes(stats.annotations["implausible"], stats.annotations["boxes"], options.input)
    _check_included(stats, options)
    present = sorted(filter(None, stats.images), key=split_order)
    if unknown := [split for split in present if not is_split(split)]:
        raise DataError(
            f"A sample has the split {unknown[0]!r}, which readers would not find.\n"
            "Give it train, validation, test, a fold such as fold0, or None."
        )
    if not stats.images[None] and options.splits.keys() - set(present):
        raise DataError(
            f"Every image of {options.input} has a split already ({', '.join(present)}), and "
            "--splits divides only those that have none.\n"
            "Drop --splits, use --folds, or point --input at the one folder to divide."
        )


def check_notices(stats: SampleStats, scan_result: ScanResult, options: SelectionOptions) -> None:
    """Stops a run that would lose much of its input, or misread it, unless that is accepted."""
    diagnostics = scan_result.diagnostics
    doubts = [
        *losses.doubts(diagnostics, made_splits=options.splits.keys()),
        *_overlapping_splits(stats, diagnostics, options),
        *_several_labels(stats, diagnostics, options),
    ]
    for doubt in doubts:
        if doubt.name not in options.accept:
            raise doubt.as_stop()


def _overlapping_splits(
    stats: SampleStats, diagnostics: Diagnostics, options: SelectionOptions
) -> Iterator[Doubt]:
    """An image in two splits goes to the held-out one, which may leave little to train on."""
    count = diagnostics.repairs[IN_TWO_SPLITS]
    left = stats.images[TRAIN] + stats.images[None]
    if count > left:
        yield Doubt(
            name="overlapping_splits",
            seen=f"{count:,} images of {options.input} are listed in two splits, such as "
            f"{diagnostics.examples[IN_TWO_SPLITS]}. That leaves {left:,} to train on.",
            if_accepted="To write each once, to test if it is listed there, else to validation",
            advice="Otherwise, list each image in one split.",
        )


def _several_labels(
    stats: SampleStats, diagnostics: Diagnostics, options: SelectionOptions
) -> Iterator[Doubt]:
    """A few rows that contradict each other would make a whole data set multi-label."""
    count = diagnostics.suspicious[LABELLED_TWICE]
    if 0 < stats.with_several_labels <= count < _FEW_IMAGES * stats.total:
        yield Doubt(
            name="several_labels",
            seen=f"{count:,} of {stats.total:,} images of {options.input} are listed more than "
            f"once with different labels, such as {diagnostics.examples[LABELLED_TWICE]}. "
            "No other image has several labels.",
            if_accepted="To give each all of its labels, which makes the data set multi-label",
            advice="If an image should have one label, remove its other rows.",
        )


def _check_included(stats: SampleStats, options: SelectionOptions) -> None:
    counts = stats.annotations
    held = {"masks": counts["masks"] + counts["class masks"], "keypoints": stats.most_keypoints}
    for kind, count in held.items():
        if kind in options.include and not count:
            raise DataError(
                f"--include asks for {kind}, and {options.input} has none.\n"
                f"Take {kind} out of --include, or point --input at annotations that have them."
            )
    if options.keep_columns and not stats.column_types:
        raise DataError(
            f"No image of {options.input} has a value for --keep_columns.\n"
            "Give --input a table with those columns."
        )


def check_boxes(implausible: int, boxes: int, input: str) -> None:
    if 2 * implausible > boxes:
        raise DataError(
            f"{implausible:,} of {boxes:,} boxes in {input} lie far outside their image, or "
            "within its first pixel. Pixels may stand where fractions belong (AutoML, Vertex and "
            "YOLO take fractions; COCO and VOC pixels), corners where sizes belong (COCO takes "
            "x, y, width, height), or the images were resized after they were annotated.\n"
            "Correct the annotations; for a table or COCO, --box_format and --box_units say how "
            "to read them."
        )


def nothing_left(dropped: Counter[str], input: str, warnings: Iterable[str] = ()) -> DataError:
    said = "".join(f"{each}\n" for each in sorted(warnings))
    listed = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
    return DataError(f"No image of {input} is left: dropped are {listed}.\n{said}Leave out fewer.")
