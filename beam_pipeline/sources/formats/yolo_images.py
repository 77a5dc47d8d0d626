"""Decides which images belong to a YOLO set, and to which split.

The label files cannot decide that, because an image without one is a valid background image.
"""

import posixpath
import re
from dataclasses import dataclass

from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION
from beam_pipeline.sources.formats.yolo_yaml import YoloSettings
from beam_pipeline.sources.layout import roles, split_lists
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.roles import Roles
from beam_pipeline.sources.layout.sidecars import SidecarMapping
from beam_pipeline.sources.layout.split_lists import SplitList, Unlisted
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, extension

# The start of a folder's path, reduced to roles. See `_path_pattern`.
_PathPattern = tuple[str, ...]


def list_declared_paths(
    probe: InputProbe, settings: YoloSettings
) -> tuple[list[str], list[SplitList]]:
    """Opens the split lists that the YAML file names, and lists the folders that it leads to.

    Returns the folders in which images and labels are expected, and the lists that are not empty.
    """
    image_folders = []
    lists = []
    for path, split in settings.split_by_path.items():
        if extension(path) != ".txt":
            image_folders.append(path)
            continue
        split_list = split_lists.open_list(probe, path, split)
        if split_list:
            lists.append(split_list)
    image_folders += [split_list.folder for split_list in lists]
    # Ultralytics finds the labels by replacing the last `images` in the path with `labels`.
    label_folders = [re.sub("(.*)/images(/|$)", r"\1/labels\2", path) for path in image_folders]
    folders = image_folders + label_folders

    image_root = probe.options.image_root
    to_list = [_data_set_folder(folder, probe.root) for folder in folders]
    if settings.stale_paths or not settings.split_by_path or image_root:
        to_list.append(probe.root)
    if image_root:
        to_list.append(image_root)
    for folder in paths.outermost(to_list):
        probe.include(folder)
    return folders, lists


def _data_set_folder(folder: str, root: str) -> str:
    """Returns `pets` for `pets/images/train`, by climbing out of folders with standard names.

    Listing only that folder matters, because the YAML file may lie among other, huge folders.
    """
    while True:
        parent = paths.parent(folder)
        if not paths.is_inside(parent, root):
            return folder
        name = roles.read_name(posixpath.basename(folder))
        has_standard_name = name.is_plain and any(name)
        if not has_standard_name:
            return folder
        folder = parent


def _path_pattern(known_roles: Roles, folder: str) -> _PathPattern:
    """Returns the roles of a path's first folders, up to and including the first other name.

    `images/train/day1/morning` gives `("images", "split", "day1/")`. The slash tells a name from a
    role. Folders that only wrap the whole data set are skipped.
    """
    path = folder[: paths.id_start(folder, *known_roles.roots)]
    split_folders = dict(known_roles.splits)
    pattern: list[str] = []
    for name in filter(None, folder[len(path) :].split("/")):
        path = f"{path}{name}/"
        if paths.is_inside(known_roles.top, path):
            continue
        if name in split_folders:
            pattern.append("split")
            continue
        kind = roles.read_name(name).kind
        if not kind:
            return *pattern, f"{name}/"
        pattern.append(kind)
    return tuple(pattern)


@dataclass(frozen=True)
class YoloImages:
    """The rule that says whether a listed image belongs to a YOLO set.

    An image belongs if it lies in a folder that the YAML file names. Any other image belongs if its
    path starts like the path of a labelled image, no split list is responsible for it, and the
    split of its folder is in `written_splits`.
    """

    roles: Roles
    # The roles to use for `_path_pattern`, for which a wrapper folder must hold the labels too.
    pattern_roles: Roles
    root: str
    # The split to write for each folder that the YAML file names.
    split_by_folder: dict[str, str | None]
    # The patterns of the folders that hold labelled images.
    labelled_patterns: set[_PathPattern]
    # Maps the split that an image's folders name to the split to put in the image's row.
    written_splits: dict[str | None, str | None]
    needs_no_list: Unlisted

    def row_of(self, uri: str) -> AnnotationRow | None:
        """Returns the row that an image gets for being in the set, or None if it is not in it."""
        row = AnnotationRow(uri, id_start=paths.id_start(uri, self.root))
        for declared_folder, split in self.split_by_folder.items():
            if paths.is_inside(uri, declared_folder):
                return row._replace(split=split)

        folder = posixpath.dirname(uri)
        pattern = _path_pattern(self.pattern_roles, folder)
        is_like_labelled = any(pattern[: len(start)] == start for start in self.labelled_patterns)
        if not (is_like_labelled and row.id_start and self.needs_no_list(uri)):
            return None
        folder_split = self.roles.parse_path(folder).split
        if folder_split not in self.written_splits:
            return None
        return row._replace(split=self.written_splits[folder_split])

    def includes(self, uri: str) -> bool:
        """Returns whether an image belongs to the set without being named by a split list."""
        return self.row_of(uri) is not None


def find_images(
    probe: InputProbe,
    settings: YoloSettings,
    lists: list[SplitList],
    mappings: list[SidecarMapping],
) -> YoloImages:
    """Returns the rule for a YOLO set's images, from its YAML file, split lists and label files."""
    # A split whose path in the YAML file leads nowhere is taken from the folders named for it.
    folder_splits = probe.splits & settings.stale_paths.keys()
    if not folder_splits and not settings.split_by_path:
        # All splits count, since an inventory of very many folders may miss a small split.
        folder_splits = {TRAIN, VALIDATION, TEST, None}
    present_splits = {*settings.split_by_path.values(), *(folder_splits & probe.splits)}
    divided = probe.splits_to_divide(present_splits)

    def row_split(split: str | None) -> str | None:
        return "" if split in divided else split

    # A folder counts as a wrapper only if it holds the labels as well as the images.
    wrapped = [probe.roles.top, *(mapping.folder for mapping in mappings)]
    top = paths.common_folder([f"{folder}/" for folder in wrapped])
    pattern_roles = probe.roles._replace(top=top)

    return YoloImages(
        roles=probe.roles,
        pattern_roles=pattern_roles,
        root=probe.options.image_root or probe.root,
        split_by_folder={path: row_split(split) for path, split in settings.split_by_path.items()},
        labelled_patterns={_labelled_pattern(pattern_roles, mapping) for mapping in mappings},
        # If there are split lists, they decide the splits.
        written_splits={split: None if lists else row_split(split) for split in folder_splits},
        needs_no_list=Unlisted.beside(lists),
    )


def _labelled_pattern(pattern_roles: Roles, mapping: SidecarMapping) -> _PathPattern:
    """Returns the pattern that a folder must start with to be like this mapping's image folder."""
    _, example_image = mapping.resolver.example
    image_folder = posixpath.dirname(example_image)
    pattern = _path_pattern(pattern_roles, image_folder)
    only_roles = tuple(part for part in pattern if not part.endswith("/"))
    if only_roles or image_folder == mapping.folder or mapping.resolver.anywhere:
        return only_roles
    return pattern
