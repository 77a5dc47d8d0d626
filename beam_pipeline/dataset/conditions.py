"""Evaluates a SQL condition on manifest rows, as `where=` and `--where` do.

A condition may come from somebody else's data set, so it can reach nothing but the row. It must
also give the same answer on every host and in every resumed job.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import attached, columns, manifest
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import UsageError
from beam_pipeline.sample import tables

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "memory_limit": "1GB",
    "threads": 1,
}
# How errors describe the kinds of expression that see more than one row's named columns.
_REFUSED_EXPRESSIONS = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "POSITIONAL_REFERENCE": "a column's position",
    "PARAMETER": "a parameter",
}
# The functions that depend only on their arguments. DuckDB does not say that of its macros.
_PURE_FUNCTIONS = """
    SELECT DISTINCT lower(function_name) FROM duckdb_functions()
    WHERE (function_type = 'scalar' AND stability = 'CONSISTENT')
        OR (function_type = 'macro' AND regexp_full_match(
            function_name, '(list|array|map|md5)_.*|if|nullif|split_part|fdiv|fmod|date_add'))
"""
# These read the clock or the session, or run SQL of their own. Some need no parentheses.
_IMPURE_NAMES = re.compile(
    r"current_\w+|localtime(stamp)?|(session_)?user|age|version|getvariable|json_\w*serialize_\w+"
)
# A flag that a --transform returned is stored as an integer.
_TRUTH_TYPES = ("BOOLEAN", "INTEGER", "BIGINT")
_NULL_TESTS = ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL")
_NAN_TESTS = ("isnan", "isfinite")
_CONJUNCTIONS = {"CONJUNCTION_AND": " AND ", "CONJUNCTION_OR": " OR "}

# A node of DuckDB's syntax tree.
_Node = dict[str, Any]


class Condition:
    """One SQL expression that is true for the rows to keep.

    `schema` has the columns that it may use, as `columns.schema_of` gives them. An invalid
    condition raises a `UsageError` that lists those columns. For a published data set, use `of`.

    Attributes:
        text: The condition as the user wrote it.
        columns: The names of the columns that `mask` needs.
        attached_columns: Those of them that are attached. Only `of` finds any.
    """

    def __init__(self, text: str, schema: pa.Schema) -> None:
        self.text = text
        self.attached_columns: list[str] = []
        self._available = schema.names
        # The folder and the stats of the data set, if the condition uses its attached columns.
        self._data_set: tuple[str, Stats] | None = None
        if not isinstance(text, str) or not text.strip():
            raise self._error('it must be text such as "source_width > 100"')
        # The line breaks end any comment.
        self._expression = f"(\n{text}\n)"
        with self._connection() as database:
            # Text that parses both with and without parentheses around it cannot leave them.
            self._parse(database, text)
            self._tree = self._parse(database, self._expression)
            self._check_pure()
            self.columns = self._used_columns(_nodes(self._tree))
            # `schema.empty_table` would import pandas, which takes longer than the condition.
            self._register(database, pa.Table.from_batches([], schema))
            [result_type] = database.sql(f"SELECT {self._expression} FROM manifest").types
        if str(result_type) not in _TRUTH_TYPES:
            raise self._error(f"it gives {result_type}, not true or false")

    @classmethod
    def of(cls, text: str, folder: str, stats: Stats) -> Self:
        """Returns a condition on a data set's columns, which never guesses an attached value."""
        condition = cls(text, columns.schema_of(stats))
        used = [name for name in condition.columns if name in stats.attached]
        if not used:
            return condition
        for name in condition._used_columns(_nodes(condition._tree, skipped=_NULL_TESTS)):
            if name in used and stats.attached[name].shape:
                raise UsageError(
                    f"Cannot use the condition {text!r}: the column {name!r} holds arrays, which "
                    "can only be tested with IS NULL or IS NOT NULL.\n"
                    "Attach the number that you want to compare as a column of its own."
                )
        condition.attached_columns = used
        condition._data_set = (folder, stats)
        # The error for a missing value names an image.
        condition.columns = list(dict.fromkeys([*condition.columns, "id"]))
        return condition

    def mask(self, rows: pa.Table) -> np.ndarray:
        """Returns a boolean array that is True where the condition is true, and not where NULL.

        `rows` must have `self.columns`, with the types of the schema. Raises DataError if the
        answer for a row depends on a value that an attached column lacks. If the rows have a
        `status`, that applies only to the written images.
        """
        [(_, is_kept)] = self.masks([rows])
        return is_kept

    def masks(self, pieces: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Yields each table with its `mask`. The error for missing values counts all the tables."""
        # For each column, the number of images that need a value, and the id of the first.
        counts: dict[str, int] = {}
        examples: dict[str, str] = {}
        with self._connection() as database:
            for rows in pieces:
                for name, is_needed in self._needed_values(database, rows).items():
                    counts[name] = counts.get(name, 0) + int(is_needed.sum())
                    examples.setdefault(name, rows["id"][int(is_needed.argmax())].as_py())
                if not counts:
                    self._register(database, self._without_nan(rows))
                    yield rows, _is_true(database, self._expression)
        if counts and self._data_set:
            name = next(iter(counts))
            raise attached.missing_error(*self._data_set, name, counts[name], examples[name])

    def _without_nan(self, rows: pa.Table) -> pa.Table:
        """Returns the rows with NULL for each attached NaN, unless the condition tests for NaN.

        DuckDB takes NaN for the largest number, so `score > 5` would keep a failed score.
        """
        if any(node.get("function_name") in _NAN_TESTS for node in _nodes(self._tree)):
            return rows
        changed = {}
        for name in self.attached_columns:
            values = rows[name]
            if pa.types.is_floating(values.type):
                changed[name] = compute.if_else(compute.is_nan(values), None, values)
        return tables.with_columns(rows, changed)

    def _needed_values(self, database: Any, rows: pa.Table) -> dict[str, np.ndarray]:
        """Returns, for each attached column that has any, the rows whose answer awaits a value."""
        lacking = [name for name in self.attached_columns if rows[name].null_count]
        if not lacking:
            return {}
        # These flags tell a missing value from a NaN.
        flags = {name: f"missing, {number}" for number, name in enumerate(lacking)}
        is_missing = {flag: rows[name].is_null() for name, flag in flags.items()}
        self._register(database, self._without_nan(rows), is_missing)
        [root] = self._tree["statements"][0]["node"]["select_list"]
        may_match = _is_true(database, self._assuming(database, root, flags, True))
        must_match = _is_true(database, self._assuming(database, root, flags, False))
        is_open = may_match & ~must_match
        if "status" in rows.column_names:
            is_open &= manifest.is_written(rows)
        needed = {}
        for name in self._unguarded(root, lacking):
            is_needed = is_open & ~tables.is_known(rows[name])
            if is_needed.any():
                needed[name] = is_needed
        return needed

    def _assuming(self, database: Any, node: _Node, flags: dict[str, str], answer: bool) -> str:
        """Returns a node as SQL, in which each test of a missing value gives this answer."""
        if node["type"] in _CONJUNCTIONS:
            parts = [self._assuming(database, child, flags, answer) for child in node["children"]]
            return f"({_CONJUNCTIONS[node['type']].join(parts)})"
        if node["type"] == "OPERATOR_NOT":
            return f"(NOT {self._assuming(database, node['children'][0], flags, not answer)})"
        [statement] = self._tree["statements"]
        statement = statement | {"node": statement["node"] | {"select_list": [node]}}
        tree = json.dumps(self._tree | {"statements": [statement]})
        [(query,)] = database.execute("SELECT json_deserialize_sql(?::JSON)", [tree]).fetchall()
        test = f"({query.removeprefix('SELECT ')})::BOOLEAN"
        lacks_value = " OR ".join(f'"{flags[name]}"' for name in self._unguarded(node, flags))
        return f"(CASE WHEN {lacks_value or 'false'} THEN {answer} ELSE {test} END)"

    def _unguarded(self, node: _Node, names: Iterable[str]) -> list[str]:
        """Returns those of the columns that a test uses without saying what NULL means."""
        if node["type"] in (*_CONJUNCTIONS, "OPERATOR_NOT"):
            used = {name for child in node["children"] for name in self._unguarded(child, names)}
        else:
            used = set(self._used_columns(_nodes(node)))
            for inner in _nodes(node):
                if inner.get("type") in _NULL_TESTS:
                    used -= set(self._used_columns(_nodes(inner)))
                elif inner.get("type") == "OPERATOR_COALESCE":
                    used -= set(self._used_columns(_nodes(inner["children"][:-1])))
        return [name for name in names if name in used]

    def _register(self, database: Any, rows: pa.Table, more: dict[str, Any] | None = None) -> None:
        used = {name: _widened(rows[name]) for name in self.columns} | (more or {})
        # DuckDB refuses a table without columns.
        database.register("manifest", pa.table(used or {"_": pa.nulls(len(rows))}))

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        """Opens a locked database, and reports its errors as faults of the condition."""
        import duckdb

        with _locked_database() as database:
            try:
                yield database
            except duckdb.Error as error:
                first_line = str(error).partition("\n")[0]
                raise self._error(
                    re.sub(r"^[\w ]+ Error: | in FROM clause", "", first_line)
                ) from None

    def _parse(self, database: Any, expression: str) -> _Node:
        """Returns the syntax tree of a statement that selects the expression."""
        try:
            statement = f"SELECT {expression}".encode().decode()
            [(text,)] = database.execute("SELECT json_serialize_sql(?)", [statement]).fetchall()
            tree = json.loads(text)
        except UnicodeError:
            raise self._error("it is not valid Unicode") from None
        except RecursionError:
            raise self._error("it is nested too deeply") from None
        if tree["error"]:
            raise self._error(f"it is not one SQL expression ({tree['error_message']})")
        return tree

    def _check_pure(self) -> None:
        available = {name.lower() for name in self._available}
        for node in _nodes(self._tree):
            kind = node.get("class")
            if kind in _REFUSED_EXPRESSIONS:
                raise self._impure_error(_REFUSED_EXPRESSIONS[kind])
            if kind == "FUNCTION":
                name = node["function_name"].lower()
                if name not in _pure_functions() or _IMPURE_NAMES.fullmatch(name):
                    raise self._impure_error(f"{name}()")
            for name in _names_in(node):
                if _IMPURE_NAMES.fullmatch(name.lower()) and name.lower() not in available:
                    raise self._error(f'there is no column "{name}"')

    def _used_columns(self, nodes: list[_Node]) -> list[str]:
        """Returns the columns that the nodes name. As in SQL, letter case does not count."""
        used: set[str] = set()
        for node in nodes:
            for name in _names_in(node):
                if name in self._available:
                    used.add(name)
                else:
                    used.update(other for other in self._available if other.lower() == name.lower())
        if len({name.lower() for name in used}) < len(used):
            raise self._error("it names two columns that differ only in letter case")
        return [name for name in self._available if name in used]

    def _impure_error(self, what: str) -> UsageError:
        return self._error(f"{what} is not a function of one row's values alone")

    def _error(self, cause: str) -> UsageError:
        return UsageError(
            f"Cannot use the condition {self.text!r}: {cause.rstrip('.!')}.\n"
            f"Write text in 'single quotes'. The columns are {', '.join(self._available)}."
        )


def _is_true(database: Any, expression: str) -> np.ndarray:
    """Returns for each registered row whether an expression is true, and not false or NULL."""
    query = f"SELECT coalesce({expression}::BOOLEAN, false) AS kept FROM manifest"
    return np.array(database.sql(query).fetchnumpy()["kept"], bool)


def _widened(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a column of small integers as int64, so that arithmetic does not overflow."""
    if pa.types.is_integer(column.type) and column.type.bit_width < 64:
        return column.cast(pa.int64())
    return column


def _nodes(tree: Any, skipped: tuple[str, ...] = ()) -> list[_Node]:
    """Returns all nodes of a syntax tree, except those in a node of the `skipped` types."""
    nodes = []
    waiting = [tree]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict) and part.get("type") not in skipped:
            nodes.append(part)
            waiting += part.values()
    return nodes


def _names_in(node: _Node) -> list[str]:
    """Returns the names in a node of the syntax tree that may stand for a column."""
    if node.get("class") == "FUNCTION":
        # In `id.lower()`, the parser takes the column for a schema.
        return [node[part] for part in ("catalog", "schema") if node.get(part)]
    return node.get("column_names", [])


def _locked_database() -> Any:
    """Returns an empty database that has no threads, and can reach no file and no network."""
    import duckdb

    database = duckdb.connect(config=dict(_SETTINGS))
    database.execute(
        "SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET enable_progress_bar = false; "
        "SET lock_configuration = true"
    ).fetchall()
    return database


@functools.cache
def _pure_functions() -> frozenset[str]:
    with _locked_database() as database:
        return frozenset(name for (name,) in database.execute(_PURE_FUNCTIONS).fetchall())
