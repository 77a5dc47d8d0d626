"""May this run write to that folder? `convert`, `features`, `plan` and preflight all ask here."""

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

# How a folder's data set is not the wanted one, as in "made from other images". None if it is.
Difference = Callable[[Commit, Stats | None], str | None]


def check(
    output: str,
    last: Commit | None,
    difference: Difference,
    overwrite: bool,
    needed: Iterable[str] = (),
    is_base: bool = False,
) -> Literal["to_do", "to_replace", "up_to_date"]:
    """Raises OutputError if it may not. It changes nothing. `needed` are names to be written.

    A folder that is the base of the run may always be replaced.
    """
    if storage.stat(output):
        raise OutputError(f"{output} is a file.\nGive --output a folder.")
    present = files_left(output, last)
    refuse_foreign_files(output, present, last, [layout.STATS, *needed])
    if not last or not (remaining := [file for file in last.files if file.name in present]):
        return "to_do"
    altered = [file.name for file in remaining if present[file.name].size != file.size]
    if cause := difference(last, readable_stats(output) if layout.STATS in present else None):
        refusal = f"{output} holds a data set {cause}.\n"
        refusal += "Pass --overwrite to replace it, or choose another --output."
    elif altered:
        refusal = f"{storage.join(output, altered[0])} was changed after it was written.\n"
        refusal += "Pass --overwrite to write the data set again."
    elif len(remaining) < len(last.files):
        return "to_do"
    else:
        checksums = storage.parallel_map(lambda file: is_published(output, file), remaining)
        return "up_to_date" if not overwrite or all(checksums) else "to_replace"
    if not overwrite and not is_base:
        raise OutputError(refusal)
    return "to_replace"


def readable_stats(output: str) -> Stats | None:
    with contextlib.suppress(DataError):
        return read_stats(output)
    return None


def is_published(output: str, file: StagedFile) -> bool:
    return storage.checksum(storage.join(output, file.name)) == file.crc32c


def files_left(output: str, last: Commit | None) -> dict[str, Entry]:
    """Those that are there, less those that an unfinished commit has yet to delete."""
    old = last.replaces if last else {}
    present = files_present(output).items()
    return {name: entry for name, entry in present if not (name in old and entry.is_at(old[name]))}


def refuse_foreign_files(
    output: str, present: Iterable[str], last: Commit | None, needed: Iterable[str]
) -> None:
    needed, foreign = set(needed), set(present) - set(last.names if last else ())
    # A file is also in the way where a folder of its name is needed.
    needed |= {name.partition("/")[0] for name in needed}
    containers = {layout.TFRECORD} | {
        c for c in layout.SUFFIXES for n in needed if layout.is_shard(n, c) != layout.is_shard(n)
    }
    if in_the_way := sorted(
        n for n in foreign if n in needed or any(layout.is_shard(n, c) for c in containers)
    ):
        others = f" and {len(in_the_way) - 1} more" if in_the_way[1:] else ""
        raise OutputError(
            f"{output} holds {in_the_way[0]}{others}, which Shardwright did not write there and "
            "will not replace or mix with its own files.\n"
            "Move what is in the way, or choose another --output."
        )
