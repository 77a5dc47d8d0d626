"""Reasons to publish nothing."""

from beam_pipeline.config.convert import Config
from beam_pipeline.encoding.write_stats import WriteStats
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import is_split, split_order
from beam_pipeline.selection.sample_stats import SampleStats


def check_input(census: SampleStats, config: Config) -> None:
    """What can be refused before any image is read."""
    if config.group_by and not census.grouped:
        raise DataError(
            f"No image of {config.input} has a value for --group_by {config.group_by}.\n"
            "Give --input a table with that column."
        )
    _check_boxes(census.annotations["implausible"], census.annotations["boxes"], config)
    _check_included(census, config)
    present = sorted(filter(None, census.images), key=split_order)
    if unknown := [split for split in present if not is_split(split)]:
        raise DataError(
            f"A sample has the split {unknown[0]!r}, which readers would not find.\n"
            "Give it train, validation, test, a fold such as fold0, or None."
        )
    if not census.images[None] and config.splits.keys() - set(present):
        raise DataError(
            f"Every image of {config.input} has a split already ({', '.join(present)}), and "
            "--splits divides only those that have none.\n"
            "Drop --splits, use --folds, or point --input at the one folder to divide."
        )


def _check_included(census: SampleStats, config: Config) -> None:
    counts = census.annotations
    held = {"masks": counts["masks"] + counts["class masks"], "keypoints": census.most_keypoints}
    for kind, count in held.items():
        if kind in config.include and not count:
            raise DataError(
                f"--include asks for {kind}, and {config.input} has none.\n"
                f"Take {kind} out of --include, or point --input at annotations that have them."
            )
    if config.keep_columns and not census.column_types:
        raise DataError(
            f"No image of {config.input} has a value for --keep_columns.\n"
            "Give --input a table with those columns."
        )


def _check_boxes(implausible: int, boxes: int, config: Config) -> None:
    if 2 * implausible > boxes:
        raise DataError(
            f"{implausible:,} of {boxes:,} boxes in {config.input} lie far outside their image, or "
            "within its first pixel. Pixels may stand where fractions belong (AutoML, Vertex and "
            "YOLO take fractions; COCO and VOC pixels), corners where sizes belong (COCO takes "
            "x, y, width, height), or the images were resized after they were annotated.\n"
            "Correct the annotations; for a table or COCO, --box_format and --box_units say how "
            "to read them."
        )


def check_result(tally: WriteStats, expected: int, config: Config) -> None:
    written, rejected = tally.written(), tally.section("reject").total()
    dropped = tally.section("drop").total()
    if written + rejected + dropped != expected:
        raise DataError(
            f"{expected} images of {config.input} were chosen, but {written + rejected + dropped} "
            "came back from the workers.\nRun the command again, on another runner if it recurs."
        )
    if not written or rejected > config.rejects_allowed(expected):
        raise DataError(_too_many_rejects(tally, expected, config))
    _check_boxes(tally.section("boxes")["implausible"], tally.section("boxes")["read"], config)
    if empty := [split for split in config.requested_splits if not tally.written(split)]:
        raise DataError(
            f"The split {empty[0]} would be empty: {config.input} has too few images"
            f"{' or groups' if config.group_by else ''} for it.\n"
            "Give it a larger share of --splits, or ask for fewer --folds."
        )


def _too_many_rejects(tally: WriteStats, expected: int, config: Config) -> str:
    reasons = tally.section("reject")
    listed = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    fix = "Fix those files"
    if tally.written():
        fix += f", or raise --max_rejected (now {config.max_rejected}); finished parts are reused"
    return "\n".join(
        [
            f"{reasons.total():,} of {expected:,} images in {config.input} were rejected "
            f"({listed}), so nothing was published. For example:",
            *(f"  {reject.id}: {reject.detail}" for reject in tally.reject_examples),
            f"{fix}.",
        ]
    )
