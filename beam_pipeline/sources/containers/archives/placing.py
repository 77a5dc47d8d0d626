"""Which folder each of several archives is unpacked to. docs/containers.md has the rules."""

import re
from collections import Counter
from collections.abc import Collection

from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.rows import folded

_SUFFIX = re.compile(r"(?i)\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz|zst))$")
# Of a part. ImageNet's classes have eight digits.
_NUMBER = re.compile(r"(?i)[-_. ]*(?:(?:part|shard)[-_. ]*)?(?<!\d)(\d{1,6})(?:[-_]of[-_]\d+)?$")
_NUMBERS_A_CLASS = re.compile("(?i)|c|class|label|category")


def has_archive_name(name: str) -> bool:
    return _SUFFIX.search(name) is not None


def stem(name: str) -> str:
    return _SUFFIX.sub("", name)


def own_folders(names: list[str], may_be_parts: bool = True) -> list[str]:
    """For the archives of one folder. Where a name says nothing, it gets ""."""
    stems = list(map(stem, names))
    if may_be_parts:
        series = Counter(_NUMBER.sub("", each) for each in stems)
        stems = [_less_part_number(each, series) for each in stems]
    read = list(map(roles.read_name, stems))
    if len({(each.kind, each.own) for each in read}) > 1:
        return stems
    return [s if split_named(s) else each.split or "" for s, each in zip(stems, read, strict=True)]


def _less_part_number(name: str, series: Counter[str]) -> str:
    if not (number := _NUMBER.search(name)):
        return name
    rest, is_padded = name[: number.start()], number[1].startswith("00")
    is_class = _NUMBERS_A_CLASS.fullmatch(name[: number.start(1)].strip("-_. "))
    return (
        rest
        if (is_padded and not (is_class and rest)) or (series[rest] > 1 and not is_class)
        else name
    )


def is_needed(folder: str, tops: Collection[str]) -> bool:
    """Not if the archive holds one folder that says as much. `tops` end in "/" if they are such."""
    if len(tops) != 1 or not (top := min(tops)).endswith("/"):
        return bool(folder) and not _are_splits(folder, tops)
    own, inner = roles.read_name(folder), roles.read_name(top[:-1])
    says_less = (
        own.split not in (None, inner.split)
        or own.kind not in (None, inner.kind)
        or (inner.is_plain and not own.is_plain)
    )
    return bool(folder) and says_less and folded(folder) != folded(top[:-1])


def _are_splits(folder: str, tops: Collection[str]) -> bool:
    """`train.zip` may hold the validation images too."""
    inner = roles.splits_among([top[:-1] for top in tops if top.endswith("/")])
    return bool(split_named(folder)) and len(set(inner.values())) > 1
