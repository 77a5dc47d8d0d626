"""Reads captions from a text file for each image, as img2dataset and diffusion trainers keep them.

The text file has the same stem as its image, and each of its lines is one caption:

    cat.jpg
    cat.txt     A grey cat asleep on a sofa.

It may also be called `cat.jpg.txt`, or have another of the `CAPTION_KINDS`, such as `cat.caption`.
Files with an unknown extension are read only if --input_format is stated.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from beam_pipeline.sample import Blob
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout import folders, sidecars
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.sidecars import Sidecars
from beam_pipeline.sources.layout.unexplained import Unexplained
from beam_pipeline.sources.listing.inventory import CAPTION_KINDS, OTHER, FileGroup, kind_of
from beam_pipeline.sources.rows import AnnotationRow, extension, key_of
from beam_pipeline.stops import Way

# Matches two letters in a row, in any script.
_WORD = re.compile(r"[^\W\d_]{2}")
# Matches a control character, which only a binary file has.
_BINARY = re.compile(r"[\x00-\x08]")
# Matches what programs keep beside images: markup, settings, addresses and checksums.
_MACHINE_WRITTEN = re.compile(r"\A\s*(?:[<{\[#]|[\w-]+\s*[:=\[])|[0-9a-f]{32}")
_LARGEST_CAPTION_FILE = 10_000
_GROUPS_TO_OPEN = 5


def parse(file: Blob, content: str) -> Iterator[AnnotationRow]:
    """Yields one row, with a caption for each line of the file that is not blank."""
    lines = map(str.strip, content.split("\n"))
    captions = tuple(filter(None, lines))
    yield AnnotationRow(
        # The caller fills in the image's path, from the stem of the text file.
        uri="",
        # The split comes from the row that the image gets from its folders, not from this one.
        split="",
        captions=captions,
        # A text file that is named for no image, such as a README, must not add an image.
        optional=True,
    )


def _holds_words(content: str) -> bool:
    # A label file, such as KITTI's, also has a word on each line, but it is mostly numbers.
    tokens = content.split()
    number_count = sum(map(fields.is_number, tokens))
    is_mostly_numbers = number_count > len(tokens) / 2
    return not is_mostly_numbers and bool(_WORD.search(content)) and not _BINARY.search(content)


def _has_image_stem(probe: InputProbe, path: str) -> bool:
    stem, _ = posixpath.splitext(posixpath.basename(path))
    return key_of(stem) in probe.folders_by_key


def _is_caption_file(probe: InputProbe, path: str) -> bool:
    """Returns whether captions are wanted, and the file is prose with the stem of an image."""
    if "captions" not in probe.options.include:
        return False
    if extension(path) in CAPTION_KINDS:
        return _has_image_stem(probe, path) and _holds_words(probe.head(path))
    return probe.options.input_format == "captions" and lies_among_captions(probe, path)


def lies_among_captions(probe: InputProbe, path: str) -> bool:
    """Returns whether a file has an unknown extension, and its group has files that hold captions.

    Such a group mixes extensions, so the file itself may be anything.
    """
    if kind_of(path) != OTHER:
        return False
    for group in probe.groups:
        if group.kind == OTHER and any(file.uri == path for file in group.files):
            return bool(caption_groups(probe, [group]))
    return False


def caption_groups(probe: InputProbe, groups: list[FileGroup]) -> list[FileGroup]:
    """Returns the groups, with each one of the kind OTHER replaced by its parts that hold captions.

    A part has the files of one extension, and that extension is its kind.
    """
    result = []
    for group in groups:
        if group.kind != OTHER:
            result.append(group)
            continue
        for part in _parts_with_image_stems(probe, group):
            content = probe.head(max(part.files, key=lambda file: file.size).uri)
            if _holds_words(content) and not _MACHINE_WRITTEN.search(content):
                result.append(part)
    return result


def _parts_with_image_stems(probe: InputProbe, group: FileGroup) -> Iterator[FileGroup]:
    """Yields a group for each extension whose files are short and have the stems of images."""
    for kind in sorted({extension(file.uri) for file in group.files} - {""}):
        files = [file for file in group.files if extension(file.uri) == kind]
        is_short = all(file.size <= _LARGEST_CAPTION_FILE for file in files)
        if is_short and any(_has_image_stem(probe, file.uri) for file in files):
            count = group.count * len(files) // len(group.files)
            yield replace(group, kind=kind, files=files, count=count)


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields files that seem to hold the captions of most images, and are not read."""
    options = probe.options
    formats = plan.metadata.input_formats
    if options.input_format != "auto" or "captions" not in options.include:
        return
    if formats & {"folders", "flat"}:
        yield from _with_unknown_extension(probe, "captions")
        yield from _named_like_members(probe)
    elif "webdataset" in formats:
        yield from _with_unknown_extension(probe, "webdataset")


def _with_unknown_extension(probe: InputProbe, input_format: str) -> Iterator[Unexplained]:
    groups = []
    counts: Counter[str] = Counter()
    for group in probe.groups:
        if group.kind == OTHER and group not in probe.images:
            for part in _parts_with_image_stems(probe, group):
                groups.append(group)
                counts[part.kind] += part.count
    if 2 * counts.total() <= probe.image_count:
        return
    for part in caption_groups(probe, groups[:_GROUPS_TO_OPEN]):
        if 2 * counts[part.kind] > probe.image_count:
            yield Unexplained(
                f"Most images have a {part.kind} file of words, such as {part.files[0].uri}.",
                [Way("If they are captions", {"input_format": input_format})],
            )
            return


def _named_like_members(probe: InputProbe) -> Iterator[Unexplained]:
    """Yields captions that share only a key with their images, as `0.cap` does with `0.img`."""
    groups = [group for group in probe.groups if group.kind in CAPTION_KINDS]
    if 2 * sum(group.count for group in groups) <= probe.image_count:
        return
    images_by_folder = {group.folder: group for group in probe.images}
    for group in groups[:_GROUPS_TO_OPEN]:
        images = images_by_folder.get(group.folder)
        if not images:
            continue
        path = group.files[0].uri
        key, _, ending = posixpath.basename(path).partition(".")
        _, _, image_ending = posixpath.basename(images.files[0].uri).partition(".")
        image = probe.find(group.folder, f"{key}.{image_ending}", is_image=False)
        if not image or image == path:
            continue
        stem, _ = posixpath.splitext(path)
        if key_of(stem) != key_of(image) and _holds_words(probe.head(path)):
            yield Unexplained(
                f"{path} seems to be the caption of {image}. Names that agree only up to their "
                f"first dot are paired only in a tar. To read the {ending} files, pack the folder "
                "as a tar, or give the WebDataset shards that it came from."
            )
            return


def _plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for plain folders of images, with the caption files added as sidecars.

    The folders still give the splits and the classes, and an image without a caption is kept.
    """
    mappings = sidecars.pair_each_kind(probe, caption_groups(probe, evidence.groups))
    plan = folders.plan(probe)
    # The input is reported as "captions", which the caller adds, and not as "folders" too.
    plan.metadata.input_formats.clear()
    plan.add_sidecars(Sidecars(mappings, parse))
    return plan


FORMAT = AnnotationFormat(
    plan=_plan,
    looks_for="text file of words for an image",
    describes_one=_is_caption_file,
    is_last_resort=True,
)
