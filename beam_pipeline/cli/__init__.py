"""Implements the `shardwright` command, with one module for each subcommand.

A subcommand's module is imported only when that subcommand runs.
"""

import difflib
import gc
import importlib
import os
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

import beam_pipeline
from beam_pipeline import stops
from beam_pipeline.errors import RUN_AGAIN, ShardwrightError, UsageError

# The summary of each command. A command is a module of this package with a `main(arguments)`.
COMMANDS = {
    "convert": "Turn images into balanced TFRecord shards.",
    "update": "Bring a data set up to date with its input.",
    "attach": "Add columns, such as scores or embeddings, to a data set.",
    "plan": "Show what convert would write, and write nothing.",
    "inspect": "Print what a data set holds.",
    "verify": "Check that a data set is complete and consistent.",
    "audit": "Find duplicates, leaks, flawed images and likely wrong labels.",
    "diff": "Count what differs between two data sets.",
    "extract": "Write a data set's images as class folders, or as COCO.",
    "report": "Summarize a data set as one HTML page.",
    "bench": "Measure how fast this machine makes batches, and what limits it.",
    "train": "Train a classifier, a VAE or a detector on the shards.",
    "evaluate": "Score a trained model on a labelled split.",
    "predict": "Write a trained model's predictions for images or a split.",
    "features": "Run a backbone over every record, and store its features.",
    "export": "Export a trained model for LiteRT or as a SavedModel.",
}
# The names that other tools give to each command. They are only used for suggestions.
_SYNONYMS = {
    "convert": ("build", "create", "make", "pack", "prepare", "run", "write"),
    "update": ("add", "append", "refresh", "sync"),
    "attach": ("embed", "join"),
    "audit": ("clean", "dedup", "lint"),
    "diff": ("compare",),
    "plan": ("dry-run", "estimate", "preview"),
    "inspect": ("describe", "info", "list", "ls", "show", "stats"),
    "extract": ("dump", "unpack"),
    "verify": ("check", "validate"),
    "report": ("view", "visualize"),
    "bench": ("benchmark", "profile", "speed"),
    "train": ("fit", "finetune"),
    "evaluate": ("eval", "score", "test"),
    "predict": ("infer",),
}
_INTERRUPTED_STATUS = 130
# How long the process may take to stop by itself after Ctrl-C, before it is ended by force.
_SECONDS_TO_STOP = 1
_EXAMPLES = """\
examples:
  shardwright convert gs://bucket/photos gs://bucket/records --image_size 224
  shardwright inspect gs://bucket/records

`shardwright COMMAND --help` lists a command's options."""


def main(arguments: Sequence[str]) -> int:
    """Runs one command, prints any expected error, and returns the exit status."""
    try:
        with stops.completing():
            _dispatch(list(arguments))
    except ShardwrightError as error:
        from beam_pipeline.tools.text import printable

        print(f"Error: {printable(error.message)}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except SystemExit as exit_request:  # argparse raises it after --help or a bad Beam flag.
        return exit_request.code if isinstance(exit_request.code, int) else 1
    return 0


def run() -> NoReturn:
    """Runs the command in `sys.argv` as the program's entry point, and exits the process."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(1)
    if status == _INTERRUPTED_STATUS:
        _exit_interrupted()
    # Without this, garbage-collecting Beam's modules at exit would take half a second.
    gc.freeze()
    sys.exit(status)


def _handle_interrupt(*_: object) -> NoReturn:
    # Some libraries swallow KeyboardInterrupt or wait for their threads, so a timer ends the
    # process by force. It is safe to end a run at any point.
    deadline = threading.Timer(_SECONDS_TO_STOP, _exit_interrupted)
    deadline.daemon = True
    deadline.start()
    # Beam turns an exception without a message into a RuntimeError.
    raise KeyboardInterrupt("interrupted")


def _exit_interrupted() -> NoReturn:
    os.write(2, f"Interrupted. {RUN_AGAIN}\n".encode())
    # Threads that wait on storage would hold up an ordinary exit.
    os._exit(_INTERRUPTED_STATUS)


def _dispatch(arguments: list[str]) -> None:
    """Runs the command that the first argument names, or prints the help or the version.

    Raises `UsageError` for any other first argument, or for none.
    """
    name = arguments[0] if arguments else ""
    if name in ("-h", "--help", "help"):
        print(_overview())
    elif name == "--version":
        print(f"shardwright {beam_pipeline.__version__}")
    elif name in COMMANDS:
        importlib.import_module(f"{__name__}.{name}").main(arguments[1:])
    elif name.startswith("--input") or "/" in name or os.path.exists(name):
        raise UsageError(
            f"Name a command first, as in: shardwright convert {shlex.join(arguments)}"
        )
    elif not name or name.startswith("-"):
        raise UsageError(f"Name a command first.\n\n{_overview()}")
    else:
        raise UsageError(f"Unknown command {name}. {_suggestion(name.lower())}")


def _suggestion(name: str) -> str:
    """Returns a sentence that names the closest command, or all commands if none is close."""
    command_by_synonym = {}
    for command, synonyms in _SYNONYMS.items():
        for synonym in synonyms:
            command_by_synonym[synonym] = command
    matches = difflib.get_close_matches(name, [*COMMANDS, *command_by_synonym], n=1)
    if not matches:
        return f"The commands are {', '.join(COMMANDS)}."
    closest = matches[0]
    return f"Did you mean {command_by_synonym.get(closest, closest)}?"


def _overview() -> str:
    """Returns the text of `shardwright --help`: the usage, the commands and some examples."""
    commands = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    return (
        "usage: shardwright COMMAND [options]\n\n"
        "Turns images in a folder or a bucket into balanced TFRecord shards, and trains on them."
        "\n\n"
        f"commands:\n{commands}\n\n{_EXAMPLES}"
    )
