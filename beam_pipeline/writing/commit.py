"""Publishing: begin, claim, clear, publish, clean up. Each step may be repeated, even late.

A commit record, created only if absent, decides which run owns the folder and names every file
that may be published or deleted. docs/reliability.md states what that promises.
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


class UnfinishedCommit(StorageError):
    """A run has claimed the folder, but one of its files could not be put in place."""


def begin(
    output: str, fingerprint: str, difference: Difference, overwrite: bool, is_base: bool = False
) -> Transaction:
    """Decides, before any work, whether there is anything to do and whether it is allowed."""
    last = commits.last(output)
    transaction = Transaction(output, last.number + 1 if last else 1, uuid.uuid4().hex, fingerprint)
    with transaction.watching_for_conflict():
        try:
            resumed = last is not None and _roll_forward(output, last)
        except UnfinishedCommit:
            # The same data set would only fail in the same way. Another one may take its place.
            if not (overwrite and last and last.fingerprint != fingerprint):
                raise
            _log.info("An earlier run could not finish publishing. This one replaces its data set.")
            resumed = False
        if check(output, last, difference, overwrite, is_base=is_base) == "up_to_date":
            return dataclasses.replace(transaction, state="completed" if resumed else "up_to_date")
        return transaction.resuming()


def settle(output: str) -> None:
    """Finishes what a killed run had claimed, so that the folder can be read."""
    if last := commits.last(output):
        _roll_forward(output, last)


def try_to_finish(output: str) -> bool:
    """Returns whether it published what a killed run had claimed. `begin` reports any failure."""
    last = commits.last(output)
    with contextlib.suppress(UnfinishedCommit, OutputError):
        return bool(last and is_unfinished(output, last) and _roll_forward(output, last))
    return False


def publish(transaction: Transaction, files: list[StagedFile]) -> None:
    """Claims the folder for these files, `stats.json` among them, and puts them in place."""
    commit = _claim(transaction, files)
    try:
        _finish(transaction.output, commit)
    except (NotFoundError, OutputError, UnfinishedCommit):
        # Once a later run has replaced this data set, a late copy of this task has nothing to do.
        if commits.last_number(transaction.output) == commit.number:
            raise


def _claim(transaction: Transaction, files: list[StagedFile]) -> Commit:
    output, path = transaction.output, commits.path_of(transaction.output, transaction.number)
    if not storage.stat(path):
        with transaction.watching_for_conflict():
            last = commits.read(output, transaction.number - 1) if transaction.number > 1 else None
            _rehearse(transaction, files)
            present = _files_before_the_claim(output, last, files)
            old = present.keys() & (last.names if last else ())
            old -= {file.name for file in files if file.stays}
            old -= _written_alike(output, files, present)
            old |= {layout.REPORT} if _has_report(output, present) else set()
            commit = Commit(
                number=transaction.number,
                run=transaction.id,
                fingerprint=transaction.fingerprint,
                files=files,
                replaces={name: present[name].version for name in sorted(old)},
            )
            record = transaction.stage(transaction.id, commit.model_dump_json().encode())
            with transaction.holding([*files, record]), contextlib.suppress(AlreadyExistsError):
                storage.promote(storage.join(output, record.path), path)
    winner = commits.read(output, transaction.number)
    if winner.run != transaction.id:
        raise CommitConflict.at(output)
    return winner


def _rehearse(transaction: Transaction, files: list[StagedFile]) -> None:
    """Copies the largest file within a bucket and deletes the copy, as publishing will have to.

    A store that refuses either then fails the run while the previous data set is still whole.
    """
    output = transaction.output
    if not storage.is_remote(output):
        return
    largest = max((file for file in files if not file.stays), key=lambda file: file.size)
    copy = storage.join(transaction.folder, f"rehearsal-{uuid.uuid4().hex}")
    try:
        # A retry may meet its own first try. `Transaction.holding` reports a lost file.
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


def _files_before_the_claim(
    output: str, last: Commit | None, files: list[StagedFile]
) -> dict[str, Entry]:
    """Returns the files in the folder, once the last commit can add no more to them."""
    names = [file.name for file in files]
    present = files_present(output)
    refuse_foreign_files(output, present, last, names)
    if last and is_unfinished(output, last):
        _delete_work(output, last.number)
        present = files_present(output)
    return present


def is_unfinished(output: str, commit: Commit) -> bool:
    """Returns whether a commit still has staged files."""
    staged = storage.walk(storage.join(output, work_folder(commit.number), "staged"))
    return any(True for _ in staged)


def _written_alike(output: str, files: list[StagedFile], present: dict[str, Entry]) -> set[str]:
    """They stay where their successors would have their versions, and so be deleted in turn."""
    if not storage.backend(output).versions_follow_bytes:
        return set()
    alike = [f for f in files if f.name in present and present[f.name].size == f.size]
    verdicts = storage.parallel_map(lambda file: is_published(output, file), alike)
    return {file.name for file, is_same in zip(alike, verdicts, strict=True) if is_same}


def _has_report(output: str, present: dict[str, Entry]) -> bool:
    """It shows the data set that is being replaced. A user's own page of that name stays."""
    path = storage.join(output, layout.REPORT)
    return layout.REPORT in present and layout.REPORT_MARK.encode() in storage.read(path, 0, 2**14)


