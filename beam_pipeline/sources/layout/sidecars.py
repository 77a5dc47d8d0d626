"""Matches sidecars to their images, and parses them.

A sidecar is a file that annotates one image and has the same stem, as `a.xml` does for `a.jpg`.
"""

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
# So many files of a group are opened to see which images they name.
_FILES_TO_OPEN = 4


class SidecarMapping(NamedTuple):
    """A folder of sidecars, and where their images are."""

    folder: str
    # Whether the mapping also covers the sidecars in all folders below.
    is_deep: bool
    resolver: PathResolver
    # The split that the folder's path names.
    split: str | None
    # Whether the files have other stems than their images, and name the images in their content.
    by_content: bool = False
    # The kind of the sidecars. It may also be an extension that the inventory does not know.
    kind: str = ""

    def resolve(self, row: AnnotationRow) -> AnnotationRow:
        """Returns the row with its image's address and the split of the sidecars' folder."""
        return self.resolver.apply(row._replace(folder_split=self.split), row.split)


def stem_of(path: str, folder: str, kind: str = "") -> str:
    """Returns a file's path relative to `folder`, without its extension.

    A file of the kind OTHER has no known extension, and keeps its whole name. Without `kind`, the
    kind is judged by the name.
    """
    name = path[paths.id_start(path, folder) :]
    if (kind or inventory.kind_of(name)) == inventory.OTHER:
        return name
    return name.removesuffix(posixpath.splitext(name)[1])


def stems_of(group: FileGroup) -> list[str]:
    """Returns the `stem_of` each known file of a group, relative to the group's folder."""
    return [stem_of(file.uri, group.folder, group.kind) for file in group.files]


def find_mapping(
    probe: InputProbe, group: FileGroup, names: list[str], hints: Iterable[str] = ()
) -> SidecarMapping | None:
    """Finds the folder that holds the images of a group of sidecars, or returns None.

    `names` are the images' names, and `hints` are further folders to try. If several folders have
    such images, the one whose path has most in common with the group's wins.
    """
    sidecar_path = probe.roles.parse_path(group.folder)
    sample = path_resolver.names_to_try(probe, names)
    start = path_resolver.resolver_at(probe, probe.options.image_root or group.folder)
    for tier in _candidate_tiers(probe, start.folder, sidecar_path, sample, hints):
        # A folder whose path adds nothing to the sidecars' path mirrors their folder. It comes
        # first, however many of the images it lacks.
        mirrors = {folder: distance for folder, distance in tier.items() if not distance.extra}
        for candidates in filter(None, (mirrors, tier)):
            resolver = path_resolver.best_resolver(probe, start, candidates, sample, group.folder)
            if resolver:
                return SidecarMapping(
                    folder=group.folder,
                    is_deep=group.is_deep,
                    resolver=_widen_if_needed(probe, group, resolver, candidates[resolver.folder]),
                    split=sidecar_path.split,
                    kind=group.kind,
                )
    return None


def _candidate_tiers(
    probe: InputProbe,
    origin_folder: str,
    sidecar_path: roles.ParsedPath,
    names: list[str],
    hints: Iterable[str],
) -> Iterator[dict[str, roles.Distance]]:
    """Yields sets of folders that have equally much in common with the sidecars', best first."""
    # Ranking all folders for each of a thousand classes would be slow. So if just one folder has
    # the same split and names as the sidecars' folder, that is tried first.
    if sidecar_path.names:
        namesakes = probe.folders_by_names.get((sidecar_path.split, sidecar_path.names), [])
        if len(set(namesakes)) == 1:
            distance = roles.distance(sidecar_path, probe.roles.parse_path(namesakes[0]))
            if not distance.holds_no_images:
                yield {namesakes[0]: distance}

    ranked = path_resolver.ranked_folders(probe, origin_folder, sidecar_path, names, hints)

    def tier_of(folder: str) -> tuple[bool, int]:
        return ranked[folder].holds_no_images, ranked[folder].shared

    possible = [folder for folder in ranked if not ranked[folder].splits_differ]
    for _, folders in groupby(possible, key=tier_of):
        yield {folder: ranked[folder] for folder in folders}


def _widen_if_needed(
    probe: InputProbe, group: FileGroup, resolver: PathResolver, distance: roles.Distance
) -> PathResolver:
    """Returns a resolver that searches a whole tree, if the images lie in several folders.

    One folder of sidecars may serve many folders of images, such as those of all splits.
    """
    if not resolver.anywhere and not _serves_more_folders(probe, group, resolver.folder, distance):
        return resolver
    root = resolver.roots[0]
    common = paths.common_folder([f"{group.folder}/", f"{resolver.folder}/"])
    folder = common if paths.is_inside(common, root) else root
    return replace(resolver, folder=folder, anywhere=True)


