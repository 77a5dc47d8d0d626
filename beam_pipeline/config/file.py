"""`--config`: options from a YAML file."""

from typing import Any

from beam_pipeline import storage
from beam_pipeline.errors import StorageError, UsageError


def _parse(data: bytes, path: str) -> dict[str, Any]:
    import yaml

    try:
        # Every value stays a string, as on the command line: `no` is a fine class name.
        values = yaml.load(data, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold one `name: value` line for each option.")
    for name, value in values.items():
        # Through aliases, a few lines can nest a billion values.
        items = value.values() if isinstance(value, dict) else value
        if not all(isinstance(item, str) for item in items):
            raise UsageError(f"{path}: {name} is nested too deeply.\nGive it a value or a list.")
    return {
        name.replace("-", "_"): value
        for name, value in values.items()
        if value not in ("", "null", "~")
    }


def with_config_file(options: dict[str, Any]) -> dict[str, Any]:
    """Options given directly win."""
    direct = dict(options)
    if not (path := direct.pop("config", None)):
        return direct
    try:
        return _parse(storage.read(str(path)), str(path)) | direct
    except StorageError as error:
        raise UsageError(error.message) from None
