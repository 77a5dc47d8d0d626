"""Defines the names of the splits, and recognizes the other ways in which people spell them."""

import re

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
# A regular expression for the name of a fold.
FOLD_PATTERN = "fold[0-9]+"

# A regular expression for the spellings of each split.
_SPLIT_SPELLINGS = {
    TRAIN: "train|training",
    VALIDATION: "val|valid|validate|validation|dev|eval|evaluation",
    TEST: "test|testing",
}
# What may follow a spelling, as in "train2017" or "test_images".
_SPLIT_SUFFIX = r"(?:[-_ .]?(?:\d+|set|data|images?|imgs?))*"


def split_named(name: str) -> str | None:
    """Returns the split that a name such as "Valid" or "train2017" stands for, or None.

    Names such as "trainers" and "test_tube" stand for no split.
    """
    for split, spellings in _SPLIT_SPELLINGS.items():
        if re.fullmatch(f"(?:{spellings})(?>{_SPLIT_SUFFIX})", name, re.IGNORECASE):
            return split
    return None


def fold_name(number: int) -> str:
    """Returns the name of the split that holds this fold, such as "fold0"."""
    return f"fold{number}"


def is_split(name: str) -> bool:
    """Returns whether a name is exactly "train", "validation", "test" or the name of a fold."""
    return name in _SPLIT_SPELLINGS or re.fullmatch(FOLD_PATTERN, name) is not None


def split_order(split: str) -> tuple[int, int, str]:
    """Returns a sort key for the order train, the folds by number, validation, test."""
    rank = {TRAIN: 0, VALIDATION: 2, TEST: 3}.get(split, 1)
    # Comparing lengths first puts fold2 before fold10.
    return rank, len(split), split
