"""Describes an input's folders as path patterns, and doubts that the first level is the class.

`folders` takes the first ordinary folder on a path for the class. That is wrong where the first
level holds groups, domains or sequences, or where a folder of figures lies beside the data.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.layout import folders, roles
from beam_pipeline.sources.layout.folders import FolderRule
from beam_pipeline.sources.layout.patterns import PatternRule
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.unexplained import Unexplained
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import stem
from beam_pipeline.stops import Way

STOP_NAME = "class_folders"
_SPLIT = "{split}"
_LABEL = "{label}"
# In a shape, this stands for a level of folders whose meaning is open.
_OPEN = ""
_SPLIT_WORD = "(?P<split>(?i:training|train|validation|valid|val|testing|test))"
# The ways in which one name holds a split and a class, as in `trainA` and `cats_test`.
_SPLIT_AND_CLASS = (
    re.compile(f"{_SPLIT_WORD}(?P<between>[-_ ]|(?=[A-Z]))(?P<label>.+)"),
    re.compile(f"(?P<label>.+)(?P<between>[-_ ]){_SPLIT_WORD}"),
)
# It takes this many folders that are named after their one image to rule out chance.
_FEW_FOLDERS = 3
_MOST_PATTERNS = 4


class _Path(NamedTuple):
    """The path of one example image, which stands for `weight` images."""

    uri: str
    weight: float
    # A part of a path pattern for each folder, or `_OPEN`.
    shape: tuple[str, ...]
    # The names of the folders whose meaning is open. The first is the detected class.
    open_names: tuple[str, ...]


def _example_paths(probe: InputProbe, rule: FolderRule) -> list[_Path]:
    """Returns the path of each example image, with its wrappers and splits told from the rest."""
    examples = []
    for group in probe.images:
        if not paths.is_inside(group.folder, probe.root):
            continue
        for file in group.files:
            folder = file.uri[paths.id_start(file.uri, probe.root) :].rpartition("/")[0]
            shape: list[str] = []
            open_names = []
            for name, role, _ in rule.steps(folder):
                is_subfolder = role == folders.SUBFOLDER
                if role == folders.SPLIT or (is_subfolder and _is_split(name, shape)):
                    shape.append(_SPLIT)
                elif role == folders.WRAPPER or (is_subfolder and roles.read_name(name).kind):
                    shape.append(_literal(name))
                else:
                    shape.append(_OPEN)
                    open_names.append(name)
            weight = group.count / len(group.files)
            examples.append(_Path(file.uri, weight, tuple(shape), tuple(open_names)))
    return examples


def _is_split(name: str, shape_so_far: list[str]) -> bool:
    return _SPLIT not in shape_so_far and split_named(name) is not None


def _literal(name: str) -> str:
    """Returns a pattern for a folder's name, in which no character has a special meaning."""
    return re.sub(r"[*{}]+", "*", name)


def _patterns(examples: list[_Path], levels: tuple[str, ...]) -> list[str]:
    """Returns the patterns that give these meanings to the open levels, the longest first.

    An image with fewer open levels is left out, unless it lies directly in a split's folder, as
    unlabelled test images do.
    """
    weights: Counter[tuple[str, ...]] = Counter()
    for example in examples:
        is_unlabelled = not example.open_names and _SPLIT in example.shape
        if len(example.open_names) < len(levels) and not is_unlabelled:
            continue
        meanings = iter(levels)
        parts = [part or next(meanings, "*") for part in example.shape]
        # The final `**` covers whatever follows the last part that has a meaning.
        while parts and parts[-1] not in (_SPLIT, _LABEL):
            parts.pop()
        weights[tuple(parts)] += 1
    commonest = [parts for parts, _ in weights.most_common(_MOST_PATTERNS)]
    ordered = sorted(commonest, key=lambda parts: (-len(parts), parts))
    return ["/".join([*parts, "**"]) for parts in ordered]


