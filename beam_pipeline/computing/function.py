"""Runs the user's `--function` on batches, and checks what it returns."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beam_pipeline.computing.inference import rows_in
from beam_pipeline.config.transform import UserCode
from beam_pipeline.errors import DataError
from beam_pipeline.reading.assembly import Batch
from beam_pipeline.sample.geometry import Size

_RETURN_A_DICT = 'Return a dict with a value for each image, as in {"score": scores}.'


class UserFunction:
    """The user's function as a `LoadedModel`. If it is a class, this holds its one instance."""

    def __init__(self, code: UserCode, batch_size: int, _: Size | None = None) -> None:
        self.batch_size = batch_size
        self.settings: dict[str, Any] = {}
        self._code = code
        # The type of each column in the first batch, which all later ones must have too.
        self._types: dict[str, str] | None = None
        self._function = code.load("--function")
        # A `functools.partial` of a class gives that class its arguments.
        if inspect.isclass(getattr(self._function, "func", self._function)):
            with self._explaining_failure("cannot be created"):
                self._function = self._function()
            if not callable(self._function):
                raise self._error("is a class that cannot be called.\nAdd __call__(self, batch).")

    def __call__(self, batch: Batch) -> dict[str, np.ndarray]:
        """Returns the function's columns for a batch. Raises DataError if they cannot be stored."""
        count = rows_in(batch)
        where = f"a batch of {count}"
        if "id" in batch:
            where += f" that starts with {batch['id'][0]}"
        # No row is padding, but a function that was written for `batches` may look at `valid`.
        given = batch | {"valid": np.ones(count, bool)}
        with self._explaining_failure(f"failed on {where}", f"A batch has {', '.join(given)}. "):
            result = self._function(given)
        if not isinstance(result, Mapping) or not result:
            raise self._error(f"gave {result!r:.80}.\n{_RETURN_A_DICT}")
        columns = {name: self._as_array(name, values, count) for name, values in result.items()}
        self._check_types(columns, where)
        return columns

    def _as_array(self, name: str, values: Any, count: int) -> np.ndarray:
        try:
            # This is a copy, because the function may use the same buffer for its next batch.
            array = np.asarray(values).copy()
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._error(
                f"gave a column {name!r} that is not an array ({error}).\n"
                "Return a numpy array, with a value of the same shape for every image."
            ) from None
        if array.shape[:1] != (count,):
            raise self._error(
                f"gave a column {name!r} of the shape {array.shape} for {count} images.\n"
                "Return one value for each image, along the first axis. A batch may be shorter "
                "than --batch_size."
            )
        return array

    def _check_types(self, columns: dict[str, np.ndarray], where: str) -> None:
        """Raises DataError if the names, kinds or shapes differ from those of the first batch."""
        types = {}
        for name, array in columns.items():
            kind = "text" if array.dtype.kind in "OUT" else "number"
            types[name] = f"{kind}{list(array.shape[1:]) or ''}"
        self._types = self._types or types
        if types != self._types:
            raise self._error(
                f"gave {types} for {where}, and {self._types} before.\n"
                "Return the same columns for every batch, each with one type and shape."
            )

    @contextlib.contextmanager
    def _explaining_failure(self, what: str, hint: str = "") -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._error(
                f"{what}: {self._code.describe(error)}\n{hint}Correct the code. If the cause lies "
                "elsewhere, the same command carries on from what is finished."
            ) from None

    def _error(self, message: str) -> DataError:
        return DataError(f"--function {self._code.spelling} {message}")
