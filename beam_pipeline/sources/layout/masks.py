"""Tells class masks from photos, and pairs the two."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob
from beam_pipeline.sources.layout import roles, sidecars
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.sidecars import SidecarMapping
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import IMAGE, FileGroup
from beam_pipeline.sources.rows import AnnotationRow, extension, stem

_LOSSLESS = (".png", ".gif", ".tif", ".tiff", ".bmp")
_MARK = "masks?|seg|segmentation|labels?|gt|gtfine|gtcoarse"
# What a mask's stem has before or after its image's.
_MARKED = re.compile(rf"^(?:{_MARK})[-_. ]|[-_. ](?:{_MARK})(?:[-_. ][a-z]+|[-_. ]?\d)?$", re.I)
_ENDING = re.compile(r"(?=([-_. ][^\W\d_]\w{0,30}$))")
_BEGINNING = re.compile(r"[^\W\d_]+[-_. ]")
# Cityscapes has colours and instance ids beside these.
_BEST_ENDINGS = ("labeltrainids", "labelids", "mask", "seg", "segmentation", "label", "gt")


@dataclass(frozen=True)
class Affixes:
    """How the stem of a mask becomes that of its image."""

    of_masks: tuple[str, str] = ("", "")
    of_images: tuple[str, str] = ("", "")

    def image_name(self, name: str) -> str | None:
        (folder, last), (before, after) = posixpath.split(name), self.of_masks
        if not (last.lower().startswith(before.lower()) and last.lower().endswith(after.lower())):
            return None
        core = last[len(before) : len(last) - len(after)]
        return posixpath.join(folder, core.join(self.of_images)) if core else None


@dataclass(frozen=True)
class MaskFinder:
    # Each lossless image in these folders is a mask.
    folders: tuple[str, ...] = ()
    # Whether a mask may lie among the photos, and is then known by a word in its name, or as PNG.
    by_name: bool = False
    as_png: bool = False
    affixes: Affixes = Affixes()
    mappings: dict[tuple[str, str], SidecarMapping] = field(default_factory=dict)

    def is_mask(self, path: str) -> bool:
        if not path.lower().endswith(_LOSSLESS):
            return False
        if self.as_png or (self.by_name and _MARKED.search(stem(posixpath.basename(path)))):
            return True
        return any(paths.is_inside(path, folder) for folder in self.folders)

    def row_of(self, file: Blob) -> AnnotationRow | None:
        mapping = sidecars.mapping_among(self.mappings, file.uri, IMAGE)
        if mapping and (
            name := self.affixes.image_name(sidecars.stem_of(file.uri, mapping.folder))
        ):
            return mapping.placed(AnnotationRow(name, file.uri, optional=True, class_mask=file))
        return None


def seeming_masks(probe: InputProbe) -> MaskFinder:
    """The files that look like masks, by their folder or by a mark on a photo's name."""
    # `mask` beside `no_mask` is a class.
    has_photo_folder = any(roles.IMAGES in probe.roles.place(g.folder).kinds for g in probe.images)
    folders, by_name = set(), False
    for group in probe.images:
        lossless = [f.uri for f in group.files if extension(f.uri) in _LOSSLESS]
        by_name = by_name or _marks_photos(probe, lossless)
        if lossless and (folder := _mask_folder(probe, group.folder)):
            is_everyday_word = re.fullmatch("(?i)masks?|labels?", posixpath.basename(folder))
            folders |= {folder} if has_photo_folder or not is_everyday_word else set()
    return MaskFinder(tuple(sorted(folders)), by_name)


def _marks_photos(probe: InputProbe, files: list[str]) -> bool:
    """Whether some are named like a photo beside them, with a mark such as `_mask`."""
    marked = [path for path in files if _MARKED.search(stem(posixpath.basename(path)))][:3]
    places = map(posixpath.split, marked)
    return any(probe.find(folder, _MARKED.sub("", stem(name))) for folder, name in places)


def _mask_folder(probe: InputProbe, folder: str) -> str | None:
    """The outermost folder on its path that is named for masks or annotations."""
    path = folder[: paths.id_start(folder, *probe.roles.roots)].rstrip("/")
    for step in folder[len(path) + 1 :].split("/"):
        path = f"{path}/{step}"
        is_wrapper = paths.is_inside(probe.roles.top, path)
        if roles.read_name(step).kind in (roles.MASKS, roles.ANNOTATIONS) and not is_wrapper:
            return path
    return None


