"""Evaluates a SQL condition on manifest rows, as `where=` and `--where` do.

A condition may come from somebody else's data set, so it can reach nothing but the row. It must
also give the same answer on every host and in every resumed job.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from beam_pipeline.errors import UsageError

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


class Condition:
    """One SQL expression that is true for the rows to keep.

    `schema` has the columns that it may use, as `columns.schema_of` gives them. An invalid
    condition raises a `UsageError` that lists those columns.

    Attributes:
        text: The condition as the user wrote it.
        columns: The names of the columns that `mask` needs.
    """

    def __init__(self, text: str, schema: pa.Schema) -> None:
        self.text = text
        self._available = schema.names
        if not isinstance(text, str) or not text.strip():
            raise self._error('it must be text such as "source_width > 100"')
        # The line breaks end any comment.
        self._expression = f"(\n{text}\n)"
        with self._connection() as database:
            # Text that parses both with and without parentheses around it cannot leave them.
            self._parse(database, text)
            nodes = self._parse(database, self._expression)
            self._check_pure(nodes)
            self.columns = self._used_columns(nodes)
            # `schema.empty_table` would import pandas, which takes longer than the condition.
            self._register(database, pa.Table.from_batches([], schema))
            [result_type] = database.sql(f"SELECT {self._expression} FROM manifest").types
        if str(result_type) not in _TRUTH_TYPES:
            raise self._error(f"it gives {result_type}, not true or false")

    def mask(self, rows: pa.Table) -> np.ndarray:
        """Returns a boolean array that is True where the condition is true, and not where NULL.

        `rows` must have `self.columns`, with the types of the schema.
        """
        query = f"SELECT coalesce({self._expression}::BOOLEAN, false) AS kept FROM manifest"
        with self._connection() as database:
            self._register(database, rows)
            return np.array(database.sql(query).fetchnumpy()["kept"], bool)

    def _register(self, database: Any, rows: pa.Table) -> None:
        # DuckDB refuses a table without columns.
        used = rows.select(self.columns) if self.columns else pa.table({"_": pa.nulls(len(rows))})
        database.register("manifest", used)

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

    def _parse(self, database: Any, expression: str) -> list[dict[str, Any]]:
        """Returns all nodes of an expression's syntax tree, with the root last."""
        nodes: list[dict[str, Any]] = []
        try:
            statement = f"SELECT {expression}".encode().decode()
            [(tree,)] = database.execute("SELECT json_serialize_sql(?)", [statement]).fetchall()
            json.loads(tree, object_hook=nodes.append)
        except UnicodeError:
            raise self._error("it is not valid Unicode") from None
        except RecursionError:
            raise self._error("it is nested too deeply") from None
        if nodes[-1]["error"]:
            raise self._error(f"it is not one SQL expression ({nodes[-1]['error_message']})")
        return nodes

    def _check_pure(self, nodes: list[dict[str, Any]]) -> None:
        columns = {name.lower() for name in self._available}
        for node in nodes:
            kind = node.get("class")
            if kind in _REFUSED_EXPRESSIONS:
                raise self._impure_error(_REFUSED_EXPRESSIONS[kind])
            if kind == "FUNCTION":
                name = node["function_name"].lower()
                if name not in _pure_functions() or _IMPURE_NAMES.fullmatch(name):
                    raise self._impure_error(f"{name}()")
            for name in _names_in(node):
                if _IMPURE_NAMES.fullmatch(name.lower()) and name.lower() not in columns:
                    raise self._error(f'there is no column "{name}"')

    def _used_columns(self, nodes: list[dict[str, Any]]) -> list[str]:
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


def _names_in(node: dict[str, Any]) -> list[str]:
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