def _serves_more_folders(
    probe: InputProbe, group: FileGroup, image_folder: str, distance: roles.Distance
) -> bool:
    """Tells whether the sidecars outnumber a folder's images, and another folder fits as well."""
    if not distance.extra or group.is_deep:
        return False
    image_count = sum(images.count for images in probe.images if images.folder == image_folder)
    if not 0 < image_count < group.count:
        return False
    sidecar_path = probe.roles.parse_path(group.folder)
    for images in probe.images:
        if images.folder == image_folder:
            continue
        if roles.distance(sidecar_path, probe.roles.parse_path(images.folder)).ties_with(distance):
            return True
    return False


def closest_mappings(
    probe: InputProbe, candidates: Iterable[tuple[FileGroup, SidecarMapping]]
) -> dict[tuple[str, str], SidecarMapping]:
    """Returns the mappings to use, by the folder and the kind of their groups.

    Two groups may annotate the same images, as labels and predictions do. Only the group whose
    path is closest to the images' is then kept.
    """

    def unshared_names(candidate: tuple[FileGroup, SidecarMapping]) -> int:
        group, mapping = candidate
        sidecar_names = probe.roles.parse_path(group.folder).names
        image_names = probe.roles.parse_path(mapping.resolver.folder).names
        return len(set(sidecar_names) - set(image_names))

    mappings = {}
    # Pairs of a split and an image's address. Each image also appears with None for its split, so
    # that a group without a split overlaps with the groups of every split.
    taken: set[tuple[str | None, str]] = set()
    for group, mapping in sorted(candidates, key=unshared_names):
        addresses = {mapping.resolver.address(name)[0] for name in stems_of(group)}
        without_split = {(None, address) for address in addresses}
        images = {(mapping.split, address) for address in addresses}
        if not mapping.split:
            images |= without_split
        if 2 * len(images & taken) <= len(images):
            mappings[group.folder, group.kind] = mapping
            taken |= images | without_split
    return mappings


def pair(
    probe: InputProbe,
    groups: list[FileGroup],
    image_in: Callable[[str], str | None] | None = None,
    declared: Collection[str] = (),
) -> dict[tuple[str, str], SidecarMapping]:
    """Finds the images of each group of sidecars, and returns the mappings by folder and kind.

    Groups without images are left out. `image_in` returns the image that a sidecar's text names,
    and is used where the stems do not match. A group inside one of the `declared` folders is never
    taken for a stray.
    """
    candidates = []
    for group in _without_strays(probe, groups, declared):
        mapping = find_mapping(probe, group, stems_of(group))
        if not mapping and image_in:
            mapping = _find_mapping_by_content(probe, group, image_in)
        if mapping:
            candidates.append((group, mapping))
    return closest_mappings(probe, candidates)


def pair_each_kind(
    probe: InputProbe, groups: list[FileGroup]
) -> dict[tuple[str, str], SidecarMapping]:
    """Works like `pair`, but lets an image have a sidecar of each kind.

    Raises NoImagesError if no group has images.
    """
    mappings: dict[tuple[str, str], SidecarMapping] = {}
    for kind in sorted({group.kind for group in groups}):
        mappings |= pair(probe, [group for group in groups if group.kind == kind])
    if not mappings:
        raise no_images(groups)
    return mappings


def _without_strays(
    probe: InputProbe, groups: list[FileGroup], declared: Collection[str]
) -> list[FileGroup]:
    """Returns the groups without those in folders such as `runs/detect/labels`.

    All groups are kept if the input has no usual annotation folder. So are those that lie in a
    `declared` folder.
    """
    parsed = {group.folder: probe.roles.parse_path(group.folder) for group in groups}
    if not any(path.starts_plainly and roles.ANNOTATIONS in path.kinds for path in parsed.values()):
        return groups
    kept = []
    for group in groups:
        is_declared = any(paths.is_inside(group.folder, folder) for folder in declared)
        if parsed[group.folder].starts_plainly or is_declared:
            kept.append(group)
    return kept


def _find_mapping_by_content(
    probe: InputProbe, group: FileGroup, image_in: Callable[[str], str | None]
) -> SidecarMapping | None:
    """Returns the mapping that fits the image names inside a group's first files, or None.

    `image_in` takes the start of a file, and returns the name of the image in it or None.
    """
    contents = (probe.head(file.uri) for file in group.files[:_FILES_TO_OPEN])
    names = list(filter(None, map(image_in, contents)))
    if not names:
        return None
    mapping = find_mapping(probe, group, names)
    return mapping._replace(by_content=True) if mapping else None


