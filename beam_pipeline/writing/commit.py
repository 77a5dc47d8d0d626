"""Publishes staged files so that a crash, a retry or a competing run cannot corrupt the output.

A run goes through five steps. Each may be repeated, even by a late copy of a task.

    begin      reads the last commit, and decides whether there is anything to do
    claim      creates the commit record `_commits/N.json`, only if that file does not exist
    clear      deletes the files of the previous data set
    publish    moves the staged files to their names, with stats.json last
    clean up   deletes the work folder

The commit record decides which run owns the folder, and names every file that may be published or
deleted. So any later run can finish a commit whose own run was killed after the claim.

A commit of `attach` keeps stats.json and the shards, and readers go on while it is published. So it
first adds its files, then replaces the list of attached columns in one step, and clears last.

docs/reliability.md states what this guarantees.
"""

import contextlib
import dataclasses
import logging
import posixpath
import uuid
from collections.abc import Iterator

from beam_pipeline import storage
from beam_pipeline.dataset import commits, layout
from beam_pipeline.dataset.commits import Commit, StagedFile
from beam_pipeline.dataset.published import files_present
from beam_pipeline.errors import AlreadyExistsError, NotFoundError, OutputError, StorageError
from beam_pipeline.storage import scratch
from beam_pipeline.storage.base import Entry
from beam_pipeline.writing.overwrite import Difference, check, is_published, refuse_foreign_files
from beam_pipeline.writing.transaction import CommitConflict, Transaction, work_folder

_log = logging.getLogger(__name__)

# A report that Shardwright wrote has `layout.REPORT_MARK` within this many bytes of its start.
_REPORT_HEAD_BYTES = 2**14


class UnfinishedCommit(StorageError):
    """The error for a run that has claimed the folder, but cannot put a file in place."""


def begin(
    output: str, fingerprint: str, difference: Difference, overwrite: bool, is_base: bool = False
) -> Transaction:
    """Returns a transaction on the output, whose `state` says whether there is anything to do.

    It first finishes a commit that a killed run has left. It raises OutputError if the run may not
    write to the folder. `overwrite.check` explains the last three arguments.
    """
    last = commits.last(output)
    transaction = Transaction(
        output=output,
        number=last.number + 1 if last else 1,
        id=uuid.uuid4().hex,
        fingerprint=fingerprint,
    )
    with transaction.watching_for_conflict():
        try:
            has_resumed = last is not None and _roll_forward(output, last)
        except UnfinishedCommit:
            # Writing the same data set again would fail in the same way. With --overwrite, a
            # different data set may take its place.
            may_replace = overwrite and last and last.fingerprint != fingerprint
            if not may_replace:
                raise
            _log.info("An earlier run could not finish publishing. This one replaces its data set.")
            has_resumed = False
        if check(output, last, difference, overwrite, is_base=is_base) != "up_to_date":
            return transaction.with_earlier_work()
        if has_resumed:
            return dataclasses.replace(transaction, state="completed")
        return dataclasses.replace(transaction, state="up_to_date")


def finish_interrupted(output: str) -> Commit | None:
    """Returns the folder's last commit, after finishing it if a killed run has left it."""
    last = commits.last(output)
    if last:
        _roll_forward(output, last)
    return last


def try_to_finish(output: str) -> bool:
    """Finishes a commit that a killed run has left, and returns whether that published it.

    If publishing fails, this returns False, and `begin` reports the failure later.
    """
    last = commits.last(output)
    with contextlib.suppress(UnfinishedCommit, OutputError):
        if last and is_unfinished(output, last):
            return _roll_forward(output, last)
    return False


def publish(transaction: Transaction, files: list[StagedFile]) -> None:
    """Claims the folder for these files, which include stats.json, and puts them in place.

    Raises CommitConflict if another run has claimed the folder first.
    """
    commit = _claim(transaction, files)
    try:
        _finish(transaction.output, commit)
    except (NotFoundError, OutputError, UnfinishedCommit):
        # Once a later run has replaced this data set, a late copy of this task has nothing to do.
        if commits.last_number(transaction.output) == commit.number:
            raise


