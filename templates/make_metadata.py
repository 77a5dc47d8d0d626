"""Rewrites metadata.json from the options of `convert`: python templates/make_metadata.py"""

import json
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from beam_pipeline.cli.convert import Flags
from beam_pipeline.cli.flags import choices, metavar
from beam_pipeline.pipeline.dataflow.machines import MACHINE_TYPE, MAX_VCPUS

# These mean nothing under a template.
_LEFT_OUT = {"workers", "wait", "json", "quiet"}
# POSIX extended, as Dataflow's are.
_BUCKET_PATH = "^gs://.+$"
_WHOLE_NUMBER = "^-?[0-9]+$"
_BESIDE_THE_MODEL = {
    "config": ("A YAML file of these options. Parameters win.", _BUCKET_PATH),
    "sdk_container_image": ("The workers' image. Default: the template's own.", None),
    "machine_type": (f"The workers' machines. Default: {MACHINE_TYPE}.", None),
    "max_num_workers": (f"The most workers. Default: {MAX_VCPUS} vCPUs in all.", _WHOLE_NUMBER),
    "billing_project": ("The project that pays for requests to requester-pays buckets.", None),
}


def metadata() -> dict[str, Any]:
    fields = {name: field for name, field in Flags.flags().items() if name not in _LEFT_OUT}
    parameters = [
        _parameter(name, _help(field), _pattern(field), field.is_required())
        for name, field in fields.items()
    ]
    parameters += [_parameter(name, *rest) for name, rest in _BESIDE_THE_MODEL.items()]
    return {
        "name": "Shardwright",
        "description": "Turns images in a bucket into shuffled, size-balanced TFRecord shards.",
        "parameters": parameters,
    }


def _parameter(name: str, text: str, pattern: str | None, required: bool = False) -> dict[str, Any]:
    described = {
        "name": name,
        "label": name.replace("_", " ").capitalize(),
        "helpText": text,
        "isOptional": not required,
    }
    return described | ({"regexes": [pattern]} if pattern else {})


def _help(field: FieldInfo) -> str:
    text = (field.description or "").replace("local or gs://", "in a bucket")
    if field.is_required() or field.default is None:
        return text
    default = str(field.default).lower() if field.annotation is bool else field.default
    return f"{text} Default: {default}."


def _pattern(field: FieldInfo) -> str | None:
    """Only where it is exact. The launcher checks the rest, and explains itself better."""
    shown = metavar(field)
    if field.annotation is bool or shown == "|".join(choices(field.annotation)):
        return f"^({shown})$"
    return {"PATH": _BUCKET_PATH, "DIR": _BUCKET_PATH, "N": _WHOLE_NUMBER}.get(shown)


if __name__ == "__main__":
    Path(__file__).with_name("metadata.json").write_text(json.dumps(metadata(), indent=2) + "\n")
