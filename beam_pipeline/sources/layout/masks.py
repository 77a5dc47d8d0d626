"""Tells class masks from the images that they annotate, and pairs each mask with its image."""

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
_MARKER_WORDS = "masks?|seg|segmentation|labels?|gt|gtfine|gtcoarse"
# A marker, such as `_mask`, is what a mask's stem has before or after the stem of its image.
_MARKER = re.compile(
    rf"^(?:{_MARKER_WORDS})[-_. ]|[-_. ](?:{_MARKER_WORDS})(?:[-_. ][a-z]+|[-_. ]?\d)?$", re.I
)
# The lookahead lets matches overlap, so `a_gtFine_labelIds` has two suffixes.
_SUFFIX = re.compile(r"(?=([-_. ][^\W\d_]\w{0,30}$))")
_PREFIX = re.compile(r"[^\W\d_]+[-_. ]")
# The best comes first. Cityscapes has files of colours and of instance ids beside the class masks.
_BEST_SUFFIXES = ("labeltrainids", "labelids", "mask", "seg", "segmentation", "label", "gt")
# These bound the search for the way in which masks are named.
_MARKED_FILES_TO_TRY = 3
_MASK_GROUPS_TO_TRY = 3
_IMAGE_GROUPS_TO_SAMPLE = 20
_IMAGE_AFFIXES_TO_TRY = 3
_MASK_SUFFIXES_TO_TRY = 8


@dataclass(frozen=True)
class Affixes:
    """The prefixes and suffixes by which the stem of a mask differs from that of its image."""

    mask_prefix: str = ""
    mask_suffix: str = ""
    image_prefix: str = ""
    image_suffix: str = ""

    def image_name(self, name: str) -> str | None:
        """Returns the image's path for a mask's path, or None if the affixes do not fit the mask.

        Both paths have no extension.
        """
        folder, mask_stem = posixpath.split(name)
        lowered = mask_stem.lower()
        if not lowered.startswith(self.mask_prefix.lower()):
            return None
        if not lowered.endswith(self.mask_suffix.lower()):
            return None
        core = mask_stem[len(self.mask_prefix) : len(mask_stem) - len(self.mask_suffix)]
        if not core:
            return None
        return posixpath.join(folder, self.image_prefix + core + self.image_suffix)


@dataclass(frozen=True)
class MaskFinder:
    """The rules that tell which files are class masks, and which image each belongs to."""

    # Each lossless image in these folders is a mask.
    folders: tuple[str, ...] = ()
    # Whether a lossless image in any folder is a mask if its name has a marker such as `_mask`.
    by_name: bool = False
    # Whether every lossless image is a mask, as where PNG masks lie among JPEG images.
    as_png: bool = False
    affixes: Affixes = Affixes()
    # Where the images are, by the folder and the kind of each group of masks.
    mappings: dict[tuple[str, str], SidecarMapping] = field(default_factory=dict)

    def is_mask(self, path: str) -> bool:
        """Tells from its path alone whether a file is a mask."""
        if not path.lower().endswith(_LOSSLESS):
            return False
        if self.as_png or (self.by_name and _MARKER.search(stem(posixpath.basename(path)))):
            return True
        return any(paths.is_inside(path, folder) for folder in self.folders)

    def row_of(self, file: Blob) -> AnnotationRow | None:
        """Returns the row that attaches a mask to its image, or None if no rule pairs the mask."""
        mapping = sidecars.find_mapping_of_file(self.mappings, file.uri, IMAGE)
        if not mapping:
            return None
        name = self.affixes.image_name(sidecars.stem_of(file.uri, mapping.folder))
        if not name:
            return None
        return mapping.resolve(AnnotationRow(name, file.uri, optional=True, class_mask=file))


