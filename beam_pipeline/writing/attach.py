"""Adds columns to a published data set, and removes them, without touching its other files.

`begin` returns an `Attachment`. Workers give it their values with `write`, and `publish` commits
them all. The commit keeps `stats.json` and every shard, so running readers go on.
"""

import contextlib
import shlex
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import columns, commits, image_keys, layout, published
from beam_pipeline.dataset.attached import KEY, FileReader
from beam_pipeline.dataset.attached_list import TEXT, AttachedColumn, AttachedList, ColumnSource
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import AlreadyExistsError, DataError, OutputError
from beam_pipeline.sample import hashing, tables
from beam_pipeline.writing import commit, value_files
from beam_pipeline.writing.transaction import CommitConflict, Transaction, work_folder
from beam_pipeline.writing.value_files import Offer


class ColumnSummary(NamedTuple):
    """One attached column after a run."""

    # A numpy type's name, or "text".
    dtype: str
    shape: tuple[int, ...]
    # The numbers of images with a value and without one.
    values: int
    missing: int


class AttachResult(NamedTuple):
    """What an `attach` did."""

    # The columns that the run's table, function or backbone fills.
    columns: dict[str, ColumnSummary]
    # The number of images for which values were written, by this run or by one that it resumed.
    written: int = 0
    removed: tuple[str, ...] = ()
    # The ids in a table that match no written image.
    unmatched: tuple[str, ...] = ()


