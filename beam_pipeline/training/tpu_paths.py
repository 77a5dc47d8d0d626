"""Makes sure that a remote TPU can read a run's files, before the run connects to it.

A remote TPU cannot read this machine's disk.
"""

import logging
import os
from typing import TypeVar

from beam_pipeline import storage
from beam_pipeline.config.training import BackboneOptions, DeviceOptions, TrainOptions
from beam_pipeline.errors import UsageError
from beam_pipeline.training import weights

_log = logging.getLogger(__name__)
_Options = TypeVar("_Options", bound=TrainOptions)


def _uses_remote_tpu(options: DeviceOptions) -> bool:
    return options.tpu not in (None, "local")


def check_reachable(options: DeviceOptions, data: str, model_dir: str | None = None) -> None:
    """Raises `UsageError` if the TPU is remote and the data or the model's folder is local."""
    if not _uses_remote_tpu(options):
        return
    paths_and_fixes = {
        "data": (data, f"Copy it (gcloud storage cp -r {data} gs://BUCKET/) and pass the copy"),
        "model_dir": (model_dir, "Pass a gs:// folder"),
    }
    problems = []
    for flag, (path, fix) in paths_and_fixes.items():
        if path and not storage.is_remote(path):
            problems.append(
                f"The TPU {options.tpu!r} cannot reach --{flag} {path}, which is on this machine."
                f"\n{fix}."
            )
    if problems:
        raise UsageError("\n".join([*problems, "If this machine is the TPU VM, use --tpu local."]))


def with_reachable_weights(options: _Options) -> _Options:
    """Copies local weights into the model's folder if the TPU is remote.

    Returns the options, with the path of the copy in place of each local path.
    """
    if not _uses_remote_tpu(options) or not isinstance(options, BackboneOptions):
        return options
    paths = {}
    if options.backbone and weights.is_path(options.backbone):
        paths["backbone"] = options.backbone
    if options.weights and options.weights != weights.RANDOM:
        paths["weights"] = options.weights
    for flag, path in paths.items():
        if storage.is_remote(path):
            weights.list_files(path)  # This raises an error if there are none.
        else:
            folder = storage.join(options.model_dir, "pretrained")
            paths[flag] = weights.copy_into(os.path.abspath(os.path.expanduser(path)), folder)
            _log.info("Copied %s to %s, where the TPU can read it.", path, paths[flag])
    return options.model_copy(update=paths)
