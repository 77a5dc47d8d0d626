"""A timeline of a local conversion, which shows where cores are idle.

    python -m benchmarks.stages INPUT NEW_FOLDER [other flags of convert]

Each line is one stage of the graph. It gives the stage's start and length in seconds, the number of
cores that were busy, and the CPU seconds of the main process alone, which more cores do not shrink.
"""

import contextlib
import sys
import time
from typing import Any, NamedTuple

import psutil

# Shorter stages are added to one line at the end.
_SHORTEST_SECONDS = 0.05


class Moment(NamedTuple):
    seconds: float
    # The CPU time of the main process, and that of its children.
    own: float
    children: float

    @classmethod
    def now(cls) -> "Moment":
        process = psutil.Process()
        times = process.cpu_times()
        children = times.children_user + times.children_system
        for child in process.children():
            with contextlib.suppress(psutil.Error):
                children += sum(child.cpu_times()[:2])
        return cls(time.perf_counter(), time.process_time(), children)


class Timeline:
    def __init__(self) -> None:
        self._start = Moment.now()
        self._ends: list[tuple[str, Moment]] = []

    def end(self, stage: str) -> None:
        self._ends.append((stage, Moment.now()))

    def watch_runner(self) -> None:
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        execute = FnApiRunner._execute_bundle

        def timed(runner: Any, context: Any, bundle: Any, *rest: Any) -> Any:
            if not self._ends:
                self.end("start-up")
            result = execute(runner, context, bundle, *rest)
            labels = [transform.unique_name for transform in bundle.stage.transforms]
            self.end(", ".join(label.split("/")[-2] for label in labels if "ParDo(" in label))
            return result

        FnApiRunner._execute_bundle = timed

    def show(self) -> None:
        print("\n  from  takes  cores   main")
        before = self._start
        rest = 0.0
        for stage, after in self._ends:
            seconds = after.seconds - before.seconds
            own = after.own - before.own
            cores = (own + after.children - before.children) / seconds
            start = before.seconds - self._start.seconds
            if seconds < _SHORTEST_SECONDS:
                rest += seconds
            else:
                print(f"{start:6.2f} {seconds:6.2f} {cores:6.2f} {own:6.2f}  {stage}")
            before = after
        print(f"{'':6} {rest:6.2f} {'':13}  all shorter stages")
        print(f"{before.seconds - self._start.seconds:6.2f} {'':13} {before.own:6.2f}  in all")


def main() -> int:
    timeline = Timeline()
    from beam_pipeline import cli
    from beam_pipeline.encoding import allocator
    from beam_pipeline.pipeline import quick_import

    allocator.tune_process()
    quick_import.import_beam_for_local_run()
    timeline.watch_runner()
    status = cli.main(["convert", *sys.argv[1:], "--quiet"])
    timeline.end("the summary")
    timeline.show()
    return status


if __name__ == "__main__":
    sys.exit(main())
