"""What a user should hear about the annotations of a data set that was written."""

from collections.abc import Iterator

from beam_pipeline.config.convert import Config
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sources.findings import IN_TWO_SPLITS, NOT_ANNOTATED, Notes

_KEYS = {"labels": keys.LABEL, "boxes": keys.OBJECT_LABEL, "captions": keys.CAPTION}
_ANNOTATION_FILES = (".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml")


def annotation_warnings(stats: Stats, notes: Notes, config: Config) -> Iterator[str]:
    if count := notes.repairs[IN_TWO_SPLITS]:
        yield (
            f"Images listed in two splits: {count:,}, such as {notes.examples[IN_TWO_SPLITS]}. "
            "Each was written once: to test if it is listed there, else to validation."
        )
    if count := notes.ignored[NOT_ANNOTATED]:
        yield (
            f"Images that no annotation names were not written: {count:,}, such as "
            f"{notes.examples[NOT_ANNOTATED]}."
        )
    if config.input_format == "auto" and notes.input_formats <= {"folders", "flat"}:
        yield from _unread_files(notes)
    asked = [kind for kind in _KEYS if kind in config.include]
    absent = [kind for kind in asked if _KEYS[kind] not in stats.features]
    if absent and len(asked) < len(_KEYS) and stats.layout == "standard":
        yield f"--include asks for {' and '.join(absent)}, and the input has none."
    if 0 in stats.object_ids:
        yield "A category has the id 0, which detectors take for the background."
    boxes = sum(sum(split.object_counts.values()) for split in stats.splits.values())
    if 3 * stats.repairs.get("box_corners_swapped", 0) > max(boxes, 10):
        yield "Many boxes had their corners swapped. If they hold sizes, set --box_format xywh."


def _unread_files(notes: Notes) -> Iterator[str]:
    counts = [
        f"{notes.ignored[kind]:,} {kind}" for kind in _ANNOTATION_FILES if notes.ignored[kind]
    ]
    if counts:
        yield (
            f"Files not read as annotations: {', '.join(counts)}. If they are some, give one as "
            "--input, or name their --input_format."
        )
