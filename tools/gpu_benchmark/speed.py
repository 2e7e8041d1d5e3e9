"""Time and device memory beside PyTorch. All contenders set up side by side, and are then timed in turns.

A contender's memory is what the driver gets back when its process ends, with the context and the loaded code.
Neither framework's allocator returns memory before that, so it is the peak.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from kernel_times import Launch, busy_time, launches_of, table
from models import WORKLOADS, seeded
from place import Place
from report import Report
from steps import ADAMW, ortclip_training, torch_training
from tiles import prefer
from turns import Contender, serve

import ortclip.torch

TIME_GOAL, MEMORY_GOAL = 0.8, 1.0
ROUNDS, TINY_ROUNDS = 7, 1
# Steps between two waits for the device, so that the host may run ahead as it does in training.
BURST, TINY_BURST = 8, 1
# For the first loss in 16 bits, or the first norm. It only shows that all run the same model.
SAME_RESULT = 2e-2
RELEASE_SECONDS = 0.5
# A contender takes about this many while it sets up.
CORES_EACH = 1.25


def burst_length(place: Place) -> int:
    return TINY_BURST if place.tiny else BURST


def in_bursts(step: Callable[[], Any], number_in: Callable[[Any], float], place: Place) -> Callable[[], float]:
    def burst() -> float:
        results = [step() for _ in range(burst_length(place))]
        place.synchronize()
        if getattr(results[-1], "skipped", False):
            raise ortclip.Error("A step was skipped, so its time would flatter us.")
        return number_in(results[0])

    return burst


def parameters_with_gradients(place: Place) -> list[torch.Tensor]:
    parameters = list(seeded(WORKLOADS["optimizer"][place.tiny])[0].to(place.device).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def ortclip_stages(workload: str, precision: str, place: Place) -> Iterator[Any]:
    yield
    if workload == "optimizer":  # unlike a Trainer, this reads gradients that are on the device already
        optimizer = ortclip.torch.AdamW(parameters_with_gradients(place), max_norm=1.0, **ADAMW)
        yield in_bursts(optimizer.step, lambda _: optimizer.report.grad_norm, place)
    _, step = ortclip_training(seeded(WORKLOADS[workload][place.tiny]), precision, place.provider, dynamic=False)
    yield in_bursts(step, lambda report: report.loss, place)


def torch_stages(workload: str, precision: str, place: Place, *, compiled: bool) -> Iterator[Any]:
    yield
    torch.backends.cudnn.benchmark = True
    compiler = ("aot_eager" if place.tiny else "inductor") if compiled else None
    if workload != "optimizer":
        step = torch_training(seeded(WORKLOADS[workload][place.tiny]), precision, place.device, compiler)
        yield in_bursts(step, float, place)
    parameters = parameters_with_gradients(place)
    optimizer = torch.optim.AdamW(parameters, fused=not compiled, **ADAMW)  # the compiler fuses the plain one itself

    def update() -> torch.Tensor:
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return norm

    yield in_bursts(torch.compile(update, backend=compiler) if compiled else update, float, place)


CONTENDERS = {
    "ortclip": ortclip_stages,
    "eager": partial(torch_stages, compiled=False),
    "compile": partial(torch_stages, compiled=True),
}


def contend(name: str, workload: str, precision: str, place: Place, folder: Path) -> None:
    """One contender's process. Any other name than those above is ortclip with those tile sizes."""
    if name not in CONTENDERS:
        prefer(name)
    stages, last = CONTENDERS.get(name, ortclip_stages)(workload, precision, place), []
    serve(last.append(stage) or stage for stage in stages)
    launches = [] if place.tiny else launches_of(last[-1])
    Path(folder, f"{workload}-{name}.json").write_text(json.dumps(launches))


def stopped(contender: Contender, place: Place) -> float:
    """Ends its process, and returns its memory in MiB. Without a GPU that is the host's."""
    before = place.free_megabytes()
    contender.stop()
    time.sleep(0 if place.tiny else RELEASE_SECONDS)
    return contender.rounds[-1]["memory"] if place.tiny else place.free_megabytes() - before


def against(ratio: float, goal: float) -> str:
    return f"{ratio:.2f} (goal {goal}: {'met' if ratio <= goal else 'MISSED'})"


def started(workload: str, name: str, precision: str, place: Place, folder: Path) -> Contender:
    options = ["--precision", precision, "--output", folder, "--serve", name, *["--tiny"] * place.tiny]
    return Contender(f"{workload}-{name}", [sys.executable, Path(__file__).parent, workload, *options], folder, {})


def measure(workload: str, everyone: dict[str, Contender], place: Place, report: Report) -> bool:
    running = {name: contender for name, contender in everyone.items() if contender.start}
    for name in everyone.keys() - running.keys():
        everyone[name].stop()
        report.row([workload, name, f"FAILED: {everyone[name].refusal()}"])
    for _ in range(TINY_ROUNDS if place.tiny else ROUNDS):
        for contender in running.values():
            contender.run_round()
    memory = {name: stopped(contender, place) for name, contender in running.items()}
    seconds = {name: np.median(contender.seconds) / burst_length(place) for name, contender in running.items()}
    peer = min((name for name in ("eager", "compile") if name in running), key=seconds.__getitem__, default=None)
    passed = running == everyone
    for name, contender in running.items():
        path = Path(report.folder, f"{contender.name}.json")
        launches = [Launch(*fields) for fields in json.loads(path.read_text())]
        path.with_suffix(".md").write_text("\n".join(table(launches, BURST)), encoding="utf-8")
        first, busy = contender.start["results"][0], busy_time(launches) / BURST / 1e3
        cells = [f"{seconds[name] * 1e3:.4g}", f"{busy:.4g}", f"{memory[name]:.0f}", f"{contender.start['first']:.0f}"]
        if peer and not abs(first / running[peer].start["results"][0] - 1) < SAME_RESULT:
            cells, passed = [*cells, f"FAILED: its first result is {first}, unlike {peer}'s"], False
        elif peer and name not in ("eager", "compile"):
            cells += (
                against(seconds[name] / seconds[peer], TIME_GOAL),
                against(memory[name] / memory[peer], MEMORY_GOAL),
            )
        report.row([workload, name, *cells, "", ""][:8])
    return passed


def compare(workloads: Sequence[str], names: Sequence[str], precision: str, place: Place, report: Report) -> bool:
    """As many workloads set up at once as the cores allow. Nothing sets up while another is timed."""
    ratios = "Time ÷ the faster PyTorch's", "Memory ÷ its"
    report.header(f"Work, {precision}", "Contender", "ms", "GPU busy, ms", "Peak MiB", "Setup, s", *ratios)
    at_once, passed = max(int((os.cpu_count() or 1) / CORES_EACH / len(names)), 1), True
    for first in range(0, len(workloads), at_once):
        group = {
            workload: {name: started(workload, name, precision, place, report.folder) for name in names}
            for workload in workloads[first : first + at_once]
        }
        for contender in (contender for everyone in group.values() for contender in everyone.values()):
            contender.wait_for_start()
        for workload, everyone in group.items():
            passed &= measure(workload, everyone, place, report)
    return passed
