"""Checks whether so much of an input was left out that the data set would be wrong.

Reading counts what it keeps and leaves out in `Diagnostics.tallies`. A small loss causes a warning.
A large loss becomes a `Doubt`, for which `selection.checks` stops the run.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.sample.split_names import TEST, split_order
from beam_pipeline.sources.scan_result import (
    IMAGE_KEPT,
    IN_NO_TABLE,
    IN_TABLE,
    NO_IMAGE,
    NO_SIDECAR,
    NOT_ANNOTATED,
    NOT_LISTED,
    SHAPE_KEPT,
    SHAPE_LEFT_OUT,
    SPLIT_WITHOUT_IMAGES,
    STRAY_ROW,
    UNREAD_LIST,
    Diagnostics,
    Tally,
)

# The keys in `Diagnostics.repairs` for shapes that were left out are this prefix and the kind.
_SHAPE_REPAIR_PREFIX = "shape_left_out_"
# Losing up to this many shapes does not stop the run, as long as any shape is kept.
_FEW_SHAPES = 10


class Doubt(NamedTuple):
    """A reason to stop the run, which the user can overrule with `--accept NAME`."""

    name: str
    # The sentence that tells the user what was found.
    seen: str
    # What the user would be choosing with `--accept`, such as "To leave them out".
    if_accepted: str
    advice: str = ""
    # Commands to offer besides the one with `--accept`.
    other_ways: tuple[stops.Way, ...] = ()

    def as_stop(self) -> stops.StopError:
        """Returns the error that stops the run and offers each way to continue."""
        accepting = stops.accepting(self.name, self.if_accepted)
        return stops.stop(self.seen, *self.other_ways, accepting, advice=self.advice)


class _InputTallies:
    """The tallies of one input."""

    def __init__(self, path: str, diagnostics: Diagnostics) -> None:
        self.path = path
        self.diagnostics = diagnostics

    def by_split(self, what: str) -> Counter[str | None]:
        """Returns the count of `what` in each split that has any."""
        counts: Counter[str | None] = Counter()
        for tally, count in self.diagnostics.tallies.items():
            if tally.input == self.path and tally.what == what and count:
                counts[tally.split] = count
        return counts

    def total(self, what: str) -> int:
        """Returns the count of `what` in all splits together."""
        return self.by_split(what).total()

    def example(self, what: str, splits: Collection[str | None] = (None,)) -> str:
        """Returns the example file of `what` that sorts first among these splits."""
        examples = self.diagnostics.tally_examples
        tallies = (Tally(self.path, what, split) for split in splits)
        return min(examples[tally] for tally in tallies if tally in examples)

    def losses_by_split(self, what: str) -> Counter[str | None]:
        """Returns the counts of `by_split`, without the test split if it has no annotations at all.

        Many data sets keep the answers for their test images secret, and that is not a loss.
        """
        counts = self.by_split(what)
        if self.by_split(IMAGE_KEPT)[TEST] == self.by_split(NO_SIDECAR)[TEST]:
            del counts[TEST]
        return counts

    def tables(self) -> list[str]:
        """Returns the paths of the tables that --table joins to this input."""
        kinds = {tally.what for tally in self.diagnostics.tallies if tally.input == self.path}
        return sorted(what.removeprefix(IN_TABLE) for what in kinds if what.startswith(IN_TABLE))

    def in_no_table(self) -> tuple[Counter[str | None], int]:
        """Returns the images of each split that no --table names, and how many might be named.

        A test split that no table names at all is left out of both, as that is no loss.
        """
        unnamed = self.by_split(IN_NO_TABLE)
        kept = self.by_split(IMAGE_KEPT)
        if unnamed[TEST] == kept[TEST] and kept[TEST] < kept.total():
            del unnamed[TEST], kept[TEST]
        return unnamed, kept.total()


def _tallies_by_input(diagnostics: Diagnostics) -> list[_InputTallies]:
    paths = sorted({tally.input for tally in diagnostics.tallies})
    return [_InputTallies(path, diagnostics) for path in paths]


def _named_splits(splits: Collection[str | None]) -> list[str]:
    return sorted(filter(None, splits), key=split_order)


def warnings(diagnostics: Diagnostics) -> Iterator[str]:
    """Yields a warning for each input that has images without their annotations."""
    for tallies in _tallies_by_input(diagnostics):
        yield from _table_warnings(tallies)
        missing = tallies.losses_by_split(NO_SIDECAR)
        if missing:
            yield (
                f"Images without an annotation file were written without its annotations: "
                f"{missing.total():,}, such as {tallies.example(NO_SIDECAR, missing)}. "
                "Give an image that has nothing to annotate an empty file."
            )


def _table_warnings(tallies: _InputTallies) -> Iterator[str]:
    """Yields a warning for the images in no --table, and for each table that names few images."""
    unnamed, total = tallies.in_no_table()
    if unnamed:
        yield (
            f"Images that no --table names were written without what the tables give: "
            f"{unnamed.total():,}, such as {tallies.example(IN_NO_TABLE, unnamed)}."
        )
        return
    kept = tallies.by_split(IMAGE_KEPT)
    for path in tallies.tables():
        named = tallies.by_split(IN_TABLE + path)
        # A table may be about one split alone.
        if not named or any(count < kept[split] for split, count in named.items()):
            yield f"{path} names only {named.total():,} of the {total:,} images."


def doubts(diagnostics: Diagnostics, made_splits: Collection[str]) -> Iterator[Doubt]:
    """Yields a reason to stop for each large loss in each input.

    `made_splits` are the splits that --splits asks for.
    """
    for tallies in _tallies_by_input(diagnostics):
        yield from _unread_lists(tallies, made_splits)
        yield from _unmatched_tables(tallies)
        yield from _missing_sidecars(tallies)
        yield from _unannotated_images(tallies)
        yield from _unlisted_images(tallies)
        yield from _missing_images(tallies)
        yield from _unread_shapes(tallies)


def _unread_lists(tallies: _InputTallies, made_splits: Collection[str]) -> Iterator[Doubt]:
    """Yields a doubt for each split whose list was not read, and that gets no images otherwise."""
    for split in _named_splits(tallies.by_split(UNREAD_LIST)):
        if split not in made_splits and not tallies.by_split(IMAGE_KEPT)[split]:
            yield Doubt(
                name="unread_list",
                seen=f"{tallies.example(UNREAD_LIST, [split])} seems to list the {split} images, "
                "and was not read. They would be trained on.",
                if_accepted="To ignore the list",
                advice="Folders of images follow their lists if there is also a train.txt, and no "
                "--splits. Annotations need a file for each split, or a column for --split_column.",
            )


def _unmatched_tables(tallies: _InputTallies) -> Iterator[Doubt]:
    """Yields a doubt if the tables of --table name under half of the images.

    So does one table that names under half of them, if most of its rows name no image.
    """
    unnamed, total = tallies.in_no_table()
    problems = []
    for path in tallies.tables():
        named = tallies.total(IN_TABLE + path)
        if 2 * named < total and tallies.total(STRAY_ROW + path) > named:
            problems.append(
                f"{path} names only {named:,} of the {total:,} images. Most of its rows name no "
                f"image, such as {tallies.example(STRAY_ROW + path)}."
            )
    if 2 * unnamed.total() > total:
        problems.append(
            f"{unnamed.total():,} of {total:,} images are not in "
            f"{' or '.join(tallies.tables())}, such as {tallies.example(IN_NO_TABLE, unnamed)}."
        )
    if problems:
        yield Doubt(
            name="missing_annotations",
            seen=problems[0],
            if_accepted="To write the other images without what the table gives",
            advice="Otherwise, check that the table uses the images' file names. --image_column "
            "chooses the column that holds them.",
        )


def _missing_sidecars(tallies: _InputTallies) -> Iterator[Doubt]:
    """Yields a doubt for each split in which over half of the images have no annotation file."""
    missing = tallies.losses_by_split(NO_SIDECAR)
    kept = tallies.by_split(IMAGE_KEPT)
    for split in _named_splits(missing):
        if 2 * missing[split] > kept[split]:
            yield Doubt(
                name="missing_annotations",
                seen=f"{missing[split]:,} of {kept[split]:,} {split} images have no annotation "
                f"file, such as {tallies.example(NO_SIDECAR, [split])}.",
                if_accepted="To write them as images that have nothing to annotate",
                advice="Otherwise, check that all annotation files were copied, and are named as "
                "their images are.",
            )


def _unannotated_images(tallies: _InputTallies) -> Iterator[Doubt]:
    """Yields a doubt for each split, and for the input, if most of its images lack annotations."""
    for share, example in _mostly_left_out(tallies, NOT_ANNOTATED):
        yield Doubt(
            name="unannotated_images",
            seen=f"{share} have no annotation, such as {example}.",
            if_accepted="To leave them out",
            advice="Otherwise, check that all annotation files were copied, and that they use the "
            "images' file names.",
        )


def _unlisted_images(tallies: _InputTallies) -> Iterator[Doubt]:
    """Yields a doubt for each split, and for the input, if most of its images are not listed."""
    for share, example in _mostly_left_out(tallies, NOT_LISTED):
        yield Doubt(
            name="unlisted_images",
            seen=f"{share} are in none of the set's splits, such as {example}.",
            if_accepted="To leave them out",
            advice="To include them, add them to a list such as train.txt, or to the YAML file's "
            "folders.",
        )


def _mostly_left_out(tallies: _InputTallies, reason: str) -> Iterator[tuple[str, str]]:
    """Yields a phrase such as "7 of 9 train images" and an example wherever over half are lost.

    Each split is checked, and then the input as a whole.
    """
    lost = tallies.losses_by_split(reason)
    kept = tallies.by_split(IMAGE_KEPT)
    for split in _named_splits(lost):
        if lost[split] > kept[split]:
            share = f"{lost[split]:,} of {lost[split] + kept[split]:,} {split} images"
            yield share, tallies.example(reason, [split])
    if lost.total() > kept.total():
        share = f"{lost.total():,} of {lost.total() + kept.total():,} images"
        yield share, tallies.example(reason, lost)


def _missing_images(tallies: _InputTallies) -> Iterator[Doubt]:
    """Yields one doubt if too many annotated images are missing.

    That is so if a split other than test has none of its images, or if more images are missing than
    were found.
    """
    problems = []
    for split in _named_splits(tallies.by_split(SPLIT_WITHOUT_IMAGES)):
        if split != TEST:
            example = tallies.example(SPLIT_WITHOUT_IMAGES, [split])
            problems.append(f"{example} annotates the {split} images, and none of them is there.")
    missing = tallies.total(NO_IMAGE)
    kept = tallies.total(IMAGE_KEPT)
    if missing > kept:
        problems.append(
            f"The images of {missing:,} annotation files are not there, such as "
            f"that of {tallies.example(NO_IMAGE)}. Only {kept:,} images were found."
        )
    if problems:
        yield Doubt(
            name="missing_images",
            seen=problems[0],
            if_accepted="To write the images that are there",
            advice="Otherwise, check that all images were copied. If they lie elsewhere, set "
            "--image_root.",
        )


def _unread_shapes(tallies: _InputTallies) -> Iterator[Doubt]:
    """Yields one doubt if over two thirds of the shapes were left out.

    A few lost shapes raise no doubt, as long as any shape was kept.
    """
    lost = tallies.total(SHAPE_LEFT_OUT)
    kept = tallies.total(SHAPE_KEPT)
    # A sound data set may well have a line or two points for each of its boxes.
    if lost <= 2 * kept or (kept and lost <= _FEW_SHAPES):
        return
    keys = sorted(
        key for key in tallies.diagnostics.repairs if key.startswith(_SHAPE_REPAIR_PREFIX)
    )
    kinds = ", ".join(key.removeprefix(_SHAPE_REPAIR_PREFIX) for key in keys)
    yield Doubt(
        name="unread_shapes",
        seen=f"{lost:,} of {lost + kept:,} shapes in {tallies.path} have no area, or are of a kind "
        f"that is not read ({kinds or 'flat boxes or polygons'}).",
        if_accepted="To leave them out",
        advice="Otherwise, export them as boxes, polygons or COCO masks.",
    )