@dataclass(frozen=True)
class Attachment:
    """One run's attempt to attach the columns of one source. Every worker may have a copy."""

    transaction: Transaction
    stats: Stats
    source: ColumnSource

    @property
    def folder(self) -> str:
        """Returns the data set's folder."""
        return self.transaction.output

    def rows(self, names: Sequence[str] = ()) -> Iterator[pa.Table]:
        """Yields the written rows in stored order, with a table for each file of the manifest.

        The columns are `id`, `image_key`, `split`, those in `names`, and `done`, which says whether
        the image has its values already.
        """
        with _explaining_conflict(self.transaction):
            known_keys = self._known_keys()
            names = ["split", *names]
            for rows in image_keys.read_rows(self.folder, self.stats, self.source, names):
                is_done = np.full(len(rows), bool(known_keys))
                for keys in known_keys:
                    is_done &= tables.find(rows[KEY], keys) >= 0
                yield rows.append_column("done", pa.array(is_done))

    def write(self, rows: pa.Table, values: Mapping[str, Any]) -> None:
        """Stores an array of values for each column, with one value for each of these rows.

        What one call has stored survives a kill. Raises DataError if a name or an array is not
        allowed.
        """
        if not len(rows):
            return
        if not isinstance(values, Mapping) or not values:
            raise DataError(
                f"{self.source.name} gave no columns.\nReturn a dict with an array for each column."
            )
        self.check_names(list(values))
        arrays = {name: self.checked(name, given, len(rows)) for name, given in values.items()}
        part = {}
        with _explaining_conflict(self.transaction):
            for name, array in arrays.items():
                part[name] = self.column_for(array)
                part[name].made_with = list(values)
                part[name].files = [value_files.stage_values(self.transaction, name, rows, array)]
            # The path is unique, so it exists only if this very upload was retried.
            with contextlib.suppress(AlreadyExistsError):
                marker = storage.join(self._parts_folder, f"{uuid.uuid4().hex}.json")
                storage.write(marker, AttachedList(columns=part).to_json())

    def checked(self, name: str, given: Any, count: int) -> np.ndarray:
        """Returns `count` values as the array that is stored, or raises DataError."""
        return _checked(given, count, f"The column {name!r} from {self.source.name}")

    def column_for(self, array: np.ndarray) -> AttachedColumn:
        """Returns a column without files that has the type of a `checked` array."""
        return AttachedColumn(
            dtype=TEXT if array.dtype == object else array.dtype.name,
            shape=list(array.shape[1:]),
            source=self.source,
            shards=self.stats.shards_digest,
        )

    def common_type(
        self, name: str, first: AttachedColumn, second: AttachedColumn
    ) -> AttachedColumn:
        """Returns `first` with a type that holds both. Raises DataError if there is none."""
        common = first.holding(second)
        if not common:
            raise DataError(
                f"The column {name!r} from {self.source.name} has values of two types: "
                f"{first.type_name} and {second.type_name}.\n"
                "Give every image a value of the same type and shape."
            )
        return common

    def check_names(self, names: Sequence[Any]) -> None:
        """Raises DataError if this source may not fill a column with one of these names."""
        for index, name in enumerate(names):
            problem = columns.name_problem(name, self.stats, [*self.stats.attached, *names[:index]])
            if problem:
                raise DataError(
                    f"{self.source.name} gives a column {name!r}, but {problem}.\n"
                    "Give the column another name."
                )
            old = self.stats.attached.get(name)
            if old and (old.source.kind == "table") != (self.source.kind == "table"):
                raise DataError(
                    f"{self.folder} has a column {name!r} from {old.source.name}, and "
                    f"{self.source.name} would replace its values.\n"
                    "Give the new column another name, or first remove the old one:\n"
                    f"  {remove_command(self.folder, name)}"
                )

    def publish(self, filled: Sequence[str] = (), afresh: Sequence[str] = ()) -> AttachResult:
        """Commits all values that were written, unless they change nothing.

        A table names the columns that it has `filled`, even if with the same values as before, and
        those that start `afresh`, without their published values. Raises OutputError if another run
        has published to the folder since this one began.
        """
        with _explaining_conflict(self.transaction):
            parts = self._parts()
            names = dict.fromkeys([*filled, *(name for part in parts for name in part)])
            if self.source.kind != "table":
                names |= dict.fromkeys(self._own_columns())
            rows = image_keys.read_rows(self.folder, self.stats, self.source)
            images = pa.concat_tables(rows)
            all_columns = dict(self.stats.attached)
            staged = []
            for name in names:
                offers = [Offer(self.folder, part[name]) for part in parts if name in part]
                old = self._own_columns().get(name)
                if old and name not in afresh:
                    offers.append(Offer(self.folder, old, is_in_use=True))
                settled = self._settle(name, offers, images)
                all_columns[name] = settled.column
                staged += settled.staged
            if all_columns != self.stats.attached:
                _commit(self.transaction, all_columns, staged)
            elif commits.last_number(self.folder) >= self.transaction.number:
                # The winner of the commit has deleted whatever this run wrote.
                raise CommitConflict.at(self.folder)
        summaries = {name: summarize(all_columns[name], self.stats) for name in names}
        written = sum(next(iter(part.values())).count for part in parts)
        return AttachResult(summaries, written=min(written, len(images)))

    def _settle(self, name: str, offers: list[Offer], images: pa.Table) -> value_files.Settled:
        """Returns a column with its new values, and with the published ones that still apply."""
        wanted = offers[0].column
        for offer in offers:
            wanted = self.common_type(name, wanted, offer.column)
        wanted = wanted.model_copy(
            update={"shards": self.stats.shards_digest, "source": self.source}
        )
        return value_files.settle(self.transaction, name, wanted, offers, images)

    def _own_columns(self) -> dict[str, AttachedColumn]:
        """Returns the published columns whose values this source does not make obsolete."""
        published_columns = self.stats.attached.items()
        return {name: old for name, old in published_columns if old.source.agrees(self.source)}

    @property
    def _parts_folder(self) -> str:
        """Returns the folder with a small file for each finished `write`."""
        source = self.source
        # Reading a table again is cheap, and it may have been edited.
        identity = self.transaction.id if source.kind == "table" else source.digest
        digest = hashing.digest(source.kind, identity, source.inputs)
        return storage.join(self.transaction.folder, layout.ATTACHED, digest)

    def _parts(self) -> list[dict[str, AttachedColumn]]:
        """Returns the columns of each finished `write` whose files are still whole."""

        def read(name: str) -> dict[str, AttachedColumn]:
            path = storage.join(self._parts_folder, name)
            return AttachedList.from_json(storage.read(path), path).columns

        names = [entry.name for entry in storage.walk(self._parts_folder)]
        staged_folder = f"{work_folder(self.transaction.number)}/staged"
        entries = storage.walk(storage.join(self.folder, staged_folder))
        sizes = {f"{staged_folder}/{entry.name}": entry.size for entry in entries}
        parts = []
        for part in storage.parallel_map(read, [name for name in names if name.endswith(".json")]):
            files = [column.files[0] for column in part.values()]
            if all(sizes.get(file.path) == file.bytes for file in files):
                parts.append(part)
        return parts

    def _known_keys(self) -> list[pa.ChunkedArray]:
        """Returns the keys that have a value, for each column that the source is known to fill."""
        if self.source.kind == "table":
            return []
        readers: dict[str, list[FileReader]] = {}
        for name, column in self._own_columns().items():
            readers.setdefault(name, []).extend(
                value_files.open_files(name, Offer(self.folder, column))
            )
            for other in column.made_with:
                readers.setdefault(other, [])
        for part in self._parts():
            for name, column in part.items():
                reader = FileReader(self.folder, name, column, column.files[0])
                readers.setdefault(name, []).append(reader)
        known = []
        for column_readers in readers.values():
            indexes = storage.parallel_map(lambda reader: reader.index([KEY]), column_readers)
            chunks = [chunk for index in indexes for chunk in index[KEY].chunks]
            known.append(pa.chunked_array(chunks, pa.string()))
        return known


