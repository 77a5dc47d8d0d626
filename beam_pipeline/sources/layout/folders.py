"""Images in folders, each of which is a wrapper, a split, a class, or only says `images`."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sources import listing
from beam_pipeline.sources.layout import masks, roles, split_lists
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.split_lists import Unlisted
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, stem
from beam_pipeline.stops import StopError

WRAPPER, SPLIT, CLASS, SUBFOLDER = "wrapper", "split", "class", "subfolder"
# Keras reads no image that is not in a class folder, so people make one up.
_NO_CLASS = re.compile("(?i)unknown|unlabell?ed|all|dummy|none")
_SOUNDS_LIKE_A_KIND = re.compile("(?i)image|mask|segment|annot|label")
_OUTSIDE = (
    "outside_splits",
    "it lies beside the split folders; move it into one, or out of the input",
)


class _Tree:
    """The folders that hold photos, as paths from the root that end in a slash."""

    def __init__(self, probe: InputProbe) -> None:
        self.children: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.own: Counter[str] = Counter()
        for group in probe.images:
            for file in group.files if paths.is_inside(group.folder, probe.root) else ():
                path, weight = "", -(-group.count // len(group.files))
                for name in file.uri[paths.id_start(file.uri, probe.root) :].split("/")[:-1]:
                    self.children[path][name] += weight
                    path += f"{name}/"
                self.own[path] += weight

    def only_child(self, folder: str) -> str | None:
        """A stray picture beside it, such as a preview, does not count."""
        children = self.children[folder]
        is_alone = len(children) == 1 and self.own[folder] < children.total()
        return next(iter(children)) if is_alone else None

    def holds_folders(self, folder: str) -> bool:
        return self.own[folder] < self.children[folder].total()

    def splits_in(self, folder: str) -> dict[str, str]:
        """One `train` among `bus` and `car` is a class, unless it has class folders of its own."""
        names = self.children[folder]
        splits = roles.splits_among(names)
        if len(splits) < len(names) and len(set(splits.values())) < 2:
            is_minority = len(names) > 3 * len(splits)
            if is_minority or not self.children[f"{folder}{min(splits)}/"]:
                return {}
        return roles.splits_among(names, are_splits=True)


@dataclass
class FolderRule:
    root: str
    has_classes: bool
    pattern: str | None
    images: int
    # By their paths from the root.
    wrappers: set[str] = field(default_factory=set)
    splits: dict[str, str] = field(default_factory=dict)
    # By their names.
    splits_in_classes: dict[str, str] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    needs_no_list: Unlisted = field(default_factory=Unlisted)
    _last: tuple[str | None, AnnotationRow | None] = (None, None)

    def row(self, uri: str) -> AnnotationRow | None:
        (folder, _, name), last = uri.rpartition("/"), self._last
        if folder != last[0]:
            last = self._last = folder, self._row_of_folder(folder)
        if (row := last[1]) and self.pattern and self.has_classes:
            found = re.search(self.pattern, stem(listing.image_id(name)))
            label = found and found[min(1, found.re.groups)]
            return row._replace(labels=(label,) if label else ())
        return row

    def _row_of_folder(self, folder: str) -> AnnotationRow | None:
        if not (start := paths.id_start(folder, self.root)):
            return None
        steps = {role: value for _, role, value in self.steps(folder[start:])}
        row = AnnotationRow(folder, split=steps.get(SPLIT, ""), id_start=start)
        if self.splits and not row.split:
            return row._replace(problem=_OUTSIDE)
        labels = (listing.image_id(steps[CLASS]),) if self.has_classes and CLASS in steps else ()
        return row._replace(labels=labels, optional=not self.needs_no_list(folder))

    def steps(self, folder: str) -> Iterator[tuple[str, str, str]]:
        """The name, the role and the meaning of each folder on a path from the root."""
        path, seen = "", set()
        for name in filter(None, folder.split("/")):
            path += f"{name}/"
            if path in self.wrappers:
                role, value = WRAPPER, name
            elif path in self.splits:
                role, value = SPLIT, self.splits[path]
            elif CLASS not in seen:
                role, value = CLASS, self.classes.get(name, name)
            elif name in self.splits_in_classes and SPLIT not in seen:
                role, value = SPLIT, self.splits_in_classes[name]
            else:
                role, value = SUBFOLDER, name
            seen.add(role)
            yield name, role, value

    @property
    def has_class_folders(self) -> bool:
        return len(self.classes) > 1 and not all(roles.read_name(n).kind for n in self.classes)

    def has_classes_beside(self, path: str) -> bool:
        """Folders inside one such as `images` may as well be the parts of an annotated set."""
        top = max((each for each in self.wrappers if not self._is_in_a_split(each)), default="")
        is_beside = paths.is_inside(path, storage.join(self.root, top))
        inner = (each for each in self.wrappers if self._is_in_a_split(each))
        is_plain = all(roles.read_name(posixpath.basename(each[:-1])).split for each in inner)
        classes = [
            n
            for n in self.classes
            if not (_SOUNDS_LIKE_A_KIND.search(n) or any(roles.read_name(n)[:2]))
        ]
        return is_beside and is_plain and len(classes) > 1

    def _is_in_a_split(self, folder: str) -> bool:
        return folder.startswith(tuple(self.splits))


def find_rule(probe: InputProbe) -> FolderRule:
    options, tree = probe.options, _Tree(probe)
    has_classes = options.input_format != "flat" or bool(options.label_pattern)
    rule = FolderRule(
        probe.root,
        has_classes and "labels" in options.include,
        options.label_pattern,
        tree.own.total(),
    )
    top = ""
    while (name := tree.only_child(top)) and _is_wrapper(tree, f"{top}{name}/", name):
        rule.wrappers.add(top := f"{top}{name}/")
    rule.splits = {f"{top}{name}/": split for name, split in tree.splits_in(top).items()}
    classes = {
        n for each in rule.splits if len(tree.children[each]) > 1 for n in tree.children[each]
    }
    holders = [] if rule.splits else [top]
    for folder, split in rule.splits.items():
        while (name := tree.only_child(folder)) and name not in classes:
            if not _only_wraps(tree, f"{folder}{name}/", name, split):
                break
            rule.wrappers.add(folder := f"{folder}{name}/")
        holders.append(folder)
    rule.classes = _spellings({name for folder in holders for name in tree.children[folder]})
    if not rule.splits:
        inner = {n for name in tree.children[top] for n in tree.children[f"{top}{name}/"]}
        splits = roles.splits_among(inner)
        if len(set(splits.values())) > 1 and 2 * len(splits) > len(inner):
            rule.splits_in_classes = splits
    return rule


def _is_wrapper(tree: _Tree, folder: str, name: str) -> bool:
    if roles.splits_among([name]):
        return len(set(roles.splits_among(tree.children[folder]).values())) > 1
    return roles.read_name(name).kind == roles.IMAGES or tree.holds_folders(folder)


def _only_wraps(tree: _Tree, folder: str, name: str, split: str) -> bool:
    """For the only folder in a split."""
    read = roles.read_name(name)
    if read.kind == roles.IMAGES or read.split == split or _NO_CLASS.fullmatch(name):
        return True
    inner = tree.only_child(folder)
    is_fork = len(tree.children[folder]) > 1 and tree.holds_folders(folder)
    return is_fork or bool(inner and tree.holds_folders(f"{folder}{inner}/"))


def _spellings(names: set[str]) -> dict[str, str]:
    """Folders whose names look alike are one class. Any other keeps its name as it is."""
    usual = {name: unicodedata.normalize("NFC", name).replace("\xa0", " ") for name in names}
    counts = Counter(usual.values())
    return {name: usual[name] if counts[usual[name]] > 1 else name for name in sorted(names)}


def without_masks(probe: InputProbe) -> tuple[InputProbe, masks.MaskFinder | None]:
    """The input less its masks. With --input_format folders, every folder is meant."""
    options = probe.options
    if options.class_masks:
        finder = masks.find_masks(probe, options.class_masks, [])
    elif options.input_format in ("folders", "flat"):
        return probe, None
    else:
        finder = masks.seeming_masks(probe)
    return probe.without(finder.is_mask), finder


def plan(probe: InputProbe, takes_classes: bool = True) -> ReadPlan:
    options, (photos, finder) = probe.options, without_masks(probe)
    rule = find_rule(photos)
    rule.has_classes &= takes_classes
    made = ReadPlan(masks=finder, row_of_image=rule.row, is_plain=not options.class_masks)
    has_splits = rule.splits or rule.splits_in_classes or options.splits
    if options.input_format == "auto" and not has_splits:
        lists = _readable_lists(photos)
        if len({each.split for each in lists}) == len(lists) > 1:
            split_lists.add_lists(made, probe, lists)
            rule.needs_no_list = Unlisted.beside(lists)
    is_flat = not (rule.has_classes and (probe.folders(probe.root) or rule.pattern))
    made.metadata.input_formats.add("flat" if is_flat else "folders")
    made.metadata.readings += _readings(photos, rule)
    return made


def _readable_lists(probe: InputProbe) -> list[split_lists.SplitList]:
    try:
        return split_lists.find_lists(probe.inside_only())
    except StopError:
        raise
    except DataError:
        # `unread` then tells of the lists.
        return []


def _readings(probe: InputProbe, rule: FolderRule) -> list[str]:
    """Of the first image of each split."""
    readings: dict[str | None, str] = {}
    for uri in sorted(group.files[0].uri for group in probe.images):
        if (row := rule.row(uri)) and not row.problem and row.split not in readings:
            path = uri[row.id_start :]
            told = [
                f"{name} is the {role} {value}" if name != value else f"{name} is a {role}"
                for name, role, value in rule.steps(posixpath.dirname(path))
                if role != SUBFOLDER and (role != CLASS or (rule.has_classes and not rule.pattern))
            ]
            told += [f"its name gives the class {label}" for label in row.labels if rule.pattern]
            readings[row.split] = f"{path}: {', '.join(told) or 'no split and no class'}"
    return list(readings.values())
