"""The warnings about an input that are known before any image is read."""

from collections.abc import Iterator

from beam_pipeline.sources.joining import losses
from beam_pipeline.sources.scan_result import (
    DIVIDED_GROUP,
    ENCODED_AS,
    IN_TWO_SPLITS,
    LABELLED_TWICE,
    NO_IMAGE,
    NOT_ANNOTATED,
    NOT_LISTED,
    REFUSED_MEMBER,
    REPEATED_NAME,
    TASK_NOT_ANNOTATED,
    UNUSED_MASK,
    Diagnostics,
)

# For each key of `Diagnostics` that causes a warning: what the key counts, and advice for the user.
_WARNING_TEXTS = {
    IN_TWO_SPLITS: (
        "Images listed in two splits",
        "Each was written once: to test if it is listed there, else to validation.",
    ),
    NOT_ANNOTATED: (
        "Images that no annotation names were not written",
        "To write all images without annotations, set --input_format folders.",
    ),
    NOT_LISTED: (
        "Images that are in none of the set's splits were not written",
        "To include them, add them to a list such as train.txt, or to the YAML file's folders.",
    ),
    NO_IMAGE: (
        "Annotation files whose image is not there",
        "If the images lie elsewhere, set --image_root.",
    ),
    UNUSED_MASK: (
        "Files that look like masks were not read",
        "To read them, name their folder with --class_masks, or for COCO panoptic, --include "
        "masks. If they are ordinary images, set --input_format folders.",
    ),
    LABELLED_TWICE: (
        "Images listed more than once with different labels",
        "Each image gets all of its labels, which makes the data set multi-label. If an image "
        "should have one label, remove the other rows.",
    ),
    DIVIDED_GROUP: (
        "Groups that lie in several splits, because their images keep their earlier splits",
        "To assign every image to a split again, use `convert --overwrite`.",
    ),
    REFUSED_MEMBER: (
        "Members of archives that are links, or whose names lead outside, were not read",
        "If they are needed, repack the archive with the files themselves.",
    ),
    REPEATED_NAME: (
        "Files that were skipped because the archives have a later one of the same name",
        "If both are needed, give each archive as an --input of its own.",
    ),
    TASK_NOT_ANNOTATED: (
        "Images whose Label Studio task was skipped or not annotated were not written",
        "For an image without objects, submit an empty annotation.",
    ),
}


def input_warnings(diagnostics: Diagnostics) -> Iterator[str]:
    """Yields the text of each warning that the diagnostics of the inputs call for."""
    yield from sorted(diagnostics.warnings)
    yield from losses.warnings(diagnostics)

    counts = diagnostics.repairs + diagnostics.ignored + diagnostics.suspicious
    texts = dict(_WARNING_TEXTS)
    for key in sorted(counts):
        if key.startswith(ENCODED_AS):
            encoding = key.removeprefix(ENCODED_AS)
            texts[key] = (f"Files read as {encoding}", "--encoding confirms or corrects that.")
    for key, (subject, advice) in texts.items():
        if counts[key]:
            yield f"{subject}: {counts[key]:,}, such as {diagnostics.examples[key]}. {advice}"
