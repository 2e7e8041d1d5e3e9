"""The time of each kernel in a step, from PyTorch's profiler, which sees every launch of the process."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class Launch(NamedTuple):
    name: str
    blocks: str
    # In microseconds.
    start: float
    duration: float


def launches_of(run: Callable[[], object]) -> list[Launch]:
    """`run` must wait for the device."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") in DEVICE_WORK]
    return [
        Launch(event["name"], "×".join(map(str, event["args"].get("grid", ()))), event["ts"], event["dur"])
        for event in sorted(events, key=lambda event: event["ts"])
    ]


def busy_time(launches: Iterable[Launch]) -> float:
    """Of the kernels alone: the step's time if neither the host nor the batch's copy held them up."""
    return sum(launch.duration for launch in launches if not launch.name.startswith("Memcpy HtoD"))


def table(launches: Iterable[Launch], steps: int) -> Iterator[str]:
    """The costliest kernel first."""
    durations = defaultdict(list)
    for launch in launches:
        durations[launch.name, launch.blocks].append(launch.duration)
    yield "| Kernel | Blocks | Launches a step | µs each | µs a step |\n" + "| --- " * 5 + "|"
    for (name, blocks), each in sorted(durations.items(), key=lambda item: -sum(item[1])):
        figures = f"{len(each) / steps:g} | {sum(each) / len(each):.1f} | {sum(each) / steps:.0f}"
        yield f"| `{name[:90]}` | {blocks} | {figures} |"
    yield f"| All | | | | {sum(map(sum, durations.values())) / steps:.0f} |"
