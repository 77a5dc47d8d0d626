"""Works out what the names of folders and files stand for: a split, a kind of file, or neither."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from beam_pipeline.sample.split_names import TEST, VALIDATION, split_named
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import folded

# The kinds of file that a folder can be named for.
MASKS = "masks"
ANNOTATIONS = "annotations"
IMAGES = "images"
# If a name has words of several kinds, the first kind here wins: `image_masks` holds masks.
_KINDS = (MASKS, ANNOTATIONS, IMAGES)
# The keywords that data sets commonly use in names, by their role.
_KEYWORDS = {
    MASKS: "masks?|segmentations?|ground|truths?|gt|trimaps?",
    ANNOTATIONS: "annot(?:ations?|s)?|annos?|anns?|labels?|imagesets?|xmls?|txts?",
    IMAGES: "images?|imgs?|photos|pictures|jpe?g|png|data|obj",
    "split": "training|train|validation|validate|valid|val|evaluation|eval|dev|testing|test",
    "filler": "sets?|all|raw|class|object|fine|coarse|lists?|splits?|files|meta",
}
_KEYWORD = re.compile("|".join(f"(?P<{role}>{words})" for role, words in _KEYWORDS.items()))
# Up to four keywords with nothing between them, such as `trainimages`.
_ONLY_KEYWORDS = re.compile(f"(?:{'|'.join(_KEYWORDS.values())}){{1,4}}")


class ParsedName(NamedTuple):
    """The meaning of the name of one file or folder."""

    split: str | None
    # Set only if the name is plain: `train_images` has a kind, and `cat_images` has none.
    kind: str | None
    # What is left of the name without its keywords, such as `cat` for `cat_images`.
    remainder: str

    @property
    def is_plain(self) -> bool:
        """Tells whether the name has only keywords and perhaps a number, as `val2017` does."""
        return not self.remainder or self.remainder.isdecimal()


@functools.lru_cache(maxsize=2**14)
def read_name(name: str) -> ParsedName:
    """Returns the split and the kind of file that a name stands for, and the rest of the name.

    A name with keywords for two different splits, such as `trainval`, has no split.
    """
    remainder = ""
    keywords_by_role: dict[str, set[str]] = {}
    for token in re.findall(r"[^\W\d_]+|\d+", folded(name).replace("test-dev", "test")):
        if not _ONLY_KEYWORDS.fullmatch(token):
            remainder += token
            continue
        for keyword in _KEYWORD.finditer(token):
            keywords_by_role.setdefault(str(keyword.lastgroup), set()).add(keyword[0])
    if not keywords_by_role:
        return ParsedName(split=None, kind=None, remainder=folded(name))

    splits = set(map(split_named, keywords_by_role.get("split", ())))
    split = splits.pop() if len(splits) == 1 else None
    kind = next((kind for kind in _KINDS if kind in keywords_by_role), None)
    parsed = ParsedName(split, kind, remainder)
    if parsed.is_plain:
        return parsed
    return parsed._replace(kind=None)


def splits_among(siblings: Collection[str], are_splits: bool = False) -> dict[str, str]:
    """Maps those of the sibling folders' names that stand for a split to that split.

    `seg_train` is a split if `seg_test` lies beside it, while a lone `freight_train` is not. With
    `are_splits`, the caller knows that the siblings are splits. Any name with the keyword of a
    split that is still missing is then accepted too.
    """
    candidates = {}
    for name in siblings:
        parsed = read_name(name)
        if parsed.split:
            candidates[name] = parsed

    splits = {}
    for name, parsed in candidates.items():
        is_usual_name = parsed.is_plain and (parsed.kind or split_named(name))
        if is_usual_name or _has_counterpart(parsed, candidates.values()):
            splits[name] = str(parsed.split)

    if are_splits:
        found_splits = set(splits.values())
        for name, parsed in candidates.items():
            if parsed.split not in found_splits:
                splits[name] = str(parsed.split)

    # `eval` is the test split if another folder is the validation split.
    eval_names = [name for name in splits if "eval" in name.lower()]
    if any(splits[name] == VALIDATION for name in splits.keys() - eval_names):
        splits |= dict.fromkeys(eval_names, TEST)
    return splits


def _has_counterpart(name: ParsedName, siblings: Iterable[ParsedName]) -> bool:
    """Tells whether a sibling has the same remainder and another split."""
    return any(
        sibling.remainder == name.remainder and sibling.split != name.split for sibling in siblings
    )


class ParsedPath(NamedTuple):
    """The meaning of a folder's whole path, put together from the names on that path."""

    split: str | None
    kinds: tuple[str, ...]
    # The remainder of each name on the path. Wrapper folders are left out.
    names: tuple[str, ...]
    # Whether the first name is plain or a split, as in `labels/day1` and not in `runs/labels`.
    starts_plainly: bool

    @property
    def is_usual_location(self) -> bool:
        """Tells whether data sets keep their own files at such a path.

        That is so if the path has only keywords and numbers, unlike `backup` for example.
        """
        return all(map(str.isdecimal, self.names))


