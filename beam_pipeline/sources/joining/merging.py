"""Several inputs as one."""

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

# More than any place that an input gives a class.
_PLACES_PER_INPUT = 10**20


def names_of(inputs: Sequence[str]) -> list[str]:
    """What each one's ids start with: as much of the end of its path as tells it apart."""
    whole = [paths.parts(listing.image_id(each)) for each in inputs]
    short = [[*steps[:-1], _stem(steps[-1])] for steps in whole]
    steps = short if len(set(map(tuple, short))) == len(short) else whole
    names = []
    for number, own in enumerate(steps):
        others = steps[:number] + steps[number + 1 :]
        ends = (own[-n:] for n in range(1, len(own) + 1) if all(o[-n:] != own[-n:] for o in others))
        names.append("_".join(next(ends, [*own, str(number + 1)])))
    return [f"{name}_{n + 1}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def id_prefixes(first: Sequence[str], added: Sequence[str]) -> list[str]:
    """Returns the name that each input's ids start with. A lone first input has none.

    An added input's name depends only on those before it, so adding one renames no image.
    """
    names = names_of(first) if len(first) > 1 else [""]
    inputs = list(first)
    for path in added:
        _refuse_nesting(path, inputs)
        inputs.append(path)
        name = names_of(inputs)[-1]
        names.append(f"{name}_{len(inputs)}" if name in names else name)
    return names


def _refuse_nesting(added: str, earlier: Sequence[str]) -> None:
    for other in earlier:
        for inner, outer in ((added, other), (other, added)):
            is_folder = _stem(posixpath.basename(inner)) == posixpath.basename(inner)
            if is_folder and paths.is_inside(inner, outer):
                raise UsageError(
                    f"{inner} lies inside {outer}, so its images would be read twice.\n"
                    f"Leave out --add, and give {outer} alone as the input."
                )


def ids_under(rows: pa.Table, names: Sequence[str]) -> list[str]:
    """Returns those ids of the first input that an added input's images could have too."""
    starts = tuple(f"{name}/" for name in names)
    return [each for each in tables.values(rows["id"]) if each.startswith(starts)]


def refuse_taken_ids(rows: pa.Table, taken: Iterable[str], path: str) -> None:
    """Raises DataError if the first input has one of the ids of an added input's rows."""
    clashes = set(taken).intersection(tables.values(rows["id"]))
    if clashes:
        raise DataError(
            f"An image of {path} would get the id {min(clashes)}, which an image of the first "
            f"input has.\nIf it is another image, give {path} another name."
        )


def _stem(name: str) -> str:
    is_known = inventory.kind_of(name) != inventory.OTHER and not placing.has_archive_name(name)
    return posixpath.splitext(name)[0] if is_known else placing.stem(name)


def named(rows: pa.Table, name: str) -> pa.Table:
    """Returns the rows with the name of their input before their ids."""
    if not name:
        return rows
    ids = [f"{name}/{each.lstrip('/')}" for each in tables.values(rows["id"])]
    return tables.with_columns(rows, {"id": tables.array(ids, pa.string())})


def in_turn(note: ScanNote, number: int) -> ScanNote:
    """The classes that an earlier input declares come first."""
    if not isinstance(note, SourceMetadata):
        return note
    places = {c: number * _PLACES_PER_INPUT + at for c, at in note.declared_classes.items()}
    return dataclasses.replace(note, declared_classes=places)