def is_unfinished(output: str, commit: Commit) -> bool:
    """Returns whether a commit's work folder still has staged files."""
    staged = storage.walk(storage.join(output, work_folder(commit.number), "staged"))
    return any(True for _ in staged)


def _claim(transaction: Transaction, files: list[StagedFile]) -> Commit:
    """Creates the commit record unless it exists, and returns it if it is this run's."""
    output = transaction.output
    record_path = commits.path_of(output, transaction.number)
    if not storage.stat(record_path):
        with transaction.watching_for_conflict():
            last = None
            if transaction.number > 1:
                last = commits.read(output, transaction.number - 1)
            _try_largest_copy(transaction, files)
            replaces = _files_to_replace(output, last, files)
            attaches_to = None
            if last and any(file.name == layout.STATS and file.stays for file in files):
                attaches_to = last.attaches_to or last.number
                replaces.pop(layout.REPORT, None)
                if any(file.name == layout.ATTACHED_LIST for file in files):
                    replaces.pop(layout.ATTACHED_LIST, None)
            commit = Commit(
                number=transaction.number,
                run=transaction.id,
                fingerprint=transaction.fingerprint,
                files=files,
                replaces=replaces,
                attaches_to=attaches_to,
            )
            record = transaction.stage(transaction.id, commit.model_dump_json().encode())
            with transaction.holding([*files, record]), contextlib.suppress(AlreadyExistsError):
                storage.promote(storage.join(output, record.path), record_path)
    winner = commits.read(output, transaction.number)
    if winner.run != transaction.id:
        raise CommitConflict.at(output)
    return winner


def _try_largest_copy(transaction: Transaction, files: list[StagedFile]) -> None:
    """Copies the largest file within a bucket and deletes the copy, as publishing will have to.

    A store that refuses either request then fails the run while the previous data set is intact.
    """
    output = transaction.output
    new_files = [file for file in files if not file.stays]
    if not storage.is_remote(output) or not new_files:
        return
    largest = max(new_files, key=lambda file: file.size)
    copy = storage.join(transaction.folder, f"rehearsal-{uuid.uuid4().hex}")
    try:
        # The copy exists already if a request was retried after it had succeeded. If the staged
        # file is missing, `Transaction.holding` reports that.
        with contextlib.suppress(AlreadyExistsError, NotFoundError):
            storage.promote(storage.join(output, largest.path), copy)
    except StorageError as error:
        raise StorageError(
            f"A trial copy of {largest.name} failed, so nothing in {output} was replaced.\n"
            f"{error.message}\n"
            "If the store limits the size of a copy, choose a smaller --shard_size or more "
            "--num_shards. Finished parts are reused."
        ) from error
    storage.delete(copy)


def _files_to_replace(output: str, last: Commit | None, files: list[StagedFile]) -> dict[str, str]:
    """Returns the name and the version of each old file that the new commit will delete."""
    present = _files_before_claim(output, last, files)
    names = present.keys() & (last.names if last else ())
    names -= {file.name for file in files if file.stays}
    names -= _identical_files_to_keep(output, files, present)
    # A report describes the data set that is being replaced.
    if _has_our_report(output, present):
        names.add(layout.REPORT)
    return {name: present[name].version for name in sorted(names)}


def _files_before_claim(
    output: str, last: Commit | None, files: list[StagedFile]
) -> dict[str, Entry]:
    """Returns the files in the folder, after making sure that the last commit can add no more.

    Raises OutputError if a file that Shardwright did not write is in the way of the new files.
    """
    names = [file.name for file in files]
    present = files_present(output)
    refuse_foreign_files(output, present, last, names)
    if last and is_unfinished(output, last):
        _delete_work(output, last.number)
        present = files_present(output)
    return present


