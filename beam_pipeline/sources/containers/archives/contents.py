"""Goes through one archive. Only what cannot be read in place is copied to work files."""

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

ARCHIVES: dict[str, ArchiveFormat] = {
    name: importlib.import_module(f"beam_pipeline.sources.containers.archives.{name}").FORMAT
    for name in ("tar", "zip")
}
MOST_MEMBERS = 50_000_000
_BATCH, _MOST_NAMES_TO_DETECT, _MOST_TOPS = 10_000, 2000, 16


def format_of(head: bytes) -> ArchiveFormat | None:
    return next((each for each in ARCHIVES.values() if each.recognises(head)), None)


class ArchiveContents:
    """Its files are held, compressed, until it is known where they go."""

    def __init__(self, container: Container, options: SourceOptions, pictures: int) -> None:
        """`pictures` is for the `SpillFile`."""
        self.file_counts, self.expanded = FileCounts(), 0
        # Some names at its top. Those of folders end in a slash.
        self.tops: set[str] = set()
        # Of the names that are not UTF-8.
        self.encoding: str | None = None
        self.is_tar = False
        self._container, self._options = container, options
        self._batches: list[bytes] = []
        self._odd_names: list[bytes] = []
        # By the member's number: the name that a hard link points to, then its size and version.
        self._link_targets: dict[int, str] = {}
        self._linked: dict[int, tuple[int, str]] = {}
        while copy := self._read(container, pictures):
            container = container._replace(at=copy)
        if self._link_targets:
            self._follow_hard_links()

    def files(self) -> Iterator[Blob]:
        """Each `uri` is a name in the archive."""
        for number, (name, size, version) in enumerate(self._stored()):
            if self.encoding and listing.image_id(name) != name:
                name = _spelt(name).decode(self.encoding, "surrogateescape")
            yield Blob(_cleaned(name), *self._linked.get(number, (size, version)))

    def _stored(self) -> Iterator[Blob]:
        for batch in self._batches:
            yield from tables.unpack(batch).blobs()

    def _follow_hard_links(self) -> None:
        """Gives each hard link the bytes of its target. One with no target stays refused."""
        wanted = set(self._link_targets.values())
        targets: dict[str, tuple[int, str]] = {}
        for number, (name, size, version) in enumerate(self._stored()):
            target = self._link_targets.get(number, "")
            if target in targets:
                size, version = self._linked[number] = targets[target]
                self.expanded += size
            # The bytes of a hidden file in a stream were not kept.
            is_lost = version == members.UNREAD and is_hidden(_cleaned(name))
            if _cleaned(name) in wanted and not is_lost:
                targets[_cleaned(name)] = size, version
        self._container.check_growth(self.expanded)

    def _read(self, container: Container, pictures: int) -> members.Locator | None:
        """Or gives a copy of it, which can be read."""
        with (
            container.opened(self._options.unpacked) as opened,
            SpillFile(self._options, container.at, pictures=pictures) as spill_file,
        ):
            if not (kind := format_of(opened.head)):
                raise Damage("it is no zip or tar" if opened.head.strip(b"\0") else "it is empty")
            self.is_tar = kind is ARCHIVES["tar"]
            if not (opened.at or kind.is_sequential):
                return spill_file.add(chunks(opened.stream))
            if (
                kind.is_sequential
                and not self._options.is_preview
                and container.is_worth_copying(self._options.unpacked)
            ):
                opened = opened._replace(at=None)
            numbered = enumerate(kind.members(opened.stream))
            files = (self._file(number, each, opened, spill_file) for number, each in numbered)
            while batch := list(itertools.islice(files, _BATCH)):
                self._batches.append(tables.pack(listing.FileBatch.of(batch)))
                if len(self._batches) * _BATCH > MOST_MEMBERS:
                    raise Damage(f"it has over {MOST_MEMBERS:,} members", "Divide it.")
        if self._odd_names and kind.encodings:
            sample = b"\n".join(self._odd_names)
            self.encoding = self._options.encoding or text.encoding_of(sample, kind.encodings)
        return None

    def _file(self, number: int, member: Member, opened: Opened, spill_file: SpillFile) -> Blob:
        name, size, path = member.name, member.size, _cleaned(member.name)
        is_image, is_junk = image_formats.has_image_name(name), is_hidden(path)
        is_read = not (is_image and size > self._options.max_file_bytes)
        self.expanded += size * is_read
        self._container.check_growth(self.expanded)
        if not is_junk:
            self.file_counts.add(size, is_image, not is_image and placing.has_archive_name(name))
            if len(self.tops) < _MOST_TOPS:
                self.tops.add("".join(path.partition("/")[:2]))
        if listing.image_id(name) != name and len(self._odd_names) < _MOST_NAMES_TO_DETECT:
            self._odd_names.append(_spelt(name))
        if member.same_as:
            self._link_targets[number] = _cleaned(member.same_as)
        if member.refusal:
            return Blob(name, 1, members.refused(*member.refusal))
        if opened.at:
            packed = (member.packing, size, member.crc) if member.packing else ()
            version = opened.at.part(member.offset, member.length, *packed).as_version()
        elif is_junk or not is_read:
            version = members.UNREAD
        elif is_image:
            version = spill_file.add_image(chunks(opened.stream, size))
        else:
            version = spill_file.add(chunks(opened.stream, size)).as_version()
        return Blob(name, size, version)


def _spelt(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _cleaned(name: str) -> str:
    """Without a leading `/` or `./`, as tar unpacks it."""
    return "/".join(s for s in name.replace("\\", "/").split("/") if s not in ("", ".")) or "."
