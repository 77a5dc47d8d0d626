"""Decides which folder each archive is unpacked to, by the rules in docs/containers.md."""

import re
from collections import Counter
from collections.abc import Collection

from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.rows import folded

_SUFFIX = re.compile(r"(?i)\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz|zst))$")
# The number at the end of `images_part3` or `train-00001-of-00008`. It has at most six digits,
# because the names of ImageNet's classes end in eight.
_PART_NUMBER = re.compile(
    r"(?i)[-_. ]*(?:(?:part|shard)[-_. ]*)?(?<!\d)(\d{1,6})(?:[-_]of[-_]\d+)?$"
)
# After one of these words, or after nothing at all, a number may be that of a class.
_BEFORE_A_CLASS_NUMBER = re.compile("(?i)|c|class|label|category")


def has_archive_name(name: str) -> bool:
    """Tells whether a name ends in the extension of a zip or of a tar, compressed or not."""
    return _SUFFIX.search(name) is not None


def stem(name: str) -> str:
    """Returns a name without its archive extension, such as `.tar.gz`."""
    return _SUFFIX.sub("", name)


def folder_names(names: list[str], may_be_parts: bool = True) -> list[str]:
    """Returns the name of the folder to unpack to, for each of the archives in one folder.

    That is an archive's stem, if the stems differ in more than their split. Otherwise it is only
    the split, or an empty string for no folder. With `may_be_parts`, numbered parts such as
    `train-001.tar` and `train-002.tar` share a folder.
    """
    stems = list(map(stem, names))
    if may_be_parts:
        series_sizes = Counter(_PART_NUMBER.sub("", name) for name in stems)
        # `01000.tar` has outgrown its padding, and continues the series of `00999.tar`.
        padded_lengths = {len(name) for name in stems if name.isdecimal() and name.startswith("00")}
        stems = [_without_part_number(name, series_sizes, padded_lengths) for name in stems]
    parsed_stems = list(map(roles.read_name, stems))
    if len({(parsed.kind, parsed.remainder) for parsed in parsed_stems}) > 1:
        return stems
    folders = []
    for name, parsed in zip(stems, parsed_stems, strict=True):
        if split_named(name):
            folders.append(name)
        else:
            folders.append(parsed.split or "")
    return folders


def _without_part_number(name: str, series_sizes: Counter[str], padded_lengths: set[int]) -> str:
    """Returns a stem without its trailing number, if that numbers a part and not a class.

    Any other stem is returned as it is. `padded_lengths` has the lengths of the folder's stems that
    are only a zero-padded number.
    """
    number = _PART_NUMBER.search(name)
    if not number:
        return name
    series = name[: number.start()]
    is_zero_padded = number[1].startswith("00")
    word_before = name[: number.start(1)].strip("-_. ")
    if _BEFORE_A_CLASS_NUMBER.fullmatch(word_before):
        # `000.tar` is a part, while `3.tar` and `class_003.tar` are classes.
        is_part = not series and (is_zero_padded or len(name) in padded_lengths)
    else:
        is_part = is_zero_padded or series_sizes[series] > 1
    return series if is_part else name


def needs_folder(folder: str, top_names: Collection[str]) -> bool:
    """Tells whether the paths of an archive's members get `folder` as a prefix.

    They do not if the archive holds a single folder whose name says as much as `folder` does.
    `top_names` are the names at the top of the archive, where those of folders end in a slash.
    """
    if not folder:
        return False
    has_single_folder = len(top_names) == 1 and min(top_names).endswith("/")
    if not has_single_folder:
        return not _holds_several_splits(folder, top_names)
    inner_folder = min(top_names).removesuffix("/")
    if folded(folder) == folded(inner_folder):
        return False
    outer = roles.read_name(folder)
    inner = roles.read_name(inner_folder)
    adds_split = outer.split not in (None, inner.split)
    adds_kind = outer.kind not in (None, inner.kind)
    adds_name = inner.is_plain and not outer.is_plain
    return adds_split or adds_kind or adds_name


def _holds_several_splits(folder: str, top_names: Collection[str]) -> bool:
    """Tells whether an archive such as `train.zip` has the folders of other splits too."""
    inner_folders = [name.removesuffix("/") for name in top_names if name.endswith("/")]
    inner_splits = set(roles.splits_among(inner_folders).values())
    return bool(split_named(folder)) and len(inner_splits) > 1
