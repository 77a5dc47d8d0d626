"""Describes an input's folders as path patterns, and doubts that the first level is the class.

`folders` takes the first ordinary folder on a path for the class. That is wrong where the first
level holds groups, domains or sequences, or where a folder of figures lies beside the data.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from beam_pipeline.config.path_pattern import literal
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
_PROJECT_FOLDER = re.compile(
    "(?i)docs?|figs?|figures|plots|assets|static|readme.*|results?|outputs?|runs|demos?|examples"
    "|samples|screenshots|scripts|notebooks"
)
# Up to so many folders may be versions of one set, if they share at least so many file names.
_MOST_VERSIONS = 4
_FEW_STEMS = 8
_MOST_PATTERNS = 4
# A proposed reading leaves out the images whose paths have a shape with at most this share.
_STRAY_SHARE = 0.01
# A folder with over this share of the images may be the data, and the other folders illustrations.
_MOST_IMAGES = 0.8


class _Path(NamedTuple):
    """The path of a folder that holds about `weight` images."""

    # The example images in the folder.
    uris: list[str]
    weight: float
    # A part of a path pattern for each folder, or `_OPEN`.
    shape: tuple[str, ...]
    # The names of the folders whose meaning is open. The first is the detected class.
    open_names: tuple[str, ...]


def _example_paths(probe: InputProbe, rule: FolderRule) -> list[_Path]:
    """Returns the path of each folder of images, with its wrappers and splits told apart."""
    examples = []
    for group in probe.images:
        if not paths.is_inside(group.folder, probe.root):
            continue
        for uris in group.uris_by_folder().values():
            folder = uris[0][paths.id_start(uris[0], probe.root) :].rpartition("/")[0]
            shape: list[str] = []
            open_names = []
            for name, role, _ in rule.steps(folder):
                is_subfolder = role == folders.SUBFOLDER
                if role == folders.SPLIT or (is_subfolder and _is_split(name, shape)):
                    shape.append(_SPLIT)
                elif role == folders.WRAPPER or (is_subfolder and roles.read_name(name).kind):
                    shape.append(literal(name))
                else:
                    shape.append(_OPEN)
                    open_names.append(name)
            weight = len(uris) * group.count / len(group.files)
            examples.append(_Path(uris, weight, tuple(shape), tuple(open_names)))
    return examples


def _is_split(name: str, shape_so_far: list[str]) -> bool:
    return _SPLIT not in shape_so_far and split_named(name) is not None


def _patterns(examples: list[_Path], levels: tuple[str, ...]) -> list[str]:
    """Returns the patterns that give these meanings to the open levels, the longest first."""
    weights: Counter[tuple[str, ...]] = Counter()
    for example in examples:
        meanings = iter(levels)
        parts = [part or next(meanings, "*") for part in example.shape]
        # The final `**` covers whatever follows the last part that has a meaning.
        while parts and parts[-1] not in {_SPLIT, *levels} - {"*"}:
            parts.pop()
        weights[tuple(parts)] += len(example.uris)
    commonest = [parts for parts, _ in weights.most_common(_MOST_PATTERNS)]
    ordered = sorted(commonest, key=lambda parts: (-len(parts), parts))
    return ["/".join([*parts, "**"]) for parts in ordered]


def _reading(examples: list[_Path], levels: tuple[str, ...]) -> Way:
    """Returns the reading that gives these meanings to the open levels of most images' paths.

    It leaves out strays with a rare shape. It also leaves out images with fewer open levels, unless
    they lie in a split's folder, as unlabelled test images do.
    """
    weights: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for example in examples:
        weights[example.shape] += example.weight
    least_weight = _STRAY_SHARE * sum(weights.values())
    kept = []
    for example in examples:
        is_unlabelled = (
            len(example.open_names) <= levels.index(_LABEL) if _LABEL in levels else True
        )
        has_all_levels = len(example.open_names) >= len(levels)
        is_usable = has_all_levels or (is_unlabelled and _SPLIT in example.shape)
        if is_usable and weights[example.shape] > least_weight:
            kept.append(example)
    return Way("", {"path_pattern": _patterns(kept, levels)})


def detected_patterns(probe: InputProbe) -> tuple[str, ...]:
    """Returns patterns that read the sample just as its folders are read, or none if none do."""
    image_probe, _ = folders.without_masks(probe)
    rule = folders.find_rule(image_probe)
    examples = _example_paths(image_probe, rule)
    has_labels = rule.has_classes and any(example.open_names for example in examples)
    patterns = tuple(_patterns(examples, (_LABEL,) if has_labels else ()))
    stated = PatternRule(probe.root, probe.options._replace(path_pattern=patterns))
    for example in examples:
        rows = [rule.row(example.uris[0]), stated.row(example.uris[0])]
        if len({row and (row.split, row.labels, row.problem) for row in rows}) > 1:
            return ()
    return patterns


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields evidence that the folders which are taken for classes are something else."""
    options = probe.options
    is_stated = options.input_format != "auto" or options.label_pattern or options.path_pattern
    if is_stated or options.class_names or not plan.takes_all or "labels" not in options.include:
        return
    image_probe, _ = folders.without_masks(probe)
    rule = folders.find_rule(image_probe)
    examples = _example_paths(image_probe, rule)
    yield from _splits_with_classes(probe, rule)
    # A plan takes no class from the folders if its format or a table has the labels.
    first_row = plan.row_of_image and examples and plan.row_of_image(examples[-1].uris[-1])
    if first_row and examples[-1].open_names and not first_row.labels:
        return
    yield from _folder_for_each_image(probe, examples)
    yield from _deeper_levels(probe, examples)
    if not (options.keep_classes or options.drop_classes):
        yield from _project_folders(probe, examples)
        yield from _mirrored_classes(probe, examples)


