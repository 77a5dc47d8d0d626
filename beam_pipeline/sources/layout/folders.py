"""Reads splits and classes from the folders that hold the images.

Each folder on an image's path has one of four roles. A wrapper, such as `images` or the single top
folder of a download, has no meaning. A split folder and a class folder give the image its split and
its class. A subfolder lies inside a class folder, and has no meaning either.
"""

import math
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from beam_pipeline import storage
from beam_pipeline.config.path_pattern import LABEL, names_in
from beam_pipeline.errors import DataError
from beam_pipeline.sources import listing
from beam_pipeline.sources.layout import masks, roles, split_lists
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.split_lists import Unlisted
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, stem
from beam_pipeline.stops import StopError

WRAPPER = "wrapper"
SPLIT = "split"
CLASS = "class"
SUBFOLDER = "subfolder"
# Keras only reads images in class folders, so people make up a folder for unlabelled images.
_PLACEHOLDER_CLASS = re.compile("(?i)unknown|unlabell?ed|all|dummy|none")
_SOUNDS_LIKE_A_KIND = re.compile("(?i)image|mask|segment|annot|label")
_OUTSIDE_SPLITS = (
    "outside_splits",
    "it lies beside the split folders; move it into one, or out of the input",
)


class _Tree:
    """The folders that hold images, with estimates of how many each holds.

    Folders are given as paths from the root that end in a slash. The root is the empty string.
    """

    def __init__(self, probe: InputProbe) -> None:
        # For each folder, the number of images under each of its subfolders.
        self.children: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # The number of images that lie directly in each folder.
        self.direct_images: Counter[str] = Counter()
        for group in probe.images:
            if not paths.is_inside(group.folder, probe.root):
                continue
            for uris in group.uris_by_folder().values():
                # A group has only a sample of its files, so each stands for several.
                weight = len(uris) * math.ceil(group.count / len(group.files))
                relative_path = uris[0][paths.id_start(uris[0], probe.root) :]
                folder = ""
                for name in relative_path.split("/")[:-1]:
                    self.children[folder][name] += weight
                    folder += f"{name}/"
                self.direct_images[folder] += weight

    def only_child(self, folder: str) -> str | None:
        """Returns the name of a folder's only subfolder, if that holds most of its images.

        A stray image beside the subfolder, such as a thumbnail, therefore does not matter.
        """
        children = self.children[folder]
        if len(children) == 1 and self.is_mostly_subfolders(folder):
            return next(iter(children))
        return None

    def is_mostly_subfolders(self, folder: str) -> bool:
        """Tells whether more images lie in a folder's subfolders than directly in the folder."""
        return self.direct_images[folder] < self.children[folder].total()

    def splits_in(self, folder: str) -> dict[str, str]:
        """Maps the names of the subfolders that are splits to their splits.

        A lone `train` among `bus` and `car` is a class, unless it has class folders of its own.
        """
        names = self.children[folder]
        splits = roles.splits_among(names)
        if len(splits) < len(names) and len(set(splits.values())) < 2:
            is_minority = len(names) > 3 * len(splits)
            if is_minority or not self.children[f"{folder}{min(splits)}/"]:
                return {}
        return roles.splits_among(names, are_splits=True)


