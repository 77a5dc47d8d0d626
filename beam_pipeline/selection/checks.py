"""Refuses inputs and options that are wrong in a way that shows before any image is read."""

from collections import Counter
from collections.abc import Iterable, Iterator

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TRAIN, is_split, split_named, split_order
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.sources.joining import losses
from beam_pipeline.sources.joining.losses import Doubt
from beam_pipeline.sources.scan_result import IN_TWO_SPLITS, LABELLED_TWICE, Diagnostics, ScanResult

# A set that is meant to be multi-label has several labels on more than this share of its images.
_MULTI_LABEL_SHARE = 0.05


def check_input(stats: SampleStats, options: SelectionOptions) -> None:
    """Raises DataError if the input lacks what a flag asks for, or has unusable boxes or splits."""
    if options.group_by and not stats.grouped:
        raise DataError(
            f"No image of {options.input} has a value for --group_by {options.group_by}.\n"
            "Give --input a table with that column, or let the --reader set Sample.group."
        )
    check_boxes(stats.annotations["implausible"], stats.annotations["boxes"], options.input)
    _check_included(stats, options)
    splits = sorted(filter(None, stats.images), key=split_order)
    unknown = [split for split in splits if not is_split(split)]
    if unknown:
        raise DataError(
            f"A sample has the split {unknown[0]!r}, which readers would not find.\n"
            "Give it train, validation, test, a fold such as fold0, or None."
        )
    all_have_splits = not stats.images[None]
    # Folds are parts of train.
    present = {split_named(split) or TRAIN for split in splits}
    asks_for_new_splits = bool(options.splits.keys() - present)
    if all_have_splits and asks_for_new_splits:
        raise DataError(
            f"Every image of {options.input} has a split already ({', '.join(splits)}), and "
            "--splits divides only those that have none.\n"
            "Drop --splits, use --folds, or point --input at the one folder to divide."
        )


def stop_if_input_is_doubtful(
    stats: SampleStats, scan_result: ScanResult, options: SelectionOptions
) -> None:
    """Raises a stop if the run would lose or misread much of its input, unless that is accepted."""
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
    """Yields a doubt if more images are listed in two splits than are left to train on.

    Such an image goes to the held-out split.
    """
    count = diagnostics.repairs[IN_TWO_SPLITS]
    training_images = stats.images[TRAIN] + stats.images[None]
    if count > training_images:
        yield Doubt(
            name="overlapping_splits",
            seen=f"{count:,} images of {options.input} are listed in two splits, such as "
            f"{diagnostics.examples[IN_TWO_SPLITS]}. That leaves {training_images:,} to "
            "train on.",
            if_accepted="To write each once, to test if it is listed there, else to validation",
            advice="Otherwise, list each image in one split.",
        )


def _several_labels(
    stats: SampleStats, diagnostics: Diagnostics, options: SelectionOptions
) -> Iterator[Doubt]:
    """Yields a doubt if a few contradictory rows would make the whole data set multi-label."""
    count = diagnostics.suspicious[LABELLED_TWICE]
    is_only_cause = 0 < stats.with_several_labels <= count
    if is_only_cause and count < _MULTI_LABEL_SHARE * stats.total:
        yield Doubt(
            name="several_labels",
            seen=f"{count:,} of {stats.total:,} images of {options.input} are listed more than "
            f"once with different labels, such as {diagnostics.examples[LABELLED_TWICE]}. "
            "No other image has several labels.",
            if_accepted="To give each all of its labels, which makes the data set multi-label",
            advice="If an image should have one label, remove its other rows.",
        )


def _check_included(stats: SampleStats, options: SelectionOptions) -> None:
    """Raises DataError if --include or --keep_columns asks for something that no image has."""
    mask_count = stats.annotations["masks"] + stats.annotations["class masks"]
    for kind, count in (("masks", mask_count), ("keypoints", stats.most_keypoints)):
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


def check_target(stats: SampleStats, column: str, input: str) -> None:
    """Raises DataError unless the column holds numbers, and no image has a class."""
    if stats.column_types.get(column, "missing") == "missing":
        others = ", ".join(sorted(stats.column_types.keys() - {column})) or "none"
        raise DataError(
            f"No image of {input} has a value for --target_column {column}. Other columns that "
            f"were read: {others}.\nName a column of a table, or a part of --path_pattern."
        )
    if column in stats.non_numbers:
        raise DataError(
            f"--target_column {column} of {input} holds {stats.non_numbers[column]!r}, which is "
            "not a number that fits a float32.\nCorrect it, or leave a missing value empty. For "
            "classes, use --label_column."
        )
    if stats.classes:
        name = min(stats.classes)
        raise DataError(
            f"{stats.examples[name]} has the class {name!r}, and a data set with --target_column "
            "has none.\nGive the samples no labels and no boxes, or drop --target_column."
        )


def check_boxes(implausible: int, boxes: int, input: str) -> None:
    """Raises DataError if more than half of the boxes are implausible, as in the wrong units."""
    if 2 * implausible > boxes:
        raise DataError(
            f"{implausible:,} of {boxes:,} boxes in {input} lie far outside their image, or "
            "within its first pixel. Pixels may stand where fractions belong (AutoML, Vertex and "
            "YOLO take fractions; COCO and VOC pixels), corners where sizes belong (COCO takes "
            "x, y, width, height), or the images were resized after they were annotated.\n"
            "Correct the annotations; for a table or COCO, --box_format and --box_units say how "
            "to read them."
        )


def all_dropped_error(dropped: Counter[str], input: str, warnings: Iterable[str] = ()) -> DataError:
    """Returns the error for a run that drops every image. `dropped` counts them by reason."""
    warning_lines = "".join(f"{warning}\n" for warning in sorted(warnings))
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
    return DataError(
        f"No image of {input} is left, because all were dropped: {reasons}.\n"
        f"{warning_lines}Change the options so that they leave out fewer images."
    )