def detected_patterns(probe: InputProbe) -> tuple[str, ...]:
    """Returns patterns that read the sample just as its folders are read, or none if none do."""
    image_probe, _ = folders.without_masks(probe)
    rule = folders.find_rule(image_probe)
    examples = _example_paths(image_probe, rule)
    has_labels = rule.has_classes and any(example.open_names for example in examples)
    patterns = tuple(_patterns(examples, (_LABEL,) if has_labels else ()))
    stated = PatternRule(probe.root, probe.options._replace(path_pattern=patterns))
    for example in examples:
        rows = [rule.row(example.uri), stated.row(example.uri)]
        if len({row and (row.split, row.labels, row.problem) for row in rows}) > 1:
            return ()
    return patterns


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields evidence that the folders which are taken for classes are something else."""
    options = probe.options
    is_stated = options.input_format != "auto" or options.label_pattern or options.path_pattern
    if is_stated or not plan.takes_all or "labels" not in options.include:
        return
    image_probe, _ = folders.without_masks(probe)
    rule = folders.find_rule(image_probe)
    examples = _example_paths(image_probe, rule)
    yield from _splits_with_classes(probe, rule)
    # A plan takes no class from the folders if its format or a table has the labels.
    first_row = plan.row_of_image and examples and plan.row_of_image(examples[-1].uri)
    if first_row and examples[-1].open_names and not first_row.labels:
        return
    yield from _folder_for_each_image(probe, examples)
    yield from _deeper_levels(probe, examples)


def _way(patterns: list[str]) -> Way:
    return Way("", {"path_pattern": patterns})


def _unexplained(seen: str, readings: list[Way]) -> Unexplained:
    return Unexplained(seen, readings, STOP_NAME, "To keep the folders as they were detected")


def _deeper_levels(probe: InputProbe, examples: list[_Path]) -> Iterator[Unexplained]:
    """Yields the evidence if most images lie in one of several subfolders of their "class"."""
    subfolders: defaultdict[str, set[str]] = defaultdict(set)
    weights: Counter[str] = Counter()
    for example in examples:
        if len(example.open_names) > 1:
            subfolders[example.open_names[0]].add(example.open_names[1])
            weights[example.open_names[0]] += round(example.weight)
    divided = [name for name in sorted(subfolders) if len(subfolders[name]) > 1]
    total = sum(example.weight for example in examples)
    if 2 * sum(weights[name] for name in divided) <= total:
        return

    depths = Counter(len(path.open_names) for path in examples if len(path.open_names) > 1)
    depth = depths.most_common(1)[0][0]
    readings = []
    largest = max(divided, key=weights.__getitem__)
    if 2 * weights[largest] > total and len(divided) == 1:
        inside = [example for example in examples if example.open_names[:1] == (largest,)]
        readings.append(_way(_patterns(inside, (_literal(largest), _LABEL))))
    one_level = [("*",) * level + (_LABEL,) for level in reversed(range(depth))]
    for levels in (*one_level, (_LABEL,) * depth, ()):
        readings.append(_way(_patterns(examples, levels)))
    shown = ", ".join(f"{largest}/{name}" for name in sorted(subfolders[largest])[:2])
    yield _unexplained(
        f"{probe.options.input} has several levels of folders, such as {shown}, and any of them "
        "could be the class.",
        readings,
    )


def _folder_for_each_image(probe: InputProbe, examples: list[_Path]) -> Iterator[Unexplained]:
    """Yields the evidence if most "classes" are named after the only image that they hold."""
    stems_by_class = defaultdict(list)
    for example in examples:
        if example.open_names:
            stems_by_class[example.open_names[0]].append(stem(example.uri.rpartition("/")[2]))
    own_folders = [name for name, stems in stems_by_class.items() if stems == [name]]
    if len(own_folders) >= _FEW_FOLDERS and 2 * len(own_folders) > len(stems_by_class):
        yield _unexplained(
            f"Each image of {probe.options.input} has a folder of its own, such as "
            f"{min(own_folders)}, and those folders would become the classes.",
            [_way(_patterns(examples, ()))],
        )


def _splits_with_classes(probe: InputProbe, rule: FolderRule) -> Iterator[Unexplained]:
    """Yields the evidence if the top folders each name a split and a class, as `trainA` does."""
    inner_wrappers = [path for path in rule.wrappers if path.startswith(tuple(rule.splits))]
    top = max(rule.wrappers - set(inner_wrappers), default="")
    names = probe.folders(f"{probe.root}/{top}".rstrip("/"))
    for form in _SPLIT_AND_CLASS:
        matches = [match for match in map(form.fullmatch, names) if match]
        matches = [match for match in matches if _may_be_a_class(match["label"])]
        splits_by_label = defaultdict(set)
        for match in matches:
            splits_by_label[match["label"]].add(split_named(match["split"]))
        shared_labels = [label for label, splits in splits_by_label.items() if len(splits) > 1]
        if len(shared_labels) < 2:
            continue
        start = "".join(f"{_literal(name)}/" for name in top.split("/")[:-1])
        order = (_SPLIT, _LABEL) if form is _SPLIT_AND_CLASS[0] else (_LABEL, _SPLIT)
        name = matches[0]["between"].join(order)
        shown = ", ".join(match[0] for match in itertools.islice(matches, 4))
        yield _unexplained(
            f"Folders of {probe.options.input} seem to name both a split and a class: {shown}.",
            [_way([f"{start}{name}/**"]), _way([f"{start}{name.replace(_LABEL, '*')}/**"])],
        )


def _may_be_a_class(name: str) -> bool:
    """Returns whether the rest of a split folder's name is more than `images` or a year."""
    return not roles.read_name(name).is_plain
