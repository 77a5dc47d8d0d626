"""The `shardwright` command. A command's module is imported only when it runs."""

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

# Each is a module of this package with a `main(arguments)`.
COMMANDS = {
    "convert": "Turn images into balanced TFRecord shards.",
    "update": "Bring a data set up to date with its input.",
    "plan": "Show what convert would write, and write nothing.",
    "inspect": "Print what a data set holds.",
    "verify": "Check that a data set is whole and agrees with itself.",
    "audit": "Find copies, leaks, junk and likely wrong labels.",
    "diff": "Count what differs between two data sets.",
    "extract": "Write a data set's images as class folders, or as COCO.",
    "report": "Draw a data set as one HTML page.",
    "train": "Train a classifier, a VAE or a detector on the shards.",
    "evaluate": "Score a trained model on a labelled split.",
    "predict": "Write a trained model's answers for photos or a split.",
    "features": "Run a backbone over every record, and store its features.",
    "export": "Export a trained model for LiteRT or as a SavedModel.",
}
# What other tools call them.
_OTHER_NAMES = {
    "convert": ("build", "create", "make", "pack", "prepare", "run", "write"),
    "update": ("add", "append", "refresh", "sync"),
    "audit": ("clean", "dedup", "lint"),
    "diff": ("compare",),
    "plan": ("dry-run", "estimate", "preview"),
    "inspect": ("describe", "info", "list", "ls", "show", "stats"),
    "extract": ("dump", "unpack"),
    "verify": ("check", "validate"),
    "report": ("view", "visualize"),
    "train": ("fit", "finetune"),
    "evaluate": ("eval", "score", "test"),
    "predict": ("infer",),
}
_INTERRUPTED = 130
_SECONDS_TO_STOP = 1
_EXAMPLES = """\
examples:
  shardwright convert gs://bucket/photos gs://bucket/records --image_size 224
  shardwright inspect gs://bucket/records

`shardwright COMMAND --help` lists a command's options."""


def main(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    try:
        with stops.completing():
            _dispatch(list(arguments))
    except ShardwrightError as error:
        from beam_pipeline.tools.text import printable

        print(f"Error: {printable(error.message)}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except SystemExit as stop:  # From argparse, after --help or a flag of Beam's.
        return stop.code if isinstance(stop.code, int) else 1
    return 0


def run() -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(1)
    if status == _INTERRUPTED:
        _exit_interrupted()
    # Collecting Beam's modules one by one on the way out would take half a second.
    gc.freeze()
    sys.exit(status)


def _interrupt(*_: object) -> NoReturn:
    # Some libraries swallow the exception, or wait for their threads. Stopping is always safe.
    deadline = threading.Timer(_SECONDS_TO_STOP, _exit_interrupted)
    deadline.daemon = True
    deadline.start()
    # Beam turns an exception without a message into a RuntimeError.
    raise KeyboardInterrupt("interrupted")


def _exit_interrupted() -> NoReturn:
    os.write(2, f"Interrupted. {RUN_AGAIN}\n".encode())
    # Threads that wait on storage would hold up an ordinary exit.
    os._exit(_INTERRUPTED)


def _dispatch(arguments: list[str]) -> None:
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
    meant = {other: command for command, others in _OTHER_NAMES.items() for other in others}
    if close := difflib.get_close_matches(name, [*COMMANDS, *meant], n=1):
        return f"Did you mean {meant.get(close[0], close[0])}?"
    return f"The commands are {', '.join(COMMANDS)}."


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    return (
        "usage: shardwright COMMAND [options]\n\n"
        "Images in a folder or a bucket to balanced TFRecord shards, and on to a TPU.\n\n"
        f"commands:\n{commands}\n\n{_EXAMPLES}"
    )
