"""The names of splits, and the ways in which people spell them."""

import re

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_SPLIT_SPELLINGS = {
    TRAIN: "train|training",
    VALIDATION: "val|valid|validate|validation|dev|eval|evaluation",
    TEST: "test|testing",
}
_SPLIT_SUFFIX = r"(?:[-_ .]?(?:\d+|set|data|images?|imgs?))*"


def split_named(name: str) -> str | None:
    """The split that `Valid` or `train2017` stands for. `trainers` and `test_tube` are none."""
    for split, spellings in _SPLIT_SPELLINGS.items():
        if re.fullmatch(f"(?:{spellings})(?>{_SPLIT_SUFFIX})", name, re.IGNORECASE):
            return split
    return None


def fold_name(number: int) -> str:
    return f"fold{number}"


def is_split(name: str) -> bool:
    return name in _SPLIT_SPELLINGS or re.fullmatch(r"fold[0-9]+", name) is not None


def split_order(split: str) -> tuple[int, int, str]:
    """A sort key: train, the folds by number, validation, test."""
    return {TRAIN: 0, VALIDATION: 2, TEST: 3}.get(split, 1), len(split), split
