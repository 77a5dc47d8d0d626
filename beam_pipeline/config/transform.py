"""The user's function, in a form that can go to any worker and that shows when it was edited."""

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

_OF_PYTHON = "a function given in Python: "


class UserTransform(NamedTuple):
    # As `stats.json` records it.
    spelling: str
    file: str
    # Of that file.
    source: str
    # The function's name in it; or else the function, pickled, in Base64.
    name: str = ""
    pickled: str = ""

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self[2:]).encode()).hexdigest()[:32]


def parse_transform(value: Any) -> UserTransform | None:
    if value is None or isinstance(value, UserTransform):
        return value
    if callable(value):
        return _of_callable(value)
    if str(value).startswith(_OF_PYTHON):
        raise ValueError("pass that function again, as the data set cannot hold it")
    path, _, name = str(value).rpartition(":")
    if not path.endswith(".py") or not name.isidentifier():
        raise ValueError("give a Python file and a function in it, as in clean.py:blur_faces")
    try:
        source = importlib.util.decode_source(storage.read(path := parse_location(path)))
    except (StorageError, SyntaxError, UnicodeError) as error:
        raise ValueError(str(error).partition("\n")[0].rstrip(".")) from None
    return UserTransform(f"{path}:{name}", path, source, name)


def _of_callable(function: Any) -> UserTransform:
    import cloudpickle

    inner = inspect.unwrap(getattr(function, "func", function))
    module, source = sys.modules.get(getattr(inner, "__module__", "")), ""
    file = getattr(getattr(inner, "__code__", None), "co_filename", getattr(module, "__file__", ""))
    with contextlib.suppress(OSError, TypeError):
        source = inspect.getsource(module or inner)
    with contextlib.ExitStack() as undo:
        # Workers have what is installed, and none of the user's own modules.
        if module and not (file or "").startswith(
            tuple(sysconfig.get_paths()[k] for k in ("stdlib", "purelib"))
        ):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickled = base64.b64encode(cloudpickle.dumps(function)).decode()
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(f"workers cannot be sent it ({error})") from None
    name = getattr(inner, "__qualname__", type(inner).__name__)
    return UserTransform(_OF_PYTHON + name, file or "", source, pickled=pickled)