class Roles(NamedTuple):
    """What is needed to interpret the paths of one input."""

    # A path is taken relative to the first of these folders that holds it.
    roots: tuple[str, ...]
    # The folder that holds all images. It and the folders above it are wrappers with no meaning.
    top: str = ""
    # Pairs of a folder's name and its split, as `splits_among` found them.
    splits: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_siblings(
        cls, roots: Iterable[str], top: str, siblings: Iterable[Collection[str]]
    ) -> "Roles":
        """Returns the roles for an input, given the names of the subfolders of each folder."""
        splits: set[tuple[str, str]] = set()
        for names in siblings:
            # A plain name without a split, such as `annotations`, is no evidence either way.
            evidence = [name for name in map(read_name, names) if name.split or not name.is_plain]
            are_splits = len(evidence) > 1 and all(name.split for name in evidence)
            splits |= splits_among(names, are_splits).items()
        return cls(tuple(roots), top, tuple(sorted(splits)))

    def parse_path(self, folder: str) -> ParsedPath:
        """Returns the split, the kinds of file and the other names that a folder's path states."""
        return _parse_path(self, folder)

    def relative(self, path: str) -> str:
        """Returns a path relative to the first root that holds it, or whole if none does."""
        return path[paths.id_start(path, *self.roots) :]


@functools.lru_cache(maxsize=2**14)
def _parse_path(roles: Roles, folder: str) -> ParsedPath:
    """Returns the split, the kinds and the other names in a folder's path below its root.

    Wrapper folders add no kind or name. Their split counts only if no folder inside has one.
    """
    start = paths.id_start(folder, *roles.roots)
    steps = folder[start:].split("/") if start else []
    known_splits = dict(roles.splits)
    path = folder[:start]
    wrapper_split = None
    inner_split = None
    kinds = []
    names = []
    steps_are_plain = []
    for step in filter(None, steps):
        path += f"{step}/"
        parsed = read_name(step)
        split = known_splits.get(step) or split_named(step)
        if paths.is_inside(roles.top, path):
            wrapper_split = wrapper_split or split
            continue
        inner_split = inner_split or split
        if parsed.kind:
            kinds.append(parsed.kind)
        if parsed.remainder:
            names.append(parsed.remainder)
        steps_are_plain.append(parsed.is_plain or bool(split))
    return ParsedPath(
        # A wrapper that is called `test` gives way to the splits in it.
        split=inner_split or wrapper_split or None,
        kinds=tuple(kinds),
        names=tuple(names),
        starts_plainly=not steps_are_plain or steps_are_plain[0],
    )


class Distance(NamedTuple):
    """How badly a folder of images fits a folder of annotations.

    Distances compare as tuples, and the smallest is the likeliest match.
    """

    splits_differ: bool
    # Whether the folder is named for masks or annotations.
    holds_no_images: bool
    # How many names and splits the two paths have in common, as a negative number.
    shared: int
    # How many names and splits only the images' path has.
    extra: int
    # Whether the images are in a test split, and the annotations are not.
    is_test: bool
    names_differ: bool

    def ties_with(self, other: "Distance") -> bool:
        """Tells whether two distances are equal, apart from `is_test` and `names_differ`."""
        return self[:4] == other[:4]


def distance(annotations: ParsedPath, images: ParsedPath) -> Distance:
    """Returns how badly a folder of images fits a folder of annotations, judging by their paths."""
    shared = len(set(annotations.names) & set(images.names))
    extra = len(set(images.names)) - shared
    has_extra_split = bool(images.split) and images.split != annotations.split
    if has_extra_split:
        extra += 1
    elif images.split:
        shared += 1
    is_other_annotation_folder = ANNOTATIONS in images.kinds and images != annotations
    return Distance(
        splits_differ=has_extra_split and bool(annotations.split),
        holds_no_images=MASKS in images.kinds or is_other_annotation_folder,
        shared=-shared,
        extra=extra,
        is_test=has_extra_split and images.split == TEST,
        names_differ=images.names != annotations.names,
    )
