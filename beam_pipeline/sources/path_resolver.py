"""Finds where the images of an annotation file are, by trying a few of its names."""

import functools
import posixpath
from collections.abc import Callable
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.sample import Blob
from beam_pipeline.sources import pairing, paths
from beam_pipeline.sources.parsing import fields
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.rows import AnnotationRow, FileEntry

_NAMES_TO_TRY = 16
_MOST_FOLDERS = 24
_MOST_DROPPED = 16
# In place of a number of folders to drop: keep the file's name alone.
_ALL = -1


class NoImagesError(DataError):
    """None of the names that were tried leads to a file."""


@dataclass(frozen=True)
class PathResolver:
    """Turns the names in an annotation file into addresses."""

    folder: str
    # Ids are relative to the first of these that holds the image. `..` may not leave the first.
    roots: tuple[str, ...]
    may_climb: bool
    # How many leading folders of each name belong to the place that it was copied from.
    dropped: int = 0
    # Whether absolute names hold as they are.
    as_written: bool = False
    # Whether an image may lie in any folder below `folder`.
    anywhere: bool = False

    def address(self, name: str) -> tuple[str, str]:
        """The address, and the part of the name that was dropped."""
        if self.as_written and (storage.is_address(name) or name.startswith("/")):
            return posixpath.normpath(name) if name[0] == "/" else name, ""
        parts = paths.parts(name)
        if parts[0] == "..":
            return self._climb(name, "/".join(parts)), ""
        cut = len(parts) - 1 if self.dropped == _ALL else min(self.dropped, len(parts) - 1)
        return storage.join(self.folder, *parts[cut:]), "/".join(parts[:cut])

    def _climb(self, name: str, relative: str) -> str:
        uri = paths.resolve(self.folder, relative)
        if not (self.may_climb or paths.is_inside(uri, self.roots[0])):
            raise fields.Fault(
                f"{fields.show(name)} climbs out of {self.roots[0]}",
                "If you trust the file, add --allow_outside_root.",
            )
        return uri

    def describe(self, counted: bool = True) -> Callable[[Blob], list[FileEntry]]:
        """For the listing of its folder."""
        if self.anywhere:
            return functools.partial(pairing.by_its_name, self.folder, counted)
        return pairing.at_its_path

    def apply(self, row: AnnotationRow, split: str | None = None) -> AnnotationRow:
        try:
            uri, old_root = self.address(row.uri)
            if self.as_written and storage.is_address(row.origin) and not self.may_climb:
                _check_in_a_bucket(uri)
        except fields.Fault as fault:
            raise fault.at(row.origin, row.line) from None
        start = paths.id_start(uri, *self.roots)
        return row._replace(uri=uri, split=split, id_start=start, old_root=old_root)


def _check_in_a_bucket(uri: str) -> None:
    if not storage.is_address(uri):
        raise fields.Fault(
            f"a file in a bucket names the local file {fields.show(uri)}",
            "Set --image_root, or if you trust the file, add --allow_outside_root.",
        )


