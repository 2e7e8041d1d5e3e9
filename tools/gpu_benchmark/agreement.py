"""Holds every generated kernel to its body, and whole steps to PyTorch in float64."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from models import CHECKED, Case, seeded
from place import Place
from report import Report
from steps import DTYPES, ortclip_training, torch_training

STEPS, INTERPRETED_STEPS = 10, 2
FLOAT32_LIMIT = 1e-4
# Two sound ways of rounding differ about equally from the truth, and chance decides which is closer.
PEER_FACTOR = 1.5
MOST_PROCESSES = 12


class Run(NamedTuple):
    losses: np.ndarray
    # From their first values to their last, as one vector.
    moves: np.ndarray

    def errors(self, exact: "Run") -> tuple[float, float]:
        worst_loss = np.abs(self.losses / exact.losses - 1).max()
        return float(worst_loss), float(np.linalg.norm(self.moves - exact.moves) / np.linalg.norm(exact.moves))


def weights_of(case: Case) -> dict[str, np.ndarray]:
    return {name: p.detach().cpu().double().numpy().copy() for name, p in case[0].named_parameters()}


def run(step: Callable[[], float], weights: Callable[[], Mapping[str, np.ndarray]], first: Case, steps: int) -> Run:
    losses, last = [float(step()) for _ in range(steps)], weights()
    return Run(np.array(losses), np.concatenate([(last[name] - w).ravel() for name, w in weights_of(first).items()]))


def errors(model: str, precision: str, place: Place) -> tuple[tuple[float, float], tuple[float, float]]:
    """Ours, and those of PyTorch on the same device in the same precision."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    first, ours, theirs, (module, x, labels) = (seeded(CHECKED[model]) for _ in range(4))
    wide = module.double(), x.double() if x.is_floating_point() else x, labels
    steps = INTERPRETED_STEPS if place.interpreted else STEPS
    exact = run(torch_training(wide, "fp32", "cpu"), lambda: weights_of(wide), first, steps)
    peer = run(torch_training(theirs, precision, place.device), lambda: weights_of(theirs), first, steps)
    trainer, step = ortclip_training(ours, precision, place.provider, dynamic=True)
    return run(lambda: step().loss, trainer.weights, first, steps).errors(exact), peer.errors(exact)


def row(model: str, precision: str, place: Place) -> tuple[list[str], bool]:
    try:
        ours, theirs = errors(model, precision, place)
    except Exception as error:  # the other rows are still worth having
        return [f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}"], False
    # A weight's rounding to float32 is a large part of a small move, so for moves PyTorch's error always counts.
    limits = np.maximum(FLOAT32_LIMIT, [torch.finfo(DTYPES[precision]).eps, PEER_FACTOR * theirs[1]])
    agrees = bool(np.all(ours <= limits))  # NaN fails
    pairs = (f"{own:.1e} ({peer:.1e})" for own, peer in zip(ours, theirs, strict=True))
    return ["not generated" if place.provider == "cpu" else "agree", *pairs, "agree" if agrees else "FAILED"], agrees


def check(place: Place, report: Report) -> bool:
    report.header("Model", "Precision", "Kernels", "Error of the losses (PyTorch's)", "Of the weights' moves", "Steps")
    passed = True
    with ProcessPoolExecutor(min(MOST_PROCESSES, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        jobs = {(model, kind): pool.submit(row, model, kind, place) for model in CHECKED for kind in DTYPES}
        for (model, precision), job in jobs.items():
            cells, agrees = job.result()
            report.row([model, precision, *cells])
            passed &= agrees
    return passed
