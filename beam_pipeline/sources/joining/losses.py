"""Judges whether an input was read with so much missing that the result would be wrong.

Reading counts what it keeps and leaves out in `Diagnostics.tallies`. A small loss draws a warning.
A large one is a `Doubt`, for which `selection.checks` stops the run.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.sample.split_names import TEST, split_order
from beam_pipeline.sources.scan_result import (
    IMAGE_KEPT,
    NO_IMAGE,
    NO_SIDECAR,
    NOT_ANNOTATED,
    NOT_LISTED,
    SHAPE_KEPT,
    SHAPE_LEFT_OUT,
    SPLIT_WITHOUT_IMAGES,
    UNREAD_FILE,
    UNREAD_LIST,
    UNUSED_MASK,
    Diagnostics,
    Tally,
)

_SHAPE_REPAIR = "shape_left_out_"
_FEW_SHAPES = 10


class Doubt(NamedTuple):
    """A reason to stop, which `--accept` with its name overrules."""

    name: str
    seen: str
    # What the user would be choosing with `--accept`.
    if_accepted: str
    advice: str = ""
    other_ways: tuple[stops.Way, ...] = ()

    def as_stop(self) -> stops.StopError:
        """Returns the error to raise."""
        accepting = stops.accepting(self.name, self.if_accepted)
        return stops.stop(self.seen, *self.other_ways, accepting, advice=self.advice)


class _Input:
    """The tallies of one input."""

    def __init__(self, path: str, diagnostics: Diagnostics) -> None:
        self.path = path
        self.diagnostics = diagnostics

    def by_split(self, what: str) -> Counter[str | None]:
        counts = Counter[str | None]()
        for tally, count in self.diagnostics.tallies.items():
            if tally.input == self.path and tally.what == what and count:
                counts[tally.split] = count
        return counts

    def total(self, what: str) -> int:
        return self.by_split(what).total()

    def example(self, what: str, splits: Collection[str | None] = (None,)) -> str:
        examples = self.diagnostics.tally_examples
        tallies = (Tally(self.path, what, split) for split in splits)
        return min(examples[tally] for tally in tallies if tally in examples)

    def lacking(self, what: str) -> Counter[str | None]:
        """Like `by_split`, but without a test split whose answers are all kept back."""
        counts = self.by_split(what)
        if self.by_split(IMAGE_KEPT)[TEST] == self.by_split(NO_SIDECAR)[TEST]:
            del counts[TEST]
        return counts


def _inputs(diagnostics: Diagnostics) -> list[_Input]:
    paths = sorted({tally.input for tally in diagnostics.tallies})
    return [_Input(path, diagnostics) for path in paths]


def _named(splits: Collection[str | None]) -> list[str]:
    return sorted(filter(None, splits), key=split_order)


def warnings(diagnostics: Diagnostics) -> Iterator[str]:
    """Yields a warning for each input that has images without their annotation file."""
    for input in _inputs(diagnostics):
        lacking = input.lacking(NO_SIDECAR)
        if lacking:
            yield (
                f"Images without an annotation file were written without its annotations: "
                f"{lacking.total():,}, such as {input.example(NO_SIDECAR, lacking)}. "
                "Give an image that has nothing to annotate an empty file."
            )


def doubts(diagnostics: Diagnostics, made_splits: Collection[str]) -> Iterator[Doubt]:
    """Yields each large loss. `made_splits` are those that `--splits` asks for."""
    for input in _inputs(diagnostics):
        yield from _unread_annotations(input)
        yield from _unread_lists(input, made_splits)
        yield from _missing_sidecars(input)
        yield from _unannotated_images(input)
        yield from _unlisted_images(input)
        yield from _missing_images(input)
        yield from _unread_shapes(input)


def _unread_annotations(input: _Input) -> Iterator[Doubt]:
    without = "To write the images without labels"
    if input.total(UNUSED_MASK):
        folder = input.example(UNUSED_MASK)
        yield Doubt(
            name="unread_annotations",
            seen=f"{folder} holds what look like the masks of the images. Without --class_masks "
            "they are not read, and the images have no other labels.",
            if_accepted=without,
            other_ways=(stops.Way("To read them as class masks", {"class_masks": folder}),),
        )
    elif input.total(UNREAD_FILE):
        yield Doubt(
            name="unread_annotations",
            seen=f"{input.example(UNREAD_FILE)} seems to annotate the images, and was not read. "
            "The images have no other labels.",
            if_accepted=without,
            advice="If it is a table, give it as --input, with --image_column. Otherwise, export "
            "the annotations as COCO, VOC, YOLO or a table.",
        )


def _unread_lists(input: _Input, made_splits: Collection[str]) -> Iterator[Doubt]:
    for split in _named(input.by_split(UNREAD_LIST)):
        if split not in made_splits and not input.by_split(IMAGE_KEPT)[split]:
            yield Doubt(
                name="unread_list",
                seen=f"{input.example(UNREAD_LIST, [split])} seems to list the {split} images, "
                "and was not read. They would be trained on.",
                if_accepted="To ignore the list",
                advice="Folders of images follow their lists if there is also a train.txt, and no "
                "--splits. Annotations need a file for each split, or a column for --split_column.",
            )


def _missing_sidecars(input: _Input) -> Iterator[Doubt]:
    lacking, kept = input.lacking(NO_SIDECAR), input.by_split(IMAGE_KEPT)
    for split in _named(lacking):
        if 2 * lacking[split] > kept[split]:
            yield Doubt(
                name="missing_annotations",
                seen=f"{lacking[split]:,} of {kept[split]:,} {split} images have no annotation "
                f"file, such as {input.example(NO_SIDECAR, [split])}.",
                if_accepted="To write them as images that have nothing to annotate",
                advice="Otherwise, check that all annotation files were copied, and are named as "
                "their images are.",
            )


def _unannotated_images(input: _Input) -> Iterator[Doubt]:
    for share, example in _mostly_left_out(input, NOT_ANNOTATED):
        yield Doubt(
            name="unannotated_images",
            seen=f"{share} have no annotation, such as {example}.",
            if_accepted="To leave them out",
            advice="Otherwise, check that all annotation files were copied, and name the images "
            "as they are called.",
        )


def _unlisted_images(input: _Input) -> Iterator[Doubt]:
    for share, example in _mostly_left_out(input, NOT_LISTED):
        yield Doubt(
            name="unlisted_images",
            seen=f"{share} are in none of the set's splits, such as {example}.",
            if_accepted="To leave them out",
            advice="To have them, add them to a list such as train.txt, or to the YAML file's "
            "folders.",
        )


def _mostly_left_out(input: _Input, reason: str) -> Iterator[tuple[str, str]]:
    """Yields the share and an example of each split, and the whole, that loses over half."""
    lost, kept = input.lacking(reason), input.by_split(IMAGE_KEPT)
    for split in _named(lost):
        if lost[split] > kept[split]:
            share = f"{lost[split]:,} of {lost[split] + kept[split]:,} {split} images"
            yield share, input.example(reason, [split])
    if lost.total() > kept.total():
        share = f"{lost.total():,} of {lost.total() + kept.total():,} images"
        yield share, input.example(reason, lost)


def _missing_images(input: _Input) -> Iterator[Doubt]:
    seen = []
    for split in _named(input.by_split(SPLIT_WITHOUT_IMAGES)):
        if split != TEST:
            example = input.example(SPLIT_WITHOUT_IMAGES, [split])
            seen.append(f"{example} annotates the {split} images, and none of them is there.")
    if input.total(NO_IMAGE) > input.total(IMAGE_KEPT):
        seen.append(
            f"The images of {input.total(NO_IMAGE):,} annotation files are not there, such as "
            f"that of {input.example(NO_IMAGE)}. Only {input.total(IMAGE_KEPT):,} images are."
        )
    if seen:
        yield Doubt(
            name="missing_images",
            seen=seen[0],
            if_accepted="To write the images that are there",
            advice="Otherwise, check that all images were copied. If they lie elsewhere, set "
            "--image_root.",
        )


def _unread_shapes(input: _Input) -> Iterator[Doubt]:
    """A set may well have a line or two points for each of its boxes."""
    lost, kept = input.total(SHAPE_LEFT_OUT), input.total(SHAPE_KEPT)
    if lost <= 2 * kept or (kept and lost <= _FEW_SHAPES):
        return
    repairs = sorted(key for key in input.diagnostics.repairs if key.startswith(_SHAPE_REPAIR))
    kinds = ", ".join(key.removeprefix(_SHAPE_REPAIR) for key in repairs)
    yield Doubt(
        name="unread_shapes",
        seen=f"{lost:,} of {lost + kept:,} shapes in {input.path} have no area, or are of a kind "
        f"that is not read ({kinds or 'flat boxes or polygons'}).",
        if_accepted="To leave them out",
        advice="Otherwise, export them as boxes, polygons or COCO masks.",
    )
