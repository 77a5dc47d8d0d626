"""Lists the members of one archive, and spills those that cannot be read in place to work files."""

import importlib
import itertools
from collections.abc import Iterator

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, image_formats, tables
from beam_pipeline.sources import listing
from beam_pipeline.sources.containers.archives import ArchiveFormat, Member, placing
from beam_pipeline.sources.containers.container import Container, Damage, Opened, chunks
from beam_pipeline.sources.containers.spill_file import SpillFile
from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.sources.listing.inventory import FileCounts
from beam_pipeline.storage import members
from beam_pipeline.storage.base import is_hidden

# Each kind of archive, by the name of its module.
ARCHIVES: dict[str, ArchiveFormat] = {
    name: importlib.import_module(f"beam_pipeline.sources.containers.archives.{name}").FORMAT
    for name in ("tar", "zip")
}
MOST_MEMBERS = 50_000_000
_MEMBERS_PER_BATCH = 10_000
# The encoding of names that are not UTF-8 is guessed from this many of them.
_NAMES_FOR_ENCODING = 2000
_MOST_TOP_NAMES = 16


def format_of(head: bytes) -> ArchiveFormat | None:
    """Returns the format of the archive that starts with these bytes, or None for another file."""
    for archive_format in ARCHIVES.values():
        if archive_format.recognises(head):
            return archive_format
    return None


