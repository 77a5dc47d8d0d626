"""Takes the buckets' settings and the user's command to workers, which inherit neither.

They travel among the job's experiments, which may have any name. Beam imports this module as a
plugin when a worker starts. Everyone who can see the job can read them, so none is a secret.
"""

import base64
import json
import os
import re

from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions, SetupOptions
from apache_beam.options.value_provider import RuntimeValueProvider

from beam_pipeline import stops
from beam_pipeline.storage import credentials

# The experiment that carries each environment variable.
_BILLING = {"shardwright_billing_project": credentials.BILLING_VARIABLE}
_PUBLIC_S3 = {
    f"shardwright_{variable.lower()}": variable
    for variable in ("AWS_SKIP_SIGNATURE", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL")
}
_COMMAND = "shardwright_command"


def send(options: PipelineOptions) -> None:
    """Adds the settings to a job's options."""
    variables = _BILLING | (_PUBLIC_S3 if credentials.is_s3_unsigned() else {})
    settings = {}
    for name, variable in variables.items():
        if os.environ.get(variable):
            # An address may hold a password, before an @.
            settings[name] = re.sub("//.*@", "//", os.environ[variable])
    # With it, the error of a job that nobody waits for has complete commands.
    if command := stops.current_command():
        settings[_COMMAND] = _packed(command)
    for name, value in settings.items():
        options.view_as(DebugOptions).add_experiment(f"{name}={value}")
        setup = options.view_as(SetupOptions)
        setup.beam_plugins = sorted({*(setup.beam_plugins or ()), __name__})


def _packed(command: stops.Command) -> str:
    """Beam splits an experiment at its commas, so the command goes in Base64."""
    text = json.dumps(command.as_typed())
    return base64.urlsafe_b64encode(text.encode()).decode()


def _receive() -> None:
    variables = _BILLING | _PUBLIC_S3
    for experiment in (RuntimeValueProvider.runtime_options or {}).get("experiments") or ():
        name, _, value = experiment.partition("=")
        if name in variables:
            os.environ[variables[name]] = value
        elif name == _COMMAND:
            stops.set_command_of_job(stops.Command(*json.loads(base64.urlsafe_b64decode(value))))


_receive()
