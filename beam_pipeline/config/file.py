"""Reads options from the YAML file that `--config` names."""

from typing import Any

from beam_pipeline import storage
from beam_pipeline.errors import StorageError, UsageError


def _parse(data: bytes, path: str) -> dict[str, Any]:
    """Returns the options in a YAML file, without those whose value is empty or null."""
    import yaml

    try:
        # Every value stays a string, as on the command line, so a class named `no` is not False.
        values = yaml.load(data, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold one `name: value` line for each option.")
    for name, value in values.items():
        # Nesting is refused, because YAML aliases let a few lines expand to a billion values.
        items = value.values() if isinstance(value, dict) else value
        if not all(isinstance(item, str) for item in items):
            raise UsageError(f"{path}: {name} is nested too deeply.\nGive it a value or a list.")
    return {
        name.replace("-", "_"): value
        for name, value in values.items()
        if value not in ("", "null", "~")
    }


def with_config_file(options: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the options in which `config` is replaced by that file's options.

    An option that was given directly overrides the file.
    """
    direct_options = dict(options)
    path = direct_options.pop("config", None)
    if not path:
        return direct_options
    try:
        return _parse(storage.read(str(path)), str(path)) | direct_options
    except StorageError as error:
        raise UsageError(error.message) from None
