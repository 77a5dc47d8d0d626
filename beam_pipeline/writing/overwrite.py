"""Decides whether a run may write to its output folder.

`convert`, `features`, `plan` and the Dataflow preflight all use this check.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Literal

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.commits import Commit, StagedFile
from beam_pipeline.dataset.published import files_present, read_stats
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, OutputError
from beam_pipeline.storage.base import Entry

# Takes a folder's last commit, and its stats if they are readable. Returns None if the folder holds
# the wanted data set, and otherwise says how it differs, as in "made from other images".
Difference = Callable[[Commit, Stats | None], str | None]


def check(
    output: str,
    last: Commit | None,
    difference: Difference,
    overwrite: bool,
    needed: Iterable[str] = (),
    is_base: bool = False,
) -> Literal["to_do", "to_replace", "up_to_date"]:
    """Returns what a run has to do in the folder, without changing anything.

    Args:
        output: The folder.
        last: The folder's last commit, if it has one.
        difference: Compares the folder's data set with the wanted one.
        overwrite: Whether --overwrite is set. The checksums of all files are then verified too.
        needed: The names of files that the run will write, besides stats.json.
        is_base: Whether the folder is the base of an update, which may always be replaced.

    Returns:
        "to_do" if the folder has no data set, or only some files of the wanted one.
        "to_replace" if it has another data set, or a changed one, and the run may replace it.
        "up_to_date" if it has the whole wanted data set.

    Raises:
        OutputError: If the run may not write to the folder.
    """
    if storage.stat(output):
        raise OutputError(f"{output} is a file.\nGive --output a folder.")
    present = files_left(output, last)
    refuse_foreign_files(output, present, last, [layout.STATS, *needed])
    if not last:
        return "to_do"
    remaining = [file for file in last.files if file.name in present]
    if not remaining:
        return "to_do"

    altered = [file.name for file in remaining if present[file.name].size != file.size]
    stats = readable_stats(output) if layout.STATS in present else None
    how_it_differs = difference(last, stats)
    if how_it_differs:
        refusal = f"{output} holds a data set {how_it_differs}.\n"
        refusal += "Pass --overwrite to replace it, or choose another --output."
    elif altered:
        refusal = f"{storage.join(output, altered[0])} was changed after it was written.\n"
        refusal += "Pass --overwrite to write the data set again."
    elif len(remaining) < len(last.files):
        return "to_do"
    elif not overwrite:
        return "up_to_date"
    else:
        are_intact = storage.parallel_map(lambda file: is_published(output, file), remaining)
        return "up_to_date" if all(are_intact) else "to_replace"
    if not overwrite and not is_base:
        raise OutputError(refusal)
    return "to_replace"


def readable_stats(output: str) -> Stats | None:
    """Returns the folder's stats.json, or None if that is missing or damaged."""
    with contextlib.suppress(DataError):
        return read_stats(output)
    return None


def is_published(output: str, file: StagedFile) -> bool:
    """Returns whether the file under the staged file's final name has the same checksum."""
    return storage.checksum(storage.join(output, file.name)) == file.crc32c


def files_left(output: str, last: Commit | None) -> dict[str, Entry]:
    """Returns the folder's files, except those that an unfinished commit has yet to delete."""
    old_versions = last.replaces if last else {}
    left = {}
    for name, entry in files_present(output).items():
        is_to_be_deleted = name in old_versions and entry.is_at(old_versions[name])
        if not is_to_be_deleted:
            left[name] = entry
    return left


def refuse_foreign_files(
    output: str, present: Iterable[str], last: Commit | None, needed: Iterable[str]
) -> None:
    """Raises OutputError if a file that the last commit does not name is in the way.

    A file is in the way if it has one of the `needed` names, or if a reader that globs for the
    run's shards would take it for one.
    """
    needed = set(needed)
    foreign = set(present) - set(last.names if last else ())
    # A file is also in the way if a folder of its name is needed.
    needed |= {name.partition("/")[0] for name in needed}
    # TFRecord files always look like shards. Files of another container do so only if the run
    # writes shards of that container.
    containers = {layout.TFRECORD}
    for container in layout.SUFFIXES:
        for name in needed:
            if layout.is_shard(name, container) != layout.is_shard(name):
                containers.add(container)

    in_the_way = []
    for name in sorted(foreign):
        if name in needed or any(layout.is_shard(name, container) for container in containers):
            in_the_way.append(name)
    if not in_the_way:
        return
    others = f" and {len(in_the_way) - 1} more" if len(in_the_way) > 1 else ""
    raise OutputError(
        f"{output} holds {in_the_way[0]}{others}, which Shardwright did not write there and "
        "will not replace or mix with its own files.\n"
        "Move what is in the way, or choose another --output."
    )
