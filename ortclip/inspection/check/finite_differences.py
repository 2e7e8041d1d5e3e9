"""Compares a step's gradients with central differences of its loss.

The runtime has no float64 kernels for common operators, so the loss is rounded to float32, and ReLU makes it kinked.
No one step size is right under both. So several are tried, and a verdict needs evidence: a step that agrees, or two
steps that agree with each other, well above the rounding noise and away from any kink, on a different slope.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.autodiff.stops import STOPPED
from ortclip.backends.host import Cpu
from ortclip.data.epochs import Arrays, Batching
from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike
from ortclip.format.signature import LOSS_SCALE
from ortclip.graph.parts import part
from ortclip.graph.traits import GENERATORS
from ortclip.runtime.batch import describe_inputs
from ortclip.runtime.ranks import Ranks
from ortclip.runtime.session import Session
from ortclip.transforms.step import Step

TOLERANCE = 0.01
_ROWS = 8
# Relative to the size of a parameter's elements, in the order in which they are tried.
_STEPS = tuple(1e-2 * 4.0**power for power in (0, -1, 1, -2, -3, 2, -4, -5))
_SMALLEST_SCALE = 0.02


@dataclass(frozen=True)
class Comparison:
    parameter: str
    # "agrees", "differs", or "unresolved" where rounding or kinks hide the slope.
    verdict: str
    # The relative difference. None if unresolved.
    error: float | None


@dataclass(frozen=True)
class _Probe:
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


class _Part:
    """Computes some of a model's inner values."""

    def __init__(self, model: ir.Model, outputs: Sequence[str], given: Iterable[str] = ()) -> None:
        cut = part(model, inputs=list(given), outputs=outputs)
        self._session = Session(cut, Cpu(), threads=None, fused=False, failing="The step fails on the data")

    def __call__(self, values: Mapping[str, Array]) -> list[Array]:
        return self._session.run({name: np.asarray(values[name], order="C") for name in self._session.inputs})


def first_batch(step: Step, data: PathLike, size: int | None) -> dict[str, Array]:
    values = (value for value in step.model.graph.inputs if value.name in step.signature.batch)
    inputs = describe_inputs(values, step.signature.classes, step.signature.ignored_labels())
    fixed = any(x.dims and isinstance(x.dims[x.row_axis], int) for x in inputs.values())
    batching = Batching(inputs, {}, Ranks(), size or (None if fixed else _ROWS), seed=0, shuffle=True)
    # Only the first epoch warns of rows that are left over.
    return next(batch for batch in Arrays(data, batching).epoch(1) if batch is not None)


def compare_gradients(
    step: Step, batch: Mapping[str, Array], notes: list[str], progress: Callable[[Sequence[str]], Iterable[str]]
) -> list[Comparison]:
    cut, random = step.signature.cut, np.random.default_rng(0)
    point = {**step.state, **batch} | ({LOSS_SCALE: np.ones((), np.float32)} if LOSS_SCALE in step.state else {})
    for name in step.parameters:
        # Zeros put a ReLU right on its kink, and hide the gradients of what they multiply, as LoRA's B does A's.
        if not point[name].any():
            shape = point[name].shape
            point[name] = _SMALLEST_SCALE * _signs(shape, random) * (0.5 + random.random(shape, np.float32))
    draws = _random_values(step.model)
    if draws:
        point |= dict(zip(draws, _Part(step.model, draws)(point), strict=True))
    pairs = step.signature.gradients()
    value, *arrays = _Part(step.model, [cut["loss"], *(name for _, name in pairs)], draws)(point)
    gradients: dict[str, Array] = {}
    for (key, _), array in zip(pairs, arrays, strict=True):
        gradients[key] = gradients[key] + array if key in gradients else array
    if not np.isfinite(value):
        raise Error(f"The loss is {value} on the data. Look for a division by zero or an overflow in the model.")
    if broken := [name for name, gradient in gradients.items() if not np.isfinite(gradient).all()]:
        raise Error(f"The gradients of {listing(broken)} are not finite on the data, so every step would be skipped.")
    if step.signature.own_gradients and not step.signature.evaluation.get("losses"):
        notes.append("The gradients were not compared: the graph outputs no loss.")
        return []

    forward = _Part(step.model, [cut["loss"]], draws)

    def loss(changes: Mapping[str, Array]) -> float:
        return float(forward({**point, **changes})[0])

    centre = loss({})
    if abs(loss({}) - centre) > 1e-5 * abs(centre):
        notes.append("The gradients were not compared: the loss differs from run to run on the same batch.")
        return []
    noise = _rounding_noise(loss, centre, point, gradients, random)
    scale = 1.0 if LOSS_SCALE in point else step.signature.settings["loss_scale"] or 1.0
    return [
        _compare(name, loss, centre, noise, point[name], gradients[name].astype(np.float64) / scale, random)
        for name in progress(step.parameters)
    ]


def _random_values(model: ir.Model) -> list[str]:
    """Dropout's masks, other draws and detached values, which are made once and then held."""
    nodes = [node for node in model.graph if not node.domain]
    values = [node.outputs[0] for node in nodes if node.op_type in GENERATORS or STOPPED in node.metadata_props]
    values += [value for node in nodes if node.op_type == "Dropout" for value in node.outputs[1:]]
    return [value.name for value in values if value.name]


def _rounding_noise(
    loss: Callable[[Mapping[str, Array]], float],
    centre: float,
    point: Mapping[str, Array],
    names: Iterable[str],
    random: np.random.Generator,
) -> float:
    """How far the loss jumps when the parameters move by their last bits."""
    jumps = [float(np.spacing(np.float32(abs(centre))))]
    for _ in range(4):
        shaken = {n: point[n] * (1 + 2.0**-22 * _signs(point[n].shape, random)) for n in names}
        jumps.append(abs(loss(shaken) - centre))
    return 4 * max(jumps)


def _signs(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return np.asarray(2 * random.integers(0, 2, shape, np.int8) - 1, np.float32)


def _compare(
    name: str,
    loss: Callable[[Mapping[str, Array]], float],
    centre: float,
    noise: float,
    weight: Array,
    gradient: Array,
    random: np.random.Generator,
) -> Comparison:
    """The gradient's own direction shows a wrong size best, and a random one shows what the gradient leaves out."""
    scale = max(float(np.linalg.norm(weight)) / weight.size**0.5, _SMALLEST_SCALE)
    norm = float(np.linalg.norm(gradient))

    def probe(direction: Array, step: float) -> _Probe:
        move = np.asarray(step * scale * direction, np.float32)
        up, down = weight + move, weight - move
        above, below = loss({name: up}), loss({name: down})
        moved = (up - down).astype(np.float64)  # as rounded
        typical = norm * float(np.linalg.norm(moved)) / weight.size**0.5
        return _Probe(step, above - below, float(np.vdot(gradient, moved)), typical, abs(above + below - 2 * centre))

    directions = [random.standard_normal(weight.shape, np.float32)]
    directions += [gradient / np.abs(gradient).max()] if norm else []
    results = [_judge((probe(direction, step) for step in _STEPS), noise) for direction in directions]
    for verdict in ("differs", "agrees"):
        if errors := [error for found, error in results if found == verdict]:
            return Comparison(name, verdict, max(errors))
    return Comparison(name, "unresolved", None)


def _judge(probes: Iterable[_Probe], noise: float) -> tuple[str, float]:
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