def no_images(groups: list[FileGroup]) -> NoImagesError:
    """Returns the error for groups of sidecars of which none matches an image."""
    return NoImagesError(
        f"No image has the stem of an annotation file such as {groups[0].files[0].uri}.\n"
        "Point --image_root at the folder that holds the images."
    )


def find_mapping_of_file(
    mappings: dict[tuple[str, str], SidecarMapping], path: str, kind: str
) -> SidecarMapping | None:
    """Returns the mapping of a file's folder, or else the nearest deep mapping above, or None."""
    folder = posixpath.dirname(path)
    mapping = mappings.get((folder, kind))
    if mapping:
        return mapping
    while True:
        parent = posixpath.dirname(folder)
        if parent == folder:
            return None
        mapping = mappings.get((parent, kind))
        if mapping and mapping.is_deep:
            return mapping
        folder = parent


class Sidecars(NamedTuple):
    """An input's sidecars of one format: where they are, and how to parse them."""

    # By the folder and the kind of their files.
    mappings: dict[tuple[str, str], SidecarMapping]
    # Takes a file and its text. A row that it yields has a `uri` only if the text names the image.
    parse: Callable[[Blob, str], Iterable[AnnotationRow | ScanNote]]
    # Tells from an image's address whether having a sidecar is enough for it to be written.
    # None means that it always is.
    chooses: Callable[[str], bool] | None = None

    def mapping_of(self, path: str, kind: str) -> SidecarMapping | None:
        """Returns the mapping that covers a file, or None if the file is not a sidecar."""
        mapping = find_mapping_of_file(self.mappings, path, kind)
        if not mapping and kind == inventory.OTHER:
            return find_mapping_of_file(self.mappings, path, extension(path))
        return mapping

    def only_for(self, files: list[Blob]) -> "Sidecars":
        """Returns a copy with only the mappings that these files need, to keep a task small."""
        needed = {self.mapping_of(file.uri, inventory.kind_of(file.uri)) for file in files}
        mappings = {key: mapping for key, mapping in self.mappings.items() if mapping in needed}
        return self._replace(mappings=mappings)


def readings(
    probe: InputProbe, mappings: dict[tuple[str, str], SidecarMapping], what: str
) -> Iterator[str]:
    """Yields a line for each split that tells the user where one image has its sidecar.

    `what` is the word for a sidecar in those lines.
    """
    # The order is reversed so that the first folder of each split is the one that stays.
    by_split = {mapping.split: mapping for _, mapping in sorted(mappings.items(), reverse=True)}
    for mapping in by_split.values():
        _, example_image = mapping.resolver.example
        folder = probe.roles.relative(mapping.folder)
        where = f"in {folder}/" if folder else "beside it"
        yield f"{probe.roles.relative(example_image)} has its {what} {where}"


@dataclass(frozen=True)
class ParseFiles(Task):
    """A task that reads and parses a batch of sidecars."""

    files: tuple[Blob, ...]
    sidecars: Sidecars
    options: SourceOptions

    def run(self) -> Iterator[Result]:
        """Yields the rows and notes of each file. Files in a bucket are read in parallel."""
        map_files = storage.parallel_map if storage.is_remote(self.files[0].uri) else map
        for results in map_files(lambda file: list(self._parse(file)), self.files):
            yield from results

    def _parse(self, file: Blob) -> Iterator[Result]:
        """Reads one sidecar, and yields its notes and its rows with their images' addresses.

        Raises DataError if the file is too large.
        """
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
            if notice.suspicious:
                yield notice
        for item in self.sidecars.parse(file, text.decode(data, file.uri, encoding)):
            if isinstance(item, AnnotationRow):
                yield self._resolve(item, file)
            else:
                yield item

    def _resolve(self, row: AnnotationRow, file: Blob) -> AnnotationRow:
        """Returns a parsed row with the address of its image, after checking the row's size."""
        mapping = self.sidecars.mapping_of(file.uri, inventory.kind_of(file.uri))
        assert mapping
        names_its_image = mapping.by_content and row.uri
        name = row.uri if names_its_image else stem_of(file.uri, mapping.folder, mapping.kind)
        row = mapping.resolve(row._replace(uri=name, origin=file.uri, is_sidecar=True))
        check_size(row, len(row.objects), self.options)
        chooses = self.sidecars.chooses
        if chooses and not chooses(row.uri):
            return row._replace(optional=True)
        return row
