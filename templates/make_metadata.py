"""Rewrites the metadata of the templates from the options: python templates/make_metadata.py"""

import json
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from beam_pipeline.cli.convert import Flags
from beam_pipeline.cli.flags import choices, metavar
from beam_pipeline.config.attach import AttachOptions
from beam_pipeline.config.base import Options
from beam_pipeline.pipeline.dataflow.machines import MACHINE_TYPE, MAX_VCPUS

# These mean nothing under a template.
_LEFT_OUT = {"workers", "wait", "json", "quiet"}
# `attach` reads a table where it is started, and Dataflow's workers have no TPUs.
_LEFT_OUT_OF_ATTACH = {"table", "image_column", "keep_columns", "encoding", "remove"}
_LEFT_OUT_OF_ATTACH |= {"tpu", "multi_host", "cpu_devices"}
# POSIX extended, as Dataflow's are.
_BUCKET_PATH = "^gs://.+$"
_WHOLE_NUMBER = "^-?[0-9]+$"
_BESIDE_THE_MODEL = {
    "sdk_container_image": ("The workers' image. Default: the template's own.", None),
    "machine_type": (f"The workers' machines. Default: {MACHINE_TYPE}.", None),
    "max_num_workers": (f"The most workers. Default: {MAX_VCPUS} vCPUs in all.", _WHOLE_NUMBER),
    "billing_project": ("The project that pays for requests to requester-pays buckets.", None),
}


def metadata() -> dict[str, Any]:
    config = _parameter("config", "A YAML file of these options. Parameters win.", _BUCKET_PATH)
    return {
        "name": "Shardwright",
        "description": "Turns images in a bucket into shuffled, size-balanced TFRecord shards.",
        "parameters": [*_parameters(Flags, _LEFT_OUT), config, *_parameters_of_the_job()],
    }


def attach_metadata() -> dict[str, Any]:
    parameters = _parameters(AttachOptions, _LEFT_OUT | _LEFT_OUT_OF_ATTACH)
    return {
        "name": "Shardwright attach",
        "description": "Runs a function or a backbone over a data set, and attaches its outputs.",
        "parameters": [*parameters, *_parameters_of_the_job()],
    }


def _parameters(model: type[Options], left_out: set[str]) -> list[dict[str, Any]]:
    parameters = []
    for name, field in model.flags().items():
        if name not in left_out:
            # --weights also takes the word none.
            pattern = None if name == "weights" else _pattern(field)
            parameters.append(_parameter(name, _help(field), pattern, field.is_required()))
    return parameters


def _parameters_of_the_job() -> list[dict[str, Any]]:
    return [_parameter(name, *rest) for name, rest in _BESIDE_THE_MODEL.items()]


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
    for file, make in {"metadata.json": metadata, "attach_metadata.json": attach_metadata}.items():
        Path(__file__).with_name(file).write_text(json.dumps(make(), indent=2) + "\n")
