"""Whether an input's images lie in archives."""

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
# These are zips too.
_DOCUMENTS = (".xlsx", ".ods", ".docx", ".npz")


def archive_at(path: str, entry: Entry | None) -> Blob | None:
    """The one that is the file `entry`, or that the path leads into."""
    if entry:
        file = Blob(path, entry.size, entry.version)
        return file if placing.has_archive_name(path) or _is_archive(file) else None
    steps = itertools.accumulate(path.split("/"), "{}/{}".format)
    for each in filter(placing.has_archive_name, steps):
        if entry := storage.stat(each):
            return Blob(each, entry.size, entry.version)
    return None


def _is_archive(file: Blob) -> bool:
    if extension(file.uri) in (*inventory.TEXT_KINDS, *_DOCUMENTS) or not file.size:
        return False
    with Container.of(file).opened("") as opened:
        return contents.format_of(opened.head) is not None


def list_archive(file: Blob, root: str, options: SourceOptions) -> Iterator[Any]:
    yield Inventory(root)
    yield Unpack((Archive(Container.of(file), file.uri),), root, options)


def list_folder(task: ScanInput, options: SourceOptions) -> Iterator[Any]:
    """Archives that lie beside images are files like any other."""
    entries, file_counts, seen = task.entries(), FileCounts(), list[Entry]()
    for entry in entries:
        seen.append(entry)
        if not is_hidden(name := entry.name):
            file_counts.add(
                entry.size, image_formats.has_image_name(name), placing.has_archive_name(name)
            )
        if file_counts.has_images or (
            len(seen) == _NAMES_TO_SCOUT and not file_counts.container_bytes
        ):
            break
    yield Inventory(task.root)
    if file_counts.are_in_containers and not _is_usable_without(task.root, seen, options):
        yield from _list_archives(task.root, seen, options)
    else:
        yield from task.go_through(itertools.chain(seen, entries))


def _is_usable_without(root: str, entries: list[Entry], options: SourceOptions) -> bool:
    files = [Blob(storage.join(root, e.name), *e[1:]) for e in entries if not is_hidden(e.name)]
    kinds = [inventory.kind_of(file.uri) for file in files]
    if options.image_root and root == options.input and set(kinds) & set(inventory.TEXT_KINDS):
        return True
    if any(map(data_set.is_stats, files)):
        return True
    unclear = [file for file, kind in zip(files, kinds, strict=True) if kind == inventory.OTHER]
    return any(map(probe.is_image, unclear[:: 1 + len(unclear) // _FILES_TO_SNIFF]))


def _list_archives(root: str, entries: list[Entry], options: SourceOptions) -> Iterator[Any]:
    archives, beside, diagnostics = {}, [], Diagnostics()
    for item in ListFiles(root).emit(entries):
        if not isinstance(item, FileBatch):
            yield item
            continue
        for file in item.blobs():
            if placing.has_archive_name(file.uri):
                archives[file.uri] = Container.of(file)
            elif image_formats.has_image_name(file.uri):
                diagnostics.ignore(LOOSE_IMAGE, file.uri)
            else:
                beside.append(UnpackedFile(file.uri, file.size, file.version, "", 0, True))
    card = storage.join(root, configurations.CARD)
    if any(file.uri == card for file in beside) and configurations.STOP_NAME not in options.accept:
        chosen = configurations.choose(card, archives)
        for path in [path for path in archives if chosen and not chosen.holds(path)]:
            diagnostics.ignore(configurations.OTHER_CONFIGURATION, path)
            del archives[path]
    yield from (*unpack.emit(beside, root), diagnostics)
    yield from Unpack((), root, options).of(archives)