def guess_masks(probe: InputProbe) -> MaskFinder:
    """Returns a finder for the files that look like masks, by their folder or by a marker."""
    has_images_folder = any(
        roles.IMAGES in probe.roles.parse_path(group.folder).kinds for group in probe.images
    )
    folders = set()
    by_name = False
    for group in probe.images:
        lossless = [file.uri for file in group.files if extension(file.uri) in _LOSSLESS]
        by_name = by_name or _are_named_after_images(probe, lossless)
        if not lossless:
            continue
        folder = _mask_folder(probe, group.folder)
        if not folder:
            continue
        # Without a folder such as `images`, `mask` may be a class, as it is beside `no_mask`.
        is_everyday_word = re.fullmatch("(?i)masks?|labels?", posixpath.basename(folder))
        if has_images_folder or not is_everyday_word:
            folders.add(folder)
    return MaskFinder(tuple(sorted(folders)), by_name)


def _are_named_after_images(probe: InputProbe, files: list[str]) -> bool:
    """Tells whether some files have the name of an image beside them, plus a marker."""
    marked = [path for path in files if _MARKER.search(stem(posixpath.basename(path)))]
    for path in marked[:_MARKED_FILES_TO_TRY]:
        folder, name = posixpath.split(path)
        if probe.find(folder, _MARKER.sub("", stem(name))):
            return True
    return False


def _mask_folder(probe: InputProbe, folder: str) -> str | None:
    """Returns the outermost folder on this path that is named for masks or annotations."""
    path = folder[: paths.id_start(folder, *probe.roles.roots)].rstrip("/")
    for step in folder[len(path) + 1 :].split("/"):
        path = f"{path}/{step}"
        is_wrapper = paths.is_inside(probe.roles.top, path)
        if roles.read_name(step).kind in (roles.MASKS, roles.ANNOTATIONS) and not is_wrapper:
            return path
    return None


def without_class_masks(probe: InputProbe) -> InputProbe:
    """Returns a probe that does not take the masks of --class_masks for images.

    Masks have the stems of their images, so an annotation file could otherwise be matched to them.
    """
    root = probe.options.class_masks
    if not root:
        return probe
    finder = _finder_for_root(probe, root, guess_masks(probe))
    return probe.without(finder.is_mask)


def find_masks(probe: InputProbe, root: str, image_folders: list[str]) -> MaskFinder:
    """Returns a finder of the masks in `root`, in which they are paired with the images.

    `root` may hold the images too. `paired_masks` describes `image_folders` and the errors.
    """
    # This undoes any earlier `without`, so that the probe shows the masks again.
    probe = probe.without()
    finder = _finder_for_root(probe, root, guess_masks(probe))
    return paired_masks(probe, finder, root, image_folders)


def paired_masks(
    probe: InputProbe, finder: MaskFinder, root: str, image_folders: list[str]
) -> MaskFinder:
    """Returns a copy of `finder` that also knows the image of each mask.

    `root` is the folder of the masks, and `image_folders` are further folders to look for the
    images in. Raises DataError if there are no masks, or if none is named after an image.
    """
    seeming = guess_masks(probe)
    mask_parts = (group.part(finder.is_mask) for group in probe.images)
    groups = [part for part in mask_parts if part.files]
    if not groups:
        raise DataError(
            f"{root} holds no PNG, GIF, TIFF or BMP that looks like a mask.\n"
            "Point --class_masks at the folder of masks."
        )
    image_probe = probe.without(lambda path: finder.is_mask(path) or seeming.is_mask(path))
    # The largest groups inside the root come first.
    groups.sort(key=lambda group: (not paths.is_inside(group.folder, root), -group.count))
    for affixes in _possible_affixes(groups[0], image_probe):
        trial = _find_mappings(image_probe, groups[:_MASK_GROUPS_TO_TRY], affixes, image_folders)
        if next(trial, None):
            candidates = _find_mappings(image_probe, groups, affixes, image_folders)
            return replace(
                finder,
                folders=(*finder.folders, *seeming.folders),
                affixes=affixes,
                mappings=sidecars.closest_mappings(probe, candidates),
            )
    raise DataError(
        f"{root} does not mirror the images: no image has the stem of a mask such as "
        f"{groups[0].files[0].uri}.\nPoint --class_masks at masks that are named after their "
        "images."
    )