def _unexplained(seen: str, readings: list[Way]) -> Unexplained:
    return Unexplained(seen, readings, STOP_NAME, "To keep the folders as they were detected")


def _deeper_levels(probe: InputProbe, examples: list[_Path]) -> Iterator[Unexplained]:
    """Yields the evidence if the first level of folders is unlikely to hold the classes.

    That is so if most images lie in one of several subfolders of their "class". It is also so if
    one "class" holds nearly all images in subfolders, as `data` does beside a README's figures.
    """
    examples_by_class = _by_class(examples)
    if not examples_by_class:
        return
    total = _weight(examples)
    largest = max(sorted(examples_by_class), key=lambda name: _weight(examples_by_class[name]))
    inside = examples_by_class[largest]

    divided = []
    for class_examples in examples_by_class.values():
        deeper = [example for example in class_examples if len(example.open_names) > 1]
        if len({example.open_names[1:] for example in deeper}) > 1:
            divided += deeper
    own_shapes = {example.shape for example in inside}
    other_shapes = {path.shape for path in examples if path.open_names[:1] != (largest,)}
    has_subfolders = all(_OPEN in shape[:-1] for shape in own_shapes)
    stands_apart = len(examples_by_class) > 1 and own_shapes.isdisjoint(other_shapes)
    is_data_folder = has_subfolders and stands_apart and _weight(inside) > _MOST_IMAGES * total
    if not is_data_folder and 2 * _weight(divided) <= total:
        return

    depths = Counter(len(example.open_names) for example in divided or inside)
    depth = depths.most_common(1)[0][0]
    readings = []
    if 2 * _weight(inside) > total:
        readings += [_reading(inside, (literal(largest), *rest)) for rest in _meanings(depth - 1)]
    if is_data_folder:
        readings.append(_reading(examples, (_LABEL,)))
    else:
        readings += [_reading(examples, levels) for levels in _meanings(depth)]
    folder = probe.roles.relative(paths.parent((divided or inside)[0].uris[0]))
    yield _unexplained(
        f"{probe.options.input} has several levels of folders, as in {folder}, and it is unclear "
        "which level is the class.",
        readings,
    )


def _project_folders(probe: InputProbe, examples: list[_Path]) -> Iterator[Unexplained]:
    """Yields the evidence if "classes" are named like a repository's folders, and are unlike data.

    They are unlike data if they are far smaller than another class, or if that one has subfolders.
    """
    examples_by_class = _by_class(examples)
    suspects = sorted(filter(_PROJECT_FOLDER.fullmatch, examples_by_class))
    others = sorted(examples_by_class.keys() - set(suspects))
    if not (suspects and others):
        return
    inside = max((examples_by_class[name] for name in others), key=_weight)
    depth = Counter(len(example.open_names) for example in inside).most_common(1)[0][0]
    if depth == 1:
        suspects = [
            name for name in suspects if 2 * _weight(examples_by_class[name]) < _weight(inside)
        ]
    if not suspects:
        return
    if len(others) == 1:
        readings = [_reading(inside, (literal(others[0]), *rest)) for rest in _meanings(depth - 1)]
    else:
        readings = [Way("To leave them out", {"drop_classes": ",".join(suspects)})]
    yield _unexplained(
        f"Folders of {probe.options.input} would become classes, though they seem to hold a "
        f"project's figures: {', '.join(suspects)}.",
        readings,
    )


