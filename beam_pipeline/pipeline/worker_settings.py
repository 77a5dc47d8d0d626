"""Takes the billing project and the user's command to workers, which inherit neither.

They travel among the job's experiments, which may have any name. Beam imports this module as a
plugin when a worker starts.
"""

import base64
import json
import os

from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions, SetupOptions
from apache_beam.options.value_provider import RuntimeValueProvider

from beam_pipeline import stops
from beam_pipeline.storage import credentials

_BILLING_PROJECT = "shardwright_billing_project"
_COMMAND = "shardwright_command"


def send(options: PipelineOptions) -> None:
    """Adds the settings to a job's options."""
    settings = {}
    if project := credentials.billing_project():
        settings[_BILLING_PROJECT] = project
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
    for experiment in (RuntimeValueProvider.runtime_options or {}).get("experiments") or ():
        name, _, value = experiment.partition("=")
        if name == _BILLING_PROJECT:
            os.environ[credentials.BILLING_VARIABLE] = value
        elif name == _COMMAND:
            stops.set_command_of_job(stops.Command(*json.loads(base64.urlsafe_b64decode(value))))


_receive()
