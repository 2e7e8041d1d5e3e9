"""A step's passes on one batch, with all that is random held, so that they can be repeated with one thing changed."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortclip.autodiff.stop_gradient import STOPPED
from ortclip.backends.cpu.backend import Cpu
from ortclip.data.epochs import Batching, open_data
from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike
from ortclip.format.signature import LOSS_SCALE
from ortclip.graph.extract import part
from ortclip.graph.traits import GENERATORS
from ortclip.runtime.batch import describe_inputs
from ortclip.runtime.ranks import Ranks
from ortclip.runtime.session import Session
from ortclip.transforms.step import Step

SMALLEST_SCALE = 0.02
_ROWS = 8


def first_batch(step: Step, data: PathLike, size: int | None) -> dict[str, Array]:
    values = (value for value in step.model.graph.inputs if value.name in step.signature.batch)
    inputs = describe_inputs(values, step.signature.classes, step.signature.ignored_labels())
    fixed = any(x.dims and isinstance(x.dims[x.row_axis], int) for x in inputs.values())
    batching = Batching(inputs, {}, Ranks(), size or (None if fixed else _ROWS), seed=0, shuffle=True)
    # Only the first epoch warns of rows that are left over.
    return next(batch for batch in open_data(data, batching).epoch(1) if batch is not None)


class GradientRun:
    """The loss and the gradients, which must be finite. With `like`, at the weights and the draws of that trial."""

    def __init__(self, step: Step, batch: Mapping[str, Array], like: "GradientRun | None" = None) -> None:
        self.step, self.batch, self._held = step, batch, _held_values(step.model)
        weights = _off_zero(step) if like is None else {name: like.point[name] for name in like.step.parameters}
        self.point: dict[str, Array] = {**step.state, **batch, **weights}
        if LOSS_SCALE in self.point:
            self.point[LOSS_SCALE] = np.ones((), np.float32)
        names = [value.name or "" for value in self._held]
        if like is not None:
            theirs = (like.point[value.name or ""] for value in like._held)
            self.point |= {x.name: y.astype(x.dtype.numpy()) for x, y in zip(self._held, theirs, strict=True)}  # type: ignore[misc, union-attr]
        elif names:
            self.point |= zip(names, _runner(part(step.model, outputs=names))(self.point), strict=True)
        self.loss, self.gradients = self._passes()

    def computing(self, names: Sequence[str]) -> Callable[[Mapping[str, Array]], list[Array]]:
        """The function from a point to these inner values."""
        return _runner(part(self.step.model, inputs=[value.name or "" for value in self._held], outputs=names))

    def _passes(self) -> tuple[float, dict[str, Array]]:
        signature = self.step.signature
        pairs, precision = signature.cut.every_gradient(), signature.settings["precision"]
        loss, *arrays = self.computing([signature.cut.loss, *(name for _, name in pairs)])(self.point)
        scale = 1.0 if LOSS_SCALE in self.point else signature.settings["loss_scale"] or 1.0
        gradients: dict[str, Array] = {}
        for (key, _), array in zip(pairs, arrays, strict=True):
            gradients[key] = gradients.get(key, 0) + array / scale
        where = "on the data" if precision == "fp32" else f"on the data in {precision}"
        if not np.isfinite(loss):
            raise Error(f"The loss is {loss} {where}. Look for a division by zero or an overflow in the model.")
        if broken := [name for name, gradient in gradients.items() if not np.isfinite(gradient).all()]:
            raise Error(f"The gradients of {listing(broken)} are not finite {where}, so every step would be skipped.")
        return float(loss), gradients


def signs(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return np.asarray(2 * random.integers(0, 2, shape, np.int8) - 1, np.float32)


def _off_zero(step: Step) -> dict[str, Array]:
    """Zeros put a ReLU right on its kink, and hide the gradients of what they multiply, as LoRA's B does A's."""
    random = np.random.default_rng(0)
    shapes = {name: step.state[name].shape for name in step.parameters if not step.state[name].any()}
    return {n: SMALLEST_SCALE * signs(s, random) * (0.5 + random.random(s, np.float32)) for n, s in shapes.items()}


def _held_values(model: ir.Model) -> list[ir.Value]:
    """Dropout's masks, other draws and detached values."""
    nodes = [node for node in model.graph if not node.domain]
    values = [node.outputs[0] for node in nodes if node.op_type in GENERATORS or STOPPED in node.metadata_props]
    values += [value for node in nodes if node.op_type == "Dropout" for value in node.outputs[1:]]
    return [value for value in values if value.name]


def _runner(model: ir.Model) -> Callable[[Mapping[str, Array]], list[Array]]:
    session = Session(model, Cpu(), threads=None, fused=False, failing="The step fails on the data")
    return lambda values: session.run({name: np.asarray(values[name], order="C") for name in session.inputs})
