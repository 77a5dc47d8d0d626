"""Parses `--transform` into a form that can be sent to any worker, and that reveals edits."""

import base64
import contextlib
import hashlib
import importlib.util
import inspect
import pickle
import sys
import sysconfig
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.values import parse_location
from beam_pipeline.errors import StorageError

# `stats.json` records a function that was passed as a Python object as this prefix and its name.
_CALLABLE_PREFIX = "a function given in Python: "


class UserTransform(NamedTuple):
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


def parse_transform(value: Any) -> UserTransform | None:
    """Returns the transform for a callable or a "FILE.py:NAME" string, and None for None.

    It reads the file, but does not run it. Raises ValueError if the value cannot be used.
    """
    if value is None or isinstance(value, UserTransform):
        return value
    if callable(value):
        return _pickle_callable(value)
    if str(value).startswith(_CALLABLE_PREFIX):
        raise ValueError("pass that function again, as the data set cannot hold it")
    path, _, name = str(value).rpartition(":")
    if not path.endswith(".py") or not name.isidentifier():
        raise ValueError("give a Python file and a function in it, as in clean.py:blur_faces")
    try:
        path = parse_location(path)
        source = importlib.util.decode_source(storage.read(path))
    except (StorageError, SyntaxError, UnicodeError) as error:
        first_line = str(error).partition("\n")[0]
        raise ValueError(first_line.rstrip(".")) from None
    return UserTransform(spelling=f"{path}:{name}", file=path, source=source, name=name)


def _pickle_callable(function: Any) -> UserTransform:
    """Returns a `UserTransform` that holds the pickled function, its name and its source code.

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
            pickled = base64.b64encode(cloudpickle.dumps(function)).decode()
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(f"it cannot be pickled to be sent to workers ({error})") from None
    name = getattr(inner, "__qualname__", type(inner).__name__)
    return UserTransform(
        spelling=_CALLABLE_PREFIX + name, file=file, source=source, pickled=pickled
    )


def _is_installed(file: str) -> bool:
    """Returns whether a file belongs to the standard library or to an installed package."""
    paths = sysconfig.get_paths()
    return file.startswith((paths["stdlib"], paths["purelib"]))
