"""Finds out whether an input's images lie in archives, and starts the listing accordingly."""

import itertools
from collections.abc import Iterator
from typing import Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources.containers import configurations, data_set
from beam_pipeline.sources.containers.archives import contents, placing, unpack
from beam_pipeline.sources.containers.archives.index import UnpackedFile
from beam_pipeline.sources.containers.archives.unpack import Archive, Unpack
from beam_pipeline.sources.containers.container import Container
from beam_pipeline.sources.layout import probe
from beam_pipeline.sources.listing import FileBatch, ListFiles, ScanInput, inventory
from beam_pipeline.sources.listing.inventory import FileCounts, Inventory
from beam_pipeline.sources.rows import extension
from beam_pipeline.sources.scan_result import LOOSE_IMAGE, Diagnostics
from beam_pipeline.storage.base import Entry, is_hidden

# A folder with no archive among this many names is taken to have none.
_NAMES_TO_SCOUT = 20_000
_FILES_TO_SNIFF = 3
# Files with these extensions are zips too, but not archives of images.
_DOCUMENTS = (".xlsx", ".ods", ".docx", ".npz")


def archive_at(path: str, entry: Entry | None) -> Blob | None:
    """Returns the archive that a path names or leads into, or None if there is none.

    `entry` is the file at the path, if one exists. Without it, the path may be a folder inside an
    archive, as in `data.zip/train`.
    """
    if entry:
        file = Blob(path, entry.size, entry.version)
        if placing.has_archive_name(path) or _is_archive(file):
            return file
        return None
    # For `a/b/c`, these are `a`, `a/b` and `a/b/c`.
    prefixes = itertools.accumulate(path.split("/"), "{}/{}".format)
    for prefix in filter(placing.has_archive_name, prefixes):
        entry = storage.stat(prefix)
        if entry:
            return Blob(prefix, entry.size, entry.version)
    return None


def _is_archive(file: Blob) -> bool:
    """Tells from its first bytes whether a file without an archive's extension is an archive."""
    if extension(file.uri) in (*inventory.TEXT_KINDS, *_DOCUMENTS) or not file.size:
        return False
    with Container.from_file(file).opened(work_folder="") as opened:
        return contents.format_of(opened.head) is not None


def list_archive(file: Blob, root: str, options: SourceOptions) -> Iterator[Any]:
    """Yields an empty inventory for `root`, and the task that lists a single archive.

    The members get paths below the archive's own. `root` is that path, or a folder below it.
    """
    yield Inventory(root)
    archive = Archive(Container.from_file(file), parent=file.uri)
    yield Unpack((archive,), root, options)


def list_folder(task: ScanInput, options: SourceOptions) -> Iterator[Any]:
    """Lists a folder, and yields tasks to unpack its archives if the images lie in those.

    Archives that lie beside loose images are not unpacked. They are files like any other.
    """
    entries = task.entries()
    file_counts = FileCounts()
    seen: list[Entry] = []
    for entry in entries:
        seen.append(entry)
        if not is_hidden(entry.name):
            is_image = image_formats.has_image_name(entry.name)
            file_counts.add(entry.size, is_image, placing.has_archive_name(entry.name))
        if file_counts.has_images:
            break
        if len(seen) == _NAMES_TO_SCOUT and not file_counts.container_bytes:
            break
    yield Inventory(task.root)
    if file_counts.are_in_containers and not _is_usable_without_archives(task.root, seen, options):
        yield from _list_archives(task.root, seen, options)
    else:
        yield from task.emit_then_split(itertools.chain(seen, entries))


def _is_usable_without_archives(root: str, entries: list[Entry], options: SourceOptions) -> bool:
    """Tells whether a folder that seems to have no loose images is an input without its archives.

    It is if it holds annotations for --image_root, one of our data sets, or images without an
    extension.
    """
    files = [
        Blob(storage.join(root, entry.name), entry.size, entry.version)
        for entry in entries
        if not is_hidden(entry.name)
    ]
    kinds = [inventory.kind_of(file.uri) for file in files]
    if options.image_root and root == options.input and set(kinds) & set(inventory.TEXT_KINDS):
        return True
    if any(map(data_set.is_stats, files)):
        return True
    unclear = [file for file, kind in zip(files, kinds, strict=True) if kind == inventory.OTHER]
    step = 1 + len(unclear) // _FILES_TO_SNIFF
    return any(map(probe.is_image, unclear[::step]))


def _list_archives(root: str, entries: list[Entry], options: SourceOptions) -> Iterator[Any]:
    """Yields the files beside a folder's archives, apart from images, and then unpacking tasks."""
    archives = {}
    loose_files = []
    diagnostics = Diagnostics()
    for item in ListFiles(root).emit(entries):
        if not isinstance(item, FileBatch):
            yield item
            continue
        for file in item.blobs():
            if placing.has_archive_name(file.uri):
                archives[file.uri] = Container.from_file(file)
            elif image_formats.has_image_name(file.uri):
                diagnostics.ignore(LOOSE_IMAGE, file.uri)
            else:
                loose_files.append(UnpackedFile(*file, archive="", number=0, is_input=True))

    card = storage.join(root, configurations.CARD)
    has_card = any(file.uri == card for file in loose_files)
    if has_card and configurations.STOP_NAME not in options.accept:
        chosen = configurations.choose(card, archives)
        for path in list(archives):
            if chosen and not chosen.holds(path):
                diagnostics.ignore(configurations.OTHER_CONFIGURATION, path)
                del archives[path]

    yield from unpack.emit_batches(loose_files, root)
    yield diagnostics
    yield from Unpack((), root, options).tasks_for(archives)