@dataclass
class FolderRule:
    """The roles of an input's folders, from which each image gets its split and its class."""

    root: str
    # Whether images get a class at all.
    has_classes: bool
    # The value of --label_pattern, which takes the class from an image's name instead.
    pattern: str | None
    # About how many images the input has.
    images: int
    # These two hold paths from the root, which end in a slash.
    wrappers: set[str] = field(default_factory=set)
    splits: dict[str, str] = field(default_factory=dict)
    # The split for each name of a split folder inside the class folders, as in `cat/train`.
    splits_in_classes: dict[str, str] = field(default_factory=dict)
    # The class for each name of a class folder.
    classes: dict[str, str] = field(default_factory=dict)
    needs_no_list: Unlisted = field(default_factory=Unlisted)
    # The latest folder and its row. They are one value, so that threads see a matching pair.
    _cached: tuple[str | None, AnnotationRow | None] = (None, None)

    def row(self, uri: str) -> AnnotationRow | None:
        """Returns a row with an image's split and class, or None if it lies outside the root."""
        folder, _, name = uri.rpartition("/")
        cached_folder, row = self._cached
        if folder != cached_folder:
            row = self._row_of_folder(folder)
            self._cached = (folder, row)
        if not (row and self.pattern and self.has_classes):
            return row
        match = re.search(self.pattern, stem(listing.image_id(name)))
        label = None
        if match:
            # The class is the pattern's first group, or the whole match if it has no group.
            label = match[1] if match.re.groups else match[0]
        return row._replace(labels=(label,) if label else ())

    def _row_of_folder(self, folder: str) -> AnnotationRow | None:
        """Returns the row with the split and class of a folder's images, or None outside the root.

        If the input has split folders and this folder lies in none, the row has a `problem`.
        """
        start = paths.id_start(folder, self.root)
        if not start:
            return None
        value_by_role = {role: value for _, role, value in self.steps(folder[start:])}
        row = AnnotationRow(folder, split=value_by_role.get(SPLIT, ""), id_start=start)
        if self.splits and not row.split:
            return row._replace(problem=_OUTSIDE_SPLITS)
        labels: tuple[str, ...] = ()
        if self.has_classes and CLASS in value_by_role:
            labels = (listing.image_id(value_by_role[CLASS]),)
        return row._replace(labels=labels, optional=not self.needs_no_list(folder))

    def steps(self, folder: str) -> Iterator[tuple[str, str, str]]:
        """Yields the name, the role and the value of each folder on a path from the root.

        The value is the split or the class that the folder stands for, and otherwise its name.
        """
        path = ""
        seen_roles = set()
        for name in filter(None, folder.split("/")):
            path += f"{name}/"
            value = name
            if path in self.wrappers:
                role = WRAPPER
            elif path in self.splits:
                role = SPLIT
                value = self.splits[path]
            elif CLASS not in seen_roles:
                role = CLASS
                value = self.classes.get(name, name)
            elif name in self.splits_in_classes and SPLIT not in seen_roles:
                role = SPLIT
                value = self.splits_in_classes[name]
            else:
                role = SUBFOLDER
            seen_roles.add(role)
            yield name, role, value

    @property
    def has_class_folders(self) -> bool:
        """Tells whether there are several class folders, not all named like `images` or `masks`."""
        if len(self.classes) <= 1:
            return False
        return not all(roles.read_name(name).kind for name in self.classes)

    def has_classes_beside(self, path: str) -> bool:
        """Tells whether the file at `path` lies in a tree that clearly has class folders.

        Folders inside a wrapper such as `images` do not count, because they may just as well be
        the parts of an annotated data set.
        """
        inner_wrappers = {folder for folder in self.wrappers if self._is_in_a_split(folder)}
        top = max(self.wrappers - inner_wrappers, default="")
        if not paths.is_inside(path, storage.join(self.root, top)):
            return False
        for folder in inner_wrappers:
            if not roles.read_name(posixpath.basename(folder.removesuffix("/"))).split:
                return False
        clear_classes = [name for name in self.classes if _is_clearly_a_class(name)]
        return len(clear_classes) > 1

    def _is_in_a_split(self, folder: str) -> bool:
        return folder.startswith(tuple(self.splits))


def _is_clearly_a_class(name: str) -> bool:
    if _SOUNDS_LIKE_A_KIND.search(name):
        return False
    parsed = roles.read_name(name)
    return not (parsed.split or parsed.kind)


def find_rule(probe: InputProbe) -> FolderRule:
    """Returns the rule that says which of the input's folders are wrappers, splits and classes."""
    options = probe.options
    tree = _Tree(probe)
    may_have_classes = options.input_format != "flat" or bool(options.label_pattern)
    rule = FolderRule(
        root=probe.root,
        has_classes=may_have_classes and "labels" in options.include,
        pattern=options.label_pattern,
        images=tree.direct_images.total(),
    )
    top = _add_top_wrappers(rule, tree)
    rule.splits = {f"{top}{name}/": split for name, split in tree.splits_in(top).items()}
    if rule.splits:
        class_parents = _add_wrappers_in_splits(rule, tree)
    else:
        class_parents = [top]
        rule.splits_in_classes = _splits_in_classes(tree, top)
    class_folders = {name for folder in class_parents for name in tree.children[folder]}
    rule.classes = _class_names(class_folders)
    return rule


def _add_top_wrappers(rule: FolderRule, tree: _Tree) -> str:
    """Adds the wrappers around the whole input to the rule, and returns the innermost."""
    top = ""
    while name := tree.only_child(top):
        folder = f"{top}{name}/"
        if not _is_top_wrapper(tree, folder, name):
            break
        rule.wrappers.add(folder)
        top = folder
    return top


def _is_top_wrapper(tree: _Tree, folder: str, name: str) -> bool:
    if roles.splits_among([name]):
        # A folder that is named for a split is a wrapper only if it holds several splits.
        inner_splits = roles.splits_among(tree.children[folder])
        return len(set(inner_splits.values())) > 1
    return roles.read_name(name).kind == roles.IMAGES or tree.is_mostly_subfolders(folder)


def _add_wrappers_in_splits(rule: FolderRule, tree: _Tree) -> list[str]:
    """Adds the wrappers inside each split to the rule, and returns the class folders' parents."""
    # A name that is one of several in any split is a class, even where it is the only folder.
    class_names: set[str] = set()
    for folder in rule.splits:
        if len(tree.children[folder]) > 1:
            class_names.update(tree.children[folder])

    class_parents = []
    for folder, split in rule.splits.items():
        while name := tree.only_child(folder):
            child = f"{folder}{name}/"
            if name in class_names or not _is_wrapper_in_split(tree, child, name, split):
                break
            rule.wrappers.add(child)
            folder = child
        class_parents.append(folder)
    return class_parents


