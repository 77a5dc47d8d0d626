"""Tells class masks from the images that they annotate, and pairs each mask with its image."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from beam_pipeline.config.path_pattern import compile_pattern
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob
from beam_pipeline.sources.layout import mask_pairs, roles, sidecars
from beam_pipeline.sources.layout.mask_pairs import LOSSLESS, Affixes
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.sidecars import SidecarMapping
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import IMAGE, FileGroup
from beam_pipeline.sources.rows import AnnotationRow, extension, stem

_MARKER_WORDS = "masks?|seg|segmentation|labels?|gt|gtfine|gtcoarse"
# A marker, such as `_mask`, is what a mask's stem has before or after the stem of its image.
_MARKER = re.compile(
    rf"^(?:{_MARKER_WORDS})[-_. ]|[-_. ](?:{_MARKER_WORDS})(?:[-_. ][a-z]+|[-_. ]?\d)?$", re.I
)
# These bound the search for the way in which masks are named.
_MARKED_FILES_TO_TRY = 3
_MASK_GROUPS_TO_TRY = 3
_IMAGE_GROUPS_TO_SAMPLE = 20


@dataclass(frozen=True)
class MaskFinder:
    """The rules that tell which files are class masks, and which image each belongs to."""

    # Each lossless image in these folders is a mask.
    folders: tuple[str, ...] = ()
    # Whether a lossless image in any folder is a mask if its name has a marker such as `_mask`.
    by_name: bool = False
    # Whether every lossless image is a mask, as where PNG masks lie among JPEG images.
    as_png: bool = False
    # Matches the addresses of the files that `mask_pairs` found to be masks, in any format.
    pattern: str = ""
    # How the masks are named, by the folder of their mapping.
    affixes: dict[str, Affixes] = field(default_factory=dict)
    # The names of the class folders that have no masks, where masks are sorted by class.
    classes_without_masks: frozenset[str] = frozenset()
    # Where the images are, by the folder and the kind of each group of masks.
    mappings: dict[tuple[str, str], SidecarMapping] = field(default_factory=dict)

    def is_mask(self, path: str) -> bool:
        """Tells from its path alone whether a file is a mask."""
        if self.pattern and re.fullmatch(self.pattern, path):
            return True
        if not path.lower().endswith(LOSSLESS):
            return False
        if self.as_png or (self.by_name and _MARKER.search(stem(posixpath.basename(path)))):
            return True
        return any(paths.is_inside(path, folder) for folder in self.folders)

    def row_of(self, file: Blob) -> AnnotationRow | None:
        """Returns the row that attaches a mask to its image, or None if no rule pairs the mask."""
        mapping = sidecars.find_mapping_of_file(self.mappings, file.uri, IMAGE)
        if not mapping:
            return None
        affixes = self.affixes[mapping.folder]
        name = affixes.image_name(sidecars.stem_of(file.uri, mapping.folder))
        if not name:
            return None
        return mapping.resolve(AnnotationRow(name, file.uri, optional=True, class_mask=file))

    def excuses(self, image: str) -> bool:
        """Tells whether an image needs no mask, as the good parts in a set of defects do not."""
        return image.rsplit("/", 2)[-2] in self.classes_without_masks


def guess_masks(probe: InputProbe) -> MaskFinder:
    """Returns a finder for the files that are masks by their pixels, or are named as masks."""
    named = named_masks(probe)
    found = mask_pairs.find(probe)
    folders = {*named.folders, *(folder for masks in found for folder in masks.folders)}
    return replace(named, folders=tuple(sorted(folders)), pattern=_pattern_of(found))


def _pattern_of(found: Iterable[mask_pairs.Masks]) -> str:
    return "|".join(masks.pattern for masks in found)


def named_masks(probe: InputProbe) -> MaskFinder:
    """Returns a finder for the files that are named as masks, by their folder or by a marker.

    Names also tell of masks that mirror no image, such as one file for each object.
    """
    has_images_folder = any(
        roles.IMAGES in probe.roles.parse_path(group.folder).kinds for group in probe.images
    )
    folders = set()
    by_name = False
    for group in probe.images:
        lossless = [file.uri for file in group.files if file.uri.lower().endswith(LOSSLESS)]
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
    """Returns a probe that does not take the masks of --class_masks, or proven masks, for images.

    Masks have the stems of their images, so an annotation file could otherwise be matched to them.
    """
    options = probe.options
    if options.class_masks:
        finder = _finder_for_root(probe, options.class_masks, guess_masks(probe))
    elif options.input_format in ("folders", "flat") or options.image_column:
        return probe
    else:
        finder = MaskFinder()
    pattern = _pattern_of(mask_pairs.find(probe))
    if not (options.class_masks or pattern):
        return probe
    return probe.without(replace(finder, pattern=pattern).is_mask)


def find_masks(probe: InputProbe, root: str, image_folders: list[str]) -> MaskFinder:
    """Returns a finder of the masks in `root`, in which they are paired with the images.

    `root` may hold the images too. `paired_masks` describes `image_folders` and the errors.
    """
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
    # This undoes any earlier `without`, so that the probe shows the masks again.
    probe = probe.without()
    seeming = guess_masks(probe)
    mask_parts = (group.part(finder.is_mask) for group in probe.images)
    groups = [part for part in mask_parts if _has_lossless_files(part)]
    if not groups:
        raise DataError(
            f"{root} holds no PNG, GIF, TIFF or BMP that looks like a mask.\n"
            "Point --class_masks at the folder of masks."
        )
    image_probe = probe.without(
        lambda path: finder.is_mask(path) or seeming.is_mask(path) or is_left_out(probe, path)
    )
    # The largest groups inside the root come first.
    groups.sort(key=lambda group: (not paths.is_inside(group.folder, root), -group.count))
    possible = _possible_affixes(groups[0], image_probe)
    for affixes in possible:
        trial = _find_mappings(image_probe, groups[:_MASK_GROUPS_TO_TRY], [affixes], image_folders)
        if not next(trial, None):
            continue
        # The images of each split may have an ending of their own, such as `_training`.
        variants = [
            other
            for other in possible
            if affixes.image_suffix and other.mask_suffix == affixes.mask_suffix
        ]
        found = list(_find_mappings(image_probe, groups, [affixes, *variants], image_folders))
        candidates = [(group, mapping) for group, mapping, _ in found]
        mappings = sidecars.closest_mappings(probe, candidates)
        return replace(
            finder,
            folders=(*finder.folders, *seeming.folders),
            pattern=seeming.pattern,
            affixes={group.folder: group_affixes for group, _, group_affixes in found},
            classes_without_masks=_classes_without_masks(image_probe, mappings.values()),
            mappings=mappings,
        )
    raise DataError(
        f"{root} does not mirror the images: no image has the stem of a mask such as "
        f"{groups[0].files[0].uri}.\nPoint --class_masks at masks that are named after their "
        "images."
    )


def _has_lossless_files(group: FileGroup) -> bool:
    return any(extension(file.uri) in LOSSLESS for file in group.files)


def is_left_out(probe: InputProbe, path: str) -> bool:
    """Tells whether --path_pattern is given, and does not match a file."""
    patterns = probe.options.path_pattern
    matches = (compile_pattern(pattern).match(probe.roles.relative(path)) for pattern in patterns)
    return bool(patterns) and all(match is None for match in matches)


def _classes_without_masks(probe: InputProbe, mappings: Iterable[SidecarMapping]) -> frozenset[str]:
    """Returns the names of the image folders that no folder of masks is named after.

    There are none unless every folder of masks is named after the class folder of its images.
    """
    masked = set()
    for mapping in mappings:
        name = posixpath.basename(mapping.folder)
        is_namesake = name == posixpath.basename(mapping.resolver.folder)
        is_apart = mapping.folder != mapping.resolver.folder and not mapping.is_deep
        if not (is_namesake and is_apart) or roles.read_name(name).split:
            return frozenset()
        masked.add(name)
    return frozenset(posixpath.basename(group.folder) for group in probe.images) - masked


def _finder_for_root(probe: InputProbe, root: str, seeming: MaskFinder) -> MaskFinder:
    """Returns a finder for the masks in `root`, which does not pair them with images yet."""
    files_inside = []
    has_images_outside = probe.is_file
    for group in probe.images:
        if paths.is_inside(group.folder, root):
            files_inside += [file.uri for file in group.files]
        else:
            has_images_outside = True
    lossless = [path for path in files_inside if extension(path) in LOSSLESS]
    is_mostly_lossless = 4 * len(lossless) > 3 * len(files_inside)
    found = mask_pairs.find(probe)
    # The root may hold images whose masks lie beside them, or in a folder of their own.
    holds_images = any(
        paths.is_inside(masks.image.uri, root) for masks in found
    ) or _are_named_after_images(probe, lossless)

    if has_images_outside and is_mostly_lossless and not holds_images:
        return MaskFinder((root, *_same_folder_in_other_splits(probe, root, seeming.folders)))
    if seeming.folders or seeming.pattern:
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
    probe: InputProbe, groups: list[FileGroup], choices: list[Affixes], hints: list[str]
) -> Iterator[tuple[FileGroup, SidecarMapping, Affixes]]:
    """Yields each group of masks whose images are found, with the first affixes that find them."""
    for group in groups:
        for affixes in choices:
            names = list(filter(None, map(affixes.image_name, sidecars.stems_of(group))))
            mapping = sidecars.find_mapping(probe, group, names, hints) if names else None
            if mapping:
                yield group, mapping, affixes
                break


def _possible_affixes(masks: FileGroup, probe: InputProbe) -> list[Affixes]:
    """Returns the ways in which a group of masks may be named, the likeliest first."""
    mask_stems = [posixpath.basename(name) for name in sidecars.stems_of(masks)]
    image_stems = []
    for group in probe.images[:_IMAGE_GROUPS_TO_SAMPLE]:
        image_stems += [stem(posixpath.basename(file.uri)) for file in group.files]
    seen = [found.affixes for found in mask_pairs.find(probe)]
    return [*mask_pairs.possible_affixes(mask_stems, image_stems), *seen]
