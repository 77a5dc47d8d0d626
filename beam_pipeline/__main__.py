"""Runs the `shardwright` command for `python -m beam_pipeline`."""

from beam_pipeline.cli import run

if __name__ == "__main__":
    run()
