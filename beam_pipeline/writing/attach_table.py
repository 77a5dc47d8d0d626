"""Attaches the columns of a table, whose rows are joined to the images by id."""

import itertools
import logging
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from beam_pipeline import stops
from beam_pipeline.config.attach import AttachOptions
from beam_pipeline.dataset import attached, columns, manifest
from beam_pipeline.dataset.attached import KEY
from beam_pipeline.dataset.attached_list import ColumnSource
from beam_pipeline.dataset.conditions import Condition
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables
from beam_pipeline.sources import value_table
from beam_pipeline.sources.formats.loose_table import IMAGE_COLUMNS
from beam_pipeline.sources.layout.columns import matching
from beam_pipeline.sources.value_table import ValueTable
from beam_pipeline.writing import attach
from beam_pipeline.writing.attach import Attachment, AttachResult
from beam_pipeline.writing.table_column import TableColumn

_log = logging.getLogger(__name__)

# In place of an image's number: the id is that of an image that gets no value, or of no image.
_LEFT_OUT = -1
_UNKNOWN = -2
_ROWS_TO_FIND_IDS = 1000


def attach_table(options: AttachOptions) -> AttachResult:
    """Publishes the values in `options.table`. An image without a value there keeps its old one.

    Raises DataError if the table is invalid, and stops if most of its ids match no image.
    """
    assert options.table
    source = ColumnSource(kind="table", name=options.table, arguments=_arguments(options))
    run = attach.begin(options.folder, source)
    images = _Images(run, options.where)
    table = value_table.open_table(options.table, options.encoding, images.has)
    id_name = _find_id_column(table, options.image_column, images)
    names = _choose_columns(table, id_name, options, run)

    numbers, unmatched = _match_rows(table, id_name, images)
    _check_matches(numbers, unmatched, images, options)

    with tempfile.TemporaryFile() as spill_file:
        table_columns = [TableColumn(run, images.rows, name, numbers, spill_file) for name in names]
        start = 0
        for chunk in table.chunks(names):
            for column in table_columns:
                cells = value_table.cells_of(chunk[column.name], column.name, table.path)
                column.add(numbers[start : start + len(chunk)], cells)
            start += len(chunk)
        return _publish(run, table_columns)._replace(unmatched=unmatched)


def _arguments(options: AttachOptions) -> list[str]:
    """Returns the flags that attach the same table again."""
    flags = {
        "table": options.table,
        "image_column": options.image_column,
        "keep_columns": ",".join(options.keep_columns),
        "encoding": options.encoding,
        "accept": ",".join(options.accept),
    }
    return [word for name, value in flags.items() if value for word in (f"--{name}", value)]


def _normalised(ids: tables.Column) -> tables.Column:
    """Returns ids without the differences that other systems and tools bring in."""
    texts = [unicodedata.normalize("NFC", text) for text in ids.to_pylist()]
    return pa.array([text.replace("\\", "/").removeprefix("./") for text in texts], pa.string())


class _Images:
    """Finds the image that a table's cell names, by its id or by the path of its source file."""

    def __init__(self, run: Attachment, where: str | None) -> None:
        condition = Condition.of(where, run.folder, run.stats) if where else None
        pieces = []
        for rows in run.rows(names=["source", *(condition.columns if condition else ())]):
            if condition:
                rows = rows.filter(condition.mask(rows))
            pieces.append(rows.select(["id", KEY, "source"]))
        # The images that get values.
        self.rows = pa.concat_tables(pieces).drop_columns("source")
        if not len(self.rows):
            raise DataError(f"No image of {run.folder} matches {where!r}.\nChange --where.")
        self._index = attached.IdIndex(_numbered_names(run, pieces))

    def has(self, name: str) -> bool:
        return self.count([name]) == 1

    def count(self, names: list[str]) -> int:
        """Returns how many of these texts name an image."""
        return int((self.find(pa.array(map(tables.as_text, names), pa.string())) != _UNKNOWN).sum())

    def find(self, names: tables.Column) -> np.ndarray:
        """Returns each image's number in `rows`, or else `_LEFT_OUT` or `_UNKNOWN`."""
        numbers = self._index.find(names, _UNKNOWN)
        is_unknown = numbers == _UNKNOWN
        numbers[is_unknown] = self._index.find(_normalised(names.filter(is_unknown)), _UNKNOWN)
        return numbers


def _numbered_names(
    run: Attachment, pieces: list[pa.Table]
) -> Iterator[tuple[tables.Column, np.ndarray]]:
    """Yields the names that a table may use with their images' numbers, the surest names first."""
    bounds = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
    numbered = [(rows, np.arange(*ends)) for rows, ends in zip(pieces, bounds, strict=True)]
    for rows, numbers in numbered:
        yield rows["id"], numbers
    for rows, numbers in numbered:
        has_address = tables.is_known(rows["source"])
        yield rows["source"].filter(has_address), numbers[has_address]
    leaves_out_written = sum(map(len, pieces)) < run.stats.counts.written
    for rows in columns.read_columns(run.folder, run.stats, ["id", "source", "status"]):
        if not leaves_out_written:
            rows = rows.filter(~manifest.is_written(rows))
        for names in (rows["id"], rows["source"].drop_null()):
            yield names, np.full(len(names), _LEFT_OUT)
    for rows, numbers in numbered:
        normalised = _normalised(rows["id"])
        differs = ~tables.are_equal(normalised, rows["id"])
        yield normalised.filter(differs), numbers[differs]


