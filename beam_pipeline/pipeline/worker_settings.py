"""Passes storage settings and the user's command to remote workers, which inherit neither.

The settings travel as Beam "experiments", because an experiment may have any name. Beam imports
this module as a plugin when a worker starts, and the import applies them. Everyone who can see the
job can read its experiments, so no secret may be sent this way.
"""

import base64
import json
import os
import re

from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions, SetupOptions
from apache_beam.options.value_provider import RuntimeValueProvider

from beam_pipeline import stops
from beam_pipeline.storage import credentials

# These two map the name of an experiment to the environment variable that it carries.
_BILLING_VARIABLES = {"shardwright_billing_project": credentials.BILLING_VARIABLE}
_PUBLIC_S3_VARIABLES = {
    f"shardwright_{variable.lower()}": variable
    for variable in ("AWS_SKIP_SIGNATURE", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL")
}
_COMMAND_EXPERIMENT = "shardwright_command"


def send(options: PipelineOptions) -> None:
    """Adds this process's settings to a job's options, and this module to the job's plugins."""
    variables = dict(_BILLING_VARIABLES)
    if credentials.is_s3_unsigned():
        variables |= _PUBLIC_S3_VARIABLES
    settings = {}
    for name, variable in variables.items():
        if os.environ.get(variable):
            # Remove the user name and password that a URL may hold before an @.
            settings[name] = re.sub("//.*@", "//", os.environ[variable])
    # With the command, a worker's stop can suggest complete commands even if no caller waits for
    # the job.
    command = stops.current_command()
    if command:
        settings[_COMMAND_EXPERIMENT] = _encode_command(command)
    for name, value in settings.items():
        options.view_as(DebugOptions).add_experiment(f"{name}={value}")
    if settings:
        setup = options.view_as(SetupOptions)
        setup.beam_plugins = sorted({*(setup.beam_plugins or ()), __name__})


def _encode_command(command: stops.Command) -> str:
    """Returns the command in Base64, because Beam would split an experiment at its commas."""
    text = json.dumps(command.as_typed())
    return base64.urlsafe_b64encode(text.encode()).decode()


def _decode_command(encoded: str) -> stops.Command:
    return stops.Command(*json.loads(base64.urlsafe_b64decode(encoded)))


def _receive() -> None:
    """Applies the settings that `send` put into the job's options, if this is a worker."""
    variables = _BILLING_VARIABLES | _PUBLIC_S3_VARIABLES
    job_options = RuntimeValueProvider.runtime_options or {}
    for experiment in job_options.get("experiments") or ():
        name, _, value = experiment.partition("=")
        if name in variables:
            os.environ[variables[name]] = value
        elif name == _COMMAND_EXPERIMENT:
            stops.set_command_of_job(_decode_command(value))


_receive()
