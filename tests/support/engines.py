"""Runs the command on engines whose workers exchange elements over gRPC.

Beam's own servers listen on every interface and have no option for that, so as a script this starts
the command with gRPC's wildcard address replaced. Prism is another program, and gets a `Network`.
"""

import contextlib
import os
import signal
import subprocess
import sys
from importlib import metadata

from tests.support.cloud import CHECKOUT

PRISM = CHECKOUT / f".cache/prism/{metadata.version('apache-beam')}/prism"
COMMAND = [sys.executable, "-m", "tests.support.engines"]
_LOOPBACK_ALONE = ["unshare", "--map-root-user", "--net", "sh", "-c"]


class Processes(contextlib.ExitStack):
    """Each is in a group of its own, which ends with the block."""

    prefix = ()

    def start(self, *command):
        process = subprocess.Popen(
            [*self.prefix, *map(str, command)],
            cwd=CHECKOUT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.enter_context(process)
        self.callback(_end_group, process)
        return process

    def run(self, *command):
        return outcome(self.start(*command))


class Network(Processes):
    """They share a network namespace that has only loopback."""

    def __enter__(self):
        holder = self.start(*_LOOPBACK_ALONE, "ip link set lo up && echo up && exec sleep 3600")
        assert holder.stdout.readline() == "up\n"
        self.prefix = ["nsenter", f"--target={holder.pid}", "-U", "-n", "--preserve-credentials"]
        return self

    @staticmethod
    def why_not():
        """Empty if there can be one here."""
        try:
            tried = subprocess.run([*_LOOPBACK_ALONE, "ip link set lo up"], capture_output=True)
        except OSError as error:
            return str(error)
        return tried.stderr.decode().strip() if tried.returncode else ""


def outcome(process):
    printed = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, *printed)


def _end_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    import grpc._server

    from beam_pipeline.cli import console, run
    from beam_pipeline.pipeline import progress_markers

    bind = grpc._server._Server.add_insecure_port
    grpc._server._Server.add_insecure_port = lambda server, address: bind(
        server, address.replace("[::]", "127.0.0.1")
    )
    # These runs are too short for the usual pace.
    progress_markers._MIN_POLL_SECONDS, progress_markers._POLLING_TIME_FRACTION = 0.02, 1
    console._Reporter.show_progress = lambda _, done, total: print(f"Progress: {done} of {total}")
    run()
