"""Publishing: look, claim, clear, publish, clean up. Each step may be repeated, even late.

A commit record, created only if absent, decides which run owns the folder and names every file
that may be published or deleted. docs/reliability.md states what that promises.
"""

import contextlib
import dataclasses
import logging
import posixpath
import re
import uuid
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.stats import RelativePath
from beam_pipeline.errors import AlreadyExistsError, NotFoundError, OutputError, StorageError
from beam_pipeline.storage import Entry
from beam_pipeline.writing.transaction import (
    CommitConflict,
    StagedFile,
    Transaction,
    commit_path,
    work_folder,
)

_log = logging.getLogger(__name__)


class Commit(BaseModel):
    number: int
    run: str
    fingerprint: str
    files: list[StagedFile]
    # The previous data set's files, each with the one version at which it may be deleted.
    replaces: dict[RelativePath, str]


def begin(output: str, fingerprint: str, overwrite: bool) -> Transaction:
    """Decides, before any work, whether there is anything to do and whether it is allowed."""
    if storage.stat(output):
        raise OutputError(f"{output} is a file.\nGive --output a folder.")
    number = _last_number(output)
    run = Transaction(output, number + 1, uuid.uuid4().hex, fingerprint)
    with run.watching_for_rival():
        last = _read(output, number) if number else None
        resumed = last is not None and _roll_forward(output, last)
        present = _present(output)
        _refuse_strangers(output, present, last, [layout.STATS])
        if last and _is_current(output, last, present, fingerprint, overwrite):
            return dataclasses.replace(run, state="completed" if resumed else "up_to_date")
        parts = storage.walk(storage.join(output, work_folder(run.number), "parts"))
        return dataclasses.replace(run, has_parts=any(True for _ in parts))


def _is_current(
    output: str, last: Commit, present: dict[str, Entry], fingerprint: str, overwrite: bool
) -> bool:
    remaining = [file for file in last.files if file.name in present]
    if last.fingerprint != fingerprint:
        if remaining and not overwrite:
            raise OutputError(
                f"{output} holds a data set made from other images or options.\n"
                "Pass --overwrite to replace it, or choose another --output."
            )
        return False
    altered = [file.name for file in remaining if present[file.name].size != file.size]
    if altered and not overwrite:
        raise OutputError(
            f"{storage.join(output, altered[0])} was changed after it was written.\n"
            "Pass --overwrite to write the data set again."
        )
    if altered or len(remaining) < len(last.files):
        return False
    return not overwrite or all(storage.overlapped(lambda f: _is_published(output, f), remaining))


def publish(run: Transaction, files: list[StagedFile]) -> None:
    """Claims the folder for these files, `stats.json` among them, and puts them in place."""
    commit = _claim(run, files)
    try:
        _finish(run.output, commit)
    except (NotFoundError, OutputError):
        # Once a later run has replaced this data set, a late copy of this task has nothing to do.
        if _last_number(run.output) == commit.number:
            raise


def _claim(run: Transaction, files: list[StagedFile]) -> Commit:
    output, path = run.output, commit_path(run.output, run.number)
    if not storage.stat(path):
        with run.watching_for_rival():
            last = _read(output, run.number - 1) if run.number > 1 else None
            present = _present(output)
            _refuse_strangers(output, present, last, [file.name for file in files])
            commit = Commit(
                number=run.number,
                run=run.id,
                fingerprint=run.fingerprint,
                files=files,
                replaces={name: present[name].version for name in _names(last) if name in present},
            )
            record = run.stage("commit", commit.model_dump_json().encode())
            with contextlib.suppress(AlreadyExistsError):
                storage.promote(storage.join(output, record.path), path)
    winner = _read(output, run.number)
    if winner.run != run.id:
        raise CommitConflict.at(output)
    return winner


def _roll_forward(output: str, commit: Commit) -> bool:
    """Finishes a commit that a killed run left. True if there was anything left to do."""
    staged = storage.walk(storage.join(output, work_folder(commit.number), "staged"))
    if not any(True for _ in staged):
        _clear(output, commit)
        _clean_up(output, commit.number)
        return False
    try:
        return _finish(output, commit)
    except NotFoundError:  # Someone removed its files, so the data set must be made again.
        _clean_up(output, commit.number)
        return False


