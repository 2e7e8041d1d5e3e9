"""Compares a step's gradients with central differences of its loss.

The runtime has no float64 kernels for common operators, so the loss is rounded to float32, and ReLU makes it kinked.
No one step size is right under both. So several are tried, and a verdict needs evidence: a step that agrees, or two
steps that agree with each other, well above the rounding noise and away from any kink, on a different slope.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ortclip.files import Array
from ortclip.inspection.check.trial import SMALLEST_SCALE, GradientRun, signs

TOLERANCE = 0.01
# Relative to the size of a parameter's elements, in the order in which they are tried.
_STEPS = tuple(1e-2 * 4.0**power for power in (0, -1, 1, -2, -3, 2, -4, -5))


@dataclass(frozen=True)
class GradientCheck:
    parameter: str
    # "agrees", "differs", or "unresolved" where rounding or kinks hide the slope.
    verdict: str
    # The relative difference. None if unresolved.
    error: float | None


@dataclass(frozen=True)
class _Difference:
    """One central difference. All but `step` are changes of the loss."""

    step: float
    measured: float
    predicted: float
    # What a gradient of this norm typically changes along this direction.
    typical: float
    # The second difference. At a kink it is as large as the error that the kink causes.
    bend: float

    @property
    def gap(self) -> float:
        return abs(self.measured - self.predicted)

    @property
    def size(self) -> float:
        return max(abs(self.measured), abs(self.predicted), self.typical)


def compare_gradients(
    trial: GradientRun, notes: list[str], progress: Callable[[Sequence[str]], Iterable[str]]
) -> list[GradientCheck]:
    step = trial.step
    if step.signature.own_gradients and not step.signature.evaluation.losses:
        notes.append("The gradients were not compared: the graph outputs no loss.")
        return []

    loss = _LossSurface(trial)
    if abs(loss.at({}) - loss.centre) > 1e-5 * abs(loss.centre):
        notes.append("The gradients were not compared: the loss differs from run to run on the same batch.")
        return []
    noise = loss.rounding_noise()
    return [loss.compare(name, noise) for name in progress(step.parameters)]


class _LossSurface:
    """The loss as a function of the parameters, near the trial's point."""

    def __init__(self, trial: GradientRun) -> None:
        self._point, self._gradients, self._random = trial.point, trial.gradients, np.random.default_rng(0)
        self._forward = trial.computing([trial.step.signature.cut.loss])
        self.centre = self.at({})

    def at(self, changes: Mapping[str, Array]) -> float:
        return float(self._forward({**self._point, **changes})[0])

    def rounding_noise(self) -> float:
        """How far the loss jumps when the parameters move by their last bits."""
        point, jumps = self._point, [float(np.spacing(np.float32(abs(self.centre))))]
        for _ in range(4):
            shaken = {n: point[n] * (1 + 2.0**-22 * signs(point[n].shape, self._random)) for n in self._gradients}
            jumps.append(abs(self.at(shaken) - self.centre))
        return 4 * max(jumps)

    def compare(self, name: str, noise: float) -> GradientCheck:
        """The gradient's own direction shows a wrong size best, and a random one shows what it leaves out."""
        weight, gradient = self._point[name], self._gradients[name].astype(np.float64)
        scale = max(float(np.linalg.norm(weight)) / weight.size**0.5, SMALLEST_SCALE)
        norm = float(np.linalg.norm(gradient))

        def probe(direction: Array, step: float) -> _Difference:
            move = np.asarray(step * scale * direction, np.float32)
            up, down = weight + move, weight - move
            above, below = self.at({name: up}), self.at({name: down})
            moved = (up - down).astype(np.float64)  # as rounded
            typical = norm * float(np.linalg.norm(moved)) / weight.size**0.5
            bend = abs(above + below - 2 * self.centre)
            return _Difference(step, above - below, float(np.vdot(gradient, moved)), typical, bend)

        directions = [self._random.standard_normal(weight.shape, np.float32)]
        directions += [gradient / np.abs(gradient).max()] if norm else []
        results = [_judge((probe(direction, step) for step in _STEPS), noise) for direction in directions]
        for verdict in ("differs", "agrees"):
            if errors := [error for found, error in results if found == verdict]:
                return GradientCheck(name, verdict, max(errors))
        return GradientCheck(name, "unresolved", None)


def _judge(probes: Iterable[_Difference], noise: float) -> tuple[str, float]:
    seen = []
    for probe in probes:
        if probe.gap + noise < TOLERANCE * probe.size:
            return "agrees", probe.gap / probe.size
        seen.append(probe)
    for fine, coarse in itertools.pairwise(sorted(seen, key=lambda probe: probe.step)):
        if fine.size > 0 and fine.gap <= TOLERANCE * fine.size and noise < 0.1 * fine.size:
            break  # a finer step comes close, so what coarser ones see is curvature
        drift = abs(coarse.measured * fine.step / coarse.step - fine.measured)
        if fine.gap > TOLERANCE * fine.size + noise and fine.gap > 4 * drift and fine.gap > 2 * fine.bend:
            return "differs", fine.gap / fine.size
    return "unresolved", 0.0
