"""Defines the options that control how a job is submitted to Dataflow."""

from beam_pipeline.config.base import Options, group

_dataflow = group("Dataflow")


class SubmitOptions(Options):
    """The `--wait` and `--preflight` options."""

    wait: bool = _dataflow(
        True, "Wait for the Dataflow job to finish. With false, return as soon as it is submitted."
    )
    preflight: bool = _dataflow(
        True,
        "Check access to the buckets before submitting a Dataflow job. Turn this off if only the "
        "workers' account has access.",
    )
