"""Merges several inputs into one data set, keeping their ids and their class orders apart."""

import dataclasses
import posixpath
from collections.abc import Iterable, Sequence

import pyarrow as pa

from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.sample import tables
from beam_pipeline.sources import listing
from beam_pipeline.sources.containers.archives import placing
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.scan_result import ScanNote, SourceMetadata

# This is larger than any position that an input gives to a class.
_CLASS_POSITIONS_PER_INPUT = 10**20


def input_names(inputs: Sequence[str]) -> list[str]:
    """Returns a short name for each input: as much of the end of its path as tells it apart.

    `a/train` and `b/train` give `a_train` and `b_train`. Extensions are dropped unless they make
    the difference. Where names would still be equal, the input's number is appended.
    """
    with_extensions = [paths.parts(listing.image_id(path)) for path in inputs]
    without_extensions = [[*parts[:-1], _stem(parts[-1])] for parts in with_extensions]
    stems_differ = len(set(map(tuple, without_extensions))) == len(inputs)
    all_parts = without_extensions if stems_differ else with_extensions

    names = []
    for index, parts in enumerate(all_parts):
        others = all_parts[:index] + all_parts[index + 1 :]
        ending = _shortest_unique_ending(parts, others) or [*parts, str(index + 1)]
        names.append("_".join(ending))
    return [
        f"{name}_{number}" if names.count(name) > 1 else name
        for number, name in enumerate(names, start=1)
    ]


def _shortest_unique_ending(parts: list[str], others: list[list[str]]) -> list[str] | None:
    for length in range(1, len(parts) + 1):
        ending = parts[-length:]
        if all(other[-length:] != ending for other in others):
            return ending
    return None


def id_prefixes(first: Sequence[str], added: Sequence[str]) -> list[str]:
    """Returns a list with the id prefix of each input, which is "" for a lone first input.

    `first` are the inputs that the data set was made from, and `added` came later with --add. An
    added input's name depends only on the inputs before it, so adding one renames no image. Raises
    UsageError if an added folder lies inside another input, or the other way round.
    """
    names = input_names(first) if len(first) > 1 else [""]
    inputs = list(first)
    for path in added:
        _refuse_nesting(path, inputs)
        inputs.append(path)
        name = input_names(inputs)[-1]
        names.append(f"{name}_{len(inputs)}" if name in names else name)
    return names


def _refuse_nesting(added: str, earlier: Sequence[str]) -> None:
    """Raises UsageError if an added folder lies inside an earlier input, or the other way round."""
    for other in earlier:
        for inner, outer in ((added, other), (other, added)):
            is_folder = _stem(posixpath.basename(inner)) == posixpath.basename(inner)
            if is_folder and paths.is_inside(inner, outer):
                raise UsageError(
                    f"{inner} lies inside {outer}, so its images would be read twice.\n"
                    f"Leave out --add, and give {outer} alone as the input."
                )


def ids_under(rows: pa.Table, names: Sequence[str]) -> list[str]:
    """Returns the ids of the rows that start with one of these input names and a slash.

    Only such ids of the first input can clash with the ids of an added input.
    """
    prefixes = tuple(f"{name}/" for name in names)
    return [image_id for image_id in tables.values(rows["id"]) if image_id.startswith(prefixes)]


def refuse_taken_ids(rows: pa.Table, taken: Iterable[str], path: str) -> None:
    """Raises DataError if a row of the added input `path` has an id that the first input took."""
    clashes = set(taken).intersection(tables.values(rows["id"]))
    if clashes:
        raise DataError(
            f"An image of {path} would get the id {min(clashes)}, which an image of the first "
            f"input has.\nIf it is another image, give {path} another name."
        )


def _stem(name: str) -> str:
    """Returns an input's name without the extension of an archive or of a known kind of file."""
    if inventory.kind_of(name) == inventory.OTHER or placing.has_archive_name(name):
        return placing.stem(name)
    return posixpath.splitext(name)[0]


def with_id_prefix(rows: pa.Table, name: str) -> pa.Table:
    """Returns the rows with their input's name and a slash before each id, if there is a name."""
    if not name:
        return rows
    ids = [f"{name}/{image_id.lstrip('/')}" for image_id in tables.values(rows["id"])]
    return tables.with_columns(rows, {"id": tables.array(ids, pa.string())})


def with_class_offset(note: ScanNote, number: int) -> ScanNote:
    """Moves the classes that input `number` declares behind the classes of all earlier inputs.

    Returns a copy of the metadata with the new positions. Diagnostics are returned unchanged.
    """
    if not isinstance(note, SourceMetadata):
        return note
    offset = number * _CLASS_POSITIONS_PER_INPUT
    positions = {name: offset + position for name, position in note.declared_classes.items()}
    return dataclasses.replace(note, declared_classes=positions)