def _is_wrapper_in_split(tree: _Tree, folder: str, name: str, split: str) -> bool:
    """Tells whether the only folder in a split is a wrapper, and not a class."""
    parsed = roles.read_name(name)
    if parsed.kind == roles.IMAGES or parsed.split == split or _PLACEHOLDER_CLASS.fullmatch(name):
        return True
    if len(tree.children[folder]) > 1 and tree.is_mostly_subfolders(folder):
        return True
    child = tree.only_child(folder)
    return bool(child and tree.is_mostly_subfolders(f"{folder}{child}/"))


def _splits_in_classes(tree: _Tree, top: str) -> dict[str, str]:
    """Maps the names in the class folders to splits, if most of those names are splits."""
    inner_names: set[str] = set()
    for class_name in tree.children[top]:
        inner_names.update(tree.children[f"{top}{class_name}/"])
    splits = roles.splits_among(inner_names)
    if len(set(splits.values())) > 1 and 2 * len(splits) > len(inner_names):
        return splits
    return {}


def _class_names(folder_names: set[str]) -> dict[str, str]:
    """Maps the name of each class folder to its class.

    Names that differ only in their Unicode form or in no-break spaces look alike, and become one
    class. Any other name is kept exactly as it is.
    """
    normalized = {
        name: unicodedata.normalize("NFC", name).replace("\xa0", " ") for name in folder_names
    }
    counts = Counter(normalized.values())
    classes = {}
    for name in sorted(folder_names):
        has_lookalike = counts[normalized[name]] > 1
        classes[name] = normalized[name] if has_lookalike else name
    return classes


def without_masks(probe: InputProbe) -> tuple[InputProbe, masks.MaskFinder | None]:
    """Returns a probe that does not take masks for images, and the finder of those masks.

    With --input_format folders or flat, every folder holds images. Unless --class_masks is given
    too, the probe is then returned as it is, and the finder is None.
    """
    options = probe.options
    if options.class_masks:
        finder = masks.find_masks(probe, options.class_masks, [])
    elif options.input_format in ("folders", "flat"):
        return probe, None
    else:
        finder = masks.guess_masks(probe)
    return probe.without(finder.is_mask), finder


def plan(probe: InputProbe, takes_classes: bool = True) -> ReadPlan:
    """Returns the plan that gives each image the split and the class of its folders.

    If nothing else gives splits, lists such as `train.txt` do. With `takes_classes` off, the images
    get no class, for a format that has labels of its own.
    """
    options = probe.options
    image_probe, finder = without_masks(probe)
    rule = find_rule(image_probe)
    if not takes_classes:
        rule.has_classes = False
    read_plan = ReadPlan(
        masks=finder, row_of_image=rule.row, takes_all=True, is_plain=not options.class_masks
    )
    if options.path_pattern:
        # `patterns.apply_patterns` replaces the rule.
        has_labels = LABEL in names_in(options.path_pattern) and "labels" in options.include
        read_plan.metadata.input_formats.add("folders" if has_labels else "flat")
        return read_plan

    has_splits = rule.splits or rule.splits_in_classes or options.splits
    if options.input_format == "auto" and not has_splits:
        lists = _readable_lists(image_probe)
        list_splits = {split_list.split for split_list in lists}
        if len(lists) > 1 and len(list_splits) == len(lists):
            split_lists.add_lists(read_plan, probe, lists)
            rule.needs_no_list = Unlisted.beside(lists)

    gives_classes = rule.has_classes and (probe.folders(probe.root) or rule.pattern)
    read_plan.metadata.input_formats.add("folders" if gives_classes else "flat")
    read_plan.metadata.readings += _explain_first_images(image_probe, rule)
    return read_plan


def _readable_lists(probe: InputProbe) -> list[split_lists.SplitList]:
    """Returns the input's split lists, or [] after any DataError other than a StopError."""
    try:
        return split_lists.find_lists(probe.inside_only())
    except StopError:
        raise
    except DataError:
        # The module `formats.unread` then reports the lists that were not read.
        return []


def _explain_first_images(probe: InputProbe, rule: FolderRule) -> list[str]:
    """Returns a line for each split that shows the user how the path of one image is read."""
    lines: dict[str | None, str] = {}
    for uri in sorted(group.files[0].uri for group in probe.images):
        row = rule.row(uri)
        if row and not row.problem and row.split not in lines:
            lines[row.split] = _explain_path(uri[row.id_start :], row.labels, rule)
    return list(lines.values())


def _explain_path(path: str, labels: tuple[str, ...], rule: FolderRule) -> str:
    """Returns a line for the user that says which parts of a path give its split and its class."""
    folders_give_classes = rule.has_classes and not rule.pattern
    phrases = []
    for name, role, value in rule.steps(posixpath.dirname(path)):
        if role == SUBFOLDER or (role == CLASS and not folders_give_classes):
            continue
        if name == value:
            phrases.append(f"{name} is a {role}")
        else:
            phrases.append(f"{name} is the {role} {value}")
    if rule.pattern:
        phrases += [f"its name gives the class {label}" for label in labels]
    return f"{path}: {', '.join(phrases) or 'no split and no class'}"