def find_resolver(probe: InputProbe, rows: list[AnnotationRow], split: str | None) -> PathResolver:
    """`rows` are the first of one file, and `split` is the split that the file is named for."""
    options, origin = probe.options, rows[0].origin
    distinct = list({row.uri: row for row in rows}.values())
    tried = distinct[:: -(-len(distinct) // _NAMES_TO_TRY)]
    home = options.image_root or paths.parent(origin)
    likely, others = _folders(probe, home, split)
    roots = tuple(dict.fromkeys([options.image_root or probe.root, *likely[:1], *_above(home)]))

    def at(folder: str, dropped: int = 0, **more: bool) -> PathResolver:
        return PathResolver(folder, roots, options.allow_outside_root, dropped, **more)

    names = [row.uri for row in tried]
    if (
        probe.follows_addresses
        and not options.image_root
        and _hold_as_written(probe, origin, names)
    ):
        return at(home, as_written=True)
    # A name that may not climb is refused before anything is looked for there.
    climbed = [at(home).apply(row).uri for row in tried if paths.parts(row.uri)[0] == ".."]
    if any(probe.has_image(*posixpath.split(uri)) for uri in climbed):
        return at(home)
    names = [name for name in names if paths.parts(name)[0] != ".."]
    deepest = max((len(paths.parts(name)) - 1 for name in names), default=0)
    for dropped in [*range(min(deepest, _MOST_DROPPED)), _ALL if deepest else 0]:
        hits: dict[str, set[str]] = {}
        for folder in likely + others:
            hits[folder] = {name for name in names if _is_at(probe, at(folder, dropped), name)}
            if names and len(hits[folder]) == len(names) and folder in likely:
                return at(folder, dropped)
        best = max(hits, key=lambda folder: len(hits[folder]))
        if not hits[best]:
            continue
        is_bare = dropped == _ALL or not deepest
        by_split = paths.split_of_name(posixpath.basename(best)) and any(r.split for r in rows)
        if is_bare and (by_split or set().union(*hits.values()) != hits[best]):
            return at(options.image_root or probe.root, dropped, anywhere=True)
        if best in others:
            _check_unrivalled(origin, best, hits)
        return at(best, dropped)
    raise _no_images(probe, tried[0], at(home), likely + others)


def _above(home: str) -> list[str]:
    return [paths.parent(home)] if paths.names_annotations(posixpath.basename(home)) else []


def _folders(probe: InputProbe, home: str, split: str | None) -> tuple[list[str], list[str]]:
    """The folders where the images of such a file usually are, and the rest."""
    bases = [home]
    if not probe.options.image_root:
        bases += [*_above(home), probe.root]
    likely, others = [], []
    for base in dict.fromkeys(bases):
        likely.append(base)
        for name in probe.folders(base):
            if paths.names_images(name) or (split and paths.split_of_name(name) == split):
                folder = storage.join(base, name)
                likely.append(folder)
                for inner in probe.folders(folder):
                    fits = paths.names_images(inner) or inner == name
                    if fits or (split and paths.split_of_name(inner) == split):
                        likely.append(storage.join(folder, inner))
                    else:
                        others.append(storage.join(folder, inner))
            elif not (split and paths.split_of_name(name)) or split == "validation":
                others.append(storage.join(base, name))
    likely = list(dict.fromkeys(likely))
    return likely, [folder for folder in others if folder not in likely][:_MOST_FOLDERS]


def _hold_as_written(probe: InputProbe, origin: str, names: list[str]) -> bool:
    local = not storage.is_address(origin) or probe.options.allow_outside_root
    absolute = [name for name in names if storage.is_address(name) or (local and name[0] == "/")]
    try:
        return any(map(storage.stat, absolute)) or any(
            probe.has_image(*posixpath.split(name)) for name in absolute[:4]
        )
    except StorageError as error:
        hint = f"{origin} names that place. If the images were copied, set --image_root."
        raise type(error)(f"{error.message}\n{hint}") from None


def _is_at(probe: InputProbe, resolver: PathResolver, name: str) -> bool:
    folder = resolver.folder
    return probe.has_image(folder, resolver.address(name)[0][paths.id_start(folder, folder) :])


def _check_unrivalled(origin: str, best: str, hits: dict[str, set[str]]) -> None:
    if rivals := [folder for folder in hits if folder != best and hits[folder] == hits[best]]:
        raise DataError(
            f"The images that {origin} names are both in {best} and in {rivals[0]}.\n"
            "Choose one with --image_root."
        )


def _no_images(
    probe: InputProbe, row: AnnotationRow, home: PathResolver, folders: list[str]
) -> DataError:
    parts = paths.parts(row.uri)
    is_readable = storage.is_address(row.uri) or row.uri.startswith("/")
    tried = [row.uri] if is_readable and not probe.options.image_root else []
    is_url = "://" in row.uri and not is_readable
    tried += [paths.resolve(home.folder, "/".join(parts[cut:])) for cut in range(len(parts))][:6]
    tried += [storage.join(folder, parts[-1]) for folder in folders[1:5]]
    return NoImagesError(
        f"The images that {row.origin} names were not found. For {fields.show(row.uri)}, the "
        "paths tried include:\n"
        + "".join(f"  {path}\n" for path in dict.fromkeys(tried))
        + "Addresses of this kind are not downloaded, so fetch the images first. " * is_url
        + "Point --image_root at the folder that holds them."
    )
