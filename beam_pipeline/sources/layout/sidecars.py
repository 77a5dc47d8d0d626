"""Files that each belong to one image, and meet it by their stem."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob
from beam_pipeline.sources.formats.parsing import text, xml_tree
from beam_pipeline.sources.layout import path_resolver, roles
from beam_pipeline.sources.layout.path_resolver import NoImagesError, PathResolver
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.listing.inventory import FileGroup
from beam_pipeline.sources.rows import AnnotationRow, check_size, extension
from beam_pipeline.sources.scan_result import ScanNote
from beam_pipeline.sources.tasks import Result, Task

_LARGEST_FILE = 16_000_000


class SidecarMapping(NamedTuple):
    """A group of such files, and where their images are."""

    folder: str
    is_deep: bool
    resolver: PathResolver
    split: str | None
    # Whether the files have other stems than their images, and name those in their content.
    by_content: bool = False

    def placed(self, row: AnnotationRow) -> AnnotationRow:
        return self.resolver.apply(row._replace(folder_split=self.split), row.split)


def stem_of(path: str, folder: str) -> str:
    """A file of the kind OTHER has no extension to lose."""
    name = path[paths.id_start(path, folder) :]
    return name if inventory.kind_of(name) == inventory.OTHER else name[: -len(extension(name))]


def find_mapping(
    probe: InputProbe, group: FileGroup, names: list[str], hints: Iterable[str] = ()
) -> SidecarMapping | None:
    """Of the folders that have images of these names, the one with the longest common path."""
    place, tried = probe.roles.place(group.folder), path_resolver.names_to_try(probe, names)
    start = path_resolver.resolver_at(probe, probe.options.image_root or group.folder)
    for folders in _levels(probe, start.folder, place, tried, hints):
        # A folder that says no more than the annotations' own mirrors it, however many it lacks.
        mirrors = {folder: far for folder, far in folders.items() if not far.extra}
        for among in filter(None, (mirrors, folders)):
            if resolver := path_resolver.best_resolver(probe, start, among, tried, group.folder):
                resolver = _widened(probe, group, resolver, among[resolver.folder])
                return SidecarMapping(group.folder, group.is_deep, resolver, place.split)
    return None


def _levels(
    probe: InputProbe, mapping: str, place: roles.Place, names: list[str], hints: Iterable[str]
) -> Iterator[dict[str, roles.Distance]]:
    """Folders that have equally much in common with the place, those with most first."""
    # Ranking all folders for each of a thousand classes would be slow.
    twins = probe.folders_by_names.get((place.split, place.names), []) if place.names else []
    far = {folder: roles.distance(place, probe.roles.place(folder)) for folder in twins}
    if len(far) == 1 and not far[twins[0]].holds_no_images:
        yield far
    ranked = path_resolver.ranked_folders(probe, mapping, place, names, hints)
    possible = [pair for pair in ranked.items() if not pair[1].splits_differ]
    for _, level in groupby(possible, key=lambda pair: (pair[1].holds_no_images, pair[1].shared)):
        yield dict(level)


def _widened(
    probe: InputProbe, group: FileGroup, resolver: PathResolver, far: roles.Distance
) -> PathResolver:
    """One folder of annotations may serve many of images, such as those of all splits."""
    place, mapping = probe.roles.place(group.folder), resolver.folder
    held = sum(each.count for each in probe.images if each.folder == mapping)
    others = (
        roles.distance(place, probe.roles.place(g.folder))
        for g in probe.images
        if g.folder != mapping
    )
    is_too_few = far.extra and not group.is_deep and 0 < held < group.count
    if not resolver.anywhere and not (is_too_few and any(each[:4] == far[:4] for each in others)):
        return resolver
    shared = paths.common_folder([f"{group.folder}/", f"{resolver.folder}/"])
    is_inside = paths.is_inside(shared, resolver.roots[0])
    return replace(resolver, folder=shared if is_inside else resolver.roots[0], anywhere=True)


def closest_mappings(
    probe: InputProbe, found: Iterable[tuple[FileGroup, SidecarMapping]]
) -> dict[tuple[str, str], SidecarMapping]:
    """Of two groups with files for the same images, such as labels and predictions, one counts."""

    def strangeness(pair: tuple[FileGroup, SidecarMapping]) -> int:
        own, images = (probe.roles.place(f) for f in (pair[0].folder, pair[1].resolver.folder))
        return len(set(own.names) - set(images.names))

    mappings, taken = {}, set[tuple[str | None, str]]()
    for group, mapping in sorted(found, key=strangeness):
        names = {(mapping.split, mapping.resolver.address(n)[0]) for n in names_of(group)}
        names |= {(None, name) for _, name in names if not mapping.split}
        if 2 * len(names & taken) <= len(names):
            mappings[group.folder, group.kind] = mapping
            taken |= names | {(None, name) for _, name in names}
    return mappings


def pair(
    probe: InputProbe,
    groups: list[FileGroup],
    image_in: Callable[[str], str | None] | None = None,
    declared: Collection[str] = (),
) -> dict[tuple[str, str], SidecarMapping]:
    """`image_in` gives the image that a file's text names, for files with stems of their own."""
    # Beside a set's own folder of annotations, one such as `runs/detect/labels` is no part of it.
    places = {group.folder: probe.roles.place(group.folder) for group in groups}
    if any(each.starts_plainly and roles.ANNOTATIONS in each.kinds for each in places.values()):
        groups = [
            group
            for group in groups
            if places[group.folder].starts_plainly
            or any(paths.is_inside(group.folder, each) for each in declared)
        ]
    found = []
    for group in groups:
        mapping = find_mapping(probe, group, names_of(group))
        if not mapping and image_in:
            names = [name for f in group.files[:4] if (name := image_in(probe.head(f.uri)))]
            mapping = find_mapping(probe, group, names) if names else None
            mapping = mapping and mapping._replace(by_content=True)
        found += [(group, mapping)] if mapping else []
    return closest_mappings(probe, found)


