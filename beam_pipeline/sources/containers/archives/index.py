"""Writes an index of all archives' members, in which later steps can look them up like files.

The members are partitioned into buckets by a hash of their paths. Each bucket settles any repeated
paths among its members, and becomes one index file.
"""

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
# The version of an image whose path is repeated in its archive. It makes the image a reject.
_REPEATED_IMAGE = members.refused_version(
    "repeated_name", "its archive has several members of this name; repack it"
)


class UnpackedFile(NamedTuple):
    """A member of an archive under its unpacked path, or a file beside the archives."""

    uri: str
    size: int
    version: str
    # The archive's path. It is empty for a file that lies beside the archives.
    archive: str
    # The member's position in its archive.
    number: int
    # Whether it lies in the folder that was asked for.
    is_input: bool
    # Whether the user lets it replace a different file of the same path in another archive.
    may_replace: bool = False


class UnpackedBatch(NamedTuple):
    """A batch of members on its way to the index."""

    files: list[UnpackedFile]


class Indexed(NamedTuple):
    """The index file of one bucket: the bucket's number, the count of buckets, and its name."""

    bucket: int
    buckets: int
    name: str


def partition(
    batch: UnpackedBatch, listed: ListingSize
) -> dict[tuple[int, int], list[UnpackedFile]]:
    """Divides a batch among the buckets, and returns the files of each bucket that gets any.

    Each key is a bucket's number and the count of buckets.
    """
    count = 1 + listed.files // _FILES_PER_BUCKET
    buckets = defaultdict(list)
    for file in batch.files:
        buckets[mount.bucket_of(file.uri, count), count].append(file)
    return buckets


def write(
    key: tuple[int, int], shares: Iterable[list[UnpackedFile]], work: str
) -> Iterator[Indexed | FileBatch | Diagnostics]:
    """Writes one bucket's index to the folder `work`, and yields it, its files and diagnostics.

    `key` and `shares` are what `partition` gave for the bucket. The batch of files has only those
    that are input, and each path only once.
    """
    diagnostics = Diagnostics()
    by_stem = defaultdict(list)
    unpacked = itertools.chain.from_iterable(shares)
    for file in sorted(unpacked, key=lambda file: (file.archive, file.number)):
        folder, _, name = file.uri.rpartition("/")
        by_stem[folder, name.partition(".")[0]].append(file)

    index_entries = {}
    unique_files: list[UnpackedFile] = []
    for same_stem in by_stem.values():
        for file in same_stem:
            index_entries[file.uri] = (file.size, file.version)
        unique_files += _settle_repeated_paths(same_stem, diagnostics, work)

    yield Indexed(*key, mount.write_index(work, index_entries))
    inputs = [Blob(file.uri, file.size, file.version) for file in unique_files if file.is_input]
    yield FileBatch.of(sorted(inputs))
    yield diagnostics


def _settle_repeated_paths(
    files: list[UnpackedFile], diagnostics: Diagnostics, work: str
) -> Iterable[UnpackedFile]:
    """Returns files that share a stem, such as an image and its sidecars, with each path once.

    If several archives have an image of one path, all files get their archive's name as a prefix.
    An image that is repeated within one archive is rejected. Of other files, the last is kept.
    """
    if len(files) == 1:
        return files
    images = {(file.uri, file.archive) for file in files if image_formats.has_image_name(file.uri)}
    # A dict keeps only one archive for each path.
    is_in_several_archives = len(dict(images)) < len(images)
    if is_in_several_archives:
        # The shards of a WebDataset may each count from 0.
        diagnostics.repairs["archive_name_prefixed"] += len(images)
        files = list(map(_with_archive_prefix, files))
    last_by_path: dict[str, UnpackedFile] = {}
    for file in files:
        earlier = last_by_path.get(file.uri)
        if earlier and image_formats.has_image_name(file.uri):
            file = file._replace(size=1, version=_REPEATED_IMAGE)
        elif earlier:
            is_a_notice = posixpath.basename(file.uri).lower().startswith(("readme", "licen"))
            if not is_a_notice and not file.may_replace:
                _check_no_loss(earlier, file, work)
            diagnostics.ignore("repeated notice" if is_a_notice else REPEATED_NAME, file.uri)
        last_by_path[file.uri] = file
    return last_by_path.values()


def _check_no_loss(earlier: UnpackedFile, later: UnpackedFile, work: str) -> None:
    """Stops if two archives have different annotation files at one path.

    Within one archive the later file is a newer version, which is also how tar treats it.
    """
    are_from_two_archives = earlier.archive and earlier.archive != later.archive
    if not are_from_two_archives or kind_of(later.uri) not in TEXT_KINDS:
        return
    if earlier.size == later.size <= _LARGEST_TO_COMPARE:
        reader = MemberReader(work)

        def content(file: UnpackedFile) -> bytes:
            return reader.read(file.uri, Locator.of(file.uri, file.size, file.version))

        if content(earlier) == content(later):
            return
    raise stops.stop(
        f"{earlier.archive} and {later.archive} each have their own "
        f"{posixpath.basename(later.uri)}, and only one of them would be read.",
        stops.accepting(STOP_NAME, "To read only the last of each such file"),
        advice="To read all, give each archive as an --input of its own.",
    )


def _with_archive_prefix(file: UnpackedFile) -> UnpackedFile:
    folder, _, name = file.uri.rpartition("/")
    prefix = posixpath.basename(file.archive).replace(".", "_")
    if not prefix:
        return file
    return file._replace(uri=f"{folder}/{prefix}_{name}")


def mounted(indexed: Iterable[Indexed], work: str) -> mount.Mount:
    """Returns the mount through which storage finds members in these index files under `work`."""
    index_files = list(indexed)
    names = {index_file.bucket: index_file.name for index_file in index_files}
    bucket_count = index_files[0].buckets if index_files else 1
    return mount.Mount(work, bucket_count, names)
