"""Where a local conversion's time goes: seconds and busy cores in each phase.

python -m benchmarks.stages --input PHOTOS --output NEW_FOLDER [other flags of convert]
"""

import os
import sys
import time
from collections import Counter
from typing import Any

_BEFORE_ENCODING = "listing, parsing, joining and ordering"
# Of the phases that a fused stage takes part in, it counts for the first in this table.
_PHASES = {
    "EncodeUnits/Encode": "encoding",
    "WriteShards/Stage": "copying parts to shards",
    "Publish": "publishing",
    "/Order/": _BEFORE_ENCODING,
    "/Select/": _BEFORE_ENCODING,
    "ReadSamples": _BEFORE_ENCODING,
    "Deduplicate": "duplicates and totals",
    "": "other stages",
}


class Clock:
    def __init__(self) -> None:
        self.seconds, self.cpu_seconds = Counter[str](), Counter[str]()
        self._last = self._now()

    @staticmethod
    def _now() -> tuple[float, float]:
        return time.perf_counter(), sum(os.times()[:4])

    def charge(self, phase: str) -> None:
        """All the time since the last call."""
        before, self._last = self._last, self._now()
        self.seconds[phase] += self._last[0] - before[0]
        self.cpu_seconds[phase] += self._last[1] - before[1]


def time_stages(clock: Clock) -> None:
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    execute = FnApiRunner._execute_bundle

    def timed(runner: Any, context: Any, bundle: Any, *rest: Any) -> Any:
        if not clock.seconds:
            clock.charge("start-up")
        result = execute(runner, context, bundle, *rest)
        names = " ".join(transform.unique_name for transform in bundle.stage.transforms)
        clock.charge(next(phase for step, phase in _PHASES.items() if step in names))
        return result

    FnApiRunner._execute_bundle = timed


def main() -> int:
    clock = Clock()
    from beam_pipeline import cli
    from beam_pipeline.encoding import allocator

    allocator.tune_process()
    time_stages(clock)
    status = cli.main(["convert", *sys.argv[1:]])
    print()
    for phase, seconds in clock.seconds.items():
        print(f"{seconds:6.1f} s {clock.cpu_seconds[phase] / seconds:4.1f} cores  {phase}")
    return status


if __name__ == "__main__":
    sys.exit(main())