def _identical_files_to_keep(
    output: str, files: list[StagedFile], present: dict[str, Entry]
) -> set[str]:
    """Returns the old files that must not be deleted, because the new ones have the same bytes.

    This matters only in a store whose versions are a hash of the bytes. There the new file would
    have the old file's version, so a repeat of the clearing step would delete the new file.
    """
    if not storage.backend(output).versions_follow_bytes:
        return set()
    replacing = [file for file in files if file.name in present and not file.stays]
    same_size = [file for file in replacing if present[file.name].size == file.size]
    are_identical = storage.parallel_map(lambda file: is_published(output, file), same_size)
    return {
        file.name
        for file, is_identical in zip(same_size, are_identical, strict=True)
        if is_identical
    }


def _has_our_report(output: str, present: dict[str, Entry]) -> bool:
    """Returns whether the folder has Shardwright's report, and not a user's page of that name."""
    if layout.REPORT not in present:
        return False
    head = storage.read(storage.join(output, layout.REPORT), 0, _REPORT_HEAD_BYTES)
    return layout.REPORT_MARK.encode() in head


def _roll_forward(output: str, commit: Commit) -> bool:
    """Finishes a commit that a killed run may have left. Returns whether that published it."""
    if not is_unfinished(output, commit):
        _clear(output, commit)
        _clean_up(output, commit.number)
        return False
    try:
        return _finish(output, commit)
    except NotFoundError:
        # Someone has removed staged files of the commit, so the data set must be made again.
        _clean_up(output, commit.number)
        return False


def _finish(output: str, commit: Commit) -> bool:
    """Clears, publishes and cleans up after a claim.

    Returns whether stats.json was still unpublished. If a later commit exists, it does nothing and
    returns False.
    """
    if commits.last_number(output) > commit.number:
        return False
    if commit.attaches_to:
        _finish_attaching(output, commit)
        return False
    present = _clear(output, commit)

    def publish_file(file: StagedFile) -> None:
        is_name_taken = file.name in present
        if not (file.stays and is_name_taken):
            _publish_file(output, file, is_name_taken)

    try:
        others = (file for file in commit.files if file.name != layout.STATS)
        list(storage.parallel_map(publish_file, others))
        # stats.json comes last, because readers take it to mean that the data set is complete.
        publish_file(next(file for file in commit.files if file.name == layout.STATS))
    except NotFoundError:
        raise
    except StorageError as error:
        raise _unfinished_error(output, commit, error) from error
    _clean_up(output, commit.number)
    return layout.STATS not in present


def _finish_attaching(output: str, commit: Commit) -> None:
    """Publishes attached columns, in an order that keeps the data set whole at every moment."""
    # Earlier work goes first, so that a late task of an earlier run has nothing to publish.
    _delete_work(output, commit.number - 1)
    new_files = {file.name: file for file in commit.files if not file.stays}
    listing = new_files.pop(layout.ATTACHED_LIST, None)
    try:
        list(storage.parallel_map(lambda file: _publish_file(output, file), new_files.values()))
        if listing:
            _replace_file(output, listing)
    except NotFoundError:
        raise
    except StorageError as error:
        raise UnfinishedCommit(
            f"{error.message}\nThe new columns of {output} are not yet published. Their files are "
            "safe, and the same command publishes them once the cause is gone."
        ) from error
    _clear(output, commit)
    _clean_up(output, commit.number)


def _replace_file(output: str, file: StagedFile) -> None:
    """Gives a staged file its final name, which never stands for no file in between."""
    try:
        storage.replace(storage.join(output, file.path), storage.join(output, file.name))
    except NotFoundError:
        # Another copy of this task may have been first.
        if not is_published(output, file):
            raise


def _unfinished_error(output: str, commit: Commit, cause: StorageError) -> UnfinishedCommit:
    """Returns the error that says that a commit is not yet published, and how to go on."""
    work = storage.join(output, work_folder(commit.number))
    return UnfinishedCommit(
        f"{cause.message}\n"
        f"The data set in {output} is not yet published. Its files are safe in {work}, and the "
        "same command publishes them once the cause is gone.\n"
        "To give that data set up, convert with other options and --overwrite, or delete that "
        "work folder."
    )