def _match_rows(
    table: ValueTable, id_name: str, images: _Images
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns the result of `images.find` for every row, and the distinct ids that are unknown."""
    numbers = [np.zeros(0, np.int64)]
    unmatched: dict[str, None] = {}
    for chunk in table.chunks([id_name], id_name):
        ids = chunk[id_name].cast(pa.string()).fill_null("")
        numbers.append(images.find(ids))
        unmatched |= dict.fromkeys(ids.filter(numbers[-1] == _UNKNOWN).to_pylist())
    return np.concatenate(numbers), tuple(unmatched)


def _find_id_column(table: ValueTable, stated: str | None, images: _Images) -> str:
    """Returns the name of the table's column that says which image each row is about.

    `stated` is `--image_column`. Without it, a column with a name such as "id" wins if its first
    cells name any image. Otherwise, the column whose first cells name the most images does.
    """
    if stated:
        _check_has_column(table, stated, "image_column")
        return stated
    first_cells = table.first_texts(_ROWS_TO_FIND_IDS)
    if not any(first_cells.values()):
        raise DataError(f"{table.path} has no rows with ids.\nCheck that it is the whole file.")
    named = matching(list(first_cells), "id", *IMAGE_COLUMNS)
    # Another column may name images too, such as each image's nearest neighbour.
    for name in named:
        if images.count(first_cells[name]):
            return name
    return max([*named, *first_cells], key=lambda name: images.count(first_cells[name]))


def _check_has_column(table: ValueTable, name: str, flag: str) -> None:
    if name not in table.names:
        raise DataError(
            f"{table.path} has no column {name!r}.\nGive --{flag} one of {', '.join(table.names)}."
        )


def _choose_columns(
    table: ValueTable, id_name: str, options: AttachOptions, run: Attachment
) -> list[str]:
    """Returns the columns to attach. It stops if one has a name that is taken."""
    for name in options.keep_columns:
        _check_has_column(table, name, "keep_columns")
    names = [name for name in options.keep_columns if name != id_name]
    if not options.keep_columns:
        names = [name for name in table.names if name not in (id_name, value_table.INDEX, KEY)]
    if not names:
        raise DataError(
            f"{table.path} has no column besides the ids in {id_name!r}.\nAdd a column of values."
        )
    problems = {name: columns.name_problem(name, run.stats) for name in names}
    free = [name for name in names if not problems[name]]
    if free and len(free) < len(names):
        taken = next(name for name in names if problems[name])
        raise stops.stop(
            f"{table.path} has a column {taken!r} that cannot be attached: {problems[taken]}.",
            stops.Way("To attach only the other columns", {"keep_columns": ",".join(free)}),
            advice="To attach it too, rename it in the table.",
        )
    run.check_names(names)
    return names


def _check_matches(
    numbers: np.ndarray, unmatched: Sequence[str], images: _Images, options: AttachOptions
) -> None:
    """Reports the ids that match no image, and stops if they are most of the table."""
    count = int((numbers == _UNKNOWN).sum())
    has_match = bool((numbers >= 0).any())
    if not count:
        if not has_match:
            raise DataError(
                f"No row of {options.table} is for an image that {options.folder} has a record of"
                f"{' and that matches --where' if options.where else ''}.\nCheck the table."
            )
        return
    examples = ", ".join(map(repr, unmatched[:3]))
    seen = (
        f"{count:,} of the {len(numbers):,} ids in {options.table} match no image of "
        f"{options.folder}, such as {examples}."
    )
    is_accepted = "unmatched_ids" in options.accept or 2 * count <= len(numbers)
    if has_match and is_accepted:
        _log.warning("%s", seen)
        return
    ways = [stops.accepting("unmatched_ids", "If the table is also about other images")]
    raise stops.stop(
        f"{seen}\nIts images have ids such as {images.rows['id'][0].as_py()!r}.",
        *(ways if has_match else ()),
        advice="Write the ids as the manifest has them. If another column holds them, name it "
        "with --image_column.",
    )


def _publish(run: Attachment, table_columns: list[TableColumn]) -> AttachResult:
    filled = [column for column in table_columns if column.has_values]
    if not filled:
        raise DataError(f"{run.source.name} has no value for any image.\nCheck the table.")
    for column in table_columns:
        if not column.has_values:
            _log.warning("The column %r of %s has no value.", column.name, run.source.name)
    afresh = [column.name for column in filled if not column.fit_to_published()]
    written = np.unique(np.concatenate([column.write() for column in filled]))
    result = run.publish([column.name for column in filled], afresh)
    return result._replace(written=len(written))