class ArchiveContents:
    """The list of an archive's members, which is read when the object is created.

    The members' paths depend on the whole list, so it is kept in memory, in compressed batches.
    In a preview for `plan`, at most `preview_images` images are copied to a spill file.
    """

    def __init__(self, container: Container, options: SourceOptions, preview_images: int) -> None:
        self.file_counts = FileCounts()
        # The unpacked size of all members, apart from images that are too large to be read.
        self.expanded_bytes = 0
        # Some of the names at the top of the archive. Those of folders end in a slash.
        self.top_names: set[str] = set()
        # The encoding of the names that are not UTF-8, if there are any.
        self.encoding: str | None = None
        self.is_tar = False
        self._container = container
        self._options = options
        self._batches: list[bytes] = []
        # The names of files and folders that are not UTF-8, each without the rest of its path.
        self._non_utf8_names: set[bytes] = set()
        # By the number of each hard link: its target's name, and its target's size and version.
        self._link_targets: dict[int, str] = {}
        self._resolved_links: dict[int, tuple[int, str]] = {}
        while seekable_copy := self._index_or_copy(container, preview_images):
            container = container._replace(locator=seekable_copy)
        if self._link_targets:
            self._resolve_hard_links()

    def files(self) -> Iterator[Blob]:
        """Yields each member as a file whose `uri` is its decoded path inside the archive."""
        for number, (name, size, version) in enumerate(self._raw_files()):
            # Only a name that is not UTF-8 differs from its id.
            if self.encoding and listing.image_id(name) != name:
                name = _original_bytes(name).decode(self.encoding, "surrogateescape")
            size, version = self._resolved_links.get(number, (size, version))
            yield Blob(_normalize(name), size, version)

    def _raw_files(self) -> Iterator[Blob]:
        for batch in self._batches:
            yield from tables.unpack(batch).blobs()

    def _resolve_hard_links(self) -> None:
        """Gives each hard link the bytes of its target. A link without a target stays refused."""
        wanted = set(self._link_targets.values())
        targets: dict[str, tuple[int, str]] = {}
        for number, (name, size, version) in enumerate(self._raw_files()):
            target = self._link_targets.get(number, "")
            if target in targets:
                size, version = targets[target]
                self._resolved_links[number] = (size, version)
                self.expanded_bytes += size
            path = _normalize(name)
            # The bytes of a hidden file in a stream were not kept.
            is_lost = version == members.UNREAD and is_hidden(path)
            if path in wanted and not is_lost:
                targets[path] = (size, version)
        self._container.check_growth(self.expanded_bytes)

    def _index_or_copy(self, container: Container, preview_images: int) -> members.Locator | None:
        """Indexes the archive and returns None, or returns a seekable copy that must be indexed.

        A copy is made if the format needs to seek and the stream cannot, as for a zip in a gzip.
        """
        options = self._options
        with (
            container.opened(options.unpacked) as opened,
            SpillFile(options, container.locator, preview_images=preview_images) as spill_file,
        ):
            archive_format = format_of(opened.head)
            if not archive_format:
                is_empty = not opened.head.strip(b"\0")
                raise Damage("it is empty" if is_empty else "it is not a zip or a tar")
            self.is_tar = archive_format is ARCHIVES["tar"]
            if not archive_format.is_sequential:
                if not opened.locator:
                    return spill_file.add(chunks(opened.stream))
            elif not options.is_preview and container.is_worth_copying(options.unpacked):
                # Without a locator, each member is copied to the spill file as it passes by.
                opened = opened._replace(locator=None)
            self._add_members(archive_format, opened, spill_file)
        if self._non_utf8_names and archive_format.encodings:
            sample = b"\n".join(sorted(self._non_utf8_names))
            self.encoding = options.encoding or text.encoding_of(sample, archive_format.encodings)
        return None

    def _add_members(
        self, archive_format: ArchiveFormat, opened: Opened, spill_file: SpillFile
    ) -> None:
        """Adds every member of the archive, and packs the resulting files into batches.

        Raises Damage if the archive has more than about MOST_MEMBERS members.
        """
        files = (
            self._add_member(number, member, opened, spill_file)
            for number, member in enumerate(archive_format.members(opened.stream))
        )
        while batch := list(itertools.islice(files, _MEMBERS_PER_BATCH)):
            self._batches.append(tables.pack(listing.FileBatch.of(batch)))
            if len(self._batches) * _MEMBERS_PER_BATCH > MOST_MEMBERS:
                raise Damage(
                    f"it has over {MOST_MEMBERS:,} members", "Divide it into smaller archives."
                )

    def _add_member(
        self, number: int, member: Member, opened: Opened, spill_file: SpillFile
    ) -> Blob:
        """Counts a member, and returns it as a file whose version says where its bytes lie."""
        name = member.name
        size = member.size
        path = _normalize(name)
        is_image = image_formats.has_image_name(name)
        is_junk = is_hidden(path)
        is_too_large = is_image and size > self._options.max_file_bytes
        if not is_too_large:
            self.expanded_bytes += size
        self._container.check_growth(self.expanded_bytes)
        if not is_junk:
            is_archive = not is_image and placing.has_archive_name(name)
            self.file_counts.add(size, is_image, is_archive)
            if len(self.top_names) < _MOST_TOP_NAMES:
                top_name, slash, _ = path.partition("/")
                self.top_names.add(top_name + slash)
        if listing.image_id(name) != name and len(self._non_utf8_names) < _NAMES_FOR_ENCODING:
            steps = _original_bytes(name).split(b"/")
            self._non_utf8_names.update(step for step in steps if not step.isascii())
        if member.link_target:
            self._link_targets[number] = _normalize(member.link_target)

        if member.refusal:
            # A size of 1 keeps the member from being taken for an empty file.
            return Blob(name, 1, members.refused_version(*member.refusal))
        if opened.locator:
            packing = (member.packing, size, member.crc) if member.packing else ()
            version = opened.locator.part(member.offset, member.length, *packing).as_version()
        elif is_junk or is_too_large:
            version = members.UNREAD
        elif is_image:
            version = spill_file.add_image(chunks(opened.stream, size))
        else:
            version = spill_file.add(chunks(opened.stream, size)).as_version()
        return Blob(name, size, version)


def _original_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _normalize(name: str) -> str:
    """Returns a member's path with forward slashes and no leading `/` or `./`, as tar would."""
    steps = name.replace("\\", "/").split("/")
    return "/".join(step for step in steps if step not in ("", ".")) or "."
