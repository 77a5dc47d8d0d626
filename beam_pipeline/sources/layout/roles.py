"""What the names of folders and files say: a split, a kind of file, or something of their own."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from beam_pipeline.sample.split_names import TEST, VALIDATION, split_named
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import folded

MASKS, ANNOTATIONS, IMAGES = "masks", "annotations", "images"
# Of several in one name, the first counts: `image_masks` holds masks.
_WORDS = {
    MASKS: "masks?|segmentations?|ground|truths?|gt|trimaps?",
    ANNOTATIONS: "annot(?:ations?|s)?|annos?|anns?|labels?|imagesets?|xmls?|txts?",
    IMAGES: "images?|imgs?|photos|pictures|jpe?g|png|data|obj",
    "split": "training|train|validation|validate|valid|val|evaluation|eval|dev|testing|test",
    "filler": "sets?|all|raw|class|object|fine|coarse|lists?|splits?|files|meta",
}
_WORD = re.compile("|".join(f"(?P<{role}>{words})" for role, words in _WORDS.items()))
_ONLY_WORDS = re.compile(f"(?:{'|'.join(_WORDS.values())}){{1,4}}")


class Name(NamedTuple):
    split: str | None
    # Set only if the name has no word of its own: `train_images` has a kind, `cat_images` none.
    kind: str | None
    # What is left without those.
    own: str

    @property
    def is_plain(self) -> bool:
        """Whether it has no word of its own, but perhaps a number, as in `val2017`."""
        return not self.own or self.own.isdecimal()


@functools.lru_cache(maxsize=2**14)
def read_name(name: str) -> Name:
    own, words = "", dict[str, set[str]]()
    for token in re.findall(r"[^\W\d_]+|\d+", folded(name).replace("test-dev", "test")):
        if not _ONLY_WORDS.fullmatch(token):
            own += token
            continue
        for word in _WORD.finditer(token):
            words.setdefault(str(word.lastgroup), set()).add(word[0])
    splits = set(map(split_named, words.get("split", ())))
    kind = next((each for each in (MASKS, ANNOTATIONS, IMAGES) if each in words), None)
    read = Name(splits.pop() if len(splits) == 1 else None, kind, own if words else folded(name))
    return read if words and read.is_plain else read._replace(kind=None)


def splits_among(siblings: Collection[str], are_splits: bool = False) -> dict[str, str]:
    """`seg_train` is a split because `seg_test` lies beside it. `freight_train` is none.

    Where the siblings are known to be splits, any name will do for one that is lacking.
    """
    named = {name: read for name in siblings if (read := read_name(name)).split}
    splits = {
        name: str(read.split)
        for name, read in named.items()
        if (read.is_plain and (read.kind or split_named(name)))
        or any(other.own == read.own and other.split != read.split for other in named.values())
    }
    lacking = {n: str(read.split) for n, read in named.items() if read.split not in splits.values()}
    splits |= lacking if are_splits else {}
    evaluated = [name for name in splits if "eval" in name.lower()]
    if any(splits[name] == VALIDATION for name in splits.keys() - evaluated):
        splits |= dict.fromkeys(evaluated, TEST)
    return splits


class Place(NamedTuple):
    """A folder's path, by the roles of its steps."""

    split: str | None
    kinds: tuple[str, ...]
    # Its steps, less the wrappers and the words for splits and kinds.
    names: tuple[str, ...]
    # Whether its first step has no word of its own, as in `labels/day1` and not in `runs/labels`.
    starts_plainly: bool

    @property
    def is_near(self) -> bool:
        """Whether data sets keep their own files in such a place, unlike in `backup`."""
        return all(map(str.isdecimal, self.names))


class Roles(NamedTuple):
    # Paths count from the first of these that holds them.
    roots: tuple[str, ...]
    # The folder that holds all images. The folders down to it only wrap them.
    top: str = ""
    # Names that are splits by their siblings.
    splits: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, roots: Iterable[str], top: str, siblings: Iterable[Collection[str]]) -> "Roles":
        splits: set[tuple[str, str]] = set()
        for names in siblings:
            read = [each for each in map(read_name, names) if each.split or not each.is_plain]
            are_splits = len(read) > 1 and all(each.split for each in read)
            splits |= splits_among(names, are_splits).items()
        return cls(tuple(roots), top, tuple(sorted(splits)))

    def place(self, folder: str) -> Place:
        return _place(self, folder)

    def relative(self, path: str) -> str:
        return path[paths.id_start(path, *self.roots) :]


@functools.lru_cache(maxsize=2**14)
def _place(roles: Roles, folder: str) -> Place:
    start, known = paths.id_start(folder, *roles.roots), dict(roles.splits)
    path, splits, kinds, names, plain = folder[:start], [], [], [], []
    for step in filter(None, folder[start:].split("/") if start else ()):
        path, read = f"{path}{step}/", read_name(step)
        is_wrapper = paths.is_inside(roles.top, path)
        if split := known.get(step) or split_named(step):
            # A wrapper that is called `test` gives way to the splits in it.
            splits.append((is_wrapper, split))
        kinds += [read.kind] if read.kind and not is_wrapper else []
        if read.own and not is_wrapper:
            names.append(read.own)
        plain += [read.is_plain or bool(split)] * (not is_wrapper)
    split = min(splits, key=lambda pair: pair[0])[1] if splits else None
    return Place(split, tuple(kinds), tuple(names), all(plain[:1]))


class Distance(NamedTuple):
    """From annotations to a folder of images. The least is the likeliest."""

    splits_differ: bool
    holds_no_images: bool
    # How much the two paths have in common, as a negative number.
    shared: int
    # How much the images' path says that the annotations' does not.
    extra: int
    is_test: bool
    is_unlike: bool


def distance(annotations: Place, images: Place) -> Distance:
    is_same_split = bool(images.split) and images.split == annotations.split
    has_extra_split = bool(images.split) and not is_same_split
    shared = len(set(annotations.names) & set(images.names))
    return Distance(
        has_extra_split and bool(annotations.split),
        MASKS in images.kinds or (ANNOTATIONS in images.kinds and images != annotations),
        -shared - is_same_split,
        len(set(images.names)) - shared + has_extra_split,
        has_extra_split and images.split == TEST,
        images.names != annotations.names,
    )
