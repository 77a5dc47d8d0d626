"""Gathers the members of all archives by name, for the layout to look them up."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources.listing import FileBatch
from beam_pipeline.sources.listing.inventory import TEXT_KINDS, ListingSize, kind_of
from beam_pipeline.sources.scan_result import REPEATED_NAME, Diagnostics
from beam_pipeline.storage import members, mount
from beam_pipeline.storage.members import Locator, MemberReader

STOP_NAME = "repeated_files"
_FILES_PER_BUCKET = 4000
_LARGEST_TO_COMPARE = 16_000_000
_TWICE = members.refused("repeated_name", "its archive has several members of this name; repack it")


class UnpackedFile(NamedTuple):
    uri: str
    size: int
    version: str
    # Empty for a file that lies beside the archives.
    archive: str
    # Its place there.
    number: int
    # Whether it lies in the folder that was asked for.
    is_input: bool
    # Whether the user lets it replace a different file of the same path in another archive.
    may_replace: bool = False


class UnpackedBatch(NamedTuple):
    files: list[UnpackedFile]


class Indexed(NamedTuple):
    bucket: int
    buckets: int
    name: str


def partition(
    batch: UnpackedBatch, listed: ListingSize
) -> dict[tuple[int, int], list[UnpackedFile]]:
    """Divides files among buckets. Each key is a bucket's number, and how many there are."""
    count, buckets = 1 + listed.files // _FILES_PER_BUCKET, defaultdict(list)
    for file in batch.files:
        buckets[mount.bucket_of(file.uri, count), count].append(file)
    return buckets


def write(
    key: tuple[int, int], shares: Iterable[list[UnpackedFile]], work: str
) -> Iterator[Indexed | FileBatch | Diagnostics]:
    by_stem, diagnostics = defaultdict(list), Diagnostics()
    unpacked = itertools.chain.from_iterable(shares)
    for file in sorted(unpacked, key=lambda each: (each.archive, each.number)):
        folder, _, name = file.uri.rpartition("/")
        by_stem[folder, name.partition(".")[0]].append(file)
    known = {file.uri: file[1:3] for files in by_stem.values() for file in files}
    files = [file for each in by_stem.values() for file in _each_once(each, diagnostics, work)]
    yield Indexed(*key, mount.write_index(work, known))
    yield FileBatch.of(sorted(Blob(*file[:3]) for file in files if file.is_input))
    yield diagnostics


def _each_once(
    files: list[UnpackedFile], diagnostics: Diagnostics, work: str
) -> Iterable[UnpackedFile]:
    """They share a stem, as an image and its annotations do."""
    if len(files) == 1:
        return files
    images = {(f.uri, f.archive) for f in files if image_formats.has_image_name(f.uri)}
    if len(dict(images)) < len(images):
        # The shards of a WebDataset may each count from 0.
        diagnostics.repairs["archive_name_prefixed"] += len(images)
        files = list(map(_prefixed, files))
    last: dict[str, UnpackedFile] = {}
    for file in files:
        if (earlier := last.get(file.uri)) and image_formats.has_image_name(file.uri):
            file = file._replace(size=1, version=_TWICE)
        elif earlier:
            is_a_notice = posixpath.basename(file.uri).lower().startswith(("readme", "licen"))
            if not is_a_notice and not file.may_replace:
                _check_no_loss(earlier, file, work)
            diagnostics.ignore("repeated notice" if is_a_notice else REPEATED_NAME, file.uri)
        last[file.uri] = file
    return last.values()


def _check_no_loss(earlier: UnpackedFile, later: UnpackedFile, work: str) -> None:
    """Stops if two archives have different annotation files at one path.

    Within one archive the later file is a newer version, as tar itself has it.
    """
    is_from_two = earlier.archive and earlier.archive != later.archive
    if not is_from_two or kind_of(later.uri) not in TEXT_KINDS:
        return
    if earlier.size == later.size <= _LARGEST_TO_COMPARE:
        reader = MemberReader(work)
        first, second = (reader.read(f.uri, Locator.of(*f[:3])) for f in (earlier, later))
        if first == second:
            return
    raise stops.stop(
        f"{earlier.archive} and {later.archive} each have their own "
        f"{posixpath.basename(later.uri)}, and only one of them would be read.",
        stops.accepting(STOP_NAME, "To read only the last of each such file"),
        advice="To read all, give each archive as an --input of its own.",
    )


def _prefixed(file: UnpackedFile) -> UnpackedFile:
    folder, _, name = file.uri.rpartition("/")
    prefix = posixpath.basename(file.archive).replace(".", "_")
    return file._replace(uri=f"{folder}/{prefix}_{name}") if prefix else file


def mounted(indexed: Iterable[Indexed], work: str) -> mount.Mount:
    indexed = list(indexed)
    names = {each.bucket: each.name for each in indexed}
    return mount.Mount(work, indexed[0].buckets if indexed else 1, names)