def _finish(output: str, commit: Commit) -> bool:
    if _last_number(output) > commit.number:
        return False
    present = _clear(output, commit)

    def place(file: StagedFile) -> None:
        _place(output, file, taken=file.name in present)

    list(storage.overlapped(place, (file for file in commit.files if file.name != layout.STATS)))
    place(next(file for file in commit.files if file.name == layout.STATS))
    _clean_up(output, commit.number)
    return layout.STATS not in present


def _clear(output: str, commit: Commit) -> dict[str, Entry]:
    """Removes the previous data set, and returns the files that are left."""
    # First, so that a late task of an earlier run has nothing to publish.
    if commit.number > 1:
        _delete_work(output, commit.number - 1)
    present = _present(output)
    old = {n: v for n, v in commit.replaces.items() if n in present and present[n].is_at(v)}

    def delete(name: str) -> None:
        storage.delete(storage.join(output, name), old[name])

    if layout.STATS in old:
        delete(layout.STATS)
    list(storage.overlapped(delete, old.keys() - {layout.STATS}))
    for folder in {name.partition("/")[0] for name in old if "/" in name}:
        storage.prune(storage.join(output, folder))
    return {name: entry for name, entry in present.items() if name not in old}


def _place(output: str, file: StagedFile, taken: bool) -> None:
    target = storage.join(output, file.name)
    if not taken:
        # Either can mean that another copy of this task came first.
        with contextlib.suppress(AlreadyExistsError, NotFoundError):
            storage.promote(storage.join(output, file.path), target)
            return
    if not _is_published(output, file):
        raise OutputError(
            f"{target} is in the way: it is not the file that this run made.\n"
            "Move it elsewhere, then run the same command again."
        )


def _is_published(output: str, file: StagedFile) -> bool:
    return storage.checksum(storage.join(output, file.name)) == file.crc32c


def _clean_up(output: str, number: int) -> None:
    try:
        _delete_work(output, number)
    except StorageError as error:
        _log.warning("The data set is complete, but some work files remain. %s", error.message)


def _delete_work(output: str, up_to: int) -> None:
    """Work for later commits stays: those runs can still claim."""
    work = storage.join(output, layout.WORK)
    folders = storage.children(work).folders
    finished = [name for name in folders if name.isdecimal() and int(name) <= up_to]
    for folder in (storage.join(work, name) for name in finished):
        paths = [storage.join(folder, entry.name) for entry in storage.walk(folder)]
        list(storage.overlapped(storage.delete, paths))
        storage.prune(folder)
    if finished == folders:
        storage.prune(work)


def _last_number(output: str) -> int:
    records = storage.children(storage.join(output, layout.COMMITS)).files
    matches = (re.fullmatch(r"([1-9][0-9]*)\.json", entry.name) for entry in records)
    return max((int(match[1]) for match in matches if match), default=0)


def _read(output: str, number: int) -> Commit:
    path = commit_path(output, number)
    with contextlib.suppress(ValidationError):
        commit = Commit.model_validate_json(storage.read(path))
        if commit.number == number and layout.STATS in _names(commit):
            return commit
    raise OutputError(
        f"{path} is damaged, so it is unknown which files in {output} may be replaced.\n"
        "Remove the data set and its _commits folder, or choose another --output."
    )


def _names(commit: Commit | None) -> list[str]:
    return [file.name for file in commit.files] if commit else []


def _present(output: str) -> dict[str, Entry]:
    """The files in those places where some data set has files."""
    top = storage.children(output)
    present = {entry.name: entry for entry in top.files}
    for folder in top.folders:
        if layout.holds_shards(folder) or folder in (
            layout.REJECTED,
            layout.DUPLICATES,
            layout.INDEX,
        ):
            inside = storage.walk(storage.join(output, folder))
            present |= {posixpath.join(folder, entry.name): entry for entry in inside}
    return present


def _refuse_strangers(
    output: str, present: dict[str, Entry], last: Commit | None, needed: Iterable[str]
) -> None:
    needed = set(needed)
    foreign = present.keys() - set(_names(last))
    if strangers := sorted(name for name in foreign if layout.is_shard(name) or name in needed):
        others = f" and {len(strangers) - 1} more" if strangers[1:] else ""
        raise OutputError(
            f"{output} holds {strangers[0]}{others}, which Shardwright did not write there and "
            "will not replace or mix with its own files.\n"
            "Move what is in the way, or choose another --output."
        )
