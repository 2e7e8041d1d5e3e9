"""Time and device memory beside PyTorch. The contenders of a workload set up side by side, and are timed in turns.

A contender's memory is what the driver gets back when its process ends, with the context and the loaded code.
Neither framework's allocator returns memory before that, so it is the peak.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from models import WORKLOADS, seeded
from place import Place
from steps import ADAMW, ortclip_training, torch_training
from turns import Contender

import ortclip.torch

TIME_GOAL, MEMORY_GOAL = 0.8, 1.0
ROUNDS, TINY_ROUNDS = 7, 1
# Steps between two waits for the device, so that the host may run ahead as it does in training.
BURST, TINY_BURST = 8, 1
# For the first loss in 16 bits, or the first norm. It only shows that all run the same model.
SAME_RESULT = 2e-2
RELEASE_SECONDS = 1.0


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
        yield in_bursts(lambda: optimizer.step() or optimizer.report, lambda report: report.grad_norm, place)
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


def stopped(contender: Contender, place: Place) -> float:
    """Ends its process, and returns its memory in MiB. Without a GPU that is the host's."""
    before = place.free_megabytes()
    contender.stop()
    time.sleep(0 if place.tiny else RELEASE_SECONDS)
    return contender.rounds[-1]["memory"] if place.tiny else place.free_megabytes() - before


def against(ratio: float, goal: float) -> str:
    return f"{ratio:.2f} (goal {goal}: {'met' if ratio <= goal else 'MISSED'})"


def measure(workload: str, precision: str, place: Place, folder: Path) -> bool:
    command = [sys.executable, Path(__file__).parent, workload, "--precision", precision, *["--tiny"] * place.tiny]
    everyone = [Contender(name, [*command, "--serve", name], folder, {}) for name in CONTENDERS]
    running = [contender for contender in everyone if contender.wait_for_start().start]
    for contender in (contender for contender in everyone if contender not in running):
        contender.stop()
        print(f"| {workload} | {contender.name} | FAILED: {contender.refusal()} |", flush=True)
    for _ in range(TINY_ROUNDS if place.tiny else ROUNDS):
        for contender in running:
            contender.run_round()
    memory = {contender: stopped(contender, place) for contender in running}
    seconds = {contender: np.median(contender.seconds) / burst_length(place) for contender in running}
    peer = min((c for c in running if c.name != "ortclip"), key=seconds.__getitem__, default=None)
    passed = running == everyone
    for c in running:
        cells = [f"{seconds[c] * 1e3:.4g}", f"{memory[c]:.0f}", f"{c.start['first']:.0f}", "", ""]
        if peer and not abs(c.start["results"][0] / peer.start["results"][0] - 1) < SAME_RESULT:
            cells[3], passed = f"FAILED: its first result is {c.start['results'][0]}, unlike {peer.name}'s", False
        elif peer and c.name == "ortclip":
            cells[3:] = against(seconds[c] / seconds[peer], TIME_GOAL), against(memory[c] / memory[peer], MEMORY_GOAL)
        print(f"| {workload} | {c.name} | {' | '.join(cells)} |", flush=True)
    return passed


def compare(workloads: Sequence[str], precision: str, place: Place, folder: Path) -> bool:
    print(
        f"\n| Work, {precision} | Contender | ms | Peak MiB | Setup, s | Time ÷ the faster PyTorch's | Memory ÷ its |"
    )
    print("| --- " * 7 + "|", flush=True)
    passed = [measure(workload, precision, place, folder) for workload in workloads]
    return all(passed)
