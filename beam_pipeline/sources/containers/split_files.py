"""Stops where files are named for a split that a data set cannot have, such as `holdout`.

Such a file would otherwise be trained on, or be mixed into another held-out split.
"""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.sample.split_names import TRAIN, split_named
from beam_pipeline.sources.layout import roles

STOP_NAME = "split_names"
# A shard's number and the count of shards, as in `00002-of-00008`.
SHARD_NUMBER = re.compile(r"(?<!\d)(\d{1,6})-of-(\d{1,6})(?!\d)")
_HELD_OUT_WORDS = frozenset({"holdout", "heldout", "query", "gallery", "unseen", "ood"})
_HASH = re.compile(r"\b(?=[a-f]*[0-9])[0-9a-f]{4,}\b")
_FILLER = re.compile("tfrec(ords?)?|records?|array|arrayrecord|parquet|gz|csv|tsv|jsonl|part|shard")


class SplitFile(NamedTuple):
    """A file, and the split that its name stands for."""

    path: str
    split: str | None
    # Its path in the input, or the name that a Hugging Face card gives to its split.
    name: str


def _words(name: str) -> frozenset[str]:
    """Returns the words of a name, without numbers, extensions and the usual names of splits."""
    name = _HASH.sub("", name.lower().replace("_", " "))
    words = re.findall(r"[^\W\d]+", SHARD_NUMBER.sub("", name))
    return frozenset(word for word in words if not _is_usual(word))


def _is_usual(word: str) -> bool:
    # `eval` beside `val` is a split of its own.
    is_split = split_named(word) is not None and not word.startswith("eval")
    return is_split or _FILLER.fullmatch(word) is not None


def _series(file: SplitFile) -> frozenset[str]:
    """Returns the words in a file's name before its shard number, which a split's shards share."""
    return _words(SHARD_NUMBER.split(posixpath.basename(file.name))[0])


class SplitFileCheck:
    """A check for files that are named for an unknown split.

    It compares each file with a sample of the input's files. The sample must not be empty.
    """

    def __init__(self, sample: Iterable[SplitFile]) -> None:
        files = list(sample)
        self._known_series = {(file.split, _series(file)) for file in files}
        self._common_words = frozenset.intersection(*(_words(file.name) for file in files))

    def is_doubtful(self, file: SplitFile) -> bool:
        """Tells whether the file's name may stand for a split of its own."""
        words = _words(file.name) - self._common_words
        if words & _HELD_OUT_WORDS:
            return True
        if file.split is None:
            if any(split for split, _ in self._known_series):
                return True
            # Hugging Face and TFDS put the name of the split before a shard's number.
            is_shard = SHARD_NUMBER.search(posixpath.basename(file.name))
            return bool(is_shard and self._has_other_series(file))
        if file.split == TRAIN or not roles.read_name(posixpath.basename(file.name)).split:
            return False
        series = _series(file)
        # `cats_val` beside `cats_train` is a part of the validation split. `id_val` is not.
        if (TRAIN, series) in self._known_series or not series & words:
            return False
        return "id" in words or self._has_other_series(file)

    def _has_other_series(self, file: SplitFile) -> bool:
        """Tells whether the sample has a differently named series of files in the same split."""
        file_series = _series(file)
        return any(
            split == file.split and series != file_series for split, series in self._known_series
        )


def unknown_split(file: SplitFile) -> stops.StopError:
    """Returns the stop for a file that seems to be a split other than the usual three."""
    if file.split:
        outcome = f"To put it into {file.split}, with any other such files"
    else:
        outcome = "To put it into train, or to divide it if there is --splits"
    return stops.stop(
        f"{file.path} seems to be a split of its own, and a data set has only train, validation "
        "and test.",
        stops.accepting(STOP_NAME, outcome),
        advice="To keep it apart, move it out of the input and convert it alone. Or rename it "
        "after one of those three, and do the same for its split in any README.md.",
    )
