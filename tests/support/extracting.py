"""Runs `extract`, and the commands that it prints."""

import json
import shlex


def run_printed(cli, command, new=None):
    """Runs a command that `extract` printed, with `new` in place of NEW."""
    _, *words = shlex.split(command)
    done = cli(*(new if word == "NEW" else word for word in words))
    assert done.returncode == 0, (command, done.stderr)


def extracted(cli, folder, output, *flags):
    """Runs `extract`, and returns what it prints with `--json`."""
    done = cli("extract", folder, "--output", output, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
