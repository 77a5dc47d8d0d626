"""Holds the user's function for `--transform`, `--reader` or `--function`, for any worker."""

import base64
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import io
import pickle
import sys
import sysconfig
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.values import parse_location
from beam_pipeline.errors import StorageError, UsageError

# `stats.json` records a function that was passed as a Python object as this prefix and its name.
_CALLABLE_PREFIX = "a function given in Python: "
_load_lock = threading.Lock()


class UserCode(NamedTuple):
    """The user's function, as either a name in a source file or a pickle."""

    # The option's value, as `stats.json` records it.
    spelling: str
    # The path of the file that defines the function, and that file's text.
    file: str
    source: str
    # The function's name in that file, if it was given as FILE.py:NAME.
    name: str = ""
    # The pickled function in Base64, if it was given as a Python object.
    pickled: str = ""

    @property
    def digest(self) -> str:
        """Returns a hash that changes when the code is edited, and that leaves out `file`."""
        code = (self.source, self.name, self.pickled)
        return hashlib.sha256(repr(code).encode()).hexdigest()[:32]

    def load(self, flag: str) -> Callable[..., Any]:
        """Returns the function. Its source file is run once in each process.

        Raises UsageError, naming `flag`, if the file fails or does not define the function.
        """
        with _load_lock:
            return _load(self, flag)

    def check_syntax(self, flag: str) -> None:
        """Raises UsageError, naming `flag`, for a syntax error. It does not run the code."""
        try:
            if not self.pickled:
                compile(self.source, self.file, "exec")
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{flag} cannot be loaded. {self.describe(error)}") from None

    def describe(self, error: BaseException) -> str:
        """Returns an error's type and message, with the line of the user's file that raised it."""
        line_number = None
        if isinstance(error, SyntaxError):
            line_number = error.lineno
        for entry in traceback.extract_tb(error.__traceback__):
            if entry.filename == self.file:
                line_number = entry.lineno
        cause = f"{type(error).__name__}: {error}"
        if not line_number:
            return cause
        return f"{cause}\n  {self.show_line(line_number)}"

    def show_line(self, number: int) -> str:
        """Returns the file's name, and the number and the text of one of its lines."""
        lines = self.source.split("\n")
        # This is empty if the source has no such line.
        line = "".join(lines[number - 1 : number]).strip()
        return f"{self.file}, line {number}: {line}"


@functools.lru_cache(maxsize=4)
def _load(code: UserCode, flag: str) -> Callable[..., Any]:
    """Returns the user's function, by unpickling it or by running its source as a module."""
    module = types.ModuleType(f"shardwright_user_code_{code.digest}")
    module.__file__ = code.file
    sys.modules[module.__name__] = module
    try:
        if code.pickled:
            return pickle.loads(base64.b64decode(code.pickled))
        exec(compile(code.source, code.file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"{flag} cannot be loaded. {code.describe(error)}") from None
    function = getattr(module, code.name, None)
    if not callable(function):
        raise UsageError(f"{code.file} has no function {code.name}.\nCheck {flag}.")
    return function


def parse_user_code(value: Any) -> UserCode | None:
    """Returns the code of a callable or a "FILE.py:NAME" string, and None for None.

    It reads the file, but does not run it. Raises ValueError if the value cannot be used.
    """
    if value is None or isinstance(value, UserCode):
        return value
    if callable(value):
        return _pickle_callable(value)
    if str(value).startswith(_CALLABLE_PREFIX):
        raise ValueError("pass that function again, as the data set cannot hold it")
    path, _, name = str(value).rpartition(":")
    if not path.endswith(".py") or not name.isidentifier():
        raise ValueError("give a Python file and a function in it, as in my_code.py:my_function")
    try:
        path = parse_location(path)
        source = importlib.util.decode_source(storage.read(path))
    except (StorageError, SyntaxError, UnicodeError) as error:
        first_line = str(error).partition("\n")[0]
        raise ValueError(first_line.rstrip(".")) from None
    return UserCode(spelling=f"{path}:{name}", file=path, source=source, name=name)


def _pickle_callable(function: Any) -> UserCode:
    """Returns a `UserCode` that holds the pickled function, its name and its source code.

    Raises ValueError if the function cannot be pickled.
    """
    import cloudpickle

    # Look through `functools.partial` and decorators for the function that the user wrote.
    inner = inspect.unwrap(getattr(function, "func", function))
    module = sys.modules.get(getattr(inner, "__module__", ""))
    code = getattr(inner, "__code__", None)
    file = getattr(code, "co_filename", getattr(module, "__file__", "")) or ""
    source = ""
    with contextlib.suppress(OSError, TypeError):
        source = inspect.getsource(module or inner)

    with contextlib.ExitStack() as undo:
        # Workers have the installed packages but not the user's own modules, so such a module's
        # code must go into the pickle.
        if module and not _is_installed(file):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickled = base64.b64encode(_repeatable_pickle(function)).decode()
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(f"it cannot be pickled to be sent to workers ({error})") from None
    name = getattr(inner, "__qualname__", type(inner).__name__)
    return UserCode(spelling=_CALLABLE_PREFIX + name, file=file, source=source, pickled=pickled)


def _repeatable_pickle(value: Any) -> bytes:
    """Returns a pickle that is the same in every process, so that its hash identifies the code."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            reduced = super().reducer_override(item)
            if reduced is NotImplemented or "_make_skeleton_" not in reduced[0].__name__:
                return reduced
            # The last argument but one is a random id for a class that is pickled by value.
            make_class, (*arguments, _, extra), *state = reduced
            return make_class, (*arguments, None, extra), *state

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _is_installed(file: str) -> bool:
    """Returns whether a file belongs to the standard library or to an installed package."""
    paths = sysconfig.get_paths()
    return file.startswith((paths["stdlib"], paths["purelib"]))