def _roll_forward(output: str, commit: Commit) -> bool:
    """Finishes a commit that a killed run left. True if there was anything left to do."""
    if not is_unfinished(output, commit):
        _clear(output, commit)
        _clean_up(output, commit.number)
        return False
    try:
        return _finish(output, commit)
    except NotFoundError:  # Someone removed its files, so the data set must be made again.
        _clean_up(output, commit.number)
        return False


def _finish(output: str, commit: Commit) -> bool:
    if commits.last_number(output) > commit.number:
        return False
    present = _clear(output, commit)

    def place(file: StagedFile) -> None:
        if not (file.stays and file.name in present):
            _place(output, file, taken=file.name in present)

    try:
        list(storage.parallel_map(place, (f for f in commit.files if f.name != layout.STATS)))
        place(next(file for file in commit.files if file.name == layout.STATS))
    except NotFoundError:
        raise
    except StorageError as error:
        raise _unfinished(output, commit, error) from error
    _clean_up(output, commit.number)
    return layout.STATS not in present


def _unfinished(output: str, commit: Commit, cause: StorageError) -> UnfinishedCommit:
    work = storage.join(output, work_folder(commit.number))
    return UnfinishedCommit(
        f"{cause.message}\n"
        f"The data set in {output} is not yet published. Its files are safe in {work}, and the "
        "same command publishes them once the cause is gone.\n"
        "To give that data set up, convert with other options and --overwrite, or delete that "
        "work folder."
    )


def _clear(output: str, commit: Commit) -> dict[str, Entry]:
    """Removes the previous data set, and returns the files that are left."""
    # First, so that a late task of an earlier run has nothing to publish.
    if commit.number > 1:
        _delete_work(output, commit.number - 1)
    present = files_present(output)
    old = {n: v for n, v in commit.replaces.items() if n in present and present[n].is_at(v)}

    def delete(name: str) -> None:
        storage.delete(storage.join(output, name), old[name])

    if layout.STATS in old:
        delete(layout.STATS)
    list(storage.parallel_map(delete, old.keys() - {layout.STATS}))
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
    if not is_published(output, file):
        raise OutputError(
            f"{target} is in the way: it is not the file that this run made.\n"
            "Move it elsewhere, then run the same command again."
        )


def delete_unpacked(folder: str) -> None:
    """The work files of containers belong to no commit, and every run makes them anew."""
    with _warning_of_leftovers():
        if local := scratch.stand_in(folder):
            _delete_folder(local)
        if _delete_folder(folder):
            storage.prune(posixpath.dirname(folder))


@contextlib.contextmanager
def refusal_leaves_no_work(unpacked: str) -> Iterator[None]:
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
    try:
        yield
    except StorageError as error:
        _log.warning("The data set is complete, but some work files remain. %s", error.message)


def _delete_folder(folder: str) -> bool:
    """Whether it held any file."""
    paths = [storage.join(folder, entry.name) for entry in storage.walk(folder)]
    list(storage.parallel_map(storage.delete, paths))
    storage.prune(folder)
    return bool(paths)


def _delete_work(output: str, up_to: int) -> None:
    """Work for later commits stays: those runs can still claim."""
    work = storage.join(output, layout.WORK)
    _delete_numbered(work, up_to)
    if local := scratch.stand_in(work):
        _delete_numbered(local, up_to)


def _delete_numbered(work: str, up_to: int) -> None:
    folders = storage.children(work).folders
    finished = [name for name in folders if name.isdecimal() and int(name) <= up_to]
    for name in finished:
        _delete_folder(storage.join(work, name))
    if finished == folders:
        storage.prune(work)
