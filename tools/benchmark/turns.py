"""Contenders take turns, each in a process of its own. One runs a round of steps for each line that it is sent."""

import ctypes
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

SETTLING_SECONDS = 0.05  # until the last one's threads stop spinning
ROUND_SECONDS = 0.3


class Contender:
    """The side that asks. `command` calls `serve`."""

    def __init__(self, name: str, command: Sequence[Any], folder: Path, environment: Mapping[str, str]) -> None:
        self.name, self._log = name, Path(folder, f"{name}.log")
        self.start: dict[str, Any] | None = None
        self.rounds: list[dict[str, float]] = []
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**os.environ, **environment},
            )

    def wait_for_start(self) -> "Contender":
        self.start = json.loads(self._process.stdout.readline() or "null")
        return self

    def refusal(self) -> str:
        return [*self._log.read_text().strip().splitlines()[-1:], "it crashed"][0]

    def run_round(self) -> None:
        print(file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            sys.exit(f"{self.name} stopped: {self.refusal()}")
        self.rounds.append(json.loads(reply))
        time.sleep(SETTLING_SECONDS)

    def stop(self) -> None:
        self._process.communicate()

    @property
    def seconds(self) -> np.ndarray:
        return np.array([one["seconds"] for one in self.rounds])


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def settled() -> float:
    """The resident size, once all that is free has gone back to the system."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return megabytes("VmRSS")


def timed(step: Callable[[], float]) -> tuple[float, float]:
    getattr(step, "prepare", lambda: None)()
    start = time.perf_counter()
    result = step()
    return time.perf_counter() - start, result


def serve(stages: Iterator[Any]) -> None:
    """`stages` imports what it needs and yields, so that its memory is counted from there. Then it yields its step."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print is no reply
    next(stages)
    baseline, start = megabytes("VmRSS"), time.perf_counter()
    step = next(stages)
    setup = time.perf_counter() - start
    idle = settled() - baseline
    first, result = timed(step)
    results = [result, *(timed(step)[1] for _ in range(2))]
    # The peak is that of training, not of setting up.
    settled()
    Path("/proc/self/clear_refs").write_text("5")
    print(json.dumps({"first": setup + first, "idle": idle, "results": results}), file=replies, flush=True)
    for _ in sys.stdin:
        times = [timed(step)[0]]
        while sum(times) < ROUND_SECONDS:
            times.append(timed(step)[0])
        reply = {"seconds": statistics.median(times), "memory": megabytes("VmHWM") - baseline}
        print(json.dumps(reply), file=replies, flush=True)
