"""The options of `convert` that are about handing a job to Dataflow."""

from beam_pipeline.config.base import Options, group

_dataflow = group("Dataflow")


class SubmitOptions(Options):
    wait: bool = _dataflow(True, "Wait for the Dataflow job. With false, return once it is made.")
    preflight: bool = _dataflow(
        True,
        "Try the buckets before a Dataflow job is made. Turn it off if only the workers' "
        "account may use them.",
    )
