"""A remote TPU cannot read this machine's disk. These checks come before it is connected to."""

import logging
import os
from typing import TypeVar

from beam_pipeline import storage
from beam_pipeline.config.training import BackboneOptions, DeviceOptions, TrainOptions
from beam_pipeline.errors import UsageError
from beam_pipeline.training import weights

_log = logging.getLogger(__name__)
_Options = TypeVar("_Options", bound=TrainOptions)


def _is_remote(options: DeviceOptions) -> bool:
    return options.tpu not in (None, "local")


def check_reachable(options: DeviceOptions, data: str, model_dir: str | None = None) -> None:
    if not _is_remote(options):
        return
    fixes = {
        "data": (data, f"Copy it (gcloud storage cp -r {data} gs://BUCKET/) and pass the copy"),
        "model_dir": (model_dir, "Pass a gs:// folder"),
    }
    problems = [
        f"The TPU {options.tpu!r} cannot reach --{flag} {path}, which is on this machine.\n{fix}."
        for flag, (path, fix) in fixes.items()
        if path and not storage.is_remote(path)
    ]
    if problems:
        raise UsageError("\n".join([*problems, "If this machine is the TPU VM, use --tpu local."]))


def with_reachable_weights(options: _Options) -> _Options:
    """The options, with local weights replaced by a copy in the model folder's bucket."""
    if not _is_remote(options) or not isinstance(options, BackboneOptions):
        return options
    paths = {}
    if options.backbone and weights.is_path(options.backbone):
        paths["backbone"] = options.backbone
    if options.weights and options.weights != weights.RANDOM:
        paths["weights"] = options.weights
    for flag, path in paths.items():
        if storage.is_remote(path):
            weights.files_at(path)
        else:
            folder = storage.join(options.model_dir, "pretrained")
            paths[flag] = weights.copy_into(os.path.abspath(os.path.expanduser(path)), folder)
            _log.info("Copied %s to %s, where the TPU can read it.", path, paths[flag])
    return options.model_copy(update=paths)