def no_images(groups: list[FileGroup]) -> NoImagesError:
    return NoImagesError(
        f"No image has the stem of an annotation file such as {groups[0].files[0].uri}.\n"
        "Point --image_root at the folder that holds the images."
    )


def names_of(group: FileGroup) -> list[str]:
    return [stem_of(file.uri, group.folder) for file in group.files]


def mapping_among(
    mappings: dict[tuple[str, str], SidecarMapping], path: str, kind: str
) -> SidecarMapping | None:
    folder = posixpath.dirname(path)
    mapping = mappings.get((folder, kind))
    while not mapping and (above := posixpath.dirname(folder)) != folder:
        mapping, folder = mappings.get((above, kind)), above
        mapping = mapping if mapping and mapping.is_deep else None
    return mapping


class Sidecars(NamedTuple):
    """The annotation files of one format."""

    # By the folder and the kind of their files.
    mappings: dict[tuple[str, str], SidecarMapping]
    # From a file and its text. A row names its image only if the text does.
    parse: Callable[[Blob, str], Iterable[AnnotationRow | ScanNote]]
    # Whether an image is written for having such a file. Without it, each is.
    chooses: Callable[[str], bool] | None = None

    def mapping_of(self, path: str, kind: str) -> SidecarMapping | None:
        return mapping_among(self.mappings, path, kind)

    def only_for(self, files: list[Blob]) -> "Sidecars":
        mappings = {self.mapping_of(file.uri, inventory.kind_of(file.uri)) for file in files}
        return self._replace(mappings={key: h for key, h in self.mappings.items() if h in mappings})


def readings(
    probe: InputProbe, mappings: dict[tuple[str, str], SidecarMapping], what: str
) -> Iterator[str]:
    """Of one image for each split."""
    for mapping in {
        each.split: each for _, each in sorted(mappings.items(), reverse=True)
    }.values():
        image, folder = map(probe.roles.relative, (mapping.resolver.example[1], mapping.folder))
        where = f"in {folder}/" if folder else "beside it"
        yield f"{image} has its {what} {where}"


@dataclass(frozen=True)
class ParseFiles(Task):
    files: tuple[Blob, ...]
    sidecars: Sidecars
    options: SourceOptions

    def run(self) -> Iterator[Result]:
        each = storage.parallel_map if storage.is_remote(self.files[0].uri) else map
        for results in each(lambda file: list(self._parse(file)), self.files):
            yield from results

    def _parse(self, file: Blob) -> Iterator[Result]:
        if file.size > _LARGEST_FILE:
            raise DataError(
                f"{file.uri} is over {_LARGEST_FILE // 10**6} MB, too large for the annotations "
                "of one image.\nMove it out of the input."
            )
        data = storage.read(file.uri, version=file.version) if file.size else b""
        encoding = self.options.encoding or xml_tree.declared_encoding(data)
        if not encoding:
            encoding = text.sure_encoding(data)
            notice = text.notice(encoding, file.uri)
            yield from [notice] if notice.suspicious else ()
        for item in self.sidecars.parse(file, text.decode(data, file.uri, encoding)):
            yield self._placed(item, file) if isinstance(item, AnnotationRow) else item

    def _placed(self, row: AnnotationRow, file: Blob) -> AnnotationRow:
        mapping, chooses = (
            self.sidecars.mapping_of(file.uri, inventory.kind_of(file.uri)),
            self.sidecars.chooses,
        )
        assert mapping
        name = row.uri if mapping.by_content and row.uri else stem_of(file.uri, mapping.folder)
        row = mapping.placed(row._replace(uri=name, origin=file.uri, is_sidecar=True))
        check_size(row, len(row.objects), self.options)
        return row._replace(optional=True) if chooses and not chooses(row.uri) else row