def without_class_masks(probe: InputProbe) -> InputProbe:
    """Less the masks that --class_masks names, which have the stems of the photos."""
    root = probe.options.class_masks
    return probe.without(_finder(probe, root, seeming_masks(probe)).is_mask) if root else probe


def find_masks(probe: InputProbe, root: str, image_folders: list[str]) -> MaskFinder:
    """`root` holds the masks, and perhaps the photos too."""
    probe = probe.without()
    return paired_masks(probe, _finder(probe, root, seeming_masks(probe)), root, image_folders)


def paired_masks(
    probe: InputProbe, finder: MaskFinder, root: str, image_folders: list[str]
) -> MaskFinder:
    seeming, parts = seeming_masks(probe), (group.part(finder.is_mask) for group in probe.images)
    if not (groups := [part for part in parts if part.files]):
        raise DataError(
            f"{root} holds no PNG, GIF, TIFF or BMP that looks like a mask.\n"
            "Point --class_masks at the folder of masks."
        )
    photos = probe.without(lambda path: finder.is_mask(path) or seeming.is_mask(path))
    groups.sort(key=lambda group: (not paths.is_inside(group.folder, root), -group.count))
    for affixes in _affixes(groups[0], photos):
        mappings = _find_mappings(photos, groups[:3], affixes, image_folders)
        if next(mappings, None):
            found = sidecars.closest_mappings(
                probe, _find_mappings(photos, groups, affixes, image_folders)
            )
            folders = (*finder.folders, *seeming.folders)
            return replace(finder, folders=folders, affixes=affixes, mappings=found)
    raise DataError(
        f"{root} does not mirror the images: none has the stem of a mask such as "
        f"{groups[0].files[0].uri}.\nPoint --class_masks at masks that are named as their images."
    )


def _finder(probe: InputProbe, root: str, seeming: MaskFinder) -> MaskFinder:
    inside = [f.uri for g in probe.images if paths.is_inside(g.folder, root) for f in g.files]
    lossless = [path for path in inside if extension(path) in _LOSSLESS]
    has_others = probe.is_file or any(not paths.is_inside(g.folder, root) for g in probe.images)
    if has_others and 4 * len(lossless) > 3 * len(inside) and not _marks_photos(probe, lossless):
        # `val/masks` goes with `train/masks`.
        def name(folder: str) -> roles.Name:
            return roles.read_name(posixpath.basename(folder))._replace(split=None)

        others = (each for each in seeming.folders if name(each) == name(root))
        split = probe.roles.place(root).split
        return MaskFinder((root, *(f for f in others if probe.roles.place(f).split != split)))
    if seeming.folders:
        return seeming
    is_marked = any(map(MaskFinder(by_name=True).is_mask, lossless))
    return MaskFinder(by_name=is_marked, as_png=not is_marked and len(lossless) < len(inside))


def _find_mappings(
    probe: InputProbe, groups: list[FileGroup], affixes: Affixes, hints: list[str]
) -> Iterator[tuple[FileGroup, SidecarMapping]]:
    for group in groups:
        names = list(filter(None, map(affixes.image_name, sidecars.names_of(group))))
        if names and (mapping := sidecars.find_mapping(probe, group, names, hints)):
            yield group, mapping


def _affixes(masks: FileGroup, probe: InputProbe) -> Iterator[Affixes]:
    """Those that many names share. Masks may have some alone, or the images have others."""
    stems = [posixpath.basename(name) for name in sidecars.names_of(masks)]
    photos = [stem(posixpath.basename(f.uri)) for g in probe.images[:20] for f in g.files]
    endings = sorted(_common(stems, _ENDING.findall), key=_preference)
    for of_images in ["", *_common(photos, _ENDING.findall)[:3]]:
        for of_masks in ["", *endings[:8]]:
            yield Affixes(("", of_masks), ("", of_images))
    for of_masks in filter(_MARKED.match, _common(stems, _beginning)):
        for of_images in ["", *_common(photos, _beginning)[:3]]:
            yield Affixes((of_masks, ""), (of_images, ""))


def _beginning(name: str) -> list[str]:
    return [found[0]] if (found := _BEGINNING.match(name)) else []


def _common(names: list[str], parts_of: Callable[[str], Iterable[str]]) -> list[str]:
    counts = Counter(part for name in sorted(names) for part in parts_of(name))
    return [part for part, count in counts.most_common() if 6 * count >= len(names)]


def _preference(ending: str) -> int:
    places = (n for n, best in enumerate(_BEST_ENDINGS) if ending.lower().endswith(best))
    return next(places, len(_BEST_ENDINGS))