def _finder_for_root(probe: InputProbe, root: str, seeming: MaskFinder) -> MaskFinder:
    """Returns a finder for the masks in `root`, which does not pair them with images yet."""
    files_inside = []
    has_images_outside = probe.is_file
    for group in probe.images:
        if paths.is_inside(group.folder, root):
            files_inside += [file.uri for file in group.files]
        else:
            has_images_outside = True
    lossless = [path for path in files_inside if extension(path) in _LOSSLESS]
    is_mostly_lossless = 4 * len(lossless) > 3 * len(files_inside)

    if has_images_outside and is_mostly_lossless and not _are_named_after_images(probe, lossless):
        return MaskFinder((root, *_same_folder_in_other_splits(probe, root, seeming.folders)))
    if seeming.folders:
        return seeming
    if any(map(MaskFinder(by_name=True).is_mask, lossless)):
        return MaskFinder(by_name=True)
    return MaskFinder(as_png=len(lossless) < len(files_inside))


def _same_folder_in_other_splits(probe: InputProbe, root: str, folders: Iterable[str]) -> list[str]:
    """Returns the folders that go with `root`, as `val/masks` goes with `train/masks`."""

    def name_without_split(folder: str) -> roles.ParsedName:
        return roles.read_name(posixpath.basename(folder))._replace(split=None)

    namesakes = [path for path in folders if name_without_split(path) == name_without_split(root)]
    split = probe.roles.parse_path(root).split
    return [path for path in namesakes if probe.roles.parse_path(path).split != split]


def _find_mappings(
    probe: InputProbe, groups: list[FileGroup], affixes: Affixes, hints: list[str]
) -> Iterator[tuple[FileGroup, SidecarMapping]]:
    """Yields each group of masks whose images can be found with these affixes, and its mapping."""
    for group in groups:
        image_names = list(filter(None, map(affixes.image_name, sidecars.stems_of(group))))
        if not image_names:
            continue
        mapping = sidecars.find_mapping(probe, group, image_names, hints)
        if mapping:
            yield group, mapping


def _possible_affixes(masks: FileGroup, probe: InputProbe) -> Iterator[Affixes]:
    """Yields combinations of the affixes that many masks or images share, the likeliest first."""
    mask_stems = [posixpath.basename(name) for name in sidecars.stems_of(masks)]
    image_stems = []
    for group in probe.images[:_IMAGE_GROUPS_TO_SAMPLE]:
        image_stems += [stem(posixpath.basename(file.uri)) for file in group.files]

    mask_suffixes = sorted(_common_affixes(mask_stems, _SUFFIX.findall), key=_suffix_rank)
    image_suffixes = _common_affixes(image_stems, _SUFFIX.findall)
    for image_suffix in ["", *image_suffixes[:_IMAGE_AFFIXES_TO_TRY]]:
        for mask_suffix in ["", *mask_suffixes[:_MASK_SUFFIXES_TO_TRY]]:
            yield Affixes(mask_suffix=mask_suffix, image_suffix=image_suffix)

    for mask_prefix in filter(_MARKER.match, _common_affixes(mask_stems, _prefixes)):
        image_prefixes = _common_affixes(image_stems, _prefixes)
        for image_prefix in ["", *image_prefixes[:_IMAGE_AFFIXES_TO_TRY]]:
            yield Affixes(mask_prefix=mask_prefix, image_prefix=image_prefix)


def _prefixes(name: str) -> list[str]:
    """Returns a list with a name's first word and its separator, such as `mask_`, or else []."""
    match = _PREFIX.match(name)
    return [match[0]] if match else []


def _common_affixes(names: list[str], affixes_of: Callable[[str], Iterable[str]]) -> list[str]:
    """Returns the affixes that at least a sixth of the names have, the commonest first."""
    counts = Counter(affix for name in sorted(names) for affix in affixes_of(name))
    return [affix for affix, count in counts.most_common() if 6 * count >= len(names)]


def _suffix_rank(suffix: str) -> int:
    for rank, best in enumerate(_BEST_SUFFIXES):
        if suffix.lower().endswith(best):
            return rank
    return len(_BEST_SUFFIXES)