def begin(folder: str, source: ColumnSource) -> Attachment:
    """Returns an attachment to the data set in a folder, after finishing any killed run's commit.

    Raises DataError if the folder holds no data set that can take columns.
    """
    return Attachment(*_open(folder), source)


def remove(folder: str, names: Sequence[str]) -> AttachResult:
    """Removes attached columns and their files. Raises DataError if one is not attached."""
    before = published.read_attached(folder)
    transaction, stats = _open(folder)
    for name in names:
        # A killed run of the same command may have claimed the removal already.
        if name not in stats.attached and name not in before:
            choice = "It has no attached columns."
            if stats.attached:
                choice = f"Its attached columns are {', '.join(stats.attached)}."
            raise DataError(f"{folder} has no attached column {name!r}.\n{choice}")
    kept = {name: column for name, column in stats.attached.items() if name not in names}
    if kept != stats.attached:
        with _explaining_conflict(transaction):
            _commit(transaction, kept, [])
    return AttachResult({}, removed=tuple(dict.fromkeys(names)))


def remove_command(folder: str, name: str) -> str:
    """Returns the command that removes a column."""
    return shlex.join(["shardwright", "attach", folder, "--remove", name])


def summarize(column: AttachedColumn, stats: Stats) -> ColumnSummary:
    """Returns a column's type, and how many of the data set's images have a value."""
    missing = stats.missing_count(column)
    return ColumnSummary(column.dtype, tuple(column.shape), values=column.count, missing=missing)


def _open(folder: str) -> tuple[Transaction, Stats]:
    """Returns a transaction for the folder's next commit, and the stats as of the last one."""
    last = commit.finish_interrupted(folder)
    stats = published.read_stats(folder)
    if not last or not stats.manifest:
        lacking = "manifest" if last else f"{layout.COMMITS} folder"
        command = shlex.join(["shardwright", "update", folder, "--output", f"{folder}-new"])
        raise DataError(
            f"{folder} has no {lacking}, so columns cannot be attached to it.\n"
            f"Make a version that has one, and attach to that:\n  {command}"
        )
    # With the same fingerprint, the conversion that made the data set still recognizes it.
    transaction = Transaction(folder, last.number + 1, uuid.uuid4().hex, last.fingerprint)
    return transaction, stats


def _commit(
    transaction: Transaction, all_columns: dict[str, AttachedColumn], staged: list[StagedFile]
) -> None:
    """Publishes these columns in place of all attached ones. `staged` has their new files."""
    last = commits.read(transaction.output, transaction.number - 1)
    files = {
        file.name: file.model_copy(update={"path": file.name})
        for file in last.files
        if not layout.is_attached(file.name)
    }
    for column in all_columns.values():
        for file in column.files:
            files[file.path] = StagedFile(
                name=file.path, path=file.path, size=file.bytes, crc32c=file.crc32c
            )
    files |= {file.name: file for file in staged}
    if all_columns:
        listing = AttachedList(columns=all_columns).to_json()
        files[layout.ATTACHED_LIST] = transaction.stage(layout.ATTACHED_LIST, listing)
    commit.publish(transaction, [files[name] for name in sorted(files)])


@contextlib.contextmanager
def _explaining_conflict(transaction: Transaction) -> Iterator[None]:
    """Raises the error for a lost race in place of any error that the race has caused."""
    try:
        with transaction.watching_for_conflict():
            yield
    except CommitConflict:
        raise OutputError(
            f"Another run published to {transaction.output} first, so this one changed nothing.\n"
            "Run the same command again."
        ) from None


def _checked(given: Any, count: int, what: str) -> np.ndarray:
    """Returns `count` values as the array that is stored. `what` starts the error's message."""
    try:
        # numpy would pad every text to the length of the longest.
        is_texts = isinstance(given, list | tuple) and any(isinstance(item, str) for item in given)
        array = np.asarray(given, object if is_texts else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{what} is not an array ({error}).\n"
            "Give a numpy array, with a value of the same shape for every image."
        ) from None
    if array.shape[:1] != (count,) or not array.size:
        raise DataError(
            f"{what} has the shape {array.shape}, for {count:,} images.\n"
            "Give one value for each image, along the first axis."
        )
    if array.dtype.name == "bfloat16" or (array.dtype == np.float16 and array.ndim == 1):
        # Parquet lacks the first type, and conditions lack the second.
        return array.astype(np.float32)
    if array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
        return array.astype(array.dtype.name, copy=False)
    if array.ndim == 1 and all(isinstance(item, str) for item in given):
        return np.array([tables.as_text(str(item)) for item in given], object)
    raise DataError(
        f"{what} holds {array.dtype} values of the shape {array.shape[1:]}.\n"
        "Give every image a number, a text, or an array of numbers. None is not allowed."
    )