def _mirrored_classes(probe: InputProbe, examples: list[_Path]) -> Iterator[Unexplained]:
    """Yields the evidence if a few "classes" hold files of the same names, as `rgb` and `depth` do.

    Names that merely count the files are no evidence, because real classes often share those.
    """
    examples_by_class = _by_class(examples)
    if not 1 < len(examples_by_class) <= _MOST_VERSIONS:
        return
    stem_sets = {frozenset(_stems(own)) for own in examples_by_class.values()}
    if len(stem_sets) > 1:
        return
    [stems] = stem_sets
    forms = {re.sub(r"[0-9]+(?=\D*$)", "", name) for name in stems}
    numbers = [int(number) for name in stems for number in re.findall("[0-9]{1,18}", name)[-1:]]
    class_size = _weight(examples) / len(examples_by_class)
    are_counted = len(forms) == 1 and numbers and max(numbers) - min(numbers) < 2 * class_size
    if len(stems) >= _FEW_STEMS and not are_counted:
        names = sorted(examples_by_class)
        readings = [_reading(examples_by_class[name], (literal(name),)) for name in names]
        yield _unexplained(
            f"The folders {', '.join(names)} of {probe.options.input} hold files of the same "
            "names, so they may be versions of the same images, and not classes.",
            [Way(f"Only {name}", way.flags) for name, way in zip(names, readings, strict=True)],
        )


def _by_class(examples: list[_Path]) -> dict[str, list[_Path]]:
    """Returns the examples that have a detected class, by that class."""
    examples_by_class = defaultdict(list)
    for example in examples:
        if example.open_names:
            examples_by_class[example.open_names[0]].append(example)
    return examples_by_class


def _stems(examples: list[_Path]) -> list[str]:
    return [stem(uri.rpartition("/")[2]) for example in examples for uri in example.uris]


def _weight(examples: list[_Path]) -> float:
    return sum(example.weight for example in examples)


def _meanings(depth: int) -> list[tuple[str, ...]]:
    """Returns what so many levels may mean: one is the class, all together are, or none is."""
    one_level = [("*",) * level + (_LABEL,) for level in reversed(range(depth))]
    return [*one_level, (_LABEL,) * depth, ()]


def _folder_for_each_image(probe: InputProbe, examples: list[_Path]) -> Iterator[Unexplained]:
    """Yields the evidence if most "classes" are named after the only image that they hold."""
    examples_by_class = _by_class(examples)
    own_folders = [
        name
        for name, own in examples_by_class.items()
        if _weight(own) < 2 and _stems(own) == [name]
    ]
    if len(own_folders) >= _FEW_FOLDERS and 2 * len(own_folders) > len(examples_by_class):
        yield _unexplained(
            f"Each image of {probe.options.input} has a folder of its own, such as "
            f"{min(own_folders)}, and those folders would become the classes.",
            [_reading(examples, ())],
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
        start = "".join(f"{literal(name)}/" for name in top.split("/")[:-1])
        order = (_SPLIT, _LABEL) if form is _SPLIT_AND_CLASS[0] else (_LABEL, _SPLIT)
        name = matches[0]["between"].join(order)
        shown = ", ".join(match[0] for match in itertools.islice(matches, 4))
        patterns = [f"{start}{name}/**", f"{start}{name.replace(_LABEL, '*')}/**"]
        yield _unexplained(
            f"Folders of {probe.options.input} seem to name both a split and a class: {shown}.",
            [Way("", {"path_pattern": pattern}) for pattern in patterns],
        )


def _may_be_a_class(name: str) -> bool:
    """Returns whether the rest of a split folder's name is more than `images` or a year."""
    return not roles.read_name(name).is_plain