def _clear(output: str, commit: Commit) -> dict[str, Entry]:
    """Deletes the previous data set, starting with stats.json. Returns the files that are left."""
    # Earlier work goes first, so that a late task of an earlier run has nothing to publish.
    if commit.number > 1:
        _delete_work(output, commit.number - 1)
    present = files_present(output)
    # A file at any other version was written after the claim, and must stay.
    old_versions = {
        name: version
        for name, version in commit.replaces.items()
        if name in present and present[name].is_at(version)
    }

    def delete(name: str) -> None:
        storage.delete(storage.join(output, name), old_versions[name])

    # The files that name others go first.
    listings = [name for name in (layout.STATS, layout.ATTACHED_LIST) if name in old_versions]
    for name in listings:
        delete(name)
    list(storage.parallel_map(delete, old_versions.keys() - set(listings)))
    for folder in {name.partition("/")[0] for name in old_versions if "/" in name}:
        storage.prune(storage.join(output, folder))
    return {name: entry for name, entry in present.items() if name not in old_versions}


def _publish_file(output: str, file: StagedFile, is_name_taken: bool = False) -> None:
    """Gives a staged file its final name. Raises OutputError if a different file has that name."""
    target = storage.join(output, file.name)
    if not is_name_taken:
        # Either error can mean that another copy of this task has published the file first.
        with contextlib.suppress(AlreadyExistsError, NotFoundError):
            storage.promote(storage.join(output, file.path), target)
            return
    if not is_published(output, file):
        raise OutputError(
            f"{target} is in the way: it is not the file that this run made.\n"
            "Move it elsewhere, then run the same command again."
        )


def delete_unpacked(folder: str) -> None:
    """Deletes the work files that were unpacked from input containers, and only warns on failure.

    They belong to no commit, and every run makes them again.
    """
    with _warning_of_leftovers():
        local_folder = scratch.local_folder_for(folder)
        if local_folder:
            _delete_folder(local_folder)
        had_files = _delete_folder(folder)
        if had_files:
            storage.prune(posixpath.dirname(folder))


@contextlib.contextmanager
def refusal_leaves_no_work(unpacked: str) -> Iterator[None]:
    """Deletes the unpacked work files if the `with` block raises OutputError.

    A run that may not write to a folder thus leaves nothing behind in it.
    """
    try:
        yield
    except OutputError:
        delete_unpacked(unpacked)
        raise


def _clean_up(output: str, number: int) -> None:
    with _warning_of_leftovers():
        _delete_work(output, number)


@contextlib.contextmanager
def _warning_of_leftovers() -> Iterator[None]:
    """Turns a StorageError into a warning, for a block that only deletes work files."""
    try:
        yield
    except StorageError as error:
        _log.warning("The data set is complete, but some work files remain. %s", error.message)


def _delete_folder(folder: str) -> bool:
    """Deletes a folder with its files, and returns whether it held any."""
    paths = [storage.join(folder, entry.name) for entry in storage.walk(folder)]
    list(storage.parallel_map(storage.delete, paths))
    storage.prune(folder)
    return bool(paths)


def _delete_work(output: str, up_to: int) -> None:
    """Deletes the work folders of all commits up to this number, in the output and in scratch.

    The work for later commits stays, because those runs can still claim the folder.
    """
    work = storage.join(output, layout.WORK)
    _delete_numbered_folders(work, up_to)
    local_work = scratch.local_folder_for(work)
    if local_work:
        _delete_numbered_folders(local_work, up_to)


def _delete_numbered_folders(work: str, up_to: int) -> None:
    """Deletes the work folders of all commits up to and including the number `up_to`.

    If there are no other folders, it also prunes `work` itself.
    """
    folders = storage.children(work).folders
    finished = [name for name in folders if name.isdecimal() and int(name) <= up_to]
    for name in finished:
        _delete_folder(storage.join(work, name))
    if finished == folders:
        storage.prune(work)
